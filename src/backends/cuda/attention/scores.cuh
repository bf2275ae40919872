/* What every attention kernel does to the scores of one run of queries and one run of keys.
 * src/ops/attention.c and attention_grad.c define the bits. */
#pragma once

#include "backends/cuda/attention/fragment.cuh"
#include "ops/attention_operands.h"
#include "ops/attention_runs.h"

namespace iso::attention
{

/* The runs of a document, counted from its first token, that a kernel steps through. */
struct steps {
    int begin, end;

    ISO_DEVICE bool holds(int step) const
    {
        return step >= begin && step < end;
    }
};

ISO_DEVICE steps keys_seen_by(const iso_heads &h, const iso_run &queries)
{
    const int end = iso_keys_seen(&h, &queries);
    return {end ? iso_first_key(&h, queries.position) / ISO_RUN : 0, ISO_CEIL_DIV(end, ISO_RUN)};
}

/* The first query that sees the key at `position`, and one past the last. */
ISO_DEVICE int first_query(const iso_heads &h, int position)
{
    return h.keys ? 0 : position;
}

ISO_DEVICE int query_end(const iso_heads &h, int length, int position)
{
    if (h.keys)
        return position < min(h.keys, length) ? min(h.queries, length) : 0;
    return h.window && h.window < length - position ? position + h.window : length;
}

ISO_DEVICE steps queries_seeing(const iso_heads &h, const iso_run &keys)
{
    if (!keys.length)
        return {0, 0};
    const int end = query_end(h, keys.length, h.keys ? keys.position : keys.position + keys.count - 1);
    return {first_query(h, keys.position) / ISO_RUN, ISO_CEIL_DIV(end, ISO_RUN)};
}

/* The tokens of one step in the document of `run`. */
ISO_DEVICE int step_count(const iso_run &run, int step)
{
    return min(ISO_RUN, run.length - step * ISO_RUN);
}

/* `pages` is NULL without a cache. */
ISO_DEVICE int step_row(const iso_run &run, int step, const int32_t *pages)
{
    return pages ? __ldg(pages + run.pages + step) * ISO_RUN : run.row - run.position + step * ISO_RUN;
}

/* The columns that each of the thread's rows may use. */
struct mask {
    int first[2], end[2];

    ISO_DEVICE bool shows(int i) const
    {
        const int column = i / 4 * 8 + i % 2;
        return column >= first[side_of(i)] && column < end[side_of(i)];
    }

    ISO_DEVICE void fill(fragment &x, float hidden) const
    {
#pragma unroll
        for (int i = 0; i < HELD; i++)
            x[i] = shows(i) ? x[i] : hidden;
    }

    /* Rows are queries, and columns are the keys of `step`. */
    static ISO_DEVICE mask of_queries(const iso_heads &h, const iso_run &queries, int step)
    {
        const int upper = late(queries.position) + held_row(0), lower = upper + 8;
        const int origin = step * ISO_RUN + held_column(0);
        return {{iso_first_key(&h, upper) - origin, iso_first_key(&h, lower) - origin},
                {iso_key_end(&h, queries.length, upper) - origin,
                 iso_key_end(&h, queries.length, lower) - origin}};
    }

    /* Rows are keys, and columns are the queries of `step`. */
    static ISO_DEVICE mask of_keys(const iso_heads &h, const iso_run &keys, int step)
    {
        const int upper = late(keys.position) + held_row(0), lower = upper + 8;
        const int origin = step * ISO_RUN + held_column(0);
        return {{first_query(h, upper) - origin, first_query(h, lower) - origin},
                {query_end(h, keys.length, upper) - origin, query_end(h, keys.length, lower) - origin}};
    }
};

struct no_mask {
    ISO_DEVICE bool shows(int) const
    {
        return true;
    }
};

/* The steps that need no mask. */
ISO_DEVICE steps keys_seen_whole(const iso_heads &h, const iso_run &queries)
{
    return {
        ISO_CEIL_DIV(iso_first_key(&h, queries.position + ISO_RUN - 1), ISO_RUN),
        (h.keys ? iso_keys_shared(&h, queries.length, queries.position, queries.count) : queries.position) /
            ISO_RUN};
}

ISO_DEVICE steps queries_seeing_whole(const iso_heads &h, const iso_run &keys)
{
    if (h.keys)
        return {0, query_end(h, keys.length, keys.position + keys.count - 1) / ISO_RUN};
    return {keys.position / ISO_RUN + 1, query_end(h, keys.length, keys.position) / ISO_RUN};
}

/* The reference's iso_softmax_term. */
struct any_term {
    bool exact;

    ISO_DEVICE float operator()(float x) const
    {
        return exact ? iso_exp2_coarse(x) : iso_exp2(x);
    }
};

/* Whether a row's top or log-sum is small enough that no exponent under it can be NaN or far above zero. */
ISO_DEVICE bool is_tame(float top)
{
    return fabsf(top) < 0x1p24f;
}

/* iso_exp2_coarse for tame rows, which adds to the exponent instead of multiplying. The rounder must be odd
 * for ties to go as they do there, so it carries a 1, which the halved polynomial makes up for. */
struct tame_term {
    ISO_DEVICE float operator()(float x) const
    {
        x = fmaxf(x, ISO_COARSE_FLOOR);
        const float rounded = x + (ISO_ROUNDER + 1), f = x - (rounded - (ISO_ROUNDER + 1));
        const float p = fmaf(fmaf(ISO_COARSE_C3 / 2, f, ISO_COARSE_C2 / 2), f, ISO_COARSE_C1 / 2);
        return iso_float(iso_bits(fmaf(p, f, 0.5f)) + (iso_bits(rounded) << 23));
    }
};

ISO_DEVICE float larger_or_nan(float a, float b)
{
#if __CUDA_ARCH__ < 800
    if (b != b)
        return b;
#endif
    return iso_at_least(a, b);
}

/* Stores one head of the call's first result, times a factor for each row. */
template <int PANELS>
ISO_DEVICE void store_head(const iso_call &call, const iso_run &run, int head, const fragment (&x)[PANELS],
                           float upper_factor, float lower_factor)
{
    const int size = call.attrs.heads.head_size;
#pragma unroll
    for (int n = 0; n < PANELS; n++)
        fragment_place(call.out[0], run, head * size + n * ISO_RUN, size - n * ISO_RUN)
            .store(x[n], upper_factor, lower_factor);
}

/* The softmax of a thread's two queries, over the runs joined so far. */
struct online_softmax {
    float query_scale[2];
    iso_softmax joined[2] = {{-INFINITY, 0}, {-INFINITY, 0}};
    iso_softmax run[2];

    /* `u` holds dot products times their keys' scales, or minus infinity if masked. A NaN among them becomes
     * the top. */
    ISO_DEVICE void find_tops(const fragment &u)
    {
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const float most = across_row(u, side, [](float a, float b) { return larger_or_nan(a, b); });
            run[side].top = ceilf(most * query_scale[side]);
        }
    }

    /* The same, mostly in half the instructions. As signed integers, floats are in order unless all are
     * negative, and a product's NaN is the largest. */
    ISO_DEVICE void find_tops_by_bits(const fragment &u)
    {
        int most[2];
#pragma unroll
        for (int side = 0; side < 2; side++)
            most[side] = across_row_bits<int>(u, side, [](int a, int b) { return max(a, b); });
        if (__any_sync(ALL_LANES, (most[0] | most[1]) < 0))
#pragma unroll
            for (int side = 0; side < 2; side++) {
                const int least = across_row_bits<int>(u, side, [](int a, int b) { return min(a, b); });
                most[side] = most[side] < 0 ? least : most[side];
            }
#pragma unroll
        for (int side = 0; side < 2; side++)
            run[side].top = ceilf(iso_float(most[side]) * query_scale[side]);
    }

    /* Turns `u` into the weights of the values. */
    template <typename Mask, typename Term>
    ISO_DEVICE void weigh(fragment &u, const held_floats &value_scales, const Mask &seen, Term term)
    {
        row_chains sums[2];
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            const int side = side_of(i);
            const float value = term(fmaf(u[i], query_scale[side], -run[side].top));
            const float shown = seen.shows(i) ? value : 0, weight = value * value_scales.of_value(i);
            sums[side].of_value(i) = i < 8 ? shown : sums[side].of_value(i) + shown;
            u[i] = seen.shows(i) ? weight : 0;
        }
        run[0].sum = sums[0].total(), run[1].sum = sums[1].total();
    }

    ISO_DEVICE bool top_rises() const
    {
        return run[0].top > joined[0].top || run[1].top > joined[1].top;
    }

    /* Rescales what the rows have gathered, which changes nothing unless a top rises. */
    template <int PANELS> ISO_DEVICE void raise_tops(fragment (&o)[PANELS])
    {
        float before[2];
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const float top = iso_max(run[side].top, joined[side].top);
            before[side] = iso_pow2(joined[side].top - top);
            joined[side] = {top, joined[side].sum * before[side]};
        }
#pragma unroll
        for (int n = 0; n < PANELS; n++)
#pragma unroll
            for (int i = 0; i < HELD; i++)
                o[n][i] *= before[side_of(i)];
    }

    /* Returns the factor for the run's mix. */
    ISO_DEVICE float join(int side)
    {
        const float now = iso_pow2(run[side].top - joined[side].top);
        joined[side].sum = fmaf(run[side].sum, now, joined[side].sum);
        return now;
    }

    /* Writes the log-sums and the results, of which `o` has a fragment for each 64 channels. */
    template <int PANELS>
    ISO_DEVICE void finish(const iso_call &call, const iso_run &queries, int head,
                           const fragment (&o)[PANELS])
    {
        float inverse[2];
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const iso_softmax s =
                iso_attends(&call.attrs.heads, &queries, held_row(side)) ? joined[side] : iso_softmax{0, 1};
            inverse[side] = 1 / s.sum;
            if (held_row(side) < queries.count && threadIdx.x % 4 == 0)
                iso_row(&call.out[1], queries.row + held_row(side))[head] = s.top + iso_log2(s.sum);
        }
        store_head(call, queries, head, o, inverse[0], inverse[1]);
    }
};

/* What the backward pass needs to know of one query. */
struct alignas(16) query_notes {
    float scale; /* of its scores, in base two */
    float log_sum;
    float d_out_scale;
    float delta; /* dO . O */
};

/* Turns a score into its weight in dV, and the matching product of dO and V into its weight in dQ and dK. */
template <typename Term>
ISO_DEVICE void differentiate(float &score, float &dp, const query_notes &query, float key_scale,
                              float value_scale, bool shown, Term term)
{
    const float p = term(fmaf(score * key_scale, query.scale, -query.log_sum));
    const float for_values = p * query.d_out_scale;
    const float ds = p * fmaf(dp * value_scale, query.d_out_scale, -query.delta);
    score = shown ? for_values : 0;
    dp = shown ? ds : 0;
}

/* The scales of one run's keys and values. */
struct key_scales {
    column_floats keys, values;
};

/* Rows are queries. */
template <typename Mask, typename Term>
ISO_DEVICE void differentiate(fragment &scores, fragment &dp, const query_notes (&queries)[2],
                              const held_floats &key_scales, const held_floats &value_scales,
                              const Mask &seen, Term term)
{
#pragma unroll
    for (int i = 0; i < HELD; i++)
        differentiate(scores[i], dp[i], queries[side_of(i)], key_scales.of_value(i), value_scales.of_value(i),
                      seen.shows(i), term);
}

/* Rows are keys. */
template <typename Mask, typename Term>
ISO_DEVICE void differentiate(fragment &scores, fragment &dp, const query_notes (&queries)[ISO_RUN],
                              const float (&key_scale)[2], const float (&value_scale)[2], const Mask &seen,
                              Term term)
{
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        const query_notes query = queries[held_column(i)];
        differentiate(scores[i], dp[i], query, key_scale[side_of(i)], value_scale[side_of(i)], seen.shows(i),
                      term);
    }
}

/* Adds what one query head gives to dK and dV, in memory. The score scale comes after the last head. */
template <int PANELS>
ISO_DEVICE void add_dk_dv(const iso_call &call, const iso_run &run, int kv_head, int member,
                          const fragment (&dk)[PANELS], const fragment (&dv)[PANELS])
{
    const iso_heads &h = call.attrs.heads;
    const float factor = (member + 1) * h.kv_heads == h.heads ? call.attrs.scalar : 1;
#pragma unroll
    for (int n = 0; n < PANELS; n++) {
        const auto place = [&](int head) {
            int col = (h.heads + late(head)) * h.head_size;
            const iso_view &part = *iso_part_at(&call.out[0], &call.out[1], &col);
            return fragment_place(part, run, col + n * ISO_RUN, h.head_size - n * ISO_RUN);
        };
        const fragment_place keys = place(kv_head), values = place(h.kv_heads + kv_head);
        fragment key_total = {}, value_total = {};
        if (member)
            keys.load(key_total), values.load(value_total);
#pragma unroll
        for (int i = 0; i < HELD; i++)
            key_total[i] += dk[n][i], value_total[i] += dv[n][i];
        keys.store(key_total, factor, factor);
        values.store(value_total, 1, 1);
    }
}

} // namespace iso::attention
