/* What isobit data does not show: whole rows, digests, prompts and saved templates. */
#include "support/scratch.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/digest.h"
#include "isobit/data.h"

/* Ids below 256 are the bytes. */
enum { END = 256 };

static iso_tokenizer *open_tokenizer(void)
{
    char vocabulary[256 * sizeof ",'<0xFF>':255"];
    for (int id = 0, used = 0; id < END; id++)
        used +=
            snprintf(vocabulary + used, sizeof vocabulary - used, "%s'<0x%02X>':%d", id ? "," : "", id, id);
    scratch_json("tokenizer.json",
                 "{'model': {'byte_fallback': true, 'merges': [], 'vocab': {%s}},"
                 " 'added_tokens': [{'id': 256, 'content': '$$', 'special': true}]}",
                 vocabulary);
    scratch_json("tokenizer_config.json", "{'eos_token': '$$', 'chat_template': '{{ eos_token }}'}");
    iso_tokenizer *tokenizer;
    expect_ok(iso_tokenizer_open(scratch_folder(), &tokenizer));
    return tokenizer;
}

/* In `expected`, # stands for the end token. */
static void expect_ids(const int32_t *ids, size_t count, const char *expected)
{
    assert_int_equal(count, strlen(expected));
    for (size_t i = 0; i < count; i++)
        assert_int_equal(ids[i], expected[i] == '#' ? END : expected[i]);
}

static void whole_rows_are_neither_extended_nor_skipped_nor_cut(void **state)
{
    (void)state;
    iso_tokenizer *tokenizer = open_tokenizer();
    iso_data_options options = {.seq_len = 3, .whole_rows = true};
    options.path = scratch_json(
        "a.jsonl", "{'text': 'abc'}\n\n{'text': 'd'}\n{'input_ids': [101, 102], 'labels': [101, -100]}");
    iso_data *data;
    expect_ok(iso_data_open(&options, tokenizer, &data));
    assert_int_equal(iso_data_count(data), 3);
    for (int i = 0; i < 3; i++) {
        const iso_example example = iso_data_example(data, i);
        expect_ids(example.ids, example.length, (const char *[]){"abc", "d", "ef"}[i]);
        assert_int_equal(example.targets, i ? 0 : 2);
        assert_int_equal(example.line, i ? i + 2 : 1);
    }
    iso_data_close(data);

    options.seq_len = 2;
    expect_refusal(iso_data_open(&options, tokenizer, &data),
                   "a.jsonl:1: the row has 3 tokens and the limit is 2");
    options.path = scratch_json("a.txt", "abcde");
    expect_ok(iso_data_open(&options, tokenizer, &data));
    expect_ids(iso_data_example(data, 2).ids, iso_data_example(data, 2).length, "e");
    iso_data_close(data);
    iso_tokenizer_close(tokenizer);
}

static iso_data_stats statistics_of(const char *name, const char *content)
{
    const iso_data_options options = {.path = scratch_json(name, "%s", content), .seq_len = 8};
    iso_data *data;
    expect_ok(iso_data_open(&options, NULL, &data));
    const iso_data_stats stats = *iso_data_statistics(data);
    iso_data_close(data);
    char sha256[ISO_SHA256_HEX];
    expect_ok(iso_sha256_file(options.path, sha256));
    assert_string_equal(stats.files_sha256, sha256);
    return stats;
}

static void one_digest_follows_the_bytes_and_one_the_examples(void **state)
{
    (void)state;
    const iso_data_stats plain = statistics_of("a.jsonl", "{'input_ids': [1, 2, 3]}");
    const iso_data_stats array = statistics_of("a.json", "\xEF\xBB\xBF[{'input_ids': [1, 2, 3]}]\n\n");
    const iso_data_stats table = statistics_of("a.csv", "title\ninput_ids\n'[1,2,3]'\n\n");
    const iso_data_stats masked =
        statistics_of("b.jsonl", "{'input_ids': [1, 2, 3], 'labels': [1, -100, 3]}");
    assert_string_equal(plain.examples_sha256, array.examples_sha256);
    assert_string_equal(plain.examples_sha256, table.examples_sha256);
    assert_string_not_equal(plain.examples_sha256, masked.examples_sha256);
    assert_false(iso_data_has_valid_split(scratch_folder()));
    scratch_json("valid.txt", "a");
    assert_true(iso_data_has_valid_split(scratch_folder()));
}

static void a_saved_template_keeps_its_arguments_and_date(void **state)
{
    (void)state;
    iso_tokenizer *tokenizer = open_tokenizer();
    const iso_chat_options given = {
        scratch_json("given.jinja",
                     "{{ strftime_now('%%a') ~ mood ~ size ~ messages[0].content ~ eos_token }}"
                     "{{ '>' if add_generation_prompt }}"),
        "{\"mood\": \"!\", \"size\": 1}", "2031-03-04"};
    iso_chat *chat;
    expect_ok(iso_chat_open(scratch_folder(), &given, &chat));
    expect_ok(iso_chat_save(chat, scratch_folder()));
    iso_chat_close(chat);

    expect_ok(iso_chat_open(scratch_folder(), &(iso_chat_options){.arguments = "{\"size\": 2}"}, &chat));
    iso_ids ids = {0};
    expect_ok(iso_chat_prompt(chat, tokenizer, &(iso_message){"user", "a$$"}, 1, &ids));
    expect_ids(ids.items, ids.count, "Tue!2a$$#>");
    const char *request =
        "{\"messages\": [{\"role\": \"user\", \"content\": \"b\"}], \"chat_template_kwargs\": {\"size\": 3}}";
    ids.count = 0;
    expect_ok(iso_chat_prompt_json(chat, tokenizer, request, strlen(request), &ids));
    expect_ids(ids.items, ids.count, "Tue!3b#>");
    expect_refusal(iso_chat_prompt(chat, tokenizer, &(iso_message){"user", "\xFF"}, 1, &ids), "UTF-8");
    free(ids.items);
    iso_chat_close(chat);
    iso_tokenizer_close(tokenizer);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(whole_rows_are_neither_extended_nor_skipped_nor_cut),
        scratch_test(one_digest_follows_the_bytes_and_one_the_examples),
        scratch_test(a_saved_template_keeps_its_arguments_and_date),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
