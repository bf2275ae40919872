/* A field's value, from text and to JSON. */
#include "run/recipe.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/error.h"
#include "formats/json.h"
#include "run/number.h"

static char folded(char c)
{
    return c == '_' ? '-' : c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c;
}

/* Whether `typed` spells the first `length` characters of `word`. */
static bool spells(const char *typed, const char *word, size_t length)
{
    if (strlen(typed) != length)
        return false;
    for (size_t i = 0; i < length; i++)
        if (folded(typed[i]) != word[i])
            return false;
    return true;
}

static bool is_word(const char *typed, const char *word)
{
    return word && spells(typed, word, strlen(word));
}

const iso_field *iso_find_field(const char *name)
{
    for (const iso_field *field = iso_fields; field < iso_fields + iso_field_count; field++) {
        bool found = is_word(name, field->info.name);
        for (size_t i = 0; i < ISO_COUNT(field->info.aliases); i++)
            found |= is_word(name, field->info.aliases[i]);
        if (found)
            return field;
    }
    return NULL;
}

/* Word `index` of "a|b|c", or NULL past the last. */
static const char *choice_at(const char *choices, int index, size_t *length)
{
    for (; choices && index > 0; index--) {
        choices = strchr(choices, '|');
        choices += choices != NULL;
    }
    *length = choices ? strcspn(choices, "|") : 0;
    return choices;
}

static iso_status refuse(const iso_field *field, const char *wanted, const char *text)
{
    return iso_fail(ISO_INVALID, "%s takes %s, not \"%.80s\"", field->info.name, wanted, text);
}

static iso_status read_choice(const iso_field *field, const char *text, int *value)
{
    /* Every schedule here honours the warm-up, so transformers' two constant ones are the same. */
    const char *typed = is_word(text, "constant-with-warmup") ? "constant" : text, *word;
    size_t length;
    for (*value = 0; (word = choice_at(field->info.value, *value, &length)); ++*value)
        if (spells(typed, word, length))
            return ISO_OK;
    return refuse(field, field->info.value, text);
}

static iso_status read_number(const iso_field *field, const char *text, void *target)
{
    const bool whole = field->type == ISO_FIELD_INT;
    double value;
    if (!iso_parse_real(text, &value) || value < field->min || value > field->max ||
        (whole && value != (int)value))
        return iso_fail(ISO_INVALID, "%s takes a %snumber from %.10g to %.10g, not \"%.80s\"",
                        field->info.name, whole ? "whole " : "", field->min, field->max, text);
    if (whole)
        *(int *)target = (int)value;
    else
        *(double *)target = value ? value : 0; /* never -0 */
    return ISO_OK;
}

static iso_status read_seed(const iso_field *field, const char *text, uint64_t *value)
{
    errno = 0;
    *value = strtoull(text, NULL, 10);
    if (errno || !*text || text[strspn(text, "0123456789")])
        return refuse(field, "a whole number from 0 to 2^64 - 1", text);
    return ISO_OK;
}

static iso_status read_text(const iso_field *field, const char *text, const char **value)
{
    *value = text;
    if (!*text)
        return iso_fail(ISO_INVALID, "%s is empty", field->info.name);
    if (field->info.role != ISO_ROLE_RECIPE)
        return ISO_OK;
    const bool object = field->type == ISO_FIELD_OBJECT;
    json_t *stored = object ? iso_json_read(text, strlen(text), 0, NULL) : json_string(text);
    const bool valid = object ? json_is_object(stored) : stored != NULL;
    json_decref(stored);
    return valid ? ISO_OK : refuse(field, object ? "a JSON object" : "UTF-8 text", text);
}

iso_status iso_field_read(const iso_field *field, const char *text, iso_recipe *recipe)
{
    void *target = (char *)recipe + field->offset;
    switch (field->type) {
    case ISO_FIELD_FLAG:
        *(bool *)target = is_word(text, "true");
        return *(bool *)target || is_word(text, "false") ? ISO_OK : refuse(field, "true or false", text);
    case ISO_FIELD_INT:
    case ISO_FIELD_REAL:
        return read_number(field, text, target);
    case ISO_FIELD_SEED:
        return read_seed(field, text, target);
    case ISO_FIELD_CHOICE:
        return read_choice(field, text, target);
    default:
        return read_text(field, text, target);
    }
}

static json_t *number_to_json(double value)
{
    if (value == ISO_UNSET)
        return json_null();
    return value <= INT32_MAX && value == (int)value ? json_integer((int)value) : json_real(value);
}

/* json_null() for a field without a value, and NULL if memory runs out. */
static json_t *field_to_json(const iso_field *field, const iso_recipe *recipe)
{
    const void *source = (const char *)recipe + field->offset;
    switch (field->type) {
    case ISO_FIELD_FLAG:
        return json_boolean(*(const bool *)source);
    case ISO_FIELD_INT:
        return number_to_json(*(const int *)source);
    case ISO_FIELD_REAL:
        return number_to_json(*(const double *)source);
    case ISO_FIELD_SEED: {
        /* Most readers of JSON would round a larger number. */
        const uint64_t seed = *(const uint64_t *)source;
        return seed >> 53 ? json_sprintf("%" PRIu64, seed) : json_integer((json_int_t)seed);
    }
    case ISO_FIELD_CHOICE: {
        size_t length;
        const char *word = choice_at(field->info.value, *(const int *)source, &length);
        return json_stringn(word, length);
    }
    default: {
        const char *text = *(const char *const *)source;
        if (!text)
            return json_null();
        return field->type == ISO_FIELD_OBJECT ? iso_json_read(text, strlen(text), 0, NULL)
                                               : json_string(text);
    }
    }
}

static iso_status add_field(json_t *object, const iso_field *field, const iso_recipe *recipe)
{
    char key[64];
    snprintf(key, sizeof key, "%s", field->info.name);
    for (char *dash = key; (dash = strchr(dash, '-'));)
        *dash = '_';
    json_t *value = field_to_json(field, recipe);
    return !json_is_null(value) && json_object_set_new(object, key, value) ? iso_no_memory() : ISO_OK;
}

iso_status iso_recipe_to_json(const iso_recipe *recipe, json_t **object)
{
    *object = json_object();
    iso_status status = ISO_OK;
    for (size_t i = 0; !status && i < iso_field_count; i++)
        if (iso_fields[i].info.role == ISO_ROLE_RECIPE)
            status = add_field(*object, &iso_fields[i], recipe);
    if (status) {
        json_decref(*object);
        *object = NULL;
    }
    return status;
}
