/* What the reference makes of a distribution's settings: kept sets, gradients and refusals. */
#include "formats/config.h"
#include "infer/chooser.h"
#include "ops/ops.h"
#include "support/scratch.h"

enum { COUNT = 8 };

static const float logits[COUNT] = {1, 3, -2, 2, 2, 0.5f, -40, 0};

typedef struct {
    float log_prob, own, gradient[COUNT];
} scored;

static scored score(const float *row, iso_distribution distribution, int32_t id, float weight)
{
    iso_runtime *runtime;
    expect_ok(iso_runtime_open(&(iso_runtime_options){.device = ISO_DEVICE_CPU, .isa = ISO_ISA_REFERENCE},
                               &runtime));
    iso_plan plan = {0};
    iso_graph *g = &plan.graph;
    iso_tensor *x = iso_input(g, ISO_F32, NULL, 1, COUNT), *ids = iso_input(g, ISO_I32, NULL, 1, 1);
    iso_tensor *weights = iso_input(g, ISO_F32, NULL, 1, 1), *shapings = iso_shaping_input(g, x);
    x->needs_grad = true;
    iso_tensor *own = iso_log_prob(g, x, ids, NULL),
               *y = iso_shaped_log_prob(g, x, ids, shapings, weights, NULL);
    iso_backward(g, 0);
    own->storage = y->storage = x->grad->storage = ISO_OUTPUT;
    expect_ok(iso_plan_make(&plan, runtime));
    expect_ok(iso_plan_load(&plan, NULL));
    memcpy(iso_plan_host(&plan, x), row, sizeof logits);
    *(int32_t *)iso_plan_host(&plan, ids) = id;
    *(float *)iso_plan_host(&plan, weights) = weight;
    *(iso_shaping *)iso_plan_host(&plan, shapings) = iso_shaping_of(distribution, COUNT, false);
    expect_ok(iso_plan_run(&plan, ISO_LAST_PART));
    scored result = {*(float *)iso_plan_host(&plan, y), *(float *)iso_plan_host(&plan, own)};
    memcpy(result.gradient, iso_plan_host(&plan, x->grad), sizeof logits);
    iso_plan_free(&plan);
    iso_runtime_close(runtime);
    return result;
}

static void the_kept_set_has_a_softmax_of_its_own(void **state)
{
    (void)state;
    static const struct {
        iso_distribution d;
        float least;
    } cases[] = {
        {{0.7f}, -INFINITY},   {{1, 1}, 3},
        {{1, 2}, 2},           {{2, 4}, 1},
        {{1, 0, 0.4f}, 3},     {{1, 0, 0.55f}, 2},
        {{1, 0, 0.9f}, 1},     {{1, 3, 0.55f}, 3},
        {{1, 0, 0, 0.13f}, 1}, {{0.5f, 0, 0, 0.13f}, 2},
        {{1, 0, 0, 1}, 3},
    };
    for (size_t n = 0; n < ISO_COUNT(cases); n++) {
        const double temperature = cases[n].d.temperature, weight = -0.75;
        double terms[COUNT], sum = 0;
        for (int i = 0; i < COUNT; i++)
            sum += terms[i] = logits[i] >= cases[n].least ? exp(logits[i] / temperature) : 0;
        for (int id = 0; id < COUNT; id++) {
            const bool kept = terms[id] > 0;
            const scored s = score(logits, cases[n].d, id, kept ? (float)weight : NAN);
            assert_true(kept ? fabs(s.log_prob - log(terms[id] / sum)) < 1e-5 : s.log_prob == -INFINITY);
            for (int i = 0; i < COUNT; i++) {
                const double slope = (terms[i] / sum - (i == id)) * weight / temperature;
                assert_true(kept && terms[i] > 0 ? fabs(s.gradient[i] - slope) < 1e-6 : s.gradient[i] == 0);
            }
        }
    }
}

static void settings_that_change_nothing_give_the_models_bits(void **state)
{
    (void)state;
    const scored plain = score(logits, (iso_distribution){1}, 5, 0.3f);
    assert_int_equal(iso_bits(plain.log_prob), iso_bits(plain.own));
    const iso_distribution neutral[] = {{0, 1, 0.5f, 0.5f}, {1, COUNT, 1}};
    for (size_t n = 0; n < ISO_COUNT(neutral); n++) {
        const scored s = score(logits, neutral[n], 5, 0.3f);
        assert_memory_equal(&s, &plain, sizeof s);
    }
}

static void truncation_hides_no_nan(void **state)
{
    (void)state;
    const float damaged[COUNT] = {1, 3, NAN};
    for (int id = 0; id < 2; id++) {
        const scored s = score(damaged, (iso_distribution){0.7f, 1}, id, 1);
        assert_true(isnan(s.log_prob) && isnan(s.gradient[0]));
    }
}

static void bad_settings_are_refused_by_name(void **state)
{
    (void)state;
    static const iso_token_value biases[] = {{1, 1}, {1, 2}, {COUNT, 1}, {-1, 1}, {0, -INFINITY}};
    static const struct {
        const char *fragment;
        iso_request request;
    } cases[] = {
        {"temperature", {.distribution = {NAN}}},
        {"temperature", {.distribution = {INFINITY}}},
        {"top_k", {.distribution = {1, -1}}},
        {"top_p", {.distribution = {1, 0, 1.1f}}},
        {"min_p", {.distribution = {0, 0, 0, NAN}}},
        {"repetition", {.penalties = {-1}}},
        {"presence", {.penalties = {0, NAN}}},
        {"frequency", {.penalties = {0, 0, INFINITY}}},
        {"two logit biases", {.penalties = {.biases = biases, 2}}},
        {"token 8", {.penalties = {.biases = biases + 2, 1}}},
        {"token -1", {.penalties = {.biases = biases + 3, 1}}},
        {"a logit bias is -inf", {.penalties = {.biases = biases + 4, 1}}},
        {"1025 logit biases", {.penalties = {.biases = biases, ISO_MAX_BIASES + 1}}},
        {"NULL", {.penalties = {.bias_count = 1}}},
        {"alternatives", {.alternatives = ISO_MAX_ALTERNATIVES + 1}},
    };
    for (size_t n = 0; n < ISO_COUNT(cases); n++)
        expect_refusal(iso_check_sampling(&cases[n].request, COUNT), cases[n].fragment);
}

static iso_status read_defaults(const char *settings, iso_sampling_defaults *d)
{
    scratch_json("generation_config.json", "\xef\xbb\xbf{%s}\r\n", settings);
    return iso_generation_read(scratch_folder(), d);
}

static void defaults_come_from_the_generation_config(void **state)
{
    (void)state;
    iso_sampling_defaults d;
    expect_ok(read_defaults("'do_sample': true, 'temperature': 0.6, 'top_p': 0.9, 'max_length': 4096", &d));
    assert_memory_equal(&d.distribution, (&(iso_distribution){0.6f, 50, 0.9f}), sizeof d.distribution);
    assert_true(d.max_length == 4096 && !d.max_tokens && d.penalties.repetition == 0);
    expect_ok(read_defaults(
        "'temperature': 0.6, 'typical_p': 0.5, 'num_beams': 1, 'bad_words_ids': null,"
        " 'suppress_tokens': [], 'repetition_penalty': 1.05, 'max_new_tokens': 7, 'max_length': 9",
        &d));
    assert_memory_equal(&d.distribution, &(iso_distribution){0}, sizeof d.distribution);
    assert_true(d.max_tokens == 7 && !d.max_length && d.penalties.repetition == 1.05f);
    expect_refusal(read_defaults("'num_beams': 4", &d),
                   "generation_config.json: \"num_beams\" is not implemented");
    expect_refusal(read_defaults("'forced_eos_token_id': 0", &d), "forced_eos_token_id");
    expect_refusal(read_defaults("'do_sample': true, 'typical_p': 0.5", &d), "typical_p");
    expect_refusal(read_defaults("'do_sample': true, 'top_p': 2", &d), "top_p");
    expect_refusal(read_defaults("'do_sample': 'yes'", &d), "do_sample");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_kept_set_has_a_softmax_of_its_own),
        cmocka_unit_test(settings_that_change_nothing_give_the_models_bits),
        cmocka_unit_test(truncation_hides_no_nan),
        cmocka_unit_test(bad_settings_are_refused_by_name),
        scratch_test(defaults_come_from_the_generation_config),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
