/* The packs of weights that a trainer keeps from step to step, where the device has room: each trained
 * matrix's rows, which the update makes anew, and each frozen one's columns, which never change. */
#ifndef ISO_TRAIN_KEPT_PACKS_H
#define ISO_TRAIN_KEPT_PACKS_H

#include "models/model.h"

typedef struct {
    iso_model *model;    /* which holds the rows */
    iso_buffer *columns; /* one for each parameter; NULL if nothing is kept */
} iso_kept_packs;

/* Takes no memory on the device yet. The other functions do nothing without it, or after iso_free_kept_packs.
 */
iso_status iso_keep_weight_packs(iso_model *model, iso_kept_packs *kept);
size_t iso_kept_pack_bytes(const iso_kept_packs *kept);
/* After the model is loaded. */
iso_status iso_load_kept_packs(iso_kept_packs *kept);
/* Before each run of a plan that reads them, since others may have changed the weights. */
iso_status iso_refresh_kept_packs(iso_kept_packs *kept);
void iso_free_kept_packs(iso_kept_packs *kept);

#endif
