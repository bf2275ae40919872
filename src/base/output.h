/* A file that appears under its name whole and flushed to disk, or not at all. */
#ifndef ISO_BASE_OUTPUT_H
#define ISO_BASE_OUTPUT_H

#include "base/digest.h"

typedef struct iso_output iso_output;

iso_status iso_output_open(const char *path, iso_output **output);
iso_status iso_output_write(iso_output *output, const void *data, size_t size);

/* Frees `output` whether or not it succeeds. `sha256`, if not NULL, receives the digest of the content. */
iso_status iso_output_commit(iso_output *output, char sha256[ISO_SHA256_HEX]);

/* Frees `output`, which may be NULL, and leaves what was at the path before. */
void iso_output_discard(iso_output *output);

/* Atomic, like iso_output. */
iso_status iso_write_file(const char *path, const void *data, size_t size);
iso_status iso_copy_file(const char *from, const char *to);

#endif
