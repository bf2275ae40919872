#include "reply.h"

#include <inttypes.h>
#include <stdlib.h>
#include <time.h>

#include "choice.h"

typedef struct {
    serve_choice state;
    struct evbuffer *json; /* without streaming: the choice, written when it ends */
} slot;

struct serve_reply {
    const serve_request *request;
    serve_writer writer;
    char *head; /* the members that every chunk repeats, as an object that is left open */
    int count, ended;
    slot slots[];
};

static char *make_head(const serve_model *model, const serve_request *request, uint64_t nonce)
{
    const char *chat_object = request->stream ? "chat.completion.chunk" : "chat.completion";
    json_t *head = json_pack(
        "{so ss sI ss so}", "id", json_sprintf("%scmpl-%016" PRIx64, request->chat ? "chat" : "", nonce),
        "object", request->chat ? chat_object : "text_completion", "created", (json_int_t)time(NULL), "model",
        model->name, "system_fingerprint", json_sprintf("isobit-arithmetic-%d", iso_arithmetic_version()));
    char *text = json_dumps(head, JSON_COMPACT | JSON_EMBED);
    json_decref(head);
    return text;
}

serve_reply *serve_open_reply(const serve_model *model, const serve_request *request, uint64_t nonce,
                              serve_error *error)
{
    const int count = serve_choice_count(request);
    serve_reply *reply = calloc(1, sizeof *reply + count * sizeof *reply->slots);
    bool opened = (reply && (reply->head = make_head(model, request, nonce))) || serve_no_memory(error);
    for (int i = 0; i < count && opened; i++) {
        slot *s = &reply->slots[reply->count++];
        opened = serve_open_choice(&s->state, model, request, i, nonce, error) &&
                 ((s->json = evbuffer_new()) || serve_no_memory(error));
    }
    if (!opened) {
        serve_close_reply(reply);
        return NULL;
    }
    reply->request = request;
    return reply;
}

void serve_close_reply(serve_reply *reply)
{
    if (!reply)
        return;
    for (slot *s = reply->slots; s < reply->slots + reply->count; s++) {
        serve_close_choice(&s->state);
        if (s->json)
            evbuffer_free(s->json);
    }
    free(reply->head);
    free(reply);
}

static void open_choices(serve_reply *reply, struct evbuffer *out)
{
    serve_put(&reply->writer, out, "%s{%s,\"choices\":[", reply->request->stream ? "data: " : "",
              reply->head);
}

static void close_with_usage(serve_reply *reply, struct evbuffer *out)
{
    size_t prompt = 0, completion = 0;
    for (int i = 0; i < reply->request->prompt_count; i++)
        prompt += reply->request->prompts[i].ids.count;
    for (int i = 0; i < reply->count; i++)
        completion += reply->slots[i].state.new_tokens;
    serve_put(&reply->writer, out,
              "],\"usage\":{\"prompt_tokens\":%zu,\"completion_tokens\":%zu,\"total_tokens\":%zu}}\n", prompt,
              completion, prompt + completion);
}

static void end_stream(serve_reply *reply, struct evbuffer *out)
{
    if (reply->request->include_usage) {
        open_choices(reply, out);
        close_with_usage(reply, out);
        serve_put(&reply->writer, out, "\n");
    }
    serve_put(&reply->writer, out, "data: [DONE]\n\n");
}

static void put_whole(serve_reply *reply, struct evbuffer *out)
{
    open_choices(reply, out);
    for (int i = 0; i < reply->count; i++) {
        serve_put(&reply->writer, out, "%s", i ? "," : "");
        reply->writer.failed |= evbuffer_add_buffer(out, reply->slots[i].json) != 0;
    }
    close_with_usage(reply, out);
}

static void put_chunk(serve_reply *reply, serve_choice *choice, struct evbuffer *out)
{
    open_choices(reply, out);
    serve_put_choice(choice, &reply->writer, out);
    serve_put(&reply->writer, out, "]%s}\n\n", reply->request->include_usage ? ",\"usage\":null" : "");
}

serve_progress serve_reply_add(serve_reply *reply, int choice, const iso_event *event, struct evbuffer *out,
                               serve_error *error)
{
    slot *s = &reply->slots[choice];
    const bool stream = reply->request->stream;
    if (s->state.finish_reason)
        return SERVE_GOING;
    if (event->finish == ISO_FINISH_DIVERGED) {
        serve_set_error(error, 500, NULL, "", "the model's output is not finite; its weights may be damaged");
        return SERVE_FAILED;
    }
    if (serve_add_event(&s->state, &reply->writer, event) && stream)
        put_chunk(reply, &s->state, out);
    const bool ended = s->state.finish_reason, complete = ended && ++reply->ended == reply->count;
    if (ended && !stream)
        serve_put_choice(&s->state, &reply->writer, s->json);
    if (complete)
        (stream ? end_stream : put_whole)(reply, out);
    if (reply->writer.failed) {
        (void)serve_no_memory(error);
        return SERVE_FAILED;
    }
    if (complete)
        return SERVE_COMPLETE;
    return ended && !event->finish ? SERVE_CHOICE_STOPPED : SERVE_GOING;
}

size_t serve_reply_held_bytes(const serve_reply *reply)
{
    return reply->request->stream ? 0 : reply->writer.bytes;
}
