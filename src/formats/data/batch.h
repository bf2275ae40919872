/* Tokenizes a run of records on several threads. */
#ifndef ISO_FORMATS_DATA_BATCH_H
#define ISO_FORMATS_DATA_BATCH_H

#include "formats/data/reader.h"
#include "formats/data/row.h"

typedef struct {
    iso_record record;
    iso_row_tokens documents[2]; /* the second is a pair's rejected answer */
    iso_status status;
    char *message; /* of a failure, since error messages belong to the thread that raised them */
} iso_row_job;

typedef struct {
    const iso_row_context *context;
    const char *path;
    bool plain_text;
    ISO_ARRAY(iso_row_job) jobs;
} iso_batch;

/* Reports the failure that comes first in the file, whichever thread met it. */
iso_status iso_batch_run(iso_batch *batch);

/* Frees what the jobs hold, and leaves none. */
void iso_batch_clear(iso_batch *batch);

#endif
