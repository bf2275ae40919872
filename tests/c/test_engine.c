/* A request's events depend on the request alone, whatever else the engine does.
 * Usage: [ISOBIT_TEST_BACKEND=cuda] test_engine [pattern of names] */
#include <stdlib.h>
#include <time.h>

#include "arith/random.h"
#include "base/array.h"
#include "isobit/engine.h"
#include "isobit/trainer.h"
#include "models/llama.h"
#include "support/scratch.h"

enum { REQUESTS = 200, CONTEXT = 400, VOCABULARY = 41, STEMS = 3 };

typedef struct {
    int count;
    uint32_t hash;
    iso_finish finish;
} answer;

static iso_runtime *runtime;
static iso_model *model;
static int32_t prompts[REQUESTS][CONTEXT];
static iso_request requests[REQUESTS];
static uint32_t draws;

static int draw(int limit)
{
    return (int)(iso_hash(++draws) % limit);
}

static iso_model *open_model(uint64_t seed, int layers, int rank)
{
    scratch_json(
        "config.json",
        "{'model_type': 'llama', 'vocab_size': %d, 'hidden_size': 64, 'intermediate_size': 96,"
        " 'num_hidden_layers': %d, 'num_attention_heads': 2, 'num_key_value_heads': 1, 'head_dim': 64,"
        " 'eos_token_id': 7, 'initializer_range': 0.08}",
        VOCABULARY, layers);
    iso_model *opened;
    const iso_model_options options = {.init = true, .init_seed = seed, .lora.rank = rank};
    expect_ok(iso_model_open(runtime, scratch_folder(), &options, &opened));
    return opened;
}

static void shape_request(iso_request *r)
{
    static const iso_token_value biases[] = {{3, 0.5f}, {7, -2}};
    r->distribution =
        (iso_distribution){r->distribution.temperature, 9 * draw(2), 0.9f, 0.1f * (float)draw(2)};
    if (draw(2))
        r->penalties = (iso_penalties){draw(2) ? 0.8f : 0, 0.1f * (float)draw(2), -0.01f, biases, draw(3)};
    r->entropy = draw(2);
    r->alternatives = draw(4);
}

/* Prompts start with one of a few stems and repeat themselves, so that prefixes and guesses both hit. */
static void make_requests(void)
{
    for (int r = 0; r < REQUESTS; r++) {
        const int edges[] = {1, 63, 64, 65, 128, CONTEXT - 2, CONTEXT};
        const int length = r < (int)ISO_COUNT(edges) ? edges[r] : 1 + draw(r % 4 ? 140 : CONTEXT);
        const int stem = draw(STEMS), shared = draw(2 * length);
        for (int i = 0; i < length; i++)
            prompts[r][i] =
                (int32_t)(iso_hash(i < shared ? stem * CONTEXT + i : r * 99 + i % 9) % VOCABULARY);
        requests[r] = (iso_request){prompts[r],
                                    length,
                                    draw(r % 8 ? 12 : 90),
                                    {r % 3 ? 0 : 0.7f},
                                    .seed = draw(4),
                                    .choice = draw(2),
                                    .ignore_end = draw(2),
                                    .score_from = draw(4) ? 0 : 1 + draw(length),
                                    .tag = r};
        if (r % 5 < 2)
            shape_request(&requests[r]);
    }
}

static int set_up(void **state)
{
    const iso_runtime_options options = {getenv("ISOBIT_TEST_BACKEND") ? ISO_DEVICE_CUDA : ISO_DEVICE_CPU};
    scratch_setup(state);
    expect_ok(iso_runtime_open(&options, &runtime));
    model = open_model(1, 2, 0);
    draws = 0;
    make_requests();
    return 0;
}

static int tear_down(void **state)
{
    iso_model_close(model);
    iso_runtime_close(runtime);
    return scratch_teardown(state);
}

static bool note(void *answers, const iso_event *event)
{
    answer *a = (answer *)answers + event->tag;
    assert_int_equal(a->finish, ISO_FINISH_NONE);
    const uint32_t words[] = {event->id, event->position, iso_bits(event->logprob),
                              iso_bits(event->shaped_logprob), iso_bits(event->entropy)};
    for (size_t i = 0; i < ISO_COUNT(words); i++)
        a->hash = iso_hash(a->hash) + words[i];
    for (int i = 0; i < event->alternative_count; i++)
        a->hash = iso_hash(a->hash + event->alternatives[i].id) + iso_bits(event->alternatives[i].value);
    a->count++;
    a->finish = event->finish;
    return true;
}

static iso_engine *open_engine(iso_engine_options options)
{
    iso_engine *engine;
    options.context = CONTEXT;
    expect_ok(iso_engine_open(model, &options, &engine));
    return engine;
}

static void answer_alone(int count, answer *answers)
{
    iso_engine *engine = open_engine((iso_engine_options){.no_prefix_reuse = true});
    memset(answers, 0, count * sizeof *answers);
    expect_ok(iso_generate(engine, requests, count, note, answers));
    assert_int_equal(iso_engine_describe(engine).reused_tokens, 0);
    iso_engine_close(engine);
}

static bool step(iso_engine *engine, answer *answers)
{
    const iso_event *events;
    int count;
    expect_ok(iso_engine_step(engine, &events, &count));
    for (int i = 0; i < count; i++)
        note(answers, &events[i]);
    const iso_engine_stats stats = iso_engine_describe(engine);
    return stats.running || stats.waiting;
}

/* Submits in shuffled order at odd moments, and cancels some to submit them again. */
static iso_engine_stats expect_in_a_crowd(iso_engine_options options, int count, const answer *expected)
{
    iso_engine *engine = open_engine(options);
    answer answers[REQUESTS] = {0};
    int order[REQUESTS], submitted = 0;
    for (int i = 0, j; i < count; i++)
        order[i] = i, j = draw(i + 1), order[i] = order[j], order[j] = i;
    for (bool busy = true; busy || submitted < count; busy = step(engine, answers)) {
        for (int n = draw(9); n && submitted < count; n--)
            expect_ok(iso_engine_submit(engine, &requests[order[submitted++]]));
        const int victim = submitted && !draw(3) ? order[draw(submitted)] : -1;
        if (victim >= 0 && !answers[victim].finish) {
            iso_engine_cancel(engine, victim);
            answers[victim] = (answer){0};
            expect_ok(iso_engine_submit(engine, &requests[victim]));
        }
    }
    for (int r = 0; r < count; r++)
        if (memcmp(&answers[r], &expected[r], sizeof *answers) != 0)
            fail_msg("request %d differs at %d sequences with %d draft tokens", r, options.sequences,
                     options.draft_tokens);
    const iso_engine_stats stats = iso_engine_describe(engine);
    assert_int_equal(stats.cache_tokens_in_use, 0);
    iso_engine_close(engine);
    return stats;
}

static void company_changes_nothing(void **state)
{
    (void)state;
    answer expected[REQUESTS];
    answer_alone(REQUESTS, expected);
    const int crowds[] = {1, 8, 32};
    for (int i = 0; i < 6; i++) {
        const iso_engine_options options = {.sequences = crowds[i / 2],
                                            .draft_tokens = i % 2 * ISO_MAX_DRAFT};
        const iso_engine_stats stats = expect_in_a_crowd(options, REQUESTS, expected);
        assert_true(stats.reused_tokens > 0);
        assert_true(i % 2 ? stats.accepted_tokens > 0 : !stats.drafted_tokens);
        assert_true(stats.accepted_tokens < stats.drafted_tokens || !stats.drafted_tokens);
    }
}

static void a_head_in_parts_changes_nothing(void **state)
{
    (void)state;
    enum { COUNT = 24 };
    answer expected[COUNT], found[COUNT] = {0};
    for (int r = 0; r < COUNT; r++)
        requests[r].score_from = 1, requests[r].max_tokens = 0;
    answer_alone(COUNT, expected);
    runtime->backend->tuning.head_rows = ISO_BLOCK;
    iso_engine *engine = open_engine((iso_engine_options){.sequences = 8});
    expect_ok(iso_generate(engine, requests, COUNT, note, found));
    iso_engine_close(engine);
    assert_memory_equal(found, expected, sizeof found);
}

static size_t pretended_bytes;

static size_t pretend_free_bytes(iso_backend *backend)
{
    (void)backend;
    return pretended_bytes;
}

static void the_packs_of_trained_weights_count_as_memory(void **state)
{
    (void)state;
    const iso_view cache = iso_cache_shape(model, ISO_CEIL_DIV(CONTEXT, ISO_RUN));
    expect_ok(iso_model_thaw(model));
    expect_ok(iso_model_load(model));
    pretended_bytes = model->config.layers * runtime->backend->view_bytes(&cache);
    runtime->backend->free_bytes = pretend_free_bytes;
    iso_engine *engine;
    assert_int_equal(iso_engine_open(model, &(iso_engine_options){CONTEXT}, &engine), ISO_NO_MEMORY);
    expect_ok(iso_model_prepare_inference(model));
    iso_engine_close(open_engine((iso_engine_options){0}));
}

static void a_full_cache_changes_nothing(void **state)
{
    (void)state;
    enum { COUNT = 30 };
    answer expected[COUNT];
    for (int r = 0; r < COUNT; r++)
        requests[r].max_tokens = 150, requests[r].ignore_end = true;
    answer_alone(COUNT, expected);
    const iso_engine_options options = {.sequences = 8, .cache_tokens = CONTEXT + 64, .draft_tokens = 5};
    assert_true(expect_in_a_crowd(options, COUNT, expected).preemptions > 0);
}

static void a_draft_model_changes_nothing(void **state)
{
    (void)state;
    enum { COUNT = 60 };
    answer expected[COUNT];
    answer_alone(COUNT, expected);
    iso_model *twin = open_model(1, 2, 0), *stranger = open_model(2, 1, 0);
    iso_engine_options options = {.sequences = 4, .draft_tokens = 6, .draft = stranger};
    iso_engine_stats stats = expect_in_a_crowd(options, COUNT, expected);
    assert_true(stats.accepted_tokens < stats.drafted_tokens / 2);
    /* A twin is always right, but for the guesses that follow an end token. */
    for (int r = 0; r < COUNT; r++)
        requests[r].ignore_end = true;
    answer_alone(COUNT, expected);
    options.draft = twin;
    stats = expect_in_a_crowd(options, COUNT, expected);
    assert_true(stats.drafted_tokens > COUNT);
    assert_int_equal(stats.accepted_tokens, stats.drafted_tokens);
    iso_model_close(twin);
    iso_model_close(stranger);
}

static void choices_share_their_prompt(void **state)
{
    (void)state;
    enum { CHOICES = 8 };
    for (int r = 0; r < CHOICES; r++)
        requests[r] = (iso_request){prompts[5], 200, 20, {1}, .choice = r, .ignore_end = true};
    answer expected[CHOICES], answers[CHOICES] = {0};
    answer_alone(CHOICES, expected);
    iso_engine *engine = open_engine((iso_engine_options){.sequences = CHOICES});
    expect_ok(iso_generate(engine, requests, CHOICES, note, answers));
    assert_memory_equal(answers, expected, sizeof answers);
    assert_int_not_equal(answers[0].hash, answers[1].hash);
    assert_int_equal(iso_engine_describe(engine).reused_tokens, (CHOICES - 1) * 192);
    assert_int_equal(iso_engine_describe(engine).passes, 20);
    iso_engine_close(engine);
}

/* The engine is opened first, and has met the same prompts before the update. */
static void expect_update_to_reach_the_engine(bool adapted)
{
    enum { COUNT = 24 };
    answer before[COUNT] = {0}, after[COUNT] = {0}, expected[COUNT];
    iso_engine *engine = open_engine((iso_engine_options){.sequences = 8});
    expect_ok(iso_generate(engine, requests, COUNT, note, before));

    iso_trainer *trainer;
    iso_step_result result;
    const iso_trainer_options options = {128, 1, .beta1 = 0.9, .beta2 = 0.99, .epsilon = 1e-8};
    const iso_document document = {.ids = prompts[4], .length = 128};
    expect_ok(iso_trainer_open(model, &options, &trainer));
    for (int update = 1; update <= 2; update++) {
        float scores[127];
        expect_ok(iso_score(engine, &(iso_scored){document.ids, 128, scores}, 1));
        expect_ok(iso_trainer_step(trainer, &document, 1, update, 1e-2, &result));
        assert_memory_equal(result.logprobs, scores, sizeof scores);
    }
    iso_trainer_close(trainer);

    for (int r = 0; r < COUNT; r++)
        requests[r].without_adapter = adapted && r % 3 == 1;
    expect_ok(iso_generate(engine, requests, COUNT, note, after));
    iso_engine_close(engine);
    answer_alone(COUNT, expected);
    assert_memory_equal(after, expected, sizeof after);
    for (int r = 0; r < COUNT; r++)
        if (after[r].count > 1)
            assert_int_equal(after[r].hash == before[r].hash, requests[r].without_adapter);
}

static void an_update_clears_the_cache(void **state)
{
    (void)state;
    expect_update_to_reach_the_engine(false);
}

static void the_adapter_switches_off(void **state)
{
    (void)state;
    iso_model_close(model);
    model = open_model(1, 2, 4);
    expect_update_to_reach_the_engine(true);
}

static void bad_requests_are_refused(void **state)
{
    (void)state;
    iso_engine *engine = open_engine((iso_engine_options){0});
    const int32_t unknown = VOCABULARY;
    const iso_request bad[] = {
        {prompts[0], 0, 1},
        {prompts[0], CONTEXT + 1, 1},
        {&unknown, 1, 1},
        {prompts[0], 1, -1},
        {prompts[0], 1, 1, {-1}},
        {prompts[0], 1, 1, .score_from = 2},
        {prompts[0], 1, 1, .without_adapter = true},
    };
    for (size_t i = 0; i < ISO_COUNT(bad); i++)
        assert_int_equal(iso_engine_submit(engine, &bad[i]), ISO_INVALID);
    assert_int_equal(iso_engine_describe(engine).waiting, 0);
    expect_ok(iso_engine_submit(engine, &requests[0]));
    assert_int_equal(iso_generate(engine, requests, 1, note, NULL), ISO_INVALID);
    iso_engine_close(engine);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

static void cancelling_costs_no_more_in_a_long_queue(void **state)
{
    (void)state;
    enum { WAITING = 50000 };
    iso_engine *engine = open_engine((iso_engine_options){CONTEXT});
    const clock_t start = clock();
    for (uint64_t i = 0; i < WAITING; i++)
        expect_ok(iso_engine_submit(engine, &(iso_request){prompts[0], 1, 1, .tag = i << 16}));
    const clock_t submitting = clock() - start;
    for (uint64_t i = 0; i < WAITING; i++)
        iso_engine_cancel(engine, i << 16);
    assert_true(clock() - start < 50 * submitting + CLOCKS_PER_SEC / 2);
    assert_int_equal(iso_engine_describe(engine).waiting, 0);
    iso_engine_close(engine);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {

        TEST(company_changes_nothing),
        TEST(a_head_in_parts_changes_nothing),
        TEST(the_packs_of_trained_weights_count_as_memory),
        TEST(a_full_cache_changes_nothing),
        TEST(a_draft_model_changes_nothing),
        TEST(choices_share_their_prompt),
        TEST(an_update_clears_the_cache),
        TEST(the_adapter_switches_off),
        TEST(bad_requests_are_refused),
        TEST(cancelling_costs_no_more_in_a_long_queue),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
