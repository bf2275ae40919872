/* The tail of an op: from a tile of results to the addend, the f32 output and the two packs. */
#pragma once

#include "backends/cuda/tile.cuh"

namespace iso
{

/* iso_round_dithered of the dither iso_dither(noise). Adding toward minus infinity is a faster floor. */
__device__ inline float round_dithered(float x, float inverse, uint32_t noise)
{
    return __fadd_rd(fmaf(x, inverse, iso_dither(noise)), ISO_ROUNDER) - (ISO_ROUNDER + 1);
}

/* Stores the scales of a tile's columns from each thread's `size`, as column_size gives them, and
 * returns their inverses, in shared memory. */
__device__ inline const float *share_column_scales(float *scales, bool x8, float size)
{
    __shared__ __align__(16) float inverses[ISO_BLOCK];
    if (threadIdx.x < ISO_BLOCK) {
        const float scale = cell_scale(x8, size);
        scales[threadIdx.x] = scale;
        inverses[threadIdx.x] = 1 / scale;
    }
    __syncthreads();
    return inverses;
}

/* One number for each of a lane's columns, read from shared memory a run at a time. */
template <typename T> __device__ T of_column(const T *numbers, int i)
{
    const vector<T, 4> run = *(const vector<T, 4> *)(numbers + span<>::col(i / 4 * 4));
    return run.at[i % 4];
}

__device__ inline const float *scale_columns(const iso_view &pack, const tile &t)
{
    return share_column_scales(column_scales(pack, t.first_row / ISO_BLOCK) + t.first_col, pack.x8,
                               column_size(t, pack.x8));
}

__device__ inline void pack_columns(const iso_view &pack, const tile &t)
{
    const float *inverses = scale_columns(pack, t);
#pragma unroll
    for (int h = 0; h < 2; h++)
        store_integers(pack, t.row(h), t.first_col / ISO_BLOCK,
                       [&](int i) { return iso_round(t.half[h].v[i], of_column(inverses, i)); });
}

__device__ inline void pack_span(const iso_view &pack, span<> &s, int row, int block)
{
    const float inverse = store_row_scale(pack, row, block, s);
    store_integers(pack, row, block, [&](int i) { return iso_round(s.v[i], inverse); });
}

__device__ inline void pack_dithered(const iso_call &call, tile &t)
{
    __shared__ __align__(16) uint32_t column_noise[ISO_BLOCK];
    const iso_view &rows = call.out[ISO_ROWS], &columns = call.out[ISO_COLUMNS];
    const uint32_t key = iso_dither_key(&call, t.first_row / ISO_BLOCK);
    if (threadIdx.x < ISO_BLOCK)
        column_noise[threadIdx.x] = iso_column_noise(key, t.first_col + threadIdx.x);
    const float *inverses = nullptr;
    if (columns.type)
        inverses = scale_columns(columns, t);
    else
        __syncthreads();
#pragma unroll
    for (int h = 0; h < 2; h++) {
        const uint32_t row_noise = iso_row_noise(key, t.row(h) - t.first_row);
        const auto rounded = [&](int i, float inverse) {
            return round_dithered(t.half[h].v[i], inverse, row_noise + of_column(column_noise, i));
        };
        if (columns.type)
            store_integers(columns, t.row(h), t.first_col / ISO_BLOCK,
                           [&](int i) { return rounded(i, of_column(inverses, i)); });
        if (rows.type) {
            const float inverse = store_row_scale(rows, t.row(h), t.first_col / ISO_BLOCK, t.half[h]);
            store_integers(rows, t.row(h), t.first_col / ISO_BLOCK,
                           [&](int i) { return rounded(i, inverse); });
        }
    }
}

/* All 256 threads call it, for a live tile. Values outside the matrix may be anything. A kernel that emits
 * several tiles puts a barrier between them. Rows are packed last, since x8 rotates them in place. */
__device__ inline void emit_tail(const iso_call &call, tile &t)
{
    const iso_view &addend = call.in[ISO_ADDEND], &rows = call.out[ISO_ROWS],
                   &columns = call.out[ISO_COLUMNS];
#pragma unroll
    for (int h = 0; h < 2; h++) {
        if (addend.type) {
            const span<> more = t.read(addend, h);
#pragma unroll
            for (int i = 0; i < LANE_VALUES; i++)
                t.half[h].v[i] += more.v[i];
        }
        if (call.out[0].type)
            t.half[h].store(iso_row(&call.out[0], t.row(h)) + t.first_col, t.count(h));
        if (t.count(h) < ISO_BLOCK)
            t.half[h].clear_from(t.count(h));
    }
    if (call.attrs.dither && (rows.type || columns.type))
        return pack_dithered(call, t);
    if (columns.type)
        pack_columns(columns, t);
#pragma unroll
    for (int h = 0; h < 2; h++)
        if (rows.type)
            pack_span(rows, t.half[h], t.row(h), t.first_col / ISO_BLOCK);
}

/* The shape and axis of a tail's outputs. */
ISO_INLINE const iso_view &result(const iso_call &call)
{
    return *iso_result(&call);
}

} // namespace iso
