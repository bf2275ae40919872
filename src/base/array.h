/* Growable arrays and index arithmetic. */
#ifndef ISO_BASE_ARRAY_H
#define ISO_BASE_ARRAY_H

#include <stddef.h>

#include "isobit/status.h"

#define ISO_COUNT(array) (sizeof(array) / sizeof *(array))
#define ISO_MIN(a, b) ((a) < (b) ? (a) : (b))
#define ISO_MAX(a, b) ((a) > (b) ? (a) : (b))
#define ISO_CEIL_DIV(n, unit) (((n) + (unit)-1) / (unit))
#define ISO_ROUND_UP(n, unit) (ISO_CEIL_DIV(n, unit) * (unit))

/* Starts zeroed; the owner frees `items`. */
#define ISO_ARRAY(type)          \
    struct {                     \
        __typeof__(type) *items; \
        size_t count, capacity;  \
    }

/* Makes room for `extra` items after the last. Works on any struct with ISO_ARRAY's three fields. */
#define iso_reserve(array, extra)                                           \
    iso_grow(&(array)->items, &(array)->capacity, (array)->count + (extra), \
             sizeof(__typeof__(*(array)->items)))

#define iso_push(array, ...) \
    (iso_reserve(array, 1) ? ISO_NO_MEMORY : ((array)->items[(array)->count++] = (__VA_ARGS__), ISO_OK))

/* Appends `extra` items from `source`, which lies outside the array. */
#define iso_extend(array, source, extra)                                                  \
    iso_extend_items(&(array)->items, &(array)->count, &(array)->capacity, source, extra, \
                     sizeof(__typeof__(*(array)->items)))

iso_status iso_extend_items(void *items, size_t *count, size_t *capacity, const void *source, size_t extra,
                            size_t item_size);
iso_status iso_grow(void *items, size_t *capacity, size_t needed, size_t item_size);

#endif
