/* A helper changes no bit, at any share and whatever its faults.
 * Usage: [ISOBIT_TEST_BACKEND=cuda] test_helper [pattern of names] */
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "arith/random.h"
#include "backends/cpu/cpu.h"
#include "isobit/engine.h"
#include "isobit/trainer.h"
#include "runtime/runtime.h"
#include "support/scratch.h"

enum { TOKENS = 150, VOCABULARY = 50, TRIAL_PRODUCTS = 2 };

/* PoCL's compiler puts its own signal stack in place of the one that the sanitizer frees. */
__attribute__((visibility("default"))) const char *__asan_default_options(void) /* NOLINT */
{
    return "use_sigaltstack=0";
}

typedef enum {
    NO_FAULT,
    ROUNDS_TWICE,
    ONE_BAD_COLUMN,
    ONE_BAD_ROW,
    STALE_ANSWER,
    FAILS_ONCE,
    VANISHES,
    HANGS,
    IS_SLOW
} fault_kind;

/* The mock device's fault starts with its product number `from`. */
static struct {
    fault_kind kind;
    int from, products;
    atomic_int weights;
    sem_t released, closed;
} fault;

static bool mock_reserve(iso_helper_device *device, size_t in_bytes, size_t out_bytes)
{
    free(device->in), free(device->out);
    device->in = malloc(in_bytes), device->out = calloc(1, out_bytes);
    return device->in && device->out;
}

static void *stored[64]; /* a device frees what it still holds when it closes */

static bool mock_store(iso_helper_device *device, size_t bytes, void **weight)
{
    void **slot = stored;
    while (*slot)
        slot++;
    *slot = malloc(bytes);
    memcpy(*slot, device->in, bytes);
    *weight = slot;
    fault.weights++;
    return true;
}

static void mock_drop(iso_helper_device *device, void *weight)
{
    (void)device;
    free(*(void **)weight);
    *(void **)weight = NULL;
    fault.weights--;
}

static int32_t dot(const char *a, const char *b, int words)
{
    int32_t sum = 0;
    for (int k = 0; words == 32 && k < 128; k++)
        sum += ((const int8_t *)a)[k] * ((const int8_t *)b)[k];
    for (int k = 0; words == 64 && k < 128; k++)
        sum += ((const int16_t *)a)[k] * ((const int16_t *)b)[k];
    return sum;
}

static bool mock_multiply(iso_helper_device *device, void *weight, iso_helper_shape s)
{
    const fault_kind kind = fault.products++ < fault.from ? NO_FAULT : fault.kind;
    if (kind == HANGS)
        sem_wait(&fault.released);
    if (kind == IS_SLOW)
        usleep(20000);
    if (kind == VANISHES || (kind == FAILS_ONCE && fault.products == fault.from + 1))
        return false;
    const char *x = device->in, *w = *(void **)weight;
    const float *scales = (const float *)device->in + iso_helper_word_count(s, s.rows);
    for (int i = 0; kind != STALE_ANSWER && i < s.rows; i++)
        for (int j = 0; j < s.cols; j++) {
            float c = 0;
            for (size_t n = 0; n < (size_t)s.blocks; n++) {
                const float part = (float)dot(x + (n * s.rows + i) * s.words * 4,
                                              w + (n * s.cols + j) * s.words * 4, s.words);
                c = kind == ROUNDS_TWICE ? part * scales[n * s.rows + i] + c
                                         : fmaf(part, scales[n * s.rows + i], c);
            }
            const bool bad = (kind == ONE_BAD_COLUMN && j == 7) || (kind == ONE_BAD_ROW && i == TOKENS - 2);
            device->out[i * s.cols + j] = bad ? c * 1.000001f : c;
        }
    return true;
}

static void mock_close(iso_helper_device *device)
{
    for (size_t i = 0; i < ISO_COUNT(stored); i++)
        free(stored[i]), stored[i] = NULL;
    free(device->in), free(device->out), free(device);
    sem_post(&fault.closed);
}

static iso_helper_device *mock_open(int index, char *reason, size_t reason_size)
{
    (void)index;
    iso_helper_device *device = malloc(sizeof *device);
    snprintf(reason, reason_size, "out of memory");
    if (device)
        *device = (iso_helper_device){
            "mock", 1 << 30, .reserve = mock_reserve, mock_store, mock_drop, mock_multiply, mock_close};
    return device;
}

typedef struct {
    float logprobs[TOKENS - 1];
    iso_helper_report report;
} outcome;

/* Widths that end inside a tile, biases, and an adapter that a step has moved from zero. */
static outcome score_on(iso_runtime *runtime, iso_math math, int rank, int length)
{
    scratch_json("config.json",
                 "{'model_type': 'qwen2', 'vocab_size': %d, 'hidden_size': 200, 'intermediate_size': 300,"
                 " 'num_hidden_layers': 2, 'num_attention_heads': 5, 'num_key_value_heads': 1,"
                 " 'initializer_range': 0.1}",
                 VOCABULARY);
    int32_t ids[TOKENS];
    for (int i = 0; i < TOKENS; i++)
        ids[i] = (int32_t)(iso_hash(i + 1) % VOCABULARY);
    iso_model *model;
    iso_engine *engine;
    expect_ok(iso_model_open(runtime, scratch_folder(), &(iso_model_options){math, true, .lora.rank = rank},
                             &model));
    expect_ok(iso_engine_open(model, &(iso_engine_options){TOKENS}, &engine));
    if (rank) {
        iso_trainer *trainer;
        iso_step_result result;
        expect_ok(iso_trainer_open(model, &(iso_trainer_options){TOKENS, 1, .epsilon = 1e-8}, &trainer));
        expect_ok(
            iso_trainer_step(trainer, &(iso_document){.ids = ids, .length = TOKENS}, 1, 1, 0.01, &result));
        iso_trainer_close(trainer);
    }
    outcome o = {0};
    expect_ok(iso_score(engine, &(iso_scored){ids, length, o.logprobs}, 1));
    o.report = iso_runtime_helper(runtime);
    iso_engine_close(engine);
    iso_model_close(model);
    assert_int_equal(iso_runtime_helper(runtime).bytes, 0);
    iso_runtime_close(runtime);
    return o;
}

static iso_helper_report expect_same_bits(iso_runtime *helped, iso_math math, int rank, int length)
{
    iso_runtime *alone;
    expect_ok(iso_runtime_open(&(iso_runtime_options){ISO_DEVICE_CPU}, &alone));
    const outcome expected = score_on(alone, math, rank, length), got = score_on(helped, math, rank, length);
    assert_memory_equal(got.logprobs, expected.logprobs, sizeof got.logprobs);
    return got.report;
}

static void every_share_gives_the_same_bits(void **state)
{
    (void)state;
    const int lengths[] = {99, 65, 129, TOKENS, 130}; /* the CPU shares out one band of rows in its own way */
    const double shares[] = {0.2, 0.5, 0.7, 1};
    iso_runtime_options options = {.helper =
                                       getenv("ISOBIT_TEST_BACKEND") ? ISO_HELPER_CUDA : ISO_HELPER_OPENCL};
    for (size_t i = 0; i < 2 * ISO_COUNT(shares); i++) {
        iso_runtime *runtime;
        options.helper_share = shares[i / 2], options.threads = 2 + (int)i % 3;
        const iso_status status = iso_runtime_open(&options, &runtime);
        if (status == ISO_DEVICE && options.helper == ISO_HELPER_OPENCL &&
            !strstr(iso_error_message(), "compile"))
            skip();
        expect_ok(status);
        const iso_helper_report report =
            expect_same_bits(runtime, i % 2 ? ISO_MATH_X8 : ISO_MATH_X16, i % 3 ? 0 : 4, lengths[i % 5]);
        assert_null(report.trouble);
        assert_true(report.products > 0 && !report.redone);
    }
}

static iso_helper_report with_mock(fault_kind kind, int from, double share, size_t memory)
{
    fault.kind = kind, fault.from = from, fault.products = 0, fault.weights = 0;
    sem_init(&fault.released, 0, 0), sem_init(&fault.closed, 0, 0);
    setenv("XDG_CACHE_HOME", scratch_folder(), 1);
    iso_runtime *runtime;
    expect_ok(iso_runtime_open(&(iso_runtime_options){ISO_DEVICE_CPU}, &runtime));
    const iso_helper_settings settings = {mock_open, 0, share, memory, kind == HANGS ? 1 : 60};
    const iso_status status = iso_cpu_add_helper(runtime->backend, &settings, &runtime->helper);
    if (status == ISO_UNSUPPORTED)
        skip();
    expect_ok(status);
    const iso_helper_report report = expect_same_bits(runtime, ISO_MATH_X16, 0, TOKENS);
    sem_post(&fault.released);
    sem_wait(&fault.closed);
    assert_true(kind == HANGS || !fault.weights);
    return report;
}

static void a_systematic_error_fails_the_start_up_test(void **state)
{
    (void)state;
    const iso_helper_report report = with_mock(ROUNDS_TWICE, 0, 0.5, 0);
    assert_string_equal(report.trouble, "it failed the start-up test");
    assert_int_equal(report.products + report.redone + report.bytes, 0);
}

static void a_later_error_is_caught_in_its_first_answer(void **state)
{
    (void)state;
    for (fault_kind kind = ROUNDS_TWICE; kind <= STALE_ANSWER; kind++) {
        const iso_helper_report report = with_mock(kind, TRIAL_PRODUCTS + 2 + (int)kind, 0.6, 0);
        assert_string_equal(report.trouble, "it gave a wrong answer");
        assert_int_equal(report.products, 2 + kind);
        assert_int_equal(report.redone, 1);
    }
}

static void failures_are_forgiven_twice(void **state)
{
    (void)state;
    iso_helper_report report = with_mock(FAILS_ONCE, TRIAL_PRODUCTS + 1, 1, 0);
    assert_true(!report.trouble && report.products == 7 && report.redone == 1);
    report = with_mock(VANISHES, TRIAL_PRODUCTS + 1, 1, 0);
    assert_string_equal(report.trouble, "it kept failing");
    assert_true(report.products == 1 && report.redone == 3);
}

static void a_hung_helper_is_left_behind(void **state)
{
    (void)state;
    const iso_helper_report report = with_mock(HANGS, TRIAL_PRODUCTS + 1, 0.5, 0);
    assert_string_equal(report.trouble, "it stopped answering");
    assert_true(report.products == 1 && report.redone == 1);
}

static void memory_caps_the_share(void **state)
{
    (void)state;
    const size_t all = with_mock(NO_FAULT, 0, 1, 0).bytes;
    const iso_helper_report report = with_mock(NO_FAULT, 0, 1, all / 3);
    assert_in_range(report.bytes, all / 4, all / 3);
    assert_true(report.products >= 4);
}

static void a_slow_helper_gets_nothing_and_is_measured_once(void **state)
{
    (void)state;
    assert_int_equal(with_mock(IS_SLOW, TRIAL_PRODUCTS, 0, 0).bytes, 0);
    assert_true(fault.products > TRIAL_PRODUCTS);
    assert_int_equal(with_mock(IS_SLOW, TRIAL_PRODUCTS, 0, 0).bytes, 0);
    assert_int_equal(fault.products, TRIAL_PRODUCTS);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, scratch_setup, scratch_teardown)

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        TEST(every_share_gives_the_same_bits),
        TEST(a_systematic_error_fails_the_start_up_test),
        TEST(a_later_error_is_caught_in_its_first_answer),
        TEST(failures_are_forgiven_twice),
        TEST(a_hung_helper_is_left_behind),
        TEST(memory_caps_the_share),
        TEST(a_slow_helper_gets_nothing_and_is_measured_once),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
