/* The sum of ranks' shards, the global gradient norm, clipping and AdamW. */
#include "backends/cuda/weight_rows.cuh"

namespace iso
{
namespace
{

enum { SUM_THREADS = ISO_BLOCK * QUAD, UPDATE_THREADS = 256, UPDATE_VALUES = 4 };

ISO_INLINE size_t values_in(const iso_view &v)
{
    return (size_t)v.rows * v.cols;
}

__global__ void __launch_bounds__(UPDATE_THREADS) add_shards(const __grid_constant__ iso_call call)
{
    const size_t first = (size_t)blockIdx.x * UPDATE_THREADS * UPDATE_VALUES + threadIdx.x;
    const size_t count = values_in(call.out[0]);
    const iso_shard_sum sum = *(const iso_shard_sum *)call.in[2].data;
    float *totals = (float *)call.out[0].data, total[UPDATE_VALUES];
#pragma unroll
    for (int i = 0; i < UPDATE_VALUES; i++)
        total[i] = sum.adds && first + i * UPDATE_THREADS < count ? totals[first + i * UPDATE_THREADS] : 0;
    for (int rank = 0; rank < sum.count; rank++) {
        const float *shard = iso_shard_of(&call, rank);
#pragma unroll
        for (int i = 0; i < UPDATE_VALUES; i++)
            if (first + i * UPDATE_THREADS < count)
                total[i] += shard[first + i * UPDATE_THREADS];
    }
#pragma unroll
    for (int i = 0; i < UPDATE_VALUES; i++)
        if (first + i * UPDATE_THREADS < count)
            totals[first + i * UPDATE_THREADS] = total[i];
}

/* A block sums a chunk. */
__global__ void __launch_bounds__(SUM_THREADS, 2) squares(const __grid_constant__ iso_call call)
{
    __shared__ float of_block[ISO_BLOCK];
    const size_t first = (size_t)blockIdx.x * ISO_SQUARES_CHUNK;
    const int count = min((size_t)ISO_SQUARES_CHUNK, values_in(call.in[0]) - first),
              block = threadIdx.x / QUAD;
    span<> s;
    s.load((const float *)call.in[0].data + first + block * ISO_BLOCK, count - block * ISO_BLOCK);
    const float sum = s.squares();
    if (quad_lane() == 0)
        of_block[block] = sum;
    __syncthreads();
    if (threadIdx.x >= 32)
        return;
    const float total =
        quad_sum(ISO_CEIL_DIV(count, ISO_BLOCK), [&](int n, float chain) { return chain + of_block[n]; });
    if (threadIdx.x == 0)
        ((float *)call.out[0].data)[call.attrs.offset + blockIdx.x] = total;
}

/* One block of threads, with the sums of blocks of chunks in scratch. */
__global__ void __launch_bounds__(SUM_THREADS) clip(const __grid_constant__ iso_call call)
{
    const iso_view &chunks = call.in[0];
    const int blocks = padded_cols(chunks) / ISO_BLOCK;
    float *of_block = (float *)call.scratch, *out = (float *)call.out[0].data;
    for (int first = 0; first < blocks; first += SUM_THREADS / QUAD) {
        const int block = first + threadIdx.x / QUAD;
        span<> s;
        s.load((const float *)chunks.data + block * ISO_BLOCK, chunks.cols - block * ISO_BLOCK);
        const float sum = span<>::sum(0, [&](int i, float chain) { return chain + s.v[i]; });
        if (block < blocks && quad_lane() == 0)
            of_block[block] = sum;
    }
    __syncthreads();
    const float norm = sqrtf(quad_sum(blocks, [&](int n, float chain) { return chain + of_block[n]; }));
    if (threadIdx.x == 0) {
        out[0] = norm;
        out[1] = iso_clip_factor(norm, call.attrs.scalar);
    }
}

__device__ float moment(const iso_view &moments, size_t at)
{
    return moments.type == ISO_F32 ? ((const float *)moments.data)[at]
                                   : iso_from_bf16(((const uint16_t *)moments.data)[at]);
}

__device__ void set_moment(const iso_view &moments, size_t at, float value, uint32_t noise)
{
    if (moments.type == ISO_F32)
        ((float *)moments.data)[at] = value;
    else
        ((uint16_t *)moments.data)[at] = iso_to_bf16_stochastic(value, noise);
}

/* The whole block updates UPDATE_VALUES values for each thread from `start` on, but none from `count` on. */
template <bool HAS_V> __device__ void update(const iso_call &call, size_t start, size_t count)
{
    const size_t first = start + threadIdx.x;
    float *weights = (float *)call.out[0].data;
    float gradient[UPDATE_VALUES], weight[UPDATE_VALUES], m[UPDATE_VALUES], v[UPDATE_VALUES];
#pragma unroll
    for (int i = 0; i < UPDATE_VALUES; i++) {
        const size_t at = first + i * UPDATE_THREADS;
        if (at < count) {
            gradient[i] = ((const float *)call.in[0].data)[at];
            weight[i] = weights[at];
            m[i] = moment(call.out[1], at);
            v[i] = HAS_V ? moment(call.out[2], at) : 0;
        }
    }
    const float factor = ((const float *)call.in[1].data)[1];
    const iso_adamw constants = *(const iso_adamw *)call.in[2].data;
    const float decay = call.attrs.decays ? constants.decay : 1;
    const uint32_t key = iso_site_key(constants.key, call.attrs.site) + call.attrs.offset;
#pragma unroll
    for (int i = 0; i < UPDATE_VALUES; i++) {
        const size_t at = first + i * UPDATE_THREADS;
        if (at >= count || isnan(factor))
            return;
        weights[at] = iso_adamw_value(&constants, decay, weight[i], gradient[i] * factor, &m[i],
                                      HAS_V ? &v[i] : nullptr);
        const uint32_t noise = iso_hash(key + (uint32_t)at);
        set_moment(call.out[1], at, m[i], noise & 0xffff);
        if (HAS_V)
            set_moment(call.out[2], at, v[i], noise >> 16);
    }
}

template <bool HAS_V>
__global__ void __launch_bounds__(UPDATE_THREADS) adamw(const __grid_constant__ iso_call call)
{
    update<HAS_V>(call, (size_t)blockIdx.x * UPDATE_THREADS * UPDATE_VALUES, values_in(call.in[0]));
}

/* A block updates a strip, and then finds it in the cache. */
template <bool X8>
__global__ void __launch_bounds__(STRIP_THREADS, STRIP_BLOCKS)
    adamw_pack(const __grid_constant__ iso_call call, strip rows)
{
    static_assert(+STRIP_THREADS == +UPDATE_THREADS);
    const iso_view &weight = call.out[0];
    const size_t values = (size_t)rows.rows * weight.cols,
                 end = min((blockIdx.x + 1) * values, values_in(weight));
    for (size_t start = blockIdx.x * values; start < end; start += UPDATE_VALUES * UPDATE_THREADS)
        update<true>(call, start, end);
    __syncthreads();
    pack_weight_strip<X8>(rows, weight, call.out[ISO_ROWS]);
}

void launch_adamw_pack(launcher &on, const iso_call &call)
{
    const strip rows(on.gpu, call.out[0]);
    on.launch(call.out[ISO_ROWS].x8 ? adamw_pack<true> : adamw_pack<false>,
              rows.grid(padded_rows(call.out[0])), STRIP_THREADS, rows.shared_bytes(), call, rows);
}

const registration kernels[] = {
    kernel{GENERAL, is_kind<ISO_OP_ADD_SHARDS>,
           [](launcher &on, const iso_call &call) {
               const size_t grid = ISO_CEIL_DIV(values_in(call.out[0]), UPDATE_THREADS * UPDATE_VALUES);
               on.launch(add_shards, grid, UPDATE_THREADS, 0, call);
           }},
    kernel{GENERAL, is_kind<ISO_OP_SQUARES>,
           [](launcher &on, const iso_call &call) {
               on.launch(squares, ISO_CEIL_DIV(values_in(call.in[0]), ISO_SQUARES_CHUNK), SUM_THREADS, 0,
                         call);
           }},
    kernel{GENERAL,
           [](const device &, const iso_call &call) {
               return call.kind == ISO_OP_CLIP && call.in[0].cols <= MOST_QUAD_TERMS * ISO_BLOCK;
           },
           [](launcher &on, const iso_call &call) { on.launch(clip, 1, SUM_THREADS, 0, call); },
           [](const device &, const iso_call &call) {
               return sizeof(float) * (padded_cols(call.in[0]) / ISO_BLOCK);
           }},
    kernel{GENERAL, is_kind<ISO_OP_ADAMW>,
           [](launcher &on, const iso_call &call) {
               const size_t grid = ISO_CEIL_DIV(values_in(call.in[0]), UPDATE_THREADS * UPDATE_VALUES);
               on.launch(call.out[2].type ? adamw<true> : adamw<false>, grid, UPDATE_THREADS, 0, call);
           }},
    kernel{GENERAL,
           [](const device &, const iso_call &call) {
               return call.kind == ISO_OP_ADAMW_PACK && call.out[2].type;
           },
           launch_adamw_pack},
};

} // namespace
} // namespace iso
