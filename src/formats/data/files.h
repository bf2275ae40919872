/* Which files make up a data set, and what format each has. */
#ifndef ISO_FORMATS_DATA_FILES_H
#define ISO_FORMATS_DATA_FILES_H

#include "base/array.h"
#include "isobit/data.h"

typedef enum {
    ISO_FORMAT_TEXT,
    ISO_FORMAT_JSONL,
    ISO_FORMAT_JSON,
    ISO_FORMAT_CSV,
    ISO_FORMAT_TSV
} iso_data_format;

typedef ISO_ARRAY(char *) iso_paths;

/* Gives one path or more, in order of name. The caller frees them, after a failure too. */
iso_status iso_data_files(const char *path, iso_split split, iso_paths *paths);
void iso_paths_free(iso_paths *paths);

/* `requested` may be NULL. The content decides only where the file's name says nothing. */
iso_status iso_data_format_of(const char *path, const char *requested, const char *content, size_t size,
                              iso_data_format *format);

#endif
