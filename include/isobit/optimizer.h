/* Updating a net's parameters from their gradients, as torch.optim does. */
#ifndef ISOBIT_OPTIMIZER_H
#define ISOBIT_OPTIMIZER_H

#include "isobit/graph.h"
#include "isobit/trainer.h"

typedef enum { ISO_SGD, ISO_ADAM, ISO_ADAMW } iso_update_rule;

typedef struct {
    iso_update_rule rule;
    double momentum;              /* of SGD, which keeps no buffer without it */
    double beta1, beta2, epsilon; /* of Adam and AdamW */
    iso_moments moments;          /* SGD's momentum counts as a first moment */
    double weight_decay;
    bool decays_vectors;  /* as PyTorch does; otherwise biases and norms' weights do not decay */
    double max_grad_norm; /* 0: no clipping */
} iso_optimizer_options;

typedef struct iso_optimizer iso_optimizer;

/* PyTorch's betas and epsilon, and zeros for the rest. */
ISO_API iso_optimizer_options iso_optimizer_defaults(iso_update_rule rule);

/* Close it before its net. */
ISO_API iso_status iso_optimizer_open(iso_net *net, const iso_optimizer_options *options,
                                      iso_optimizer **optimizer);
ISO_API void iso_optimizer_close(iso_optimizer *optimizer);

/* Updates the parameters that have gradients, and clears those. `grad_norm` may be NULL, and is from before
 * clipping. If it is not finite, the result is ISO_DIVERGED and no parameter changes. */
ISO_API iso_status iso_optimizer_step(iso_optimizer *optimizer, double learning_rate, double *grad_norm);

/* The moments and the counters, as safetensors. With the parameters, they resume a run bit for bit. */
ISO_API iso_status iso_optimizer_save(iso_optimizer *optimizer, const char *path);
ISO_API iso_status iso_optimizer_load(iso_optimizer *optimizer, const char *path);

typedef enum { ISO_SCHEDULE_LINEAR, ISO_SCHEDULE_COSINE, ISO_SCHEDULE_CONSTANT } iso_schedule;

/* The share of the peak rate for update `step` of `steps`, counted from 1, as transformers gives it. */
ISO_API double iso_schedule_factor(iso_schedule schedule, int64_t step, int64_t warmup_steps, int64_t steps);

#endif
