/* Packs the operands of a forward pass that starts from f32. Keys and values go first, in a kernel of their
 * own. Each group packs its own queries, so that arithmetic hides the time that they take to read. */
#pragma once

#include "backends/cuda/attention/head_row.cuh"
#include "backends/cuda/attention/tasks.cuh"
#include "ops/attention_operands.h"

namespace iso::attention
{

/* The first block lists the tasks. In the others a warp takes one head of eight rows. */
template <typename Cores, int PANELS>
__global__ __launch_bounds__(PREPARE_THREADS) void pack_keys(const __grid_constant__ iso_call call,
                                                             const __grid_constant__ iso_view pack,
                                                             const __grid_constant__ task_list list)
{
    const iso_heads &h = call.attrs.heads;
    if (blockIdx.x == 0)
        return list.fill<PREPARE_THREADS>(call.in[1], h);
    const unsigned warp = (blockIdx.x - 1) * (PREPARE_THREADS / 32) + threadIdx.x / 32;
    const int head = h.heads + warp % (2 * h.kv_heads), first_row = warp / (2 * h.kv_heads) * 8,
              live = iso_live(&pack);
    if (first_row >= live)
        return;
    const int row = min(first_row + (int)threadIdx.x % 32 / QUAD, live - 1);
    int col = head * h.head_size;
    __half *to = pack_row(pack, row) + col;
    const iso_view *source = iso_head_source(&call, &col);

    head_row<PANELS, Cores::ROW_RUN> x;
    x.read(x.runs, iso_row(source, row) + col, h.head_size);
    const float scale = head < h.heads + h.kv_heads ? x.norm_scale() : x.value_scale();
    if (quad_lane() == 0)
        row_scales(pack, head)[row] = scale;
    x.round(scale, [&](int, int channel, auto integers) {
        if (channel < h.head_size)
            *(decltype(integers) *)(to + channel) = integers;
    });
}

/* A group packs one head of a run into `panels`, and each thread gets the scales of its two queries. */
template <int RUN, int PANELS>
ISO_DEVICE void pack_queries(panel (&panels)[PANELS], float (&scales)[2], const iso_view &from, int size,
                             const iso_run &run, int head)
{
    using row_type = head_row<PANELS, RUN>;
    row_type rows[2];
#pragma unroll
    for (int side = 0; side < 2; side++)
        row_type::read(rows[side].runs, iso_row(&from, row_to_read(run, side)) + head * size, size);
#pragma unroll
    for (int side = 0; side < 2; side++) {
        scales[side] = rows[side].norm_scale();
        rows[side].round(scales[side], [&](int n, int, auto integers) {
            row_type::place(panels, held_row(side), n) = integers;
        });
    }
}

/* Copies them to the head pack, for the backward pass. */
template <int PANELS>
ISO_DEVICE void keep_queries(const iso_view &pack, const panel (&panels)[PANELS], const float (&scales)[2],
                             const iso_run &run, int head)
{
    store_panels(pack_row(pack, run.row) + head * pack.head_size, pack_stride(pack), panels, run.count,
                 pack.head_size);
    if (const int side = quad_lane(); side < 2 && held_row(side) < run.count)
        row_scales(pack, head)[run.row + held_row(side)] = side ? scales[1] : scales[0];
}

} // namespace iso::attention
