/* Runs a prompt's replies for generate and chat. Functions return 0 or an exit code. */
#ifndef CLI_REPLIES_H
#define CLI_REPLIES_H

#include <signal.h>

#include "inference.h"

/* `stops` points to a cli_strings. */
/* clang-format off */
#define CLI_STOP_OPTION(stops) \
    {"stop", CLI_STRINGS, (stops), "TEXT", "end a reply before this text; may be given several times"}
/* clang-format on */

typedef struct {
    iso_decoder *decoder; /* NULL without a tokenizer */
    iso_text text;
    int32_t *tokens;
    float *logprobs;
    int count;
    iso_finish finish; /* ISO_FINISH_STOP also after a stop string; none if it was interrupted */
    size_t printed;    /* bytes of the text, or without a tokenizer tokens */
} cli_reply;

typedef struct {
    const cli_inference *inference;
    iso_request request; /* its `max_tokens` fit in the context */
    int count;
    const cli_strings *stops;
    bool is_answer;                            /* to a chat, so it is no part of the prompt's text */
    bool print;                                /* stream the replies in order, each with a newline after it */
    const volatile sig_atomic_t *interruption; /* may be NULL */

    /* Results, which start zeroed. */
    cli_reply *items;
    int shown; /* replies that are printed in full */
    double started, first_token, last_token;
} cli_replies;

/* Free the replies even if this fails. */
int cli_run_replies(cli_replies *replies);
void cli_free_replies(cli_replies *replies);

#endif
