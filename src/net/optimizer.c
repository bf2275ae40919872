/* SGD, Adam and AdamW over a net's gradients, as one plan. */
#include "isobit/optimizer.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "arith/control.h"
#include "base/error.h"
#include "net/net.h"
#include "ops/ops.h"

enum { COUNTER_TEXT = 24 };

typedef struct {
    iso_var *parameter;
    iso_buffer moments[2];
    char *names[2]; /* of those, in a file */
    int64_t steps;
    bool planned;
    iso_tensor *constants;
} state;

struct iso_optimizer {
    iso_net *net;
    iso_optimizer_options options;
    ISO_ARRAY(state) states; /* of the net's parameters, in their order */
    iso_plan plan;
    iso_tensor *share, *rate, *norm;
};

iso_optimizer_options iso_optimizer_defaults(iso_update_rule rule)
{
    return (iso_optimizer_options){rule, .beta1 = 0.9, .beta2 = 0.999, .epsilon = 1e-8};
}

static iso_status check_options(const iso_optimizer_options *o)
{
    if ((unsigned)o->rule > ISO_ADAMW || (unsigned)o->moments > ISO_MOMENTS_BF16)
        return iso_fail(ISO_INVALID, "the optimizer's rule or type of moments is unknown");
    if (!(o->weight_decay >= 0 && o->max_grad_norm >= 0 && o->momentum >= 0))
        return iso_fail(ISO_INVALID, "the weight decay, clipping norm and momentum cannot be negative");
    if (o->rule == ISO_SGD)
        return ISO_OK;
    if (!(o->beta1 >= 0 && o->beta1 < 1 && o->beta2 >= 0 && o->beta2 < 1 && (float)o->epsilon > 0) ||
        o->momentum)
        return iso_fail(ISO_INVALID, "Adam needs betas in [0, 1), a positive epsilon, and no momentum");
    return ISO_OK;
}

iso_status iso_optimizer_open(iso_net *net, const iso_optimizer_options *options, iso_optimizer **optimizer)
{
    *optimizer = NULL;
    ISO_TRY(check_options(options));
    if (!(*optimizer = malloc(sizeof **optimizer)))
        return iso_no_memory();
    **optimizer = (iso_optimizer){net, *options};
    return ISO_OK;
}

void iso_optimizer_close(iso_optimizer *optimizer)
{
    if (!optimizer)
        return;
    iso_plan_free(&optimizer->plan);
    for (size_t n = 0; n < optimizer->states.count; n++)
        for (int i = 0; i < 2; i++) {
            iso_buffer_free(optimizer->net->runtime, &optimizer->states.items[n].moments[i]);
            free(optimizer->states.items[n].names[i]);
        }
    free(optimizer->states.items);
    free(optimizer);
}

static int moment_count(const iso_optimizer *o)
{
    return o->options.rule == ISO_SGD ? o->options.momentum > 0 : 2;
}

static iso_stored_type moment_type(const iso_optimizer *o, int i)
{
    return o->options.moments >= (i ? ISO_MOMENTS_BF16 : ISO_MOMENTS_BF16_M) ? ISO_STORED_BF16
                                                                             : ISO_STORED_F32;
}

static iso_status follow_net(iso_optimizer *o)
{
    ISO_TRY(iso_net_status(o->net));
    while (o->states.count < o->net->parameters.count) {
        state s = {o->net->parameters.items[o->states.count]};
        ISO_TRY(iso_reserve(&o->states, 1));
        if (asprintf(&s.names[0], "%s.moment1", s.parameter->name) < 0)
            return iso_no_memory();
        if (asprintf(&s.names[1], "%s.moment2", s.parameter->name) < 0) {
            free(s.names[0]);
            return iso_no_memory();
        }
        o->states.items[o->states.count++] = s;
    }
    return ISO_OK;
}

static iso_tensor *like_parameter(iso_graph *g, const iso_var *p, iso_type type, const iso_buffer *buffer)
{
    const int rows = p->dims.rank > 1 ? p->dims.sizes[0] : 1;
    return iso_external(g, p->name, type, rows, p->size / rows, &buffer->data);
}

static iso_tensor *moment(iso_optimizer *o, state *s, int i)
{
    iso_graph *g = &o->plan.graph;
    const iso_stored_type type = moment_type(o, i);
    if (i >= moment_count(o))
        return NULL;
    if (!g->status && !s->moments[i].data)
        g->status =
            iso_buffer_allocate(o->net->runtime, s->parameter->size * iso_stored_size(type), &s->moments[i]);
    return like_parameter(g, s->parameter, type == ISO_STORED_F32 ? ISO_F32 : ISO_BF16, &s->moments[i]);
}

/* `factor` takes a gradient of the sum to the clipped one of the mean. If it is NaN, nothing changes. */
static void add_update(iso_optimizer *o, state *s, iso_tensor *gradient, iso_tensor *factor)
{
    iso_graph *g = &o->plan.graph;
    const iso_var *p = s->parameter;
    const bool decays = o->options.weight_decay > 0 && (p->dims.rank > 1 || o->options.decays_vectors);
    const float numbers[] = {decays ? (float)o->options.weight_decay : 0};
    iso_updated u = {like_parameter(g, p, ISO_F32, &p->values), gradient, .site = s - o->states.items + 1,
                     .decays = decays && o->options.rule == ISO_ADAMW};
    u.m = moment(o, s, 0), u.v = moment(o, s, 1);
    iso_tensor *const operands[] = {u.weight, gradient, factor, o->rate};
    if (!u.m) {
        iso_evaluate_text(g, "where(c == c, fma(-d, fma(p, a, b * c), a), a)", numbers, operands, u.weight);
    } else {
        const bool adds_decay = decays && !u.decays;
        if (adds_decay)
            u.gradient =
                iso_evaluate_text(g, "fma(p, a, b * c)", numbers, operands, iso_tensor_like(g, gradient));
        iso_tensor *pair = iso_tensor_new(g, ISO_F32, 1, 2);
        iso_evaluate_text(g, adds_decay ? "fma(c, 0, 1)" : "c", NULL, operands, pair);
        s->constants = iso_input(g, ISO_I32, NULL, 1, sizeof(iso_adamw) / sizeof(int32_t));
        iso_adamw_update(g, u, pair, s->constants);
    }
}

static iso_status plan_update(iso_optimizer *o, iso_tensor **gradients)
{
    iso_graph *g = &o->plan.graph;
    int count = 0;
    for (state *s = o->states.items; s < o->states.items + o->states.count; s++)
        if ((s->planned = s->parameter->has_gradient))
            gradients[count++] = like_parameter(g, s->parameter, ISO_F32, &s->parameter->gradient);
    if (!count)
        return iso_fail(ISO_INVALID, "no parameter has a gradient; run a backward pass before each step");
    o->share = iso_input(g, ISO_F32, NULL, 1, 1);
    o->rate = iso_input(g, ISO_F32, NULL, 1, 1);
    iso_tensor *operands[] = {o->share, iso_reduce_rows(g, iso_squares(g, gradients, count), false)};
    operands[1] = o->norm = iso_evaluate_text(g, "sqrt(b) * a", NULL, operands, iso_tensor_like(g, o->share));
    o->norm->storage = ISO_OUTPUT;
    const float limit = o->options.max_grad_norm ? (float)o->options.max_grad_norm : INFINITY;
    iso_tensor *factor = iso_evaluate_text(g, "fma(b, 0, min(p / (b + 1e-6), 1) * a)", &limit, operands,
                                           iso_tensor_like(g, o->share));
    for (state *s = o->states.items; s < o->states.items + o->states.count; s++)
        if (s->planned)
            add_update(o, s, *gradients++, factor);
    o->plan.skips_mirror = true;
    ISO_TRY(iso_plan_make(&o->plan, o->net->runtime));
    return iso_plan_load(&o->plan, NULL);
}

/* One plan serves for as long as the same parameters have gradients. */
static iso_status find_plan(iso_optimizer *o)
{
    ISO_TRY(follow_net(o));
    bool fits = o->plan.calls;
    for (size_t n = 0; n < o->states.count; n++)
        fits &= o->states.items[n].planned == o->states.items[n].parameter->has_gradient;
    if (fits)
        return ISO_OK;
    iso_plan_free(&o->plan);
    iso_tensor **gradients = calloc(o->states.count + 1, sizeof(iso_tensor *));
    const iso_status status = gradients ? plan_update(o, gradients) : iso_no_memory();
    free(gradients);
    if (status)
        iso_plan_free(&o->plan);
    return status;
}

static iso_adamw constants_of(const iso_optimizer *o, int64_t step, double rate)
{
    const iso_trainer_options adam = {.beta1 = o->options.beta1,
                                      .beta2 = o->options.beta2,
                                      .epsilon = o->options.epsilon,
                                      .weight_decay = o->options.weight_decay,
                                      .seed = o->net->seed};
    iso_adamw h = iso_adamw_constants(&adam, step, rate);
    if (o->options.rule == ISO_SGD)
        h = (iso_adamw){(float)o->options.momentum, 1, .step_size = (float)rate, .key = h.key};
    return h;
}

iso_status iso_optimizer_step(iso_optimizer *optimizer, double learning_rate, double *grad_norm)
{
    ISO_DEFAULT_FLOATS;
    iso_optimizer *o = optimizer;
    if (!(learning_rate >= 0 && isfinite((float)learning_rate)))
        return iso_fail(ISO_INVALID, "the learning rate is %g, but must be finite and at least 0",
                        learning_rate);
    ISO_TRY(find_plan(o));
    *(float *)iso_plan_host(&o->plan, o->share) = (float)(1 / (double)o->net->targets);
    *(float *)iso_plan_host(&o->plan, o->rate) = (float)learning_rate;
    iso_adamw constants = {0};
    int64_t step = 0; /* that those are for; the parameters' steps seldom differ */
    for (const state *s = o->states.items; s < o->states.items + o->states.count; s++)
        if (s->planned && s->constants) {
            if (step != s->steps + 1)
                constants = constants_of(o, step = s->steps + 1, learning_rate);
            *(iso_adamw *)iso_plan_host(&o->plan, s->constants) = constants;
        }
    ISO_TRY(iso_plan_run(&o->plan, ISO_LAST_PART));
    iso_net_clear_gradients(o->net);
    const float norm = *(const float *)iso_plan_host(&o->plan, o->norm);
    if (grad_norm)
        *grad_norm = norm;
    if (!isfinite(norm))
        return iso_fail(ISO_DIVERGED, "the gradient is not finite; try a lower learning rate");
    for (size_t n = 0; n < o->states.count; n++)
        o->states.items[n].steps += o->states.items[n].planned;
    return ISO_OK;
}

/* ---- Files. The metadata holds the net's draws, and under each first moment's name its steps. ---- */

static const char DRAWS[] = "draws";

static size_t list_moments(const iso_optimizer *o, state *s, iso_net_entry *entries)
{
    for (int i = 0; i < moment_count(o); i++)
        entries[i] = (iso_net_entry){s->names[i], s->parameter->dims, &s->moments[i], moment_type(o, i)};
    return moment_count(o);
}

iso_status iso_optimizer_save(iso_optimizer *optimizer, const char *path)
{
    iso_optimizer *o = optimizer;
    ISO_TRY(follow_net(o));
    const size_t most = o->states.count + 2;
    iso_net_entry *entries = calloc(2 * most, sizeof *entries);
    const char **metadata = calloc(2 * most, sizeof *metadata);
    char(*counters)[COUNTER_TEXT] = calloc(most, sizeof *counters);
    iso_status status = entries && metadata && counters ? ISO_OK : iso_no_memory();
    size_t count = 0, keys = 0;
    for (size_t n = 0; !status && n <= o->states.count; n++) {
        state *s = n ? &o->states.items[n - 1] : NULL;
        if (s && !s->steps)
            continue;
        snprintf(counters[n], COUNTER_TEXT, "%" PRId64, s ? s->steps : o->net->draws);
        metadata[keys++] = s ? s->names[0] : DRAWS;
        metadata[keys++] = counters[n];
        count += s ? list_moments(o, s, entries + count) : 0;
    }
    if (!status)
        status = iso_net_save_entries(o->net, entries, count, metadata, path);
    free(entries);
    free(metadata);
    free(counters);
    return status;
}

/* -1 if the file has no such counter. */
static int64_t read_counter(const iso_safetensors *file, const char *key)
{
    const char *text = iso_safetensors_metadata(file, key);
    char *end = NULL;
    const int64_t value = text ? strtoll(text, &end, 10) : -1;
    return text && end > text && !*end && value < INT64_MAX / 2 ? value : -1;
}

static iso_status load_file(iso_optimizer *o, const iso_safetensors *file, const char *path)
{
    const int64_t draws = read_counter(file, DRAWS);
    if (draws < 0)
        return iso_fail(ISO_INVALID, "%s: this is not an optimizer's file", path);
    iso_net_entry *entries = calloc(2 * o->states.count + 1, sizeof *entries);
    if (!entries)
        return iso_no_memory();
    size_t count = 0;
    for (size_t n = 0; n < o->states.count; n++)
        if (read_counter(file, o->states.items[n].names[0]) > 0)
            count += list_moments(o, &o->states.items[n], entries + count);
    const iso_status status = iso_net_load_entries(o->net, entries, count, file);
    free(entries);
    ISO_TRY(status);
    iso_plan_free(&o->plan);
    o->net->draws = draws;
    for (state *s = o->states.items; s < o->states.items + o->states.count; s++) {
        s->steps = ISO_MAX(0, read_counter(file, s->names[0]));
        for (int i = 0; !s->steps && i < 2; i++)
            iso_buffer_free(o->net->runtime, &s->moments[i]);
    }
    return ISO_OK;
}

iso_status iso_optimizer_load(iso_optimizer *optimizer, const char *path)
{
    iso_safetensors *file;
    ISO_TRY(follow_net(optimizer));
    ISO_TRY(iso_safetensors_open(path, &file));
    const iso_status status = load_file(optimizer, file, path);
    iso_safetensors_close(file);
    return status;
}
