/* Inputs, constants and parameters. */
#include <stdlib.h>

#include "arith/control.h"
#include "arith/wide.h"
#include "base/error.h"
#include "net/net.h"

static iso_var *named(iso_net *net, iso_var *x, const char *name)
{
    return !x || (x->name = strdup(name)) ? x : iso_net_fail(net, iso_no_memory());
}

iso_var *iso_net_input(iso_net *net, const char *name, iso_element element, iso_dims dims)
{
    if (!name || dims.sizes[0] != ISO_BATCH)
        return iso_net_refuse(net, "input: it needs a name, and %s must start with the batch",
                              ISO_SPELL(dims));
    const iso_var input = {ISO_VAR_INPUT, dims, .integers = element == ISO_INTEGERS};
    return named(net, iso_net_append(net, "input", input), name);
}

static bool can_store(iso_net *net, const char *op, iso_dims dims)
{
    if (dims.sizes[0] == ISO_BATCH)
        iso_net_refuse(net, "%s: it is %s, but cannot have a batch dimension", op, ISO_SPELL(dims));
    return iso_net_takes_size(net, op, dims);
}

iso_var *iso_net_constant(iso_net *net, iso_dims dims, const float *values)
{
    if (!can_store(net, "constant", dims) || !values)
        return iso_net_refuse(net, "constant: its values are missing");
    iso_var *x = iso_net_append(net, "constant", (iso_var){ISO_VAR_STORED, dims});
    const iso_status status = x ? iso_net_upload(net, &x->values, values, x->size * sizeof *values) : ISO_OK;
    return status ? iso_net_fail(net, status) : x;
}

/* In (0, 1). */
static double unit_interval(uint32_t word)
{
    return (word + 0.5) * 0x1p-32;
}

/* A normal value is Box and Muller's, from two words. */
static float initial_value(iso_init init, const iso_draw *draw, int word)
{
    if (init == ISO_UNIFORM)
        return (float)(2 * unit_interval(draw->word[word]) - 1);
    double sine, cosine;
    iso_wide_sincos(2 * ISO_PI * unit_interval(draw->word[word | 1]), &sine, &cosine);
    return (float)(sqrt(-2 * iso_wide_log(unit_interval(draw->word[word & 2]))) * (word & 1 ? sine : cosine));
}

static void draw_values(const iso_net *net, const char *name, iso_init init, float scale, int count,
                        float *values)
{
    uint32_t stream = 0, high = 0;
    for (const char *c = name; *c; c++)
        stream = iso_hash(stream + (unsigned char)*c), high = iso_site_key(high, stream);
    iso_draw draw = {{0}};
    for (int i = 0; i < count; i++) {
        if (init != ISO_FILL && i % 4 == 0)
            draw = iso_random(net->seed, ISO_FOR_INIT, stream, (uint64_t)high << 32 | i / 4);
        values[i] = init == ISO_FILL ? scale : initial_value(init, &draw, i % 4) * scale;
    }
}

iso_var *iso_net_parameter(iso_net *net, const char *name, iso_dims dims, iso_init init, float scale)
{
    ISO_DEFAULT_FLOATS;
    if (!can_store(net, "parameter", dims) || !name || !*name || (unsigned)init > ISO_NORMAL)
        return iso_net_refuse(net, "parameter: it needs a name, and a known way to start");
    iso_var *x = iso_net_find(net, name);
    if (x)
        return iso_net_takes_dims(net, "parameter", "the existing", x, dims) ? x : NULL;
    const int count = (int)iso_size_from(dims, 0);
    float *values = malloc(count * sizeof *values);
    if (!values)
        return iso_net_fail(net, iso_no_memory());
    draw_values(net, name, init, scale, count, values);
    x = named(net, iso_net_constant(net, dims, values), name);
    free(values);
    if (x)
        x->trained = true;
    return x && iso_push(&net->parameters, x) ? iso_net_fail(net, iso_no_memory()) : x;
}

iso_var *iso_net_parameter_at(const iso_net *net, int index)
{
    return (size_t)index < net->parameters.count ? net->parameters.items[index] : NULL;
}

iso_var *iso_net_find(const iso_net *net, const char *name)
{
    for (size_t i = 0; name && i < net->parameters.count; i++)
        if (!strcmp(net->parameters.items[i]->name, name))
            return net->parameters.items[i];
    return NULL;
}

int64_t iso_net_count(const iso_net *net, bool only_trained)
{
    int64_t count = 0;
    for (size_t i = 0; i < net->parameters.count; i++)
        if (net->parameters.items[i]->trained || !only_trained)
            count += net->parameters.items[i]->size;
    return count;
}

iso_status iso_net_freeze(iso_net *net, iso_var *x, bool frozen)
{
    if (!x || x->net != net || !x->name || x->integers)
        return iso_fail(ISO_INVALID,
                        "only this net's parameters and its inputs of floats can have gradients");
    if (x->trained == frozen) {
        iso_net_forget_passes(net);
        x->trained = !frozen;
        x->has_gradient = false;
    }
    return ISO_OK;
}

static iso_status check_parameter(const iso_net *net, const iso_var *x)
{
    if (!x || x->net != net || x->kind != ISO_VAR_STORED || !x->name)
        return iso_fail(ISO_INVALID, "the variable is not a parameter of this net");
    return ISO_OK;
}

iso_status iso_net_read(iso_net *net, const iso_var *parameter, float *values)
{
    ISO_TRY(check_parameter(net, parameter));
    iso_backend *backend = net->runtime->backend;
    return backend->download(backend, values, parameter->values.data, parameter->size * sizeof *values);
}

iso_status iso_net_write(iso_net *net, iso_var *parameter, const float *values)
{
    ISO_TRY(check_parameter(net, parameter));
    return iso_net_upload(net, &parameter->values, values, parameter->size * sizeof *values);
}
