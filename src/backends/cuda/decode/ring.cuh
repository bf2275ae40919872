/* How weights reach a block, in chunks of a tile. Weights depend on no stage, so from sm_90 on a warp of its
 * own copies them into a ring that fills most of shared memory, as far ahead as that allows. The memory bus
 * thus stays busy through the barriers and attention, and the crew catches up afterwards. */
#pragma once

#include "backends/cuda/decode/stage.cuh"
#include "backends/cuda/tma.cuh"

namespace iso::decode
{

/* The crew's teams take chunks in turn. The ring has a multiple of TEAMS slots, so each serves one team. */
constexpr int TEAMS = 2, TEAM_WARPS = CREW_WARPS / TEAMS, CHUNK_COLS = 1024;
/* The padding puts the two rows that a quarter of a warp reads into different banks. */
constexpr int SLOT_STRIDE = CHUNK_COLS + 32, SLOT_BYTES = TILE_ROWS * SLOT_STRIDE * sizeof(__half);
constexpr int MOST_SLOTS = 16;

/* The tiles of outputs that this block computes. */
struct share {
    int tiles, side_rows;

    __device__ explicit share(const product_stage &s)
        : tiles((ISO_CEIL_DIV(s.outputs, TILE_ROWS) + gridDim.x - 1 - blockIdx.x) / gridDim.x),
          side_rows(s.weight.rows / 2)
    {
    }

    __device__ int first_row(int tile, int side = 0) const
    {
        return (blockIdx.x + tile * gridDim.x) * TILE_ROWS + side * side_rows;
    }
};

/* Weights that the crew reads from global memory as it needs them. */
struct no_ring {
    int slot = 0;

    __device__ int stride(int weight_stride) const
    {
        return weight_stride;
    }

    __device__ const __half *take(const __half *chunk) const
    {
        return chunk;
    }

    __device__ void give_back() const
    {
    }

    __device__ void advance()
    {
        slot = (slot + 1) % TEAMS;
    }
};

struct ring_barriers {
    mbarrier full[MOST_SLOTS], empty[MOST_SLOTS];

    __device__ void init()
    {
        if (threadIdx.x < MOST_SLOTS) {
            full[threadIdx.x].init(1);
            empty[threadIdx.x].init(TEAM_WARPS);
        }
        publish_shared();
    }
};

/* A place in the ring. The crew and the copying warp pass through the same chunks in the same order. */
struct ring {
    ring_barriers *barriers;
    char *memory;
    int slots, slot = 0;
    uint32_t lap = 0;

    __device__ int stride(int) const
    {
        return SLOT_STRIDE;
    }

    __device__ const __half *take(const __half *) const
    {
        barriers->full[slot].wait(lap);
        return (const __half *)(memory + slot * SLOT_BYTES);
    }

    __device__ void give_back() const
    {
        __syncwarp();
        if (lane() == 0)
            asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barriers->empty[slot].address())
                         : "memory");
    }

    __device__ void advance()
    {
        if (++slot == slots)
            slot = 0, lap ^= 1;
    }

    /* A weight is read once for each token, so it should push nothing else out of the L2 cache. */
    __device__ void fill(const __half *chunk, int weight_stride, int cols) const
    {
        uint64_t policy;
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
        const uint32_t bytes = cols * sizeof(__half), to = shared_address(memory + slot * SLOT_BYTES);
        barriers->empty[slot].wait(lap ^ 1);
        barriers->full[slot].arrive_expecting(TILE_ROWS * bytes);
#pragma unroll
        for (int row = 0; row < TILE_ROWS; row++)
            asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                         " [%0], [%1], %2, [%3], %4;" ::"r"(to + row * (SLOT_BYTES / TILE_ROWS)),
                         "l"(chunk + (size_t)row * weight_stride), "r"(bytes),
                         "r"(barriers->full[slot].address()), "l"(policy)
                         : "memory");
    }
};

/* One thread runs this. More than `in_flight` chunks under way would only lengthen the queues in which the
 * crew's own loads wait. */
__device__ inline void copy_weights(const stage *stages, int count, ring next, int in_flight)
{
    ring oldest = next;
    for (const stage *s = stages; s < stages + count; s++) {
        if (s->kind != step::product)
            continue;
        const product_stage product = s->product;
        const share own(product);
        const int stride = pack_stride(product.weight);
        for (int tile = 0; tile < own.tiles; tile++)
            for (int side = 0; side < product.sides; side++)
                for (int col = 0; col < stride; col += CHUNK_COLS, next.advance()) {
                    if (in_flight) {
                        in_flight--;
                    } else {
                        oldest.take(nullptr);
                        oldest.advance();
                    }
                    next.fill(pack_row(product.weight, own.first_row(tile, side)) + col, stride,
                              min(CHUNK_COLS, stride - col));
                }
    }
}

} // namespace iso::decode
