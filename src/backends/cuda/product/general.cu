/* The three products on any GPU: by mma.sync, or by plain FMA for f32 arithmetic and for a device whose
 * tensor cores are not exact. A block of 8 warps makes a tile of 128 x 128, and a warp 32 x 64 of it. */
#include <cuda_bf16.h>

#include "backends/cuda/mma.cuh"
#include "backends/cuda/product/groups.cuh"

namespace iso
{
namespace
{

enum { THREADS = 256, TILE = ISO_BLOCK, TALL = 2, WIDE = 8, BAND = 8 };

extern __shared__ __align__(1024) char shared[];

using results = patch<TALL, WIDE>;

__device__ int warp_top()
{
    return threadIdx.x / 64 * 16 * TALL;
}

__device__ int warp_left()
{
    return threadIdx.x / 32 % 2 * 8 * WIDE;
}

/* The two kinds of multiplier walk the summed index from `first` to `end` in steps, each of which `multiply`
 * adds to a patch. `top` and `left` are the tile's. */
template <iso_op_kind KIND> struct tensor_cores {
    enum { STEP = 64, PIECE = 8, ONLY_PACKS = true };

    static constexpr __host__ __device__ int stages(int capability)
    {
        return capability >= 80 ? 3 : 2;
    }

    static size_t shared_bytes(const device &gpu)
    {
        return stages(gpu.capability) * 2 * TILE * STEP * sizeof(__half);
    }

#ifdef __CUDA_ARCH__
    static constexpr int STAGES = stages(__CUDA_ARCH__ / 10);
#else
    static constexpr int STAGES = 2;
#endif

    const iso_call &call;
    __half (*tiles)[2][TILE * STEP];
    int top, left, next, end, stage = 0;
    uint32_t a[2][TALL][4], b[2][WIDE / 2][4]; /* one depth of 16 is read while the other is multiplied */

    /* A tile keeps its matrix's orientation, with pieces swizzled so that no access has a bank conflict. */
    template <bool DOWN> static __device__ int offset(int row, int col)
    {
        return row * (DOWN ? TILE : STEP) + (col ^ row % 8 * PIECE);
    }

    template <bool DOWN> static __device__ void fetch_tile(__half *to, const iso_view &v, int first, int k)
    {
        constexpr int PIECES = (DOWN ? TILE : STEP) / PIECE;
        const int row = threadIdx.x / PIECES, col = threadIdx.x % PIECES * PIECE;
        /* Columns past the stride make results that nobody stores. */
        const __half *from = DOWN ? pack_row(v, k + row) + min(first + col, pack_stride(v) - PIECE)
                                  : pack_row(v, first + row) + k + col;
#pragma unroll
        for (int down = 0; down < (DOWN ? STEP : TILE); down += THREADS / PIECES)
            start_copy(to + offset<DOWN>(row, col) + down * PIECES * PIECE,
                       from + (size_t)down * pack_stride(v));
    }

    /* Past the end it repeats the last step: a branch would keep copies and products from interleaving. */
    __device__ void fetch(int into)
    {
        fetch_tile<sums_down_a(KIND)>(tiles[into][0], call.in[0], top, next);
        fetch_tile<sums_down_b(KIND)>(tiles[into][1], call.in[1], left, next);
        next += next + STEP < end ? STEP : 0;
        end_copy_group();
    }

    __device__ __forceinline__ tensor_cores(const iso_call &call, void *shared, int top, int left, int first,
                                            int end)
        : call(call), tiles((decltype(tiles))shared), top(top), left(left), next(first), end(end)
    {
        wait_for_copies<0>();
        __syncthreads();
        for (int into = 0; into < STAGES - 1; into++)
            fetch(into);
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        read_operands(0);
    }

    /* 16 x 16, as four matrices in the order that mma takes: in A the free index changes first. */
    template <bool DOWN, bool OF_A>
    static __device__ void read(uint32_t (&m)[4], const __half *tile, int first, int k)
    {
        const int lane = threadIdx.x % 32, faster = lane & 8, slower = lane / 16 * 8;
        const int free = first + (OF_A ? faster : slower), summed = k + (OF_A ? slower : faster);
        load_matrices<DOWN>(m, tile + (DOWN ? offset<true>(summed + lane % 8, free)
                                            : offset<false>(free + lane % 8, summed)));
    }

    __device__ __forceinline__ void read_operands(int k)
    {
#pragma unroll
        for (int i = 0; i < TALL; i++)
            read<sums_down_a(KIND), true>(a[k / 16 % 2][i], tiles[stage][0], warp_top() + 16 * i, k);
#pragma unroll
        for (int j = 0; j < WIDE / 2; j++)
            read<sums_down_b(KIND), false>(b[k / 16 % 2][j], tiles[stage][1], warp_left() + 16 * j, k);
    }

    __device__ __forceinline__ void multiply(results &c)
    {
#pragma unroll
        for (int k = 0; k < STEP; k += 16) {
            if (k + 16 == STEP) {
                wait_for_copies<STAGES - 2>();
                __syncthreads();
                stage = stage + 1 < STAGES ? stage + 1 : 0;
            }
            read_operands((k + 16) % STEP);
            if (k == 0)
                fetch(stage ? stage - 1 : STAGES - 1);
#pragma unroll
            for (int n = 0; n < TALL * WIDE; n++) {
                const uint32_t(&pair)[4] = b[k / 16 % 2][n / TALL / 2];
                multiply_16x8x16(c[n % TALL][n / TALL], a[k / 16 % 2][n % TALL], pair[n / TALL % 2 * 2],
                                 pair[n / TALL % 2 * 2 + 1]);
            }
        }
    }
};

template <iso_op_kind KIND> struct plain_fma {
    enum { STEP = 16, PITCH = TILE + 2, EACH = TILE * STEP / THREADS, ONLY_PACKS = false };

    static size_t shared_bytes(const device &)
    {
        return 2 * STEP * PITCH * sizeof(float);
    }

    const iso_call &call;
    float (*tiles)[STEP][PITCH];
    int top, left, next, end;
    float fetched[2][EACH];

    /* Neighbouring threads read neighbouring values. */
    template <bool DOWN> static __device__ int2 free_and_summed(int n)
    {
        const int at = threadIdx.x + n * THREADS;
        return DOWN ? int2{at % TILE, at / TILE} : int2{at / STEP, at % STEP};
    }

    template <bool DOWN>
    __device__ __forceinline__ void fetch_tile(float (&to)[EACH], const iso_view &v, int first, float padding)
    {
        const int stride = iso_is_packed(v.type) ? pack_stride(v) : v.cols;
        const auto fetch_as = [&](auto *values) {
#pragma unroll
            for (int n = 0; n < EACH; n++) {
                const int2 at = free_and_summed<DOWN>(n);
                const int free = first + at.x, summed = next + at.y;
                const size_t index = DOWN ? (size_t)summed * stride + free : (size_t)free * stride + summed;
                to[n] = summed < end && free < (DOWN ? v.cols : v.rows) ? (float)values[index] : padding;
            }
        };
        if (v.type == ISO_F32)
            fetch_as((const float *)v.data);
        else if (v.type == ISO_BF16)
            fetch_as((const __nv_bfloat16 *)v.data);
        else
            fetch_as((const __half *)v.data);
    }

    /* Padding multiplies to -0, which is the one term that changes no sum. */
    __device__ __forceinline__ void fetch()
    {
        fetch_tile<sums_down_a(KIND)>(fetched[0], call.in[0], top, -0.0f);
        fetch_tile<sums_down_b(KIND)>(fetched[1], call.in[1], left, 0);
        next += STEP;
    }

    __device__ __forceinline__ plain_fma(const iso_call &call, void *shared, int top, int left, int first,
                                         int end)
        : call(call), tiles((decltype(tiles))shared), top(top), left(left), next(first), end(end)
    {
        fetch();
    }

    __device__ __forceinline__ void multiply(results &c)
    {
        __syncthreads();
#pragma unroll
        for (int n = 0; n < EACH; n++) {
            const int2 a = free_and_summed<sums_down_a(KIND)>(n), b = free_and_summed<sums_down_b(KIND)>(n);
            tiles[0][a.y][a.x] = fetched[0][n];
            tiles[1][b.y][b.x] = fetched[1][n];
        }
        __syncthreads();
        fetch();
        const place at = place_in_warp(warp_top(), warp_left(), TILE, TILE);
#pragma unroll 4
        for (int k = 0; k < STEP; k++)
            for_each_pair(c, [&](float &x, float &y, int down, int across) {
                const float a = tiles[0][k][at.row + down];
                const float2 b = *(const float2 *)&tiles[1][k][at.col + across];
                x = fmaf(a, b.x, x), y = fmaf(a, b.y, y);
            });
    }
};

/* Continues the chains over the summed index from `first`, which starts a block, to `end`. */
template <iso_op_kind KIND, typename Multiplier>
__device__ __forceinline__ void join_blocks(const iso_call &call, results &sum, int top, int left, int first,
                                            int end)
{
    Multiplier multiplier(call, shared, top, left, first, end);
    const iso_view &a = call.in[0], &b = call.in[1];
    const bool exact = Multiplier::ONLY_PACKS || iso_is_packed(a.type);
    const place at = place_in_warp(top + warp_top(), left + warp_left(), 0, 0);
    results part;
    if (!exact)
        memcpy(part, sum, sizeof part);
    for (int k = first; k < end;) {
        const int block = k / ISO_BLOCK, stop = exact ? min(end, k + ISO_BLOCK) : end;
        float a_scales[2 * TALL];
        float2 b_scales[WIDE];
        if (exact) {
            const float *scales = sums_down_a(KIND) ? column_scales(a, block) : row_scales(a, block);
#pragma unroll
            for (int i = 0; i < 2 * TALL; i++)
                a_scales[i] = scales[at.row + 8 * i];
#pragma unroll
            for (int j = 0; KIND == ISO_OP_PRODUCT_DW && j < WIDE; j++)
                b_scales[j] = *(const float2 *)(column_scales(b, block) + at.col + 8 * j);
            clear(part);
        }
        for (; k < stop; k += Multiplier::STEP)
            multiplier.multiply(part);
#pragma unroll
        for (int j = 0; j < WIDE; j++)
            if (exact)
                join<KIND>(sum, part, j, a_scales, b_scales[j]);
    }
    if (!exact)
        memcpy(sum, part, sizeof part);
}

template <iso_op_kind KIND, typename Multiplier>
__global__ __launch_bounds__(THREADS, 1) void general_product(const __grid_constant__ iso_call call)
{
    const product_size size = size_of(call);
    const int rows = KIND == ISO_OP_PRODUCT_DW ? size.rows : iso_live(&call.in[0]);
    const int tiles_down = ISO_CEIL_DIV(rows, TILE), tiles_across = ISO_CEIL_DIV(size.cols, TILE);
    if (blockIdx.x >= tiles_down * tiles_across)
        return;
    const int2 tile = tile_in_bands(blockIdx.x, tiles_down, tiles_across, BAND);
    const int top = tile.y * TILE, left = tile.x * TILE;
    const place at = place_in_warp(top + warp_top(), left + warp_left(), rows, size.cols);
    if constexpr (KIND == ISO_OP_PRODUCT_DW) {
        slices &found = *(slices *)shared; /* the tiles take all that sm_75 has */
        find_slices(call, gridDim.y, found);
        if (blockIdx.y >= found.count)
            return;
        chains<1, TALL, WIDE> chain;
        chain.at = at;
        chain.for_each_group<false>(call, found[blockIdx.y], [&](const group &g) {
            join_blocks<KIND, Multiplier>(call, chain.sum[0], top, left, g.first * ISO_BLOCK,
                                          min(g.end * ISO_BLOCK, iso_live(&call.in[0])));
            if (g.totals)
                chain.add_total<false>(call, g.adds);
            chain.store_group<false>(call, blockIdx.y, g);
        });
    } else {
        results sum = {};
        join_blocks<KIND, Multiplier>(call, sum, top, left, 0, size.depth);
        if (iso_is_packed(call.in[1].type)) {
            weight_scales<WIDE> scales;
            scales.load(call.in[1], left + warp_left());
            scales.apply(sum);
        }
        if (KIND == ISO_OP_PRODUCT && call.in[2].type)
            add_bias(sum, at, call.in[2]);
        if (call.in[ISO_ADDEND].type) {
            results addend;
            load<false>(addend, at, call.in[ISO_ADDEND].data);
            add(sum, addend);
        }
        if (size.cols % 2)
            store<false>(sum, at, call.out[0].data);
        else
            store<true>(sum, at, call.out[0].data);
    }
}

int count_tiles(const iso_call &call)
{
    const product_size size = size_of(call);
    return ISO_CEIL_DIV(size.rows, TILE) * ISO_CEIL_DIV(size.cols, TILE);
}

int most_slices(const device &gpu, const iso_call &call)
{
    return call.kind == ISO_OP_PRODUCT_DW && count_tiles(call) < 2 * gpu.processors ? MOST_SLICES : 1;
}

size_t scratch_bytes(const device &gpu, const iso_call &call)
{
    return slice_scratch_bytes(call, most_slices(gpu, call));
}

template <iso_op_kind KIND, typename Multiplier> void launch_as(launcher &on, const iso_call &call)
{
    const int most = most_slices(on.gpu, call);
    on.launch(general_product<KIND, Multiplier>, dim3(count_tiles(call), most), THREADS,
              Multiplier::shared_bytes(on.gpu), call);
    add_slices(on, call, most);
}

template <template <iso_op_kind> class Multiplier> void launch(launcher &on, const iso_call &call)
{
    if (call.kind == ISO_OP_PRODUCT)
        launch_as<ISO_OP_PRODUCT, Multiplier<ISO_OP_PRODUCT>>(on, call);
    else if (call.kind == ISO_OP_PRODUCT_DX)
        launch_as<ISO_OP_PRODUCT_DX, Multiplier<ISO_OP_PRODUCT_DX>>(on, call);
    else
        launch_as<ISO_OP_PRODUCT_DW, Multiplier<ISO_OP_PRODUCT_DW>>(on, call);
}

bool accepts(const device &, const iso_call &call)
{
    return is_plain_product(call.kind) && !iso_has_twin(&call) && !call.out[ISO_ROWS].type &&
           !call.out[ISO_COLUMNS].type;
}

bool accepts_packs(const device &gpu, const iso_call &call)
{
    return accepts(gpu, call) && gpu.products >= path::mma && iso_is_packed(call.in[0].type);
}

const registration by_fma{{GENERAL, accepts, launch<plain_fma>, scratch_bytes}};
const registration by_mma{{TENSOR_CORES, accepts_packs, launch<tensor_cores>, scratch_bytes}};

} // namespace
} // namespace iso
