/* Following a run or a replay: progress, notes, and the signals that stop it. */
#ifndef CLI_WATCH_H
#define CLI_WATCH_H

#include "isobit/train.h"

typedef struct {
    const iso_runtime *runtime;
    bool json; /* print one object for each step on standard output */
    /* The rest starts zeroed. */
    iso_run_plan plan;
    double started_at;
    int64_t steps;          /* taken so far */
    double tokens, seconds; /* of those steps, but for the first, which also warms up the caches */
} cli_watch;

iso_run_callbacks cli_watch_callbacks(cli_watch *watch);

/* Ends the progress line, and returns the exit code of a run that ended with `status`. */
int cli_watch_finish(const cli_watch *watch, iso_status status);

#endif
