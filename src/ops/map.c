/* Element-wise functions of one or two tensors. */
#include "ops/rules.h"

static iso_status map(const iso_call *call)
{
    const iso_view *a = &call->in[0], *b = call->in[1].type ? &call->in[1] : a;
    for (int row = 0; row < iso_live(a); row++)
        for (int col = 0; col < a->cols; col++)
            iso_row(&call->out[0], row)[col] = iso_map_value(call->attrs.function, iso_row(a, row)[col],
                                                             iso_row(b, row)[col], call->attrs.scalar);
    return ISO_OK;
}

static void map_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy);

static const iso_op map_op = {ISO_OP_MAP, true, map, map_gradient};

static iso_tensor *append_map(iso_graph *g, iso_map_function function, iso_tensor *a, iso_tensor *b,
                              float scalar)
{
    iso_tensor *y = iso_tensor_along(g, ISO_F32, a, a->cols);
    return iso_append(
        g, (iso_node){&map_op, {.function = function, .scalar = scalar}, .in = {a, b}, .out = {y}});
}

static void map_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy)
{
    iso_tensor *a = node->in[0], *b = node->in[1];
    if (node->attrs.function == ISO_MAP_SCALE) {
        iso_flow(g, a, iso_times(g, dy, node->attrs.scalar));
    } else if (node->attrs.function == ISO_MAP_SILU) {
        iso_flow(g, a, append_map(g, ISO_MAP_SILU_GRAD, iso_recall(g, a), dy, 0));
    } else {
        iso_flow(g, a, iso_multiply(g, dy, iso_recall(g, b)));
        iso_flow(g, b, iso_multiply(g, dy, iso_recall(g, a)));
    }
}

iso_tensor *iso_multiply(iso_graph *g, iso_tensor *a, iso_tensor *b)
{
    if (a->rows != b->rows || a->cols != b->cols || a->axis != b->axis)
        return iso_graph_fail(g, "multiply: inputs are [%d, %d] and [%d, %d]", a->rows, a->cols, b->rows,
                              b->cols);
    return append_map(g, ISO_MAP_MULTIPLY, a, b, 0);
}

iso_tensor *iso_times(iso_graph *g, iso_tensor *x, float factor)
{
    return append_map(g, ISO_MAP_SCALE, x, NULL, factor);
}

iso_tensor *iso_silu(iso_graph *g, iso_tensor *x)
{
    return append_map(g, ISO_MAP_SILU, x, NULL, 0);
}
