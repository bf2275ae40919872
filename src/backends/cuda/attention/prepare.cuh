/* The packs that only attention's gradient needs: Q and K by channel, and dO. They live in scratch. */
#pragma once

#include "backends/cuda/attention/forward.cuh"

namespace iso::attention
{

struct gradient_scratch {
    task_list by_queries, by_keys;
    int *wild;                     /* whether any log-sum is not tame */
    integer_heads pack;            /* the head pack itself */
    __half *packs;                 /* [head][row][padded channel]: queries and keys by channel, then dO */
    column_floats *channel_scales; /* [run][query or key head][panel] */
    query_notes *notes;            /* [head][row] */
    int packed_heads;              /* query and key heads */

    ISO_DEVICE int row_of(int head, int row) const
    {
        return head * pack.rows + row;
    }

    template <int SIZE> ISO_DEVICE column_floats *scales_of(int run_index, int head) const
    {
        return channel_scales + ((size_t)run_index * packed_heads + head) * (SIZE / ISO_RUN);
    }
};

/* A group repacks one head of one run with a scale for each channel. Of each panel, a warp takes 16
 * channels, and a lane four channels of every eighth token. The last token stands in for missing ones. */
template <int SIZE>
ISO_DEVICE void pack_channels(const iso_view &pack, const gradient_scratch &scratch, const iso_run &run,
                              int run_index, int head)
{
    const int first_token = threadIdx.x % 32 / 4,
              channel = threadIdx.x % GROUP / 32 * 16 + threadIdx.x % 4 * 4;
    const auto token = [&](int n) { return (unsigned)min(first_token + 8 * n, run.count - 1); };
    const float *token_scales = row_scales(pack, head) + run.row;
    const auto *from = (const __half2 *)(scratch.pack.at(head, run.row) + channel);
    auto *to = (uint2 *)(scratch.packs + (size_t)scratch.row_of(head, run.row) * SIZE + channel);
    column_floats *channel_scales = scratch.scales_of<SIZE>(run_index, head);
#pragma unroll 1
    for (int first = 0; first < SIZE;
         first += ISO_RUN, from += ISO_RUN / 2, to += ISO_RUN / 4, channel_scales++) {
        float x[8][4], scale[4] = {}, inverse[4];
#pragma unroll
        for (int n = 0; n < 8; n++) {
            __half2 stored[2] = {};
#pragma unroll
            for (int k = 0; k < 2; k++)
                if (first + channel + 2 * k < scratch.pack.size)
                    stored[k] = __ldg(from + token(n) * (scratch.pack.row_stride / 2u) + k);
            const float token_scale = __ldg(token_scales + token(n));
#pragma unroll
            for (int k = 0; k < 4; k++) {
                x[n][k] = __half2float(((const __half *)stored)[k]) * token_scale;
                scale[k] = iso_max_abs(x[n][k], scale[k]);
            }
        }
#pragma unroll
        for (int k = 0; k < 4; k++) {
#pragma unroll
            for (int distance = 4; distance < 32; distance *= 2)
                scale[k] = iso_max_abs(__shfl_xor_sync(ALL_LANES, scale[k], distance), scale[k]);
            scale[k] = iso_peak_scale(scale[k]);
            inverse[k] = reciprocal(scale[k]);
        }
        if (first_token == 0) {
            *(float2 *)&channel_scales->slots[column_floats::slot(channel + 1)] = {scale[1], scale[0]};
            *(float2 *)&channel_scales->slots[column_floats::slot(channel + 3)] = {scale[3], scale[2]};
        }
#pragma unroll
        for (int n = 0; n < 8; n++)
            to[token(n) * (SIZE / 4)] = {round_pair(x[n][0], inverse[0], x[n][1], inverse[1]),
                                         round_pair(x[n][2], inverse[2], x[n][3], inverse[3])};
    }
}

/* What a thread reads of one of its queries. A missing one stands in for the run's first. */
template <int PANELS> struct query_row {
    static constexpr int SIZE = PANELS * ISO_RUN, PAIRS = SIZE / 8;
    float2 x[PAIRS]; /* dO */
    __half2 out[PAIRS];
    float out_scales[2]; /* O's head may lie in two blocks */
    int in_first_block;  /* how many of its channels do, from the thread's first on */
    float query_scale, log_sum;

    ISO_DEVICE query_row(const iso_call &call, const iso_run &run, int head, int side)
    {
        const int row = run.row + (held_row(side) < run.count ? held_row(side) : 0);
        const int size = call.attrs.heads.head_size, col = head * size + held_column(0);
        out_scales[0] = row_scales(call.in[2], head * size / ISO_BLOCK)[row];
        out_scales[1] = row_scales(call.in[2], (head * size + size - 1) / ISO_BLOCK)[row];
        in_first_block = ISO_BLOCK - head * size % ISO_BLOCK - held_column(0);
        query_scale = row_scales(call.in[0], head)[row] * (call.attrs.scalar * ISO_LOG2_E);
        log_sum = iso_row(&call.in[3], row)[head];
        const auto *d_out = (const float2 *)(iso_row(&call.in[4], row) + col);
        const auto *stored = (const __half2 *)(pack_row(call.in[2], row) + col);
#pragma unroll
        for (int n = 0; n < PAIRS; n++) {
            x[n] = {}, out[n] = {};
            if (held_column(4 * n) < size)
                x[n] = __ldg(d_out + 4 * n), out[n] = __ldg(stored + 4 * n);
        }
    }

    ISO_DEVICE query_notes pack(panel (&panels)[PANELS], int side) const
    {
        row_chains squares = {ISO_ROW_FLOOR, ISO_ROW_FLOOR, ISO_ROW_FLOOR, ISO_ROW_FLOOR}, dot = {};
        const auto add_pair = [](row_chains &sum, int n, float2 a, float2 b) {
            sum.of_value(4 * n) = fmaf(a.x, b.x, sum.of_value(4 * n));
            sum.of_value(4 * n + 1) = fmaf(a.y, b.y, sum.of_value(4 * n + 1));
        };
        float peak = 0;
#pragma unroll
        for (int n = 0; n < PAIRS; n++) {
            add_pair(squares, n, x[n], x[n]);
            peak = iso_max_abs(x[n].y, iso_max_abs(x[n].x, peak));
        }
        peak = across_quad(peak, [](float a, float b) { return iso_max_abs(a, b); });
        const float scale = iso_value_scale(squares.total(), peak), inverse = reciprocal(scale);

#pragma unroll
        for (int n = 0; n < PAIRS; n++) {
            const uint32_t pair = scale == scale ? round_pair(x[n].x, inverse, x[n].y, inverse) : 0;
            ((uint32_t *)&panels[n / 8].chunks[panel::place(held_row(side), n % 8)])[threadIdx.x % 4] = pair;
            const float2 stored = __half22float2(out[n]);
            const float out_scale = 8 * n < in_first_block ? out_scales[0] : out_scales[1];
            add_pair(dot, n, __half22float2((const __half2 &)pair),
                     {stored.x * out_scale, stored.y * out_scale});
        }
        return {query_scale, log_sum, scale, dot.total() * scale};
    }
};

/* A group packs dO into `panels` and takes its queries' notes. Both also go to scratch. */
template <int PANELS>
ISO_DEVICE void pack_d_out(panel (&panels)[PANELS], query_notes (&notes)[2], const iso_call &call,
                           const gradient_scratch &scratch, const iso_run &run, int head)
{
    const query_row<PANELS> rows[2] = {{call, run, head, 0}, {call, run, head, 1}};
#pragma unroll
    for (int side = 0; side < 2; side++) {
        notes[side] = rows[side].pack(panels, side);
        if (held_row(side) < run.count && threadIdx.x % 4 == 0)
            scratch.notes[scratch.row_of(head, run.row + held_row(side))] = notes[side];
    }
    __syncwarp();
    const int first_token = threadIdx.x % GROUP / 32 * 16 + threadIdx.x % 32 / 8, chunk = threadIdx.x % 8;
    const size_t first_row = scratch.row_of(scratch.packed_heads + head, run.row + first_token);
    uint4 *to = (uint4 *)scratch.packs + first_row * PANELS * 8 + chunk;
#pragma unroll
    for (int skip = 0; skip < 16; skip += 4)
#pragma unroll
        for (int n = 0; n < PANELS; n++)
            if (first_token + skip < run.count)
                to[(skip * PANELS + n) * 8] = panels[n].chunks[panel::place(first_token + skip, chunk)];
}

constexpr int PREPARE_THREADS = 512;

/* The first two blocks list the tasks, and the others pack the keys by channel. The queries are left to the
 * kernel for dQ, whose arithmetic hides the time that they take to read. */
template <typename Cores, int SIZE>
__global__
__launch_bounds__(PREPARE_THREADS) void prepare_keys(const __grid_constant__ iso_call call,
                                                     const __grid_constant__ gradient_scratch scratch)
{
    constexpr int GROUPS = PREPARE_THREADS / GROUP;
    const iso_heads &h = call.attrs.heads;
    if (blockIdx.x < 2) {
        if (blockIdx.x + threadIdx.x == 0)
            *scratch.wild = false;
        return (blockIdx.x ? scratch.by_keys : scratch.by_queries).fill<PREPARE_THREADS>(call.in[1], h);
    }
    for (int item = (blockIdx.x - 2) * GROUPS + threadIdx.x / GROUP;
         item < iso_live(&call.in[1]) * h.kv_heads; item += (gridDim.x - 2) * GROUPS) {
        const iso_run run = ((const iso_run *)call.in[1].data)[item / h.kv_heads];
        pack_channels<SIZE>(call.in[0], scratch, run, item / h.kv_heads, h.heads + item % h.kv_heads);
    }
}

} // namespace iso::attention
