#include "calls.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "request.h"

static const char OPEN[] = "<tool_call>", CLOSE[] = "</tool_call>";

static bool is_space(char c)
{
    return isspace((unsigned char)c);
}

size_t serve_plain_length(serve_call_watch *watch, const char *text, size_t length)
{
    if (watch->in_calls)
        return 0;
    size_t plain = 0, at = watch->spaces;
    for (; at < length; at++) {
        if (is_space(text[at]))
            continue;
        const size_t compared = length - at < strlen(OPEN) ? length - at : strlen(OPEN);
        const bool is_tag = memcmp(text + at, OPEN, compared) == 0;
        if (is_tag || (!watch->has_prose && (text[at] == '{' || text[at] == '['))) {
            watch->in_calls = !is_tag || compared == strlen(OPEN);
            break;
        }
        watch->has_prose = true;
        plain = at + 1;
    }
    watch->spaces = at - plain;
    return plain;
}

typedef struct {
    const char *at, *end;
    const json_t *names;
    json_t *calls;
} reader;

static bool skip_spaces(reader *r)
{
    while (r->at < r->end && is_space(*r->at))
        r->at++;
    return r->at < r->end;
}

static bool take(reader *r, const char *word)
{
    skip_spaces(r);
    const bool found = (size_t)(r->end - r->at) >= strlen(word) && memcmp(r->at, word, strlen(word)) == 0;
    r->at += found ? strlen(word) : 0;
    return found;
}

/* Only a value's extent matters, so a whole number need not fit 64 bits. */
static json_t *take_value(reader *r)
{
    const size_t flags = JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL;
    json_error_t read;
    json_t *value = json_loadb(r->at, r->end - r->at, flags, &read);
    r->at += value ? read.position : 0;
    return value;
}

/* The arguments stay as the model spelled them, so that no number is rounded. */
static bool take_member(reader *r, json_t *call)
{
    json_t *key = take_value(r);
    const bool has_key = json_is_string(key) && take(r, ":") && skip_spaces(r);
    const char *start = r->at;
    json_t *value = has_key ? take_value(r) : NULL;
    bool valid = value;
    if (valid && serve_is_word(key, "name"))
        valid = !json_object_set(call, "name", value);
    else if (valid && (serve_is_word(key, "arguments") || serve_is_word(key, "parameters")))
        valid = json_is_object(value) &&
                !json_object_set_new(call, "arguments", json_stringn(start, r->at - start));
    json_decref(key);
    json_decref(value);
    return valid;
}

static bool take_call(reader *r)
{
    json_t *call = json_pack("{sn ss}", "name", "arguments", "{}");
    if (json_array_append_new(r->calls, call) || !take(r, "{"))
        return false;
    do {
        if (!take_member(r, call))
            return false;
    } while (take(r, ","));
    const json_t *name = json_object_get(call, "name");
    return take(r, "}") && json_is_string(name) && serve_is_word(name, json_string_value(name)) &&
           json_object_get(r->names, json_string_value(name));
}

static bool take_call_or_list(reader *r)
{
    if (!take(r, "["))
        return take_call(r);
    do {
        if (!take_call(r))
            return false;
    } while (take(r, ","));
    return take(r, "]");
}

static bool take_bare_calls(reader *r)
{
    while (skip_spaces(r)) {
        if (!take_call_or_list(r))
            return false;
        take(r, ";");
    }
    return true;
}

/* Copies what stands outside the tags to `words`, less the spaces before a tag and at the end. */
static bool take_tagged_calls(reader *r, char *words, size_t *length)
{
    while (r->at < r->end) {
        const char *tag = memmem(r->at, r->end - r->at, OPEN, strlen(OPEN));
        size_t count = (tag ? tag : r->end) - r->at;
        while (count && is_space(r->at[count - 1]))
            count--;
        memcpy(words + *length, r->at, count);
        *length += count;
        r->at = tag ? tag + strlen(OPEN) : r->end;
        if (tag && !(take_call_or_list(r) && (take(r, CLOSE) || r->at == r->end)))
            return false;
    }
    return true;
}

json_t *serve_take_calls(const json_t *names, char *text, size_t *length)
{
    if (!*length)
        return NULL;
    reader r = {text, text + *length, names, json_array()};
    char *words = malloc(*length);
    size_t word_length = 0;
    bool found = words && take_bare_calls(&r);
    if (words && !found) {
        r.at = text;
        json_array_clear(r.calls);
        found = take_tagged_calls(&r, words, &word_length);
    }
    if (found && json_array_size(r.calls)) {
        memcpy(text, words, word_length);
        *length = word_length;
    } else {
        json_decref(r.calls);
        r.calls = NULL;
    }
    free(words);
    return r.calls;
}
