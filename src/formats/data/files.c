#include "formats/data/files.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "base/file.h"
#include "formats/data/reader.h"

static const struct {
    const char *name;
    iso_data_format format;
} formats[] = {
    {"text", ISO_FORMAT_TEXT},    {"txt", ISO_FORMAT_TEXT},  {"jsonl", ISO_FORMAT_JSONL},
    {"ndjson", ISO_FORMAT_JSONL}, {"json", ISO_FORMAT_JSON}, {"csv", ISO_FORMAT_CSV},
    {"tsv", ISO_FORMAT_TSV},
};

static const char *const compressed[] = {"gz", "zst", "bz2", "xz", "zip", NULL};
static const char *const binary_tables[] = {"arrow", "xlsx", "xls", "ods", NULL};

static const char *const split_names[][6] = {
    [ISO_SPLIT_TRAIN] = {"train", "training"},
    [ISO_SPLIT_VALID] = {"valid", "validation", "val", "dev", "eval"},
};

static bool is_among(const char *word, size_t length, const char *const *words)
{
    for (; *words; words++)
        if (strlen(*words) == length && !strncasecmp(word, *words, length))
            return true;
    return false;
}

static const char *extension_of(const char *path)
{
    const char *dot = strrchr(path, '.');
    return dot && !strchr(dot, '/') ? dot + 1 : "";
}

static bool find_format(const char *name, iso_data_format *format)
{
    for (size_t i = 0; i < ISO_COUNT(formats); i++) {
        if (!strcasecmp(name, formats[i].name)) {
            *format = formats[i].format;
            return true;
        }
    }
    return false;
}

/* Takes train.jsonl and shards such as train-00001-of-00004.jsonl, but no copy such as train_old.jsonl. */
static bool belongs_to(const char *name, iso_split split)
{
    iso_data_format format;
    const char *extension = extension_of(name);
    const size_t word = strcspn(name, "-_.0123456789");
    return find_format(extension, &format) && is_among(name, word, split_names[split]) &&
           name + word + strspn(name + word, "-_.0123456789of") == extension;
}

static iso_status add_path(iso_paths *paths, const char *path)
{
    ISO_TRY(iso_reserve(paths, 1));
    paths->items[paths->count] = strdup(path);
    return paths->items[paths->count++] ? ISO_OK : iso_no_memory();
}

typedef struct {
    iso_split split;
    iso_paths *paths;
} search;

static iso_status add_if_in_split(void *context, const char *folder, const char *name)
{
    const search *s = context;
    char path[PATH_MAX];
    if (!belongs_to(name, s->split))
        return ISO_OK;
    ISO_TRY(iso_path_join(path, folder, name));
    return add_path(s->paths, path);
}

static iso_status list_split(const char *folder, iso_split split, iso_paths *paths)
{
    return iso_visit_folder(folder, add_if_in_split, &(search){split, paths});
}

iso_status iso_data_files(const char *path, iso_split split, iso_paths *paths)
{
    if (!iso_is_folder(path))
        return add_path(paths, path);
    ISO_TRY(list_split(path, split, paths));
    const char *name = split_names[split][0];
    if (!paths->count)
        return iso_fail(ISO_INVALID, "%s has no %s.jsonl, .json, .csv, .tsv or .txt; add one, or name a file",
                        path, name);
    for (size_t i = 1; i < paths->count; i++)
        if (strcasecmp(extension_of(paths->items[0]), extension_of(paths->items[i])) != 0)
            return iso_fail(ISO_INVALID,
                            "%s and %s may be copies of each other; name one, or remove the other",
                            paths->items[0], paths->items[i]);
    return ISO_OK;
}

void iso_paths_free(iso_paths *paths)
{
    for (size_t i = 0; i < paths->count; i++)
        free(paths->items[i]);
    free(paths->items);
}

bool iso_data_has_valid_split(const char *path)
{
    iso_paths paths = {0};
    const bool found = iso_is_folder(path) && !list_split(path, ISO_SPLIT_VALID, &paths) && paths.count;
    iso_paths_free(&paths);
    return found;
}

/* Whether the content opens like a row, {", or like an array of rows, [{". */
static bool opens_like_json(const char *at, const char *end)
{
    at = iso_skip_blanks(at, end);
    if (at < end && *at == '[')
        at = iso_skip_blanks(at + 1, end);
    if (at == end || *at != '{')
        return false;
    at = iso_skip_blanks(at + 1, end);
    return at < end && *at == '"';
}

iso_status iso_data_format_of(const char *path, const char *requested, const char *content, size_t size,
                              iso_data_format *format)
{
    if (requested && !find_format(requested, format))
        return iso_fail(ISO_INVALID, "\"%s\" is not a data format; use text, jsonl, json, csv or tsv",
                        requested);
    if (requested)
        return ISO_OK;
    const char *extension = extension_of(path);
    if (is_among(extension, strlen(extension), compressed))
        return iso_fail(ISO_UNSUPPORTED, "%s is compressed; unpack it first", path);
    if (!strcasecmp(extension, "parquet"))
        return iso_fail(ISO_UNSUPPORTED,
                        "%s: .parquet files are not read by the C library; use the isobit that pip installs, "
                        "or export the rows as JSON Lines or CSV",
                        path);
    if (is_among(extension, strlen(extension), binary_tables))
        return iso_fail(ISO_UNSUPPORTED, "%s: .%s files are not read; export the rows as JSON Lines or CSV",
                        path, extension);
    const bool like_json = opens_like_json(content, content + size);
    if (!find_format(extension, format))
        *format = like_json ? ISO_FORMAT_JSONL : ISO_FORMAT_TEXT;
    else if (*format == ISO_FORMAT_TEXT && like_json)
        return iso_fail(ISO_INVALID,
                        "%s is named like plain text but starts like JSON; pass --data-format jsonl or "
                        "--data-format text",
                        path);
    return ISO_OK;
}
