#include "logprobs.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS, VALUES, ALTERNATIVES, OFFSETS };
static const char *const LIST_NAMES[] = {"tokens", "token_logprobs", "top_logprobs", "text_offset"};

/* OpenAI's stand-in for minus infinity, which JSON lacks. */
static const double IMPOSSIBLE = -9999;

bool serve_open_logprobs(serve_logprobs *logprobs, const serve_model *model, const serve_request *request)
{
    *logprobs = (serve_logprobs){model, request};
    for (int i = 0; i < SERVE_LOGPROB_LISTS; i++)
        if (!(logprobs->lists[i] = evbuffer_new()))
            return false;
    return true;
}

void serve_close_logprobs(serve_logprobs *logprobs)
{
    for (int i = 0; i < SERVE_LOGPROB_LISTS; i++)
        if (logprobs->lists[i])
            evbuffer_free(logprobs->lists[i]);
}

static json_t *value_json(float logprob)
{
    return json_real(isfinite(logprob) ? logprob : IMPOSSIBLE);
}

/* A token that holds part of a character is named like "bytes:\xe2\x82". */
static json_t *escaped_name(const char *bytes, size_t length)
{
    const size_t size = sizeof "bytes:" + 4 * length;
    char *text = malloc(size);
    if (!text)
        return NULL;
    size_t used = snprintf(text, size, "bytes:");
    for (size_t i = 0; i < length; i++)
        used += snprintf(text + used, size - used, "\\x%02x", (unsigned char)bytes[i]);
    json_t *name = json_string(text);
    free(text);
    return name;
}

static json_t *token_name(const serve_logprobs *logprobs, int32_t id)
{
    const iso_tokenizer *tokenizer = logprobs->model->tokenizer;
    if (!tokenizer || logprobs->request->tokens_as_ids || id >= iso_tokenizer_size(tokenizer))
        return json_sprintf("token_id:%d", id);
    size_t length;
    const char *bytes = iso_token_bytes(tokenizer, id, &length);
    json_t *name = json_stringn(length ? bytes : "", length);
    return name ? name : escaped_name(bytes, length);
}

static json_t *chat_entry(const serve_logprobs *logprobs, iso_token_value token, serve_writer *writer)
{
    size_t length;
    const char *bytes = iso_token_bytes(logprobs->model->tokenizer, token.id, &length);
    json_t *numbers = json_array();
    for (size_t i = 0; i < length; i++)
        writer->failed |= json_array_append_new(numbers, json_integer((unsigned char)bytes[i])) != 0;
    return json_pack("{so so so}", "token", token_name(logprobs, token.id), "logprob",
                     value_json(token.value), "bytes", numbers);
}

static void add_chat_token(serve_logprobs *logprobs, serve_writer *writer, const iso_event *event)
{
    json_t *entry = chat_entry(logprobs, (iso_token_value){event->id, event->logprob}, writer);
    json_t *top = json_array();
    for (int i = 0; i < event->alternative_count; i++)
        writer->failed |=
            json_array_append_new(top, chat_entry(logprobs, event->alternatives[i], writer)) != 0;
    writer->failed |= json_object_set_new(entry, "top_logprobs", top) != 0;
    serve_put_item(writer, logprobs->lists[TOKENS], entry);
}

/* Of two tokens with one name, the likelier keeps it. */
static void add_alternative(const serve_logprobs *logprobs, iso_token_value token, json_t *top,
                            serve_writer *writer)
{
    json_t *name = token_name(logprobs, token.id);
    const char *key = json_string_value(name);
    const size_t length = json_string_length(name);
    if (!json_object_getn(top, key, length))
        writer->failed |= json_object_setn_new(top, key, length, value_json(token.value)) != 0;
    json_decref(name);
}

static json_t *alternatives_json(const serve_logprobs *logprobs, const iso_event *event, serve_writer *writer)
{
    json_t *top = json_object();
    for (int i = 0; i < event->alternative_count; i++)
        add_alternative(logprobs, event->alternatives[i], top, writer);
    add_alternative(logprobs, (iso_token_value){event->id, event->logprob}, top, writer);
    return top;
}

void serve_add_logprob(serve_logprobs *logprobs, serve_writer *writer, const iso_event *event, size_t offset)
{
    if (logprobs->request->chat) {
        add_chat_token(logprobs, writer, event);
        return;
    }
    struct evbuffer **lists = logprobs->lists;
    serve_put_item(writer, lists[TOKENS], token_name(logprobs, event->id));
    serve_put_item(writer, lists[VALUES], event->position ? value_json(event->logprob) : json_null());
    serve_put_item(writer, lists[ALTERNATIVES],
                   event->position ? alternatives_json(logprobs, event, writer) : json_null());
    serve_put_item(writer, lists[OFFSETS], json_integer((json_int_t)offset));
}

void serve_put_logprobs(serve_logprobs *logprobs, serve_writer *writer, struct evbuffer *out)
{
    const bool chat = logprobs->request->chat;
    for (int i = 0; i < (chat ? 1 : SERVE_LOGPROB_LISTS); i++) {
        serve_put(writer, out, i ? "," : "{");
        serve_put_list(writer, out, chat ? "content" : LIST_NAMES[i], logprobs->lists[i]);
    }
    serve_put(writer, out, "}");
}
