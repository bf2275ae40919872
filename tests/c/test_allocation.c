/* Any allocation may fail. The call then gives an error, or else the right result. The sanitizer's run of
 * this test also shows that nothing leaks. The linker sends the library's allocations here. */
#include "support/scratch.h"

#include <execinfo.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "arith/random.h"
#include "base/array.h"
#include "base/output.h"
#include "isobit/engine.h"
#include "isobit/layers.h"
#include "isobit/optimizer.h"
#include "isobit/train.h"
#include "run/files.h"

enum { SITE_FRAMES = 5, SITE_SLOTS = 1 << 16 };

/* A first run lists the allocations that have callers not seen before, and later runs fail one of those each.
 */
static struct {
    bool listing;
    long count, failing;
    bool seen[SITE_SLOTS];
    long firsts[SITE_SLOTS];
    int site_count;
} heap;

static bool fails(void)
{
    heap.count++;
    if (heap.listing) {
        void *frames[SITE_FRAMES];
        uint32_t site = 0;
        for (int i = backtrace(frames, SITE_FRAMES); i-- > 0;)
            site = iso_hash(site + (uint32_t)(uintptr_t)frames[i]);
        if (!heap.seen[site % SITE_SLOTS])
            heap.seen[site % SITE_SLOTS] = true, heap.firsts[heap.site_count++] = heap.count;
    }
    if (heap.count == heap.failing)
        errno = ENOMEM;
    return heap.count == heap.failing;
}

/* NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp, bugprone-macro-parentheses) */
#define WRAP(type, name, failure, parameters, arguments)    \
    type __real_##name parameters;                          \
    type __wrap_##name parameters                           \
    {                                                       \
        return fails() ? failure : __real_##name arguments; \
    }

WRAP(void *, malloc, NULL, (size_t size), (size))
WRAP(void *, calloc, NULL, (size_t count, size_t size), (count, size))
WRAP(void *, realloc, NULL, (void *old, size_t size), (old, size))
WRAP(void *, aligned_alloc, NULL, (size_t alignment, size_t size), (alignment, size))
WRAP(char *, strdup, NULL, (const char *text), (text))
WRAP(FILE *, open_memstream, NULL, (char **text, size_t *size), (text, size))
WRAP(void *, mmap, MAP_FAILED, (void *at, size_t size, int access, int flags, int file, off_t offset),
     (at, size, access, flags, file, offset))

/* Flushing to disk would take most of the time, and no crash is staged here. */
int __wrap_fsync(int file)
{
    (void)file;
    return 0;
}
/* NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp, bugprone-macro-parentheses) */

/* A job gives a hash of its result. */
typedef iso_status job(iso_runtime *runtime, uint32_t *result);

static void mix(uint32_t *hash, const void *data, size_t size)
{
    for (size_t i = 0; i < size; i++)
        *hash = iso_hash(*hash + ((const unsigned char *)data)[i] + 1);
}

static iso_status run_failing(job *run, long failing, uint32_t *result)
{
    iso_stage_discard(scratch_path("run"));
    heap.count = 0, heap.failing = failing;
    iso_runtime *runtime = NULL;
    iso_status status = iso_runtime_open(&(iso_runtime_options){ISO_DEVICE_CPU, .threads = 1}, &runtime);
    if (!status)
        status = run(runtime, result);
    iso_runtime_close(runtime);
    heap.failing = 0;
    return status;
}

static void expect_to_survive(job *run)
{
    uint32_t expected = 0;
    expect_ok(run_failing(run, 0, &(uint32_t){0})); /* does what happens only once */
    heap.site_count = 0, heap.listing = true;
    const iso_status listed = run_failing(run, 0, &expected);
    heap.listing = false;
    expect_ok(listed);
    int errors = 0;
    for (int i = 0; i < heap.site_count; i++) {
        uint32_t result = 0;
        const iso_status status = run_failing(run, heap.firsts[i], &result);
        if (!status && result != expected)
            fail_msg("when allocation %ld fails, the result is wrong and no error says so", heap.firsts[i]);
        errors += status != ISO_OK;
    }
    assert_true(errors > 0);
    print_message("%d places failed, and %d gave an error\n", heap.site_count, errors);
}

static void write_model(void)
{
    expect_ok(iso_copy_file("examples/demo/model/tokenizer.json", scratch_path("tokenizer.json")));
    expect_ok(
        iso_copy_file("examples/demo/model/tokenizer_config.json", scratch_path("tokenizer_config.json")));
    expect_ok(iso_copy_file("tests/python/templates/thinking.jinja", scratch_path("chat_template.jinja")));
    scratch_json("config.json", "{'model_type': 'qwen3', 'vocab_size': 512, 'hidden_size': 16, 'head_dim': 8,"
                                " 'intermediate_size': 16, 'num_hidden_layers': 1, 'num_attention_heads': 2,"
                                " 'num_key_value_heads': 1, 'tie_word_embeddings': true}");
}

static iso_status read_data(iso_runtime *runtime, uint32_t *result)
{
    (void)runtime;
    const char *const files[] = {"chats.jsonl", "rows.json", "rows.csv", "text.txt"};
    iso_tokenizer *tokenizer;
    ISO_TRY(iso_tokenizer_open(scratch_folder(), &tokenizer));
    iso_status status = ISO_OK;
    for (size_t i = 0; !status && i < ISO_COUNT(files); i++) {
        const iso_data_options options = {scratch_path(files[i]), .seq_len = 99,
                                          .model_folder = scratch_folder(), .threads = 1};
        iso_data *data;
        if (!(status = iso_data_open(&options, tokenizer, &data))) {
            mix(result, iso_data_statistics(data)->examples_sha256, ISO_SHA256_HEX);
            iso_data_close(data);
        }
    }
    iso_tokenizer_close(tokenizer);
    return status;
}

static void reading_data(void **state)
{
    (void)state;
    write_model();
    scratch_json(
        "chats.jsonl",
        "{'messages': [{'role': 'user', 'content': 'Hi'}, {'role': 'assistant', 'content': 'Yes'}]}\n");
    scratch_json("rows.json", "[{'prompt': 'a', 'chosen': 'b', 'rejected': 'c'}]");
    scratch_json("rows.csv", "prompt,completion\nThe otter,swam\n");
    scratch_json("text.txt", "One cold day.\n");
    expect_to_survive(read_data);
}

static iso_status train_and_replay(iso_runtime *runtime, uint32_t *result)
{
    char run[PATH_MAX];
    snprintf(run, sizeof run, "%s", scratch_path("run"));
    const char *const values[][2] = {{"model", scratch_folder()},
                                     {"data", scratch_path("rows.jsonl")},
                                     {"out", run},
                                     {"init", "true"},
                                     {"steps", "2"},
                                     {"batch_size", "1"},
                                     {"seq_len", "8"},
                                     {"eval_split", "1"},
                                     {"save_every", "1"}};
    iso_settings *settings;
    ISO_TRY(iso_settings_open(&settings));
    iso_status status = ISO_OK;
    for (size_t i = 0; !status && i < ISO_COUNT(values); i++)
        status = iso_settings_set(settings, values[i][0], values[i][1]);
    iso_train_result trained;
    if (!status)
        status = iso_train(runtime, settings, NULL, &trained);
    iso_settings_close(settings);
    ISO_TRY(status);
    mix(result, trained.sha256, sizeof trained.sha256);
    ISO_TRY(iso_verify(runtime, run, &(iso_verify_options){.from = 2}, NULL, &(iso_verify_result){0}));
    char digest[ISO_SHA256_HEX];
    ISO_TRY(iso_sha256_file(scratch_path("run/run.json"), digest));
    mix(result, digest, sizeof digest);
    ISO_TRY(iso_report(run, scratch_path("report.html")));
    iso_diff_result difference;
    ISO_TRY(iso_diff(run, "tests/fixtures/run-format-1/run", &difference));
    mix(result, difference.text, strlen(difference.text));
    free(difference.text);
    return ISO_OK;
}

static void training(void **state)
{
    (void)state;
    scratch_json("config.json",
                 "{'model_type': 'llama', 'vocab_size': 8, 'hidden_size': 8, 'intermediate_size': 8,"
                 " 'num_hidden_layers': 1, 'num_attention_heads': 1}");
    scratch_json("rows.jsonl", "{'input_ids': [1, 2, 3]}\n{'input_ids': [4, 5]}\n{'input_ids': [6, 7]}\n");
    expect_to_survive(train_and_replay);
}

static bool mix_event(void *result, const iso_event *event)
{
    mix(result, &event->logprob, sizeof event->logprob);
    return true;
}

static iso_status generate(iso_runtime *runtime, uint32_t *result)
{
    const int32_t prompt[70] = {1, 2, 3};
    const iso_request requests[] = {{prompt, 70, 3, {0.7f, .top_p = 0.9f}, .ignore_end = true},
                                    {prompt, 66, 2, .score_from = 65, .without_adapter = true}};
    iso_model *model;
    iso_engine *engine = NULL;
    ISO_TRY(iso_model_open(runtime, scratch_folder(), &(iso_model_options){.init = true, .lora.rank = 2},
                           &model));
    iso_status status = iso_engine_open(model, &(iso_engine_options){99, 2, .draft_tokens = 2}, &engine);
    if (!status)
        status = iso_generate(engine, requests, ISO_COUNT(requests), mix_event, result);
    iso_engine_close(engine);
    iso_model_close(model);
    return status;
}

static void generating(void **state)
{
    (void)state;
    write_model();
    expect_to_survive(generate);
}

static iso_status train_net(iso_runtime *runtime, uint32_t *result)
{
    iso_net *net;
    ISO_TRY(iso_net_open(runtime, ISO_MATH_X16, 0, &net));
    iso_var *ids = iso_net_input(net, "ids", ISO_INTEGERS, ISO_DIMS(ISO_BATCH, 2));
    iso_var *table = iso_net_parameter(net, "table", ISO_DIMS(4, 8), ISO_NORMAL, 1);
    iso_var *x = iso_nn_reshape(net, iso_nn_embedding(net, ids, table), ISO_DIMS(ISO_BATCH, 2, 1, 8));
    x = iso_nn_silu(net, iso_nn_causal_attention(net, iso_nn_rope(net, x, 100), x, x));
    x = iso_nn_linear(net, iso_nn_reshape(net, x, ISO_DIMS(ISO_BATCH, 2, 8)), table, NULL);
    iso_var *losses = iso_nn_cross_entropy(net, x, ids);
    const iso_optimizer_options options = iso_optimizer_defaults(ISO_ADAMW);
    iso_optimizer *optimizer = NULL;
    iso_status status = iso_optimizer_open(net, &options, &optimizer);
    for (int step = 0; !status && step < 2; step++) {
        double loss = 0;
        const iso_feed feed = {ids, (const int32_t[]){1, 3}};
        if (!(status = iso_net_backward(net, losses, &(iso_net_batch){1, &feed, 1}, &loss)))
            status = iso_optimizer_step(optimizer, 0.1, NULL);
        mix(result, &loss, sizeof loss);
    }
    iso_optimizer_close(optimizer);
    iso_net_close(net);
    return status;
}

static void a_net_of_ones_own(void **state)
{
    (void)state;
    expect_to_survive(train_net);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {scratch_test(reading_data), scratch_test(training),
                                       scratch_test(generating), scratch_test(a_net_of_ones_own)};
    json_set_alloc_funcs(malloc, free);
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
