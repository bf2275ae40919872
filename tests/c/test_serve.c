/* The server's pure parts on mangled input: requests, replies and tool calls. tests/python has the rest. */
#include "support/scratch.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "serve/calls.h"
#include "serve/reply.h"

enum { VOCABULARY = 258, CONTEXT = 300, LONGEST = 1024 };

/* Single quotes stand for double ones. */
static size_t unquote(char text[LONGEST], const char *source)
{
    const size_t length = snprintf(text, LONGEST, "%s", source);
    for (char *c = text; (c = strchr(c, '\''));)
        *c = '"';
    return length;
}

/* Overwrites, removes or repeats a few bytes. */
static size_t mangle(char text[LONGEST], size_t length, unsigned *seed)
{
    static const char BYTES[] = "0123456789-.e\"\\[]{},: <\xC3\xFF";
    for (int edits = rand_r(seed) % 3; edits; edits--) {
        const size_t at = rand_r(seed) % length, count = 1 + rand_r(seed) % ISO_MIN(12, length - at);
        const int kind = rand_r(seed) % 4;
        if (kind == 0) {
            length -= count;
            memmove(text + at, text + at + count, length - at);
        } else if (kind == 1) {
            memmove(text + at + count, text + at, length - at);
            length += count;
        } else {
            text[at] = BYTES[rand_r(seed) % sizeof BYTES];
        }
    }
    return length;
}

/* Checks that the bytes are JSON, or events of it, and removes them. */
static void expect_json(struct evbuffer *out, bool is_stream)
{
    for (char *line; (line = evbuffer_readln(out, NULL, EVBUFFER_EOL_LF)); free(line)) {
        if (is_stream && (!*line || strcmp(line, "data: [DONE]") == 0))
            continue;
        assert_true(!is_stream || strncmp(line, "data: ", 6) == 0);
        json_t *value = json_loads(line + (is_stream ? 6 : 0), JSON_ALLOW_NUL, NULL);
        assert_true(json_is_object(value));
        json_decref(value);
    }
    assert_int_equal(evbuffer_get_length(out), 0);
}

/* Plays the engine, with random tokens. Alternatives leave out id 0, since Jansson reads no key with a NUL.
 */
static serve_progress run_choice(const serve_request *request, int choice, serve_reply *reply,
                                 struct evbuffer *out, unsigned *seed)
{
    const iso_request r = serve_choice_request(request, choice);
    assert_in_range(r.prompt_length, 1, CONTEXT);
    const int end = r.prompt_length + ISO_MIN(r.max_tokens, 8), first = r.score_from ? 1 : r.prompt_length;
    serve_progress progress = SERVE_GOING;
    for (int at = first; (at < end || at == first) && progress == SERVE_GOING; at++) {
        const int32_t id = at < r.prompt_length ? r.prompt[at] : rand_r(seed) % VOCABULARY;
        assert_in_range(id, 0, VOCABULARY - 1);
        const iso_event event = {.id = at < end ? ISO_MAX(id, 1) : -1,
                                 .position = at,
                                 .logprob = -1,
                                 .finish = at + 1 >= end ? ISO_FINISH_LENGTH : ISO_FINISH_NONE,
                                 .alternative_count = r.alternatives > 0,
                                 .alternatives = {{0xE2, -2}}};
        progress = serve_reply_add(reply, choice, &event, out, &(serve_error){0});
    }
    return progress;
}

static bool answer(const serve_model *model, bool chat, const char *body, size_t length, unsigned *seed)
{
    serve_error error = {0};
    struct evbuffer *out = evbuffer_new();
    serve_request *request = serve_read_request(model, chat, body, length, &error);
    serve_reply *reply = request ? serve_open_reply(model, request, 1, &error) : NULL;
    const bool accepted = reply;
    for (int i = 0; accepted && i < serve_choice_count(request); i++)
        assert_int_equal(run_choice(request, i, reply, out, seed) == SERVE_COMPLETE,
                         i + 1 == serve_choice_count(request));
    if (!accepted) {
        assert_in_range(error.status, 400, 404);
        serve_write_error(&error, out);
        evbuffer_add(out, "\n", 1);
    }
    assert_true(evbuffer_get_length(out) > 1);
    expect_json(out, accepted && request->stream);
    serve_close_reply(reply);
    serve_release_request(request);
    evbuffer_free(out);
    return accepted;
}

static void any_body_gets_a_reply_or_an_error(void **state)
{
    (void)state;
    static const char *const BODIES[] = {
        "{'prompt': ['é a<s>', 'b'], 'echo': true, 'logprobs': 2, 'n': 2, 'stop': ['a', 'é'], 'seed': -17}",
        "{'prompt': [[1, 226], [130]], 'echo': true, 'logprobs': 0, 'max_tokens': 0, 'stream': true}",
        "{'prompt': [72, 105], 'logit_bias': {'12': -1.5}, 'top_p': 0.95, 'return_token_ids': true, 'model': "
        "'m'}",
        "{'messages': [{'role': 'user', 'content': [{'text': 'é'}]}], 'logprobs': true, 'top_logprobs': 11,"
        " 'stream': true, 'stream_options': {'include_usage': true}}",
        "{'messages': [{'role': 'assistant', 'tool_calls': [{'function': {'arguments': '{}'}}]}],"
        " 'tools': [{'type': 'function', 'function': {'name': 'f'}}], 'chat_template_kwargs': {'a': 1}}",
    };
    char bytes[256 * sizeof "'<0xFF>':255,"];
    for (int byte = 0, used = 0; byte < 256; byte++)
        used += snprintf(bytes + used, sizeof bytes - used, "%s'<0x%02X>':%d", byte ? "," : "", byte, byte);
    scratch_json(
        "tokenizer.json",
        "{'model': {'byte_fallback': true, 'merges': [], 'vocab': {%s}}, 'decoder': {'type': 'ByteFallback'},"
        " 'added_tokens': [{'id': 256, 'content': '<s>', 'special': true}]}",
        bytes);
    scratch_json("tokenizer_config.json", "{'chat_template': '{{ tools | tojson }}{{ messages | tojson }}'}");
    iso_tokenizer *tokenizer;
    iso_chat *chat;
    expect_ok(iso_tokenizer_open(scratch_folder(), &tokenizer));
    expect_ok(iso_chat_open(scratch_folder(), NULL, &chat));
    const serve_model model = {"m", tokenizer, chat, true, VOCABULARY, CONTEXT, 8};
    unsigned seed = 1;
    for (size_t i = 0; i < ISO_COUNT(BODIES); i++) {
        enum { TRIALS = 2000 };
        int accepted = 0;
        for (int trial = 0; trial < TRIALS; trial++) {
            char body[LONGEST];
            const size_t length = mangle(body, unquote(body, BODIES[i]), &seed);
            accepted += answer(&model, strstr(BODIES[i], "messages"), body, length, &seed);
        }
        assert_in_range(accepted, TRIALS / 4, TRIALS * 3 / 4);
    }
    iso_chat_close(chat);
    iso_tokenizer_close(tokenizer);
}

/* Feeds the text in pieces of `step` bytes. Leaves the content in `text`, and returns the calls. */
static json_t *find_calls(char *text, size_t length, size_t step)
{
    json_t *names = json_pack("{sb sb}", "f", true, "g", true);
    serve_call_watch watch = {0};
    size_t plain = 0;
    for (size_t end = 0; end < length;) {
        end = ISO_MIN(end + step, length);
        plain += serve_plain_length(&watch, text + plain, end - plain);
    }
    size_t rest = length - plain;
    json_t *calls = serve_take_calls(names, text + plain, &rest);
    text[plain + rest] = '\0';
    json_decref(names);
    return calls ? calls : json_array();
}

/* A reply, its content if it differs, and each call's name and arguments. */
static const char *const REPLIES[][3] = {
    {"So <b \n<tool_call>\n{'name': 'f', 'arguments': {'a': '</tool_call>'}}\n</tool_call>\n", "So <b",
     "f{'a': '</tool_call>'}"},
    {"<tool_call>{'arguments': {'n': 123456789012345678901}, 'name': 'g'}</tool_call> Done. "
     "<tool_call>[{'name': 'f'}]",
     " Done.", "g{'n': 123456789012345678901}f{}"},
    {" {'type': 'function', 'name': 'f', 'parameters': {'x': 1.10}}; {'name': 'g'}", "", "f{'x': 1.10}g{}"},
    {"[{'name': 'f', 'arguments': {}}, {'name': 'g', 'arguments': {'é': []}}]", "", "f{}g{'é': []}"},
    {"[1] says so. <tool_call>{'name': 'f'}</tool_call>", "[1] says so.", "f{}"},
    {"You could send {'name': 'f', 'arguments': {}}  ", NULL, ""},
    {"{'name': 'f', 'arguments': {}} is what you could send", NULL, ""},
    {"{'name': 'Ada', 'born': 1815, 'died': 1852}", NULL, ""},
    {"<tool_call>{'name': 'f'}</tool_call><tool_call>{'name': 'g', 'argu", NULL, ""},
    {"<tool_call>{'name': 'f', 'arguments': 5}</tool_call>", NULL, ""},
};

static void tool_calls_are_found_in_every_style(void **state)
{
    (void)state;
    for (size_t i = 0; i < ISO_COUNT(REPLIES); i++) {
        char text[LONGEST], expected[LONGEST], found[LONGEST] = "";
        json_t *calls = find_calls(text, unquote(text, REPLIES[i][0]), 1), *call;
        unquote(expected, REPLIES[i][REPLIES[i][1] != NULL]);
        assert_string_equal(text, expected);
        size_t index, used = 0;
        json_array_foreach (calls, index, call)
            used += snprintf(found + used, sizeof found - used, "%s%s",
                             json_string_value(json_object_get(call, "name")),
                             json_string_value(json_object_get(call, "arguments")));
        unquote(expected, REPLIES[i][2]);
        assert_string_equal(found, expected);
        json_decref(calls);
    }
}

static void tool_calls_do_not_depend_on_how_the_text_is_cut(void **state)
{
    (void)state;
    for (unsigned trial = 0, seed = 1; trial < 10000; trial++) {
        char original[LONGEST], whole[LONGEST], cut[LONGEST];
        const size_t length =
            mangle(original, unquote(original, REPLIES[trial % ISO_COUNT(REPLIES)][0]), &seed);
        json_t *expected = find_calls(memcpy(whole, original, length), length, length);
        json_t *calls = find_calls(memcpy(cut, original, length), length, 1 + rand_r(&seed) % 9);
        assert_true(json_equal(calls, expected));
        assert_string_equal(cut, whole);
        if (!json_array_size(calls))
            assert_memory_equal(cut, original, length);
        json_decref(calls);
        json_decref(expected);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(any_body_gets_a_reply_or_an_error),
        cmocka_unit_test(tool_calls_are_found_in_every_style),
        cmocka_unit_test(tool_calls_do_not_depend_on_how_the_text_is_cut),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
