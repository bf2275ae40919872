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

/* A float for each column, in the order that lets a thread read its own four at a time. */
struct alignas(16) column_floats {
    float slots[ISO_RUN];

    static ISO_DEVICE int slot(int column)
    {
        return (column & 0x31) | (column & 6) << 1 | (column & 8) >> 2;
    }

    ISO_DEVICE float of_value(int i) const
    {
        const float4 four = ((const float4 *)slots)[i / 8 * 4 + threadIdx.x % 4];
        return i & 4 ? (i & 1 ? four.w : four.z) : (i & 1 ? four.y : four.x);
    }
};

ISO_DEVICE void scale_columns(fragment &x, const column_floats &scales)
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

ISO_DEVICE float row_peak(const fragment &x, int side)
{
    return across_row(x, side, [](float a, float b) { return iso_max_abs(a, fabsf(b)); });
}

/* Calls `visit(i, row, column)` for each pair of values i and i + 1 that lies within `rows` and `cols`. */
template <typename Visit> ISO_DEVICE void for_pairs(int rows, int cols, Visit visit)
{
#pragma unroll
    for (int side = 0; side < 2; side++)
        if (held_row(side) < rows)
#pragma unroll
            for (int i = 2 * side; i < HELD; i += 4)
                if (cols >= ISO_RUN || held_column(i) < cols)
                    visit(i, held_row(side), held_column(i));
}

} // namespace iso::attention
