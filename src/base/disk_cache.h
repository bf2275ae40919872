/* Results that are cheaper to keep than to make again. Nothing here fails: a result that is absent or
 * damaged is a miss, and one that cannot be stored is not. A key is a SHA-256 in hex. */
#ifndef ISO_BASE_DISK_CACHE_H
#define ISO_BASE_DISK_CACHE_H

#include "base/digest.h"

typedef struct {
    const void *data;
    size_t size;
} iso_cached_part;

/* The user's own folder for results of that kind. */
bool iso_disk_cache_folder(const char *kind, char folder[PATH_MAX]);

/* Points the parts, whose sizes are given, into `mapping`, each at the start of a page. */
bool iso_disk_cache_map(const char *folder, const char *key, iso_cached_part *parts, size_t count,
                        iso_mapping *mapping);

/* Makes room by removing the results that were used longest ago. */
void iso_disk_cache_store(const char *folder, const char *key, const iso_cached_part *parts, size_t count);

#endif
