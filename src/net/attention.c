/* RoPE, and attention in both of its forms. */
#include <stdio.h>
#include <stdlib.h>

#include "arith/control.h"
#include "arith/wide.h"
#include "base/error.h"
#include "net/net.h"

static bool takes_heads(iso_net *net, const char *op, const iso_var *x)
{
    if (!iso_net_takes(net, op, x))
        return false;
    const int size = iso_last_size(x);
    if (iso_is_batched(x) && x->dims.rank == 4 && size % 2 == 0 && size <= ISO_MAX_HEAD)
        return true;
    iso_net_refuse(net, "%s: input is %s, but must be [batch, tokens, heads, an even size up to %d]", op,
                   ISO_SPELL(x->dims), ISO_MAX_HEAD);
    return false;
}

/* The same bits as a Llama's own rotation. */
iso_var *iso_nn_rope(iso_net *net, iso_var *x, double theta)
{
    ISO_DEFAULT_FLOATS;
    if (!takes_heads(net, "rope", x))
        return NULL;
    if (!(theta >= 1 && isfinite(theta)))
        return iso_net_refuse(net, "rope: theta is %g, but must be at least 1", theta);
    const int tokens = x->dims.sizes[1], size = iso_last_size(x), half = ISO_MAX(1, size / 2);
    float *cosines = malloc(2 * sizeof *cosines * tokens * size);
    if (!cosines)
        return iso_net_fail(net, iso_no_memory());
    float *sines = cosines + tokens * size;
    for (int pair = 0; pair < half; pair++) {
        const float frequency = (float)iso_wide_pow(theta, -(double)pair / half);
        for (int position = 0, at = pair; position < tokens; position++, at += size) {
            double sine, cosine;
            iso_wide_sincos((float)position * frequency, &sine, &cosine);
            cosines[at] = cosines[at + half] = (float)cosine;
            sines[at] = -(sines[at + half] = (float)sine);
        }
    }
    iso_var *turns[] = {iso_net_constant(net, ISO_DIMS(tokens, 1, size), cosines), NULL};
    turns[1] = iso_net_constant(net, ISO_DIMS(tokens, 1, size), sines);
    free(cosines);
    int32_t *table = iso_net_table(net, "rope", x->dims, half, 1);
    for (int unit = 0; table && unit < x->size / half; unit++)
        table[unit] = unit ^ 1;
    iso_var *partners = iso_net_remap(net, x, x->dims, table, half, 1, false);
    return iso_net_formula(net, "rope", "fma(a, b, c * d)", NULL, x, turns[0], partners, turns[1]);
}

static bool takes_pair(iso_net *net, const char *op, iso_var *queries, iso_var *keys, bool causal)
{
    if (!takes_heads(net, op, queries) || !takes_heads(net, op, keys))
        return false;
    const int *q = queries->dims.sizes, *k = keys->dims.sizes;
    if ((causal && q[1] != k[1]) || q[2] % k[2] || q[3] != k[3])
        iso_net_refuse(net,
                       "%s: queries are %s and keys %s, but only %sthe heads may differ, by a whole factor",
                       op, ISO_SPELL(queries->dims), ISO_SPELL(keys->dims), causal ? "" : "the tokens and ");
    /* With the values, they must fit one variable. */
    const int heads = (int)ISO_MIN(q[2] + 2 * (int64_t)k[2], INT32_MAX);
    return iso_net_takes_size(net, op, ISO_DIMS(ISO_BATCH, ISO_MAX(q[1], k[1]), heads, q[3]));
}

static bool takes_attention(iso_net *net, iso_var *queries, iso_var *keys, iso_var *values, bool causal)
{
    return takes_pair(net, "attention", queries, keys, causal) &&
           iso_net_takes_dims(net, "attention", "values", values, keys->dims);
}

static iso_heads unmasked_heads(int queries, int heads, const iso_var *keys)
{
    return (iso_heads){heads, keys->dims.sizes[2], iso_last_size(keys), .queries = queries,
                       .keys = keys->dims.sizes[1]};
}

/* ---- The data-flow form. ---- */

iso_var *iso_nn_causal_attention(iso_net *net, iso_var *queries, iso_var *keys, iso_var *values)
{
    if (!takes_attention(net, queries, keys, values, true))
        return NULL;
    const iso_heads heads = {queries->dims.sizes[2], keys->dims.sizes[2], iso_last_size(keys)};
    return iso_net_append(
        net, "attention",
        (iso_var){ISO_VAR_ATTENTION, queries->dims, {queries, keys, values}, .heads = heads});
}

/* The op takes a row for each token of the longer operand, and spends no products on the spare ones. */
iso_var *iso_nn_attention(iso_net *net, iso_var *queries, iso_var *keys, iso_var *values)
{
    if (!takes_attention(net, queries, keys, values, false))
        return NULL;
    const iso_heads heads = unmasked_heads(queries->dims.sizes[1], queries->dims.sizes[2], keys);
    iso_var y = {ISO_VAR_ATTENTION, queries->dims, {queries, keys, values}, .heads = heads};
    y.dims.sizes[1] = ISO_MAX(heads.queries, heads.keys);
    iso_var *rows = iso_net_append(net, "attention", y);
    return heads.keys > heads.queries ? iso_nn_narrow(net, rows, 1, 0, heads.queries) : rows;
}

/* ---- Layer by layer. ---- */

static iso_var *cells_of(iso_net *net, iso_var *x)
{
    iso_var cells = {ISO_VAR_CELLS, x->dims, {x}};
    cells.dims.sizes[3]++;
    return iso_net_append(net, "scores", cells);
}

/* The scale goes to each query's factor, and so rounds no dot. */
iso_var *iso_net_scale_scores(iso_net *net, const iso_var *scores, float scale)
{
    const float unit = scale * ISO_LOG2_E;
    iso_var y = {
        ISO_VAR_SCORES, scores->dims, {scores->in[0], scores->in[1]}, .heads = scores->heads, .scale = scale};
    y.dots = scores->dots;
    y.factors =
        iso_net_formula(net, "scores", "a * p", &unit, iso_nn_narrow(net, y.in[0], 3, y.heads.head_size, 1));
    return net->status ? NULL : iso_net_append(net, "scores", y);
}

iso_var *iso_nn_scores(iso_net *net, iso_var *queries, iso_var *keys)
{
    ISO_DEFAULT_FLOATS;
    if (!takes_pair(net, "scores", queries, keys, false))
        return NULL;
    const iso_heads h = unmasked_heads(queries->dims.sizes[1], queries->dims.sizes[2], keys);
    iso_var scores = {ISO_VAR_SCORES,
                      ISO_DIMS(ISO_BATCH, h.heads, h.queries, h.keys),
                      {cells_of(net, queries)},
                      .heads = h};
    scores.in[1] = cells_of(net, keys);
    scores.dots = iso_net_append(net, "scores", scores);
    return net->status ? NULL : iso_net_scale_scores(net, &scores, 1);
}

/* To every layer but a mix, it is the plain softmax. */
iso_var *iso_nn_partial_softmax(iso_net *net, iso_var *scores)
{
    if (iso_net_takes_batch(net, "partial_softmax", scores, 4) && scores->dims.rank > 4)
        iso_net_refuse(net, "partial_softmax: input is %s, but must be [batch, heads, queries, keys]",
                       ISO_SPELL(scores->dims));
    iso_var *y = iso_nn_softmax(net, scores, -1);
    if (y)
        y->partial_softmax_of = scores;
    return y;
}

iso_var *iso_nn_mix(iso_net *net, iso_var *weights, iso_var *values)
{
    if (!iso_net_takes(net, "mix", weights) || !takes_heads(net, "mix", values))
        return NULL;
    iso_var *scores = weights->partial_softmax_of;
    if (!scores)
        return iso_net_refuse(
            net, "mix: the weights must come straight from partial_softmax; use matmul for others");
    const iso_heads h = unmasked_heads(scores->dims.sizes[2], scores->dims.sizes[1], values);
    if (h.heads % h.kv_heads || h.keys != iso_last_size(scores))
        return iso_net_refuse(
            net, "mix: weights are %s, so values must be [batch, %d, a divisor of %d, *], not %s",
            ISO_SPELL(scores->dims), iso_last_size(scores), h.heads, ISO_SPELL(values->dims));
    const iso_var y = {ISO_VAR_MIX,
                       ISO_DIMS(ISO_BATCH, h.queries, h.heads, h.head_size),
                       {scores, values, scores->dots ? scores->dots : scores, scores->factors},
                       .heads = h};
    return iso_net_append(net, "mix", y);
}

iso_var *iso_nn_layered_attention(iso_net *net, iso_var *queries, iso_var *keys, iso_var *values, bool causal)
{
    ISO_DEFAULT_FLOATS;
    if (!takes_attention(net, queries, keys, values, causal))
        return NULL;
    iso_var *x =
        iso_nn_affine(net, iso_nn_scores(net, queries, keys), 1 / sqrtf((float)iso_last_size(keys)), 0);
    if (causal)
        x = iso_nn_fill_triangle(net, x, 0, -INFINITY);
    return iso_nn_mix(net, iso_nn_partial_softmax(net, x), values);
}

/* ---- With projections. ---- */

static iso_var *projected(iso_net *net, const char *name, const char *part, iso_var *x, int outputs,
                          bool bias)
{
    char *full;
    if (net->status)
        return NULL;
    if (asprintf(&full, "%s.%s%s", name, part, bias ? "" : ".weight") < 0)
        return iso_net_fail(net, iso_no_memory());
    const int inputs = iso_last_size(x);
    iso_var *y = bias ? iso_nn_dense(net, full, x, outputs)
                      : iso_nn_linear(net, x,
                                      iso_net_parameter(net, full, ISO_DIMS(outputs, inputs), ISO_UNIFORM,
                                                        (float)(1 / sqrt(inputs))),
                                      NULL);
    free(full);
    return y;
}

iso_var *iso_nn_self_attention(iso_net *net, const char *name, iso_var *x, iso_attention_options options)
{
    ISO_DEFAULT_FLOATS;
    if (!iso_net_takes(net, "attention", x))
        return NULL;
    const int width = iso_last_size(x), heads = options.heads,
              kv_heads = options.kv_heads ? options.kv_heads : heads;
    if (!name || !iso_is_batched(x) || x->dims.rank != 3)
        return iso_net_refuse(net, "attention: it needs a name, and [batch, tokens, width], not %s",
                              ISO_SPELL(x->dims));
    if (heads < 1 || kv_heads < 1 || width % heads || heads % kv_heads)
        return iso_net_refuse(
            net, "attention: a width of %d cannot be split into %d heads that share %d key heads", width,
            heads, kv_heads);
    static const char *const NAMES[] = {"q_proj", "k_proj", "v_proj"};
    iso_var *parts[3];
    for (int n = 0; n < 3; n++) {
        const int count = n ? kv_heads : heads, size = width / heads;
        parts[n] = iso_nn_reshape(net, projected(net, name, NAMES[n], x, count * size, options.bias),
                                  ISO_DIMS(ISO_BATCH, x->dims.sizes[1], count, size));
        if (n < 2 && options.rope_theta != 0)
            parts[n] = iso_nn_rope(net, parts[n], options.rope_theta);
    }
    iso_var *y = options.layered ? iso_nn_layered_attention(net, parts[0], parts[1], parts[2], options.causal)
                 : options.causal ? iso_nn_causal_attention(net, parts[0], parts[1], parts[2])
                                  : iso_nn_attention(net, parts[0], parts[1], parts[2]);
    return projected(net, name, "o_proj", iso_nn_reshape(net, y, x->dims), width, options.bias);
}
