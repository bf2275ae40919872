/* libevent's HTTP server, set up so that every error that it sends is in OpenAI's shape. */
#ifndef SERVE_HTTP_H
#define SERVE_HTTP_H

#include <event2/http.h>

#include "error.h"

/* Starts zeroed. */
typedef struct {
    struct evhttp *server;
    struct evhttp_bound_socket *socket;
    bool on_loopback;
    char url[128];
} serve_http;

/* Port 0 takes a free one. Returns 0 or an exit code. */
int serve_listen(serve_http *http, struct event_base *base, const char *host, int port, int max_request_bytes,
                 int idle_seconds);

/* Connections that are open stay so. */
void serve_stop_listening(serve_http *http);

void serve_close_http(serve_http *http);

/* Whether a client that sends nothing counts as idle. One that waits for its response has nothing to send. */
void serve_time_reading(struct evhttp_connection *connection, bool timed);

/* Sends what is in the request's output buffer. */
void serve_respond(struct evhttp_request *request, int status, const char *content_type);
void serve_respond_error(struct evhttp_request *request, const serve_error *error);

#endif
