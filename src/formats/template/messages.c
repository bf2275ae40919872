/* Checks messages before a template sees them, since templates drop or garble what they do not expect. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "formats/json.h"
#include "formats/template/conversation.h"

static const char *const roles[][2] = {
    {"system", "system"},   {"user", "user"},        {"assistant", "assistant"}, {"tool", "tool"},
    {"human", "user"},      {"gpt", "assistant"},    {"chatgpt", "assistant"},   {"bot", "assistant"},
    {"model", "assistant"}, {"observation", "tool"}, {"developer", "developer"}, {"ipython", "ipython"},
};

static const char *written_role(const json_t *message)
{
    return iso_json_string(message, "role", iso_json_string(message, "from", NULL));
}

/* NULL if the role is missing or unknown. */
static const char *standard_role(const json_t *message)
{
    const char *role = written_role(message);
    for (size_t i = 0; role && i < ISO_COUNT(roles); i++)
        if (!strcasecmp(role, roles[i][0]))
            return roles[i][1];
    return NULL;
}

bool iso_is_answer(const json_t *clean_message)
{
    return !strcmp(iso_json_string(clean_message, "role", ""), "assistant");
}

bool iso_opens_with_system(const json_t *messages)
{
    const char *role = standard_role(json_array_get(messages, 0));
    return role && !strcmp(role, "system");
}

static iso_status append_parts(const json_t *parts, iso_text *text)
{
    ISO_TRY(iso_reserve(text, 1));
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *part = json_array_get(parts, i), *words = json_object_get(part, "text");
        if (!json_is_string(words))
            return iso_fail(ISO_UNSUPPORTED,
                            "part %zu of \"content\" has no \"text\"; only text is supported", i + 1);
        ISO_TRY(iso_extend(text, "\n", i > 0));
        ISO_TRY(iso_extend(text, json_string_value(words), json_string_length(words)));
    }
    return ISO_OK;
}

/* A list of text parts becomes one string. A tool's result may be any value. */
static iso_status set_content(json_t *message, json_t *content, const char *role)
{
    const bool is_result = !strcmp(role, "tool") || !strcmp(role, "ipython");
    const bool has_parts =
        json_is_array(content) && (!is_result || json_object_get(json_array_get(content, 0), "text"));
    if (has_parts) {
        iso_text text = {0};
        iso_status status = append_parts(content, &text);
        if (!status && json_object_set_new(message, "content", json_stringn(text.items, text.count)))
            status = iso_no_memory();
        free(text.items);
        return status;
    }
    if (!content && json_array_size(json_object_get(message, "tool_calls")))
        return ISO_OK;
    if (!content || (!json_is_string(content) && !is_result))
        return iso_fail(ISO_INVALID, "\"content\" must be a string");
    return json_object_set(message, "content", content) ? iso_no_memory() : ISO_OK;
}

static iso_status clean_message(json_t *message, json_t *clean)
{
    if (!written_role(message))
        return iso_fail(ISO_INVALID, "it must be an object with a \"role\" and a \"content\"");
    const char *role = standard_role(message);
    if (!role)
        return iso_fail(ISO_INVALID, "the role \"%.40s\" is unknown; use system, user, assistant or tool",
                        written_role(message));
    /* Tables fill in what a message lacks with null or [], and templates test only whether a key is there. */
    for (void *at = json_object_iter(message); at; at = json_object_iter_next(message, at)) {
        const char *key = json_object_iter_key(at);
        json_t *value = json_object_iter_value(at);
        const bool is_filler = json_is_null(value) || (json_is_array(value) && !json_array_size(value));
        if ((!is_filler || !strcmp(key, "content")) && json_object_set(clean, key, value))
            return iso_no_memory();
    }
    if (json_object_set_new(clean, "role", json_string(role)))
        return iso_no_memory();
    json_t *content = iso_json_get(message, "content");
    return set_content(clean, content ? content : iso_json_get(message, "value"), role);
}

iso_status iso_clean_messages(json_t *messages, json_t **clean)
{
    *clean = NULL;
    if (!json_array_size(messages))
        return iso_fail(ISO_INVALID, "a conversation must be an array of one message or more");
    json_t *result = json_array();
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const iso_status status = json_array_append_new(result, json_object())
                                      ? iso_no_memory()
                                      : clean_message(json_array_get(messages, i), json_array_get(result, i));
        if (status) {
            json_decref(result);
            return iso_fail(status, "message %zu: %s", i + 1, iso_error_message());
        }
    }
    *clean = result;
    return ISO_OK;
}
