/* A file holds its parts, each padded to whole pages, and then a checksum of them and of the key. That also
 * catches what a crash leaves, so nothing is flushed to disk. */
#include "base/disk_cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/array.h"
#include "base/system.h"

#define SUFFIX ".packed"
#define MOST_BYTES ((uint64_t)32 << 30)

enum { PAGE = 4096, DISK_SHARE = 4 };

bool iso_disk_cache_folder(const char *kind, char folder[PATH_MAX])
{
    const char *caches = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (caches && *caches)
        return !iso_path_format(folder, "%s/isobit/%s", caches, kind);
    return home && *home && !iso_path_format(folder, "%s/.cache/isobit/%s", home, kind);
}

static size_t body_size(const iso_cached_part *parts, size_t count)
{
    size_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += ISO_ROUND_UP(parts[i].size, PAGE);
    return size;
}

static uint64_t checksum(const char *key, const iso_cached_part *parts, size_t count)
{
    uint64_t sum = XXH3_64bits(key, strlen(key));
    for (size_t i = 0; i < count; i++)
        sum = XXH3_64bits_withSeed(parts[i].data, parts[i].size, sum);
    return sum;
}

bool iso_disk_cache_map(const char *folder, const char *key, iso_cached_part *parts, size_t count,
                        iso_mapping *mapping)
{
    char path[PATH_MAX];
    if (iso_path_format(path, "%s/%s" SUFFIX, folder, key) || iso_map_file(path, mapping))
        return false;
    const size_t size = body_size(parts, count);
    bool whole = mapping->size == size + sizeof(uint64_t);
    if (whole) {
        iso_prefer_huge_pages(mapping->data, size);
        for (size_t i = 0, at = 0; i < count; at += ISO_ROUND_UP(parts[i].size, PAGE), i++)
            parts[i].data = mapping->data + at;
        const uint64_t sum = checksum(key, parts, count);
        whole = memcmp(&sum, mapping->data + size, sizeof sum) == 0;
    }
    if (whole)
        utimensat(AT_FDCWD, path, NULL, 0);
    else
        iso_unmap_file(mapping);
    return whole;
}

/* A result, or what a killed writer left of one. */
static bool is_ours(const char *name)
{
    const size_t digits = strspn(name, "0123456789abcdef");
    return digits == ISO_SHA256_HEX - 1 && strncmp(name + digits, SUFFIX, strlen(SUFFIX)) == 0;
}

/* The cache may take a quarter of the room that the disk would have without it. */
static bool make_room(const char *folder, size_t size)
{
    for (;;) {
        struct statvfs disk;
        DIR *listing = statvfs(folder, &disk) ? NULL : opendir(folder);
        if (!listing)
            return false;
        char oldest[NAME_MAX + 1] = "";
        time_t oldest_use = 0;
        uint64_t held = 0;
        for (const struct dirent *entry; (entry = readdir(listing));) {
            struct stat file;
            if (!is_ours(entry->d_name) || fstatat(dirfd(listing), entry->d_name, &file, AT_SYMLINK_NOFOLLOW))
                continue;
            held += file.st_size;
            if (!*oldest || file.st_mtime < oldest_use) {
                oldest_use = file.st_mtime;
                snprintf(oldest, sizeof oldest, "%s", entry->d_name);
            }
        }
        const uint64_t most =
            ISO_MIN(MOST_BYTES, ((uint64_t)disk.f_bavail * disk.f_frsize + held) / DISK_SHARE);
        const bool fits = held + size <= most;
        const bool freed = !fits && size <= most && !unlinkat(dirfd(listing), oldest, 0);
        closedir(listing);
        if (!freed)
            return fits;
    }
}

static bool write_at(int descriptor, const void *data, size_t size, size_t offset)
{
    for (size_t done = 0; done < size;) {
        const ssize_t written =
            pwrite(descriptor, (const char *)data + done, size - done, (off_t)(offset + done));
        if (written <= 0)
            return false;
        done += written;
    }
    return true;
}

void iso_disk_cache_store(const char *folder, const char *key, const iso_cached_part *parts, size_t count)
{
    char path[PATH_MAX], temporary[PATH_MAX];
    const size_t size = body_size(parts, count);
    struct rlimit limit; /* to write past it would raise a signal */
    if (getrlimit(RLIMIT_FSIZE, &limit) || size + sizeof(uint64_t) > limit.rlim_cur ||
        iso_path_format(path, "%s/%s" SUFFIX, folder, key) || iso_path_format(temporary, "%s.XXXXXX", path) ||
        iso_make_folders(folder) || !make_room(folder, size))
        return;
    const int descriptor = mkostemp(temporary, O_CLOEXEC); /* for its owner alone */
    if (descriptor < 0)
        return;
    bool written = true;
    for (size_t i = 0, at = 0; written && i < count; at += ISO_ROUND_UP(parts[i].size, PAGE), i++)
        written = write_at(descriptor, parts[i].data, parts[i].size, at);
    const uint64_t sum = checksum(key, parts, count);
    written = written && write_at(descriptor, &sum, sizeof sum, size);
    if (close(descriptor) || !written || rename(temporary, path))
        unlink(temporary);
}
