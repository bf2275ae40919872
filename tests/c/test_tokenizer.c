/* What the command does not show: offsets, literal spans and streams. tests/python compares the ids. */
#include "support/scratch.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "isobit/tokenizer.h"

/* Ids below 256 are the bytes. */
enum { SPACE = 256, A, B, SPACE_A, SPACE_B, BOS, EOS, WORD };

#define UNKNOWN "\xEF\xBF\xBD"
#define IDS(...) (int32_t[]){__VA_ARGS__}, ISO_COUNT(((int32_t[]){__VA_ARGS__}))

static iso_tokenizer *open_like_llama2(void)
{
    char bytes[256 * sizeof "'<0xFF>':255,"];
    for (int byte = 0, used = 0; byte < 256; byte++)
        used += snprintf(bytes + used, sizeof bytes - used, "'<0x%02X>':%d,", byte, byte);
    scratch_json(
        "tokenizer.json",
        "{'model': {'byte_fallback': true, 'merges': ['▁ a', '▁ b'],"
        "           'vocab': {%s '▁':256, 'a':257, 'b':258, '▁a':259, '▁b':260}},"
        " 'added_tokens': [{'id': 261, 'content': '<s>', 'special': true},"
        "                  {'id': 262, 'content': '</s>', 'special': true},"
        "                  {'id': 263, 'content': 'word', 'normalized': true}],"
        " 'normalizer': {'type': 'Sequence', 'normalizers': [{'type': 'NFC'}, {'type': 'Prepend', 'prepend': "
        "'▁'},"
        "     {'type': 'Replace', 'pattern': {'String': ' '}, 'content': '▁'}]},"
        " 'post_processor': {'type': 'TemplateProcessing', 'special_tokens': {'<s>': {'ids': [261]}},"
        "     'single': [{'SpecialToken': {'id': '<s>'}}, {'Sequence': {'id': 'A'}}]},"
        " 'decoder': {'type': 'Sequence', 'decoders': ["
        "     {'type': 'Replace', 'pattern': {'String': '▁'}, 'content': ' '}, {'type': 'ByteFallback'},"
        "     {'type': 'Fuse'}, {'type': 'Strip', 'content': ' ', 'start': 1, 'stop': 0}]}}",
        bytes);
    scratch_json("tokenizer_config.json", "{'bos_token': {'content': '<s>'}}");
    scratch_json("special_tokens_map.json", "{'eos_token': '</s>'}");
    iso_tokenizer *tokenizer;
    expect_ok(iso_tokenizer_open(scratch_folder(), &tokenizer));
    return tokenizer;
}

static void tokens_can_be_looked_up(void **state)
{
    (void)state;
    iso_tokenizer *tokenizer = open_like_llama2();
    assert_true(iso_tokenizer_bos(tokenizer) == BOS && iso_tokenizer_eos(tokenizer) == EOS);
    assert_int_equal(iso_tokenizer_size(tokenizer), WORD + 1);
    assert_true(iso_token_id(tokenizer, "▁b") == SPACE_B && iso_token_id(tokenizer, "c") == -1);
    assert_true(iso_token_is_special(tokenizer, EOS) && !iso_token_is_special(tokenizer, A));
    assert_null(iso_token_spelling(tokenizer, WORD + 1));
    iso_tokenizer_close(tokenizer);
}

static void offsets_point_into_the_callers_text(void **state)
{
    (void)state;
    iso_tokenizer *tokenizer = open_like_llama2();
    iso_ids ids = {0};
    iso_offsets offsets = {0};
    const char text[] = "e\xCC\x81 a</s>b€";
    expect_ok(iso_encode_spans(tokenizer, text, strlen(text), ISO_ADD_SPECIAL | ISO_PARSE_SPECIAL, NULL, 0,
                               &ids, &offsets));
    const int32_t expected_ids[] = {BOS, SPACE, 0xC3, 0xA9, SPACE_A, EOS, SPACE_B, 0xE2, 0x82, 0xAC};
    const size_t expected_offsets[] = {0, 0, 0, 0, 3, 5, 9, 10, 11, 12};
    assert_true(ids.count == ISO_COUNT(expected_ids) && offsets.count == ids.count);
    assert_memory_equal(ids.items, expected_ids, sizeof expected_ids);
    assert_memory_equal(offsets.items, expected_offsets, sizeof expected_offsets);
    free(ids.items);
    free(offsets.items);
    iso_tokenizer_close(tokenizer);
}

static void a_literal_span_hides_exactly_the_spellings_that_it_touches(void **state)
{
    (void)state;
    iso_tokenizer *tokenizer = open_like_llama2();
    const char text[] = "a a</s>b";
    const int32_t as_token[] = {SPACE_A, SPACE_A, EOS, SPACE_B},
                  as_text[] = {SPACE_A, SPACE_A, '<', '/', 's', '>', B};
    iso_ids ids = {0};
    for (size_t begin = 0; begin < sizeof text; begin++)
        for (size_t end = begin; end < sizeof text; end++) {
            const bool touches = begin < end && begin < 7 && end > 3;
            ids.count = 0;
            expect_ok(iso_encode_spans(tokenizer, text, strlen(text), ISO_PARSE_SPECIAL,
                                       (iso_span[]){{0, 0}, {begin, end}}, 2, &ids, NULL));
            assert_int_equal(ids.count, touches ? ISO_COUNT(as_text) : ISO_COUNT(as_token));
            assert_memory_equal(ids.items, touches ? as_text : as_token, ids.count * sizeof *ids.items);
        }
    expect_refusal(iso_encode_spans(tokenizer, text, 8, 0, (iso_span[]){{4, 6}, {0, 2}}, 2, &ids, NULL),
                   "order");
    free(ids.items);
    iso_tokenizer_close(tokenizer);
}

/* `expected` has a bar after what each id gives; the rest comes from the flush. */
static void expect_stream(const iso_tokenizer *tokenizer, const int32_t *prompt, size_t prompt_count,
                          const int32_t *ids, size_t count, const char *expected)
{
    iso_decoder *decoder;
    iso_text text = {0};
    expect_ok(iso_decoder_open(tokenizer, prompt, prompt_count, true, &decoder));
    for (size_t i = 0; i < count; i++) {
        expect_ok(iso_decoder_push(decoder, ids[i], &text));
        expect_ok(iso_push(&text, '|'));
    }
    expect_ok(iso_decoder_flush(decoder, &text));
    assert_string_equal(text.items, expected);
    free(text.items);
    iso_decoder_close(decoder);
}

static void streams_give_whole_characters_and_the_right_first_space(void **state)
{
    (void)state;
    iso_tokenizer *tokenizer = open_like_llama2();
    expect_stream(tokenizer, IDS(BOS), IDS(SPACE_A, SPACE_B), "a| b|");
    expect_stream(tokenizer, IDS(BOS, SPACE_A), IDS(SPACE_B, EOS, WORD, WORD + 1), " b|| word||");
    expect_stream(tokenizer, IDS(A), IDS(0xE2, 0x82, 0xAC), "||€|");
    expect_stream(tokenizer, IDS(0xE2), IDS(0x82, 0xAC), "|€|");
    expect_stream(tokenizer, IDS(A), IDS(0xE2, 0x82), "||" UNKNOWN);
    expect_stream(tokenizer, IDS(A), IDS(0xE2, 0x82, B), "||" UNKNOWN "b|");
    expect_stream(tokenizer, IDS(A), IDS(0xED, 0xA0, 0xFF), "|" UNKNOWN UNKNOWN "|" UNKNOWN "|");
    expect_stream(tokenizer, IDS(A), IDS(0xF4, 0x90, 0xC0), "|" UNKNOWN UNKNOWN "|" UNKNOWN "|");
    iso_tokenizer_close(tokenizer);
}

/* Decodes each byte as a token, and appends a bar if a stop string was met. */
static char *decode_until(const iso_tokenizer *tokenizer, const char *bytes, char stops[][8], int stop_count)
{
    iso_decoder *decoder;
    iso_text text = {0};
    expect_ok(iso_decoder_open(tokenizer, IDS(A), true, &decoder));
    for (int i = 0; i < stop_count; i++)
        expect_ok(iso_decoder_add_stop(decoder, stops[i], strlen(stops[i])));
    for (; *bytes; bytes++)
        expect_ok(iso_decoder_push(decoder, *bytes == '$' ? EOS : (uint8_t)*bytes, &text));
    expect_ok(iso_decoder_flush(decoder, &text));
    if (iso_decoder_stopped(decoder))
        expect_ok(iso_extend(&text, "|", 2));
    iso_decoder_close(decoder);
    return text.items;
}

static void text_ends_before_a_stop_string(void **state)
{
    (void)state;
    iso_tokenizer *tokenizer = open_like_llama2();
    char stops[][8] = {"END", "€", "</s>", "ab"};
    const char *const cases[][2] = {{"ok END!", "ok |"},   {"ok EN", "ok EN"},         {"5₭ 6€7", "5₭ 6|"},
                                    {"ok EN$D", "ok EN|"}, {"E\xE2\x82", "E" UNKNOWN}, {"b", "b"}};
    for (size_t i = 0; i < ISO_COUNT(cases); i++) {
        char *text = decode_until(tokenizer, cases[i][0], stops, ISO_COUNT(stops));
        assert_string_equal(text, cases[i][1]);
        free(text);
    }
    iso_decoder *decoder;
    expect_ok(iso_decoder_open(tokenizer, NULL, 0, true, &decoder));
    expect_refusal(iso_decoder_add_stop(decoder, "", 0), "1 to 1024 bytes");
    expect_refusal(iso_decoder_add_stop(decoder, "€", 2), "UTF-8");
    for (int i = 0; i < ISO_MAX_STOPS; i++)
        expect_ok(iso_decoder_add_stop(decoder, "a", 1));
    expect_refusal(iso_decoder_add_stop(decoder, "a", 1), "at most 64");
    iso_decoder_close(decoder);
    iso_tokenizer_close(tokenizer);
}

static void random_letters(char *text, int length, unsigned *seed)
{
    for (int i = 0; i < length; i++)
        text[i] = "xxy"[rand_r(seed) % 3];
    text[length] = '\0';
}

static void stop_strings_agree_with_a_plain_search(void **state)
{
    (void)state;
    iso_tokenizer *tokenizer = open_like_llama2();
    for (unsigned trial = 0, seed = 1; trial < 5000; trial++) {
        char stops[3][8], letters[24], expected[24];
        random_letters(letters, 20, &seed);
        size_t begin = 0, end = SIZE_MAX;
        for (int i = 0; i < 3; i++) {
            random_letters(stops[i], 2 + rand_r(&seed) % 6, &seed);
            const char *match = strstr(letters, stops[i]);
            const size_t at = match ? match - letters : 0, after = at + strlen(stops[i]);
            if (match && (after < end || (after == end && at < begin))) {
                begin = at;
                end = after;
            }
        }
        snprintf(expected, sizeof expected, end == SIZE_MAX ? "%.*s" : "%.*s|",
                 end == SIZE_MAX ? 20 : (int)begin, letters);
        char *text = decode_until(tokenizer, letters, stops, 3);
        assert_string_equal(text, expected);
        free(text);
    }
    iso_tokenizer_close(tokenizer);
}

static void any_ids_decode_to_text_that_encodes(void **state)
{
    (void)state;
    iso_tokenizer *tokenizer = open_like_llama2();
    static int32_t noise[100000];
    unsigned seed = 1;
    for (size_t i = 0; i < ISO_COUNT(noise); i++)
        noise[i] = rand_r(&seed) % (EOS + 3);
    iso_text text = {0};
    iso_ids ids = {0};
    expect_ok(iso_decode(tokenizer, noise, ISO_COUNT(noise), &text));
    assert_true(text.count > ISO_COUNT(noise));
    expect_ok(iso_encode(tokenizer, text.items, text.count, 0, &ids));
    expect_refusal(iso_decode(tokenizer, IDS(-1), &text), "not a token id");
    free(ids.items);
    free(text.items);
    iso_tokenizer_close(tokenizer);
}

static void byte_level_tokens_decode_to_their_bytes(void **state)
{
    (void)state;
    scratch_json("tokenizer.json",
                 "{'model': {'vocab': {'Ġa': 0, 'âĤ': 1, '¬Ċ': 2, 'ÂŃ': 3}, 'merges': []},"
                 " 'added_tokens': [{'id': 5, 'content': 'é'}], 'decoder': {'type': 'ByteLevel'}}");
    iso_tokenizer *tokenizer;
    expect_ok(iso_tokenizer_open(scratch_folder(), &tokenizer));
    expect_stream(tokenizer, NULL, 0, IDS(0, 1, 2, 3, 4, 5), " a||€\n|\xC2\xAD||é|");
    iso_tokenizer_close(tokenizer);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(tokens_can_be_looked_up),
        scratch_test(offsets_point_into_the_callers_text),
        scratch_test(a_literal_span_hides_exactly_the_spellings_that_it_touches),
        scratch_test(streams_give_whole_characters_and_the_right_first_space),
        scratch_test(text_ends_before_a_stop_string),
        scratch_test(stop_strings_agree_with_a_plain_search),
        scratch_test(any_ids_decode_to_text_that_encodes),
        scratch_test(byte_level_tokens_decode_to_their_bytes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
