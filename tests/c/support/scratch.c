#include "support/scratch.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/output.h"

static char folder[PATH_MAX];

int scratch_setup(void **state)
{
    (void)state;
    const char *temporary = getenv("TMPDIR");
    return iso_path_join(folder, temporary ? temporary : "/tmp", "isobit-test-XXXXXX") || !mkdtemp(folder);
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *place)
{
    (void)about, (void)kind, (void)place;
    return remove(path);
}

int scratch_teardown(void **state)
{
    (void)state;
    return nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

const char *scratch_folder(void)
{
    return folder;
}

const char *scratch_path(const char *name)
{
    static char paths[8][PATH_MAX];
    static size_t uses;
    char *path = paths[uses++ % ISO_COUNT(paths)];
    expect_ok(iso_path_join(path, folder, name));
    return path;
}

const char *scratch_json(const char *name, const char *format, ...)
{
    char *text;
    va_list arguments;
    va_start(arguments, format);
    const int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    assert_true(length >= 0);
    for (int i = 0; i < length; i++)
        if (text[i] == '\'')
            text[i] = '"';
    const char *path = scratch_path(name);
    expect_ok(iso_write_file(path, text, length));
    free(text);
    return path;
}

void expect_ok(iso_status status)
{
    if (status)
        fail_msg("%s", iso_error_message());
}

void expect_refusal(iso_status status, const char *fragment)
{
    if (!status || !strstr(iso_error_message(), fragment))
        fail_msg("expected a failure with \"%s\", but got: %s", fragment,
                 status ? iso_error_message() : "success");
}
