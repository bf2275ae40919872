#include "graph/graph.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"

void iso_graph_free(iso_graph *g)
{
    for (size_t i = 0; i < g->tensors.count; i++)
        free(g->tensors.items[i]);
    for (size_t i = 0; i < g->nodes.count; i++)
        free(g->nodes.items[i]);
    for (size_t i = 0; i < g->expressions.count; i++)
        free(g->expressions.items[i]);
    free(g->expressions.items);
    free(g->tensors.items);
    free(g->nodes.items);
    free(g->uses.items);
    free(g->cuts.items);
    *g = (iso_graph){0};
}

iso_tensor *iso_graph_fail(iso_graph *g, const char *format, ...)
{
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (!g->status)
        g->status = iso_fail(ISO_INVALID, "%s", message);
    return &g->dummy;
}

iso_tensor *iso_tensor_new(iso_graph *g, iso_type type, int rows, int cols)
{
    if (g->status || rows < 1 || cols < 1)
        return iso_graph_fail(g, "a tensor cannot be [%d, %d]", rows, cols);
    iso_tensor *t = malloc(sizeof *t);
    if (!t || iso_push(&g->tensors, t)) {
        free(t);
        g->status = iso_no_memory();
        return &g->dummy;
    }
    *t = (iso_tensor){
        .type = type, .rows = rows, .cols = cols, .name = "", .index = (int)g->tensors.count - 1};
    return t;
}

iso_tensor *iso_tensor_along(iso_graph *g, iso_type type, const iso_tensor *like, int cols)
{
    iso_tensor *t = iso_tensor_new(g, type, like->rows, cols);
    t->axis = like->axis;
    return t;
}

iso_tensor *iso_tensor_like(iso_graph *g, const iso_tensor *like)
{
    return iso_tensor_along(g, ISO_F32, like, like->cols);
}

iso_tensor *iso_external(iso_graph *g, const char *name, iso_type type, int rows, int cols, void *const *home)
{
    iso_tensor *t = iso_tensor_new(g, type, rows, cols);
    t->storage = ISO_EXTERNAL;
    t->name = name;
    t->home = home;
    return t;
}

iso_tensor *iso_input(iso_graph *g, iso_type type, iso_tensor *axis, int rows, int cols)
{
    iso_tensor *t = iso_tensor_new(g, type, rows, cols);
    t->storage = ISO_INPUT;
    t->axis = axis;
    return t;
}

iso_tensor *iso_axis_input(iso_graph *g, int rows)
{
    const size_t bytes = sizeof(iso_axis) + ISO_CEIL_DIV(rows, ISO_BLOCK) * sizeof(iso_tile);
    return iso_input(g, ISO_I32, NULL, 1, (int)(bytes / sizeof(int32_t)));
}

iso_tensor *iso_append(iso_graph *g, iso_node node)
{
    if (g->status)
        return &g->dummy;
    iso_node *copy = malloc(sizeof *copy);
    if (!copy || iso_push(&g->nodes, copy)) {
        free(copy);
        g->status = iso_no_memory();
        return &g->dummy;
    }
    *copy = node;
    for (int i = 0; i < ISO_OUTPUTS; i++)
        if (node.out[i] && node.out[i]->storage == ISO_TEMPORARY) {
            node.out[i]->producer = copy;
            node.out[i]->remade = g->remakes;
        }
    for (int i = 0; i < ISO_INPUTS; i++)
        if (node.op->gradient && node.out[0] && node.in[i] && iso_origin(node.in[i])->needs_grad)
            node.out[0]->needs_grad = true;
    return node.out[0];
}

iso_view iso_shape(const iso_tensor *t)
{
    return t ? (iso_view){.type = t->type,
                          .rows = t->rows,
                          .cols = t->cols,
                          .head_size = t->head_size,
                          .x8 = t->x8}
             : (iso_view){0};
}

iso_call iso_call_shapes(iso_op_kind kind, const iso_node *node)
{
    iso_call call = {.kind = kind, .attrs = node->attrs};
    for (int i = 0; i < ISO_INPUTS; i++)
        call.in[i] = iso_shape(node->in[i]);
    for (int i = 0; i < ISO_OUTPUTS; i++)
        call.out[i] = iso_shape(node->out[i]);
    return call;
}
