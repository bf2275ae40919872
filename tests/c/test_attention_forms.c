/* Attention's two forms give the same results and gradients, on every back end.
 * Usage: [ISOBIT_TEST_BACKEND=avx2|avx512|cuda] test_attention_forms [part of a name] */
#include <stdlib.h>

#include "arith/random.h"
#include "base/array.h"
#include "isobit/layers.h"
#include "support/backends.h"
#include "support/scratch.h"

typedef struct {
    const char *name;
    int examples, queries, keys, heads, kv_heads, size;
    bool causal;
    enum { SEPARATE, ONE_SOURCE, PROJECTED } operands;
} form_case;

static const form_case cases[] = {
    {"causal/heads_64", 2, 200, 200, 4, 2, 64, true},
    {"causal/heads_128", 1, 321, 321, 2, 2, 128, true},
    {"causal/heads_160", 1, 70, 70, 3, 1, 160, true},
    {"causal/one_token", 3, 1, 1, 2, 1, 2, true},
    {"causal/one_source", 2, 67, 67, 3, 3, 10, true, ONE_SOURCE},
    {"causal/projected", 2, 75, 75, 4, 2, 24, true, PROJECTED},
    {"unmasked/heads_64", 2, 192, 192, 3, 1, 64},
    {"unmasked/heads_128", 1, 130, 130, 2, 1, 128},
    {"unmasked/few_queries", 2, 5, 260, 4, 2, 64},
    {"unmasked/few_keys", 2, 260, 70, 2, 2, 64},
    {"unmasked/odd", 3, 65, 131, 6, 2, 14},
    {"unmasked/one_source", 1, 129, 129, 2, 2, 64, false, ONE_SOURCE},
    {"unmasked/projected", 2, 40, 40, 2, 2, 64, false, PROJECTED},
};

enum { MOST_VALUES = 1 << 18, INPUTS = 4 };

typedef struct {
    float result[MOST_VALUES], gradients[INPUTS - 1][MOST_VALUES];
} outcome;

static iso_var *attend(iso_net *net, const form_case *c, bool layered, iso_var *const *in)
{
    if (c->operands == PROJECTED) {
        iso_var *x = iso_nn_reshape(net, in[0], ISO_DIMS(ISO_BATCH, c->queries, c->heads * c->size));
        const iso_attention_options options = {c->heads, c->kv_heads, 10000, c->causal, layered, !c->causal};
        return iso_nn_reshape(net, iso_nn_self_attention(net, "a", x, options), iso_var_dims(in[0]));
    }
    iso_var *keys = c->operands == ONE_SOURCE ? in[0] : in[1];
    iso_var *values = c->operands == ONE_SOURCE ? iso_nn_tanh(net, in[0]) : in[2];
    if (layered)
        return iso_nn_layered_attention(net, in[0], keys, values, c->causal);
    return (c->causal ? iso_nn_causal_attention : iso_nn_attention)(net, in[0], keys, values);
}

/* Some heads are zeros, tiny, or so large that their softmax has one term. */
static void fill(float *x, int size, uint32_t seed)
{
    for (uint32_t i = 0; i < MOST_VALUES; i++) {
        const uint32_t kind = iso_hash(seed + i / size) % 32;
        const float factor = kind == 0 ? 0 : kind == 1 ? 1e-15f : kind == 2 ? 30 : 1;
        x[i] = ((float)(iso_hash(~seed - i) % 4001) / 1000 - 2) * factor;
    }
}

/* The loss is the mean of the result times the last input. */
static outcome *run_form(iso_runtime *runtime, iso_math math, const form_case *c, bool layered)
{
    static float values[INPUTS][MOST_VALUES];
    outcome *out = calloc(1, sizeof *out);
    assert_non_null(out);
    iso_net *net;
    expect_ok(iso_net_open(runtime, math, 1, &net));
    iso_var *in[INPUTS];
    iso_feed feeds[INPUTS];
    for (int n = 0; n < INPUTS; n++) {
        const bool of_keys = n == 1 || n == 2;
        const iso_dims dims =
            ISO_DIMS(ISO_BATCH, of_keys ? c->keys : c->queries, of_keys ? c->kv_heads : c->heads, c->size);
        in[n] = iso_net_input(net, (const char *[]){"q", "k", "v", "w"}[n], ISO_FLOATS, dims);
        expect_ok(iso_net_freeze(net, in[n], n == INPUTS - 1));
        fill(values[n], c->size, (uint32_t)n << 24);
        feeds[n] = (iso_feed){in[n], values[n]};
    }
    iso_var *y = attend(net, c, layered, in);
    const iso_net_batch batch = {c->examples, feeds, INPUTS};
    expect_ok(iso_net_run(net, y, &batch, out->result));
    expect_ok(iso_net_backward(net, iso_nn_multiply(net, y, in[3]), &batch, NULL));
    for (int n = 0; n < (c->operands == SEPARATE ? 3 : 1); n++)
        expect_ok(iso_net_gradient(net, in[n], out->gradients[n]));
    if (c->operands == PROJECTED)
        expect_ok(iso_net_gradient(net, iso_net_find(net, "a.k_proj.weight"), out->gradients[1]));
    iso_net_close(net);
    return out;
}

static void expect_same(const char *what, const float *got, const float *expected)
{
    for (int i = 0; i < MOST_VALUES; i++)
        if (iso_bits(got[i]) != iso_bits(expected[i]) || !isfinite(got[i]))
            fail_msg("value %d of %s is %a layer by layer, and %a in one op", i, what, got[i], expected[i]);
}

/* The data-flow form is also compared with the reference, op by op. */
static void run_variant(void **state)
{
    test_variant v = *(const test_variant *)*state;
    outcome *forms[2];
    for (int layered = 0; layered < 2; layered++, v.options.dispatch = ISO_DISPATCH_SINGLE) {
        iso_runtime *runtime = open_or_skip(&v);
        forms[layered] = run_form(runtime, v.math, &cases[v.number], layered);
        iso_runtime_close(runtime);
    }
    expect_same("the result", forms[1]->result, forms[0]->result);
    for (int n = 0; n < INPUTS - 1; n++)
        expect_same((const char *[]){"dQ", "dK", "dV"}[n], forms[1]->gradients[n], forms[0]->gradients[n]);
    free(forms[0]);
    free(forms[1]);
}

static const char *case_name(int number, bool *multiplies)
{
    *multiplies = cases[number].size >= 64;
    return cases[number].name;
}

int main(int argc, char **argv)
{
    return run_variants(ISO_COUNT(cases), case_name, run_variant, argc > 1 ? argv[1] : NULL);
}
