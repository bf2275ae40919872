/* Running a batch: finding its pass, filling the ports, and reading the results. */
#include <stdlib.h>

#include "arith/control.h"
#include "base/error.h"
#include "net/pass.h"
#include "ops/ops.h"

enum { GROUPS = 8 };

static void free_pass(iso_net_pass *pass)
{
    if (pass) {
        iso_plan_free(&pass->plan);
        free(pass->ports.items);
    }
    free(pass);
}

void iso_net_forget_passes(iso_net *net)
{
    for (int i = 0; i < ISO_CACHED_PASSES; i++) {
        free_pass(net->passes[i]);
        net->passes[i] = NULL;
    }
}

static bool has_same_use(const iso_net_pass *a, const iso_net_pass *b)
{
    return a->result == b->result && a->training == b->training && a->backward == b->backward &&
           a->accumulates == b->accumulates;
}

/* Leaves it first in the cache. A pass for a larger batch serves a smaller one with the same bits. */
static iso_status find_pass(iso_net *net, iso_net_pass wanted)
{
    int i = 0;
    while (i + 1 < ISO_CACHED_PASSES && net->passes[i] && !has_same_use(net->passes[i], &wanted))
        i++;
    iso_net_pass *pass = net->passes[i];
    if (!pass || !has_same_use(pass, &wanted) || pass->examples < wanted.examples) {
        if (!(pass = malloc(sizeof *pass)))
            return iso_no_memory();
        *pass = wanted;
        const iso_status status = iso_net_lower(net, pass);
        free_pass(status ? pass : net->passes[i]);
        ISO_TRY(status);
    }
    for (; i > 0; i--)
        net->passes[i] = net->passes[i - 1];
    net->passes[0] = pass;
    return ISO_OK;
}

static iso_status fed_values(const iso_net_batch *batch, const iso_var *input, const void **values)
{
    for (int i = 0; i < batch->feed_count; i++)
        if (batch->feeds[i].input == input && (*values = batch->feeds[i].values))
            return ISO_OK;
    return iso_fail(ISO_INVALID, "the batch has no values for input \"%s\"", input->name);
}

static iso_status fill_ids(const iso_port *port, const int32_t *from, int count, int32_t *to)
{
    for (int i = 0; i < count; i++) {
        const bool ignored = port->kind == ISO_PORT_LABELS && from[i] == ISO_IGNORED_LABEL;
        if (!ignored && (from[i] < 0 || from[i] >= port->count))
            return iso_fail(ISO_INVALID, "input \"%s\" has %d in example %d, but must be from 0 to %d",
                            port->var->name, from[i], i / port->var->size, port->count - 1);
        to[i] = ignored ? -1 : from[i];
    }
    return ISO_OK;
}

static iso_status fill_input(iso_plan *plan, const iso_port *port, const iso_net_batch *batch)
{
    void *to = iso_plan_host(plan, port->tensor);
    const void *from;
    ISO_TRY(fed_values(batch, port->var, &from));
    const int count = batch->examples * port->var->size;
    if (port->kind == ISO_PORT_INDEX)
        iso_index_ids(from, count, port->count, to);
    else if (port->kind != ISO_PORT_FLOATS)
        return fill_ids(port, from, count, to);
    else if (!port->var->integers)
        iso_plan_feed(plan, port->tensor, from, count * sizeof(float));
    else
        for (int i = 0; i < count; i++)
            ((float *)to)[i] = (float)((const int32_t *)from)[i];
    return ISO_OK;
}

static void fill_axis(const iso_net *net, int rows, int examples, iso_axis *axis)
{
    axis->live = examples * rows;
    const int tiles = iso_live_tiles(axis);
    const uint32_t key = iso_random(net->seed, ISO_FOR_DITHER, rows, net->draws).word[0];
    for (int tile = 0; tile < tiles; tile++)
        axis->tiles[tile] = (iso_tile){tile * ISO_MIN(GROUPS, tiles) / tiles, iso_site_key(key, tile)};
}

static void fill_runs(int tokens, int examples, iso_run *runs)
{
    for (int example = 0; example < examples; example++)
        for (int at = 0; at < tokens; at += ISO_RUN)
            *runs++ = (iso_run){example * tokens + at, ISO_MIN(ISO_RUN, tokens - at), at, tokens};
}

static iso_status fill_port(const iso_net *net, iso_plan *plan, const iso_port *port,
                            const iso_net_batch *batch)
{
    void *to = iso_plan_host(plan, port->tensor);
    if (port->kind == ISO_PORT_AXIS)
        fill_axis(net, port->count, batch->examples, to);
    else if (port->kind == ISO_PORT_RUNS)
        fill_runs(port->count, batch->examples, to);
    else if (port->kind == ISO_PORT_KEY)
        *(uint32_t *)to = iso_random(net->seed, ISO_FOR_DROPOUT, port->count, net->draws).word[0];
    else if (port->kind == ISO_PORT_CONTINUES)
        *(float *)to = port->var->has_gradient;
    else if (port->kind != ISO_PORT_GRADIENT)
        return fill_input(plan, port, batch);
    return ISO_OK;
}

/* Leaves the pass first in the cache, with its inputs filled. */
static iso_status prepare(iso_net *net, const iso_var *x, const iso_net_batch *batch, bool backward)
{
    ISO_TRY(iso_net_status(net));
    if (!x || x->net != net)
        return iso_fail(ISO_INVALID, "the variable to run is not of this net");
    if (backward && !iso_is_batched(x))
        return iso_fail(ISO_INVALID, "the losses are %s, but need a batch dimension", ISO_SPELL(x->dims));
    if (batch->examples < 1)
        return iso_fail(ISO_INVALID, "the batch has %d examples, but needs at least 1", batch->examples);
    ISO_TRY(find_pass(
        net, (iso_net_pass){x, batch->training, backward, backward && net->targets, batch->examples}));
    iso_net_pass *pass = net->passes[0];
    for (const iso_port *port = pass->ports.items; port < pass->ports.items + pass->ports.count; port++)
        ISO_TRY(fill_port(net, &pass->plan, port, batch));
    return ISO_OK;
}

static size_t values_in(const iso_var *x, const iso_net_batch *batch)
{
    return (size_t)x->size * (iso_is_batched(x) ? batch->examples : 1);
}

iso_status iso_net_run(iso_net *net, const iso_var *x, const iso_net_batch *batch, float *values)
{
    ISO_DEFAULT_FLOATS;
    ISO_TRY(prepare(net, x, batch, false));
    iso_net_pass *pass = net->passes[0];
    ISO_TRY(iso_plan_run(&pass->plan, ISO_LAST_PART));
    net->draws += batch->training;
    memcpy(values, iso_plan_host(&pass->plan, pass->output), values_in(x, batch) * sizeof *values);
    return ISO_OK;
}

static iso_status count_targets(const iso_var *losses, const iso_net_batch *batch, int64_t *targets)
{
    const void *labels = NULL;
    *targets = (int64_t)values_in(losses, batch);
    if (losses->labels)
        ISO_TRY(fed_values(batch, losses->labels, &labels));
    for (size_t i = 0; labels && i < values_in(losses, batch); i++)
        *targets -= ((const int32_t *)labels)[i] == ISO_IGNORED_LABEL;
    return *targets
               ? ISO_OK
               : iso_fail(ISO_INVALID, "every label of the batch is ignored, so there is nothing to learn");
}

static void divide(const float *sums, size_t count, int64_t targets, float *means)
{
    const float share = (float)(1 / (double)targets);
    for (size_t i = 0; i < count; i++)
        means[i] = sums[i] * share;
}

static iso_status keep_input_gradient(iso_var *input, const float *sums, size_t count, int64_t targets)
{
    float *kept = realloc(input->input_gradient, count * sizeof *kept);
    if (!kept)
        return iso_no_memory();
    divide(sums, count, targets, kept);
    input->input_gradient = kept;
    input->input_gradient_count = count;
    return ISO_OK;
}

iso_status iso_net_backward(iso_net *net, const iso_var *losses, const iso_net_batch *batch, double *loss)
{
    ISO_DEFAULT_FLOATS;
    int64_t targets;
    ISO_TRY(prepare(net, losses, batch, true));
    ISO_TRY(count_targets(losses, batch, &targets));
    iso_net_pass *pass = net->passes[0];
    ISO_TRY(iso_plan_run(&pass->plan, ISO_LAST_PART));
    net->draws++;
    net->targets += targets;
    for (const iso_port *port = pass->ports.items; port < pass->ports.items + pass->ports.count; port++) {
        if (port->kind == ISO_PORT_GRADIENT)
            ISO_TRY(keep_input_gradient(port->var, iso_plan_host(&pass->plan, port->tensor),
                                        values_in(port->var, batch), targets));
        if (port->kind == ISO_PORT_GRADIENT || port->kind == ISO_PORT_CONTINUES)
            port->var->has_gradient = true;
    }
    const float *values = iso_plan_host(&pass->plan, pass->output);
    double sum = 0;
    for (size_t i = 0; i < values_in(losses, batch); i++)
        sum += values[i];
    if (loss)
        *loss = sum / (double)targets;
    return ISO_OK;
}

void iso_net_clear_gradients(iso_net *net)
{
    for (size_t i = 0; i < net->parameters.count; i++)
        net->parameters.items[i]->has_gradient = false;
    net->targets = 0;
}

iso_status iso_net_gradient(iso_net *net, const iso_var *x, float *values)
{
    ISO_DEFAULT_FLOATS;
    if (!x || x->net != net || !x->has_gradient)
        return iso_fail(ISO_INVALID,
                        "\"%s\" has no gradient: it is frozen, or no backward pass has reached it",
                        iso_var_name(x));
    if (x->kind == ISO_VAR_INPUT) {
        memcpy(values, x->input_gradient, x->input_gradient_count * sizeof *values);
        return ISO_OK;
    }
    iso_backend *backend = net->runtime->backend;
    ISO_TRY(backend->download(backend, values, x->gradient.data, x->size * sizeof *values));
    divide(values, x->size, net->targets, values);
    return ISO_OK;
}
