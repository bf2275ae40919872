/* A client that waits for a response: sending to it, and noticing that it has gone. */
#ifndef SERVE_CLIENT_H
#define SERVE_CLIENT_H

#include <event2/event.h>
#include <event2/http.h>

#include "error.h"

/* Called once, last: when the response has been sent in full, or else `abandoned`. */
typedef void serve_client_callback(void *context, bool abandoned);

/* Stays at one address until its callback. */
typedef struct {
    struct evhttp_request *request; /* NULL once the callback is called */
    struct evhttp_connection *connection;
    struct event *watch;
    bool streaming;
    serve_client_callback *on_end;
    void *context;
} serve_client;

/* Returns false if memory runs out, and the request is then still the caller's to answer. */
bool serve_open_client(serve_client *client, struct evhttp_request *request, serve_client_callback *on_end,
                       void *context);

void serve_start_stream(serve_client *client);

/* Empties `bytes` into the stream. */
void serve_send_events(serve_client *client, struct evbuffer *bytes);

/* What has been sent to the client but not yet taken by the system. */
size_t serve_unsent_bytes(const serve_client *client);

/* These three may call the callback before they return. */
void serve_finish_client(serve_client *client, struct evbuffer *bytes);
void serve_fail_client(serve_client *client, const serve_error *error);
void serve_drop_client(serve_client *client);

#endif
