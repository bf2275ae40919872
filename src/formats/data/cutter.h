/* Cuts documents to the length limit, and counts what that does to them. */
#ifndef ISO_FORMATS_DATA_CUTTER_H
#define ISO_FORMATS_DATA_CUTTER_H

#include "formats/data/batch.h"
#include "formats/data/store.h"

typedef struct {
    iso_store *store;
    iso_data_stats *stats;
    int64_t stored;
    bool pairs; /* the rows so far are */
    /* The row being cut. Only plain text, which comes in pieces, keeps tokens here between calls. */
    iso_row_tokens rest;
    int64_t line, row_tokens, stored_before_row;
} iso_cutter;

/* Takes the jobs of a batch that has run. */
iso_status iso_cutter_add(iso_cutter *cutter, const iso_batch *batch);
void iso_cutter_free(iso_cutter *cutter);

#endif
