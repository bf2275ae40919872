/* The life of each request for completions: read, run by the engine, and sent. All on the event loop's
 * thread. */
#ifndef SERVE_JOBS_H
#define SERVE_JOBS_H

#include <event2/event.h>
#include <event2/http.h>

#include "metrics.h"
#include "stepper.h"

enum { SERVE_MOST_CHOICES = 1 << 16 };

typedef struct {
    const serve_model *model; /* its `most_choices` also bounds the choices of all jobs together */
    iso_engine *engine;
    const uint64_t *seed; /* of requests that give none; NULL: fresh ones */
    size_t max_request_bytes, max_output_bytes;
} serve_job_options;

typedef struct serve_jobs serve_jobs;

/* Starts the threads. Returns NULL on failure. */
serve_jobs *serve_open_jobs(struct event_base *base, const serve_job_options *options);

/* Close the connections first. */
void serve_close_jobs(serve_jobs *jobs);

/* Unless it fails, the job will answer the request. */
bool serve_start_job(serve_jobs *jobs, struct evhttp_request *http, bool chat, serve_error *error);

/* Refuses new jobs, and ends the event loop once none is left. */
void serve_drain_jobs(serve_jobs *jobs);

/* Ends the jobs that the engine is running with this error. */
void serve_abort_jobs(serve_jobs *jobs, const serve_error *error);

bool serve_jobs_healthy(serve_jobs *jobs, serve_error *error);
void serve_write_job_metrics(serve_jobs *jobs, struct evbuffer *out);

#endif
