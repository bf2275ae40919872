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
    {"causal/heads_80", 2, 70, 70, 4, 2, 80, true},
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
    /* Only this much work makes a GPU put several runs in a task. */
    {"gpu/heads_64", 12, 200, 200, 16, 16, 64, true},
    {"gpu/heads_128", 12, 200, 200, 16, 8, 128, true},
    {"gpu/unmasked", 20, 70, 200, 10, 10, 64},
};

enum { INPUTS = 4 };

/* At least those of any tensor. */
static size_t most_values(const form_case *c)
{
    const size_t width = (size_t)c->heads * c->size,
                 rows = (size_t)c->examples * ISO_MAX(c->queries, c->keys);
    return ISO_MAX(rows, width) * width;
}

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
static void fill(float *x, size_t count, int size, uint32_t seed)
{
    for (uint32_t i = 0; i < count; i++) {
        const uint32_t kind = iso_hash(seed + i / size) % 32;
        const float factor = kind == 0 ? 0 : kind == 1 ? 1e-15f : kind == 2 ? 30 : 1;
        x[i] = ((float)(iso_hash(~seed - i) % 4001) / 1000 - 2) * factor;
    }
}

/* Gives the result and three gradients, followed by the inputs. The loss is the mean of the result times the
 * last. */
static float *run_form(iso_runtime *runtime, iso_math math, const form_case *c, bool layered)
{
    const size_t count = most_values(c);
    float *out = calloc(count * 2 * INPUTS, sizeof *out);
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
        float *values = out + (INPUTS + n) * count;
        fill(values, count, c->size, (uint32_t)n << 24);
        feeds[n] = (iso_feed){in[n], values};
    }
    iso_var *y = attend(net, c, layered, in);
    const iso_net_batch batch = {c->examples, feeds, INPUTS};
    expect_ok(iso_net_run(net, y, &batch, out));
    expect_ok(iso_net_backward(net, iso_nn_multiply(net, y, in[3]), &batch, NULL));
    for (int n = 0; n < (c->operands == SEPARATE ? 3 : 1); n++)
        expect_ok(iso_net_gradient(net, in[n], out + (1 + n) * count));
    if (c->operands == PROJECTED)
        expect_ok(iso_net_gradient(net, iso_net_find(net, "a.k_proj.weight"), out + 2 * count));
    iso_net_close(net);
    return out;
}

static void expect_same(const char *what, const float *got, const float *expected, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (iso_bits(got[i]) != iso_bits(expected[i]) || !isfinite(got[i]))
            fail_msg("value %zu of %s is %a layer by layer, and %a in one op", i, what, got[i], expected[i]);
}

/* The data-flow form is also compared with the reference, op by op. */
static void run_variant(void **state)
{
    test_variant v = *(const test_variant *)*state;
    if (strstr(v.name, "/gpu/") && (v.options.device != ISO_DEVICE_CUDA || v.math != ISO_MATH_X16))
        skip();
    const size_t count = most_values(&cases[v.number]);
    float *forms[2];
    for (int layered = 0; layered < 2; layered++, v.options.dispatch = ISO_DISPATCH_SINGLE) {
        iso_runtime *runtime = open_or_skip(&v);
        forms[layered] = run_form(runtime, v.math, &cases[v.number], layered);
        iso_runtime_close(runtime);
    }
    for (int n = 0; n < INPUTS; n++)
        expect_same((const char *[]){"the result", "dQ", "dK", "dV"}[n], forms[1] + n * count,
                    forms[0] + n * count, count);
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
