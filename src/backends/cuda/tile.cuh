/* A tile is 128 x 128 values held by a block of 256 threads. Warp w has rows 16w to 16w + 15, and each of its
 * quads has two spans, 8 rows apart: the two terms of a chain of iso_column_dot. */
#pragma once

#include "backends/cuda/span.cuh"

namespace iso
{

enum { TILE_THREADS = 256, TILE_WARPS = TILE_THREADS / 32 };

/* x counts blocks of columns, and y tiles of rows. */
inline dim3 tile_grid(const iso_view &v)
{
    return dim3(padded_cols(v) / ISO_BLOCK, padded_rows(v) / ISO_BLOCK);
}

struct tile {
    int first_row, first_col;
    int live, cols; /* of the whole matrix */
    span<> half[2];

    __device__ tile(const iso_view &shape, int row_tile = blockIdx.y, int block = blockIdx.x)
        : first_row(row_tile * ISO_BLOCK), first_col(block * ISO_BLOCK), live(iso_live(&shape)),
          cols(shape.cols)
    {
    }

    __device__ bool is_live() const
    {
        return first_row < live;
    }

    __device__ int row(int h) const
    {
        return first_row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / QUAD + 8 * h;
    }

    /* Of half[h].v[i], in the matrix. */
    __device__ int col(int i) const
    {
        return first_col + span<>::col(i);
    }

    /* How many values half[h]'s row has from first_col on. */
    __device__ int count(int h) const
    {
        return row(h) < live ? cols - first_col : 0;
    }

    /* The span of an f32 matrix that lies where half[h] does, or `shift` columns further. */
    __device__ span<> read(const iso_view &x, int h, int shift = 0) const
    {
        span<> s;
        s.load(iso_row(&x, row(h)) + first_col + shift, count(h));
        return s;
    }

    /* The same of a row pack, scaled. */
    __device__ span<> read_packed(const iso_view &x, int h, int shift = 0) const
    {
        const int first = first_col + shift;
        const float scale = count(h) ? row_scales(x, first / ISO_BLOCK)[row(h)] : 0;
        span<> s;
        s.load(pack_row(x, row(h)) + first, count(h));
#pragma unroll
        for (int i = 0; i < LANE_VALUES; i++)
            s.v[i] *= scale;
        return s;
    }

    __device__ void load(const iso_view &x)
    {
        half[0] = read(x, 0);
        half[1] = read(x, 1);
    }

    /* Writes what sum_columns gave this thread to the tile's row of `sums`. */
    __device__ void store_columns(const iso_view &sums, float sum) const
    {
        if ((int)threadIdx.x < min(ISO_BLOCK, cols - first_col))
            iso_row(&sums, first_row / ISO_BLOCK)[first_col + threadIdx.x] = sum;
    }

    /* Of an f32 matrix, if it is present. */
    __device__ void prefetch(const iso_view &x) const
    {
        const int first = quad_lane() * LANE_VALUES;
#pragma unroll
        for (int h = 0; h < 2; h++)
            if (x.type && first < count(h))
                prefetch_line(iso_row(&x, row(h)) + first_col + first);
    }

    /* The tile that comes `distance` blocks later in a tile_grid. */
    __device__ tile ahead(const iso_view &shape, int distance) const
    {
        const int block = first_col / ISO_BLOCK + distance;
        return tile(shape, first_row / ISO_BLOCK + block / gridDim.x, block % gridDim.x);
    }
};

/* How the parts of a column join: into its sum, or into its peak. */
template <bool PEAK> __device__ float join_parts(float a, float b)
{
    return PEAK ? iso_max_abs(a, b) : a + b;
}

/* Joins the sums of lanes DISTANCE apart. Each lane goes on with one half of its COUNT columns. */
template <bool PEAK, int COUNT, int DISTANCE> __device__ void fold_columns(float (&sums)[LANE_VALUES])
{
    const bool upper = threadIdx.x & DISTANCE;
#pragma unroll
    for (int i = 0; i < COUNT / 2; i++) {
        const float low = sums[i], high = sums[i + COUNT / 2];
        sums[i] = join_parts<PEAK>(upper ? high : low, __shfl_xor_sync(~0u, upper ? low : high, DISTANCE));
    }
}

/* The last steps of iso_column_dot, where part(warp) is the sum of a warp's 16 rows. */
template <bool PEAK, typename Part> __device__ float join_warps(Part part)
{
    const auto pair = [&](int warp) { return join_parts<PEAK>(part(warp), part(warp + 1)); };
    return join_parts<PEAK>(join_parts<PEAK>(pair(0), pair(2)), join_parts<PEAK>(pair(4), pair(6)));
}

/* Thread n gets column n % 128. */
template <bool PEAK> __device__ float join_tile(const float (&of_warp)[TILE_WARPS][ISO_BLOCK])
{
    __syncthreads();
    return join_warps<PEAK>([&](int warp) { return of_warp[warp][threadIdx.x % ISO_BLOCK]; });
}

/* The first steps of iso_column_dot: the sums of the warp's 16 rows. */
template <int RUN, bool PEAK, typename Step>
__device__ void sum_warp_columns(float *of_column, float start, Step step)
{
    float sums[LANE_VALUES];
#pragma unroll
    for (int i = 0; i < LANE_VALUES; i++)
        sums[i] = step(1, i, step(0, i, start));
    fold_columns<PEAK, 32, 4>(sums);
    fold_columns<PEAK, 16, 8>(sums);
    fold_columns<PEAK, 8, 16>(sums);
    const int first = (threadIdx.x & 4) * 4 + (threadIdx.x & 8) + (threadIdx.x & 16) / 4;
#pragma unroll
    for (int i = 0; i < 4; i++)
        of_column[first * QUAD + span<RUN>::col(i)] = sums[i];
}

/* iso_column_dot of every column, where step(h, i, chain) continues a chain with half[h].v[i]. Thread n < 128
 * gets the sum of the tile's column n. All threads call it, and pass a barrier before they call it again. */
template <int RUN, bool PEAK = false, typename Step> __device__ float sum_columns(float start, Step step)
{
    __shared__ float of_warp[TILE_WARPS][ISO_BLOCK];
    sum_warp_columns<RUN, PEAK>(of_warp[threadIdx.x / 32], start, step);
    return join_tile<PEAK>(of_warp);
}

/* What cell_scale needs of each column. */
__device__ inline float column_size(const tile &t, bool x8)
{
    if (x8)
        return sum_columns<4, true>(
            0, [&](int h, int i, float most) { return iso_max_abs(t.half[h].v[i], most); });
    return sum_columns<4>(ISO_COLUMN_FLOOR, [&](int h, int i, float chain) {
        return fmaf(t.half[h].v[i], t.half[h].v[i], chain);
    });
}

} // namespace iso
