/* Examples kept in unlinked temporary files, so that a data set can be larger than memory. */
#ifndef ISO_FORMATS_DATA_STORE_H
#define ISO_FORMATS_DATA_STORE_H

#include "isobit/data.h"

typedef struct iso_store iso_store;

iso_status iso_store_open(iso_store **store);
void iso_store_close(iso_store *store);

/* Copies the tokens. The example's file name must last as long as the store. */
iso_status iso_store_add(iso_store *store, const iso_example *example);

/* Ends the adding of one example or more, and fills in the statistics that describe examples. */
iso_status iso_store_finish(iso_store *store, iso_data_stats *stats);

iso_example iso_store_get(const iso_store *store, int64_t index);

#endif
