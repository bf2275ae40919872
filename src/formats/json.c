#include "formats/json.h"

#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/error.h"
#include "base/output.h"

enum { LOAD_FLAGS = JSON_DECODE_ANY | JSON_ALLOW_NUL, DIGITS_THAT_FIT = 18, MAX_MIB = 128 };

typedef ISO_ARRAY(char) characters;

static bool starts_with(const char *text, const char *end, const char *prefix)
{
    return (size_t)(end - text) >= strlen(prefix) && memcmp(text, prefix, strlen(prefix)) == 0;
}

const char *iso_json_skip_string(const char *quote, const char *end)
{
    for (const char *at = quote + 1; at < end; at++) {
        if (*at == '"')
            return at + 1;
        if (*at == '\\' && at + 1 < end)
            at++;
    }
    return NULL;
}

/* Where the string, word or number at `text` ends; anything else is one character long. */
static const char *token_end(const char *text, const char *end)
{
    if (*text == '"') {
        const char *after = iso_json_skip_string(text, end);
        return after ? after : end;
    }
    const char *at = text;
    while (at < end && !strchr("\"{}[]:, \t\r\n", *at))
        at++;
    return at == text ? at + 1 : at;
}

static bool is_huge_integer(const char *text, const char *end)
{
    text += *text == '-';
    for (const char *at = text; at < end; at++)
        if (*at < '0' || *at > '9')
            return false;
    const ptrdiff_t digits = end - text;
    return digits > DIGITS_THAT_FIT + 1 ||
           (digits > DIGITS_THAT_FIT && memcmp(text, "9223372036854775807", digits) > 0);
}

/* Respells the values that Python writes and Jansson refuses. Line numbers stay as they are. */
static iso_status respell(const char *text, const char *end, characters *standard)
{
    static const char *const words[][2] = {
        {"NaN", "null"}, {"Infinity", "1.7976931348623157e308"}, {"-Infinity", "-1.7976931348623157e308"}};
    for (const char *next; text < end; text = next) {
        next = token_end(text, end);
        const char *spelling = text;
        size_t length = next - text;
        for (size_t i = 0; i < ISO_COUNT(words); i++)
            if (spelling == text && length == strlen(words[i][0]) && starts_with(text, end, words[i][0])) {
                spelling = words[i][1];
                length = strlen(spelling);
            }
        ISO_TRY(iso_extend(standard, spelling, length));
        if (is_huge_integer(text, next))
            ISO_TRY(iso_extend(standard, ".0", 2));
    }
    return ISO_OK;
}

iso_status iso_json_check_size(size_t length, const char *where)
{
    if (length > (size_t)MAX_MIB << 20)
        return iso_fail(ISO_INVALID, "%s: has %zu bytes, but JSON may have at most %d MiB", where, length,
                        MAX_MIB);
    return ISO_OK;
}

iso_status iso_json_parse(const char *text, size_t length, const char *where, size_t first_line,
                          json_t **value)
{
    const char *end = text + length;
    *value = NULL;
    ISO_TRY(iso_json_check_size(length, where));
    if (starts_with(text, end, "\xFF\xFE") || starts_with(text, end, "\xFE\xFF"))
        return iso_fail(ISO_INVALID, "%s: is UTF-16; save it as UTF-8", where);
    text += iso_byte_order_mark(text, length);
    json_error_t error;
    *value = iso_json_read(text, end - text, LOAD_FLAGS, &error);
    if (!*value && json_error_code(&error) == json_error_out_of_memory)
        return iso_no_memory();
    if (!*value && text < end) {
        characters standard = {0};
        const iso_status status = respell(text, end, &standard);
        if (!status)
            *value = iso_json_read(standard.items, standard.count, LOAD_FLAGS, &error);
        free(standard.items);
        ISO_TRY(status);
    }
    if (!*value)
        return iso_fail(ISO_INVALID, "%s:%zu: not valid JSON: %s", where,
                        first_line + ISO_MAX(error.line, 1) - 1, error.text);
    return ISO_OK;
}

iso_status iso_json_load(const char *path, json_t **object)
{
    iso_mapping file;
    *object = NULL;
    ISO_TRY(iso_map_file(path, &file));
    const iso_status status = iso_json_parse(file.data, file.size, path, 1, object);
    iso_unmap_file(&file);
    if (status || json_is_object(*object))
        return status;
    json_decref(*object);
    *object = NULL;
    return iso_fail(ISO_INVALID, "%s: must hold a JSON object, in braces", path);
}

iso_status iso_json_load_optional(const char *folder, const char *name, json_t **object)
{
    char path[PATH_MAX];
    *object = NULL;
    ISO_TRY(iso_path_join(path, folder, name));
    return iso_is_file(path) ? iso_json_load(path, object) : ISO_OK;
}

static char *dump_exactly(const json_t *value)
{
    const size_t flags = JSON_INDENT(2) | JSON_ENCODE_ANY;
    char *text = iso_json_write(value, flags | JSON_REAL_PRECISION(15));
    json_t *again = text ? iso_json_read(text, strlen(text), LOAD_FLAGS, NULL) : NULL;
    const bool exact = json_equal(value, again);
    json_decref(again);
    if (exact)
        return text;
    free(text);
    return iso_json_write(value, flags | JSON_REAL_PRECISION(17));
}

iso_status iso_json_save(const char *path, const json_t *value)
{
    char *text = dump_exactly(value);
    if (!text)
        return iso_no_memory();
    const size_t length = strlen(text);
    text[length] = '\n';
    const iso_status status = iso_write_file(path, text, length + 1);
    free(text);
    return status;
}

json_t *iso_json_get(const json_t *object, const char *key)
{
    json_t *member = json_object_get(object, key);
    return json_is_null(member) ? NULL : member;
}

const char *iso_json_string(const json_t *object, const char *key, const char *fallback)
{
    const char *string = json_string_value(json_object_get(object, key));
    return string ? string : fallback;
}

bool iso_json_flag(const json_t *object, const char *key, bool fallback)
{
    const json_t *member = json_object_get(object, key);
    return json_is_boolean(member) ? json_is_true(member) : fallback;
}

bool iso_json_has_type(const json_t *object, const char *type)
{
    return strcmp(iso_json_string(object, "type", ""), type) == 0;
}

iso_status iso_json_refuse_type(const json_t *object, const char *role)
{
    return iso_fail(ISO_UNSUPPORTED, "the %s \"%s\" is not implemented", role,
                    iso_json_string(object, "type", ""));
}
