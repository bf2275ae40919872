/* The options that generate, chat and serve share. Functions return 0 or an exit code. */
#ifndef CLI_GENERATION_H
#define CLI_GENERATION_H

#include <math.h>

#include "inference.h"

/* NaN, or a negative count, is a value that was not given. */
typedef struct {
    double temperature, top_p, min_p, repetition, presence, frequency;
    int top_k, max_tokens;
    bool no_generation_config;
} cli_sampling;

typedef struct {
    int context, sequences, cache_tokens, draft_tokens;
    const char *draft_model;
    bool no_prefix_reuse;
} cli_engine;

/* clang-format off */
#define CLI_SAMPLING_DEFAULTS {NAN, NAN, NAN, NAN, NAN, NAN, -1, -1}
#define CLI_ENGINE_DEFAULTS {.sequences = 32, .draft_tokens = ISO_MAX_DRAFT}

/* Rows for a command's table. `s` points to a cli_sampling, and `e` to a cli_engine. */
#define CLI_SAMPLING_OPTIONS(s) \
    {"Sampling (by default as in the model's generation_config.json):", CLI_GROUP, (cli_option[]){ \
        {"max-tokens", CLI_INT, &(s)->max_tokens, "N", "the most new tokens in a reply", 1}, \
        {"max-new-tokens", CLI_INT, &(s)->max_tokens, .min = 1}, \
        {"temperature", CLI_DOUBLE, &(s)->temperature, "T", "0 takes the likeliest token", 0, 1000}, \
        {"top-k", CLI_INT, &(s)->top_k, "K", "draw from the K likeliest tokens; 0 is all"}, \
        {"top-p", CLI_DOUBLE, &(s)->top_p, "P", "draw from the fewest tokens that hold this share; 1 is all", \
         1e-9, 1}, \
        {"min-p", CLI_DOUBLE, &(s)->min_p, "P", "draw from those with this share of the likeliest one's", 0, 1}, \
        {"repetition-penalty", CLI_DOUBLE, &(s)->repetition, "R", "weaken all earlier tokens; 1 is none", 0.01, 100}, \
        {"presence-penalty", CLI_DOUBLE, &(s)->presence, "X", "subtract from a generated token's logit", -2, 2}, \
        {"frequency-penalty", CLI_DOUBLE, &(s)->frequency, "X", "the same, once for each time", -2, 2}, \
        {"no-generation-config", CLI_FLAG, &(s)->no_generation_config, NULL, "take only its end tokens from that file"}, \
        {0}}}

#define CLI_ENGINE_OPTIONS(e) \
    {"The engine (only --context can change a reply, by ending it):", CLI_GROUP, (cli_option[]){ \
        {"context", CLI_INT, &(e)->context, "N", "the most tokens in a prompt and its reply", 2}, \
        {"sequences", CLI_INT, &(e)->sequences, "N", "the most replies computed at once (default 32)", \
         1, ISO_MAX_SEQUENCES}, \
        {"cache-tokens", CLI_INT, &(e)->cache_tokens, "N", \
         "the size of the KV cache (default: enough for all, within half of the free memory)", 2}, \
        {"no-prefix-reuse", CLI_FLAG, &(e)->no_prefix_reuse, NULL, "compute every prompt anew"}, \
        {"draft-tokens", CLI_INT, &(e)->draft_tokens, "N", \
         "the most tokens to guess ahead (default 15); 0 turns speculation off", 0, ISO_MAX_DRAFT}, \
        {"draft-model", CLI_STRING, &(e)->draft_model, "MODEL", \
         "a small model that makes the guesses (default: look them up in the text)"}, \
        {0}}}
/* clang-format on */

/* The context of a command that cannot know its prompts, unless the model's or --context says otherwise. */
enum { CLI_USUAL_CONTEXT = 8192 };

/* The given values, or else the model's. `temperature` is for a model that does not ask to be sampled. */
int cli_choose_sampling(const cli_sampling *given, const cli_inference *inference, float temperature,
                        iso_sampling_defaults *sampling);

/* The most new tokens after a prompt of that length, or `otherwise` if nothing limits them. */
int cli_token_limit(const iso_sampling_defaults *sampling, size_t prompt_length, int otherwise);

/* Unless it is given, the context becomes the model's, up to `usual`. */
int cli_choose_context(cli_engine *settings, const cli_inference *inference, int usual);

/* Opens `inference->engine`, and its draft model. */
int cli_open_engine(const cli_engine *settings, const cli_shared *shared, cli_inference *inference);

#endif
