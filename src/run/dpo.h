/* Direct preference optimization: a job's steps and evaluation when its examples are pairs. */
#ifndef ISO_RUN_DPO_H
#define ISO_RUN_DPO_H

#include "run/job.h"

/* Gives the settings their defaults if the data holds pairs, and refuses them if it does not. */
iso_status iso_dpo_settle(iso_job *job);

/* Makes job->dpo, and fits the trainer's options to it. */
iso_status iso_dpo_open(iso_job *job, iso_trainer_options *options);
void iso_dpo_close(iso_dpo *dpo);

/* The reference is the model that the run starts from. If training overwrites that, this scores all that the
 * steps from `first_step` on will need of it. Call it before the weights first change; it works only once. */
iso_status iso_dpo_keep_reference(iso_job *job, int64_t first_step);

/* These fill the losses and the rewards of `row`. */
iso_status iso_dpo_step(iso_job *job, iso_run_step *row, iso_step_result *result);
iso_status iso_dpo_evaluate(iso_job *job, iso_run_step *row);

#endif
