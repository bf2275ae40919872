/* A choice's log-probabilities, in the two layouts of OpenAI's API. */
#ifndef SERVE_LOGPROBS_H
#define SERVE_LOGPROBS_H

#include "request.h"
#include "writer.h"

enum { SERVE_LOGPROB_LISTS = 4 };

/* The tokens that are not yet written out. Completions have a list for each attribute, and chats just one. */
typedef struct {
    const serve_model *model;
    const serve_request *request;
    struct evbuffer *lists[SERVE_LOGPROB_LISTS];
} serve_logprobs;

/* Close it even if this fails. */
bool serve_open_logprobs(serve_logprobs *logprobs, const serve_model *model, const serve_request *request);
void serve_close_logprobs(serve_logprobs *logprobs);

/* `offset` is the character of the choice's text at which the token starts. Position 0 has no values. */
void serve_add_logprob(serve_logprobs *logprobs, serve_writer *writer, const iso_event *event, size_t offset);

/* Moves the tokens into `out`, as one object. */
void serve_put_logprobs(serve_logprobs *logprobs, serve_writer *writer, struct evbuffer *out);

#endif
