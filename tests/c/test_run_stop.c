/* A run may be stopped at any point where it asks, in the middle of an evaluation too. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "isobit/train.h"

static const char CONFIG[] =
    "{\"model_type\": \"llama\", \"architectures\": [\"LlamaForCausalLM\"], \"vocab_size\": 32, "
    "\"hidden_size\": 32, \"intermediate_size\": 32, \"num_hidden_layers\": 1, \"num_attention_heads\": 2}";
static const char ROWS[] =
    "{\"input_ids\": [1, 2, 3]}\n{\"input_ids\": [4, 5]}\n{\"input_ids\": [6, 7, 8, 9]}\n"
    "{\"input_ids\": [3, 2]}\n{\"input_ids\": [9, 1, 1]}\n{\"input_ids\": [8, 8]}\n";

typedef struct {
    char folder[32];
    iso_runtime *runtime;
    iso_settings *settings;
} fixture;

static void set(const fixture *test, const char *name, const char *value)
{
    assert_int_equal(iso_settings_set(test->settings, name, value), ISO_OK);
}

static int set_up(void **state)
{
    static fixture test = {"/tmp/isobit-test-XXXXXX"};
    char path[PATH_MAX];
    assert_non_null(mkdtemp(test.folder));
    assert_int_equal(iso_runtime_open(&(iso_runtime_options){.threads = 1}, &test.runtime), ISO_OK);
    assert_int_equal(iso_settings_open(&test.settings), ISO_OK);
    assert_int_equal(iso_path_join(path, test.folder, "config.json"), ISO_OK);
    assert_int_equal(iso_write_file(path, CONFIG, strlen(CONFIG)), ISO_OK);
    assert_int_equal(iso_path_join(path, test.folder, "rows.jsonl"), ISO_OK);
    assert_int_equal(iso_write_file(path, ROWS, strlen(ROWS)), ISO_OK);
    const char *const settings[][2] = {{"model", test.folder}, {"data", path},      {"init", "true"},
                                       {"steps", "4"},         {"batch_size", "2"}, {"seq_len", "8"},
                                       {"eval_split", "3"},    {"eval_every", "2"}, {"resume", "true"}};
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++)
        set(&test, settings[i][0], settings[i][1]);
    *state = &test;
    return 0;
}

static int remove_entry(const char *path, const struct stat *about, int type, struct FTW *walk)
{
    (void)about, (void)type, (void)walk;
    return remove(path);
}

static int tear_down(void **state)
{
    fixture *test = *state;
    iso_settings_close(test->settings);
    iso_runtime_close(test->runtime);
    return nftw(test->folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static bool count_down(void *asks_left)
{
    return (*(int *)asks_left)-- <= 0;
}

/* Trains in folder `number`, and says no to stopping `patience` times. */
static iso_status train(const fixture *test, int number, int patience, char out[PATH_MAX])
{
    iso_train_result result;
    assert_int_equal(iso_path_format(out, "%s/run-%d", test->folder, number), ISO_OK);
    set(test, "out", out);
    return iso_train(test->runtime, test->settings,
                     &(iso_run_callbacks){.stop = count_down, .context = &patience}, &result);
}

static void assert_same_file(const char *a, const char *b, const char *name)
{
    char path[PATH_MAX], digests[2][ISO_SHA256_HEX];
    for (int i = 0; i < 2; i++) {
        assert_int_equal(iso_path_join(path, i ? b : a, name), ISO_OK);
        assert_int_equal(iso_sha256_file(path, digests[i]), ISO_OK);
    }
    assert_string_equal(digests[0], digests[1]);
}

static void every_stop_resumes_to_the_same_bytes(void **state)
{
    const fixture *test = *state;
    /* It asks before each of four steps, and before both batches of two evaluations. */
    const int asks = 8;
    char unbroken[PATH_MAX], out[PATH_MAX];
    assert_int_equal(train(test, asks, asks, unbroken), ISO_OK);
    for (int patience = 0; patience < asks; patience++) {
        assert_int_equal(train(test, patience, patience, out), ISO_STOPPED);
        iso_verify_result verified;
        assert_int_equal(iso_verify(test->runtime, out, &(iso_verify_options){0}, NULL, &verified),
                         patience ? ISO_OK : ISO_INVALID);
        assert_int_equal(verified.checkpoints, patience > 0);
        assert_int_equal(train(test, patience, 0, out), ISO_STOPPED);
        assert_int_equal(train(test, patience, asks, out), ISO_OK);
        assert_same_file(unbroken, out, "log.jsonl");
        assert_same_file(unbroken, out, "model.safetensors");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_stop_resumes_to_the_same_bytes)};
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
