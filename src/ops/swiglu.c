/* h = silu(gate) * up. The backward pass reads gate and up from their row pack. */
#include "ops/rules.h"

static iso_status swiglu(const iso_call *call)
{
    const iso_view *x = &call->in[0], *h = &call->out[0];
    for (int row = 0; row < iso_live(x); row++)
        for (int col = 0; col < h->cols; col++)
            iso_row(h, row)[col] = iso_swiglu_value(iso_row(x, row)[col], iso_row(x, row)[x->cols / 2 + col]);
    return ISO_OK;
}

static iso_status swiglu_grad(const iso_call *call)
{
    const iso_view *x = &call->in[0], *dh = &call->in[1];
    const int half = x->cols / 2;
    for (int row = 0; row < iso_live(x); row++) {
        float *dx = memset(iso_row(&call->out[0], row), 0, x->cols * sizeof *dx);
        for (int col = 0; col < dh->cols; col++)
            iso_swiglu_slopes(iso_value(x, row, col), iso_value(x, row, half + col), iso_row(dh, row)[col],
                              &dx[col], &dx[half + col]);
    }
    return ISO_OK;
}

static const iso_op swiglu_grad_op = {ISO_OP_SWIGLU_GRAD, true, swiglu_grad};

static void swiglu_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy)
{
    iso_tensor *x = node->in[0], *rows = iso_recall(g, iso_value_pack(g, x));
    iso_tensor *dx = iso_tensor_along(g, ISO_F32, x, x->cols);
    iso_flow(g, x, iso_append(g, (iso_node){&swiglu_grad_op, .in = {rows, dy}, .out = {dx}}));
}

static const iso_op swiglu_op = {ISO_OP_SWIGLU, true, swiglu, swiglu_gradient};

iso_tensor *iso_swiglu(iso_graph *g, iso_tensor *x, int width)
{
    if (x->cols != 2 * ISO_ROUND_UP(width, ISO_BLOCK))
        return iso_graph_fail(g, "swiglu: input is [%d, %d] but a width of %d needs %d columns", x->rows,
                              x->cols, width, 2 * ISO_ROUND_UP(width, ISO_BLOCK));
    iso_value_pack(g, x);
    return iso_append(g, (iso_node){&swiglu_op, .in = {x}, .out = {iso_tensor_along(g, ISO_F32, x, width)}});
}
