/* RoPE, and attention: causal on the language models' kernels, or unmasked from other layers. */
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

static bool takes_attention(iso_net *net, iso_var *queries, iso_var *keys, iso_var *values, bool causal)
{
    if (!takes_heads(net, "attention", queries) || !takes_heads(net, "attention", keys) ||
        !iso_net_takes_dims(net, "attention", "values", values, keys->dims))
        return false;
    const int *q = queries->dims.sizes, *k = keys->dims.sizes;
    if ((causal && q[1] != k[1]) || q[2] % k[2] || q[3] != k[3])
        iso_net_refuse(
            net, "attention: queries are %s and keys %s, but only %sthe heads may differ, by a whole factor",
            ISO_SPELL(queries->dims), ISO_SPELL(keys->dims), causal ? "" : "the tokens and ");
    return !net->status;
}

iso_var *iso_nn_causal_attention(iso_net *net, iso_var *queries, iso_var *keys, iso_var *values)
{
    if (!takes_attention(net, queries, keys, values, true))
        return NULL;
    const iso_heads heads = {queries->dims.sizes[2], keys->dims.sizes[2], iso_last_size(keys)};
    iso_var *qkv = iso_nn_concatenate(net, (iso_var *[]){queries, keys, values}, 3, 2);
    return iso_net_append(net, "attention",
                          (iso_var){ISO_VAR_ATTENTION, queries->dims, {qkv}, .heads = heads});
}

/* The query heads that share a key head are one matrix. */
iso_var *iso_nn_attention(iso_net *net, iso_var *queries, iso_var *keys, iso_var *values)
{
    ISO_DEFAULT_FLOATS;
    static const int TOKENS_LAST[ISO_MAX_RANK] = {0, 2, 3, 1};
    if (!takes_attention(net, queries, keys, values, false))
        return NULL;
    const int tokens = queries->dims.sizes[1], heads = queries->dims.sizes[2], kv_heads = keys->dims.sizes[2];
    const int size = iso_last_size(keys);
    iso_var *x = iso_nn_transpose(net, iso_nn_affine(net, queries, 1 / sqrtf((float)size), 0), 1, 2);
    x = iso_nn_reshape(net, x, ISO_DIMS(ISO_BATCH, kv_heads, heads / kv_heads * tokens, size));
    x = iso_nn_softmax(net, iso_nn_matmul(net, x, iso_net_permute(net, keys, TOKENS_LAST)), -1);
    x = iso_nn_matmul(net, x, iso_nn_transpose(net, values, 1, 2));
    return iso_nn_transpose(net, iso_nn_reshape(net, x, ISO_DIMS(ISO_BATCH, heads, tokens, size)), 1, 2);
}
