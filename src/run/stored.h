/* A run as its folder tells it, for the commands that only read. */
#ifndef ISO_RUN_STORED_H
#define ISO_RUN_STORED_H

#include "run/log.h"
#include "run/record.h"

typedef struct {
    const char *folder;
    json_t *record;
    iso_log log;
    int64_t steps, logged_steps;
    bool finished;
    iso_train_result weights; /* as recorded, if `finished` */
} iso_stored_run;

/* Close `run` on failure too. */
iso_status iso_stored_run_open(iso_stored_run *run, const char *folder);
void iso_stored_run_close(iso_stored_run *run);

#endif
