/* log.jsonl: one line for each step, whose bytes depend on the recipe alone. */
#ifndef ISO_RUN_LOG_H
#define ISO_RUN_LOG_H

#include <limits.h>
#include <stdio.h>

#include "base/array.h"
#include "isobit/train.h"

#define ISO_LOG_FILE "log.jsonl"

/* Step n is rows.items[n - 1]. Starts zeroed. */
typedef struct {
    ISO_ARRAY(iso_run_step) rows;
    char path[PATH_MAX];
    FILE *file; /* NULL until iso_log_restart */
} iso_log;

/* An absent log has no rows, and a last line that was cut short is left out. ISO_INVALID keeps the rows
 * before the bad line. Close `log` on failure too. */
iso_status iso_log_read(iso_log *log, const char *folder);
void iso_log_close(iso_log *log);

/* Replaces the file, atomically, with its first `steps` rows, and opens it for iso_log_append. */
iso_status iso_log_restart(iso_log *log, const char *folder, int64_t steps);
iso_status iso_log_append(iso_log *log, const iso_run_step *row);

/* Makes the lines so far last through a power cut. */
iso_status iso_log_sync(iso_log *log);

/* The step with the lowest held-out loss, the earliest of equals; 0 if none was evaluated. */
int64_t iso_log_best(const iso_log *log);

enum { ISO_ROW_TEXT = 1280 };

/* Whether two rows of a step differ. If so, `text` receives such as "loss 2.5 against 2.25; ...".
 * A held-out loss that only one of them has does not count. */
bool iso_rows_differ(const iso_run_step *a, const iso_run_step *b, char text[ISO_ROW_TEXT]);

#endif
