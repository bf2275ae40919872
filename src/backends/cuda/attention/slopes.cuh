/* What every backward kernel does to the scores of one run of queries and one run of keys.
 * src/ops/attention_grad.c defines the bits. */
#pragma once

#include "backends/cuda/attention/softmax.cuh"
#include "ops/attention_operands.h"

namespace iso::attention
{

/* What turns one query's scores into exponents. Both are times SHRINK. */
struct alignas(8) score_notes {
    float scale; /* in base two */
    float log_sum;

    ISO_DEVICE float exponent(float score, float key_scale) const
    {
        return fmaf(score * key_scale, scale, -log_sum);
    }

    /* Whether every key up to this scale has an exponent above the floor. */
    ISO_DEVICE bool clears_floor(float key_scale) const
    {
        return fmaf(key_scale * MOST_DOT, scale, fabsf(log_sum)) < CLEAR_RANGE * SHRINK;
    }

    ISO_DEVICE bool is_tame() const
    {
        return fabsf(log_sum) < TAME_TOP * SHRINK;
    }
};

/* What turns its terms into weights. */
struct alignas(8) slope_notes {
    float d_out_scale;
    float delta; /* dO . O */

    /* In dQ and dK, given the matching product of dO and V. */
    ISO_DEVICE float weight(float term, float dp, float value_scale) const
    {
        return term * fmaf(dp * value_scale, d_out_scale, -delta);
    }
};

struct alignas(16) query_notes {
    score_notes score;
    slope_notes slope;
};

/* For fragments whose rows are queries. */
struct query_rows {
    query_notes notes[2];

    ISO_DEVICE void make_exponents(fragment &scores, const held_floats &key_scales) const
    {
#pragma unroll
        for (int i = 0; i < HELD; i++)
            scores[i] = notes[side_of(i)].score.exponent(scores[i], key_scales.of_value(i));
    }

    /* Turns `dp` into the weights of the keys in dQ. */
    ISO_DEVICE void differentiate(const fragment &terms, fragment &dp, const held_floats &value_scales) const
    {
#pragma unroll
        for (int i = 0; i < HELD; i++)
            dp[i] = notes[side_of(i)].slope.weight(terms[i], dp[i], value_scales.of_value(i));
    }
};

/* Of two neighbouring queries, which a thread reads at once. */
template <typename Notes> struct alignas(16) note_pair {
    Notes at[2];
};

struct run_notes {
    note_pair<score_notes> scores[ISO_RUN / 2];
    note_pair<slope_notes> slopes[ISO_RUN / 2];
};

/* Those of a thread's own columns. */
template <typename Notes> struct held_notes {
    float4 pairs[HELD / 4];

    ISO_DEVICE held_notes(const note_pair<Notes> (&all)[ISO_RUN / 2])
    {
#pragma unroll
        for (int n = 0; n < HELD / 4; n++)
            pairs[n] = ((const float4 *)all)[n * 4 + threadIdx.x % 4];
    }

    ISO_DEVICE Notes of_value(int i) const
    {
        const float4 two = pairs[i / 4];
        return i % 2 ? Notes{two.z, two.w} : Notes{two.x, two.y};
    }
};

/* For fragments whose rows are keys. */
struct key_rows {
    float key_scale[2], value_scale[2];

    ISO_DEVICE void make_exponents(fragment &scores, const held_notes<score_notes> &queries) const
    {
#pragma unroll
        for (int i = 0; i < HELD; i++)
            scores[i] = queries.of_value(i).exponent(scores[i], key_scale[side_of(i)]);
    }

    /* Turns `terms` into the weights of dO in dV, and `dp` into those of the queries in dK. */
    ISO_DEVICE void differentiate(fragment &terms, fragment &dp, const held_notes<slope_notes> &queries) const
    {
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            const slope_notes query = queries.of_value(i);
            dp[i] = query.weight(terms[i], dp[i], value_scale[side_of(i)]);
            terms[i] *= query.d_out_scale;
        }
    }
};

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
