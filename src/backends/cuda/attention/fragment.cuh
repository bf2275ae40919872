/* A matrix of 64 x 64 floats, spread over a group of four warps as tensor cores leave their sums.
 * A thread holds 16 columns of two rows, and a quad of lanes holds those rows whole. */
#pragma once

#include "backends/cuda/layout.cuh"

#define ISO_DEVICE __device__ __forceinline__

namespace iso::attention
{

constexpr int GROUP = 128; /* threads */
constexpr int HELD = 32;   /* values in each of them */
constexpr unsigned ALL_LANES = ~0u;

using fragment = float[HELD];

/* Which of the thread's two rows holds value i. */
ISO_DEVICE constexpr int side_of(int i)
{
    return i / 2 % 2;
}

ISO_DEVICE int held_row(int side)
{
    return threadIdx.x % GROUP / 32 * 16 + threadIdx.x % 32 / 4 + 8 * side;
}

ISO_DEVICE int held_column(int i)
{
    return i / 4 * 8 + i % 2 + threadIdx.x % 4 * 2;
}

/* Keeps what is computed from `x` from moving out of a loop, where it would hold registers throughout. */
ISO_DEVICE int late(int x)
{
    asm volatile("" : "+r"(x));
    return x;
}

/* A float for each column, in the order that lets a thread read its own four at a time. Neighbours trade
 * places, which puts each in another register bank than the sum that it multiplies. */
struct alignas(16) column_floats {
    float slots[ISO_RUN];

    static ISO_DEVICE int slot(int column)
    {
        return (column & 0x30) | (~column & 1) | (column & 6) << 1 | (column & 8) >> 2;
    }

    /* Whether a lane's two are. A warp covers them all. */
    ISO_DEVICE bool lane_is_below(float limit) const
    {
        const float2 two = ((const float2 *)slots)[threadIdx.x % 32];
        return two.x < limit & two.y < limit;
    }
};

/* Those of a thread's own columns. */
struct held_floats {
    float4 fours[HELD / 8];

    ISO_DEVICE held_floats(const column_floats &all)
    {
#pragma unroll
        for (int n = 0; n < HELD / 8; n++)
            fours[n] = ((const float4 *)all.slots)[n * 4 + threadIdx.x % 4];
    }

    ISO_DEVICE float of_value(int i) const
    {
        const float4 four = fours[i / 8];
        return i & 4 ? (i & 1 ? four.z : four.w) : (i & 1 ? four.x : four.y);
    }
};

ISO_DEVICE void scale_columns(fragment &x, const held_floats &scales)
{
#pragma unroll
    for (int i = 0; i < HELD; i++)
        x[i] *= scales.of_value(i);
}

/* Combines a value from each lane of a quad, nearest lanes first. */
template <typename T, typename Combine> ISO_DEVICE T across_quad(T x, Combine combine)
{
    x = combine(x, __shfl_xor_sync(ALL_LANES, x, 1));
    return combine(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

ISO_DEVICE bool whole_warp(bool condition)
{
    return __all_sync(ALL_LANES, condition);
}

/* The largest magnitude in a warp's rows, given one for each of the thread's. */
ISO_DEVICE float warp_peak(float upper, float lower)
{
    float peak = iso_max_abs(upper, fabsf(lower));
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2)
        peak = iso_max_abs(__shfl_xor_sync(ALL_LANES, peak, distance), peak);
    return peak;
}

ISO_DEVICE void sync_group(int group)
{
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(GROUP) : "memory");
}

/* One row's sum in the order of iso_block_dot, of whose 16 chains a thread holds four. */
struct row_chains {
    float chain[4];

    ISO_DEVICE float &of_value(int i)
    {
        return chain[i / 4 % 2 * 2 + i % 2];
    }

    ISO_DEVICE float total() const
    {
        return across_quad((chain[0] + chain[2]) + (chain[1] + chain[3]),
                           [](float a, float b) { return a + b; });
    }
};

/* Combines all of one row's values, in any order. */
template <typename Combine> ISO_DEVICE float across_row(const fragment &x, int side, Combine combine)
{
    float even = x[2 * side], odd = x[2 * side + 1];
#pragma unroll
    for (int i = 4 + 2 * side; i < HELD; i += 4)
        even = combine(even, x[i]), odd = combine(odd, x[i + 1]);
    return across_quad(combine(even, odd), combine);
}

/* The same on their bits. Two integer maxima in a row are one instruction. */
template <typename Bits, typename Combine>
ISO_DEVICE Bits across_row_bits(const fragment &x, int side, Combine combine)
{
    Bits all = combine(iso_bits(x[2 * side]), iso_bits(x[2 * side + 1]));
#pragma unroll
    for (int i = 4 + 2 * side; i < HELD; i += 4)
        all = combine(combine(all, iso_bits(x[i])), iso_bits(x[i + 1]));
    return across_quad(all, combine);
}

ISO_DEVICE float row_peak(const fragment &x, int side)
{
    return across_row(x, side, [](float a, float b) { return iso_max_abs(a, fabsf(b)); });
}

/* Where a fragment lies in an f32 matrix: in the rows of a run, and in up to 64 of `cols` columns. */
struct fragment_place {
    float2 *first;
    int stride, rows;
    int cols; /* from the thread's first on */

    ISO_DEVICE fragment_place(const iso_view &matrix, const iso_run &run, int col, int cols)
        : stride(matrix.cols), rows(run.count), cols(cols - held_column(0))
    {
        first = (float2 *)(iso_row(&matrix, late(run.row) + held_row(0)) + col + held_column(0));
    }

    /* Calls `visit(i, pair)` for each pair of values i and i + 1 that exists. */
    template <typename Visit> ISO_DEVICE void for_pairs(Visit visit) const
    {
#pragma unroll
        for (int side = 0; side < 2; side++) {
            float2 *row = first + side * 4 * stride;
            if (held_row(side) < rows)
#pragma unroll
                for (int n = 0; n < HELD / 4; n++)
                    if (8 * n < cols)
                        visit(4 * n + 2 * side, row[4 * n]);
        }
    }

    ISO_DEVICE void load(fragment &x) const
    {
        for_pairs([&](int i, float2 pair) { x[i] = pair.x, x[i + 1] = pair.y; });
    }

    /* Stores x times a factor for each row, with every zero positive. */
    ISO_DEVICE void store(const fragment &x, float upper_factor, float lower_factor) const
    {
        for_pairs([&](int i, float2 &pair) {
            const float factor = side_of(i) ? lower_factor : upper_factor;
            pair = {fmaf(x[i], factor, 0), fmaf(x[i + 1], factor, 0)};
        });
    }
};

} // namespace iso::attention
