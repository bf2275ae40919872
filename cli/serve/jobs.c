#include "jobs.h"

#include <stdlib.h>
#include <unistd.h>

#include "../output.h"
#include "client.h"
#include "readers.h"

/* The bodies that wait to be read may add up to this many of the largest. */
enum { WAITING_BODIES = 16 };

typedef struct {
    serve_reading reading;
    serve_jobs *jobs;
    enum { READING, RUNNING, SENDING } stage;
    uint64_t number; /* never used again; its choices' tags start at number * SERVE_MOST_CHOICES */
    int weight;      /* its share of the queue: its choices while they run, and otherwise 1 */
    size_t body_bytes;
    serve_client client;
    struct evbuffer *output;
    double arrived;
    bool has_token;
} job;

struct serve_jobs {
    serve_job_options options;
    struct event_base *base;
    int bell[2]; /* a pipe, by which other threads wake the loop */
    struct event *ringing;
    serve_readers readers;
    serve_stepper *stepper;
    int64_t failures; /* of the engine, that have been passed on */
    serve_metrics metrics;
    bool draining;
    size_t body_bytes;
    int weight, capacity;
    uint64_t last_number;
    job *table[]; /* by number, modulo the capacity */
};

static job **place_of(serve_jobs *jobs, uint64_t number)
{
    return &jobs->table[number % jobs->capacity];
}

static job *running_job(serve_jobs *jobs, uint64_t tag)
{
    job *j = *place_of(jobs, tag / SERVE_MOST_CHOICES);
    return j && j->number == tag / SERVE_MOST_CHOICES && j->stage == RUNNING ? j : NULL;
}

static void set_weight(job *j, int weight)
{
    j->jobs->weight += weight - j->weight;
    j->weight = weight;
}

/* Frees all but what it takes to see the response off. */
static void stop_work(job *j)
{
    if (j->stage == RUNNING)
        serve_cancel(j->jobs->stepper, j->number * SERVE_MOST_CHOICES, j->weight);
    j->stage = SENDING;
    set_weight(j, 1);
    serve_close_reply(j->reading.reply);
    serve_release_request(j->reading.request);
    j->reading.reply = NULL;
    j->reading.request = NULL;
}

static void free_buffers(job *j)
{
    if (j->reading.body)
        evbuffer_free(j->reading.body);
    if (j->output)
        evbuffer_free(j->output);
    free(j);
}

static void free_job(job *j)
{
    serve_jobs *jobs = j->jobs;
    stop_work(j);
    set_weight(j, 0);
    *place_of(jobs, j->number) = NULL;
    free_buffers(j);
    if (!--jobs->metrics.in_progress && jobs->draining)
        event_base_loopexit(jobs->base, NULL);
}

static void on_client_end(void *context, bool abandoned)
{
    job *j = context;
    j->jobs->metrics.abandoned += abandoned;
    if (j->stage != READING)
        free_job(j);
}

/* This, like every ending of a job, may free it. */
static void fail(job *j, const serve_error *error)
{
    j->jobs->metrics.responses[error->status]++;
    stop_work(j);
    if (j->client.streaming)
        serve_send_events(&j->client, j->output);
    serve_fail_client(&j->client, error);
}

static void complete(job *j)
{
    j->jobs->metrics.responses[HTTP_OK]++;
    serve_observe(&j->jobs->metrics.duration, cli_now() - j->arrived);
    stop_work(j);
    serve_finish_client(&j->client, j->output);
}

static bool has_room(const serve_jobs *jobs, int weight, size_t body_bytes, serve_error *error)
{
    const bool fits = jobs->weight + weight <= jobs->capacity &&
                      jobs->body_bytes + body_bytes <= WAITING_BODIES * jobs->options.max_request_bytes;
    return fits || serve_fail(error, 429, "queue_full", "the server's queue is full; try again shortly");
}

static void submit(job *j)
{
    serve_jobs *jobs = j->jobs;
    serve_reading *r = &j->reading;
    jobs->body_bytes -= j->body_bytes;
    if (!j->client.request) {
        free_job(j);
        return;
    }
    if (!r->reply || !has_room(jobs, serve_choice_count(r->request) - j->weight, 0, &r->error) ||
        !(serve_submit(jobs->stepper, r->request, j->number * SERVE_MOST_CHOICES) ||
          serve_no_memory(&r->error))) {
        fail(j, &r->error);
        return;
    }
    j->stage = RUNNING;
    set_weight(j, serve_choice_count(r->request));
    if (r->request->stream)
        serve_start_stream(&j->client);
}

static void deliver(job *j, const iso_event *event)
{
    serve_jobs *jobs = j->jobs;
    if (!j->has_token)
        serve_observe(&jobs->metrics.first_token, cli_now() - j->arrived);
    j->has_token = true;
    serve_error error;
    serve_progress progress =
        serve_reply_add(j->reading.reply, (int)(event->tag % SERVE_MOST_CHOICES), event, j->output, &error);
    if (serve_reply_held_bytes(j->reading.reply) > jobs->options.max_output_bytes) {
        serve_set_error(
            &error, 400, "reply_too_large", "",
            "the reply outgrew %zu bytes; stream it, or ask for fewer tokens or log-probabilities",
            jobs->options.max_output_bytes);
        progress = SERVE_FAILED;
    }
    if (progress == SERVE_CHOICE_STOPPED)
        serve_cancel(jobs->stepper, event->tag, 1);
    else if (progress == SERVE_COMPLETE)
        complete(j);
    else if (progress == SERVE_FAILED)
        fail(j, &error);
}

/* A stream gets one write for each pass, however many of its tokens that made. */
static void deliver_pass(serve_jobs *jobs, const serve_pass *pass)
{
    const iso_event *end = pass->events + pass->count;
    job *j;
    for (const iso_event *event = pass->events; event < end; event++)
        if ((j = running_job(jobs, event->tag)))
            deliver(j, event);
    for (const iso_event *event = pass->events; event < end; event++) {
        if (!(j = running_job(jobs, event->tag)) || !evbuffer_get_length(j->output))
            continue;
        if (serve_unsent_bytes(&j->client) > jobs->options.max_output_bytes)
            serve_drop_client(&j->client);
        else
            serve_send_events(&j->client, j->output);
    }
}

static void pass_on_failure(serve_jobs *jobs)
{
    const serve_stepper_state state = serve_describe_stepper(jobs->stepper);
    if (state.failures == jobs->failures)
        return;
    jobs->failures = state.failures;
    cli_note("%s", state.failure);
    serve_error error;
    serve_set_error(&error, 500, NULL, "", "%s", state.failure);
    serve_abort_jobs(jobs, &error);
}

/* One ring is heard at a time, so sockets get their turn between passes. */
static void on_bell(evutil_socket_t bell, short what, void *context)
{
    (void)what;
    serve_jobs *jobs = context;
    if (read(bell, &(char){0}, 1) < 1)
        return;
    serve_pass *pass = serve_take_pass(jobs->stepper);
    /* A failure loses events, so it must be known before any that follow it. */
    pass_on_failure(jobs);
    if (pass)
        deliver_pass(jobs, pass);
    free(pass);
    for (job *j; (j = serve_pop(&jobs->readers.done));)
        submit(j);
}

static bool is_open(const serve_jobs *jobs, serve_error *error)
{
    return !jobs->draining || serve_fail(error, 503, NULL, "the server is shutting down");
}

static bool add_job(serve_jobs *jobs, struct evhttp_request *http, bool chat, serve_error *error)
{
    struct evbuffer *body = evhttp_request_get_input_buffer(http);
    const size_t bytes = evbuffer_get_length(body);
    if (!is_open(jobs, error) || !has_room(jobs, 1, bytes, error))
        return false;
    job *j = malloc(sizeof *j);
    if (!j)
        return serve_no_memory(error);
    *j = (job){{.chat = chat, .body = evbuffer_new()},
               jobs,
               .body_bytes = bytes,
               .output = evbuffer_new(),
               .arrived = cli_now()};
    if (!j->reading.body || !j->output || evbuffer_add_buffer(j->reading.body, body) ||
        !serve_open_client(&j->client, http, on_client_end, j)) {
        free_buffers(j);
        return serve_no_memory(error);
    }
    do
        j->number = ++jobs->last_number;
    while (*place_of(jobs, j->number));
    *place_of(jobs, j->number) = j;
    set_weight(j, 1);
    jobs->body_bytes += bytes;
    jobs->metrics.in_progress++;
    serve_push(&jobs->readers.waiting, j);
    return true;
}

bool serve_start_job(serve_jobs *jobs, struct evhttp_request *http, bool chat, serve_error *error)
{
    if (add_job(jobs, http, chat, error))
        return true;
    jobs->metrics.responses[error->status]++;
    return false;
}

void serve_drain_jobs(serve_jobs *jobs)
{
    jobs->draining = true;
    if (!jobs->metrics.in_progress)
        event_base_loopexit(jobs->base, NULL);
}

void serve_abort_jobs(serve_jobs *jobs, const serve_error *error)
{
    for (int i = 0; i < jobs->capacity; i++)
        if (jobs->table[i] && jobs->table[i]->stage == RUNNING)
            fail(jobs->table[i], error);
}

bool serve_jobs_healthy(serve_jobs *jobs, serve_error *error)
{
    return is_open(jobs, error) && (!serve_describe_stepper(jobs->stepper).failing ||
                                    serve_fail(error, 503, NULL, "the engine's last pass failed"));
}

void serve_write_job_metrics(serve_jobs *jobs, struct evbuffer *out)
{
    const serve_stepper_state state = serve_describe_stepper(jobs->stepper);
    serve_write_metrics(&jobs->metrics, &state.engine, out);
}

static bool open_bell(serve_jobs *jobs)
{
    jobs->bell[0] = jobs->bell[1] = -1;
    return !pipe(jobs->bell) && !evutil_make_socket_nonblocking(jobs->bell[1]) &&
           (jobs->ringing = event_new(jobs->base, jobs->bell[0], EV_READ | EV_PERSIST, on_bell, jobs)) &&
           !event_add(jobs->ringing, NULL);
}

serve_jobs *serve_open_jobs(struct event_base *base, const serve_job_options *options)
{
    const int capacity = options->model->most_choices;
    serve_jobs *jobs = calloc(1, sizeof *jobs + capacity * sizeof(job *));
    if (!jobs)
        return NULL;
    jobs->options = *options;
    jobs->base = base;
    jobs->capacity = capacity;
    jobs->readers = (serve_readers){options->model, options->engine, options->seed};
    if (open_bell(jobs) && serve_start_readers(&jobs->readers, jobs->bell[1]) &&
        (jobs->stepper = serve_start_stepper(options->engine, jobs->bell[1])))
        return jobs;
    serve_close_jobs(jobs);
    return NULL;
}

void serve_close_jobs(serve_jobs *jobs)
{
    if (!jobs)
        return;
    serve_stop_readers(&jobs->readers);
    for (int i = 0; i < jobs->capacity; i++)
        if (jobs->table[i])
            free_job(jobs->table[i]);
    serve_stop_stepper(jobs->stepper);
    if (jobs->ringing)
        event_free(jobs->ringing);
    for (int i = 0; i < 2 && jobs->bell[i] >= 0; i++)
        close(jobs->bell[i]);
    free(jobs);
}
