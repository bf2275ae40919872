/* Settings as they were given: by flags, by calls or in a file. */
#include <stdlib.h>
#include <string.h>

#include "arith/control.h"
#include "base/error.h"
#include "base/file.h"
#include "formats/json.h"
#include "run/number.h"
#include "run/recipe.h"
#include "run/record.h"

struct iso_settings {
    char **texts; /* one for each field; NULL where none is given */
};

iso_status iso_settings_open(iso_settings **settings)
{
    *settings = calloc(1, sizeof **settings);
    if (*settings && ((*settings)->texts = calloc(iso_field_count, sizeof(char *))))
        return ISO_OK;
    free(*settings);
    *settings = NULL;
    return iso_no_memory();
}

void iso_settings_close(iso_settings *settings)
{
    if (!settings)
        return;
    for (size_t i = 0; i < iso_field_count; i++)
        free(settings->texts[i]);
    free(settings->texts);
    free(settings);
}

const char *iso_settings_get(const iso_settings *settings, const iso_field *field)
{
    return settings->texts[field - iso_fields];
}

iso_status iso_settings_set(iso_settings *settings, const char *name, const char *value)
{
    const iso_field *field = iso_find_field(name);
    if (!field)
        return iso_fail(ISO_INVALID, "there is no setting \"%.80s\"; isobit train --help lists them", name);
    iso_recipe scratch;
    ISO_TRY(iso_field_read(field, value, &scratch));
    char *copy = strdup(value);
    if (!copy)
        return iso_no_memory();
    free(settings->texts[field - iso_fields]);
    settings->texts[field - iso_fields] = copy;
    return ISO_OK;
}

static iso_status set_from_json(iso_settings *settings, const char *name, const json_t *value)
{
    const iso_field *field = iso_find_field(name);
    if (field && iso_settings_get(settings, field))
        return iso_fail(ISO_INVALID, "\"%s\" gives %s a second time; keep one", name, field->info.name);
    if (json_is_string(value) && strlen(json_string_value(value)) != json_string_length(value))
        return iso_fail(ISO_INVALID, "\"%s\" holds a NUL character", name);
    if (json_is_string(value))
        return iso_settings_set(settings, name, json_string_value(value));
    if (field && field->type == ISO_FIELD_TEXT)
        return iso_fail(ISO_INVALID, "%s takes a string, in quotes", field->info.name);
    char number[ISO_NUMBER_TEXT];
    if (json_is_real(value))
        return iso_settings_set(settings, name, iso_double_text(number, json_real_value(value)));
    char *text = iso_json_write(value, JSON_ENCODE_ANY);
    const iso_status status = text ? iso_settings_set(settings, name, text) : iso_no_memory();
    free(text);
    return status;
}

static iso_status read_members(iso_settings *settings, json_t *object)
{
    const char *name;
    json_t *value;
    json_object_foreach (object, name, value)
        if (!json_is_null(value) || !iso_find_field(name))
            ISO_TRY(set_from_json(settings, name, value));
    return ISO_OK;
}

/* Whether a field is set to something other than "off", which transformers spells -1 for a count. */
static bool is_on(const iso_settings *settings, const iso_field *field)
{
    const char *text = iso_settings_get(settings, field);
    if (!text)
        return false;
    return field->type == ISO_FIELD_FLAG ? !strcasecmp(text, "true")
                                         : field->type != ISO_FIELD_INT || strcmp(text, "-1") != 0;
}

iso_status iso_settings_fill(iso_settings *settings, json_t *object, const char *where)
{
    iso_settings *found;
    ISO_TRY(iso_settings_open(&found));
    iso_status status = read_members(found, object);
    if (status)
        iso_set_error("%s: %s", where, iso_error_message());
    /* --epochs on the command line replaces the file's "steps", as it would the file's "epochs". */
    for (size_t i = 0; i < iso_field_count; i++) {
        const char *rival = iso_fields[i].rival;
        if (status || settings->texts[i] || (rival && is_on(settings, iso_find_field(rival)))) {
            free(found->texts[i]);
            found->texts[i] = NULL;
        }
    }
    for (size_t i = 0; i < iso_field_count; i++)
        if (found->texts[i]) {
            settings->texts[i] = found->texts[i];
            found->texts[i] = NULL;
        }
    iso_settings_close(found);
    return status;
}

/* iso_json_load keeps the last of two equal keys and reads NaN as null, and either would drop a setting. */
static iso_status check_strictly(const char *path)
{
    iso_mapping file;
    ISO_TRY(iso_map_file(path, &file));
    const size_t mark = iso_byte_order_mark(file.data, file.size);
    json_error_t error;
    json_t *value = iso_json_read(file.data + mark, file.size - mark,
                                  JSON_REJECT_DUPLICATES | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &error);
    iso_unmap_file(&file);
    if (!value)
        return iso_fail(ISO_INVALID, "%s:%d: %s", path, error.line, error.text);
    json_decref(value);
    return ISO_OK;
}

iso_status iso_settings_load(iso_settings *settings, const char *path)
{
    ISO_DEFAULT_FLOATS;
    json_t *object;
    ISO_TRY(iso_json_load(path, &object));
    iso_status status = check_strictly(path);
    if (!status)
        status = iso_is_record(object) ? iso_record_settings(object, path, settings)
                                       : iso_settings_fill(settings, object, path);
    json_decref(object);
    return status;
}

iso_status iso_settings_recipe(const iso_settings *settings, iso_recipe *recipe)
{
    *recipe = (iso_recipe){0};
    for (const iso_field *field = iso_fields; field < iso_fields + iso_field_count; field++) {
        if (field->rival && is_on(settings, field) && is_on(settings, iso_find_field(field->rival)))
            return iso_fail(ISO_INVALID, "give --%s or --%s, not both", field->info.name, field->rival);
        const char *given = iso_settings_get(settings, field), *text = given ? given : field->info.fallback;
        void *target = (char *)recipe + field->offset;
        if (text)
            ISO_TRY(iso_field_read(field, text, recipe));
        else if (field->type == ISO_FIELD_INT)
            *(int *)target = ISO_UNSET;
        else if (field->type == ISO_FIELD_REAL)
            *(double *)target = ISO_UNSET;
    }
    return ISO_OK;
}
