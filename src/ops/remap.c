/* Moving values within each example: reshaping, transposing, joining, patches and pooling. The gradient of a
 * remap is the remap by the inverse table. */
#include "ops/remap.h"

#include "ops/rules.h"

static iso_status remap(const iso_call *call)
{
    const int units = call->in[1].rows;
    for (int unit = 0; unit < iso_remapped_units(call); unit++)
        for (int i = 0; i < call->attrs.run; i++)
            iso_remap_value(call, unit / units, unit % units, i);
    return ISO_OK;
}

static void remap_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy);

static const iso_op remap_op = {ISO_OP_REMAP, false, remap, remap_gradient};
/* Long units that are only copied, as patches are, may be packed on their way. */
static const iso_op move_op = {ISO_OP_REMAP, true, remap, remap_gradient};

static void remap_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy)
{
    const iso_node back = {&remap_op,
                           {.run = node->attrs.run,
                            .units = node->in[1]->rows,
                            .turned = {node->attrs.turned[1], node->attrs.turned[0]}},
                           .in = {dy, node->extra, node->out[1]},
                           .out = {iso_tensor_like(g, node->in[0])}};
    iso_flow(g, node->in[0], iso_append(g, back));
}

iso_tensor *iso_remap(iso_graph *g, iso_tensor *x, iso_tensor *table, iso_tensor *inverse, iso_attrs how,
                      iso_tensor *y)
{
    iso_tensor *choices = how.largest ? iso_tensor_along(g, ISO_I32, y, y->cols) : NULL;
    const bool moves = table->cols == 1 && !how.largest && how.run >= ISO_BLOCK / 8;
    how.units = inverse->rows;
    return iso_append(
        g, (iso_node){moves ? &move_op : &remap_op, how, .in = {x, table}, .out = {y, choices}, inverse});
}
