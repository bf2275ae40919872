/* From a model's logits to the distribution that a token is drawn from, scored under or trained under. */
#ifndef ISOBIT_SAMPLING_H
#define ISOBIT_SAMPLING_H

#include "isobit/model.h"

/* Applied in this order. Zero switches each of the last three off, and they keep all tokens that tie with the
 * last one kept. A token that is not kept has the log-probability -inf, and in training no gradient. */
typedef struct {
    float temperature; /* 0: draw the likeliest token; log-probabilities are then as at 1, untruncated */
    int top_k;         /* keep this many of the likeliest tokens */
    float top_p;       /* keep the fewest tokens that hold this share of the probability */
    float min_p;       /* keep the tokens that have this share of the likeliest one's probability */
} iso_distribution;

typedef struct {
    int32_t id;
    float value;
} iso_token_value;

enum { ISO_MAX_BIASES = 1024, ISO_MAX_ALTERNATIVES = 20 };

/* These change the logits before the temperature does. Zero switches each off. */
typedef struct {
    float repetition; /* divides the positive logits, and multiplies the negative, of all earlier tokens */
    float presence;   /* is subtracted for a token that has been generated */
    float frequency;  /* ... once for each time */
    const iso_token_value *biases; /* are added first; an id may appear once */
    int bias_count;
} iso_penalties;

typedef struct {
    iso_distribution distribution; /* all zeros unless the file says "do_sample" */
    iso_penalties penalties;
    int max_tokens, max_length; /* the most new tokens, and the most with the prompt; 0 if not given */
} iso_sampling_defaults;

/* What transformers generates with by default: the settings of generation_config.json, or without that file
 * those of config.json. Fails, naming it, on a setting that is not implemented, such as "num_beams". */
ISO_API iso_status iso_model_sampling(const iso_model *model, iso_sampling_defaults *defaults);

#endif
