/* Generation and scoring. A token's log-probability is the same here as in training. */
#ifndef ISOBIT_ENGINE_H
#define ISOBIT_ENGINE_H

#include "isobit/model.h"

typedef struct iso_engine iso_engine;

/* `context` is the longest sequence that the engine will see, new tokens included. */
ISO_API iso_status iso_engine_open(iso_model *model, int context, iso_engine **engine);
ISO_API void iso_engine_close(iso_engine *engine);

typedef struct {
    const int32_t *ids;
    int length;
    float *logprobs; /* receives length - 1 values: those of ids[1], ids[2], ... */
} iso_scored;

/* Short sequences share passes, so hand over many at a time. */
ISO_API iso_status iso_score(iso_engine *engine, const iso_scored *sequences, int count);

/* Every position's logits, as `length` rows of the vocabulary's size. */
ISO_API iso_status iso_logits(iso_engine *engine, const int32_t *ids, int length, float *logits);

/* Receives each new token, an end token too, with its log-probability before temperature.
 * Returning false ends the generation. */
typedef bool (*iso_token_callback)(void *context, int32_t token, float logprob);

typedef struct {
    const int32_t *prompt;
    int prompt_length;
    int max_tokens;
    float temperature; /* 0: the likeliest token */
    uint64_t seed;     /* a draw depends on the seed and the token's position alone */
    bool ignore_end;   /* go on past the model's end tokens */
    iso_token_callback on_token;
    void *context;
} iso_request;

typedef enum { ISO_FINISH_STOP, ISO_FINISH_LENGTH } iso_finish;

ISO_API iso_status iso_generate(iso_engine *engine, const iso_request *request, iso_finish *finish);

#endif
