/* Any element-wise function of up to five operands, which may repeat a row or a column. */
#include "ops/expression.h"

#include <stdlib.h>

#include "base/error.h"
#include "ops/rules.h"

static iso_status evaluate(const iso_call *call)
{
    const iso_view *y = &call->out[0];
    for (int row = 0; row < iso_live(y); row++)
        for (int col = 0; col < y->cols; col++)
            iso_row(y, row)[col] = iso_expression_value(call->attrs.expression, call, row, col);
    return ISO_OK;
}

static void expression_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy);

static const iso_op expression_op = {ISO_OP_EXPRESSION, true, evaluate, expression_gradient};

const iso_expression *iso_keep_expression(iso_graph *g, const iso_expression *e)
{
    iso_expression *copy = malloc(sizeof *copy);
    if (!copy || iso_push(&g->expressions, copy)) {
        free(copy);
        g->status = iso_no_memory();
        return NULL;
    }
    *copy = *e;
    return copy;
}

/* Operands that no term reads are left out, so that they need not be kept. */
static iso_tensor *append_expression(iso_graph *g, const iso_op *op, const iso_expression *e,
                                     iso_tensor *const *operands, iso_tensor *y)
{
    iso_node node = {op, {.expression = iso_keep_expression(g, e)}, .out = {y}};
    for (const iso_term *term = e->terms; term < e->terms + e->count; term++)
        if (term->kind == ISO_TERM_OPERAND)
            node.in[term->of[0]] = operands[term->of[0]];
    return iso_append(g, node);
}

iso_tensor *iso_evaluate(iso_graph *g, const iso_expression *e, iso_tensor *const *operands, iso_tensor *y)
{
    return append_expression(g, &expression_op, e, operands, y);
}

static iso_tensor *append_text(iso_graph *g, const iso_op *op, const char *text, const float *numbers,
                               iso_tensor *const *operands, iso_tensor *y)
{
    iso_expression e;
    if (g->status || (g->status = iso_parse_expression(text, ISO_MAX_OPERANDS, numbers, &e)))
        return &g->dummy;
    return append_expression(g, op, &e, operands, y);
}

iso_tensor *iso_evaluate_text(iso_graph *g, const char *text, const float *numbers,
                              iso_tensor *const *operands, iso_tensor *y)
{
    return append_text(g, &expression_op, text, numbers, operands, y);
}

/* A repeated column's gradient is summed along each row, and a repeated row's over the tiles. */
static void expression_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy)
{
    enum { DY = ISO_MAX_OPERANDS - 1 };
    iso_tensor *operands[ISO_MAX_OPERANDS] = {[DY] = dy};
    for (int i = 0; i < DY; i++)
        operands[i] = iso_recall(g, node->in[i]);
    for (int i = 0; i < DY; i++) {
        iso_tensor *x = node->in[i];
        iso_expression slope;
        if (!iso_wants_gradient(x) || g->status ||
            (g->status = iso_derive_expression(node->attrs.expression, i, DY, &slope)) || !slope.count)
            continue;
        iso_tensor *dx = slope.count == 1 ? dy : iso_evaluate(g, &slope, operands, iso_tensor_like(g, dy));
        if (x->cols != dx->cols)
            dx = iso_reduce_rows(g, dx, false);
        if (x->axis == dx->axis)
            iso_flow(g, x, dx);
        else
            iso_flow_column_sums(g, dx, x, ++g->sites);
    }
}

static void pass_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy)
{
    iso_flow(g, node->in[0], dy);
}

static const iso_op negate_op = {ISO_OP_EXPRESSION, true, evaluate, pass_gradient};

/* The gradient rule of log-probs already takes minus their gradient. */
iso_tensor *iso_cross_entropy(iso_graph *g, iso_tensor *logits, iso_tensor *ids)
{
    iso_tensor *log_probs = iso_log_prob(g, logits, ids, NULL);
    return append_text(g, &negate_op, "0 - a", NULL, &log_probs, iso_tensor_like(g, log_probs));
}
