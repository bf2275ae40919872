/* Rows with a prompt and an answer: conversations, prompt and completion, ShareGPT and Alpaca. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "formats/data/row.h"
#include "formats/json.h"
#include "formats/template/conversation.h"

static iso_status add_turn(json_t *messages, const char *role, const char *text, size_t length)
{
    json_t *message = json_pack("{s:s, s:s%}", "role", role, "content", text, length);
    return json_array_append_new(messages, message) ? iso_no_memory() : ISO_OK;
}

/* Adds the messages of a column that holds a list, or else one turn of `role` with the column's text. */
static iso_status add_column(json_t *messages, json_t *row, const char *name, const char *role)
{
    json_t *value = iso_column(row, name);
    if (json_is_array(value))
        return json_array_extend(messages, value) ? iso_no_memory() : ISO_OK;
    iso_text text = {0};
    iso_status status = iso_append_column(row, name, &text);
    if (!status)
        status = add_turn(messages, role, text.items, text.count);
    free(text.items);
    return status;
}

/* ShareGPT and Alpaca files keep the system prompt in a column of its own. */
static iso_status add_system_column(json_t *messages, json_t *row)
{
    return json_string_length(iso_column(row, "system")) ? add_column(messages, row, "system", "system")
                                                         : ISO_OK;
}

static bool has_spelling(const iso_row_context *context, json_t *messages)
{
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *content = json_object_get(json_array_get(messages, i), "content");
        if (iso_spells_special(context, json_string_value(content), json_string_length(content)))
            return true;
    }
    return false;
}

/* Chooses the turns that carry loss: the assistant's, from `first_answer` on, unless their "weight" is 0. */
static iso_status choose_answers(const iso_row_context *context, json_t *messages, size_t first_answer,
                                 const char *name, bool *trained)
{
    bool found = false;
    for (size_t i = json_array_size(messages); i-- > first_answer;) {
        const json_t *message = json_array_get(messages, i), *weight = iso_json_get(message, "weight");
        if (!iso_is_answer(message))
            continue;
        if (weight &&
            !(json_is_number(weight) && (json_number_value(weight) == 0 || json_number_value(weight) == 1)))
            return iso_fail(ISO_UNSUPPORTED, "message %zu: \"weight\" must be 0 or 1", i + 1);
        trained[i] = (!weight || json_number_value(weight) == 1) &&
                     !(found && context->loss_on == ISO_LOSS_LAST_ANSWER);
        found = true;
    }
    if (!found && !context->options->whole_rows)
        return iso_fail(ISO_INVALID, "\"%s\" has no assistant turn, so there is nothing to learn from it",
                        name);
    return ISO_OK;
}

/* `name` is the column that holds the answers. */
static iso_status encode_conversation(const iso_row_context *context, json_t *row, json_t *messages,
                                      size_t first_answer, const char *name, iso_row_tokens *document)
{
    iso_conversation conversation = {.arguments = iso_column(row, "chat_template_kwargs"),
                                     .parse_special = context->options->parse_special};
    bool *trained = calloc(json_array_size(messages) + 1, sizeof *trained);
    iso_status status = trained ? iso_clean_messages(messages, &conversation.messages) : iso_no_memory();
    if (!status)
        status = iso_list_column(row, "tools", &conversation.tools);
    if (!status && context->loss_on != ISO_LOSS_ALL)
        status = choose_answers(context, conversation.messages, first_answer, name, trained);
    if (!status)
        status = iso_chat_example(context->chat, context->tokenizer, &conversation, trained, &document->ids,
                                  &document->is_target);
    document->spelled = has_spelling(context, conversation.messages);
    json_decref(conversation.messages);
    json_decref(conversation.tools);
    free(trained);
    return status;
}

iso_status iso_read_messages_row(const iso_row_context *context, json_t *row, const char *first,
                                 const char *second, iso_row_tokens *document)
{
    (void)second;
    json_t *turns, *messages = json_array();
    iso_status status = iso_list_column(row, first, &turns);
    if (!status && strcmp(first, "messages") != 0 && !iso_opens_with_system(turns))
        status = add_system_column(messages, row);
    if (!status && turns && json_array_extend(messages, turns))
        status = iso_no_memory();
    if (!status)
        status = encode_conversation(context, row, messages, 0, first, document);
    json_decref(turns);
    json_decref(messages);
    return status;
}

/* Takes over `text`, which holds the prompt if `status` is ISO_OK. */
static iso_status complete_plainly(const iso_row_context *context, json_t *row, const char *answer,
                                   iso_status status, iso_text *text, iso_row_tokens *document)
{
    const size_t prompt_length = text->count;
    if (!status)
        status = iso_append_column(row, answer, text);
    if (!status)
        status = iso_plain_document(context, text, prompt_length, document);
    free(text->items);
    return status;
}

/* Takes over `messages`, which holds the prompt if `status` is ISO_OK. */
static iso_status complete_chat(const iso_row_context *context, json_t *row, const char *answer,
                                iso_status status, json_t *messages, iso_row_tokens *document)
{
    const size_t first_answer = json_array_size(messages);
    if (!status)
        status = add_column(messages, row, answer, "assistant");
    if (!status)
        status = encode_conversation(context, row, messages, first_answer, answer, document);
    json_decref(messages);
    return status;
}

iso_status iso_read_completion_row(const iso_row_context *context, json_t *row, const char *first,
                                   const char *second, iso_row_tokens *document)
{
    const bool has_turns = json_is_array(iso_column(row, first));
    if (has_turns || json_is_array(iso_column(row, second)) || context->style == ISO_STYLE_CHAT) {
        json_t *messages = json_array();
        iso_status status = has_turns ? ISO_OK : add_system_column(messages, row);
        if (!status)
            status = add_column(messages, row, first, "user");
        return complete_chat(context, row, second, status, messages, document);
    }
    iso_text text = {0};
    document->plain_prompt = context->style == ISO_STYLE_DEFAULT && iso_chat_has_template(context->chat);
    return complete_plainly(context, row, second, iso_append_column(row, first, &text), &text, document);
}

static iso_status append_string(iso_text *text, const char *string)
{
    return iso_extend(text, string, strlen(string));
}

/* Appends the instruction, and then `separator` and the input if there is one. */
static iso_status append_task(json_t *row, const char *instruction, const char *separator, iso_text *text)
{
    ISO_TRY(iso_append_column(row, instruction, text));
    const size_t without_input = text->count;
    ISO_TRY(append_string(text, separator));
    ISO_TRY(iso_append_column(row, "input", text));
    if (text->count == without_input + strlen(separator))
        text->count = without_input;
    return ISO_OK;
}

static iso_status add_history(json_t *messages, const json_t *history)
{
    for (size_t i = 0; i < json_array_size(history); i++) {
        const char *question, *answer;
        size_t question_length, answer_length;
        if (json_unpack(json_array_get(history, i), "[s%s%!]", &question, &question_length, &answer,
                        &answer_length))
            return iso_fail(ISO_INVALID,
                            "\"history\"[%zu] must be a pair of strings: an instruction and its answer", i);
        ISO_TRY(add_turn(messages, "user", question, question_length));
        ISO_TRY(add_turn(messages, "assistant", answer, answer_length));
    }
    return ISO_OK;
}

static iso_status alpaca_turns(json_t *row, const char *instruction, const json_t *history, json_t *messages)
{
    ISO_TRY(add_system_column(messages, row));
    ISO_TRY(add_history(messages, history));
    iso_text task = {0};
    iso_status status = append_task(row, instruction, "\n\n", &task);
    if (!status)
        status = add_turn(messages, "user", task.items, task.count);
    free(task.items);
    return status;
}

/* The section headings that models tuned on Alpaca expect. A "system" column gives the preamble. */
static iso_status alpaca_prompt(json_t *row, const char *instruction, const json_t *history, iso_text *text)
{
    if (json_array_size(history))
        return iso_fail(ISO_UNSUPPORTED,
                        "a row with a \"history\" needs a chat template; pass --chat-template FILE");
    ISO_TRY(iso_append_column(row, "system", text));
    ISO_TRY(append_string(text, text->count ? "\n\n### Instruction:\n" : "### Instruction:\n"));
    ISO_TRY(append_task(row, instruction, "\n\n### Input:\n", text));
    return append_string(text, "\n\n### Response:\n");
}

iso_status iso_read_alpaca_row(const iso_row_context *context, json_t *row, const char *first,
                               const char *second, iso_row_tokens *document)
{
    json_t *history;
    ISO_TRY(iso_list_column(row, "history", &history));
    iso_status status;
    if (context->style == ISO_STYLE_CHAT ||
        (context->style == ISO_STYLE_DEFAULT && iso_chat_has_template(context->chat))) {
        json_t *messages = json_array();
        status = complete_chat(context, row, second, alpaca_turns(row, first, history, messages), messages,
                               document);
    } else {
        iso_text text = {0};
        status = complete_plainly(context, row, second, alpaca_prompt(row, first, history, &text), &text,
                                  document);
    }
    json_decref(history);
    return status;
}
