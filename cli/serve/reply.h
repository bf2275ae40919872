/* From the engine's events to the bytes of a response, whole or as a stream. */
#ifndef SERVE_REPLY_H
#define SERVE_REPLY_H

#include "request.h"

typedef struct serve_reply serve_reply;

/* The reply's ids come from `nonce`. The request must outlive it. Returns NULL on failure. */
serve_reply *serve_open_reply(const serve_model *model, const serve_request *request, uint64_t nonce,
                              serve_error *error);
void serve_close_reply(serve_reply *reply);

typedef enum {
    SERVE_GOING,
    SERVE_CHOICE_STOPPED, /* by a stop string, which the engine does not know of */
    SERVE_COMPLETE,
    SERVE_FAILED
} serve_progress;

/* Appends to `out` what can be sent now. Events of a choice that has ended are ignored. */
serve_progress serve_reply_add(serve_reply *reply, int choice, const iso_event *event, struct evbuffer *out,
                               serve_error *error);

/* How much of a reply without streaming is waiting for its end. */
size_t serve_reply_held_bytes(const serve_reply *reply);

#endif
