/* From logits to log-probabilities, and their gradient. */
#include <stdlib.h>

#include "base/error.h"
#include "ops/rules.h"
#include "ops/shaping.h"

static float largest(const float *x, int count)
{
    float most = -INFINITY;
    for (int i = 0; i < count; i++)
        most = iso_max(x[i], most);
    return most;
}

/* Each block of 128 logits has a softmax of its own, so that one pass over the logits is enough. */
static iso_softmax row_softmax(const float *logits, int count, float *tops, float *sums)
{
    const int blocks = ISO_CEIL_DIV(count, ISO_BLOCK);
    for (int b = 0; b < blocks; b++, logits += ISO_BLOCK) {
        const int length = ISO_MIN(ISO_BLOCK, count - b * ISO_BLOCK);
        float terms[ISO_BLOCK];
        tops[b] = ceilf(largest(logits, length) * ISO_LOG2_E);
        for (int i = 0; i < length; i++)
            terms[i] = iso_exp2(fmaf(logits[i], ISO_LOG2_E, -tops[b]));
        sums[b] = iso_block_dot(terms, NULL, length, 0);
    }
    const float top = largest(tops, blocks) + 0; /* one sign for zero */
    for (int b = 0; b < blocks; b++)
        tops[b] = iso_pow2(tops[b] - top);
    return (iso_softmax){top, iso_row_dot(sums, tops, blocks, 0)};
}

static iso_status log_prob(const iso_call *call)
{
    const iso_view *logits = &call->in[0];
    const int32_t *ids = call->in[1].data;
    const int blocks = ISO_CEIL_DIV(logits->cols, ISO_BLOCK);
    float *scratch = calloc(blocks, 2 * sizeof *scratch), *log_probs = call->out[0].data;
    iso_softmax *softmax = call->out[1].data;
    if (!scratch)
        return iso_no_memory();
    for (int row = 0; row < iso_live(logits); row++) {
        softmax[row] = row_softmax(iso_row(logits, row), logits->cols, scratch, scratch + blocks);
        log_probs[row] = ids[row] < 0 ? 0 : iso_log_prob_value(iso_row(logits, row)[ids[row]], softmax[row]);
    }
    free(scratch);
    return ISO_OK;
}

static iso_status log_prob_grad(const iso_call *call)
{
    const iso_view *logits = &call->in[0];
    const int32_t *ids = call->in[1].data;
    const float *weights = call->in[3].data;
    for (int row = 0; row < iso_live(logits); row++) {
        const iso_slope slope = iso_slope_of(call, row);
        const float weight = iso_slope_weight(slope, weights[row]), factor = weight / slope.softmax.sum;
        float *dx = iso_row(&call->out[0], row);
        for (int col = 0; col < logits->cols; col++) {
            const float x = iso_slope_logit(slope, iso_row(logits, row)[col]);
            dx[col] = iso_exp2(fmaf(x, slope.sharpness, -slope.softmax.top)) * factor;
        }
        if (ids[row] >= 0)
            dx[ids[row]] -= weight;
    }
    return ISO_OK;
}

static const iso_op log_prob_grad_op = {ISO_OP_LOG_PROB_GRAD, true, log_prob_grad};

void iso_flow_log_prob(iso_graph *g, iso_tensor *logits, iso_tensor *ids, iso_tensor *terms,
                       iso_tensor *weights)
{
    iso_tensor *dx = iso_tensor_like(g, logits);
    iso_append(g, (iso_node){&log_prob_grad_op, .in = {logits, ids, terms, weights}, .out = {dx}});
    iso_flow(g, logits, dx);
}

/* `weights` is minus the gradient of the log-probs. */
static void log_prob_gradient(iso_graph *g, const iso_node *node, iso_tensor *weights)
{
    iso_flow_log_prob(g, node->in[0], node->in[1], node->out[1], weights);
}

static const iso_op log_prob_op = {ISO_OP_LOG_PROB, false, log_prob, log_prob_gradient};

iso_tensor *iso_log_prob(iso_graph *g, iso_tensor *logits, iso_tensor *ids, iso_tensor *weights)
{
    iso_tensor *y = iso_tensor_along(g, ISO_F32, logits, 1),
               *softmax = iso_tensor_along(g, ISO_F32, logits, 2);
    y->grad = weights;
    return iso_append(g, (iso_node){&log_prob_op, .in = {logits, ids}, .out = {y, softmax}});
}

iso_tensor *iso_softmaxes(const iso_tensor *log_probs)
{
    return log_probs->producer ? log_probs->producer->out[1] : NULL;
}
