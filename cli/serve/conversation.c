#include "conversation.h"

#include <stdlib.h>
#include <string.h>

#include "prompts.h"

bool serve_template_shows_tools(const iso_chat *chat, const iso_tokenizer *tokenizer)
{
    static const char *const REQUESTS[] = {
        "[{\"role\": \"user\", \"content\": \"a\"}]",
        "{\"messages\": [{\"role\": \"user\", \"content\": \"a\"}], \"tools\": [{\"type\": \"function\", "
        "\"function\": {\"name\": \"f\", \"description\": \"d\", \"parameters\": {}}}]}"};
    iso_ids ids[2] = {0};
    bool rendered = true;
    for (int i = 0; i < 2 && rendered; i++)
        rendered = !iso_chat_prompt_json(chat, tokenizer, REQUESTS[i], strlen(REQUESTS[i]), &ids[i]);
    free(ids[0].items);
    free(ids[1].items);
    return !rendered || ids[0].count != ids[1].count;
}

static bool add_name(const json_t *tool, json_t *names, serve_error *error)
{
    const json_t *function = json_object_get(tool, "function"), *name = json_object_get(function, "name");
    if (!serve_is_word(json_object_get(tool, "type"), "function") || !json_string_length(name))
        return serve_refuse(error, "tools",
                            "each tool must be {\"type\": \"function\", \"function\": {\"name\": ...}}");
    if (json_is_true(json_object_get(function, "strict")))
        return serve_refuse(error, "tools",
                            "\"strict\": true is not implemented, since replies are not held to a schema");
    return !json_object_set_new(names, json_string_value(name), json_true()) || serve_no_memory(error);
}

static bool read_tools(const serve_model *model, const json_t *body, json_t **names, serve_error *error)
{
    const json_t *tools = serve_member(body, "tools"), *choice = serve_member(body, "tool_choice");
    if (choice && !serve_is_word(choice, "auto") && !serve_is_word(choice, "none"))
        return serve_refuse(error, "tool_choice",
                            "\"tool_choice\" can be \"auto\" or \"none\"; forcing a call is not implemented");
    if (tools && !json_is_array(tools))
        return serve_refuse(error, "tools", "\"tools\" must be an array");
    if (!json_array_size(tools) || serve_is_word(choice, "none"))
        return true;
    if (!model->shows_tools)
        return serve_refuse(error, "tools",
                            "the model's chat template has no place for \"tools\"; serve another model, or "
                            "pass --chat-template");
    if (!(*names = json_object()))
        return serve_no_memory(error);
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (!add_name(json_array_get(tools, i), *names, error))
            return false;
    return true;
}

/* OpenAI sends a call's arguments as a string of JSON, which a template would quote a second time. */
static bool unquote_arguments(json_t *function, serve_error *error)
{
    const json_t *text = json_object_get(function, "arguments");
    if (!json_is_string(text))
        return true;
    json_t *arguments = json_string_length(text) ? json_loadb(json_string_value(text),
                                                              json_string_length(text), JSON_ALLOW_NUL, NULL)
                                                 : json_object();
    if (!arguments)
        return serve_refuse(error, "messages",
                            "a tool call's \"arguments\" must be a JSON object in a string");
    return !json_object_set_new(function, "arguments", arguments) || serve_no_memory(error);
}

static bool adapt_message(json_t *message, serve_error *error)
{
    const json_t *calls = json_object_get(message, "tool_calls");
    /* Few templates know the role "developer", and some fail on a missing content. */
    if (serve_is_word(json_object_get(message, "role"), "developer") &&
        json_object_set_new(message, "role", json_string("system")))
        return serve_no_memory(error);
    if (json_array_size(calls) && !serve_member(message, "content") &&
        json_object_set_new(message, "content", json_string("")))
        return serve_no_memory(error);
    for (size_t i = 0; i < json_array_size(calls); i++)
        if (!unquote_arguments(json_object_get(json_array_get(calls, i), "function"), error))
            return false;
    return true;
}

static bool check_variables(const json_t *variables, serve_error *error)
{
    static const char *const RESERVED[] = {"messages", "tools", "add_generation_prompt"};
    for (size_t i = 0; i < sizeof RESERVED / sizeof *RESERVED; i++)
        if (json_object_get(variables, RESERVED[i]))
            return serve_refuse(error, "chat_template_kwargs", "\"chat_template_kwargs\" cannot set \"%s\"",
                                RESERVED[i]);
    return true;
}

bool serve_read_conversation(const serve_model *model, json_t *body, json_t **names, iso_ids *ids,
                             serve_error *error)
{
    const json_t *messages = json_object_get(body, "messages");
    if (!json_array_size(messages))
        return serve_refuse(error, "messages", "\"messages\" must be an array of one message or more");
    if (!read_tools(model, body, names, error) ||
        !check_variables(json_object_get(body, "chat_template_kwargs"), error))
        return false;
    if (!*names)
        json_object_del(body, "tools");
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (!adapt_message(json_array_get(messages, i), error))
            return false;
    char *text = json_dumps(body, JSON_COMPACT);
    if (!text)
        return serve_no_memory(error);
    const size_t length = strlen(text);
    const bool encoded = serve_check_text_size(model, "messages", length, error) &&
                         serve_check(error, "messages",
                                     iso_chat_prompt_json(model->chat, model->tokenizer, text, length, ids));
    free(text);
    return encoded;
}
