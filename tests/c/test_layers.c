/* Every layer on every back end: each op against the reference under the `compare` dispatch, and the whole
 * against the reference's results. Usage: [ISOBIT_TEST_BACKEND=avx2|avx512|cuda] test_layers [part of a name]
 * `test_layers --write FOLDER` writes each case's operands and results in f32, to be compared with PyTorch.
 */
#include <stdio.h>
#include <stdlib.h>

#include "formats/safetensors.h"
#include "support/backends.h"
#include "support/layer_cases.h"
#include "support/scratch.h"

enum { STEPS = 3, MOST_RECORDS = 3 * MOST_LEAVES + 2 };

typedef struct {
    char names[MOST_RECORDS][32];
    iso_stored_tensor tensors[MOST_RECORDS];
    int count;
} records;

static float *record(records *r, const char *role, const iso_var *x, int examples)
{
    const iso_dims dims = iso_var_dims(x);
    iso_stored_tensor *t = &r->tensors[r->count];
    snprintf(r->names[r->count], sizeof *r->names, "%s%s", role, iso_var_name(x));
    *t = (iso_stored_tensor){r->names[r->count++], ISO_STORED_F32, dims.rank, .count = 1};
    for (int i = 0; i < dims.rank; i++)
        t->count *= t->shape[i] = dims.sizes[i] == ISO_BATCH ? examples : dims.sizes[i];
    float *values = calloc(t->count + 1, sizeof *values);
    assert_non_null(values);
    t->data = values;
    return values;
}

static void free_records(records *r)
{
    for (int i = 0; i < r->count; i++)
        free((void *)r->tensors[i].data);
}

/* A quarter of the floats are whole numbers, which makes ties and kinks. */
static const void *draw_input(layer_trial *t, int leaf, records *r, int examples)
{
    float *values = record(r, "leaf", t->leaves[leaf].var, examples);
    for (size_t i = 0; i < r->tensors[r->count - 1].count; i++) {
        const int classes = t->leaves[leaf].classes;
        const int32_t id = !classes                                ? 0
                           : t->leaves[leaf].ignores && i % 5 == 3 ? ISO_IGNORED_LABEL
                                                                   : (int32_t)trial_draw(t, classes);
        values[i] = trial_draw(t, 4) ? (float)trial_draw(t, 40001) / 9973 - 2 : (float)trial_draw(t, 4) - 1;
        if (classes)
            memcpy(&values[i], &id, sizeof id);
    }
    return values;
}

static void optimize(layer_trial *t, const layer_case *c, const iso_var *losses, iso_net_batch batch)
{
    iso_optimizer *optimizer;
    expect_ok(iso_optimizer_open(t->net, &c->optimizer, &optimizer));
    for (int step = 0; step < STEPS; step++) {
        /* Each step adds a batch of the first example alone. */
        iso_net_batch first = batch;
        first.examples = 1;
        if (step)
            expect_ok(iso_net_backward(t->net, losses, &batch, NULL));
        expect_ok(iso_net_backward(t->net, losses, &first, NULL));
        expect_ok(iso_optimizer_step(optimizer, 0.05, NULL));
    }
    iso_optimizer_close(optimizer);
}

/* The loss is the mean of the result times a last input. */
static void run_case(iso_runtime *runtime, iso_math math, const layer_case *c, uint32_t seed, records *r)
{
    const int largest = seed == 1 ? 20 : 180;
    layer_trial t = {.draws = (seed * 100 + (uint32_t)(c - layer_cases)) << 20, .largest = largest};
    expect_ok(iso_net_open(runtime, math, seed, &t.net));
    iso_var *y = build_case(&t, c);
    expect_ok(iso_net_status(t.net));
    iso_var *losses = iso_nn_multiply(t.net, y, trial_floats(&t, iso_var_dims(y)));

    iso_feed feeds[MOST_LEAVES];
    const bool heavy = iso_var_dims(y).rank == 4 || !strcmp(c->name, "cnn");
    iso_net_batch batch = {1 + (int)trial_draw(&t, heavy ? 4 : largest / 3), feeds, .training = true};
    for (int i = 0; i < t.count; i++) {
        iso_var *x = t.leaves[i].var;
        if (iso_var_dims(x).sizes[0] == ISO_BATCH)
            feeds[batch.feed_count++] = (iso_feed){x, draw_input(&t, i, r, batch.examples)};
        else
            expect_ok(iso_net_read(t.net, x, record(r, "leaf", x, 0)));
        if (!t.leaves[i].classes)
            expect_ok(iso_net_freeze(t.net, x, false));
    }
    expect_ok(iso_net_run(t.net, y, &batch, record(r, "result", y, batch.examples)));
    expect_ok(iso_net_backward(t.net, losses, &batch, NULL));
    for (int i = 0; i < t.count; i++)
        if (!t.leaves[i].classes)
            expect_ok(iso_net_gradient(t.net, t.leaves[i].var,
                                       record(r, "gradient", t.leaves[i].var, batch.examples)));
    if (c->optimizer.weight_decay) {
        optimize(&t, c, losses, batch);
        for (int i = 0; iso_net_parameter_at(t.net, i); i++)
            expect_ok(iso_net_read(t.net, iso_net_parameter_at(t.net, i),
                                   record(r, "updated", iso_net_parameter_at(t.net, i), 0)));
    }
    iso_net_close(t.net);
}

static void expect_same(const records *got, const records *expected)
{
    for (int i = 0; i < expected->count; i++)
        if (memcmp(got->tensors[i].data, expected->tensors[i].data, got->tensors[i].count * sizeof(float)) !=
            0)
            fail_msg("%s differs from the reference", expected->names[i]);
}

static void run_variant(void **state)
{
    test_variant v = *(const test_variant *)*state;
    iso_runtime *runtimes[3] = {open_or_skip(&v)};
    v.options.dispatch = ISO_DISPATCH_SINGLE;
    runtimes[1] = open_or_skip(&v);
    v.options = (iso_runtime_options){ISO_DEVICE_CPU, .dispatch = ISO_DISPATCH_REFERENCE};
    runtimes[2] = open_or_skip(&v);
    for (uint32_t seed = 1; seed <= 2; seed++) {
        records runs[3] = {0};
        for (int i = 0; i < 3; i++)
            run_case(runtimes[i], v.math, &layer_cases[v.number], seed, &runs[i]);
        expect_same(&runs[1], &runs[2]);
        for (int i = 0; i < 3; i++)
            free_records(&runs[i]);
    }
    for (int i = 0; i < 3; i++)
        iso_runtime_close(runtimes[i]);
}

static void write_case(iso_runtime *runtime, const char *folder, const layer_case *c, uint32_t seed)
{
    records r = {0};
    char path[4096];
    run_case(runtime, ISO_MATH_F32, c, seed, &r);
    snprintf(path, sizeof path, "%s/%s.%u.safetensors", folder, c->name, seed);
    iso_safetensors_writer *writer;
    expect_ok(iso_safetensors_create(path, r.tensors, r.count, NULL, &writer));
    for (int i = 0; i < r.count; i++)
        expect_ok(iso_safetensors_append(writer, r.tensors[i].data, r.tensors[i].count * sizeof(float)));
    expect_ok(iso_safetensors_finish(writer, NULL));
    free_records(&r);
}

static const char *case_name(int number, bool *multiplies)
{
    *multiplies = false;
    return layer_cases[number].name;
}

int main(int argc, char **argv)
{
    if (argc < 3 || strcmp(argv[1], "--write") != 0)
        return run_variants(layer_case_count, case_name, run_variant, argc > 1 ? argv[1] : NULL);
    iso_runtime *runtime;
    expect_ok(iso_runtime_open(&(iso_runtime_options){ISO_DEVICE_CPU, .threads = 1}, &runtime));
    for (int i = 0; i < 3 * layer_case_count; i++)
        write_case(runtime, argv[2], &layer_cases[i / 3], 1 + i % 3);
    iso_runtime_close(runtime);
    return 0;
}
