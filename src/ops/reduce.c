/* The sum or the largest of each row. */
#include "ops/rules.h"

/* However long a row is, its sum has the sixteen chains of one block. */
static iso_status reduce(const iso_call *call)
{
    const iso_view *x = &call->in[0];
    for (int row = 0; row < iso_live(x); row++) {
        float most = -INFINITY;
        for (int col = 0; col < x->cols; col++)
            most = iso_max(iso_row(x, row)[col], most);
        *iso_row(&call->out[0], row) = call->attrs.largest ? most + 0 /* one sign for zero */
                                                           : iso_block_dot(iso_row(x, row), NULL, x->cols, 0);
    }
    return ISO_OK;
}

static void sum_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy)
{
    iso_flow(g, node->in[0], iso_evaluate_text(g, "a", NULL, &dy, iso_tensor_like(g, node->in[0])));
}

static const iso_op sum_op = {ISO_OP_REDUCE, false, reduce, sum_gradient};
static const iso_op largest_op = {ISO_OP_REDUCE, false, reduce};

iso_tensor *iso_reduce_rows(iso_graph *g, iso_tensor *x, bool largest)
{
    iso_tensor *y = iso_tensor_along(g, ISO_F32, x, 1);
    return iso_append(
        g, (iso_node){largest ? &largest_op : &sum_op, {.largest = largest}, .in = {x}, .out = {y}});
}
