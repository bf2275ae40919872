/* Reading the settings of a model's JSON files, with errors that name the file and the key. */
#ifndef ISO_FORMATS_CONFIG_READER_H
#define ISO_FORMATS_CONFIG_READER_H

#include <float.h>
#include <limits.h>

#include "base/file.h"
#include "formats/json.h"

/* Reads an object's settings. The first failure sticks, and a failed read gives its fallback. */
typedef struct {
    json_t *object;
    iso_status *status;
} reader;

#define REFUSE(from, code, ...) \
    (*(from).status = *(from).status ? *(from).status : iso_fail(code, __VA_ARGS__))

static inline int whole(reader from, const char *key, int fallback, int least, int most)
{
    const json_t *value = iso_json_get(from.object, key);
    const double number = json_number_value(value);
    if (json_is_number(value) && number >= least && number <= most && number == (int)number)
        return (int)number;
    if (value)
        REFUSE(from, ISO_INVALID, "\"%s\" must be a whole number from %d to %d", key, least, most);
    return fallback;
}

static inline double real(reader from, const char *key, double fallback)
{
    const json_t *value = iso_json_get(from.object, key);
    if (json_is_number(value) && json_number_value(value) >= 0 && json_number_value(value) <= FLT_MAX)
        return json_number_value(value);
    if (value)
        REFUSE(from, ISO_INVALID, "\"%s\" must be a finite number, 0 or more", key);
    return fallback;
}

static inline double positive(reader from, const char *key, double fallback)
{
    const double value = real(from, key, fallback);
    if (value == 0)
        REFUSE(from, ISO_INVALID, "\"%s\" must be given, and above 0", key);
    return value;
}

static inline bool flag(reader from, const char *key, bool fallback)
{
    const json_t *value = iso_json_get(from.object, key);
    if (value && !json_is_boolean(value))
        REFUSE(from, ISO_INVALID, "\"%s\" must be true or false", key);
    return iso_json_flag(from.object, key, fallback);
}

static inline iso_status read_file(const char *folder, const char *name, void (*read)(reader, void *),
                                   void *result)
{
    iso_status status = ISO_OK;
    reader from = {.status = &status};
    ISO_TRY(iso_json_load_optional(folder, name, &from.object));
    read(from, result);
    json_decref(from.object);
    return status ? iso_fail(status, "%s/%s: %s", folder, name, iso_error_message()) : ISO_OK;
}

#endif
