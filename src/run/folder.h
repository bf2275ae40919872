/* A run's folder: who may write to it, and what may be removed from it. */
#ifndef ISO_RUN_FOLDER_H
#define ISO_RUN_FOLDER_H

#include "run/job.h"

/* Starts zeroed. */
typedef struct {
    const char *path;
    bool made, locked;
    int lock;
} iso_folder;

/* Makes the folder and takes its lock, which also shows that it can be written to. Release it on failure too.
 */
iso_status iso_folder_lock(iso_folder *folder, const char *path);

/* Removes the folder too, if it was made for a run that never started. */
void iso_folder_release(iso_folder *folder);

/* Fails if a new run could replace a file that `record` does not list. NULL stands for no earlier run. */
iso_status iso_folder_check_strangers(const char *folder, const json_t *record);

/* Fails if writing or replacing a run in the folder could change one of the job's inputs. */
iso_status iso_folder_check_inputs(const char *folder, const iso_job *job);

/* Fails unless the folder's disk has room for `values` numbers of `size` bytes, which make up `what`. */
iso_status iso_folder_check_room(const char *folder, int64_t values, int size, const char *what);

/* Removes what killed runs left half written. */
iso_status iso_folder_sweep(const char *folder);

/* Removes the model, the checkpoints and the report of the run that `record` describes. */
iso_status iso_folder_clear(const char *folder, const json_t *record);

/* Saves the final model into the folder, and the record that calls the run finished. */
iso_status iso_folder_finish(const char *folder, iso_job *job, json_t *record, iso_train_result *result);

#endif
