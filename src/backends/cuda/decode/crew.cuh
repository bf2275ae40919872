/* The crew is the first 256 threads of a block. It waits on a barrier of its own, so other warps are free
 * to do something else. Where latency counts, half a warp holds a block of 128 values: lane i of the half
 * has the values i, i + 16, ..., which are one chain of iso_block_dot. */
#pragma once

#include "backends/cuda/layout.cuh"
#include "backends/cuda/rotation.cuh"

namespace iso::decode
{

constexpr int WARP = 32, CREW = 256, CREW_WARPS = CREW / WARP;
constexpr int CHAINS = 16, CHAIN = ISO_BLOCK / CHAINS, HALVES = CREW / CHAINS;
constexpr int CREW_BARRIER = 1, INPUT_BARRIER = 2, STAGE_END_BARRIER = 3, FIRST_SQUAD_BARRIER = 4;

/* threadIdx.x, which the compiler cannot move: it would compute what every stage derives from it ahead of
 * the loop over stages, and run out of registers. */
__device__ inline unsigned thread()
{
    unsigned index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    __builtin_assume(index < 1024);
    return index;
}

__device__ inline int lane()
{
    return thread() % WARP;
}

__device__ inline int warp()
{
    return thread() / WARP;
}

__device__ inline int half_lane()
{
    return thread() % CHAINS;
}

__device__ inline int half_warp()
{
    return thread() / CHAINS;
}

__device__ inline void sync_crew()
{
    asm volatile("bar.sync %0, %1;" ::"n"(CREW_BARRIER), "n"(CREW) : "memory");
}

__device__ inline void prefetch(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* Combines the values of each LANES neighbours, in any order. A whole warp calls it. */
template <int LANES, typename T, typename Combine> __device__ T combine_lanes(T x, Combine combine)
{
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2)
        x = combine(__shfl_xor_sync(~0u, x, distance), x);
    return x;
}

template <int LANES> __device__ float largest_in(float x)
{
    return combine_lanes<LANES>(x, [](float a, float b) { return iso_max(a, b); });
}

template <int LANES> __device__ float peak_in(float x)
{
    return combine_lanes<LANES>(x, [](float a, float b) { return iso_max_abs(a, b); });
}

/* Combines each lane's value with those of all lanes before it. */
template <typename T, typename Combine> __device__ T scan_warp(T x, Combine combine)
{
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const T earlier = __shfl_up_sync(~0u, x, distance);
        x = lane() < distance ? x : combine(earlier, x);
    }
    return x;
}

template <typename T, typename Combine> __device__ T combine_crew(T x, Combine combine)
{
    __shared__ T of_warp[CREW_WARPS];
    of_warp[warp()] = combine_lanes<WARP>(x, combine);
    sync_crew();
    x = combine_lanes<CREW_WARPS>(of_warp[lane() % CREW_WARPS], combine);
    sync_crew();
    return x;
}

/* The end of iso_block_dot. A whole warp calls it, and each half gets the sum of its chains. */
__device__ inline float join_chains(float chain)
{
    chain += __shfl_xor_sync(~0u, chain, 8);
    chain += __shfl_xor_sync(~0u, chain, 1);
    chain += __shfl_xor_sync(~0u, chain, 2);
    return chain + __shfl_xor_sync(~0u, chain, 4);
}

/* iso_block_dot of up to 128 numbers and ones. */
__device__ inline float sum_block(const float *x, int count)
{
    float chain = 0;
#pragma unroll 1
    for (int i = half_lane(); i < count; i += CHAINS)
        chain += x[i];
    return join_chains(chain);
}

/* This lane's share of COUNT * 16 values, of which the first `present` exist. */
template <int COUNT> struct chain {
    float v[COUNT];

    static __device__ int col(int i)
    {
        return i * CHAINS + threadIdx.x % CHAINS;
    }

    __device__ void load(const float *from, int present = COUNT * CHAINS, float padding = 0)
    {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            v[i] = col(i) < present ? from[col(i)] : padding;
    }

    __device__ float squares() const
    {
        float sum = ISO_ROW_FLOOR;
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            sum = fmaf(v[i], v[i], sum);
        return join_chains(sum);
    }

    __device__ float peak() const
    {
        float most = 0;
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            most = iso_max_abs(v[i], most);
        return peak_in<CHAINS>(most);
    }

    /* Calls store(i, integer). Under a NaN scale the integers are zeros, which a masked key needs. */
    template <typename Store> __device__ void pack(float scale, Store store) const
    {
        const float inverse = 1 / scale;
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            store(i, __float2half_rn(scale != scale ? 0 : iso_round(v[i], inverse)));
    }
};

/* What cell_scale needs of blocks `first`, `first + HALVES`, ... of a row pack, which in x8 are rotated
 * first. A whole warp calls it. */
template <int HELD>
__device__ void block_sizes(chain<CHAIN> (&x)[HELD], const iso_view &pack, int first, float (&sizes)[HELD])
{
    if (pack.x8) {
#pragma unroll
        for (int n = 0; n < HELD; n++) {
            rotation<1, CHAINS>::rotate_block(x[n].v, pack.cols - (first + n * HALVES) * ISO_BLOCK);
            sizes[n] = x[n].peak();
        }
    } else {
#pragma unroll
        for (int n = 0; n < HELD; n++)
            sizes[n] = x[n].squares();
    }
}

/* A whole warp calls it. Values past the row's end are zeros, and a block past it goes nowhere. */
__device__ inline void store_block(const iso_view &pack, int row, int block, const chain<CHAIN> &x)
{
    const int first = block * ISO_BLOCK;
    chain<CHAIN> held[] = {x};
    float size[1];
    block_sizes(held, pack, block, size);
    const float scale = cell_scale(pack.x8, size[0]);
    held->pack(scale, [&](int i, __half integer) {
        if (first + x.col(i) < pack_stride(pack))
            pack_row(pack, row)[first + x.col(i)] = integer;
    });
    if (first < pack.cols && half_lane() == 0)
        row_scales(pack, block)[row] = scale;
}

} // namespace iso::decode
