/* Attention, layer by layer: the nodes of its stages, and their gradients.
 * Gradients pass through the scores, while values pass beside them as dots and factors. So scores that only
 * a partial softmax reads are never computed. */
#include "ops/attention_stages.h"

#include "ops/rules.h"

static iso_status stage(const iso_call *call)
{
    iso_make_stage_rows(call, 0, iso_live(&call->out[0]));
    return ISO_OK;
}

static const iso_op cells_op = {ISO_OP_CELLS, false, stage};
static const iso_op partial_softmax_op = {ISO_OP_PARTIAL_SOFTMAX, false, stage};
static const iso_op softmax_grad_op = {ISO_OP_SOFTMAX_GRAD, false, stage};
static const iso_op mix_grad_op = {ISO_OP_MIX_GRAD, false, stage};

static iso_attrs attrs_of(const iso_graph *g, iso_heads heads, float scalar)
{
    return (iso_attrs){.heads = heads, .scalar = scalar, .stage.exact = g->math != ISO_MATH_F32};
}

iso_tensor *iso_cells(iso_graph *g, iso_tensor *x, int size, bool of_values)
{
    iso_attrs attrs = attrs_of(g, (iso_heads){.head_size = size}, 0);
    attrs.stage.of_values = of_values;
    iso_tensor *cells = iso_tensor_along(g, ISO_F32, x, ISO_CEIL_DIV(x->cols, size) * (size + 1));
    cells->origin = x;
    return iso_append(g, (iso_node){&cells_op, attrs, {x}, {cells}});
}

/* Sends the mix of `cells` to the origin of `to`. */
static void flow_mix(iso_graph *g, iso_attrs attrs, iso_tensor *weights, iso_tensor *cells, iso_tensor *to)
{
    iso_tensor *gradient = iso_tensor_like(g, iso_origin(to));
    iso_flow(g, to, iso_append(g, (iso_node){&mix_grad_op, attrs, {weights, cells}, {gradient}}));
}

/* Keys come first, as in the data-flow form, in case they are the queries too. */
static void scores_gradient(iso_graph *g, const iso_node *node, iso_tensor *ds)
{
    iso_attrs by_keys = node->attrs;
    by_keys.stage.by_keys = true;
    flow_mix(g, by_keys, ds, node->in[0], node->in[1]);
    flow_mix(g, node->attrs, ds, node->in[1], node->in[0]);
}

static const iso_op scores_op = {ISO_OP_SCORES, false, stage, scores_gradient};

iso_tensor *iso_scores(iso_graph *g, iso_tensor *queries, iso_tensor *keys, iso_heads heads, float scale,
                       iso_tensor *y)
{
    return iso_append(g, (iso_node){&scores_op, attrs_of(g, heads, scale), {queries, keys}, {y}});
}

/* The gradient of the softmax and of the mix are one formula, which needs the mix's result. */
static void mix_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy)
{
    iso_tensor *dots = node->in[0]->producer->in[0], *values = node->in[1];
    iso_tensor *out = iso_cells(g, node->out[0], ISO_BLOCK, false);
    iso_tensor *d_out = iso_cells(g, dy, node->attrs.heads.head_size, true);
    iso_tensor *ds = iso_tensor_like(g, dots), *weights = iso_tensor_like(g, dots);
    iso_append(
        g,
        (iso_node){&softmax_grad_op, node->attrs, {dots, node->out[1], values, out, d_out}, {ds, weights}});
    iso_attrs of_values = node->attrs;
    of_values.stage.by_keys = of_values.stage.of_values = true;
    flow_mix(g, of_values, weights, d_out, values);
    iso_flow(g, node->extra, ds);
}

static const iso_op mix_op = {ISO_OP_MIX, false, stage, mix_gradient};

iso_tensor *iso_softmax_mix(iso_graph *g, iso_tensor *scores, iso_tensor *dots, iso_tensor *factors,
                            iso_tensor *values, iso_heads heads, iso_tensor *y)
{
    const iso_attrs attrs = attrs_of(g, heads, 1);
    iso_tensor *partials = iso_tensor_along(g, ISO_F32, dots, iso_partials_cols(heads.keys));
    iso_append(g, (iso_node){&partial_softmax_op, attrs, {dots, factors}, {partials}});
    iso_tensor *cells = iso_cells(g, values, heads.head_size, true),
               *notes = iso_tensor_along(g, ISO_F32, dots, 2);
    y->needs_grad = iso_wants_gradient(scores);
    return iso_append(g, (iso_node){&mix_op, attrs, {partials, cells}, {y, notes}, .extra = scores});
}
