/* A back end, the way to dispatch on it, and its memory. */
#ifndef ISO_RUNTIME_RUNTIME_H
#define ISO_RUNTIME_RUNTIME_H

#include "base/array.h"
#include "graph/backend.h"
#include "isobit/runtime.h"
#include "ranks/ranks.h"

struct iso_runtime {
    iso_backend *backend;
    iso_dispatch dispatch;
    int threads; /* as asked for: 0 is every core */
    ISO_ARRAY(iso_timing) timings;
    struct iso_helper *helper; /* the back end's, or NULL */
    iso_ranks *ranks;          /* NULL in a process that is alone */
    char description[320];
};

/* Takes over `ranks`, which may be NULL, even on failure. */
iso_status iso_runtime_open_among(const iso_runtime_options *options, iso_ranks *ranks,
                                  iso_runtime **runtime);

typedef struct {
    void *data;
    size_t bytes;
} iso_buffer;

/* Zeroed memory on the device. Freeing accepts an empty buffer, and leaves one. */
iso_status iso_buffer_allocate(iso_runtime *runtime, size_t bytes, iso_buffer *buffer);
void iso_buffer_free(iso_runtime *runtime, iso_buffer *buffer);

/* Fails with ISO_NO_MEMORY, naming both sizes and ending in `advice`, unless `bytes` are free. */
iso_status iso_require_memory(iso_runtime *runtime, size_t bytes, const char *advice);

iso_status iso_add_timing(iso_runtime *runtime, const char *name, double seconds);

#endif
