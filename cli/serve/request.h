/* From a request's body to what the engine is to run. The result depends on the bytes and the model alone. */
#ifndef SERVE_REQUEST_H
#define SERVE_REQUEST_H

#include <jansson.h>
#include <stdatomic.h>

#include "error.h"
#include "isobit/chat.h"
#include "isobit/engine.h"

/* Never changes once the server runs, so every thread may read it. */
typedef struct {
    const char *name;
    const iso_tokenizer *tokenizer; /* NULL: token ids only */
    const iso_chat *chat;
    bool shows_tools; /* the chat template tells the model of a request's tools */
    int vocabulary, context;
    int most_choices; /* in one request */
    iso_sampling_defaults sampling;
} serve_model;

typedef struct {
    iso_ids ids;
    uint64_t seed;
    int max_tokens;
    /* With `echo`: the prompt as text, and the character at which each token starts. */
    iso_text text;
    iso_offsets starts;
} serve_prompt;

typedef struct {
    bool chat, stream, include_usage, echo, logprobs, seeded;
    bool return_token_ids, tokens_as_ids, skip_special, add_special, parse_special, parallel_calls;
    int n;
    iso_request settings; /* what all choices share; `max_tokens` is -1 if it was not given */
    iso_token_value *biases;
    json_t *stops; /* an array of strings, or NULL */
    json_t *tools; /* an object whose keys name the functions that may be called, or NULL */
    serve_prompt *prompts;
    int prompt_count;
    atomic_int owners;
} serve_request;

/* Returns NULL on failure. Unless the request is `seeded`, the caller gives each prompt its seed. */
serve_request *serve_read_request(const serve_model *model, bool chat, const char *body, size_t length,
                                  serve_error *error);

/* Threads share a request, and the last to let go frees it. Accepts NULL. */
void serve_release_request(serve_request *request);

/* The choices are each prompt's `n` in turn. */
int serve_choice_count(const serve_request *request);
iso_request serve_choice_request(const serve_request *request, int choice);

/* Returns false. */
bool serve_no_such_model(const serve_model *model, serve_error *error);

/* A member of an object, or NULL if it is absent or null. */
json_t *serve_member(const json_t *object, const char *name);

bool serve_is_word(const json_t *value, const char *word);

#endif
