#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/array.h"
#include "base/digest.h"
#include "base/error.h"
#include "base/system.h"

struct iso_output {
    char path[PATH_MAX], temporary[PATH_MAX];
    FILE *file;
    iso_digest *digest;
};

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

void iso_hex(const unsigned char *bytes, size_t count, char *hex)
{
    for (size_t i = 0; i < count; i++) {
        *hex++ = "0123456789abcdef"[bytes[i] >> 4];
        *hex++ = "0123456789abcdef"[bytes[i] & 15];
    }
    *hex = '\0';
}

static iso_status digest_sink(void *digest, const void *data, size_t size)
{
    return iso_digest_add(digest, data, size);
}

/* Hands a file to `sink` in pieces, of which only one is resident at a time. */
static iso_status pour_file(const char *path, iso_status (*sink)(void *, const void *, size_t), void *context)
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

iso_status iso_sha256(const void *data, size_t size, char hex[ISO_SHA256_HEX])
{
    iso_digest *digest;
    iso_status status = iso_digest_open(&digest);
    if (!status)
        status = iso_digest_add(digest, data, size);
    if (!status)
        status = iso_digest_finish(digest, hex);
    iso_digest_close(digest);
    return status;
}

iso_status iso_sha256_file(const char *path, char hex[ISO_SHA256_HEX])
{
    iso_digest *digest;
    iso_status status = iso_digest_open(&digest);
    if (!status)
        status = pour_file(path, digest_sink, digest);
    if (!status)
        status = iso_digest_finish(digest, hex);
    iso_digest_close(digest);
    return status;
}

static iso_status start_output(iso_output *output, const char *path)
{
    static atomic_uint serial;
    ISO_TRY(iso_path_format(output->path, "%s", path));
    ISO_TRY(iso_digest_open(&output->digest));
    /* mkstemp would make the file private, whatever the umask. */
    do {
        ISO_TRY(iso_path_format(output->temporary, "%s.%d-%u.incomplete", path, getpid(), serial++));
        output->file = fopen(output->temporary, "wxe");
    } while (!output->file && errno == EEXIST);
    return output->file ? ISO_OK : iso_system_failure("write", path);
}

iso_status iso_output_open(const char *path, iso_output **output)
{
    *output = calloc(1, sizeof **output);
    if (!*output)
        return iso_no_memory();
    const iso_status status = start_output(*output, path);
    if (status) {
        iso_output_discard(*output);
        *output = NULL;
    }
    return status;
}

iso_status iso_output_write(iso_output *output, const void *data, size_t size)
{
    if (size && fwrite(data, 1, size, output->file) != size)
        return iso_system_failure("write", output->path);
    return iso_digest_add(output->digest, data, size);
}

/* Makes a rename last through a power cut, on the file systems that can. */
static void flush_parent_folder(char *path)
{
    const int folder = open(dirname(path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder >= 0) {
        fsync(folder);
        close(folder);
    }
}

iso_status iso_output_commit(iso_output *output, char sha256[ISO_SHA256_HEX])
{
    FILE *file = output->file;
    iso_status status = sha256 ? iso_digest_finish(output->digest, sha256) : ISO_OK;
    if (!status &&
        (fflush(file) || ferror(file) || fsync(fileno(file)) || rename(output->temporary, output->path)))
        status = iso_system_failure("write", output->path);
    if (!status) {
        fclose(file);
        output->file = NULL;
        flush_parent_folder(output->path);
    }
    iso_output_discard(output);
    return status;
}

void iso_output_discard(iso_output *output)
{
    if (!output)
        return;
    if (output->file) {
        fclose(output->file);
        unlink(output->temporary);
    }
    iso_digest_close(output->digest);
    free(output);
}

static iso_status end_output(iso_output *output, iso_status status)
{
    if (!status)
        return iso_output_commit(output, NULL);
    iso_output_discard(output);
    return status;
}

iso_status iso_write_file(const char *path, const void *data, size_t size)
{
    iso_output *output;
    ISO_TRY(iso_output_open(path, &output));
    return end_output(output, iso_output_write(output, data, size));
}

static iso_status output_sink(void *output, const void *data, size_t size)
{
    return iso_output_write(output, data, size);
}

iso_status iso_copy_file(const char *from, const char *to)
{
    iso_output *output;
    ISO_TRY(iso_output_open(to, &output));
    return end_output(output, pour_file(from, output_sink, output));
}
