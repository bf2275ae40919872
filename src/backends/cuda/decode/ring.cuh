/* How weights reach a block, in chunks of a tile. Weights depend on no stage, so from sm_90 on a warp of its
 * own copies them into a ring that fills most of shared memory, as far ahead as that allows. The memory bus
 * thus stays busy through the barriers and attention, and the crew catches up afterwards. */
#pragma once

#include "backends/cuda/decode/stage.cuh"
#include "backends/cuda/tma.cuh"

namespace iso::decode
{

/* The crew's teams take chunks in turn. The ring has a multiple of TEAMS slots, so each serves one team. */
constexpr int TEAMS = 2, TEAM_WARPS = CREW_WARPS / TEAMS, MOST_SLOTS = 16;
constexpr int MOST_IN_FLIGHT = 3, FEWEST_SLOTS = MOST_IN_FLIGHT + 1;
/* The padding puts the two rows that a quarter of a warp reads into different banks. */
constexpr int SLOT_STRIDE = CHUNK_COLS + 32, SLOT_BYTES = STRIP_ROWS * SLOT_STRIDE * sizeof(__half);

/* Weights that the crew reads from global memory as it needs them. */
struct no_ring {
    __device__ const __half *take(const dealt_weight &w, int strip, int row, int col) const
    {
        return w.start(strip) + row * w.stride + col;
    }

    __device__ void give_back() const
    {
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
    int slots, slot;
    uint32_t lap = 0;

    /* Returns where the team's next chunk has that row and column of its strip. */
    __device__ const __half *take(const dealt_weight &, int, int row, unsigned col) const
    {
        await_copy();
        return (const __half *)(memory + slot * SLOT_BYTES) + row * SLOT_STRIDE + col % CHUNK_COLS;
    }

    __device__ void give_back()
    {
        __syncwarp();
        asm volatile("{.reg .pred p; elect.sync _|p, ~0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(
                         barriers->empty[slot].address())
                     : "memory");
        advance(TEAMS);
    }

    __device__ void advance(int steps)
    {
        slot += steps;
        if (slot >= slots)
            slot -= slots, lap ^= 1;
    }

    /* Before the first chunk lie ones that count as copied and used. */
    __device__ ring before(int steps) const
    {
        return slot >= steps ? ring{barriers, memory, slots, slot - steps, lap}
                             : ring{barriers, memory, slots, slot - steps + slots, lap ^ 1};
    }

    __device__ bool is_used() const
    {
        uint32_t used;
        asm volatile(
            "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
            : "=r"(used)
            : "r"(barriers->empty[slot].address()), "r"(lap)
            : "memory");
        return used;
    }

    __device__ void await_copy() const
    {
        barriers->full[slot].wait(lap);
    }
};

/* Starts the copy of a chunk. A weight is read once for each token, so it should push nothing else out of the
 * L2 cache. */
__device__ inline void fill(const ring &to, const __half *from, int stride, int cols)
{
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    const uint32_t bytes = cols * sizeof(__half), slot = shared_address(to.memory + to.slot * SLOT_BYTES);
    mbarrier &done = to.barriers->full[to.slot];
    to.barriers->empty[to.slot].wait(to.lap ^ 1);
    done.arrive_expecting(STRIP_ROWS * bytes);
#pragma unroll
    for (int row = 0; row < STRIP_ROWS; row++, from += stride)
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                     " [%0], [%1], %2, [%3], %4;" ::"r"(slot + row * (SLOT_BYTES / STRIP_ROWS)),
                     "l"(from), "r"(bytes), "r"(done.address()), "l"(policy)
                     : "memory");
}

/* One thread runs this. Every chunk under way lengthens the queues in which the crew's own loads wait, so
 * fewer are allowed while the crew is held up than while it is waiting for them. */
__device__ inline void copy_weights(const dealt_weight *weights, int count, ring next)
{
    for (int n = 0; n < count; n++) {
        const dealt_weight w = weights[n];
        for (int strip = 0; strip < w.strips(); strip++)
            for (int col = 0; col < w.stride; col += CHUNK_COLS, next.advance(1)) {
                next.before(MOST_IN_FLIGHT).await_copy();
                if (!next.before(MOST_IN_FLIGHT + 1).is_used())
                    next.before(MOST_IN_FLIGHT - 1).await_copy();
                fill(next, w.start(strip) + col, w.stride, min(CHUNK_COLS, w.stride - col));
            }
    }
}

} // namespace iso::decode
