/* Training, one optimizer step at a time. */
#ifndef ISOBIT_TRAINER_H
#define ISOBIT_TRAINER_H

#include "isobit/model.h"
#include "isobit/sampling.h"

/* One document. Its first token is never a target. */
typedef struct {
    const int32_t *ids;
    const uint8_t *targets; /* nonzero where a token carries loss; NULL for all */
    int length;
    /* The loss is minus the sum of weight * log-probability. One for each target, in order;
     * NULL gives each 1 / the step's targets. */
    const float *weights;
} iso_document;

/* Fills the weights of `count` documents of a step, from number `first` on, given their targets'
 * log-probabilities. Returning false ends the step with ISO_STOPPED, and nothing has changed. */
typedef bool iso_weigh(void *context, int first, int count, const float *logprobs);

typedef enum { ISO_MOMENTS_F32, ISO_MOMENTS_BF16_M, ISO_MOMENTS_BF16 } iso_moments;

typedef struct {
    /* These are part of the recipe. */
    int seq_len;    /* the longest document; rounded up to 128, it is a bin's capacity */
    int batch_size; /* the most documents in a step */
    int groups;     /* 0: 8 */
    uint64_t seed;
    double beta1, beta2, epsilon, weight_decay;
    double max_grad_norm; /* 0: no clipping */
    iso_moments moments;
    /* Log-probabilities are taken under this; zeros for the model's own. A target that it truncates away
     * gets -inf, and no part in the loss. */
    iso_distribution distribution;

    /* If above 1, a prompt that a document has in common with the one before is computed once, and the
     * documents of a bin may total this many times its capacity. No log-probability changes. */
    int overlap;

    /* For weights that depend on the step's own log-probabilities. It is called between the forward and the
     * backward pass, once for each document, in order. */
    iso_weigh *weigh;
    void *weigh_context;
    int weighed_together; /* a call's `first` and `count` are multiples of this; 0: 1 */

    /* These change no bit. */
    int micro_batch; /* bins in one pass, at most; 0: chosen for the device. Shrinks to fit memory. */
    bool recompute; /* keep only each layer's input for the backward pass; also chosen if nothing else fits */
    bool keep_gradients; /* for ISO_STATE_GRADIENTS */
    bool entropy;        /* report it */
} iso_trainer_options;

typedef struct {
    double loss;     /* without weights, the mean over the step's targets */
    float grad_norm; /* before clipping */
    int64_t tokens, targets;
    /* One for each target, in order. Valid until the next step. */
    const float *logprobs;
    /* SHA-256 in hex of the log-probs and of the squared norms of all gradients, chunk by chunk. */
    char digest[65];
    const float *entropies; /* like `logprobs`, in nats; NULL unless the options ask */
} iso_step_result;

typedef struct iso_trainer iso_trainer;

/* Fails with ISO_NO_MEMORY, before it loads any weight, if the run cannot fit. */
ISO_API iso_status iso_trainer_open(iso_model *model, const iso_trainer_options *options,
                                    iso_trainer **trainer);
ISO_API void iso_trainer_close(iso_trainer *trainer);

/* Applies update number `step`, counted from 1. On ISO_DIVERGED, weights and moments are unchanged. */
ISO_API iso_status iso_trainer_step(iso_trainer *trainer, const iso_document *documents, int count,
                                    int64_t step, double learning_rate, iso_step_result *result);

/* The forward pass alone: `loss`, the counts and `logprobs` of up to batch_size documents. */
ISO_API iso_status iso_trainer_evaluate(iso_trainer *trainer, const iso_document *documents, int count,
                                        iso_step_result *result);

/* The same with the model's adapter switched off. */
ISO_API iso_status iso_trainer_evaluate_base(iso_trainer *trainer, const iso_document *documents, int count,
                                             iso_step_result *result);

/* Each is one safetensors file under the trained tensors' usual names, with nothing rounded.
 * The first three and the step's number are all that a run needs to go on. */
typedef enum { ISO_STATE_WEIGHTS, ISO_STATE_MOMENT1, ISO_STATE_MOMENT2, ISO_STATE_GRADIENTS } iso_state;

ISO_API iso_status iso_trainer_save(iso_trainer *trainer, iso_state state, const char *path, char sha256[65]);
ISO_API iso_status iso_trainer_load(iso_trainer *trainer, iso_state state, const char *path);

#endif
