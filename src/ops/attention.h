/* What attention's forward and backward reference kernels share. */
#ifndef ISO_OPS_ATTENTION_H
#define ISO_OPS_ATTENTION_H

#include "ops/attention_runs.h"
#include "ops/attention_stages.h"
#include "ops/rules.h"

/* One head of up to 64 tokens, as stored numbers and their scales. Missing tokens are zeros. */
typedef struct {
    float by_token[ISO_RUN][ISO_MAX_HEAD], by_channel[ISO_MAX_HEAD][ISO_RUN], scales[ISO_RUN];
} iso_head_run;

void iso_read_run(iso_head_run *run, const iso_view *from, int row, int count, int col, int size);

/* dots[j] is the product of `x` and token j: one fma chain over the channels, which is exact for packs. */
void iso_run_dots(const iso_head_run *run, const float *x, int size, float dots[ISO_RUN]);

/* The mix: rounds 64 weights to +-512 (if `exact`) and multiplies them by the tokens' values, in token
 * order. Returns the scale of `part`. */
float iso_mix(const float weights[ISO_RUN], const float values[][ISO_MAX_HEAD], int size, bool exact,
              float *part);

void iso_attention_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy);

#endif
