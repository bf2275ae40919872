/* Reverse-mode differentiation. */
#include "ops/rules.h"

bool iso_wants_gradient(iso_tensor *t)
{
    return t && iso_origin(t)->needs_grad;
}

void iso_flow(iso_graph *g, iso_tensor *t, iso_tensor *gradient)
{
    t = iso_origin(t);
    if (t->needs_grad && t->storage == ISO_EXTERNAL && !g->collects)
        iso_graph_fail(g, "parameter \"%s\" is trained, but this use of it has no gradient rule", t->name);
    else if (t->needs_grad)
        t->grad = t->grad ? iso_add(g, t->grad, gradient) : gradient;
}

iso_tensor *iso_recall(iso_graph *g, iso_tensor *t)
{
    if (!t || !t->remade || g->status)
        return t;
    if (!t->again) {
        iso_node node = *t->producer;
        node.differentiated = true;
        for (int i = 0; i < ISO_INPUTS; i++)
            node.in[i] = iso_recall(g, node.in[i]);
        for (int i = 0; i < ISO_OUTPUTS; i++) {
            iso_tensor *first = node.out[i];
            if (first) {
                node.out[i] = first->again = iso_tensor_along(g, first->type, first, first->cols);
                node.out[i]->head_size = first->head_size;
                node.out[i]->x8 = first->x8;
            }
        }
        iso_append(g, node);
    }
    return t->again;
}

void iso_backward(iso_graph *g, size_t first)
{
    const size_t end = g->nodes.count;
    g->remakes = false;
    for (size_t i = end; i-- > first && !g->status;) {
        iso_node *node = g->nodes.items[i];
        if (!node->differentiated && node->op->gradient && node->out[0] && node->out[0]->grad)
            node->op->gradient(g, node, node->out[0]->grad);
        node->differentiated = true;
    }
    for (size_t i = end; i < g->nodes.count; i++)
        g->nodes.items[i]->differentiated = true;
}

void iso_append_use(iso_graph *g, iso_node node, iso_tensor *parameter, uint32_t site)
{
    size_t i = 0;
    while (i < g->uses.count && !(g->uses.items[i].parameter == parameter && g->uses.items[i].site == site))
        i++;
    if (i == g->uses.count) {
        iso_use use = {parameter, iso_tensor_new(g, ISO_F32, parameter->rows, parameter->cols), NULL, site};
        use.total->storage = ISO_CARRIED;
        if (g->cuts_groups) {
            use.chain = iso_tensor_new(g, ISO_F32, parameter->rows, parameter->cols);
            use.chain->storage = ISO_CARRIED;
        }
        if (g->status || (g->status = iso_push(&g->uses, use)))
            return;
    }
    node.out[0] = g->uses.items[i].total;
    node.out[1] = g->uses.items[i].chain;
    iso_append(g, node);
}

iso_tensor *iso_parameter_gradient(iso_graph *g, const iso_tensor *parameter)
{
    iso_tensor *sum = NULL;
    /* The backward pass lists uses from the last to the first. */
    for (size_t i = g->uses.count; i-- > 0;)
        if (g->uses.items[i].parameter == parameter)
            sum = sum ? iso_add(g, sum, g->uses.items[i].total) : g->uses.items[i].total;
    return sum;
}
