/* Keeps the packs of a model's frozen matrices on disk, for its next start on the CPU. */
#ifndef ISO_MODELS_PACK_CACHE_H
#define ISO_MODELS_PACK_CACHE_H

#include "base/disk_cache.h"
#include "models/model.h"

typedef struct {
    char folder[PATH_MAX], key[ISO_SHA256_HEX]; /* the key is empty unless there is something to store */
    ISO_ARRAY(iso_cached_part) parts;
} iso_pack_cache;

/* Gives the parameters their packs, if the cache has them. `cache` starts zeroed; free its parts after. */
iso_status iso_find_packs(iso_model *model, iso_pack_cache *cache);
/* Stores what it did not have, once that is packed. */
void iso_keep_packs(const iso_model *model, iso_pack_cache *cache);

#endif
