/* From a model's logits to the distribution that a token is drawn from, scored under or trained under. */
#ifndef ISOBIT_SAMPLING_H
#define ISOBIT_SAMPLING_H

#include <stdint.h>

/* Applied in this order. Zero switches each of the last three off. */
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
    const iso_token_value *biases; /* are added */
    int bias_count;
} iso_penalties;

#endif
