#include "prompts.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "../generation.h"
#include "conversation.h"

/* OpenAI's default for completions. */
enum { USUAL_MAX_TOKENS = 16 };

static const char TOO_LONG[] = "context_length_exceeded";

bool serve_need_tokenizer(const serve_model *model, const char *param, serve_error *error)
{
    return model->tokenizer ||
           serve_refuse(error, param, "the model has no tokenizer.json, so \"%s\" cannot hold text", param);
}

bool serve_check_text_size(const serve_model *model, const char *param, size_t bytes, serve_error *error)
{
    enum { BYTES_FOR_A_TOKEN = 128, SPARE_BYTES = 64 << 10 };
    if (bytes <= (size_t)model->context * BYTES_FOR_A_TOKEN + SPARE_BYTES)
        return true;
    serve_set_error(error, 400, TOO_LONG, param,
                    "the prompt has %zu bytes, and the context holds only %d tokens", bytes, model->context);
    return false;
}

size_t serve_count_characters(const char *text, size_t begin, size_t end)
{
    size_t count = 0;
    for (size_t at = begin; at < end; at++)
        count += (text[at] & 0xC0) != 0x80;
    return count;
}

static bool read_ids(const serve_model *model, const json_t *list, iso_ids *ids, serve_error *error)
{
    if (!json_is_array(list))
        return serve_refuse(error, "prompt",
                            "\"prompt\" must be a string, an array of token ids, or an array of either");
    if (!(ids->items = calloc(json_array_size(list) + 1, sizeof *ids->items)))
        return serve_no_memory(error);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *id = json_array_get(list, i);
        if (!json_is_integer(id) || json_integer_value(id) < 0 || json_integer_value(id) >= model->vocabulary)
            return serve_refuse(error, "prompt", "item %zu of \"prompt\" is not a token id from 0 to %d",
                                i + 1, model->vocabulary - 1);
        ids->items[ids->count++] = (int32_t)json_integer_value(id);
    }
    return true;
}

/* A prompt that a client has laid out with a chat template spells a BOS token of its own. */
static void drop_second_bos(const serve_model *model, serve_prompt *prompt)
{
    const int32_t bos = iso_tokenizer_bos(model->tokenizer);
    iso_ids *ids = &prompt->ids;
    iso_offsets *starts = &prompt->starts;
    if (ids->count < 2 || ids->items[0] != bos || ids->items[1] != bos || starts->items[1])
        return;
    memmove(ids->items, ids->items + 1, --ids->count * sizeof *ids->items);
    memmove(starts->items, starts->items + 1, --starts->count * sizeof *starts->items);
}

static bool read_text(const serve_model *model, const json_t *string, const serve_request *request,
                      serve_prompt *prompt, serve_error *error)
{
    const char *text = json_string_value(string);
    const size_t length = json_string_length(string);
    const int flags =
        (request->add_special ? ISO_ADD_SPECIAL : 0) | (request->parse_special ? ISO_PARSE_SPECIAL : 0);
    if (!serve_need_tokenizer(model, "prompt", error) ||
        !serve_check_text_size(model, "prompt", length, error) ||
        !serve_check(
            error, "prompt",
            iso_encode_spans(model->tokenizer, text, length, flags, NULL, 0, &prompt->ids, &prompt->starts)))
        return false;
    drop_second_bos(model, prompt);
    if (!request->echo)
        return true;
    prompt->text = (iso_text){malloc(length + 1), length, length + 1};
    if (!prompt->text.items)
        return serve_no_memory(error);
    memcpy(prompt->text.items, text, length + 1);
    return true;
}

/* An unfinished last character is left to the reply, whose decoder goes on from the same ids. */
static bool decode_prompt(const serve_model *model, const serve_request *request, serve_prompt *prompt,
                          serve_error *error)
{
    iso_offsets *starts = &prompt->starts;
    if (!(starts->items = calloc(prompt->ids.count, sizeof *starts->items)))
        return serve_no_memory(error);
    starts->count = prompt->ids.count;
    if (!model->tokenizer)
        return true;
    iso_decoder *decoder;
    iso_status status = iso_decoder_open(model->tokenizer, NULL, 0, request->skip_special, &decoder);
    for (size_t i = 0; i < prompt->ids.count && !status; i++) {
        starts->items[i] = prompt->text.count;
        status = iso_decoder_push(decoder, prompt->ids.items[i], &prompt->text);
    }
    iso_decoder_close(decoder);
    return serve_check(error, "prompt", status);
}

static bool prepare_echo(const serve_model *model, const serve_request *request, serve_prompt *prompt,
                         serve_error *error)
{
    if (!prompt->text.items && !decode_prompt(model, request, prompt, error))
        return false;
    for (size_t i = 0, byte = 0, character = 0; i < prompt->starts.count; i++) {
        character += serve_count_characters(prompt->text.items, byte, prompt->starts.items[i]);
        byte = prompt->starts.items[i];
        const bool is_inside =
            byte < prompt->text.count && !serve_count_characters(prompt->text.items, byte, byte + 1);
        prompt->starts.items[i] = character - is_inside;
    }
    return true;
}

static bool fit_context(const serve_model *model, const serve_request *request, serve_prompt *prompt,
                        serve_error *error)
{
    const size_t tokens = prompt->ids.count;
    prompt->max_tokens = request->settings.max_tokens;
    if (prompt->max_tokens < 0)
        prompt->max_tokens =
            cli_token_limit(&model->sampling, tokens, request->chat ? INT_MAX : USUAL_MAX_TOKENS);
    const char *param = request->chat ? "messages" : "prompt";
    if (!tokens)
        return serve_refuse(error, param, "the prompt is empty, and the model needs a token to go on from");
    if (tokens + (prompt->max_tokens > 0) <= (size_t)model->context)
        return true;
    serve_set_error(error, 400, TOO_LONG, param,
                    "the prompt has %zu tokens, and the context holds %d, new ones included", tokens,
                    model->context);
    return false;
}

static bool read_prompt(const serve_model *model, json_t *source, serve_request *request, serve_error *error)
{
    serve_prompt *prompt = &request->prompts[request->prompt_count++];
    prompt->seed = request->settings.seed;
    bool read;
    if (request->chat)
        read = serve_need_tokenizer(model, "messages", error) &&
               serve_read_conversation(model, source, &request->tools, &prompt->ids, error);
    else if (json_is_string(source))
        read = read_text(model, source, request, prompt, error);
    else
        read = read_ids(model, source, &prompt->ids, error);
    return read && fit_context(model, request, prompt, error) &&
           (!request->echo || prepare_echo(model, request, prompt, error));
}

bool serve_read_prompts(const serve_model *model, json_t *body, serve_request *request, serve_error *error)
{
    json_t *source = request->chat ? body : serve_member(body, "prompt");
    const json_t *first = json_array_get(source, 0);
    const bool is_list = json_is_string(first) || json_is_array(first);
    const size_t count = is_list ? json_array_size(source) : 1;
    if (count > (size_t)(model->most_choices / request->n))
        return serve_refuse(error, request->n > 1 ? "n" : "prompt",
                            "a request can have at most %d choices, which are its prompts times \"n\"",
                            model->most_choices);
    if (!(request->prompts = calloc(count + 1, sizeof *request->prompts)))
        return serve_no_memory(error);
    for (size_t i = 0; i < count; i++)
        if (!read_prompt(model, is_list ? json_array_get(source, i) : source, request, error))
            return false;
    return true;
}
