/* The packs of weights, and column packs made from row packs. */
#include "backends/cuda/kernel.cuh"
#include "backends/cuda/strip.cuh"
#include "backends/cuda/tail.cuh"

namespace iso
{
namespace
{

__global__ void __launch_bounds__(STRIP_THREADS, STRIP_BLOCKS)
    pack_weight(const __grid_constant__ iso_call call, strip rows)
{
    const iso_view &pack = call.out[0];
    float most = 0;
    const auto finish = [&](const float *squares) {
        for (int block = quad_lane(); block < rows.blocks; block += QUAD)
            most = iso_max_abs(squares[block], most);
        most = iso_max_abs(quad_partner(most, 1), most);
        most = iso_max_abs(quad_partner(most, 2), most);
    };
    rows.visit(call.in[0], padded_rows(pack), finish, [&](const span<> &s, int row, int block, int) {
        const float scale = iso_norm_scale(most), inverse = 1 / scale;
        if (block == 0 && quad_lane() == 0)
            row_scales(pack, 0)[row] = scale;
        store_integers(pack, row, block, [&](int i) { return iso_round(s.v[i], inverse); });
    });
}

void launch_pack_weight(launcher &on, const iso_call &call)
{
    const strip rows(on.gpu, call.in[0]);
    on.launch(pack_weight, rows.grid(padded_rows(call.in[0])), STRIP_THREADS, rows.shared_bytes(), call,
              rows);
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

    __device__ float value(int r, int c) const
    {
        const __half2 pair = integers[r].at[c / 2];
        return __half2float(c % 2 ? pair.y : pair.x) * scales[r];
    }

    /* As column_squares. */
    __device__ float squares() const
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
        return join_warps(of_warp);
    }

    __device__ void store(const iso_view &pack, int first_row, int col, const float *inverses) const
    {
        const auto inverse = *(const vector<float, LANE_COLS> *)(inverses + col % ISO_BLOCK);
#pragma unroll
        for (int r = 0; r < WARP_ROWS; r++) {
            const auto pair = [&](int c) {
                return __floats2half2_rn(iso_round(value(r, c), inverse.at[c]),
                                         iso_round(value(r, c + 1), inverse.at[c + 1]));
            };
            *(vector<__half2, LANE_COLS / 2> *)(pack_row(pack, first_row + r) + col) = {pair(0), pair(2)};
        }
    }
};

/* A weight's column has one scale, so one launch finds the largest sum of squares of its tiles, in scratch,
 * and a second packs. */
enum class job { tiles, weight_scales, weight };

template <job JOB>
__global__ void __launch_bounds__(TILE_THREADS, 3) repack(const __grid_constant__ iso_call call)
{
    const iso_view &x = call.in[0], &pack = call.out[0];
    /* The second launch starts where the first has left the cache warm. */
    const int row_tile = JOB == job::weight ? gridDim.y - 1 - blockIdx.y : blockIdx.y;
    const int first_row = row_tile * ISO_BLOCK + threadIdx.x / 32 * WARP_ROWS,
              first_col = blockIdx.x * ISO_BLOCK;
    const int col = first_col + threadIdx.x % 32 * LANE_COLS;
    if (row_tile * ISO_BLOCK >= iso_live(&x))
        return;
    columns own;
    own.load(x, first_row, col);
    unsigned *most = (unsigned *)call.scratch + first_col + threadIdx.x % ISO_BLOCK;
    const float squares = JOB == job::weight ? iso_float(*most) : own.squares();
    if (JOB == job::weight_scales) {
        /* Magnitudes are ordered as their bits are, with NaN on top. */
        if (threadIdx.x < ISO_BLOCK)
            atomicMax(most, iso_bits(fabsf(squares)));
        return;
    }
    const float *inverses =
        share_column_scales(column_scales(pack, JOB == job::tiles ? row_tile : 0) + first_col, squares);
    if (col < pack_stride(pack))
        own.store(pack, first_row, col, inverses);
}

size_t repack_scratch(const device &, const iso_call &call)
{
    return call.out[0].type == ISO_WEIGHT_COLUMNS ? sizeof(unsigned) * padded_cols(call.in[0]) : 0;
}

void launch_repack(launcher &on, const iso_call &call)
{
    const dim3 grid = tile_grid(call.in[0]);
    if (call.out[0].type == ISO_COLUMN_PACK)
        return on.launch(repack<job::tiles>, grid, TILE_THREADS, 0, call);
    on.check(cudaMemsetAsync(call.scratch, 0, repack_scratch(on.gpu, call), on.stream));
    on.launch(repack<job::weight_scales>, grid, TILE_THREADS, 0, call);
    on.launch(repack<job::weight>, grid, TILE_THREADS, 0, call);
}

const registration kernels[] = {
    kernel{GENERAL, is_kind<ISO_OP_PACK_WEIGHT>, launch_pack_weight},
    kernel{GENERAL, is_kind<ISO_OP_REPACK>, launch_repack, repack_scratch},
};

} // namespace
} // namespace iso
