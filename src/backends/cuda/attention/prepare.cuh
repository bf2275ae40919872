/* The packs that only attention's gradient needs: Q and K by channel, and dO. They live in scratch. */
#pragma once

#include "backends/cuda/attention/forward.cuh"
#include "backends/cuda/attention/slopes.cuh"

namespace iso::attention
{

struct gradient_scratch {
    task_list by_queries, by_keys;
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

using four_integers = vector<__half, 4>;

/* A group repacks one head of one run with a scale for each channel. Of each panel, a warp takes 16
 * channels, and a lane four channels of every eighth token. The last token stands in for missing ones.
 * `read(token, channel)` gives four_integers, padding included. */
template <int SIZE, typename Read>
ISO_DEVICE void pack_channels(const iso_view &pack, const gradient_scratch &scratch, const iso_run &run,
                              int run_index, int head, Read read)
{
    const int first_token = threadIdx.x % 32 / 4,
              channel = threadIdx.x % GROUP / 32 * 16 + threadIdx.x % 4 * 4;
    const auto token = [&](int n) { return (unsigned)min(first_token + 8 * n, run.count - 1); };
    const float *token_scales = row_scales(pack, head) + run.row;
    auto *to = (uint2 *)(scratch.packs + (size_t)scratch.row_of(head, run.row) * SIZE + channel);
    column_floats *channel_scales = scratch.scales_of<SIZE>(run_index, head);
#pragma unroll 1
    for (int first = 0; first < SIZE; first += ISO_RUN, to += ISO_RUN / 4, channel_scales++) {
        float x[8][4], scale[4] = {}, inverse[4];
#pragma unroll
        for (int n = 0; n < 8; n++) {
            const four_integers stored = read(token(n), first + channel);
            const float token_scale = __ldg(token_scales + token(n));
#pragma unroll
            for (int k = 0; k < 4; k++) {
                x[n][k] = __half2float(stored.at[k]) * token_scale;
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

/* What a thread reads of one of its queries. */
template <int PANELS, int RUN> struct query_row {
    using row_type = head_row<PANELS, RUN>;
    row_type d_out;
    vector<__half, RUN> out[row_type::RUNS];
    float out_scales[2]; /* O's head may lie in two blocks */
    int in_first_block;  /* how many of its channels do */
    float query_scale, log_sum;

    ISO_DEVICE query_row(const iso_call &call, const iso_run &run, int head, int side)
    {
        const int row = row_to_read(run, side);
        const int size = call.attrs.heads.head_size, col = head * size;
        row_type::read(d_out.runs, iso_row(&call.in[4], row) + col, size);
        row_type::read(out, pack_row(call.in[2], row) + col, size);
        out_scales[0] = row_scales(call.in[2], col / ISO_BLOCK)[row];
        out_scales[1] = row_scales(call.in[2], (col + size - 1) / ISO_BLOCK)[row];
        in_first_block = ISO_BLOCK - col % ISO_BLOCK;
        query_scale = row_scales(call.in[0], head)[row] * (call.attrs.scalar * ISO_LOG2_E);
        log_sum = iso_row(&call.in[3], row)[head];
    }

    ISO_DEVICE query_notes pack(panel (&panels)[PANELS], int side) const
    {
        const float scale = d_out.value_scale();
        float chains[4] = {};
        d_out.round(scale, [&](int n, int channel, auto integers) {
            row_type::place(panels, held_row(side), n) = integers;
            const float out_scale = channel < in_first_block ? out_scales[0] : out_scales[1];
#pragma unroll
            for (int k = 0; k < RUN; k++) {
                const float integer =
                    k % 2 ? __high2float(integers.at[k / 2]) : __low2float(integers.at[k / 2]);
                float &chain = chains[(n * RUN + k) % 4];
                chain = fmaf(integer, __half2float(out[n].at[k]) * out_scale, chain);
            }
        });
        return {{query_scale * SHRINK, log_sum * SHRINK}, {scale, span<RUN>::join_chains(chains) * scale}};
    }
};

/* A group packs dO into `panels` and takes its queries' notes. Both also go to scratch. */
template <int RUN, int PANELS>
ISO_DEVICE void pack_d_out(panel (&panels)[PANELS], query_notes (&notes)[2], const iso_call &call,
                           const gradient_scratch &scratch, const iso_run &run, int head)
{
    const query_row<PANELS, RUN> rows[2] = {{call, run, head, 0}, {call, run, head, 1}};
#pragma unroll
    for (int side = 0; side < 2; side++) {
        notes[side] = rows[side].pack(panels, side);
        if (held_row(side) < run.count && threadIdx.x % 4 == 0)
            scratch.notes[scratch.row_of(head, run.row + held_row(side))] = notes[side];
    }
    const size_t first_row = scratch.row_of(scratch.packed_heads + head, run.row);
    store_panels(scratch.packs + first_row * PANELS * ISO_RUN, PANELS * ISO_RUN, panels, run.count,
                 PANELS * ISO_RUN);
}

/* The first two blocks list the tasks, and the others pack the keys by channel. The queries are left to the
 * kernel for dQ, whose arithmetic hides the time that they take to read. */
template <typename Cores, int SIZE>
__global__
__launch_bounds__(PREPARE_THREADS) void prepare_keys(const __grid_constant__ iso_call call,
                                                     const __grid_constant__ gradient_scratch scratch)
{
    constexpr int GROUPS = PREPARE_THREADS / GROUP;
    const iso_heads &h = call.attrs.heads;
    if (blockIdx.x < 2)
        return (blockIdx.x ? scratch.by_keys : scratch.by_queries).fill<PREPARE_THREADS>(call.in[1], h);
    for (int item = (blockIdx.x - 2) * GROUPS + threadIdx.x / GROUP;
         item < iso_live(&call.in[1]) * h.kv_heads; item += (gridDim.x - 2) * GROUPS) {
        const iso_run run = ((const iso_run *)call.in[1].data)[item / h.kv_heads];
        const int head = h.heads + item % h.kv_heads;
        const __half *from = scratch.pack.at(head, run.row);
        pack_channels<SIZE>(call.in[0], scratch, run, item / h.kv_heads, head, [&](int token, int channel) {
            using piece = vector<__half, Cores::ROW_RUN>;
            four_integers four = {};
#pragma unroll
            for (int k = 0; k < 4; k += Cores::ROW_RUN)
                if (channel + k < h.head_size)
                    (piece &)four.at[k] =
                        *(const piece *)(from + (token * scratch.pack.row_stride + channel + k));
            return four;
        });
    }
}

} // namespace iso::attention
