/* The packs of weights, and column packs made from row packs. */
#include "backends/cuda/kernel.cuh"
#include "backends/cuda/strip.cuh"
#include "backends/cuda/tail.cuh"

namespace iso
{
namespace
{

__global__ void __launch_bounds__(STRIP_THREADS, 3)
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
        if (block < 0)
            return;
        const float scale = iso_norm_scale(most), inverse = 1 / scale;
        if (block == 0 && quad_lane() == 0)
            row_scales(pack, 0)[row] = scale;
        store_integers<4>(pack, row, block * ISO_BLOCK, [&](int i) { return iso_round(s.v[i], inverse); });
    });
}

void launch_pack_weight(launcher &on, const iso_call &call)
{
    const strip rows(call.in[0]);
    on.launch(pack_weight, rows.grid(padded_rows(call.in[0])), STRIP_THREADS, rows.shared_bytes(), call,
              rows);
}

/* A weight's column has one scale, so one launch finds the largest sum of squares of its tiles, in scratch,
 * and a second packs. */
enum class job { tiles, weight_scales, weight };

template <job JOB>
__global__ void __launch_bounds__(TILE_THREADS, 2) repack(const __grid_constant__ iso_call call)
{
    const iso_view &x = call.in[0], &pack = call.out[0];
    /* The second launch starts where the first has left the cache warm. */
    const int row_tile = JOB == job::weight ? gridDim.y - 1 - blockIdx.y : blockIdx.y;
    tile<> t(x, row_tile);
    if (!t.is_live())
        return;
    t.load_packed(x);
    unsigned *most = (unsigned *)call.scratch + t.first_col + threadIdx.x % ISO_BLOCK;
    const float squares = JOB == job::weight ? iso_float(*most) : column_squares(t);
    if (JOB == job::weight_scales) {
        /* Magnitudes are ordered as their bits are, with NaN on top. */
        if (threadIdx.x < ISO_BLOCK)
            atomicMax(most, iso_bits(fabsf(squares)));
        return;
    }
    float *scales = column_scales(pack, JOB == job::tiles ? row_tile : 0) + t.first_col;
    pack_columns(pack, t, share_column_scales(scales, squares));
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
