/* The plan that takes a run of whole bins through the model: forward, and for training backward too. */
#ifndef ISO_TRAIN_PASS_H
#define ISO_TRAIN_PASS_H

#include "arith/shaping.h"
#include "models/llama.h"
#include "train/bins.h"

/* The head sees the targets in chunks, so that all logits never exist at once. */
typedef struct {
    iso_tensor *picks, *ids, *weights, *log_probs;
    iso_tensor *shapings;        /* NULL if the model's own log-probs are all that is needed */
    iso_tensor *entropies;       /* NULL unless they are asked for */
    iso_tensor *early_log_probs; /* NULL, or the same log-probs from before the weights are known */
} iso_chunk;

typedef struct {
    iso_llama llama;
    const iso_trainer_options *options;
    iso_shaping shaping; /* of every row */
    ISO_ARRAY(iso_chunk) chunks;
    int bins;
    bool whole_groups, chunks_hold_groups; /* no group is cut between passes; nor between chunks */
    ISO_ARRAY(int32_t) picks;              /* the present pass's target rows, with -1 for padding */
    ISO_ARRAY(float) entropies;            /* of the step's targets */
    ISO_ARRAY(float) early_log_probs;      /* the same, for options->weigh */
} iso_pass;

typedef enum { ISO_PASS_TRAINS, ISO_PASS_SCORES, ISO_PASS_SCORES_BASE } iso_pass_kind;

/* Builds the graph for options->micro_batch bins, with `kept_columns` as in iso_llama_shape. Errors stick to
 * the graph. */
void iso_pass_build(iso_pass *pass, const iso_model *model, const iso_trainer_options *options,
                    const iso_buffer *rope, const iso_buffer *kept_columns, iso_pass_kind kind);
void iso_pass_free(iso_pass *pass);

iso_status iso_call_weigh(const iso_trainer_options *options, int first, int count, const float *log_probs);

/* The end of the pass that starts with bin `first`. */
const iso_bin *iso_pass_end(const iso_pass *pass, const iso_bins *bins, const iso_bin *first);

/* Around one pass: writes its inputs, and copies out its results, which start at the step's `target`. */
iso_status iso_pass_fill(iso_pass *pass, const iso_bins *bins, const iso_bin *first, const iso_bin *end,
                         const iso_document *documents);
void iso_pass_collect(const iso_pass *pass, int target, float *log_probs);

/* Runs `part` of the plan over all bins, pass by pass, and writes each target's log-probability. */
iso_status iso_pass_run(iso_pass *pass, iso_part part, const iso_bins *bins, const iso_document *documents,
                        float *log_probs);

#endif
