/* A net's life, its errors, and the checks that every layer makes. */
#include "net/net.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"

iso_status iso_net_open(iso_runtime *runtime, iso_math math, uint64_t seed, iso_net **net)
{
    *net = NULL;
    if (!runtime || (unsigned)math > ISO_MATH_X8)
        return iso_fail(ISO_INVALID, "a net needs a runtime, and x16, f32 or x8 arithmetic");
    iso_net *made = malloc(sizeof *made);
    if (!made)
        return iso_no_memory();
    *made = (iso_net){runtime, math, seed};
    const iso_status status = iso_buffer_allocate(runtime, sizeof(int32_t), &made->zero);
    if (status)
        free(made);
    else
        *net = made;
    return status;
}

void iso_net_close(iso_net *net)
{
    if (!net)
        return;
    iso_net_forget_passes(net);
    for (size_t i = 0; i < net->vars.count; i++) {
        iso_var *x = net->vars.items[i];
        iso_buffer_free(net->runtime, &x->values);
        iso_buffer_free(net->runtime, &x->gradient);
        iso_buffer_free(net->runtime, &x->table.entries);
        iso_buffer_free(net->runtime, &x->inverse.entries);
        free(x->name);
        free(x->expression);
        free(x->input_gradient);
        free(x);
    }
    iso_buffer_free(net->runtime, &net->zero);
    free(net->vars.items);
    free(net->parameters.items);
    free(net);
}

iso_status iso_net_status(const iso_net *net)
{
    return net->status ? iso_fail(net->status, "%s", net->message) : ISO_OK;
}

void iso_net_recover(iso_net *net)
{
    net->status = ISO_OK;
}

iso_var *iso_net_refuse(iso_net *net, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (!net->status) {
        vsnprintf(net->message, sizeof net->message, format, arguments);
        net->status = ISO_INVALID;
    }
    va_end(arguments);
    return NULL;
}

iso_var *iso_net_fail(iso_net *net, iso_status status)
{
    if (!net->status) {
        iso_net_refuse(net, "%s", iso_error_message());
        net->status = status;
    }
    return NULL;
}

int64_t iso_size_from(iso_dims dims, int first)
{
    int64_t size = 1;
    for (int i = first; i < dims.rank && size <= ISO_MAX_VALUES; i++)
        size *= dims.sizes[i] == ISO_BATCH ? 1 : dims.sizes[i];
    return size;
}

bool iso_same_dims(iso_dims a, iso_dims b)
{
    return a.rank == b.rank && !memcmp(a.sizes, b.sizes, a.rank * sizeof *a.sizes);
}

iso_dims_text iso_spell_dims(iso_dims dims)
{
    iso_dims_text spelled = {"["};
    char *at = spelled.text + 1;
    for (int i = 0; i < ISO_MIN(dims.rank, ISO_MAX_RANK); i++)
        at += !i && dims.sizes[0] == ISO_BATCH ? sprintf(at, "batch")
                                               : sprintf(at, i ? ", %d" : "%d", dims.sizes[i]);
    *at = ']';
    return spelled;
}

iso_dims iso_var_dims(const iso_var *x)
{
    return x ? x->dims : (iso_dims){0};
}

const char *iso_var_name(const iso_var *x)
{
    return x && x->name ? x->name : "";
}

bool iso_net_takes_batch(iso_net *net, const char *op, const iso_var *x, int rank)
{
    if (iso_net_takes(net, op, x) && (!iso_is_batched(x) || x->dims.rank < rank))
        iso_net_refuse(net, "%s: input is %s, but needs the batch dimension and at least %d more", op,
                       ISO_SPELL(x->dims), rank - 1);
    return !net->status;
}

bool iso_net_takes_dims(iso_net *net, const char *op, const char *role, const iso_var *x, iso_dims dims)
{
    if (iso_net_takes(net, op, x) && !iso_same_dims(x->dims, dims))
        iso_net_refuse(net, "%s: %s \"%s\" is %s, but must be %s", op, role, iso_var_name(x),
                       ISO_SPELL(x->dims), ISO_SPELL(dims));
    return !net->status;
}

bool iso_net_takes_dim(iso_net *net, const char *op, const iso_var *x, int *dim)
{
    if (!iso_net_takes(net, op, x))
        return false;
    const int index = *dim < 0 ? *dim + x->dims.rank : *dim;
    if (index < iso_is_batched(x) || index >= x->dims.rank)
        iso_net_refuse(net, "%s: input is %s, and dimension %d is %s", op, ISO_SPELL(x->dims), *dim,
                       index ? "not one of those" : "the batch, whose examples stay apart");
    *dim = index;
    return !net->status;
}

bool iso_net_takes_size(iso_net *net, const char *op, iso_dims dims)
{
    bool fits = dims.rank >= 1 && dims.rank <= ISO_MAX_RANK;
    for (int i = 0; fits && i < dims.rank; i++)
        fits = dims.sizes[i] > 0 || (!i && dims.sizes[0] == ISO_BATCH);
    if (!fits || iso_size_from(dims, 0) > ISO_MAX_VALUES)
        iso_net_refuse(net,
                       "%s: a variable cannot be %s; it has 1 to %d positive sizes and at most %d values", op,
                       ISO_SPELL(dims), ISO_MAX_RANK, ISO_MAX_VALUES);
    return !net->status;
}

iso_var *iso_net_append(iso_net *net, const char *op, iso_var var)
{
    for (int i = 0; i < ISO_FORMULA_OPERANDS; i++)
        if (var.in[i])
            var.depth = ISO_MAX(var.depth, var.in[i]->depth + 1);
    if (var.depth > ISO_MAX_DEPTH)
        return iso_net_refuse(net, "%s: the net is over %d steps deep", op, ISO_MAX_DEPTH);
    if (!iso_net_takes_size(net, op, var.dims))
        return NULL;
    iso_var *copy = malloc(sizeof *copy);
    if (!copy || iso_push(&net->vars, copy)) {
        free(copy);
        return iso_net_fail(net, iso_no_memory());
    }
    *copy = var;
    copy->net = net;
    copy->index = (int)net->vars.count - 1;
    copy->size = (int)iso_size_from(var.dims, 0);
    return copy;
}

iso_status iso_net_upload(iso_net *net, iso_buffer *buffer, const void *data, size_t bytes)
{
    if (!buffer->data)
        ISO_TRY(iso_buffer_allocate(net->runtime, bytes, buffer));
    return net->runtime->backend->upload(net->runtime->backend, buffer->data, data, bytes);
}
