/* No work is lost: a run may be stopped wherever it asks, in an evaluation too, and checks for room first. */
#include "support/scratch.h"

#include <fenv.h>

#include "base/array.h"
#include "base/digest.h"
#include "run/folder.h"

static iso_settings *small_recipe(void)
{
    scratch_json("config.json", "{'model_type': 'llama', 'vocab_size': 32, 'hidden_size': 32, "
                                "'intermediate_size': 32, 'num_hidden_layers': 1, 'num_attention_heads': 2}");
    const char *rows = scratch_json(
        "rows.jsonl", "{'input_ids': [1, 2, 3]}\n{'input_ids': [4, 5]}\n{'input_ids': [6, 7, 8]}\n"
                      "{'input_ids': [3, 2]}\n{'input_ids': [9, 1, 1]}\n{'input_ids': [8, 8]}\n");
    const char *const values[][2] = {
        {"model", scratch_folder()}, {"data", rows},   {"init", "true"},    {"steps", "4"},
        {"batch_size", "2"},         {"seq_len", "8"}, {"eval_split", "3"}, {"eval_every", "2"},
        {"resume", "true"}};
    iso_settings *settings;
    expect_ok(iso_settings_open(&settings));
    for (size_t i = 0; i < ISO_COUNT(values); i++)
        expect_ok(iso_settings_set(settings, values[i][0], values[i][1]));
    return settings;
}

static bool count_down(void *asks_left)
{
    return (*(int *)asks_left)-- <= 0;
}

/* Declines to stop `patience` times. */
static iso_status train(iso_runtime *runtime, iso_settings *settings, const char *out, int patience)
{
    const iso_run_callbacks callbacks = {.stop = count_down, .context = &patience};
    iso_train_result result;
    expect_ok(iso_settings_set(settings, "out", out));
    return iso_train(runtime, settings, &callbacks, &result);
}

static void assert_same_file(const char *a, const char *b, const char *name)
{
    char path[PATH_MAX], digests[2][ISO_SHA256_HEX];
    for (int i = 0; i < 2; i++) {
        expect_ok(iso_path_join(path, i ? b : a, name));
        expect_ok(iso_sha256_file(path, digests[i]));
    }
    assert_string_equal(digests[0], digests[1]);
}

static void every_stop_resumes_to_the_same_bytes(void **state)
{
    (void)state;
    iso_settings *settings = small_recipe();
    iso_runtime *runtime;
    expect_ok(iso_runtime_open(&(iso_runtime_options){.threads = 1}, &runtime));
    /* It asks before each of four steps, and before both batches of two evaluations. */
    const int asks = 8;
    const char *unbroken = scratch_path("unbroken");
    expect_ok(train(runtime, settings, unbroken, asks));
    for (int patience = 0; patience < asks; patience++) {
        char out[PATH_MAX];
        expect_ok(iso_path_format(out, "%s/run-%d", scratch_folder(), patience));
        assert_int_equal(train(runtime, settings, out, patience), ISO_STOPPED);
        iso_verify_result verified;
        assert_int_equal(iso_verify(runtime, out, &(iso_verify_options){0}, NULL, &verified),
                         patience ? ISO_OK : ISO_INVALID);
        assert_int_equal(verified.checkpoints, patience > 0);
        assert_int_equal(train(runtime, settings, out, 0), ISO_STOPPED);
        /* The host program's rounding mode must not reach the schedule, the sums or the log's digits. */
        fesetround(FE_UPWARD);
        expect_ok(train(runtime, settings, out, asks));
        expect_ok(iso_verify(runtime, out, &(iso_verify_options){0}, NULL, &verified));
        fesetround(FE_TONEAREST);
        assert_same_file(unbroken, out, "log.jsonl");
        assert_same_file(unbroken, out, "model.safetensors");
    }
    iso_runtime_close(runtime);
    iso_settings_close(settings);
}

static void a_stop_while_loading_spares_the_run_to_be_replaced(void **state)
{
    (void)state;
    iso_settings *settings = small_recipe();
    iso_runtime *runtime;
    expect_ok(iso_runtime_open(&(iso_runtime_options){.threads = 1}, &runtime));
    const char *out = scratch_path("run");
    expect_ok(train(runtime, settings, out, 100));
    expect_ok(iso_settings_set(settings, "resume", "false"));
    expect_ok(iso_settings_set(settings, "overwrite", "true"));
    assert_int_equal(train(runtime, settings, out, 0), ISO_STOPPED);
    iso_verify_result verified;
    expect_ok(iso_verify(runtime, out, &(iso_verify_options){0}, NULL, &verified));
    assert_true(verified.weights);
    iso_runtime_close(runtime);
    iso_settings_close(settings);
}

static void a_result_larger_than_the_disk_is_refused(void **state)
{
    (void)state;
    expect_ok(iso_folder_check_room(scratch_folder(), 1000, 4, "the result"));
    expect_refusal(iso_folder_check_room(scratch_folder(), 1000000000000000000, 4, "the result"),
                   "the result needs 4000000000000 MB");
}

int main(void)
{
    const struct CMUnitTest tests[] = {scratch_test(every_stop_resumes_to_the_same_bytes),
                                       scratch_test(a_stop_while_loading_spares_the_run_to_be_replaced),
                                       scratch_test(a_result_larger_than_the_disk_is_refused)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
