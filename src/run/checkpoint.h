/* Checkpoints: checkpoints/step-N in a run's folder, each a model that loads as it is, with AdamW's moments.
 */
#ifndef ISO_RUN_CHECKPOINT_H
#define ISO_RUN_CHECKPOINT_H

#include "run/job.h"
#include "run/log.h"

#define ISO_CHECKPOINTS "checkpoints"

typedef ISO_ARRAY(int64_t) iso_steps;

/* Appends the steps of a run's checkpoints, in ascending order. */
iso_status iso_checkpoint_steps(const char *run, iso_steps *steps);

/* Saves the job's state, which is that after `row`. It appears whole or not at all. */
iso_status iso_checkpoint_save(iso_job *job, const char *run, const iso_run_step *row);

/* Loads the latest sound checkpoint up to step `latest`, and gives notice of any that it passes
 * over. If there is none, the job keeps its starting weights and `step` is 0. */
iso_status iso_checkpoint_restore(iso_job *job, const char *run, const iso_log *log, int64_t latest,
                                  int64_t *step);

/* ISO_MISMATCH unless the checkpoint of `step` holds the job's state. `scratch` is a folder to write in. */
iso_status iso_checkpoint_compare(iso_job *job, const char *run, int64_t step, const char *scratch);

/* Keeps the latest `keep` of the checkpoints up to step `latest`, and that of step `best`. */
iso_status iso_checkpoint_prune(const char *run, int64_t latest, int keep, int64_t best);

/* Clears up after a run that was killed while it saved or removed a checkpoint. */
iso_status iso_checkpoint_sweep(const char *run);

#endif
