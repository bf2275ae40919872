/* The packs of weights, and column packs made from row packs. */
#include <type_traits>

#include "backends/cuda/tail.cuh"
#include "backends/cuda/weight_rows.cuh"

namespace iso
{
namespace
{

template <bool X8>
__global__ void __launch_bounds__(STRIP_THREADS, STRIP_BLOCKS)
    pack_weight(const __grid_constant__ iso_call call, strip rows)
{
    pack_weight_strip<X8>(rows, call.in[0], call.out[0]);
}

void launch_pack_weight(launcher &on, const iso_call &call)
{
    const strip rows(on.gpu, call.in[0]);
    on.launch(call.out[0].x8 ? pack_weight<true> : pack_weight<false>, rows.grid(padded_rows(call.in[0])),
              STRIP_THREADS, rows.shared_bytes(), call, rows);
}

enum { WARP_ROWS = ISO_BLOCK / TILE_WARPS, LANE_COLS = ISO_BLOCK / 32 };

/* Repacking sums only down columns, so a lane takes four columns of all of its warp's rows. */
struct columns {
    vector<__half2, LANE_COLS / 2> integers[WARP_ROWS];
    float scales[WARP_ROWS];

    __device__ void load(const iso_view &x, int first_row, int col)
    {
        const float *of_row = row_scales(x, x.type == ISO_ROW_PACK ? col / ISO_BLOCK : 0) + first_row;
        const int rows = col < pack_stride(x) ? iso_live(&x) - first_row : 0;
#pragma unroll
        for (int r = 0; r < WARP_ROWS; r++) {
            integers[r] = {};
            if (r < rows)
                integers[r] = *(const vector<__half2, LANE_COLS / 2> *)(pack_row(x, first_row + r) + col);
        }
#pragma unroll
        for (int r = 0; r < WARP_ROWS; r += 4) {
            const vector<float, 4> four = *(const vector<float, 4> *)(of_row + r);
#pragma unroll
            for (int k = 0; k < 4; k++)
                scales[r + k] = r + k < rows ? four.at[k] : 0;
        }
    }

    __device__ float integer(int r, int c) const
    {
        const __half2 pair = integers[r].at[c / 2];
        return __half2float(c % 2 ? pair.y : pair.x);
    }

    __device__ float value(int r, int c) const
    {
        return integer(r, c) * scales[r];
    }

    /* As column_size. */
    __device__ float size() const
    {
        __shared__ __align__(16) float of_warp[TILE_WARPS][ISO_BLOCK];
#pragma unroll
        for (int c = 0; c < LANE_COLS; c++) {
            const auto chain = [&](int r) {
                const float a = value(r, c), b = value(r + 8, c);
                return fmaf(b, b, fmaf(a, a, ISO_COLUMN_FLOOR));
            };
            const auto four = [&](int r) {
                return (chain(r) + chain(r + 1)) + (chain(r + 2) + chain(r + 3));
            };
            of_warp[threadIdx.x / 32][threadIdx.x % 32 * LANE_COLS + c] = four(0) + four(4);
        }
        return join_tile<false>(of_warp);
    }
};

/* The same of an x8 pack, whose rows are turned back. */
struct x8_columns {
    enum { TURN_LANES = ISO_TURN / LANE_COLS, TURN_WARPS = ISO_TURN / WARP_ROWS };
    float v[LANE_COLS][WARP_ROWS];

    /* The butterflies between lanes come first, since sums of 16 bytes are exact in fp16. */
    __device__ void load(const iso_view &x, int first_row, int col)
    {
        columns from;
        from.load(x, first_row, col);
        const bool whole = (col | (ISO_TURN - 1)) < x.cols;
#pragma unroll
        for (int r = 0; r < WARP_ROWS; r++) {
#pragma unroll
            for (int distance = 1; distance < TURN_LANES; distance *= 2)
#pragma unroll
                for (__half2 &pair : from.integers[r].at)
                    if (const __half2 other = __shfl_xor_sync(~0u, pair, distance); whole)
                        pair = __hfma2(pair, __float2half2_rn(butterfly_sign(distance)), other);
            float row[] = {from.integer(r, 0), from.integer(r, 1), from.integer(r, 2), from.integer(r, 3)};
            if (whole)
                butterflies<LANE_COLS>(row);
#pragma unroll
            for (int c = 0; c < LANE_COLS; c++)
                v[c][r] = row[c] * (whole ? rotation<LANE_COLS, TURN_LANES>::factor(c) : 1) * from.scales[r];
        }
    }

    /* iso_rotate down each column, if this warp's rows are in a `whole` turn. */
    __device__ void rotate(bool whole)
    {
        __shared__ float4 parts[2][TILE_WARPS][WARP_ROWS / 4][32];
        const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
        for (int c = 0; c < LANE_COLS; c++) {
            auto &of_warp = parts[c % 2];
            if (whole) {
#pragma unroll
                for (int r = 0; r < WARP_ROWS; r++)
                    v[c][r] *= iso_turn_factor(warp % TURN_WARPS * WARP_ROWS + r);
                butterflies<WARP_ROWS>(v[c]);
#pragma unroll
                for (int r = 0; r < WARP_ROWS; r += 4)
                    of_warp[warp][r / 4][lane] = {v[c][r], v[c][r + 1], v[c][r + 2], v[c][r + 3]};
            }
            __syncthreads();
#pragma unroll
            for (int r = 0; r < WARP_ROWS && whole; r += 4) {
                const auto part = [&](int distance) {
                    return *(const vector<float, 4> *)&of_warp[warp ^ distance][r / 4][lane];
                };
                const vector<float, 4> near = part(1), far = part(2), farthest = part(3);
#pragma unroll
                for (int k = 0; k < 4; k++)
                    v[c][r + k] = fmaf(fmaf(v[c][r + k], butterfly_sign(32), near.at[k]), butterfly_sign(64),
                                       fmaf(far.at[k], butterfly_sign(32), farthest.at[k]));
            }
        }
    }

    __device__ float value(int r, int c) const
    {
        return v[c][r];
    }

    __device__ float size() const
    {
        __shared__ __align__(16) float of_warp[TILE_WARPS][ISO_BLOCK];
#pragma unroll
        for (int c = 0; c < LANE_COLS; c++) {
            float most = 0;
#pragma unroll
            for (int r = 0; r < WARP_ROWS; r++)
                most = iso_max_abs(v[c][r], most);
            of_warp[threadIdx.x / 32][threadIdx.x % 32 * LANE_COLS + c] = most;
        }
        return join_tile<true>(of_warp);
    }
};

template <typename Columns>
__device__ void store(const Columns &own, const iso_view &pack, int first_row, int col, const float *inverses)
{
    const auto inverse = *(const vector<float, LANE_COLS> *)(inverses + col % ISO_BLOCK);
#pragma unroll
    for (int r = 0; r < WARP_ROWS; r++) {
        const auto pair = [&](int c) {
            return __floats2half2_rn(iso_round(own.value(r, c), inverse.at[c]),
                                     iso_round(own.value(r, c + 1), inverse.at[c + 1]));
        };
        *(vector<__half2, LANE_COLS / 2> *)(pack_row(pack, first_row + r) + col) = {pair(0), pair(2)};
    }
}

/* A weight's column has one scale, so one launch finds the largest size of its tiles, in scratch, and a
 * second packs. */
enum class job { tiles, weight_scales, weight };

template <job JOB, bool X8>
__global__ void __launch_bounds__(TILE_THREADS, X8 ? 2 : 3) repack(const __grid_constant__ iso_call call)
{
    const iso_view &x = call.in[0], &pack = call.out[0];
    /* The second launch starts where the first has left the cache warm. */
    const int row_tile = JOB == job::weight ? gridDim.y - 1 - blockIdx.y : blockIdx.y;
    const int first_row = row_tile * ISO_BLOCK + threadIdx.x / 32 * WARP_ROWS,
              first_col = blockIdx.x * ISO_BLOCK;
    const int col = first_col + threadIdx.x % 32 * LANE_COLS;
    if (row_tile * ISO_BLOCK >= iso_live(&x))
        return;
    std::conditional_t<X8, x8_columns, columns> own;
    own.load(x, first_row, col);
    if constexpr (X8 && JOB != job::tiles)
        own.rotate((first_row | (ISO_TURN - 1)) < x.rows);
    unsigned *most = (unsigned *)call.scratch + first_col + threadIdx.x % ISO_BLOCK;
    const float size = JOB == job::weight ? iso_float(*most) : own.size();
    if (JOB == job::weight_scales) {
        /* Magnitudes are ordered as their bits are, with NaN on top. */
        if (threadIdx.x < ISO_BLOCK)
            atomicMax(most, iso_bits(fabsf(size)));
        return;
    }
    const float *inverses =
        share_column_scales(column_scales(pack, JOB == job::tiles ? row_tile : 0) + first_col, X8, size);
    if (col < pack_stride(pack))
        store(own, pack, first_row, col, inverses);
}

size_t repack_scratch(const device &, const iso_call &call)
{
    return call.out[0].type == ISO_WEIGHT_COLUMNS ? sizeof(unsigned) * padded_cols(call.in[0]) : 0;
}

template <bool X8> void launch_repack_as(launcher &on, const iso_call &call)
{
    const dim3 grid = tile_grid(call.in[0]);
    if (call.out[0].type == ISO_COLUMN_PACK)
        return on.launch(repack<job::tiles, X8>, grid, TILE_THREADS, 0, call);
    on.check(cudaMemsetAsync(call.scratch, 0, repack_scratch(on.gpu, call), on.stream));
    on.launch(repack<job::weight_scales, X8>, grid, TILE_THREADS, 0, call);
    on.launch(repack<job::weight, X8>, grid, TILE_THREADS, 0, call);
}

void launch_repack(launcher &on, const iso_call &call)
{
    call.out[0].x8 ? launch_repack_as<true>(on, call) : launch_repack_as<false>(on, call);
}

const registration kernels[] = {
    kernel{GENERAL, is_kind<ISO_OP_PACK_WEIGHT>, launch_pack_weight},
    kernel{GENERAL, is_kind<ISO_OP_REPACK>, launch_repack, repack_scratch},
};

} // namespace
} // namespace iso
