#include "choice.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "../inference.h"
#include "prompts.h"

static iso_status open_decoder(const serve_choice *choice, const serve_model *model, iso_decoder **decoder)
{
    const iso_ids *ids = &choice->prompt->ids;
    /* A chat's answer is a text of its own, so a space that only marks its first word is dropped. */
    return iso_decoder_open(model->tokenizer, ids->items, choice->request->chat ? 0 : ids->count,
                            choice->request->skip_special, decoder);
}

static iso_status open_decoders(serve_choice *choice, const serve_model *model)
{
    const serve_request *request = choice->request;
    iso_status status = open_decoder(choice, model, &choice->decoder);
    for (size_t i = 0; i < json_array_size(request->stops) && !status; i++) {
        const json_t *stop = json_array_get(request->stops, i);
        status = iso_decoder_add_stop(choice->decoder, json_string_value(stop), json_string_length(stop));
    }
    if (!status && request->logprobs && !request->chat)
        status = open_decoder(choice, model, &choice->counter);
    return status;
}

bool serve_open_choice(serve_choice *choice, const serve_model *model, const serve_request *request,
                       int index, uint64_t nonce, serve_error *error)
{
    *choice = (serve_choice){request, &request->prompts[index / request->n], index, nonce};
    if (!serve_open_logprobs(&choice->logprobs, model, request) || !(choice->ids = evbuffer_new()))
        return serve_no_memory(error);
    choice->characters = serve_count_characters(choice->prompt->text.items, 0, choice->prompt->text.count);
    return !model->tokenizer || serve_check(error, "stop", open_decoders(choice, model));
}

void serve_close_choice(serve_choice *choice)
{
    iso_decoder_close(choice->decoder);
    iso_decoder_close(choice->counter);
    free(choice->text.items);
    free(choice->counted.items);
    json_decref(choice->calls);
    serve_close_logprobs(&choice->logprobs);
    if (choice->ids)
        evbuffer_free(choice->ids);
}

static void start(serve_choice *choice, serve_writer *writer)
{
    const serve_prompt *prompt = choice->prompt;
    const serve_request *request = choice->request;
    choice->started = true;
    if (request->echo && request->logprobs)
        serve_add_logprob(&choice->logprobs, writer, &(iso_event){.id = prompt->ids.items[0]}, 0);
    if (!prompt->text.count)
        return;
    if ((choice->text.items = malloc(prompt->text.count))) {
        choice->text.count = choice->text.capacity = prompt->text.count;
        memcpy(choice->text.items, prompt->text.items, prompt->text.count);
    }
    writer->failed |= !choice->text.items;
}

static void add_new_token(serve_choice *choice, serve_writer *writer, const iso_event *event)
{
    choice->new_tokens++;
    if (choice->request->return_token_ids)
        serve_put_item(writer, choice->ids, json_integer(event->id));
    if (choice->request->logprobs)
        serve_add_logprob(&choice->logprobs, writer, event, choice->characters);
    if (!choice->decoder || event->finish == ISO_FINISH_STOP)
        return;
    writer->failed |= iso_decoder_push(choice->decoder, event->id, &choice->text) != ISO_OK;
    if (!choice->counter)
        return;
    choice->counted.count = 0;
    writer->failed |= iso_decoder_push(choice->counter, event->id, &choice->counted) != ISO_OK;
    choice->characters += serve_count_characters(choice->counted.items, 0, choice->counted.count);
}

static bool met_stop_string(const serve_choice *choice)
{
    return choice->decoder && iso_decoder_stopped(choice->decoder);
}

static void finish(serve_choice *choice, iso_finish reason)
{
    choice->finish_reason = reason == ISO_FINISH_STOP || met_stop_string(choice) ? "stop" : "length";
    if (choice->request->tools && choice->text.count) {
        size_t waiting = choice->text.count - choice->ready;
        choice->calls =
            serve_take_calls(choice->request->tools, choice->text.items + choice->ready, &waiting);
        choice->text.count = choice->ready + waiting;
    }
    if (choice->calls && strcmp(choice->finish_reason, "stop") == 0)
        choice->finish_reason = "tool_calls";
    choice->ready = choice->text.count;
}

bool serve_add_event(serve_choice *choice, serve_writer *writer, const iso_event *event)
{
    const serve_request *request = choice->request;
    iso_text *text = &choice->text;
    const size_t before = text->count;
    if (!choice->started)
        start(choice, writer);
    if (event->id >= 0 && (size_t)event->position < choice->prompt->ids.count)
        serve_add_logprob(&choice->logprobs, writer, event, choice->prompt->starts.items[event->position]);
    else if (event->id >= 0)
        add_new_token(choice, writer, event);
    if (event->finish && choice->decoder)
        writer->failed |= iso_decoder_flush(choice->decoder, text) != ISO_OK;
    writer->bytes += text->count - before;

    if (!request->tools)
        choice->ready = text->count;
    else if (text->count)
        choice->ready +=
            serve_plain_length(&choice->watch, text->items + choice->ready, text->count - choice->ready);
    if (event->finish || met_stop_string(choice))
        finish(choice, event->finish);
    return choice->ready || choice->finish_reason || !choice->introduced || request->logprobs ||
           request->return_token_ids;
}

static json_t *take_text(serve_choice *choice)
{
    iso_text *text = &choice->text;
    if (!choice->ready)
        return json_string("");
    json_t *taken = json_stringn(text->items, choice->ready);
    text->count -= choice->ready;
    memmove(text->items, text->items + choice->ready, text->count);
    choice->ready = 0;
    return taken;
}

static json_t *calls_json(const serve_choice *choice, serve_writer *writer)
{
    json_t *list = json_array();
    const size_t count = choice->request->parallel_calls ? json_array_size(choice->calls) : 1;
    for (size_t i = 0; i < count; i++) {
        /* Mistral's templates take only ids of nine letters and digits. */
        json_t *id =
            json_sprintf("%09" PRIx64, (choice->nonce + ((uint64_t)choice->index << 16) + i) & 0xFFFFFFFFF);
        json_t *index = choice->request->stream ? json_integer((json_int_t)i) : NULL;
        json_t *call = json_pack("{so* so ss sO}", "index", index, "id", id, "type", "function", "function",
                                 json_array_get(choice->calls, i));
        writer->failed |= json_array_append_new(list, call) != 0;
    }
    return list;
}

static json_t *take_message(serve_choice *choice, serve_writer *writer)
{
    json_t *calls = choice->calls ? calls_json(choice, writer) : NULL;
    json_t *content = calls && !choice->ready ? json_null() : take_text(choice);
    return json_pack("{ss* so so*}", "role", choice->introduced ? NULL : "assistant", "content", content,
                     "tool_calls", calls);
}

void serve_put_choice(serve_choice *choice, serve_writer *writer, struct evbuffer *out)
{
    const serve_request *request = choice->request;
    const char *message = request->stream ? "delta" : "message";
    serve_put(writer, out, "{\"index\":%d,\"%s\":", choice->index, request->chat ? message : "text");
    serve_put_json(writer, out, request->chat ? take_message(choice, writer) : take_text(choice));
    serve_put(writer, out, ",\"logprobs\":%s", request->logprobs ? "" : "null");
    if (request->logprobs)
        serve_put_logprobs(&choice->logprobs, writer, out);
    if (request->return_token_ids) {
        serve_put(writer, out, ",");
        serve_put_list(writer, out, "token_ids", choice->ids);
    }
    if (request->return_token_ids && !choice->introduced) {
        serve_put(writer, out, ",\"prompt_token_ids\":");
        serve_put_json(writer, out, cli_json_ids(choice->prompt->ids.items, choice->prompt->ids.count));
    }
    if (choice->finish_reason)
        serve_put(writer, out, ",\"seed\":%" PRId64 ",\"finish_reason\":\"%s\"}",
                  (int64_t)choice->prompt->seed, choice->finish_reason);
    else
        serve_put(writer, out, ",\"finish_reason\":null}");
    choice->introduced = true;
}
