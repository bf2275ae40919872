/* RMS norm and its gradient, each in one pass over memory. */
#include "backends/cuda/kernel.cuh"
#include "backends/cuda/strip.cuh"
#include "backends/cuda/tail.cuh"

namespace iso
{
namespace
{

__global__ void __launch_bounds__(STRIP_THREADS, STRIP_BLOCKS)
    rms_norm(const __grid_constant__ iso_call call, strip rows)
{
    const iso_view &x = call.in[0], &pack = call.out[ISO_ROWS];
    if (blockIdx.x * rows.rows >= iso_live(&x))
        return;
    float inverse;
    const auto finish = [&](const float *squares) {
        const float sum = quad_sum(rows.blocks, [&](int n, float chain) { return chain + squares[n]; });
        inverse = iso_inverse_rms(sum, x.cols, call.attrs.scalar);
    };
    rows.visit(x, iso_live(&x), finish, [&](span<> &y, int row, int block, int count) {
        span<> weight;
        weight.load((const float *)call.in[1].data + block * ISO_BLOCK, count);
#pragma unroll
        for (int i = 0; i < LANE_VALUES; i++)
            y.v[i] = y.v[i] * inverse * weight.v[i];
        if (count < ISO_BLOCK)
            y.clear_from(count);
        if (block == 0 && quad_lane() == 0)
            *iso_row(&call.out[1], row) = inverse;
        if (call.out[0].type)
            y.store(iso_row(&call.out[0], row) + block * ISO_BLOCK, count);
        if (pack.type)
            pack_span(pack, y, row, block);
    });
}

bool accepts_norm(const device &, const iso_call &call)
{
    return call.kind == ISO_OP_RMS_NORM && !call.in[ISO_ADDEND].type && !call.out[ISO_COLUMNS].type &&
           !call.attrs.dither;
}

void launch_norm(launcher &on, const iso_call &call)
{
    const strip rows(on.gpu, call.in[0]);
    on.launch(rms_norm, rows.grid(call.in[0].rows), STRIP_THREADS, rows.shared_bytes(), call, rows);
}

/* The gradient needs sums along whole rows and down whole tiles. So the tiles of a row of tiles publish their
 * blocks' sums in scratch and meet, with their values still in registers. Where a row has too many tiles to
 * be on the device together, one launch publishes and a second finishes. */
enum class phase { both, publish, finish };

/* Both kinds of counter wrap to zero, ready for the next run. */
struct meeting {
    unsigned *tickets, *arrivals;

    /* Tiles go out in the order in which blocks start, so none waits for a block that cannot start. */
    __device__ unsigned take_tile() const
    {
        __shared__ unsigned ticket;
        if (threadIdx.x == 0)
            ticket = atomicInc(tickets, gridDim.x * gridDim.y - 1);
        __syncthreads();
        return ticket;
    }

    __device__ void arrive(int row_tile) const
    {
        __syncthreads();
        if (threadIdx.x == 0) {
            __threadfence();
            atomicInc(arrivals + row_tile, gridDim.x - 1);
        }
    }

    __device__ void wait(int row_tile) const
    {
        if (threadIdx.x == 0) {
            while (*(volatile unsigned *)(arrivals + row_tile)) {
            }
            __threadfence();
        }
        __syncthreads();
    }
};

__global__ void __launch_bounds__(TILE_THREADS, 1)
    rms_norm_grad(const __grid_constant__ iso_call call, meeting tiles, phase part, int ahead)
{
    const iso_view &x = call.in[0];
    const unsigned number = tiles.take_tile();
    const int blocks = gridDim.x, row_tile = number / blocks, block = number % blocks;
    tile t(x, row_tile, block);
    if (!t.is_live())
        return;
    t.load(call.in[3]);
    span<> normed[2] = {t.read(x, 0), t.read(x, 1)}, weight;
    weight.load((const float *)call.in[1].data + t.first_col, x.cols - t.first_col);
    float inverse[2], *row_sums[2];
#pragma unroll
    for (int h = 0; h < 2; h++) {
        inverse[h] = t.count(h) ? *iso_row(&call.in[2], t.row(h)) : 0;
        row_sums[h] = (float *)call.scratch + (size_t)t.row(h) * blocks;
    }
    t.prefetch(call.in[ISO_ADDEND]);
#pragma unroll
    for (int h = 0; h < 2; h++) {
#pragma unroll
        for (int i = 0; i < LANE_VALUES; i++)
            normed[h].v[i] *= inverse[h];
        const float sum = span<>::sum(0, [&](int i, float chain) {
            return span<>::col(i) < t.count(h) ? fmaf(t.half[h].v[i] * weight.v[i], normed[h].v[i], chain)
                                               : chain;
        });
        if (part != phase::finish && quad_lane() == 0)
            row_sums[h][block] = sum;
    }
    if (part == phase::publish)
        return;
    if (part == phase::both)
        tiles.arrive(row_tile);
    const float of_column = sum_columns<4>(
        0, [&](int h, int i, float chain) { return fmaf(t.half[h].v[i], normed[h].v[i], chain); });
    t.store_columns(call.out[1], of_column);
    t.ahead(x, ahead).prefetch(x);
    t.ahead(x, ahead).prefetch(call.in[3]);
    tiles.wait(row_tile);
#pragma unroll
    for (int h = 0; h < 2; h++) {
        /* A row of one block has that block's sum as it is, -0 included. */
        const float sum = blocks == 1 ? __ldcg(row_sums[h]) : quad_sum(blocks, [&](int n, float chain) {
            return chain + __ldcg(row_sums[h] + n);
        });
        const float mean = sum * (1 / (float)x.cols);
#pragma unroll
        for (int i = 0; i < LANE_VALUES; i++)
            t.half[h].v[i] = fmaf(normed[h].v[i], -mean, t.half[h].v[i] * weight.v[i]) * inverse[h];
    }
    emit_tail(call, t);
}

void launch_norm_grad(launcher &on, const iso_call &call)
{
    const dim3 grid = tile_grid(call.in[0]);
    unsigned *counters = (unsigned *)on.keep((1 + grid.y) * sizeof *counters);
    const meeting tiles = {counters, counters + 1};
    const int ahead = on.gpu.processors / 2;
    if (2 * (int)grid.x <= on.gpu.processors)
        return on.launch(rms_norm_grad, grid, TILE_THREADS, 0, call, tiles, phase::both, ahead);
    for (phase part : {phase::publish, phase::finish})
        on.launch(rms_norm_grad, grid, TILE_THREADS, 0, call, tiles, part, ahead);
}

size_t norm_grad_scratch(const device &, const iso_call &call)
{
    return sizeof(float) * padded_rows(call.in[0]) * tile_grid(call.in[0]).x;
}

const registration kernels[] = {
    kernel{GENERAL, accepts_norm, launch_norm},
    kernel{GENERAL, is_kind<ISO_OP_RMS_NORM_GRAD>, launch_norm_grad, norm_grad_scratch},
};

} // namespace
} // namespace iso
