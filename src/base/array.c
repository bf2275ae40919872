#include "base/array.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

iso_status iso_grow(void *items, size_t *capacity, size_t needed, size_t item_size)
{
    if (needed <= *capacity)
        return ISO_OK;
    const size_t count = ISO_MAX(needed, 2 * *capacity + 8);
    void *old;
    memcpy(&old, items, sizeof old);
    void *grown = count <= SIZE_MAX / item_size ? realloc(old, count * item_size) : NULL;
    if (!grown)
        return iso_no_memory();
    memcpy(items, &grown, sizeof grown);
    *capacity = count;
    return ISO_OK;
}

iso_status iso_extend_items(void *items, size_t *count, size_t *capacity, const void *source, size_t extra,
                            size_t item_size)
{
    if (!extra)
        return ISO_OK;
    ISO_TRY(iso_grow(items, capacity, *count + extra, item_size));
    char *start;
    memcpy(&start, items, sizeof start);
    memcpy(start + *count * item_size, source, extra * item_size);
    *count += extra;
    return ISO_OK;
}
