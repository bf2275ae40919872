/* What /metrics shows, in Prometheus's text format. */
#ifndef SERVE_METRICS_H
#define SERVE_METRICS_H

#include <event2/buffer.h>

#include "isobit/engine.h"

enum { SERVE_BUCKETS = 12, SERVE_STATUSES = 600 };

typedef struct {
    int64_t counts[SERVE_BUCKETS]; /* each on its own, not cumulative */
    double sum;
} serve_histogram;

/* Starts zeroed. */
typedef struct {
    int64_t responses[SERVE_STATUSES]; /* to requests for completions */
    int64_t abandoned;
    int in_progress;
    serve_histogram first_token, duration;
} serve_metrics;

void serve_observe(serve_histogram *histogram, double seconds);

void serve_write_metrics(const serve_metrics *metrics, const iso_engine_stats *engine, struct evbuffer *out);

#endif
