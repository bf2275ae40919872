/* run.json: the recipe, the inputs and the outputs of a run. docs/runs.md gives the format. */
#ifndef ISO_RUN_RECORD_H
#define ISO_RUN_RECORD_H

#include <stdio.h>

#include "run/job.h"

#define ISO_RECORD_FILE "run.json"

/* The record of a job whose inputs have been read, for a run in `folder`. */
iso_status iso_record_make(const iso_job *job, const char *folder, json_t **record);

iso_status iso_record_save(const char *folder, const json_t *record);

/* The recipe comes back as this release would write it, with defaults for any newer fields. */
iso_status iso_record_load(const char *folder, json_t **record);

bool iso_is_record(const json_t *object);

/* Fills what is not yet set from the record read from `path`: its recipe, and where its inputs are now. */
iso_status iso_record_settings(const json_t *record, const char *path, iso_settings *settings);

/* What keeps the hub names that the run was started with at their commits. */
void iso_record_pins(const json_t *record, iso_hub_pin pins[ISO_PINS]);

/* The name and digest of the final weights; false if the run is not finished. */
bool iso_record_weights(const json_t *record, iso_train_result *weights);

/* ---- Comparing ---- */

/* Prints `separator` and a phrase for each thing that can make two runs differ, and returns their number.
 * Inputs count by what the run takes from them, so their places and line endings do not. */
int iso_record_differences(const json_t *a, const json_t *b, const char *separator, FILE *text);

/* ISO_MISMATCH, with those phrases, if there are any. */
iso_status iso_record_require_equal(const json_t *a, const json_t *b, const char *heading);
iso_status iso_record_require_same(const json_t *stored, const json_t *now);

#endif
