/* The gradients that are plain sums over tokens: of biases, norm weights and embeddings. */
#include "backends/cuda/kernel.cuh"
#include "backends/cuda/tile.cuh"

namespace iso
{
namespace
{

enum { THREADS = 128, ID_VALUES = 8, JOIN_THREADS = 512, JOIN_TILES = 256 };

/* One value of a parameter's gradient, as iso_join_groups sums it. Tiles that add nothing may be skipped. */
struct grouped_sum {
    float total, chain;
    int group;

    __device__ void open(const iso_call &call, const iso_axis *axis, size_t at)
    {
        total = axis->flags & ISO_ADDS ? ((const float *)call.out[0].data)[at] : 0;
        chain = axis->flags & ISO_RESUMES ? ((const float *)call.out[1].data)[at] : 0;
        group = axis->tiles[0].group;
    }

    __device__ void move_to(int next)
    {
        if (next != group)
            total += chain, chain = 0, group = next;
    }

    /* Nothing suspends if there is an addend. */
    __device__ void close(const iso_call &call, const iso_axis *axis, size_t at, float addend = -0.0f)
    {
        const bool suspends = axis->flags & ISO_SUSPENDS;
        if (axis->live) {
            move_to(axis->tiles[iso_live_tiles(axis) - 1].group);
            if (!suspends || group != axis->tiles[0].group)
                ((float *)call.out[0].data)[at] = suspends ? total : total + chain + addend;
        }
        if (suspends)
            ((float *)call.out[1].data)[at] = chain;
    }
};

__global__ void __launch_bounds__(TILE_THREADS, 2) column_sums(const __grid_constant__ iso_call call)
{
    tile t(call.in[0]);
    if (!t.is_live())
        return;
    t.load(call.in[0]);
    const float sum = sum_columns<4>(0, [&](int h, int i, float chain) { return chain + t.half[h].v[i]; });
    t.store_columns(call.out[0], sum);
}

/* A chain is one addition after another, so all warps fetch for the first, which has a lane for each column.
 */
__global__ void __launch_bounds__(JOIN_THREADS) join_tiles(const __grid_constant__ iso_call call)
{
    __shared__ float terms[JOIN_TILES][32];
    __shared__ int groups[JOIN_TILES];
    const iso_axis *axis = (const iso_axis *)call.in[1].data;
    const int lane = threadIdx.x % 32, col = blockIdx.x * 32 + lane, tiles = iso_live_tiles(axis);
    const bool inside = col < call.in[0].cols, adds = inside && threadIdx.x < 32;
    grouped_sum sum;
    if (adds)
        sum.open(call, axis, col);
    for (int first = 0; first < tiles; first += JOIN_TILES) {
        const int count = min(tiles - first, JOIN_TILES);
#pragma unroll
        for (int turn = 0; turn < JOIN_TILES; turn += JOIN_THREADS / 32)
            if (const int n = turn + threadIdx.x / 32; inside && n < count)
                terms[n][lane] = iso_row(&call.in[0], first + n)[col];
        if ((int)threadIdx.x < count)
            groups[threadIdx.x] = axis->tiles[first + threadIdx.x].group;
        __syncthreads();
        if (adds)
#pragma unroll 8
            for (int n = 0; n < count; n++) {
                sum.move_to(groups[n]);
                sum.chain += terms[n][lane];
            }
        __syncthreads();
    }
    if (adds)
        sum.close(call, axis, col);
}

/* A block sums some columns of the rows of one id. */
__global__ void gather_grad(const __grid_constant__ iso_call call)
{
    const iso_view &dy = call.in[0];
    const iso_axis *axis = dy.axis;
    const int32_t *offsets = (const int32_t *)call.in[1].data, *rows = offsets + call.out[0].rows + 1;
    const int id = blockIdx.x, begin = offsets[id], end = offsets[id + 1], tiles = iso_live_tiles(axis);
    if (begin == end && axis->flags == ISO_ADDS)
        return;
    const auto each_column = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < ID_VALUES; i++)
            if (const int col = (blockIdx.y * ID_VALUES + i) * THREADS + threadIdx.x; col < dy.cols)
                visit(i, col);
    };
    grouped_sum sums[ID_VALUES];
    float addends[ID_VALUES];
    each_column([&](int i, int col) {
        addends[i] = call.in[ISO_ADDEND].type ? iso_row(&call.in[ISO_ADDEND], id)[col] : -0.0f;
    });
    each_column([&](int i, int col) { sums[i].open(call, axis, (size_t)id * dy.cols + col); });
#pragma unroll 4
    for (int at = begin; at < end; at++) {
        const int row = rows[at];
        if (row / ISO_BLOCK < tiles)
            each_column([&](int i, int col) {
                sums[i].move_to(axis->tiles[row / ISO_BLOCK].group);
                sums[i].chain += iso_row(&dy, row)[col];
            });
    }
    each_column([&](int i, int col) { sums[i].close(call, axis, (size_t)id * dy.cols + col, addends[i]); });
}

bool takes_gather_grad(const device &, const iso_call &call)
{
    const bool only_adds =
        call.in[ISO_ADDEND].type && !call.out[ISO_ROWS].type && !call.out[ISO_COLUMNS].type;
    return call.kind == ISO_OP_GATHER_GRAD || (call.kind == ISO_OP_GATHER_GRAD_ADD && only_adds);
}

const registration kernels[] = {
    kernel{GENERAL, is_kind<ISO_OP_COLUMN_SUMS>,
           [](launcher &on, const iso_call &call) {
               on.launch(column_sums, tile_grid(call.in[0]), TILE_THREADS, 0, call);
           }},
    kernel{GENERAL, is_kind<ISO_OP_JOIN_TILES>,
           [](launcher &on, const iso_call &call) {
               on.launch(join_tiles, ISO_CEIL_DIV(call.in[0].cols, 32), JOIN_THREADS, 0, call);
           }},
    kernel{GENERAL, takes_gather_grad,
           [](launcher &on, const iso_call &call) {
               const dim3 grid(call.out[0].rows, ISO_CEIL_DIV(call.out[0].cols, THREADS * ID_VALUES));
               on.launch(gather_grad, grid, THREADS, 0, call);
           }},
};

} // namespace
} // namespace iso
