/* The packs that only attention's gradient needs: Q and K by channel, and dO. They live in scratch. */
#pragma once

#include "backends/cuda/attention/forward.cuh"

namespace iso::attention
{

struct gradient_scratch {
    task_list by_queries, by_keys;
    int *wild;                     /* whether any log-sum is not tame */
    __half *channels;              /* [query or key head][row][channel] */
    column_floats *channel_scales; /* [run][query or key head][panel] */
    __half *d_out;                 /* [head][row][channel] */
    query_notes *notes;            /* [head][row] */
    int rows, packed_heads;

    template <int SIZE> ISO_DEVICE head_rows rows_in(__half *pack, int head) const
    {
        return {pack + (size_t)head * rows * SIZE, SIZE};
    }

    template <int SIZE> ISO_DEVICE column_floats *scales_of(int run_index, int head) const
    {
        return channel_scales + ((size_t)run_index * packed_heads + head) * (SIZE / ISO_RUN);
    }
};

/* A group repacks one head of one run with a scale for each channel. Of each panel, a warp takes 16
 * channels, and a lane four channels of every eighth token. */
template <int SIZE>
ISO_DEVICE void pack_channels(const iso_view &pack, const gradient_scratch &scratch, const iso_run &run,
                              int run_index, int head)
{
    const head_rows from = rows_in_pack(pack, head), to = scratch.rows_in<SIZE>(scratch.channels, head);
    const int first_token = threadIdx.x % 32 / 4;
#pragma unroll 1
    for (int channel = threadIdx.x % GROUP / 32 * 16 + threadIdx.x % 4 * 4; channel < SIZE;
         channel += ISO_RUN) {
        uint2 stored[8];
        float token_scales[8], x[8][4], inverse[4];
#pragma unroll
        for (int n = 0; n < 8; n++) {
            const int token = first_token + 8 * n;
            stored[n] = token < run.count ? *(const uint2 *)from.at(run.row + token, channel) : uint2{};
            token_scales[n] = token < run.count ? row_scales(pack, head)[run.row + token] : 1;
        }
#pragma unroll
        for (int k = 0; k < 4; k++) {
            float peak = 0;
#pragma unroll
            for (int n = 0; n < 8; n++) {
                x[n][k] = __half2float(((const __half *)&stored[n])[k]) * token_scales[n];
                peak = iso_max_abs(x[n][k], peak);
            }
#pragma unroll
            for (int distance = 4; distance < 32; distance *= 2)
                peak = iso_max_abs(__shfl_xor_sync(ALL_LANES, peak, distance), peak);
            const float scale = iso_peak_scale(peak);
            inverse[k] = inverse_of_peak_scale(scale);
            if (first_token == 0)
                scratch.scales_of<SIZE>(run_index, head)[channel / ISO_RUN]
                    .slots[column_floats::slot(channel % ISO_RUN + k)] = scale;
        }
#pragma unroll
        for (int n = 0; n < 8; n++)
            if (first_token + 8 * n < run.count)
                *(uint2 *)to.at(run.row + first_token + 8 * n,
                                channel) = {round_pair(x[n][0], inverse[0], x[n][1], inverse[1]),
                                            round_pair(x[n][2], inverse[2], x[n][3], inverse[3])};
    }
}

/* Packs dO for one of the thread's rows, into `panels` and scratch, and returns that query's notes. */
template <int PANELS>
ISO_DEVICE query_notes pack_d_out(panel (&panels)[PANELS], const iso_call &call,
                                  const gradient_scratch &scratch, const iso_run &run, int head, int side)
{
    constexpr int SIZE = PANELS * ISO_RUN, PAIRS = SIZE / 8;
    const bool present = held_row(side) < run.count;
    const int row = run.row + (present ? held_row(side) : 0), col = head * SIZE + held_column(0);
    const float out_scale = row_scales(call.in[2], head * SIZE / ISO_BLOCK)[row];
    const float log_sum = iso_row(&call.in[3], row)[head], query_scale = row_scales(call.in[0], head)[row];
    float2 x[PAIRS];
    __half2 out[PAIRS];
#pragma unroll
    for (int n = 0; n < PAIRS; n++) {
        x[n] = *(const float2 *)(iso_row(&call.in[4], row) + col + 8 * n);
        out[n] = *(const __half2 *)(pack_row(call.in[2], row) + col + 8 * n);
    }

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
    const float scale = iso_value_scale(squares.total(), peak), inverse = inverse_of_peak_scale(scale);

#pragma unroll
    for (int n = 0; n < PAIRS; n++) {
        const uint32_t pair = scale == scale ? round_pair(x[n].x, inverse, x[n].y, inverse) : 0;
        ((uint32_t *)((char *)&panels[n / 8] + panel::offset(held_row(side), n % 8)))[threadIdx.x % 4] = pair;
        const float2 stored = __half22float2(out[n]);
        add_pair(dot, n, __half22float2((const __half2 &)pair), {stored.x * out_scale, stored.y * out_scale});
    }
    const query_notes notes = {query_scale * (call.attrs.scalar * ISO_LOG2_E), log_sum, scale,
                               dot.total() * scale};
    if (present && threadIdx.x % 4 == 0)
        scratch.notes[(size_t)head * scratch.rows + row] = notes;
    return notes;
}

/* A warp copies the 16 tokens that it has packed from `panels` to global memory. */
template <int PANELS>
ISO_DEVICE void store_panels(const head_rows &to, const panel (&panels)[PANELS], const iso_run &run)
{
    __syncwarp();
#pragma unroll
    for (int n = 0; n < 4 * PANELS; n++) {
        const int token = threadIdx.x % GROUP / 32 * 16 + threadIdx.x % 32 / 8 + n % 4 * 4,
                  chunk = threadIdx.x % 8;
        if (token < run.count)
            *(uint4 *)to.at(run.row + token, n / 4 * ISO_RUN + chunk * 8) =
                panels[n / 4].chunks[panel::offset(token, chunk) / sizeof(uint4)];
    }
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
