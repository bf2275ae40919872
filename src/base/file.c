#include "base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/array.h"
#include "base/error.h"
#include "base/system.h"

iso_status iso_path_format(char path[PATH_MAX], const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(path, PATH_MAX, format, arguments);
    va_end(arguments);
    if (length < 0 || length >= PATH_MAX)
        return iso_fail(ISO_INVALID, "%.100s...: the path is longer than %d bytes", path, PATH_MAX - 1);
    return ISO_OK;
}

iso_status iso_path_join(char path[PATH_MAX], const char *folder, const char *name)
{
    const size_t length = strlen(folder);
    return iso_path_format(path, "%s%s%s", folder, length && folder[length - 1] != '/' ? "/" : "", name);
}

bool iso_is_plain_name(const char *name)
{
    return *name && !strpbrk(name, "/\\") && strcmp(name, ".") != 0 && strcmp(name, "..") != 0;
}

bool iso_is_file(const char *path)
{
    struct stat about;
    return stat(path, &about) == 0 && S_ISREG(about.st_mode);
}

bool iso_is_folder(const char *path)
{
    struct stat about;
    return stat(path, &about) == 0 && S_ISDIR(about.st_mode);
}

bool iso_folder_has(const char *folder, const char *name)
{
    char path[PATH_MAX];
    return iso_path_join(path, folder, name) == ISO_OK && iso_is_file(path);
}

iso_status iso_make_parents(const char *path)
{
    char prefix[PATH_MAX];
    ISO_TRY(iso_path_format(prefix, "%s", path));
    for (char *slash = strchr(prefix + (*prefix == '/'), '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        /* Another process may make the folder between the first two calls. */
        if (!iso_is_folder(prefix) && mkdir(prefix, 0777) != 0 && (errno != EEXIST || !iso_is_folder(prefix)))
            return iso_system_failure("make the folder", prefix);
        *slash = '/';
    }
    return ISO_OK;
}

iso_status iso_make_folders(const char *path)
{
    char inside[PATH_MAX];
    ISO_TRY(iso_path_format(inside, "%s/", path));
    return iso_make_parents(inside);
}

static int is_entry(const struct dirent *entry)
{
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int by_name(const struct dirent **a, const struct dirent **b)
{
    return strcmp((*a)->d_name, (*b)->d_name);
}

iso_status iso_visit_folder(const char *folder, iso_name_visitor *visit, void *context)
{
    struct dirent **entries;
    const int count = scandir(folder, &entries, is_entry, by_name);
    if (count < 0)
        return errno == ENOENT ? ISO_OK : iso_system_failure("list", folder);
    iso_status status = ISO_OK;
    for (int i = 0; i < count; i++) {
        if (!status)
            status = visit(context, folder, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return status;
}

iso_status iso_remove_file(const char *path)
{
    return unlink(path) == 0 || errno == ENOENT ? ISO_OK : iso_system_failure("remove", path);
}

iso_status iso_remove_inside(const char *folder, const char *name)
{
    char path[PATH_MAX];
    ISO_TRY(iso_path_join(path, folder, name));
    ISO_TRY(iso_remove_file(path));
    if (strchr(name, '/'))
        rmdir(dirname(path));
    return ISO_OK;
}

static int64_t nanoseconds(struct timespec time)
{
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + time.tv_nsec);
}

static iso_stamp stamp_of(const struct stat *about)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    const int64_t changed = nanoseconds(about->st_ctim),
                  tick = about->st_ctim.tv_nsec ? 20000000 : 2000000000;
    return (iso_stamp){{about->st_dev, about->st_ino, about->st_size, nanoseconds(about->st_mtim), changed},
                       nanoseconds(now) - tick > changed};
}

static iso_status map_descriptor(int descriptor, const char *path, iso_mapping *mapping)
{
    struct stat about;
    if (fstat(descriptor, &about) != 0)
        return iso_system_failure("read", path);
    if (!S_ISREG(about.st_mode))
        return iso_fail(ISO_INVALID, "%s: is %s", path,
                        S_ISDIR(about.st_mode) ? "a folder, not a file" : "not a regular file");
    const void *data = about.st_size ? mmap(NULL, about.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0) : "";
    if (data == MAP_FAILED)
        return iso_system_failure("map", path);
    *mapping = (iso_mapping){data, about.st_size, stamp_of(&about)};
    return ISO_OK;
}

iso_status iso_map_file(const char *path, iso_mapping *mapping)
{
    *mapping = (iso_mapping){0};
    /* Without O_NONBLOCK, a named pipe blocks here instead of being refused. */
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return iso_system_failure("open", path);
    const iso_status status = map_descriptor(descriptor, path, mapping);
    close(descriptor);
    return status;
}

size_t iso_byte_order_mark(const char *data, size_t size)
{
    return size >= 3 && memcmp(data, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
}

void iso_unmap_file(iso_mapping *mapping)
{
    if (mapping->size)
        munmap((void *)mapping->data, mapping->size);
    *mapping = (iso_mapping){0};
}

void iso_release_pages(const void *data, size_t size)
{
    const size_t into_page = (uintptr_t)data % sysconf(_SC_PAGESIZE);
    if (size)
        madvise((char *)data - into_page, size + into_page, MADV_DONTNEED);
}

iso_status iso_pour_file(const char *path, iso_status (*sink)(void *, const void *, size_t), void *context)
{
    const size_t piece = (size_t)4 << 20;
    iso_mapping file;
    iso_status status = iso_map_file(path, &file);
    for (size_t at = 0; !status && at < file.size; at += piece) {
        const size_t size = ISO_MIN(piece, file.size - at);
        status = sink(context, file.data + at, size);
        iso_release_pages(file.data + at, size);
    }
    iso_unmap_file(&file);
    return status;
}
