/* The length of a run, and the learning rate of each step. */
#ifndef ISO_RUN_SCHEDULE_H
#define ISO_RUN_SCHEDULE_H

#include "run/recipe.h"

/* Settles what is ISO_UNSET, and folds in the shorthands for the steps and the warm-up. */
iso_status iso_settle_schedule(iso_recipe *recipe, int64_t parameters, int64_t examples, int64_t held_out);

/* The rate of update `step`, counted from 1, as transformers' schedulers give it. */
double iso_learning_rate(const iso_recipe *recipe, int64_t step);

#endif
