/* Products of two activations, matrix by matrix. They are f32 in either arithmetic. */
#include "ops/matmul.h"

#include "ops/rules.h"

static iso_status matmul(const iso_call *call)
{
    const iso_view *y = &call->out[0];
    for (int row = 0; row < iso_live(y); row++)
        for (int col = 0; col < y->cols; col++)
            iso_row(y, row)[col] = iso_matmul_value(call, row, col);
    return ISO_OK;
}

static void matmul_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy)
{
    const iso_matmul_shape s = node->attrs.matmul;
    iso_tensor *a = node->in[0], *b = node->in[1];
    const iso_attrs of_a = {.matmul = {ISO_OP_PRODUCT, s.rows, s.depth, s.cols}};
    const iso_attrs of_b = {.matmul = {ISO_OP_PRODUCT_DW, s.depth, s.cols, s.rows}};
    iso_flow(g, a,
             iso_append(g, (iso_node){node->op, of_a, {dy, iso_recall(g, b)}, {iso_tensor_like(g, a)}}));
    iso_flow(g, b,
             iso_append(g, (iso_node){node->op, of_b, {iso_recall(g, a), dy}, {iso_tensor_like(g, b)}}));
}

static const iso_op matmul_op = {ISO_OP_MATMUL, false, matmul, matmul_gradient};

iso_tensor *iso_matmul(iso_graph *g, iso_tensor *a, iso_tensor *b, int rows)
{
    const iso_attrs attrs = {.matmul = {ISO_OP_PRODUCT_DX, rows, b->cols, a->cols}};
    return iso_append(g, (iso_node){&matmul_op, attrs, {a, b}, {iso_tensor_along(g, ISO_F32, a, b->cols)}});
}
