/* A span is one block of 128 values of a row, held by four neighbouring lanes: a quad. Each lane has four
 * of the 16 chains of iso_block_dot, in runs of RUN adjacent columns. RUN = 2 is how tensor cores hold their
 * sums; RUN = 4 makes 16-byte accesses. A whole warp calls each sum together. */
#pragma once

#include <cuda_bf16.h>

#include "backends/cuda/layout.cuh"
#include "backends/cuda/rotation.cuh"

namespace iso
{

enum { QUAD = 4, LANE_VALUES = ISO_BLOCK / QUAD };

template <typename T, int COUNT> struct alignas(sizeof(T) * COUNT) vector {
    T at[COUNT];
};

__device__ inline int quad_lane()
{
    return threadIdx.x % QUAD;
}

/* Asks the L2 cache for a line. A kernel whose blocks load, compute and store in turn keeps memory busy by
 * asking for the inputs of a block that starts soon: one about half of the device's blocks ahead. */
__device__ inline void prefetch_line(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* The value of the lane at `distance` in the quad. */
__device__ inline float quad_partner(float x, int distance)
{
    return __shfl_xor_sync(~0u, x, distance);
}

/* The largest of a quad's magnitudes. */
__device__ inline float quad_peak(float most)
{
    most = iso_max_abs(quad_partner(most, 1), most);
    return iso_max_abs(quad_partner(most, 2), most);
}

template <int RUN = 4> struct span {
    float v[LANE_VALUES];

    /* Of v[i], within the block. */
    static __device__ int col(int i)
    {
        return i / RUN * RUN * QUAD + quad_lane() * RUN + i % RUN;
    }

    /* col(i) < count, in a form that does not tempt the compiler to keep each column in a register. */
    static __device__ bool is_among(int i, int count)
    {
        return i / RUN * RUN * QUAD + i % RUN < count - quad_lane() * RUN;
    }

    /* Reads `count` values, or a whole block if there are more. The rest become `padding`. */
    template <typename T> __device__ void load(const T *from, int count, float padding = 0)
    {
        using run = vector<T, RUN>;
        if (count >= ISO_BLOCK && (uintptr_t)from % sizeof(run) == 0) {
#pragma unroll
            for (int i = 0; i < LANE_VALUES; i += RUN)
                set_run(i, *(const run *)(from + col(i)));
        } else if (count % RUN == 0 && (uintptr_t)from % sizeof(run) == 0) {
            run runs[LANE_VALUES / RUN];
#pragma unroll
            for (int i = 0; i < LANE_VALUES; i += RUN) {
#pragma unroll
                for (int k = 0; k < RUN; k++)
                    runs[i / RUN].at[k] = T(padding);
                if (is_among(i, count))
                    runs[i / RUN] = *(const run *)(from + col(i));
            }
#pragma unroll
            for (int i = 0; i < LANE_VALUES; i += RUN)
                set_run(i, runs[i / RUN]);
        } else {
#pragma unroll
            for (int i = 0; i < LANE_VALUES; i++)
                v[i] = is_among(i, count) ? float(from[col(i)]) : padding;
        }
    }

    __device__ void store(float *to, int count) const
    {
        using run = vector<float, RUN>;
        if (count % RUN == 0 && (uintptr_t)to % sizeof(run) == 0) {
#pragma unroll
            for (int i = 0; i < LANE_VALUES; i += RUN) {
                run values;
#pragma unroll
                for (int k = 0; k < RUN; k++)
                    values.at[k] = v[i + k];
                if (is_among(i, count))
                    *(run *)(to + col(i)) = values;
            }
        } else {
#pragma unroll
            for (int i = 0; i < LANE_VALUES; i++)
                if (is_among(i, count))
                    to[col(i)] = v[i];
        }
    }

    __device__ void clear_from(int count)
    {
#pragma unroll
        for (int i = 0; i < LANE_VALUES; i++)
            v[i] = is_among(i, count) ? v[i] : 0;
    }

    /* iso_block_dot, where step(i, chain) continues a chain with term v[i]. Every lane gets the result. */
    template <typename Step> static __device__ float sum(float start, Step step)
    {
        float chain[4] = {start, start, start, start};
#pragma unroll
        for (int i = 0; i < LANE_VALUES; i++)
            chain[i % 4] = step(i, chain[i % 4]);
        return join_chains(chain);
    }

    static __device__ float join_chains(const float (&chain)[4])
    {
        float sum;
        if constexpr (RUN == 2) {
            sum = (chain[0] + chain[2]) + (chain[1] + chain[3]);
            sum += quad_partner(sum, 1);
            return sum + quad_partner(sum, 2);
        } else {
            float pair[4];
#pragma unroll
            for (int k = 0; k < 4; k++)
                pair[k] = chain[k] + quad_partner(chain[k], 2);
            sum = (pair[0] + pair[1]) + (pair[2] + pair[3]);
            return sum + quad_partner(sum, 1);
        }
    }

    __device__ float squares() const
    {
        return sum(ISO_ROW_FLOOR, [&](int i, float chain) { return fmaf(v[i], v[i], chain); });
    }

    __device__ float peak() const
    {
        float most = 0;
#pragma unroll
        for (int i = 0; i < LANE_VALUES; i++)
            most = iso_max_abs(v[i], most);
        return quad_peak(most);
    }

    /* Of a row that has `count` values from the block's start on. */
    __device__ void rotate(int count)
    {
        rotation<RUN, QUAD>::rotate_block(v, count);
    }

  private:
    template <typename T> __device__ void set_run(int first, const vector<T, RUN> values)
    {
#pragma unroll
        for (int k = 0; k < RUN; k++)
            v[first + k] = float(values.at[k]);
    }
};

enum { SPAN_WARPS = 8 }; /* the most that a block has, if it stores packs */

/* A warp's spans of integers on their way out. Memory takes whole lines much faster than it takes a quad's
 * 32 bytes. Where each goes is kept in the padding that spreads the spans over the banks. */
struct alignas(32) staged_span {
    __half integers[ISO_BLOCK];
    __half *to;
    int count;
};

__device__ inline staged_span *warp_stage()
{
    __shared__ staged_span stages[SPAN_WARPS][32 / QUAD];
    return stages[threadIdx.x / 32];
}

/* Writes the whole numbers integer(i) to a block of a pack, its padding included; a negative block is none.
 * A whole warp calls it. Under a NaN scale the numbers may be anything, since all that follows is NaN. */
template <typename Integer>
__device__ void store_integers(const iso_view &pack, int row, int block, Integer integer)
{
    staged_span *stage = warp_stage(), &own = stage[threadIdx.x % 32 / QUAD];
    __syncwarp();
    if (quad_lane() == 0) {
        own.to = pack_row(pack, row) + block * ISO_BLOCK;
        own.count = block < 0 ? 0 : pack_stride(pack) - block * ISO_BLOCK;
    }
#pragma unroll
    for (int i = 0; i < LANE_VALUES; i += 4)
        *(vector<__half2, 2> *)(own.integers + span<>::col(i)) = {
            __floats2half2_rn(integer(i), integer(i + 1)), __floats2half2_rn(integer(i + 2), integer(i + 3))};
    __syncwarp();
    const int first = threadIdx.x % 16 * 8;
#pragma unroll
    for (int n = 0; n < 32 / QUAD; n += 2) {
        const staged_span &from = stage[n + threadIdx.x % 32 / 16];
        const uint4 values = *(const uint4 *)(from.integers + first);
        if (first < from.count)
            __stwb((uint4 *)(from.to + first), values);
    }
}

/* Stores the scale of a block of a row, unless the block is negative, and returns its inverse. In x8 it first
 * rotates the span. */
template <int RUN> __device__ float store_row_scale(const iso_view &pack, int row, int block, span<RUN> &s)
{
    float scale;
    if (pack.x8) {
        s.rotate(pack.cols - block * ISO_BLOCK);
        scale = iso_byte_scale(s.peak());
    } else {
        scale = iso_norm_scale(s.squares());
    }
    if (quad_lane() == 0 && block >= 0)
        row_scales(pack, block)[row] = scale;
    return 1 / scale;
}

enum { MOST_QUAD_TERMS = ISO_BLOCK * ISO_BLOCK };

/* iso_row_dot from 0 of up to MOST_QUAD_TERMS terms, where step(n, chain) continues a chain with term n. */
template <typename Step> __device__ float quad_sum(int count, Step step)
{
    float outer[4] = {}, sum = 0;
    for (int first = 0; first < count; first += ISO_BLOCK) {
        float chain[4] = {};
        for (int n = first + 4 * quad_lane(); n < min(count, first + ISO_BLOCK); n += 16)
#pragma unroll
            for (int k = 0; k < 4; k++)
                if (n + k < count)
                    chain[k] = step(n + k, chain[k]);
        sum = span<>::join_chains(chain);
#pragma unroll
        for (int k = 0; k < 4; k++)
            if (first / ISO_BLOCK % 16 == 4 * quad_lane() + k)
                outer[k] += sum;
    }
    return count <= ISO_BLOCK ? sum : span<>::join_chains(outer);
}

/* Reads a block of a row of f32, f16 or bf16. */
template <int RUN>
__device__ void load_dense(span<RUN> &s, const iso_view &x, int row, int first_col, int count)
{
    const size_t at = (size_t)row * x.cols + first_col;
    if (x.type == ISO_F32)
        s.load((const float *)x.data + at, count);
    else if (x.type == ISO_F16)
        s.load((const __half *)x.data + at, count);
    else
        s.load((const __nv_bfloat16 *)x.data + at, count);
}

} // namespace iso
