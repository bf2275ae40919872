/* tests/python/test_layers.py has each case's twin in PyTorch. */
#include "support/layer_cases.h"

#include <stdio.h>

#include "arith/random.h"
#include "base/array.h"

enum { B = ISO_BATCH };

uint32_t trial_draw(layer_trial *t, uint32_t bound)
{
    return iso_hash(++t->draws) % bound;
}

static int size(layer_trial *t, int least)
{
    return least + (int)trial_draw(t, t->largest);
}

static int few(layer_trial *t, int least)
{
    return least + (int)trial_draw(t, 5);
}

static iso_var *leaf(layer_trial *t, iso_dims dims, int classes, bool ignores)
{
    char name[16];
    snprintf(name, sizeof name, "%d", t->count);
    iso_var *x = dims.sizes[0] == B ? iso_net_input(t->net, name, classes ? ISO_INTEGERS : ISO_FLOATS, dims)
                                    : iso_net_parameter(t->net, name, dims, ISO_UNIFORM, 0.5f);
    t->leaves[t->count].var = x;
    t->leaves[t->count].classes = classes;
    t->leaves[t->count++].ignores = ignores;
    return x;
}

iso_var *trial_floats(layer_trial *t, iso_dims dims)
{
    return leaf(t, dims, 0, false);
}

#define FLOATS(...) trial_floats(t, ISO_DIMS(__VA_ARGS__))

/* [batch, a few, many] */
static iso_var *rows(layer_trial *t)
{
    const int count = few(t, 2);
    return FLOATS(B, count, size(t, 8));
}

static int size_of(const iso_var *x, int dim)
{
    return iso_var_dims(x).sizes[dim];
}

static iso_var *image(layer_trial *t)
{
    const int channels = 1 + (int)trial_draw(t, t->largest / 4), height = few(t, 6);
    return FLOATS(B, channels, height, few(t, 6));
}

static iso_var *with_weights(layer_trial *t, iso_var *x, int outputs)
{
    iso_var *weight = FLOATS(outputs, size_of(x, iso_var_dims(x).rank - 1));
    return iso_nn_linear(t->net, x, weight, FLOATS(outputs));
}

static iso_var *linear(layer_trial *t)
{
    iso_var *x = rows(t);
    return with_weights(t, x, size(t, 1));
}

/* The table is also the head's weight, and is scaled on its way there. */
static iso_var *tied_embedding(layer_trial *t)
{
    const int entries = size(t, 2), tokens = few(t, 1);
    iso_var *ids = leaf(t, ISO_DIMS(B, tokens), entries, false), *table = FLOATS(entries, size(t, 1));
    iso_var *x = iso_nn_embedding(t->net, ids, table);
    return iso_nn_linear(t->net, x, iso_nn_affine(t->net, table, 0.5f, 0.125f), NULL);
}

static iso_var *convolved(layer_trial *t, iso_var *x, iso_window window)
{
    const int outputs = few(t, 1);
    iso_var *weight = FLOATS(outputs, size_of(x, 1), 3, 2);
    return iso_nn_conv2d(t->net, x, weight, FLOATS(outputs), window);
}

static iso_var *conv2d(layer_trial *t)
{
    return convolved(t, image(t), (iso_window){.stride = {2, 2}, .padding = {2, 1}, .dilation = {2, 1}});
}

/* Enough outputs for a product with patches. */
static iso_var *wide_conv2d(layer_trial *t)
{
    iso_var *x = image(t), *weight = FLOATS(few(t, 65), size_of(x, 1), 2, 2);
    return iso_nn_conv2d(t->net, x, weight, NULL, (iso_window){.stride = {2, 2}, .padding = {1, 0}});
}

/* Zeros to skip in windows of an awkward shape. */
static iso_var *sparse_conv2d(layer_trial *t)
{
    const int height = few(t, 9);
    iso_var *x = FLOATS(B, 32, height, few(t, 9)), *weight = FLOATS(16, 32, 4, 2);
    x = iso_nn_conv2d(t->net, x, weight, NULL,
                      (iso_window){.stride = {2, 1}, .padding = {2, 0}, .dilation = {1, 2}});
    return iso_nn_max_pool2d(t->net, x, (iso_window){{2, 2}});
}

/* Several bands of lines, and a gradient that is mostly zeros. The larger size has whole vectors of channels.
 */
static iso_var *pooled_conv2d(layer_trial *t)
{
    const int channels = t->largest > 100 ? 16 : few(t, 1), height = few(t, 24);
    const int outputs = t->largest > 100 ? 48 : few(t, 40);
    iso_var *x = FLOATS(B, channels, height, few(t, 14)), *weight = FLOATS(outputs, channels, 3, 3);
    x = iso_nn_conv2d(t->net, x, weight, FLOATS(outputs), (iso_window){.padding = {1, 1}});
    return iso_nn_max_pool2d(t->net, iso_nn_relu(t->net, x), (iso_window){{2, 2}});
}

static iso_var *max_pool2d(layer_trial *t)
{
    iso_var *x = image(t);
    return iso_nn_max_pool2d(t->net, x, (iso_window){{3, 2}, {2, 1}, {1, 1}});
}

static iso_var *avg_pool2d(layer_trial *t)
{
    return iso_nn_avg_pool2d(t->net, image(t), (iso_window){{2, 3}, .padding = {0, 1}});
}

static iso_var *cnn(layer_trial *t)
{
    iso_var *x = iso_nn_tanh(
        t->net, convolved(t, iso_nn_affine(t->net, image(t), 0.125f, 0), (iso_window){.padding = {1, 1}}));
    x = iso_nn_max_pool2d(t->net, iso_nn_add(t->net, x, iso_nn_relu(t->net, x)), (iso_window){{2, 2}});
    x = iso_nn_relu(t->net, convolved(t, x, (iso_window){.stride = {1, 2}, .padding = {1, 2}}));
    x = iso_nn_max_pool2d(t->net, x, (iso_window){{2, 2}, {1, 1}});
    return with_weights(t, iso_nn_flatten(t->net, x), 3);
}

static iso_var *rms_norm(layer_trial *t)
{
    iso_var *x = rows(t);
    return iso_nn_rms_norm(t->net, x, FLOATS(size_of(x, 2)), 1e-5f);
}

static iso_var *layer_norm(layer_trial *t)
{
    iso_var *x = rows(t), *weight = FLOATS(size_of(x, 2));
    return iso_nn_layer_norm(t->net, x, weight, FLOATS(size_of(x, 2)), 1e-5f);
}

static iso_var *group_norm(layer_trial *t)
{
    const int channels = 3 * few(t, 1), height = few(t, 2);
    iso_var *x = FLOATS(B, channels, height, few(t, 3)), *weight = FLOATS(channels);
    return iso_nn_group_norm(t->net, x, 3, weight, FLOATS(channels), 1e-5f);
}

static iso_var *softmax(layer_trial *t)
{
    return iso_nn_softmax(t->net, iso_nn_fill_triangle(t->net, rows(t), 1, -INFINITY), -1);
}

static iso_var *log_softmax(layer_trial *t)
{
    return iso_nn_log_softmax(t->net, rows(t), 1);
}

static iso_var *sum(layer_trial *t)
{
    return iso_nn_sum(t->net, image(t), 2);
}

static iso_var *dropout(layer_trial *t)
{
    return iso_nn_dropout(t->net, rows(t), 0.3f);
}

/* A column, a row, one value, and operands that must be repeated first. */
static iso_var *broadcast(layer_trial *t)
{
    iso_var *x = rows(t);
    const int down = size_of(x, 1), across = size_of(x, 2);
    x = iso_nn_multiply(t->net, x, FLOATS(B, down, 1));
    x = iso_nn_add(t->net, FLOATS(across), x);
    x = iso_nn_axpy(t->net, -0.75f, x, FLOATS(1));
    x = iso_nn_multiply(t->net, x, FLOATS(down, 1));
    return iso_nn_add(t->net, x, FLOATS(B, 1, across));
}

static iso_var *shapes(layer_trial *t)
{
    iso_var *x = image(t), *parts[3] = {iso_nn_transpose(t->net, x, 1, 3)};
    parts[1] = FLOATS(B, size_of(x, 3), few(t, 1), size_of(x, 1));
    parts[2] = iso_nn_narrow(t->net, parts[0], 2, 2, 4);
    iso_var *y = iso_nn_concatenate(t->net, parts, 3, -2);
    return iso_nn_reshape(t->net, y, ISO_DIMS(B, size_of(y, 2), size_of(y, 1) * size_of(y, 3)));
}

static iso_var *rope(layer_trial *t)
{
    const int tokens = few(t, 1), heads = few(t, 1);
    return iso_nn_rope(t->net, FLOATS(B, tokens, heads, 2 * few(t, 1)), 10000);
}

static iso_var *causal_attention(layer_trial *t)
{
    const int tokens = size(t, 2), head_size = trial_draw(t, 2) ? 64 : 2 * few(t, 1);
    iso_var *queries = FLOATS(B, tokens, 4, head_size), *keys = FLOATS(B, tokens, 2, head_size);
    return iso_nn_causal_attention(t->net, queries, keys, FLOATS(B, tokens, 2, head_size));
}

static iso_var *attention(layer_trial *t)
{
    const int tokens = size(t, 1), others = size(t, 2), head_size = 2 * few(t, 1);
    iso_var *queries = FLOATS(B, tokens, 4, head_size), *keys = FLOATS(B, others, 2, head_size);
    return iso_nn_attention(t->net, queries, keys, FLOATS(B, others, 2, head_size));
}

/* With a bias between the stages, and with scores and weights that other layers read. */
static iso_var *attention_stages(layer_trial *t)
{
    const int tokens = size(t, 1), others = size(t, 2), head_size = 2 * few(t, 1);
    iso_var *queries = FLOATS(B, tokens, 4, head_size), *keys = FLOATS(B, others, 2, head_size);
    iso_var *values = FLOATS(B, others, 2, 6), *bias = FLOATS(4, tokens, others);
    iso_var *scores = iso_nn_affine(t->net, iso_nn_scores(t->net, queries, keys), 0.3f, 0);
    iso_var *masked = iso_nn_fill_triangle(t->net, scores, 1, -INFINITY);
    iso_var *weights = iso_nn_partial_softmax(t->net, masked);
    iso_var *biased = iso_nn_partial_softmax(t->net, iso_nn_add(t->net, masked, bias));
    iso_var *y = iso_nn_add(t->net, iso_nn_mix(t->net, weights, values), iso_nn_mix(t->net, biased, values));
    iso_var *mean = iso_nn_sum(t->net, iso_nn_multiply(t->net, weights, scores), -1);
    return iso_nn_add(t->net, y, iso_nn_transpose(t->net, mean, 1, 2));
}

static iso_var *matmul(layer_trial *t)
{
    const int down = size(t, 1), depth = size(t, 1);
    iso_var *a = FLOATS(B, 2, down, depth);
    return iso_nn_matmul(t->net, a, FLOATS(B, 2, depth, size(t, 1)));
}

static iso_var *mse(layer_trial *t)
{
    iso_var *x = rows(t);
    return iso_nn_mse(t->net, x, trial_floats(t, iso_var_dims(x)));
}

static iso_var *cross_entropy(layer_trial *t)
{
    iso_var *x = rows(t);
    return iso_nn_cross_entropy(t->net, x, leaf(t, ISO_DIMS(B, size_of(x, 1)), size_of(x, 2), true));
}

static iso_var *nll(layer_trial *t)
{
    iso_var *x = rows(t);
    return iso_nn_nll(t->net, x, leaf(t, ISO_DIMS(B, size_of(x, 1)), size_of(x, 2), true));
}

#define ADAM .beta1 = 0.8, .beta2 = 0.95, .epsilon = 1e-4, .weight_decay = 0.1

const layer_case layer_cases[] = {
    {"linear", linear},
    {"tied_embedding", tied_embedding},
    {"conv2d", conv2d},
    {"max_pool2d", max_pool2d},
    {"avg_pool2d", avg_pool2d},
    {"cnn", cnn},
    {"rms_norm", rms_norm},
    {"layer_norm", layer_norm},
    {"group_norm", group_norm},
    {"softmax", softmax},
    {"log_softmax", log_softmax},
    {"sum", sum},
    {"dropout", dropout},
    {"broadcast", broadcast},
    {"shapes", shapes},
    {"rope", rope},
    {"causal_attention", causal_attention},
    {"attention", attention},
    {"attention_stages", attention_stages},
    {"matmul", matmul},
    {"mse", mse},
    {"cross_entropy", cross_entropy},
    {"nll", nll},
    {"relu", .layer = iso_nn_relu},
    {"silu", .layer = iso_nn_silu},
    {"gelu", .layer = iso_nn_gelu},
    {"sigmoid", .layer = iso_nn_sigmoid},
    {"tanh", .layer = iso_nn_tanh},
    {"smooth_formula", .formula = "log(1 + exp(-a)) / sqrt(b * b + 1) - log2(exp2(b) + 2) * erf(a)"},
    {"kinked_formula", .formula = "fma(max(a, b), abs(b), min(a, 0.5)) + where(a >= b, a * 2, -b) + (a > 1)"},
    {"sgd", linear, .optimizer = {ISO_SGD, .weight_decay = 0.1, .max_grad_norm = 0.05}},
    {"momentum", linear,
     .optimizer = {ISO_SGD, .momentum = 0.9, .weight_decay = 0.1, .decays_vectors = true}},
    {"adam", linear, .optimizer = {ISO_ADAM, ADAM}},
    {"adamw", linear, .optimizer = {ISO_ADAMW, ADAM, .max_grad_norm = 0.05}},
    {"adamw_bf16", linear, .optimizer = {ISO_ADAMW, ADAM, .moments = ISO_MOMENTS_BF16}},
    {"momentum_bf16", linear,
     .optimizer = {ISO_SGD, .momentum = 0.9, .moments = ISO_MOMENTS_BF16, .weight_decay = 0.1,
                   .max_grad_norm = 0.5}},
    {"wide_conv2d", wide_conv2d},
    {"pooled_conv2d", pooled_conv2d},
    {"sparse_conv2d", sparse_conv2d},
};

const int layer_case_count = ISO_COUNT(layer_cases);

iso_var *build_case(layer_trial *t, const layer_case *c)
{
    if (c->build)
        return c->build(t);
    iso_var *x = rows(t);
    if (c->layer)
        return c->layer(t->net, x);
    return iso_nn_formula(t->net, c->formula, (iso_var *[]){x, trial_floats(t, iso_var_dims(x))}, 2);
}
