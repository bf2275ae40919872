/* The losses of a preference pair, with the same bits everywhere. */
#ifndef ISO_RUN_PREFERENCE_H
#define ISO_RUN_PREFERENCE_H

#include "isobit/status.h"

typedef enum { ISO_PAIR_SIGMOID, ISO_PAIR_HINGE, ISO_PAIR_IPO } iso_pair_loss_type;

iso_status iso_find_pair_loss(const char *name, iso_pair_loss_type *type);

/* The chosen answer comes first. */
typedef struct {
    double log_ratios[2]; /* the answer's log-probability, less the reference's */
    int targets[2];
} iso_pair;

/* Returns the loss. `weights` receives minus its derivative by each answer's log-probability. */
double iso_pair_loss(iso_pair_loss_type type, double beta, const iso_pair *pair, double weights[2]);

#endif
