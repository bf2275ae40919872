/* isobit serve: OpenAI's API over HTTP. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "../commands.h"
#include "../data_options.h"
#include "../generation.h"
#include "../output.h"
#include "conversation.h"
#include "http.h"
#include "routes.h"

static const int STOP_SIGNALS[] = {SIGINT, SIGTERM};
enum { STOP_SIGNAL_COUNT = sizeof STOP_SIGNALS / sizeof *STOP_SIGNALS, FAREWELL_SECONDS = 1 };

typedef struct {
    cli_shared shared;
    cli_sampling sampling;
    cli_engine engine;
    iso_chat_options template;
    const char *host, *name, *key;
    int port, max_queue, max_request_bytes, max_output_bytes, idle_seconds, shutdown_seconds;
    bool seeded;
} settings;

typedef struct {
    const settings *settings;
    cli_inference inference;
    iso_chat *chat;
    serve_model model;
    struct event_base *base;
    serve_http http;
    serve_routes routes;
    struct event *signals[STOP_SIGNAL_COUNT], *deadline;
    bool stopping;
} server;

static void cut_off(evutil_socket_t unused, short what, void *context)
{
    (void)unused, (void)what;
    server *s = context;
    serve_error error;
    serve_set_error(&error, 503, NULL, "", "the server is shutting down");
    serve_abort_jobs(s->routes.jobs, &error);
    event_base_loopexit(s->base, &(struct timeval){FAREWELL_SECONDS});
}

static void on_stop_signal(evutil_socket_t number, short what, void *context)
{
    server *s = context;
    if (s->stopping) {
        cut_off(number, what, s);
        return;
    }
    s->stopping = true;
    cli_note("shutting down");
    serve_stop_listening(&s->http);
    serve_drain_jobs(s->routes.jobs);
    evtimer_add(s->deadline, &(struct timeval){s->settings->shutdown_seconds});
}

static int watch_signals(server *s)
{
    signal(SIGPIPE, SIG_IGN);
    for (int i = 0; i < STOP_SIGNAL_COUNT; i++)
        if (!(s->signals[i] = evsignal_new(s->base, STOP_SIGNALS[i], on_stop_signal, s)) ||
            evsignal_add(s->signals[i], NULL))
            return cli_no_memory();
    return (s->deadline = evtimer_new(s->base, cut_off, s)) ? 0 : cli_no_memory();
}

static int read_key(const settings *options, serve_access *access)
{
    const char *key = options->key ? options->key : getenv("ISOBIT_API_KEY");
    if (!key)
        return 0;
    /* A script whose variable is unset must not start a server that is open to all. */
    if (!*key || strpbrk(key, " \t\r\n"))
        return cli_usage_error("%s is empty, or holds a space or a line break",
                               options->key ? "--api-key" : "ISOBIT_API_KEY");
    serve_set_key(access, key);
    return 0;
}

static int check_name(const char *name)
{
    json_t *text = json_string(name);
    const bool valid = text;
    json_decref(text);
    return valid ? 0 : cli_usage_error("the model's name is not UTF-8 text; pass --served-model-name");
}

static int open_model(settings *options, server *s)
{
    cli_inference *inference = &s->inference;
    serve_model *model = &s->model;
    model->name = options->name ? options->name : options->shared.model;
    CLI_TRY(check_name(model->name));
    CLI_TRY(cli_open_inference(&options->shared, false, inference));
    CLI_TRY(cli_check(iso_chat_open(inference->source.text_folder, &options->template, &s->chat)));
    CLI_TRY(cli_choose_sampling(&options->sampling, inference, 1, &model->sampling));
    CLI_TRY(cli_choose_context(&options->engine, inference, CLI_USUAL_CONTEXT));
    model->tokenizer = inference->tokenizer;
    model->chat = s->chat;
    model->shows_tools = model->tokenizer && serve_template_shows_tools(s->chat, model->tokenizer);
    model->vocabulary = inference->info.vocabulary;
    model->context = options->engine.context;
    model->most_choices = options->max_queue;
    return cli_open_engine(&options->engine, &options->shared, inference);
}

static int serve(settings *options, server *s)
{
    s->routes = (serve_routes){&s->model, .started = time(NULL)};
    CLI_TRY(read_key(options, &s->routes.access));
    if (!(s->base = event_base_new()))
        return cli_no_memory();
    /* Before the model loads, so that a port that is taken shows at once. */
    CLI_TRY(serve_listen(&s->http, s->base, options->host, options->port, options->max_request_bytes,
                         options->idle_seconds));
    s->routes.access.on_loopback = s->http.on_loopback;
    CLI_TRY(open_model(options, s));
    CLI_TRY(watch_signals(s));
    const serve_job_options jobs = {&s->model, s->inference.engine,
                                    options->seeded ? &options->shared.seed : NULL,
                                    options->max_request_bytes, options->max_output_bytes};
    if (!(s->routes.jobs = serve_open_jobs(s->base, &jobs)))
        return cli_error("cannot start the server's threads");
    evhttp_set_gencb(s->http.server, serve_route, &s->routes);

    if (!s->http.on_loopback && !s->routes.access.has_key)
        cli_note("anyone who can reach this port can use the model; set ISOBIT_API_KEY to ask for a key");
    cli_note("serving %s at %s/v1 (context %d; %s)", s->model.name, s->http.url, s->model.context,
             iso_runtime_describe(s->inference.runtime));
    return event_base_dispatch(s->base) < 0 ? cli_error("the event loop failed") : 0;
}

static void close_server(server *s)
{
    serve_close_http(&s->http);
    serve_close_jobs(s->routes.jobs);
    for (int i = 0; i < STOP_SIGNAL_COUNT; i++)
        if (s->signals[i])
            event_free(s->signals[i]);
    if (s->deadline)
        event_free(s->deadline);
    if (s->base)
        event_base_free(s->base);
    iso_chat_close(s->chat);
    cli_close_inference(&s->inference);
}

int cli_serve(int argc, const char **argv)
{
    settings o = {.sampling = CLI_SAMPLING_DEFAULTS,
                  .engine = CLI_ENGINE_DEFAULTS,
                  .host = "127.0.0.1",
                  .port = 8000,
                  .max_queue = 1024,
                  .max_request_bytes = 8 << 20,
                  .max_output_bytes = 64 << 20,
                  .idle_seconds = 60,
                  .shutdown_seconds = 5};
    const cli_option options[] = {
        CLI_MODEL_OPTION(&o.shared),
        CLI_ADAPTER_OPTION(&o.shared),
        {"host", CLI_STRING, &o.host, "ADDRESS", "where to listen (default 127.0.0.1, this machine alone)"},
        {"port", CLI_INT, &o.port, "N", "(default 8000); 0 takes a free one", 0, 65535},
        {"api-key", CLI_STRING, &o.key, "KEY",
         "ask clients for this key; $ISOBIT_API_KEY keeps it out of ps"},
        {"served-model-name", CLI_STRING, &o.name, "NAME",
         "what clients call the model (default: as --model)"},
        CLI_CHAT_OPTIONS(&o.template),
        {"init", CLI_FLAG, &o.shared.init, NULL, "start from seeded random weights"},
        {"seed", CLI_UINT64, &o.shared.seed, "N",
         "the seed of requests that give none (default: a fresh one)", .given = &o.seeded},
        CLI_MATH_OPTION(&o.shared),
        {"Limits:", CLI_GROUP,
         (cli_option[]){
             {"max-queue", CLI_INT, &o.max_queue, "N", "the most choices running or waiting (default 1024)",
              1, SERVE_MOST_CHOICES},
             {"max-request-bytes", CLI_INT, &o.max_request_bytes, "N", "the largest body (default 8 MiB)", 1},
             {"max-output-bytes", CLI_INT, &o.max_output_bytes, "N",
              "the most output held for one client (default 64 MiB)", 1},
             {"idle-seconds", CLI_INT, &o.idle_seconds, "N",
              "how long a client may keep the server waiting (default 60)", 1},
             {"shutdown-seconds", CLI_INT, &o.shutdown_seconds, "N",
              "how long replies may go on after SIGINT or SIGTERM (default 5)"},
             {0}}},
        CLI_SAMPLING_OPTIONS(&o.sampling),
        CLI_ENGINE_OPTIONS(&o.engine),
        CLI_MACHINE_OPTIONS(&o.shared),
        CLI_HELPER_OPTIONS(&o.shared),
        {0},
    };
    CLI_TRY(cli_parse(argc, argv, "--model MODEL [--port N] [OPTION...]", options));

    server s = {.settings = &o};
    const int code = serve(&o, &s);
    close_server(&s);
    return code;
}
