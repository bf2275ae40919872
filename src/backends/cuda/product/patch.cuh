/* What every product kernel does with the results in a warp's registers. */
#pragma once

#include "backends/cuda/kernel.cuh"

namespace iso
{

/* Whether an operand's summed index runs down its columns, not along its rows. */
ISO_INLINE constexpr bool sums_down_a(iso_op_kind kind)
{
    return kind == ISO_OP_PRODUCT_DW;
}

ISO_INLINE constexpr bool sums_down_b(iso_op_kind kind)
{
    return kind != ISO_OP_PRODUCT && kind != ISO_OP_PRODUCT_SWIGLU;
}

ISO_INLINE constexpr bool is_plain_product(iso_op_kind kind)
{
    return kind == ISO_OP_PRODUCT || kind == ISO_OP_PRODUCT_DX || kind == ISO_OP_PRODUCT_DW;
}

struct product_size {
    int rows, cols, depth;
};

ISO_INLINE product_size size_of(const iso_call &call)
{
    const iso_view &a = call.in[0], &b = call.in[1];
    const bool down = sums_down_a(call.kind);
    return {down ? a.cols : a.rows, sums_down_b(call.kind) ? b.cols : b.rows, down ? a.rows : a.cols};
}

/* Tiles are numbered down bands of rows, so that those made at the same time share operands in the cache. */
__device__ inline int2 tile_in_bands(unsigned number, unsigned down, unsigned across, unsigned band)
{
    const unsigned top = number / (band * across) * band, height = min(band, down - top);
    const unsigned within = number - top * across;
    return {(int)(within / height), (int)(top + within % height)};
}

/* A thread's share of 16 * TALL rows and 8 * WIDE columns, as tensor cores deal them out: v[i][j] holds two
 * neighbours of row `row + 16 i` from column `col + 8 j` on, and then the two that lie 8 rows below. */
template <int TALL, int WIDE> using patch = float[TALL][WIDE][4];

/* Where a thread's first value lies in the result, and where the result ends. */
struct place {
    int row, col;
    int rows, cols;
};

__device__ inline place place_in_warp(int top, int left, int rows, int cols)
{
    const int lane = threadIdx.x % 32;
    return {top + lane / 4, left + lane % 4 * 2, rows, cols};
}

/* Calls `visit(left value, right value, rows down, columns across)`. */
template <int TALL, int WIDE, typename Visit>
__device__ __forceinline__ void for_each_pair(patch<TALL, WIDE> &v, Visit visit)
{
#pragma unroll
    for (int j = 0; j < WIDE; j++)
#pragma unroll
        for (int i = 0; i < 2 * TALL; i++)
            visit(v[i / 2][j][i % 2 * 2], v[i / 2][j][i % 2 * 2 + 1], 8 * i, 8 * j);
}

template <int TALL, int WIDE> __device__ __forceinline__ void clear(patch<TALL, WIDE> &v)
{
    for_each_pair(v, [](float &x, float &y, int, int) { x = y = 0; });
}

/* Joins one block, in columns v[...][j]. Only dW has scales for those. */
template <iso_op_kind KIND, int TALL, int WIDE>
__device__ __forceinline__ void join(float (&sum)[TALL][WIDE][4], const float (&part)[TALL][WIDE][4], int j,
                                     const float (&a_scales)[2 * TALL], const float2 &b)
{
#pragma unroll
    for (int n = 0; n < 4 * TALL; n++) {
        const float a = a_scales[n / 2], scale = KIND == ISO_OP_PRODUCT_DW ? a * (n % 2 ? b.y : b.x) : a;
        sum[n / 4][j][n % 4] = fmaf(part[n / 4][j][n % 4], scale, sum[n / 4][j][n % 4]);
    }
}

/* Calls `visit(left value, right value, address, whether both are inside)` for pairs inside the result. */
template <int TALL, int WIDE, typename Visit>
__device__ __forceinline__ void for_each_within(patch<TALL, WIDE> &v, const place &at, float *matrix,
                                                Visit visit)
{
    float *first = matrix + (size_t)at.row * at.cols + at.col;
    int ends[2 * TALL];
#pragma unroll
    for (int i = 0; i < 2 * TALL; i++) {
        ends[i] = at.row + 8 * i < at.rows ? at.cols - at.col : 0;
        asm volatile("" : "+r"(ends[i])); /* or the compiler keeps every comparison for later, at a cost */
    }
    for_each_pair(v, [&](float &x, float &y, int down, int across) {
        if (across < ends[down / 8])
            visit(x, y, first + (size_t)down * at.cols + across, across + 1 < ends[down / 8]);
    });
}

/* Values outside the result become zeros. `EVEN` promises an even number of columns. */
template <bool EVEN, int TALL, int WIDE>
__device__ __forceinline__ void load(patch<TALL, WIDE> &v, const place &at, void *matrix)
{
    clear(v);
    for_each_within(v, at, (float *)matrix, [](float &x, float &y, const float *from, bool both) {
        const float2 pair = EVEN ? *(const float2 *)from : float2{from[0], both ? from[1] : 0};
        x = pair.x, y = pair.y;
    });
}

template <bool EVEN, int TALL, int WIDE>
__device__ __forceinline__ void store(patch<TALL, WIDE> &v, const place &at, void *matrix)
{
    for_each_within(v, at, (float *)matrix, [](float x, float y, float *to, bool both) {
        if (EVEN) {
            *(float2 *)to = {x, y};
        } else {
            to[0] = x;
            if (both)
                to[1] = y;
        }
    });
}

template <int TALL, int WIDE>
__device__ __forceinline__ void add(patch<TALL, WIDE> &v, const float (&other)[TALL][WIDE][4])
{
#pragma unroll
    for (int n = 0; n < TALL * WIDE * 4; n++)
        v[n / 4 / WIDE][n / 4 % WIDE][n % 4] += other[n / 4 / WIDE][n / 4 % WIDE][n % 4];
}

/* The scales of a patch's columns, spread over the warp so that they can be loaded long before they are used.
 */
template <int WIDE> struct weight_scales {
    float2 of_lane[WIDE / 8];

    __device__ __forceinline__ void load(const iso_view &weight, int left)
    {
        const bool by_rows = weight.type == ISO_WEIGHT_ROWS;
        const float *scales = by_rows ? row_scales(weight, 0) : column_scales(weight, 0);
        const int last = (by_rows ? padded_rows(weight) : padded_cols(weight)) - 2;
#pragma unroll
        for (int n = 0; n < WIDE / 8; n++)
            of_lane[n] = *(const float2 *)(scales + min(left + 64 * n + 2 * (int)(threadIdx.x % 32), last));
    }

    /* Columns past the result's edge come to hold anything. */
    template <int TALL> __device__ __forceinline__ void apply(patch<TALL, WIDE> &v) const
    {
#pragma unroll
        for (int j = 0; j < WIDE; j++) {
            const int lane = j % 8 * 4 + threadIdx.x % 4;
            const float scale[] = {__shfl_sync(~0u, of_lane[j / 8].x, lane),
                                   __shfl_sync(~0u, of_lane[j / 8].y, lane)};
#pragma unroll
            for (int n = 0; n < 4 * TALL; n++)
                v[n / 4][j][n % 4] *= scale[n % 2];
        }
    }
};

template <int TALL, int WIDE>
__device__ __forceinline__ void add_bias(patch<TALL, WIDE> &v, const place &at, const iso_view &bias)
{
    const float *first = (const float *)bias.data + at.col;
    for_each_pair(v, [&](float &x, float &y, int, int across) {
        x += at.col + across < at.cols ? __ldg(first + across) : 0;
        y += at.col + across + 1 < at.cols ? __ldg(first + across + 1) : 0;
    });
}

} // namespace iso
