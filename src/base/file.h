/* Paths, folders, and reading files. */
#ifndef ISO_BASE_FILE_H
#define ISO_BASE_FILE_H

#include <errno.h>
#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "base/error.h"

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

typedef iso_status iso_name_visitor(void *context, const char *folder, const char *name);

/* Visits a folder's entries in order of name, until one fails. An absent folder has none. */
iso_status iso_visit_folder(const char *folder, iso_name_visitor *visit, void *context);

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

/* Hands a file to `sink` in pieces, of which only one is resident at a time. */
iso_status iso_pour_file(const char *path, iso_status (*sink)(void *, const void *, size_t), void *context);

#endif
