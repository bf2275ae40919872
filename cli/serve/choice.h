/* One of a request's replies: from the engine's events to an element of "choices". */
#ifndef SERVE_CHOICE_H
#define SERVE_CHOICE_H

#include "calls.h"
#include "logprobs.h"

/* It holds what is not yet written out, which without streaming is everything. */
typedef struct {
    const serve_request *request;
    const serve_prompt *prompt;
    int index;
    uint64_t nonce; /* names its tool calls */

    iso_decoder *decoder; /* NULL without a tokenizer */
    iso_text text;
    size_t ready; /* the bytes of `text` that are certain to be content */
    serve_call_watch watch;
    json_t *calls;

    /* Text offsets come from a decoder that holds nothing back for stop strings. */
    iso_decoder *counter;
    iso_text counted;
    size_t characters;

    serve_logprobs logprobs;
    struct evbuffer *ids;
    int new_tokens;
    bool started, introduced; /* has had an event; has been written out */
    const char *finish_reason;
} serve_choice;

/* `choice` starts zeroed. Close it even if this fails. */
bool serve_open_choice(serve_choice *choice, const serve_model *model, const serve_request *request,
                       int index, uint64_t nonce, serve_error *error);
void serve_close_choice(serve_choice *choice);

/* Returns whether there is now something to write. */
bool serve_add_event(serve_choice *choice, serve_writer *writer, const iso_event *event);

void serve_put_choice(serve_choice *choice, serve_writer *writer, struct evbuffer *out);

#endif
