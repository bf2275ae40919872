/* Generation and scoring. A request's tokens and log-probabilities depend on the request alone, and equal
 * those of training. */
#ifndef ISOBIT_ENGINE_H
#define ISOBIT_ENGINE_H

#include "isobit/model.h"
#include "isobit/sampling.h"

enum { ISO_MAX_SEQUENCES = 1024, ISO_MAX_DRAFT = 15 };

/* Only `context` can change a result, by ending a reply. */
typedef struct {
    int context;          /* the longest sequence, new tokens included */
    int sequences;        /* the most requests that run at once, while others wait; 0: 1 */
    int64_t cache_tokens; /* at least `context`; 0: room for all sequences, or what memory allows */
    bool no_prefix_reuse; /* compute every prompt anew */
    int draft_tokens;     /* the most tokens guessed ahead and checked in one pass; 0: none */
    iso_model *draft;     /* makes the guesses, on the same runtime; NULL: they are looked up in the text */
} iso_engine_options;

typedef struct iso_engine iso_engine;

ISO_API iso_status iso_engine_open(iso_model *model, const iso_engine_options *options, iso_engine **engine);
ISO_API void iso_engine_close(iso_engine *engine);

typedef struct {
    const int32_t *prompt;
    int prompt_length;
    int max_tokens; /* 0 only scores the prompt */
    iso_distribution distribution;
    iso_penalties penalties;
    uint64_t seed;   /* a draw depends on the seed, the choice and the token's position alone */
    uint32_t choice; /* tells apart several replies under one seed */
    bool ignore_end; /* go on past the model's end tokens */
    bool without_adapter;
    int score_from;   /* if above 0, the prompt's tokens from this position on are reported too */
    bool entropy;     /* report it */
    int alternatives; /* report this many of the likeliest tokens, at most ISO_MAX_ALTERNATIVES */
    uint64_t tag;     /* the caller's name for the request */
} iso_request;

typedef enum {
    ISO_FINISH_NONE,
    ISO_FINISH_STOP,    /* the token is an end token */
    ISO_FINISH_LENGTH,  /* max_tokens are made, or the context is full */
    ISO_FINISH_DIVERGED /* the model's output is not finite */
} iso_finish;

/* One token of one request. A request's events come in order, and its last has a `finish`. */
typedef struct {
    uint64_t tag;
    int32_t id;           /* -1 if the request ends without a token */
    int position;         /* below prompt_length for a token of the prompt */
    float logprob;        /* the model's own */
    float shaped_logprob; /* under the request's penalties and distribution */
    float entropy;        /* of that distribution, in nats */
    iso_finish finish;
    int reused; /* tokens of the prompt that were found in the cache */
    int alternative_count;
    iso_token_value alternatives[ISO_MAX_ALTERNATIVES]; /* with the model's own log-probabilities */
} iso_event;

/* Fails on what iso_engine_submit would refuse. Safe to call while another thread uses the engine. */
ISO_API iso_status iso_engine_check(const iso_engine *engine, const iso_request *request);

/* Copies the request, and queues it. */
ISO_API iso_status iso_engine_submit(iso_engine *engine, const iso_request *request);

/* Drops every request with that tag. They get no further event. */
ISO_API void iso_engine_cancel(iso_engine *engine, uint64_t tag);

/* Runs one pass over the requests, if there are any. The events are valid until the next step.
 * A failure drops all requests. */
ISO_API iso_status iso_engine_step(iso_engine *engine, const iso_event **events, int *count);

typedef struct {
    int running, waiting;
    int64_t cache_tokens, cache_tokens_in_use;
    /* Totals since the engine was opened. */
    int64_t passes, prompt_tokens, reused_tokens, new_tokens, drafted_tokens, accepted_tokens, preemptions;
} iso_engine_stats;

ISO_API iso_engine_stats iso_engine_describe(const iso_engine *engine);

/* Receives each event. Returning false drops all requests. */
typedef bool (*iso_event_callback)(void *context, const iso_event *event);

/* Runs requests to their ends on an idle engine. Each event's tag is its request's index. */
ISO_API iso_status iso_generate(iso_engine *engine, const iso_request *requests, int count,
                                iso_event_callback on_event, void *context);

typedef struct {
    const int32_t *ids;
    int length;
    float *logprobs; /* receives length - 1 values: those of ids[1], ids[2], ... */
} iso_scored;

/* The model's own log-probabilities, on an idle engine. Sequences share passes, so hand over many. */
ISO_API iso_status iso_score(iso_engine *engine, const iso_scored *sequences, int count);

/* Every position's logits, as `length` rows of the vocabulary's size, on an idle engine. */
ISO_API iso_status iso_logits(iso_engine *engine, const int32_t *ids, int length, float *logits);

#endif
