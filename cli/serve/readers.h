/* The threads that parse and tokenize requests, so that a long one holds up no stream. */
#ifndef SERVE_READERS_H
#define SERVE_READERS_H

#include "queue.h"
#include "reply.h"

enum { SERVE_READERS = 4 };

/* Belongs to the readers from serve_push to `waiting` until it comes out of `done`. */
typedef struct {
    serve_link link;
    bool chat;
    struct evbuffer *body; /* is emptied */
    serve_request *request;
    serve_reply *reply; /* NULL on failure */
    serve_error error;
} serve_reading;

typedef struct {
    const serve_model *model;
    const iso_engine *engine;
    const uint64_t *seed; /* of requests that give none; NULL: a fresh one for each prompt */
    serve_queue waiting, done;
    pthread_t threads[SERVE_READERS];
    int thread_count;
} serve_readers;

/* The caller sets the first three members. The bell is that of `done`. Stop them even if this fails. */
bool serve_start_readers(serve_readers *readers, int bell);

/* Leaves unread what is still waiting. */
void serve_stop_readers(serve_readers *readers);

#endif
