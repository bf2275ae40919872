/* What an adapter adds to one of the base's matrices, computed on the host for merging. */
#ifndef ISO_MODELS_DELTA_H
#define ISO_MODELS_DELTA_H

#include "models/model.h"

/* Zeroed, it adds nothing. */
typedef struct {
    float *left, *right, *sums; /* [rows][rank], [rank][cols] and one row */
    int rank, cols;
    float scale;
} iso_delta;

/* Close it on failure too. */
iso_status iso_delta_open(const iso_model *model, const iso_parameter *p, int slice, iso_delta *delta);
void iso_delta_close(iso_delta *delta);

/* `values` are the slice's from `first` on. Each becomes fma(scale, sum, value), where the sum is one chain
 * of fma over the rank, from +0. */
void iso_delta_add(const iso_delta *delta, size_t first, size_t count, float *values);

#endif
