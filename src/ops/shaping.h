/* The ops after the logits: their builders, and what all their kernels do before and after a row's sums. */
#ifndef ISO_OPS_SHAPING_H
#define ISO_OPS_SHAPING_H

#include "arith/shaping.h"
#include "graph/view.h"
#include "isobit/sampling.h"

#ifndef __CUDACC__
#include "graph/graph.h"

iso_status iso_check_distribution(const iso_distribution *distribution);
/* The settings of a row, without its draw. A zeroed iso_shaping stands for the model's own distribution. */
iso_shaping iso_shaping_of(iso_distribution distribution, int vocabulary, bool entropy);
/* An input with an iso_shaping for each row. */
iso_tensor *iso_shaping_input(iso_graph *g, const iso_tensor *logits);

/* iso_log_prob under each row's settings. An id that is not kept gets -inf, and its row no gradient.
 * `entropies`, which may be NULL, receives a column that holds 0 in the rows that do not ask for it. */
iso_tensor *iso_shaped_log_prob(iso_graph *g, iso_tensor *logits, iso_tensor *ids, iso_tensor *shapings,
                                iso_tensor *weights, iso_tensor **entropies);

/* The log-probs are 0 in rows whose distribution is the model's own: iso_log_prob gives those. */
typedef struct {
    iso_tensor *ids, *log_probs, *entropies;
} iso_drawn;

/* Takes an iso_sampling for each row, and gives no entropies. */
iso_drawn iso_sample(iso_graph *g, iso_tensor *logits, iso_tensor *samplings);
/* Rows that are ISO_PENALIZED read `penalized` instead of `logits`. */
iso_drawn iso_shaped_sample(iso_graph *g, iso_tensor *logits, iso_tensor *shapings, iso_tensor *penalized);
/* Takes an iso_penalty for each row, and writes only the rows that have one. */
iso_tensor *iso_penalize(iso_graph *g, iso_tensor *logits, iso_tensor *penalties, iso_tensor *list);
/* The first iso_token_values of each row, as many as `counts` says, become its likeliest tokens with their
 * log-probs, lower ids first among equals. `log_probs` is a result of iso_log_prob on the same logits. */
iso_tensor *iso_alternatives(iso_graph *g, iso_tensor *logits, iso_tensor *counts, iso_tensor *log_probs);
#endif

/* A row of ISO_OP_SAMPLE, ISO_OP_SHAPED_SAMPLE or ISO_OP_SHAPED_LOG_PROB. */
typedef struct {
    const float *logits;
    iso_shaping shaping;
} iso_shaped_row;

ISO_INLINE iso_shaped_row iso_shaped_row_of(const iso_call *call, int row)
{
    iso_shaping s = {{0}};
    if (call->kind == ISO_OP_SAMPLE)
        s.sampling = ((const iso_sampling *)call->in[1].data)[row];
    else
        s = ((const iso_shaping *)call->in[1].data)[row];
    if (call->kind == ISO_OP_SHAPED_LOG_PROB) {
        const int32_t id = ((const int32_t *)call->in[2].data)[row];
        const iso_shaping idle = {{0}};
        s = id < 0 ? idle : s;
        s.sampling.given = ISO_MAX(id, 0);
    }
    const bool penalized = call->kind == ISO_OP_SHAPED_SAMPLE && s.flags & ISO_PENALIZED;
    const iso_shaped_row result = {iso_row(&call->in[penalized ? 2 : 0], row), s};
    return result;
}

/* Such a row only passes its token on. */
ISO_INLINE bool iso_is_idle(iso_shaping s)
{
    return s.sampling.given >= 0 && !iso_is_weighed(s);
}

/* Writes all results of a row. `kept` matters only if the row is weighed. */
ISO_INLINE void iso_finish_shaped_row(const iso_call *call, int row, int32_t id, iso_kept kept)
{
    const iso_shaped_row r = iso_shaped_row_of(call, row);
    const bool shaped = iso_is_shaped(r.shaping), dropped = shaped && r.logits[id] < kept.least;
    const float sharpness = iso_sharpness(r.shaping);
    const float log_prob = !shaped   ? 0
                           : dropped ? -INFINITY
                                     : iso_weighed_log_prob(r.logits[id], kept.most, sharpness, kept.weight);
    if (call->out[2].type)
        *iso_row(&call->out[2], row) = r.shaping.flags & ISO_WANTS_ENTROPY ? iso_entropy_value(kept) : 0;
    if (call->kind != ISO_OP_SHAPED_LOG_PROB) {
        ((int32_t *)call->out[0].data)[row] = id;
        *iso_row(&call->out[1], row) = log_prob;
        return;
    }
    /* The weights pass over a NaN among the logits, which must not go unnoticed. */
    const float own = *iso_row(&call->in[3], row);
    *iso_row(&call->out[0], row) = shaped && own == own ? log_prob : own;
    const iso_slope slope = {{0, (float)kept.weight * 0x1p-30f},
                             kept.most,
                             sharpness,
                             kept.least,
                             dropped ? 0 : sharpness * ISO_LN_2};
    ((iso_slope *)call->out[1].data)[row] =
        shaped && own == own ? slope : iso_own_slope(((const iso_softmax *)call->in[4].data)[row]);
}

/* A row of ISO_OP_LOG_PROB_GRAD, whose third operand holds slopes or softmaxes. */
ISO_INLINE bool iso_has_slopes(const iso_call *call)
{
    return call->in[2].cols * sizeof(float) == sizeof(iso_slope);
}

ISO_INLINE iso_slope iso_slope_of(const iso_call *call, int row)
{
    return iso_has_slopes(call) ? ((const iso_slope *)call->in[2].data)[row]
                                : iso_own_slope(((const iso_softmax *)call->in[2].data)[row]);
}

/* The start of a row of ISO_OP_PENALIZE. */
ISO_INLINE float *iso_copy_with_biases(const iso_call *call, int row, iso_penalty p)
{
    const iso_token_value *biases = (const iso_token_value *)((const int32_t *)call->in[2].data + p.biases);
    float *y = iso_row(&call->out[0], row);
    memcpy(y, iso_row(&call->in[0], row), call->in[0].cols * sizeof *y);
    for (int i = 0; i < p.bias_count; i++)
        y[biases[i].id] += biases[i].value;
    return y;
}

/* For ISO_OP_ALTERNATIVES: puts a token into a row's list, which has `*filled` of `wanted` entries, all of
 * lower ids. Their values are ranked logits. */
ISO_INLINE void iso_offer_alternative(iso_token_value *list, int *filled, int wanted, int32_t id, float logit)
{
    const iso_token_value entry = {id, iso_ranked(logit)};
    int at = *filled;
    for (; at > 0 && list[at - 1].value < entry.value; at--)
        if (at < wanted)
            list[at] = list[at - 1];
    if (at < wanted)
        list[at] = entry;
    *filled += *filled < wanted;
}

ISO_INLINE iso_token_value *iso_alternatives_of(const iso_call *call, int row)
{
    return (iso_token_value *)iso_row(&call->out[0], row);
}

ISO_INLINE void iso_finish_alternative(const iso_call *call, int row, int place, int32_t id)
{
    const iso_token_value entry = {
        id, iso_log_prob_value(iso_row(&call->in[0], row)[id], ((const iso_softmax *)call->in[2].data)[row])};
    iso_alternatives_of(call, row)[place] = entry;
}

#endif
