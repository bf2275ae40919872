/* What a net promises besides its layers' values: errors, parameters, files, batches and resuming. */
#include <fenv.h>
#include <math.h>
#include <string.h>

#include "arith/terms.h"
#include "base/array.h"
#include "isobit/layers.h"
#include "isobit/optimizer.h"
#include "support/scratch.h"

enum { B = ISO_BATCH, EXAMPLES = 150, IN = 7, HIDDEN = 19, CLASSES = 3 };

static iso_runtime *runtime;
static float features[EXAMPLES][IN];
static int32_t labels[EXAMPLES];

typedef struct {
    iso_net *net;
    iso_var *x, *logits, *losses;
    iso_feed feeds[2];
    iso_optimizer *optimizer;
} model;

static model open_model(uint64_t seed, iso_optimizer_options options)
{
    model m = {0};
    expect_ok(iso_net_open(runtime, ISO_MATH_X16, seed, &m.net));
    m.x = iso_net_input(m.net, "x", ISO_FLOATS, ISO_DIMS(B, IN));
    iso_var *y = iso_net_input(m.net, "y", ISO_INTEGERS, ISO_DIMS(B));
    iso_var *hidden = iso_nn_dropout(m.net, iso_nn_gelu(m.net, iso_nn_dense(m.net, "a", m.x, HIDDEN)), 0.25f);
    m.logits = iso_nn_dense(m.net, "b", hidden, CLASSES);
    m.losses = iso_nn_cross_entropy(m.net, m.logits, y);
    m.feeds[0] = (iso_feed){m.x, features}, m.feeds[1] = (iso_feed){y, labels};
    expect_ok(iso_optimizer_open(m.net, &options, &m.optimizer));
    return m;
}

static model open_plain(void)
{
    return open_model(1, iso_optimizer_defaults(ISO_ADAM));
}

static void close_model(model *m)
{
    iso_optimizer_close(m->optimizer);
    iso_net_close(m->net);
}

static iso_status backward(model *m, int examples)
{
    return iso_net_backward(m->net, m->losses, &(iso_net_batch){examples, m->feeds, 2, true}, NULL);
}

static void train(model *m, int steps)
{
    for (int i = 0; i < steps; i++) {
        expect_ok(backward(m, EXAMPLES));
        expect_ok(iso_optimizer_step(m->optimizer, 0.01, NULL));
    }
}

typedef struct {
    float values[HIDDEN * IN];
} weights;

static weights read_weights(const model *m, const char *name)
{
    weights w = {{0}};
    expect_ok(iso_net_read(m->net, iso_net_find(m->net, name), w.values));
    return w;
}

static bool has_weights(const model *m, const char *name, weights expected)
{
    const weights got = read_weights(m, name);
    bool same = true;
    for (size_t i = 0; i < ISO_COUNT(got.values); i++)
        same &= iso_bits(got.values[i]) == iso_bits(expected.values[i]);
    return same;
}

static void expect_refused(iso_net *net, const iso_var *made, const char *fragment)
{
    assert_null(made);
    expect_refusal(iso_net_status(net), fragment);
    iso_net_recover(net);
}

static void shapes_are_checked_when_building(void **state)
{
    (void)state;
    model m = open_plain(), other = open_plain();
    iso_net *n = m.net;
    iso_var *image = iso_net_input(n, "image", ISO_FLOATS, ISO_DIMS(B, 3, 4, 4)),
            *w = iso_net_find(n, "b.weight");
    expect_refused(n, iso_nn_linear(n, m.x, w, NULL),
                   "linear: input is [batch, 7], so weight \"b.weight\" must be [*, 7], not [3, 19]");
    expect_refused(n, iso_nn_add(n, m.x, m.logits), "add: inputs are [batch, 7] and [batch, 3]");
    expect_refused(n, iso_nn_add(n, m.losses, m.x), "do not broadcast");
    expect_refused(n, iso_nn_add(n, m.x, other.x), "from another net");
    expect_refused(n, iso_nn_add(n, m.x, NULL), "add: an operand is missing");
    expect_refused(n, iso_nn_reshape(n, m.x, ISO_DIMS(B, 2, 4)), "reshape: [batch, 7] cannot become");
    expect_refused(n, iso_nn_transpose(n, m.x, 0, 1), "the batch");
    expect_refused(n, iso_nn_softmax(n, m.x, 2), "softmax: input is [batch, 7], and dimension 2");
    expect_refused(n, iso_nn_narrow(n, m.x, 1, 5, 3), "narrow");
    expect_refused(n, iso_nn_concatenate(n, (iso_var *[]){image, m.x}, 2, 1), "concatenate");
    expect_refused(n, iso_nn_conv(n, "c", image, 2, (iso_window){{5, 5}}),
                   "conv2d: input is [batch, 3, 4, 4], too small");
    expect_refused(n, iso_nn_max_pool2d(n, image, (iso_window){0}), "max_pool2d: kernel 0");
    expect_refused(n, iso_nn_group_norm(n, image, 2, NULL, NULL, 0), "3 channels do not make 2");
    expect_refused(n, iso_nn_embedding(n, m.x, w), "input of integers");
    expect_refused(n, iso_nn_mse(n, m.x, m.logits), "mse: target");
    expect_refused(n, iso_nn_dropout(n, m.x, NAN), "probability");
    expect_refused(n, iso_nn_rope(n, m.x, 1e4), "rope: input is [batch, 7]");
    expect_refused(n, iso_nn_dense(n, "a", m.x, 5), "\"a.weight\" is [19, 7], but must be [5, 7]");
    expect_refused(n, iso_net_parameter(n, "p", ISO_DIMS(1 << 20, 1 << 20, 1 << 30), ISO_FILL, 0), "at most");
    expect_refused(n, iso_net_input(n, "i", ISO_FLOATS, ISO_DIMS(B, 0)), "cannot be [batch, 0]");
    iso_var *deep = m.x;
    for (int i = 0; deep; i++)
        deep = iso_nn_reshape(n, deep, i % 2 ? ISO_DIMS(B, IN) : ISO_DIMS(B, 1, IN));
    expect_refused(n, deep, "steps deep");
    close_model(&other);
    close_model(&m);
}

static void the_first_error_sticks(void **state)
{
    (void)state;
    model m = open_plain();
    assert_null(iso_nn_relu(m.net, iso_nn_dense(m.net, "c", iso_nn_add(m.net, m.x, m.logits), 4)));
    assert_null(iso_nn_relu(m.net, m.x));
    expect_refusal(backward(&m, 1), "add: inputs are");
    iso_net_recover(m.net);
    expect_ok(backward(&m, 1));
    close_model(&m);
}

static void bad_formulas_are_refused(void **state)
{
    (void)state;
    model m = open_plain();
    static char nested[2000], long_sum[2000] = "a";
    memset(nested, '(', sizeof nested - 1);
    for (size_t i = 1; i < 400; i += 2)
        long_sum[i] = '+', long_sum[i + 1] = 'a';
    const char *cases[][2] = {{"a + b", "character 5"}, {"sin(a)", "known function"}, {"max(a)", "a comma"},
                              {"(a", "\")\""},          {"0 < a < 1", "character 7"}, {"", "character 1"},
                              {"noise(a)", "known"},    {nested, "less nesting"},     {long_sum, "split it"}};
    for (size_t i = 0; i < ISO_COUNT(cases); i++)
        expect_refused(m.net, iso_nn_formula(m.net, cases[i][0], &m.x, 1), cases[i][1]);
    close_model(&m);
}

static void functions_are_right_at_the_extremes(void **state)
{
    (void)state;
    static const float xs[] = {-INFINITY, -200,  -20,   -3, -0.5f, -1e-3f, 0,     1e-40f,   1e-10f,
                               0.24f,     0.26f, 0.49f, 1,  9,     80,     1e30f, INFINITY, NAN};
    static const struct {
        const char *text;
        double (*exact)(double);
    } cases[] = {{"exp(a)", exp}, {"log(a)", log},   {"tanh(a)", tanh},
                 {"erf(a)", erf}, {"sqrt(a)", sqrt}, {"abs(a)", fabs}};
    model m = open_plain();
    iso_var *x = iso_net_constant(m.net, ISO_DIMS(ISO_COUNT(xs)), xs);
    for (size_t c = 0; c < ISO_COUNT(cases); c++) {
        float got[ISO_COUNT(xs)];
        expect_ok(iso_net_run(m.net, iso_nn_formula(m.net, cases[c].text, &x, 1), &(iso_net_batch){1}, got));
        for (size_t i = 0; i < ISO_COUNT(xs); i++) {
            const float expected = (float)cases[c].exact(xs[i]), error = fabsf(got[i] - expected);
            const bool near = isfinite(expected) ? error <= 1e-5f * fabsf(expected) + 1e-44f
                                                 : got[i] == expected || (isnan(got[i]) && isnan(expected));
            if (!near)
                fail_msg("%s of %g is %.9g, not %.9g", cases[c].text, xs[i], got[i], expected);
        }
    }
    close_model(&m);
}

static void bad_batches_are_refused(void **state)
{
    (void)state;
    model m = open_plain();
    int32_t bad[] = {ISO_IGNORED_LABEL, CLASSES};
    expect_refusal(backward(&m, 0), "0 examples");
    expect_refusal(backward(&m, 1 << 30), "use smaller batches");
    expect_refusal(iso_optimizer_step(m.optimizer, 0.1, NULL), "no parameter has a gradient");
    m.feeds[1].values = bad;
    expect_refusal(backward(&m, 1), "every label of the batch is ignored");
    expect_refusal(backward(&m, 2), "input \"y\" has 3 in example 1, but must be from 0 to 2");
    m.losses = iso_nn_nll(m.net, m.logits, (iso_var *)m.feeds[1].input);
    expect_refusal(backward(&m, 2), "input \"y\" has 3");
    m.feeds[1].values = NULL;
    expect_refusal(backward(&m, 2), "no values for input \"y\"");
    close_model(&m);
}

static void an_ignored_label_stays_out_of_a_loss_with_a_second_term(void **state)
{
    (void)state;
    const int32_t second_ignored[] = {1, ISO_IGNORED_LABEL};
    double losses[2];
    float gradients[2][CLASSES];
    for (int i = 0; i < 2; i++) {
        model m = open_plain();
        iso_var *penalty = iso_nn_reshape(m.net, iso_nn_sum(m.net, m.logits, 1), ISO_DIMS(B));
        iso_var *total = iso_nn_reshape(m.net, iso_nn_axpy(m.net, 0.5f, penalty, m.losses), ISO_DIMS(B, 1));
        m.feeds[1].values = second_ignored;
        expect_ok(iso_net_backward(m.net, total, &(iso_net_batch){1 + i, m.feeds, 2}, &losses[i]));
        expect_ok(iso_net_gradient(m.net, iso_net_find(m.net, "b.bias"), gradients[i]));
        close_model(&m);
    }
    assert_memory_equal(&losses[0], &losses[1], sizeof *losses);
    assert_memory_equal(gradients[0], gradients[1], sizeof *gradients);
}

static void an_example_does_not_depend_on_its_company(void **state)
{
    (void)state;
    model m = open_plain();
    float alone[CLASSES], all[EXAMPLES][CLASSES], again[EXAMPLES][CLASSES];
    const iso_feed last = {m.x, features[EXAMPLES - 1]};
    expect_ok(iso_net_run(m.net, m.logits, &(iso_net_batch){1, &last, 1}, alone));
    expect_ok(iso_net_run(m.net, m.logits, &(iso_net_batch){EXAMPLES, m.feeds, 1}, *all));
    assert_memory_equal(alone, all[EXAMPLES - 1], sizeof alone);
    /* Dropout draws anew for each batch that trains. */
    for (int i = 0; i < 2; i++) {
        expect_ok(iso_net_run(m.net, m.logits, &(iso_net_batch){EXAMPLES, m.feeds, 1, true}, *again));
        assert_memory_not_equal(all, again, sizeof all);
        memcpy(all, again, sizeof all);
    }
    close_model(&m);
}

/* The first model has planned a larger batch, and the second runs under another rounding mode. */
static void neither_earlier_plans_nor_the_host_change_a_bit(void **state)
{
    (void)state;
    model a = open_plain();
    expect_ok(backward(&a, EXAMPLES));
    fesetround(FE_UPWARD);
    model b = open_plain();
    expect_ok(backward(&b, 1));
    for (model *m = &a; m; m = m == &a ? &b : NULL) {
        iso_net_clear_gradients(m->net);
        expect_ok(backward(m, 37));
        expect_ok(iso_optimizer_step(m->optimizer, 0.01, NULL));
    }
    fesetround(FE_TONEAREST);
    assert_true(has_weights(&b, "a.weight", read_weights(&a, "a.weight")));
    close_model(&a);
    close_model(&b);
}

static void frozen_parameters_stay(void **state)
{
    (void)state;
    model m = open_plain();
    train(&m, 1);
    expect_ok(iso_net_freeze(m.net, iso_net_find(m.net, "a.weight"), true));
    assert_int_equal(iso_net_count(m.net, false), (IN + 1) * HIDDEN + (HIDDEN + 1) * CLASSES);
    assert_int_equal(iso_net_count(m.net, true), HIDDEN + (HIDDEN + 1) * CLASSES);
    const weights frozen = read_weights(&m, "a.weight"), trained = read_weights(&m, "a.bias");
    train(&m, 2);
    assert_true(has_weights(&m, "a.weight", frozen));
    assert_false(has_weights(&m, "a.bias", trained));
    close_model(&m);
}

static void a_step_that_diverges_changes_nothing(void **state)
{
    (void)state;
    const iso_optimizer_options rules[] = {
        {ISO_SGD}, {ISO_SGD, .momentum = 0.9}, iso_optimizer_defaults(ISO_ADAM)};
    const float broken[IN] = {INFINITY};
    for (size_t i = 0; i < ISO_COUNT(rules); i++) {
        model m = open_model(1, rules[i]);
        const weights before = read_weights(&m, "b.weight");
        m.feeds[0].values = broken;
        expect_ok(backward(&m, 1));
        assert_int_equal(iso_optimizer_step(m.optimizer, 0.1, NULL), ISO_DIVERGED);
        assert_true(has_weights(&m, "b.weight", before));
        m.feeds[0].values = features;
        train(&m, 2);
        close_model(&m);
    }
}

static void resuming_changes_no_bit(void **state)
{
    (void)state;
    iso_optimizer_options rules[] = {
        {ISO_SGD}, {ISO_SGD, .momentum = 0.9}, iso_optimizer_defaults(ISO_ADAMW)};
    rules[2].moments = ISO_MOMENTS_BF16;
    for (size_t i = 0; i < ISO_COUNT(rules); i++) {
        model whole = open_model(5, rules[i]), resumed = open_model(5, rules[i]), other = open_plain();
        train(&whole, 3);
        expect_ok(iso_net_save(whole.net, scratch_path("net")));
        expect_ok(iso_optimizer_save(whole.optimizer, scratch_path("optimizer")));
        expect_ok(iso_net_load(resumed.net, scratch_path("net")));
        expect_ok(iso_optimizer_load(resumed.optimizer, scratch_path("optimizer")));
        if (rules[i].rule == ISO_SGD)
            expect_refusal(iso_optimizer_load(other.optimizer, scratch_path("optimizer")), "moment");
        train(&whole, 2);
        train(&resumed, 2);
        assert_true(has_weights(&resumed, "a.weight", read_weights(&whole, "a.weight")));
        close_model(&whole), close_model(&resumed), close_model(&other);
    }
}

static void a_file_of_another_net_changes_nothing(void **state)
{
    (void)state;
    model small = open_plain(), large = open_model(2, iso_optimizer_defaults(ISO_SGD));
    iso_net_parameter(large.net, "extra", ISO_DIMS(2), ISO_FILL, 1);
    const weights before = read_weights(&large, "a.weight");
    assert_false(has_weights(&small, "a.weight", before));
    expect_ok(iso_net_save(small.net, scratch_path("small")));
    expect_ok(iso_net_save(large.net, scratch_path("large")));
    expect_refusal(iso_net_load(small.net, scratch_path("large")), "\"extra\"");
    expect_refusal(iso_net_load(large.net, scratch_path("small")), "extra");
    expect_refusal(iso_optimizer_load(large.optimizer, scratch_path("large")), "not an optimizer's file");
    assert_true(has_weights(&large, "a.weight", before));
    close_model(&small);
    close_model(&large);
}

/* The second and fourth moments tell the two distributions apart. Each bound is over five deviations. */
static void parameters_start_as_asked(void **state)
{
    (void)state;
    enum { COUNT = 40000 };
    static float values[COUNT];
    model m = open_plain();
    for (iso_init init = ISO_UNIFORM; init <= ISO_NORMAL; init++) {
        expect_ok(iso_net_read(
            m.net, iso_net_parameter(m.net, init == ISO_NORMAL ? "n" : "u", ISO_DIMS(COUNT), init, 2),
            values));
        double mean = 0, squares = 0, fourths = 0;
        for (int i = 0; i < COUNT; i++) {
            const double x = values[i] / 2;
            mean += x / COUNT, squares += x * x / COUNT, fourths += x * x * x * x / COUNT;
        }
        assert_true(fabs(mean) < 0.03);
        assert_true(fabs(squares / (init == ISO_NORMAL ? 1 : 1.0 / 3) - 1) < 0.04);
        assert_true(fabs(fourths / (init == ISO_NORMAL ? 3 : 1.0 / 5) - 1) < 0.1);
    }
    close_model(&m);
}

static void schedules_warm_up_and_end(void **state)
{
    (void)state;
    const double linear[] = {0, 0.5, 1, 0.75, 0.5, 0.25, 0, 0};
    for (int step = 1; step <= 8; step++)
        assert_true(iso_schedule_factor(ISO_SCHEDULE_LINEAR, step, 2, 6) == linear[step - 1]);
    assert_true(fabs(iso_schedule_factor(ISO_SCHEDULE_COSINE, 5, 2, 6) - 0.5) < 1e-15);
    assert_true(iso_schedule_factor(ISO_SCHEDULE_CONSTANT, 9, 2, 6) == 1);
}

int main(void)
{
    for (int i = 0; i < EXAMPLES * IN; i++)
        features[i / IN][i % IN] = (float)(iso_hash(i) % 2001) / 1000 - 1, labels[i / IN] = i % CLASSES;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shapes_are_checked_when_building),
        cmocka_unit_test(the_first_error_sticks),
        cmocka_unit_test(bad_formulas_are_refused),
        cmocka_unit_test(functions_are_right_at_the_extremes),
        cmocka_unit_test(bad_batches_are_refused),
        cmocka_unit_test(an_ignored_label_stays_out_of_a_loss_with_a_second_term),
        cmocka_unit_test(an_example_does_not_depend_on_its_company),
        cmocka_unit_test(neither_earlier_plans_nor_the_host_change_a_bit),
        cmocka_unit_test(frozen_parameters_stay),
        cmocka_unit_test(a_step_that_diverges_changes_nothing),
        scratch_test(resuming_changes_no_bit),
        scratch_test(a_file_of_another_net_changes_nothing),
        cmocka_unit_test(parameters_start_as_asked),
        cmocka_unit_test(schedules_warm_up_and_end),
    };
    expect_ok(iso_runtime_open(&(iso_runtime_options){0}, &runtime));
    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    iso_runtime_close(runtime);
    return failed;
}
