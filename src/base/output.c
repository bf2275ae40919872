#include "base/output.h"

#include <fcntl.h>
#include <libgen.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct iso_output {
    char path[PATH_MAX], temporary[PATH_MAX];
    FILE *file;
    iso_digest *digest;
};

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
    return end_output(output, iso_pour_file(from, output_sink, output));
}
