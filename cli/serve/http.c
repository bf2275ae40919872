#include "http.h"

#include <errno.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/listener.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../output.h"

enum { MAX_HEADER_BYTES = 64 << 10, LINGER_SECONDS = 2, BACKLOG = 1024 };

/* libevent gives callbacks on a connection's buffer one argument, and there is one server in a process. */
static int request_limit, idle_limit;

void serve_respond(struct evhttp_request *request, int status, const char *content_type)
{
    evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type", content_type);
    /* libevent would send the body, which the client would take for its next response. */
    if (evhttp_request_get_command(request) == EVHTTP_REQ_HEAD)
        evbuffer_drain(evhttp_request_get_output_buffer(request), SIZE_MAX);
    evhttp_send_reply(request, status, status == 429 ? "Too Many Requests" : NULL, NULL);
}

void serve_time_reading(struct evhttp_connection *connection, bool timed)
{
    const struct timeval limit = {idle_limit};
    bufferevent_set_timeouts(evhttp_connection_get_bufferevent(connection), timed ? &limit : NULL, &limit);
}

void serve_respond_error(struct evhttp_request *request, const serve_error *error)
{
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    if (error->status == 401)
        evhttp_add_header(headers, "WWW-Authenticate", "Bearer");
    if (error->status == 429)
        evhttp_add_header(headers, "Retry-After", "1");
    serve_write_error(error, evhttp_request_get_output_buffer(request));
    serve_respond(request, error->status, "application/json");
}

/* Closing a socket with unread bytes resets it, and a client that is still sending would miss the error. */
static void discard_input(evutil_socket_t socket, short what, void *base)
{
    char unread[1 << 16];
    const ssize_t count = what & EV_READ ? recv(socket, unread, sizeof unread, MSG_DONTWAIT) : 0;
    const bool goes_on = count > 0 || (count < 0 && errno == EAGAIN);
    if (!goes_on ||
        event_base_once(base, socket, EV_READ, discard_input, base, &(struct timeval){LINGER_SECONDS}))
        close(socket);
}

/* The status of the HTML page that `output` holds, or 0 if it holds something else. */
static int error_page_status(struct evbuffer *output)
{
    static const char START[] = "HTTP/1.1 ", END[] = "</HTML>\n";
    enum { LONGEST_PAGE = 512 };
    char page[LONGEST_PAGE + 1];
    const size_t length = evbuffer_get_length(output);
    if (length > LONGEST_PAGE || length < sizeof START + sizeof END)
        return 0;
    /* A connection's output is frozen at its start, even against copying. */
    evbuffer_unfreeze(output, 1);
    const bool copied = evbuffer_copyout(output, page, length) == (ev_ssize_t)length;
    evbuffer_freeze(output, 1);
    page[length] = '\0';
    if (!copied || strncmp(page, START, strlen("HTTP/")) != 0 ||
        strcmp(page + length - strlen(END), END) != 0)
        return 0;
    return (int)strtol(page + strlen(START), NULL, 10);
}

/* libevent answers oversized and malformed requests itself, in HTML, and before version 2.2 has no hook for
 * that. So its page is replaced on the way out. It closes the connection afterwards. */
static void replace_error_page(struct evbuffer *output, const struct evbuffer_cb_info *change,
                               void *connection)
{
    const int status = change->n_added ? error_page_status(output) : 0;
    struct evbuffer *body = status ? evbuffer_new() : NULL;
    if (!body)
        return;
    serve_error error;
    if (status == 413)
        serve_set_error(&error, status, "request_too_large", "",
                        "a request's body can have at most %d bytes; see --max-request-bytes", request_limit);
    else
        serve_set_error(&error, status, NULL, "", "this is not an HTTP request that the server can read");
    serve_write_error(&error, body);
    evbuffer_unfreeze(output, 1);
    evbuffer_drain(output, SIZE_MAX);
    evbuffer_freeze(output, 1);
    evbuffer_add_printf(output,
                        "HTTP/1.1 %d Refused\r\nContent-Type: application/json\r\nContent-Length: %zu\r\n"
                        "Connection: close\r\n\r\n",
                        status, evbuffer_get_length(body));
    evbuffer_add_buffer(output, body);
    evbuffer_free(body);
    const int copy = fcntl(bufferevent_getfd(connection), F_DUPFD_CLOEXEC, 0);
    if (copy >= 0)
        discard_input(copy, EV_READ, bufferevent_get_base(connection));
}

/* The socket stays evhttp's to close, which shuts it down for sending first. */
static struct bufferevent *open_connection(struct event_base *base, void *context)
{
    (void)context;
    struct bufferevent *connection = bufferevent_socket_new(base, -1, 0);
    if (connection)
        evbuffer_add_cb(bufferevent_get_output(connection), replace_error_page, connection);
    return connection;
}

static void resume_listening(evutil_socket_t unused, short what, void *listener)
{
    (void)unused, (void)what;
    evconnlistener_enable(listener);
}

/* Out of file descriptors, accepting again at once would only spin. */
static void pause_listening(struct evconnlistener *listener, void *context)
{
    (void)context;
    if (!event_base_once(evconnlistener_get_base(listener), -1, EV_TIMEOUT, resume_listening, listener,
                         &(struct timeval){.tv_usec = 100000}))
        evconnlistener_disable(listener);
}

static int describe_socket(serve_http *http)
{
    const int socket = evhttp_bound_socket_get_fd(http->socket);
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof address;
    char host[96], port[8];
    /* Connections inherit TCP_NODELAY, without which a token can wait for the last one's receipt. */
    if (setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) ||
        getsockname(socket, (struct sockaddr *)&address, &size) ||
        getnameinfo((struct sockaddr *)&address, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV))
        return cli_error("cannot set up the socket: %s", strerror(errno));
    snprintf(http->url, sizeof http->url, address.ss_family == AF_INET ? "http://%s:%s" : "http://[%s]:%s",
             host, port);
    http->on_loopback = strncmp(host, "127.", 4) == 0 || strcmp(host, "::1") == 0;
    return 0;
}

static int bind_socket(serve_http *http, struct event_base *base, const char *host, int port)
{
    char service[8];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo *found;
    const int unknown = getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (unknown)
        return cli_error("--host %s: %s", host, gai_strerror(unknown));
    struct evconnlistener *listener = evconnlistener_new_bind(
        base, NULL, NULL, LEV_OPT_REUSEABLE | LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_CLOSE_ON_FREE, BACKLOG,
        found->ai_addr, (int)found->ai_addrlen);
    const int cause = errno;
    freeaddrinfo(found);
    if (!listener)
        return cli_error("cannot listen on %s, port %d: %s; choose another --host or --port", host, port,
                         strerror(cause));
    if (!(http->socket = evhttp_bind_listener(http->server, listener))) {
        evconnlistener_free(listener);
        return cli_no_memory();
    }
    evconnlistener_set_error_cb(listener, pause_listening);
    return 0;
}

int serve_listen(serve_http *http, struct event_base *base, const char *host, int port, int max_request_bytes,
                 int idle_seconds)
{
    if (!(http->server = evhttp_new(base)))
        return cli_no_memory();
    request_limit = max_request_bytes;
    idle_limit = idle_seconds;
    evhttp_set_max_body_size(http->server, max_request_bytes);
    evhttp_set_max_headers_size(http->server, MAX_HEADER_BYTES);
    evhttp_set_timeout(http->server, idle_seconds);
    evhttp_set_allowed_methods(http->server, UINT16_MAX & ~EVHTTP_REQ_CONNECT);
    evhttp_set_bevcb(http->server, open_connection, NULL);
    CLI_TRY(bind_socket(http, base, host, port));
    return describe_socket(http);
}

/* The listener stays, since a timer may be about to resume it. */
void serve_stop_listening(serve_http *http)
{
    struct evconnlistener *listener = evhttp_bound_socket_get_listener(http->socket);
    evconnlistener_set_cb(listener, NULL, NULL);
    evconnlistener_disable(listener);
    shutdown(evconnlistener_get_fd(listener), SHUT_RDWR);
}

void serve_close_http(serve_http *http)
{
    if (http->server)
        evhttp_free(http->server);
    http->server = NULL;
}
