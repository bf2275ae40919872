/* Laying a step's documents into bins, and the bins into groups. This fixes the order of every sum over
 * tokens, so it depends on the recipe alone. */
#ifndef ISO_TRAIN_BINS_H
#define ISO_TRAIN_BINS_H

#include "base/array.h"
#include "graph/call.h"
#include "isobit/trainer.h"

/* The step's rows are laid out twice: all tokens for the layers, and just the targets for the head. */
typedef enum { ISO_TOKEN_AXIS, ISO_TARGET_AXIS } iso_axis_kind;

typedef struct {
    int first_document, group;
    int first_tile[2]; /* on each axis */
    int first_target;
} iso_bin;

typedef struct {
    ISO_ARRAY(iso_bin) bins; /* and one more that marks the end */
    ISO_ARRAY(iso_tile) tiles[2];
    int bin_count;
    int64_t tokens, targets;
    bool groups_apart; /* each group's gradient replaces the last one's, instead of adding to it */
} iso_bins;

static inline bool iso_is_target(const iso_document *document, int position)
{
    return position > 0 && (!document->targets || document->targets[position]);
}

int iso_count_targets(const iso_document *document);

/* How many first tokens of `document` take no rows of their own, in a bin that starts with `first`. */
int iso_shared_start(const iso_trainer_options *options, const iso_document *first,
                     const iso_document *document);

/* The step's loss, from all its targets' log-probabilities. */
double iso_weighted_loss(const iso_bins *b, const iso_document *documents, const float *log_probs);

iso_status iso_fill_bins(iso_bins *b, const iso_document *documents, int count,
                         const iso_trainer_options *options, int64_t step);
void iso_bins_free(iso_bins *b);

/* Describes the step's tiles from `first` to `end` as one call's axis. */
void iso_fill_axis(const iso_bins *b, iso_axis_kind kind, int first, int end, iso_axis *axis);

#endif
