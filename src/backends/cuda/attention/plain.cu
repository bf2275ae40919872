/* Attention and its gradient by plain fma: for f32 arithmetic, for heads above 128, and for devices whose
 * tensor cores are not exact. A block takes one run of one head, 64 channels at a time. */
#include "backends/cuda/attention/slopes.cuh"
#include "backends/cuda/cache_layout.cuh"
#include "backends/cuda/kernel.cuh"

namespace iso::attention
{
namespace
{

constexpr int MAX_PANELS = ISO_MAX_HEAD / ISO_RUN;

/* One head of up to 64 tokens of a dense matrix, a pack or a cache. Missing tokens are zeros. */
struct tokens {
    const iso_view &from;
    int row, count, col;
    const query_notes *packing = nullptr; /* dO is packed as it is read, with the scales noted here */

    __device__ float stored(int token, int channel) const
    {
        if (token >= count)
            return 0;
        if (from.type == ISO_PACKED_CACHE)
            return cache_stored(from, row + token, col + channel);
        if (iso_is_packed(from.type))
            return __half2float(pack_row(from, row + token)[col + channel]);
        const float x = iso_row(&from, row + token)[col + channel];
        return packing ? packed(x, packing[token].slope.d_out_scale) : x;
    }

    __device__ float scale(int token, int channel = 0) const
    {
        if (token >= count || !iso_is_packed(from.type))
            return 1;
        return *(from.type == ISO_PACKED_CACHE ? cache_scale(from, row + token, col)
                                               : pack_scale(from, row + token, col + channel));
    }

    static __device__ float packed(float x, float scale)
    {
        return scale != scale ? 0 : iso_round(x, 1 / scale);
    }
};

using square = float[ISO_RUN][ISO_RUN + 2];

/* A block's shared memory, and the products that go through it. */
struct workspace {
    square left, right; /* [term][row] and [term][column] */
    key_scales scales;
    column_floats channel_scales;
    run_notes notes;

    __device__ void multiply(fragment &sums, int terms) const
    {
        __syncthreads();
        for (int k = 0; k < terms; k++) {
#pragma unroll
            for (int i = 0; i < HELD; i++)
                sums[i] = fmaf(left[k][held_row(side_of(i))], right[k][held_column(i)], sums[i]);
        }
        __syncthreads();
    }

    static __device__ __noinline__ void read(square &to, const tokens &from, int first, int size,
                                             bool by_channel)
    {
        for (int n = threadIdx.x; n < ISO_RUN * ISO_RUN; n += GROUP) {
            const int token = n / ISO_RUN, channel = n % ISO_RUN;
            (by_channel ? to[channel][token] : to[token][channel]) =
                first + channel < size ? from.stored(token, first + channel) : 0;
        }
    }

    __device__ void read_scales(const tokens &keys, const tokens &values)
    {
        const int token = threadIdx.x % ISO_RUN, slot = column_floats::slot(token);
        if (threadIdx.x < ISO_RUN)
            scales.keys.slots[slot] = keys.scale(token);
        else
            scales.values.slots[slot] = values.scale(token);
    }

    __device__ void dots(fragment &sums, const tokens &rows, const tokens &columns, int size)
    {
        memset(sums, 0, sizeof sums);
        for (int first = 0; first < size; first += ISO_RUN) {
            read(left, rows, first, size, true);
            read(right, columns, first, size, true);
            multiply(sums, min(ISO_RUN, size - first));
        }
    }

    /* Repacks `right` with a scale for each channel. */
    __device__ void pack_channels(const tokens &values)
    {
        __syncthreads();
        const int channel = threadIdx.x;
        if (channel >= ISO_RUN)
            return;
        float peak = 0;
        for (int token = 0; token < values.count; token++)
            peak = iso_max_abs(right[token][channel] *= values.scale(token), peak);
        const float scale = channel_scales.slots[column_floats::slot(channel)] = iso_peak_scale(peak);
        for (int token = 0; token < values.count; token++)
            right[token][channel] = tokens::packed(right[token][channel], scale);
    }

    /* Adds the mix of `values`, times a factor for each row, to `sums`. */
    __device__ void mix(fragment *sums, const fragment &weights, const tokens &values, int size, bool exact,
                        bool by_channel, float2 factors = {1, 1})
    {
        const float scale[2] = {exact ? iso_peak_scale(row_peak(weights, 0)) : 1,
                                exact ? iso_peak_scale(row_peak(weights, 1)) : 1};
        const float inverse[2] = {1 / scale[0], 1 / scale[1]};
#pragma unroll
        for (int i = 0; i < HELD; i++)
            left[held_column(i)][held_row(side_of(i))] =
                exact ? iso_round(weights[i], inverse[side_of(i)]) : weights[i];
        for (int first = 0; first < size; first += ISO_RUN, sums++) {
            read(right, values, first, size, false);
            if (by_channel)
                pack_channels(values);
            fragment part = {};
            multiply(part, ISO_RUN);
#pragma unroll
            for (int i = 0; i < HELD; i++) {
                const float factor = side_of(i) ? factors.y : factors.x;
                const float other =
                    by_channel ? channel_scales.slots[column_floats::slot(held_column(i))] : factor;
                (*sums)[i] = fmaf(part[i], scale[side_of(i)] * other, (*sums)[i]);
            }
        }
    }
};

/* Calls `work(run, head)` for this block's share, the last runs first since they see the most keys. */
template <typename Work> __device__ void for_runs(const iso_call &call, int heads, Work work)
{
    for (int item = iso_live(&call.in[1]) * heads - 1 - blockIdx.x; item >= 0; item -= gridDim.x)
        work(((const iso_run *)call.in[1].data)[item / heads], item % heads);
}

__global__ __launch_bounds__(GROUP) void attend(const __grid_constant__ iso_call call)
{
    __shared__ workspace w;
    const iso_heads &h = call.attrs.heads;
    const int size = h.head_size;
    const bool exact = iso_is_packed(call.in[0].type), cached = call.in[3].type;
    const iso_view &from = call.in[cached ? 3 : 0];
    const auto *pages = cached ? (const int32_t *)call.in[2].data : nullptr;
    for_runs(call, h.heads, [&](const iso_run run, int head) {
        const tokens queries{call.in[0], run.row, run.count, head * size};
        const int key_col = ((cached ? 0 : h.heads) + head / (h.heads / h.kv_heads)) * size;
        const float unit = call.attrs.scalar * ISO_LOG2_E;
        online_softmax softmax{{queries.scale(held_row(0)) * unit, queries.scale(held_row(1)) * unit}};
        fragment o[MAX_PANELS] = {}, u;
        const steps seen = keys_seen_by(h, run);
        for (int step = seen.begin; step < seen.end; step++) {
            const tokens keys{from, step_row(run, step, pages), step_count(run, step), key_col};
            const tokens values{from, keys.row, keys.count, key_col + h.kv_heads * size};
            w.read_scales(keys, values);
            w.dots(u, queries, keys, size);
            const mask shown = mask::of_queries(h, run, step);
            scale_columns(u, w.scales.keys);
            shown.hide(-INFINITY, u);
            softmax.find_tops(u);
            softmax.make_exponents(u);
            softmax.weigh(u, w.scales.values, shown, any_term{exact});
            softmax.raise_tops(o);
            w.mix(o, u, values, size, exact, false, {softmax.join(0), softmax.join(1)});
        }
        softmax.finish(call, run, head, o);
    });
}

/* One row's iso_row_dot, by a quad of lanes. `factors(channel)` returns the two factors of a term. */
template <typename Factors> __device__ float head_dot(int size, float start, Factors factors)
{
    float total = 0;
    for (int block = 0; block < size; block += ISO_BLOCK) {
        row_chains sum = {start, start, start, start};
        for (int first = block; first < min(size, block + ISO_BLOCK); first += 16) {
#pragma unroll
            for (const int i : {0, 1, 4, 5}) {
                const float2 term =
                    first + held_column(i) < size ? factors(first + held_column(i)) : float2{};
                sum.of_value(i) = fmaf(term.x, term.y, sum.of_value(i));
            }
        }
        total += sum.total();
    }
    return total;
}

__device__ query_notes take_notes(const iso_call &call, const tokens &queries, int head, int token)
{
    const int size = call.attrs.heads.head_size;
    const bool exact = iso_is_packed(call.in[0].type);
    const tokens out{call.in[2], queries.row, queries.count, queries.col};
    const tokens d_out{call.in[4], queries.row, queries.count, queries.col};
    float peak = 0;
    const float squares = head_dot(size, ISO_ROW_FLOOR, [&](int channel) {
        const float x = d_out.stored(token, channel);
        peak = iso_max_abs(x, peak);
        return float2{x, x};
    });
    peak = across_quad(peak, [](float a, float b) { return iso_max_abs(a, b); });
    const float scale = exact ? iso_value_scale(squares, peak) : 1;
    const float dot = head_dot(size, 0, [&](int channel) {
        const float x = d_out.stored(token, channel);
        return float2{exact ? tokens::packed(x, scale) : x,
                      out.stored(token, channel) * out.scale(token, channel)};
    });
    const float log_sum = token < queries.count ? iso_row(&call.in[3], queries.row + token)[head] : 0;
    return {{queries.scale(token) * (call.attrs.scalar * ISO_LOG2_E) * SHRINK, log_sum * SHRINK},
            {scale, dot * scale}};
}

__device__ query_notes *notes_of(const iso_call &call, int head, int row)
{
    return (query_notes *)call.scratch + (size_t)head * call.in[0].rows + row;
}

/* Also leaves each query's notes in scratch. */
__global__ __launch_bounds__(GROUP) void query_gradient(const __grid_constant__ iso_call call)
{
    __shared__ workspace w;
    const iso_heads &h = call.attrs.heads;
    const int size = h.head_size;
    const bool exact = iso_is_packed(call.in[0].type);
    for_runs(call, h.heads, [&](const iso_run run, int head) {
        const tokens queries{call.in[0], run.row, run.count, head * size};
        query_rows rows;
        query_notes *noted = notes_of(call, head, run.row);
        for (int side = 0; side < 2; side++) {
            rows.notes[side] = take_notes(call, queries, head, held_row(side));
            if (held_row(side) < run.count && threadIdx.x % 4 == 0)
                noted[held_row(side)] = rows.notes[side];
        }
        __syncthreads();
        const tokens d_out{call.in[4], run.row, run.count, head * size, exact ? noted : nullptr};
        const int key_col = (h.heads + head / (h.heads / h.kv_heads)) * size;
        fragment dq[MAX_PANELS] = {}, scores, dp;
        const steps seen = keys_seen_by(h, run);
        for (int step = seen.begin; step < seen.end; step++) {
            const tokens keys{call.in[0], step_row(run, step, nullptr), step_count(run, step), key_col};
            const tokens values{call.in[0], keys.row, keys.count, key_col + h.kv_heads * size};
            w.read_scales(keys, values);
            w.dots(scores, queries, keys, size);
            w.dots(dp, d_out, values, size);
            rows.make_exponents(scores, w.scales.keys);
            make_terms(scores, any_term{exact});
            rows.differentiate(scores, dp, w.scales.values);
            mask::of_queries(h, run, step).hide(0, dp);
            w.mix(dq, dp, keys, size, exact, exact);
        }
        store_head(call, run, head, dq, call.attrs.scalar, call.attrs.scalar);
    });
}

__global__ __launch_bounds__(GROUP) void key_gradient(const __grid_constant__ iso_call call)
{
    __shared__ workspace w;
    const iso_heads &h = call.attrs.heads;
    const int size = h.head_size, members = h.heads / h.kv_heads;
    const bool exact = iso_is_packed(call.in[0].type);
    for_runs(call, h.kv_heads, [&](const iso_run run, int kv_head) {
        const tokens keys{call.in[0], run.row, run.count, (h.heads + kv_head) * size};
        const tokens values{call.in[0], run.row, run.count, keys.col + h.kv_heads * size};
        const key_rows rows{{keys.scale(held_row(0)), keys.scale(held_row(1))},
                            {values.scale(held_row(0)), values.scale(held_row(1))}};
        const steps seeing = queries_seeing(h, run);
        for (int member = 0; member < members; member++) {
            const int head = kv_head * members + member;
            fragment dk[MAX_PANELS] = {}, dv[MAX_PANELS] = {}, scores, dp;
            for (int step = seeing.begin; step < seeing.end; step++) {
                const tokens queries{call.in[0], step_row(run, step, nullptr), step_count(run, step),
                                     head * size};
                const query_notes *noted = notes_of(call, head, queries.row);
                const tokens d_out{call.in[4], queries.row, queries.count, queries.col,
                                   exact ? noted : nullptr};
                if (const int token = threadIdx.x; token < queries.count) {
                    w.notes.scores[token / 2].at[token % 2] = noted[token].score;
                    w.notes.slopes[token / 2].at[token % 2] = noted[token].slope;
                }
                w.dots(scores, keys, queries, size);
                w.dots(dp, values, d_out, size);
                rows.make_exponents(scores, w.notes.scores);
                make_terms(scores, any_term{exact});
                rows.differentiate(scores, dp, w.notes.slopes);
                mask::of_keys(h, run, step).hide(0, scores, dp);
                w.mix(dv, scores, d_out, size, exact, false);
                w.mix(dk, dp, queries, size, exact, exact);
            }
            add_dk_dv(call, run, kv_head, member, dk, dv);
        }
    });
}

int blocks_for(const launcher &on, const iso_call &call, int heads)
{
    return (int)ISO_MIN((size_t)call.in[1].rows * heads, (size_t)on.gpu.processors * 32);
}

const registration forward{{
    GENERAL,
    [](const device &, const iso_call &call) {
        return call.kind == ISO_OP_ATTENTION && !iso_has_tail(&call);
    },
    [](launcher &on, const iso_call &call) {
        on.launch(attend, blocks_for(on, call, call.attrs.heads.heads), GROUP, 0, call);
    },
}};

const registration backward{{
    GENERAL,
    [](const device &, const iso_call &call) {
        return call.kind == ISO_OP_ATTENTION_GRAD && !iso_has_tail(&call);
    },
    [](launcher &on, const iso_call &call) {
        on.launch(query_gradient, blocks_for(on, call, call.attrs.heads.heads), GROUP, 0, call);
        on.launch(key_gradient, blocks_for(on, call, call.attrs.heads.kv_heads), GROUP, 0, call);
    },
    [](const device &, const iso_call &call) {
        return sizeof(query_notes) * call.attrs.heads.heads * call.in[0].rows;
    },
}};

} // namespace
} // namespace iso::attention
