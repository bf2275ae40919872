/* A job on several ranks. The first leads: it alone runs the loop, reports, and touches the run's folder. For
 * each piece of work that needs the others it gives an order, which all carry out together. In a process that
 * is alone, these functions just do the work. */
#ifndef ISO_RUN_TEAM_H
#define ISO_RUN_TEAM_H

#include "run/job.h"

/* The leader's side. The first reads the inputs, makes their record, and fails if a rank's differs. */
iso_status iso_team_read_inputs(iso_job *job, json_t **record);
iso_status iso_team_open_trainer(iso_job *job);
iso_status iso_team_keep_reference(iso_job *job, int64_t first_step);
iso_status iso_team_step(iso_job *job, int64_t step, iso_run_step *row);
iso_status iso_team_evaluate(iso_job *job, iso_run_step *row);
iso_status iso_team_save(iso_job *job, iso_state state, const char *path, char sha256[65]);
iso_status iso_team_load(iso_job *job, iso_state state, const char *path);
void iso_team_dismiss(iso_job *job);

/* Carries out orders until the leader has no more. Fails only with a cause that the leader does not know. */
iso_status iso_team_follow(iso_job *job);

#endif
