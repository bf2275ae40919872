#include "ops/attention_operands.h"

#include "ops/rules.h"

static iso_status copy_columns(const iso_call *call)
{
    iso_copy_columns(call, 0, iso_live(&call->out[0]));
    return ISO_OK;
}

/* `dy` is dqkv; or it is dQ, and its producer has made dK and dV apart too. */
static void copy_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy)
{
    iso_tensor *const *parts = dy->producer ? dy->producer->out : NULL;
    if (parts && parts[2]) {
        iso_flow(g, node->in[0], parts[(node->attrs.offset > 0) + (node->attrs.offset > dy->cols)]);
        return;
    }
    const iso_attrs back = {.offset = node->attrs.offset, .run = node->attrs.units, .units = node->attrs.run};
    iso_flow(g, node->in[0],
             iso_append(g, (iso_node){node->op, back, {dy}, {iso_tensor_like(g, node->in[0])}}));
}

static const iso_op copy_columns_op = {ISO_OP_COPY_COLUMNS, false, copy_columns, copy_gradient};

void iso_place_columns(iso_graph *g, iso_tensor *x, int examples, iso_tensor *qkv, int col)
{
    const iso_attrs attrs = {.offset = col, .run = qkv->rows / examples, .units = x->rows / examples};
    iso_append(g, (iso_node){&copy_columns_op, attrs, {x}, {qkv}});
}
