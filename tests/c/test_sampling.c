/* The ops after the logits, on every back end against the reference, on rows that a model seldom makes.
 * Usage: [ISOBIT_TEST_BACKEND=avx2|avx512|cuda] test_sampling [part of a name] */
#include <stdlib.h>

#include "infer/chooser.h"
#include "ops/ops.h"
#include "support/backends.h"
#include "support/scratch.h"

enum { CONTEXT = 700, BIASES = 5 };

static const struct {
    const char *name;
    int rows, vocabulary, passes;
} cases[] = {
    {"one_token", 8, 1, 2},    {"tiny", 40, 5, 8},         {"odd", 64, 131, 8},      {"blocks", 32, 4099, 4},
    {"one_row", 1, 2560, 100}, {"many_rows", 600, 300, 1}, {"large", 12, 151936, 1},
};

static uint32_t draws;

static int draw(int bound)
{
    return (int)(iso_hash(++draws) % bound);
}

#define ONE_OF(...) ((const float[]){__VA_ARGS__}[draw(sizeof((float[]){__VA_ARGS__}) / sizeof(float))])

/* Rows are flat or peaked, and some are full of ties, far from zero, mostly -inf, or not finite. */
static void fill_logits(float *x, int count)
{
    const int kind = draw(14);
    const float spread = ONE_OF(1e-40f, 1e-3f, 1, 1, 2, 3, 5, 40), offset = ONE_OF(0, 0, 0, 12, -30, 3e5f);
    for (int i = 0; i < count; i++) {
        const float value = (float)(draw(1 << 20) + draw(1 << 20) + draw(1 << 20)) * 0x1p-19f - 3;
        x[i] = (kind < 2 ? truncf(value) : kind == 2 ? 0 : value) * spread;
        if (offset != 0)
            x[i] += offset;
        if (kind == 3 && draw(count) > 3)
            x[i] = -INFINITY;
        if (kind == 4 && i > count / 50)
            x[i] -= 12;
    }
    if (kind == 5)
        x[draw(count)] = ONE_OF(NAN, INFINITY, -INFINITY);
}

static iso_distribution some_distribution(int vocabulary)
{
    return (iso_distribution){ONE_OF(0, 1, 1, 0.7f, 0.7f, 0.7f, 2, 0.02f, 1e-12f, 1e30f),
                              (int)ONE_OF(0, 0, 0, 1, 2, 50, (float)draw(vocabulary + 2)),
                              ONE_OF(0, 0, 0.9f, 0.9f, 0.5f, 1e-20f, 0.99999994f, 1),
                              ONE_OF(0, 0, 0, 0.05f, 1e-12f, 1)};
}

static iso_request some_request(iso_chooser_level level, int vocabulary, iso_token_value *biases)
{
    iso_request r = {.prompt_length = 1 + draw(CONTEXT / 2), .distribution = some_distribution(vocabulary)};
    r.seed = draw(1000);
    if (level == ISO_CHOOSE_PLAIN) {
        r.distribution = (iso_distribution){r.distribution.temperature};
        return r;
    }
    r.entropy = draw(2);
    r.alternatives = draw(2) * draw(ISO_MAX_ALTERNATIVES + 1);
    if (draw(2))
        r.penalties = (iso_penalties){ONE_OF(0, 1.3f, 0.8f), ONE_OF(0, 0.5f), ONE_OF(0, -0.2f, 1), biases,
                                      draw(ISO_MIN(vocabulary, BIASES) + 1)};
    for (int i = 0; i < r.penalties.bias_count; i++)
        biases[i] =
            (iso_token_value){vocabulary - 1 - i * (vocabulary / r.penalties.bias_count), ONE_OF(-100, 2)};
    return r;
}

static void ask_rows(iso_chooser *chooser, int rows)
{
    iso_request requests[2];
    iso_token_value biases[BIASES];
    int32_t ids[CONTEXT];
    for (int row = 0, n = 0; row < rows; n++) {
        iso_request *r = &requests[n % 2];
        *r = some_request(chooser->level, chooser->vocabulary, biases);
        expect_ok(iso_check_sampling(r, chooser->vocabulary));
        for (int i = 0; i < CONTEXT; i++)
            ids[i] = draw(draw(2) ? chooser->vocabulary : ISO_MIN(7, chooser->vocabulary));
        const int share = 1 + draw(2) * draw(3), end = ISO_MIN(rows, row + share);
        for (int position = r->prompt_length + (draw(2) ? -draw(2) : draw(CONTEXT / 3)); row < end; row++)
            iso_chooser_ask(chooser, row, r, ids, position++);
    }
}

typedef struct {
    iso_tensor *ids, *shapings, *weights;
} scoring;

static scoring build_scoring(iso_graph *g, iso_tensor *logits)
{
    const scoring s = {iso_input(g, ISO_I32, logits->axis, logits->rows, 1), iso_shaping_input(g, logits),
                       iso_input(g, ISO_F32, logits->axis, logits->rows, 1)};
    iso_tensor *entropies;
    logits->needs_grad = true;
    iso_shaped_log_prob(g, logits, s.ids, s.shapings, s.weights, &entropies)->storage = ISO_OUTPUT;
    iso_backward(g, 0);
    entropies->storage = logits->grad->storage = ISO_OUTPUT;
    return s;
}

static void fill_scoring(const iso_plan *plan, scoring s, int rows, int vocabulary)
{
    for (int row = 0; row < rows; row++) {
        ((int32_t *)iso_plan_host(plan, s.ids))[row] = draw(9) ? draw(vocabulary) : -1;
        ((float *)iso_plan_host(plan, s.weights))[row] = ONE_OF(0, 0.3f, -2);
        ((iso_shaping *)iso_plan_host(plan, s.shapings))[row] =
            iso_shaping_of(some_distribution(vocabulary), vocabulary, draw(2));
    }
}

/* ISO_CHOOSE_LEVELS stands for the trainer's ops. */
static void run_level(iso_runtime *runtime, int number, iso_chooser_level level)
{
    const int rows = cases[number].rows, vocabulary = cases[number].vocabulary;
    iso_plan plan = {0};
    iso_chooser chooser = {0};
    scoring s = {0};
    iso_tensor *logits = iso_input(&plan.graph, ISO_F32, iso_axis_input(&plan.graph, rows), rows, vocabulary);
    if (level == ISO_CHOOSE_LEVELS)
        s = build_scoring(&plan.graph, logits);
    else
        iso_chooser_build(&chooser, &plan, logits, level, iso_chooser_list(&plan, rows, rows * CONTEXT));
    expect_ok(iso_plan_make(&plan, runtime));
    expect_ok(iso_plan_load(&plan, NULL));
    for (int pass = 0; pass < cases[number].passes; pass++) {
        const int live = ((iso_axis *)iso_plan_host(&plan, logits->axis))->live =
            pass % 4 == 3 ? draw(rows) : rows;
        for (int row = 0; row < live; row++)
            fill_logits((float *)iso_plan_host(&plan, logits) + (size_t)row * vocabulary, vocabulary);
        plan.listed_bytes = 0;
        if (level == ISO_CHOOSE_LEVELS)
            fill_scoring(&plan, s, live, vocabulary);
        else
            ask_rows(&chooser, live);
        expect_ok(iso_plan_run(&plan, ISO_LAST_PART));
    }
    iso_plan_free(&plan);
}

static void run_variant(void **state)
{
    const test_variant *v = *state;
    iso_runtime *runtime = open_or_skip(v);
    const char *seed = getenv("ISOBIT_TEST_SEED");
    /* These ops are the same in every arithmetic, so each gets other rows. */
    draws = iso_hash(v->math + (seed ? 8 * (uint32_t)strtoul(seed, NULL, 10) : 0));
    for (int level = ISO_CHOOSE_PLAIN; level <= ISO_CHOOSE_LEVELS; level++)
        run_level(runtime, v->number, level);
    iso_runtime_close(runtime);
}

static const char *case_name(int number, bool *multiplies)
{
    *multiplies = false;
    return cases[number].name;
}

int main(int argc, char **argv)
{
    return run_variants(ISO_COUNT(cases), case_name, run_variant, argc > 1 ? argv[1] : NULL);
}
