#include "metrics.h"

#include <inttypes.h>

static const double BOUNDS[SERVE_BUCKETS - 1] = {0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 120};

void serve_observe(serve_histogram *histogram, double seconds)
{
    int bucket = 0;
    while (bucket < SERVE_BUCKETS - 1 && seconds > BOUNDS[bucket])
        bucket++;
    histogram->counts[bucket]++;
    histogram->sum += seconds;
}

static void announce(struct evbuffer *out, const char *name, const char *type, const char *help)
{
    evbuffer_add_printf(out, "# HELP isobit_%s %s\n# TYPE isobit_%s %s\n", name, help, name, type);
}

static void write_histogram(struct evbuffer *out, const char *name, const char *help,
                            const serve_histogram *histogram)
{
    announce(out, name, "histogram", help);
    int64_t total = 0;
    for (int i = 0; i < SERVE_BUCKETS - 1; i++) {
        total += histogram->counts[i];
        evbuffer_add_printf(out, "isobit_%s_bucket{le=\"%g\"} %" PRId64 "\n", name, BOUNDS[i], total);
    }
    total += histogram->counts[SERVE_BUCKETS - 1];
    evbuffer_add_printf(out, "isobit_%s_bucket{le=\"+Inf\"} %" PRId64 "\n", name, total);
    evbuffer_add_printf(out, "isobit_%s_sum %.6f\nisobit_%s_count %" PRId64 "\n", name, histogram->sum, name,
                        total);
}

void serve_write_metrics(const serve_metrics *metrics, const iso_engine_stats *engine, struct evbuffer *out)
{
    const struct {
        const char *name, *type, *help;
        int64_t value;
    } values[] = {
        {"requests_in_progress", "gauge", "Requests accepted and not yet sent in full.",
         metrics->in_progress},
        {"sequences_running", "gauge", "Choices being computed.", engine->running},
        {"sequences_waiting", "gauge", "Choices waiting for their turn.", engine->waiting},
        {"cache_tokens", "gauge", "The size of the KV cache.", engine->cache_tokens},
        {"cache_tokens_in_use", "gauge", "What running choices hold of it.", engine->cache_tokens_in_use},
        {"requests_abandoned_total", "counter", "Requests whose client left or did not read.",
         metrics->abandoned},
        {"passes_total", "counter", "Passes through the model.", engine->passes},
        {"prompt_tokens_total", "counter", "Tokens of prompts.", engine->prompt_tokens},
        {"reused_tokens_total", "counter", "Tokens of prompts that were in the cache.",
         engine->reused_tokens},
        {"generated_tokens_total", "counter", "New tokens.", engine->new_tokens},
        {"drafted_tokens_total", "counter", "Tokens guessed ahead.", engine->drafted_tokens},
        {"accepted_tokens_total", "counter", "Guesses that were right.", engine->accepted_tokens},
        {"preemptions_total", "counter", "Choices set aside because the cache was full.",
         engine->preemptions},
    };
    for (size_t i = 0; i < sizeof values / sizeof *values; i++) {
        announce(out, values[i].name, values[i].type, values[i].help);
        evbuffer_add_printf(out, "isobit_%s %" PRId64 "\n", values[i].name, values[i].value);
    }
    announce(out, "responses_total", "counter", "Responses to requests for completions, by HTTP status.");
    for (int status = 0; status < SERVE_STATUSES; status++)
        if (metrics->responses[status] || status == 200)
            evbuffer_add_printf(out, "isobit_responses_total{status=\"%d\"} %" PRId64 "\n", status,
                                metrics->responses[status]);
    write_histogram(out, "first_token_seconds", "From a request's arrival to its first token.",
                    &metrics->first_token);
    write_histogram(out, "request_seconds", "From a request's arrival to its last token.",
                    &metrics->duration);
}
