/* Drawing and scoring tokens under a temperature and a truncation. */
#include "ops/shaping.h"

#include <float.h>
#include <stdlib.h>

#include "base/error.h"
#include "ops/rules.h"

iso_status iso_check_distribution(const iso_distribution *d)
{
    if (!(d->temperature >= 0) || isinf(d->temperature))
        return iso_fail(ISO_INVALID, "the temperature must be a finite number of at least 0");
    if (d->top_k < 0)
        return iso_fail(ISO_INVALID, "top_k is %d, but must be at least 1, or 0 for all tokens", d->top_k);
    if (!(d->top_p >= 0 && d->top_p <= 1))
        return iso_fail(ISO_INVALID, "top_p is %g, but must be from 0 to 1", d->top_p);
    if (!(d->min_p >= 0 && d->min_p <= 1))
        return iso_fail(ISO_INVALID, "min_p is %g, but must be from 0 to 1", d->min_p);
    return ISO_OK;
}

iso_shaping iso_shaping_of(iso_distribution d, int vocabulary, bool entropy)
{
    iso_shaping s = {.flags = entropy ? ISO_WANTS_ENTROPY : 0};
    if (d.temperature > 0x1p-64f) {
        s.sampling.sharpness = ISO_LOG2_E / d.temperature;
        s.top_k = d.top_k < vocabulary ? d.top_k : 0;
        s.top_p = d.top_p < 1 ? d.top_p : 0;
        s.min_p = d.min_p >= FLT_MIN ? d.min_p : 0;
    }
    return s;
}

static int descending(const void *left, const void *right)
{
    const float a = *(const float *)left, b = *(const float *)right;
    return (a < b) - (a > b);
}

/* Sorting is the plainest way to say what is kept. The other kernels select instead. */
static float least_kept(iso_shaped_row row, int count, float most, float *sorted)
{
    const iso_shaping s = row.shaping;
    const float floor = iso_min_p_floor(s, most);
    if (!isfinite(most) || (!s.top_k && s.top_p == 0))
        return floor;
    for (int id = 0; id < count; id++)
        sorted[id] = iso_ranked(row.logits[id]);
    qsort(sorted, count, sizeof *sorted, descending);
    float least = s.top_k ? sorted[s.top_k - 1] : -INFINITY;
    if (s.top_p != 0) {
        uint64_t total = 0, running = 0;
        for (int i = 0; i < count && sorted[i] >= least; i++)
            total += iso_sample_weight(sorted[i], most, iso_sharpness(s));
        for (int i = 0; i < count && running < iso_top_p_weight(s.top_p, total); i++)
            running += iso_sample_weight(least = sorted[i], most, iso_sharpness(s));
    }
    return iso_max(floor, least);
}

static iso_kept weigh(iso_shaped_row row, int count, float *scratch)
{
    iso_kept kept = {-INFINITY};
    for (int id = 0; id < count; id++)
        kept.most = iso_max(iso_ranked(row.logits[id]), kept.most);
    kept.least = least_kept(row, count, kept.most, scratch);
    for (int id = 0; id < count; id++)
        if (row.logits[id] >= kept.least) {
            kept.weight += iso_sample_weight(row.logits[id], kept.most, iso_sharpness(row.shaping));
            kept.surprise += iso_surprise_weight(row.logits[id], kept.most, iso_sharpness(row.shaping));
        }
    return kept;
}

/* The first token whose running weight passes the draw; or the first of the likeliest. Failing both, 0. */
static int32_t choose(iso_shaped_row row, int count, iso_kept kept)
{
    const iso_sampling sampling = row.shaping.sampling;
    if (sampling.given >= 0)
        return sampling.given;
    const uint64_t draw = iso_below(sampling.low, sampling.high, kept.weight);
    uint64_t running = 0;
    for (int id = 0; id < count; id++) {
        if (row.logits[id] >= kept.least)
            running += iso_sample_weight(row.logits[id], kept.most, sampling.sharpness);
        if (sampling.sharpness == 0 ? row.logits[id] == kept.most : running > draw)
            return id;
    }
    return 0;
}

static iso_status shape_rows(const iso_call *call)
{
    const int count = call->in[0].cols;
    float *scratch = malloc(count * sizeof *scratch);
    if (!scratch)
        return iso_no_memory();
    for (int index = 0; index < iso_live(&call->in[0]); index++) {
        const iso_shaped_row row = iso_shaped_row_of(call, index);
        const iso_kept kept = iso_is_idle(row.shaping) ? (iso_kept){0} : weigh(row, count, scratch);
        iso_finish_shaped_row(call, index, choose(row, count, kept), kept);
    }
    free(scratch);
    return ISO_OK;
}

static void shaped_gradient(iso_graph *g, const iso_node *node, iso_tensor *weights)
{
    iso_flow_log_prob(g, node->in[0], node->in[2], node->out[1], weights);
}

static const iso_op sample_op = {ISO_OP_SAMPLE, false, shape_rows};
static const iso_op shaped_sample_op = {ISO_OP_SHAPED_SAMPLE, false, shape_rows};
static const iso_op shaped_log_prob_op = {ISO_OP_SHAPED_LOG_PROB, false, shape_rows, shaped_gradient};

static iso_tensor *column(iso_graph *g, iso_type type, const iso_tensor *logits)
{
    return iso_tensor_along(g, type, logits, 1);
}

iso_tensor *iso_shaping_input(iso_graph *g, const iso_tensor *logits)
{
    return iso_input(g, ISO_I32, logits->axis, logits->rows, sizeof(iso_shaping) / sizeof(int32_t));
}

iso_drawn iso_sample(iso_graph *g, iso_tensor *logits, iso_tensor *samplings)
{
    const iso_drawn d = {column(g, ISO_I32, logits), column(g, ISO_F32, logits)};
    iso_append(g, (iso_node){&sample_op, .in = {logits, samplings}, .out = {d.ids, d.log_probs}});
    return d;
}

iso_drawn iso_shaped_sample(iso_graph *g, iso_tensor *logits, iso_tensor *shapings, iso_tensor *penalized)
{
    const iso_drawn d = {column(g, ISO_I32, logits), column(g, ISO_F32, logits), column(g, ISO_F32, logits)};
    iso_append(g, (iso_node){&shaped_sample_op, .in = {logits, shapings, penalized},
                             .out = {d.ids, d.log_probs, d.entropies}});
    return d;
}

iso_tensor *iso_shaped_log_prob(iso_graph *g, iso_tensor *logits, iso_tensor *ids, iso_tensor *shapings,
                                iso_tensor *weights, iso_tensor **entropies)
{
    iso_tensor *own = iso_log_prob(g, logits, ids, NULL), *y = column(g, ISO_F32, logits);
    iso_tensor *slopes = iso_tensor_along(g, ISO_F32, logits, sizeof(iso_slope) / sizeof(float));
    y->grad = weights;
    if (entropies)
        *entropies = column(g, ISO_F32, logits);
    return iso_append(g,
                      (iso_node){&shaped_log_prob_op, .in = {logits, shapings, ids, own, iso_softmaxes(own)},
                                 .out = {y, slopes, entropies ? *entropies : NULL}});
}
