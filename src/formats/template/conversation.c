/* Tokenizes rendered conversations. The template writes any BOS token, so the tokenizer adds none. */
#include "formats/template/conversation.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "formats/json.h"

static iso_status encode(const iso_tokenizer *tokenizer, jinja_text text, bool parse_special, iso_ids *ids,
                         iso_offsets *offsets)
{
    if (!text.length)
        return iso_fail(ISO_INVALID, "the chat template gives no text for this conversation");
    ISO_ARRAY(iso_span) literal = {0};
    iso_status status = ISO_OK;
    for (size_t at = 0; !parse_special && !status && at < text.length; at++) {
        const size_t begin = at;
        while (at < text.length && (text.marks[at] & JINJA_FROM_DATA))
            at++;
        if (at > begin)
            status = iso_push(&literal, (iso_span){begin, at});
    }
    if (!status)
        status = iso_encode_spans(tokenizer, text.bytes, text.length, ISO_PARSE_SPECIAL, literal.items,
                                  literal.count, ids, offsets);
    free(literal.items);
    return status;
}

/* A token is a target if any of its bytes is. Tokens that start at the same byte go together. */
static iso_status flag_tokens(const iso_offsets *offsets, const uint8_t *byte_is_target, size_t length,
                              iso_flags *is_target)
{
    ISO_TRY(iso_reserve(is_target, offsets->count));
    is_target->count = offsets->count;
    bool found = false;
    for (size_t i = offsets->count, end = length; i--; end = offsets->items[i]) {
        if (offsets->items[i] < end)
            found = memchr(byte_is_target + offsets->items[i], true, end - offsets->items[i]);
        is_target->items[i] = found;
    }
    return ISO_OK;
}

iso_status iso_chat_example(const iso_chat *chat, const iso_tokenizer *tokenizer,
                            const iso_conversation *conversation, const bool *trained, iso_ids *ids,
                            iso_flags *is_target)
{
    iso_rendering rendering;
    iso_offsets offsets = {0};
    uint8_t *byte_is_target = NULL;
    iso_status status = iso_chat_render(chat, conversation, false, &rendering);
    if (!status)
        status = encode(tokenizer, rendering.text, conversation->parse_special, ids, &offsets);
    if (!status && !(byte_is_target = calloc(rendering.text.length + 1, 1)))
        status = iso_no_memory();
    if (!status)
        status = iso_mark_answers(chat, conversation, &rendering, trained, byte_is_target);
    if (!status)
        status = flag_tokens(&offsets, byte_is_target, rendering.text.length, is_target);
    free(byte_is_target);
    free(offsets.items);
    iso_rendering_free(&rendering);
    return status;
}

/* Takes over `request`, which is an array of messages or an object that holds one. */
static iso_status encode_prompt(const iso_chat *chat, const iso_tokenizer *tokenizer, json_t *request,
                                iso_ids *ids)
{
    iso_conversation conversation = {.tools = iso_json_get(request, "tools"),
                                     .arguments = iso_json_get(request, "chat_template_kwargs")};
    iso_rendering rendering = {0};
    iso_status status = iso_clean_messages(
        json_is_object(request) ? json_object_get(request, "messages") : request, &conversation.messages);
    if (!status)
        status = iso_chat_render(chat, &conversation, true, &rendering);
    if (!status)
        status = encode(tokenizer, rendering.text, false, ids, NULL);
    iso_rendering_free(&rendering);
    json_decref(conversation.messages);
    json_decref(request);
    return status;
}

iso_status iso_chat_prompt(const iso_chat *chat, const iso_tokenizer *tokenizer, const iso_message *messages,
                           size_t count, iso_ids *ids)
{
    json_t *request = json_array();
    for (size_t i = 0; i < count; i++) {
        if (json_array_append_new(
                request, json_pack("{ss ss}", "role", messages[i].role, "content", messages[i].content))) {
            json_decref(request);
            return iso_fail(ISO_INVALID, "message %zu needs a role and a content in UTF-8", i + 1);
        }
    }
    return encode_prompt(chat, tokenizer, request, ids);
}

iso_status iso_chat_prompt_json(const iso_chat *chat, const iso_tokenizer *tokenizer, const char *json,
                                size_t length, iso_ids *ids)
{
    json_t *request;
    ISO_TRY(iso_json_parse(json, length, "the conversation", 1, &request));
    return encode_prompt(chat, tokenizer, request, ids);
}
