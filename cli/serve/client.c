#include "client.h"

#include <event2/bufferevent.h>
#include <poll.h>
#include <strings.h>

#include "http.h"

/* Only Linux has it. macOS reports a half-closed socket as POLLHUP. */
#ifndef POLLRDHUP
#define POLLRDHUP 0
#endif

static void end(serve_client *client, bool abandoned)
{
    evhttp_connection_set_closecb(client->connection, NULL, NULL);
    event_free(client->watch);
    client->request = NULL;
    client->on_end(client->context, abandoned);
}

static void on_sent(struct evhttp_request *request, void *client)
{
    serve_time_reading(evhttp_request_get_connection(request), true);
    end(client, false);
}

static void on_closed(struct evhttp_connection *connection, void *context)
{
    (void)connection;
    serve_client *client = context;
    /* When a write fails, libevent detaches an unfinished request and leaves it to its handler. */
    if (!evhttp_request_get_connection(client->request))
        evhttp_request_free(client->request);
    end(client, true);
}

static evutil_socket_t socket_of(const serve_client *client)
{
    return bufferevent_getfd(evhttp_connection_get_bufferevent(client->connection));
}

/* libevent does not read while a response is due, so it would notice a departure only by writing. */
static void check_presence(evutil_socket_t unused, short what, void *context)
{
    (void)unused, (void)what;
    serve_client *client = context;
    struct pollfd hangup = {socket_of(client), POLLIN | POLLRDHUP};
    if (poll(&hangup, 1, 0) > 0 && hangup.revents & ~POLLIN) {
        serve_drop_client(client);
        return;
    }
    /* A next request keeps the socket readable, so from now on a timer asks. */
    event_assign(client->watch, event_get_base(client->watch), -1, 0, check_presence, client);
    event_add(client->watch, &(struct timeval){.tv_usec = 250000});
}

bool serve_open_client(serve_client *client, struct evhttp_request *request, serve_client_callback *on_end,
                       void *context)
{
    struct evhttp_connection *connection = evhttp_request_get_connection(request);
    *client = (serve_client){request, connection, .on_end = on_end, .context = context};
    client->watch =
        event_new(evhttp_connection_get_base(connection), socket_of(client), EV_READ, check_presence, client);
    if (!client->watch)
        return false;
    event_add(client->watch, NULL);
    serve_time_reading(connection, false);
    evhttp_connection_set_closecb(connection, on_closed, client);
    evhttp_request_set_on_complete_cb(request, on_sent, client);
    return true;
}

void serve_start_stream(serve_client *client)
{
    /* Without chunks, as in HTTP/1.0, only closing can end a stream. Later versions keep alive unasked. */
    struct evkeyvalq *asked = evhttp_request_get_input_headers(client->request);
    const char *wish = evhttp_find_header(asked, "Connection");
    if (wish && strcasecmp(wish, "close") != 0)
        evhttp_remove_header(asked, "Connection");
    struct evkeyvalq *headers = evhttp_request_get_output_headers(client->request);
    evhttp_add_header(headers, "Content-Type", "text/event-stream");
    evhttp_add_header(headers, "Cache-Control", "no-cache");
    evhttp_add_header(headers, "X-Accel-Buffering", "no");
    evhttp_send_reply_start(client->request, HTTP_OK, "OK");
    client->streaming = true;
}

void serve_send_events(serve_client *client, struct evbuffer *bytes)
{
    evhttp_send_reply_chunk(client->request, bytes);
}

size_t serve_unsent_bytes(const serve_client *client)
{
    return evbuffer_get_length(bufferevent_get_output(evhttp_connection_get_bufferevent(client->connection)));
}

void serve_finish_client(serve_client *client, struct evbuffer *bytes)
{
    if (client->streaming) {
        serve_send_events(client, bytes);
        evhttp_send_reply_end(client->request);
        return;
    }
    evbuffer_add_buffer(evhttp_request_get_output_buffer(client->request), bytes);
    serve_respond(client->request, HTTP_OK, "application/json");
}

void serve_fail_client(serve_client *client, const serve_error *error)
{
    if (!client->streaming) {
        serve_respond_error(client->request, error);
        return;
    }
    struct evbuffer *event = evhttp_request_get_output_buffer(client->request);
    evbuffer_add_printf(event, "data: ");
    serve_write_error(error, event);
    evbuffer_add_printf(event, "\n\n");
    serve_finish_client(client, event);
}

void serve_drop_client(serve_client *client)
{
    evhttp_connection_free(client->connection);
}
