/* Paths, whole files, atomic writes and SHA-256. */
#ifndef ISO_BASE_FILE_H
#define ISO_BASE_FILE_H

#include <errno.h>
#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "base/error.h"

/* 64 hexadecimal digits and a NUL. */
enum { ISO_SHA256_HEX = 65 };

/* Records "<path>: cannot <action>: <what errno says>". */
#define iso_system_failure(action, path) iso_fail(ISO_IO, "%s: cannot %s: %s", path, action, strerror(errno))

/* Both fail on a path that does not fit. `path` may not be one of the arguments. */
iso_status iso_path_join(char path[PATH_MAX], const char *folder, const char *name);
__attribute__((format(printf, 2, 3))) iso_status iso_path_format(char path[PATH_MAX], const char *format,
                                                                 ...);

/* Whether a name read from a file or a server stays directly inside the folder that it is joined to. */
bool iso_is_plain_name(const char *name);

/* These follow symbolic links. */
bool iso_is_file(const char *path);
bool iso_is_folder(const char *path);
bool iso_folder_has(const char *folder, const char *name);

/* Make the missing folders above `path`; the second makes `path` too. */
iso_status iso_make_parents(const char *path);
iso_status iso_make_folders(const char *path);

/* A file that is already absent is no failure. */
iso_status iso_remove_file(const char *path);
/* The same, and a name such as "a/b" takes the folder "a" with it if that is left empty. */
iso_status iso_remove_inside(const char *folder, const char *name);

/* Tells one file, and one state of it, from all others. A change within the same tick of the file system's
 * clock would not show, so that holds only if the last one had `settled` when the stamp was taken. */
typedef struct {
    uint64_t numbers[5];
    bool settled;
} iso_stamp;

/* A regular file, read-only. `data` is never NULL once mapped, and no NUL follows it. */
typedef struct {
    const char *data;
    size_t size;
    iso_stamp stamp;
} iso_mapping;

iso_status iso_map_file(const char *path, iso_mapping *mapping);

/* The size of the UTF-8 byte-order mark that `data` starts with, or 0. */
size_t iso_byte_order_mark(const char *data, size_t size);

/* Accepts a zeroed mapping, and leaves one. */
void iso_unmap_file(iso_mapping *mapping);

/* Lets go of the resident pages of a range inside a mapping. Reading them again fetches the same bytes. */
void iso_release_pages(const void *data, size_t size);

/* A file that appears under its name whole and flushed to disk, or not at all. */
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

iso_status iso_sha256(const void *data, size_t size, char hex[ISO_SHA256_HEX]);
iso_status iso_sha256_file(const char *path, char hex[ISO_SHA256_HEX]);

/* Writes two digits for each byte, and a NUL. */
void iso_hex(const unsigned char *bytes, size_t count, char *hex);

#endif
