#include "formats/template/value.h"

#include <string.h>

#include "base/array.h"
#include "formats/json.h"

jinja_value iso_jinja_container(jinja *j, jinja_kind kind)
{
    return (jinja_value){.kind = kind, .list = iso_jinja_allocate(j, 1, sizeof(jinja_list))};
}

void iso_jinja_push(jinja *j, jinja_list *list, jinja_value item)
{
    if (list->count == list->capacity) {
        list->capacity = ISO_MAX(4, 2 * list->capacity);
        list->items = iso_jinja_enlarge(j, list->items, list->count, list->capacity, sizeof item);
    }
    list->items[list->count++] = item;
}

jinja_value *iso_jinja_lookup(jinja *j, const jinja_list *dict, jinja_value key)
{
    for (size_t i = 0; i < dict->count; i += 2)
        if (iso_jinja_equal(j, dict->items[i], key))
            return &dict->items[i + 1];
    return NULL;
}

void iso_jinja_set(jinja *j, jinja_list *dict, jinja_value key, jinja_value value)
{
    jinja_value *known = iso_jinja_lookup(j, dict, key);
    if (known) {
        *known = value;
        return;
    }
    iso_jinja_push(j, dict, key);
    iso_jinja_push(j, dict, value);
}

static jinja_value marked_string(jinja *j, const char *bytes, size_t length, jinja_mark mark)
{
    jinja_mark *marks = mark ? iso_jinja_allocate(j, length, sizeof mark) : NULL;
    for (size_t i = 0; marks && i < length; i++)
        marks[i] = mark;
    return jinja_string(((jinja_text){bytes, marks, length}));
}

jinja_value iso_jinja_from_json(jinja *j, json_t *json, jinja_mark mark)
{
    if (!json || json_is_null(json))
        return JINJA_VALUE(NONE);
    if (json_is_boolean(json))
        return jinja_boolean(json_is_true(json));
    if (json_is_integer(json))
        return jinja_integer(json_integer_value(json));
    if (json_is_real(json))
        return JINJA_VALUE(REAL, .real = json_real_value(json));
    if (json_is_string(json))
        return marked_string(j, json_string_value(json), json_string_length(json), mark);
    const jinja_value result = iso_jinja_container(j, json_is_array(json) ? JINJA_LIST : JINJA_DICT);
    iso_jinja_enter(j);
    for (size_t i = 0; i < json_array_size(json); i++)
        iso_jinja_push(j, result.list, iso_jinja_from_json(j, json_array_get(json, i), mark));
    for (void *at = json_object_iter(json); at; at = json_object_iter_next(json, at)) {
        const char *key = json_object_iter_key(at);
        iso_jinja_push(j, result.list, marked_string(j, key, strlen(key), mark));
        iso_jinja_push(j, result.list, iso_jinja_from_json(j, json_object_iter_value(at), mark));
    }
    iso_jinja_leave(j);
    return result;
}

bool iso_jinja_is_number(jinja_value value)
{
    return value.kind == JINJA_BOOLEAN || value.kind == JINJA_INTEGER || value.kind == JINJA_REAL;
}

bool iso_jinja_is_sequence(jinja_value value)
{
    return value.kind == JINJA_LIST || value.kind == JINJA_TUPLE;
}

bool iso_jinja_is_absent(jinja_value value)
{
    return value.kind == JINJA_UNDEFINED || value.kind == JINJA_NONE;
}

bool iso_jinja_is_true(jinja_value value)
{
    if (iso_jinja_is_number(value))
        return value.kind == JINJA_REAL ? value.real != 0 : value.integer != 0;
    if (value.kind == JINJA_STRING)
        return value.text.length;
    if (iso_jinja_is_sequence(value) || value.kind == JINJA_DICT)
        return value.list->count;
    return !iso_jinja_is_absent(value);
}

static bool same_items(jinja *j, const jinja_list *a, const jinja_list *b, bool keyed)
{
    bool same = a->count == b->count;
    iso_jinja_enter(j);
    for (size_t i = keyed; same && i < a->count; i += 1 + keyed) {
        const jinja_value *other = keyed ? iso_jinja_lookup(j, b, a->items[i - 1]) : &b->items[i];
        same = other && iso_jinja_equal(j, a->items[i], *other);
    }
    iso_jinja_leave(j);
    return same;
}

bool iso_jinja_equal(jinja *j, jinja_value a, jinja_value b)
{
    iso_jinja_charge(j, 1);
    if (iso_jinja_is_number(a) && iso_jinja_is_number(b))
        return !iso_jinja_order(j, a, b);
    if (a.kind != b.kind)
        return false;
    if (a.kind == JINJA_STRING)
        return a.text.length == b.text.length && !iso_jinja_order(j, a, b);
    if (iso_jinja_is_sequence(a) || a.kind == JINJA_DICT)
        return same_items(j, a.list, b.list, a.kind == JINJA_DICT);
    return iso_jinja_is_absent(a) ||
           ((a.kind == JINJA_NAMESPACE || a.kind == JINJA_ITERATOR) && a.list == b.list);
}

#define SIGN_OF_DIFFERENCE(a, b) (((a) > (b)) - ((a) < (b)))

int iso_jinja_order(jinja *j, jinja_value a, jinja_value b)
{
    if (a.kind == JINJA_STRING && b.kind == JINJA_STRING) {
        const size_t shared = ISO_MIN(a.text.length, b.text.length);
        iso_jinja_charge(j, 1 + shared / 16);
        const int order = memcmp(a.text.bytes, b.text.bytes, shared);
        return order ? order : SIGN_OF_DIFFERENCE(a.text.length, b.text.length);
    }
    const double x = iso_jinja_need_number(j, "ordering", a), y = iso_jinja_need_number(j, "ordering", b);
    if (a.kind == JINJA_REAL || b.kind == JINJA_REAL)
        return SIGN_OF_DIFFERENCE(x, y);
    return SIGN_OF_DIFFERENCE(a.integer, b.integer);
}

void iso_jinja_wrong_kind(jinja *j, const char *what, jinja_value value)
{
    static const char *const names[] = {
        [JINJA_NONE] = "none",           [JINJA_BOOLEAN] = "a boolean",
        [JINJA_INTEGER] = "an integer",  [JINJA_REAL] = "a float",
        [JINJA_STRING] = "a string",     [JINJA_LIST] = "a list",
        [JINJA_TUPLE] = "a tuple",       [JINJA_ITERATOR] = "an iterator",
        [JINJA_DICT] = "a dict",         [JINJA_NAMESPACE] = "a namespace",
        [JINJA_LOOP] = "the loop",       [JINJA_MACRO] = "a macro",
        [JINJA_FUNCTION] = "a function",
    };
    if (value.kind == JINJA_UNDEFINED)
        iso_jinja_fail(j, "'%.*s' is undefined", JINJA_SHOW(value.text));
    iso_jinja_fail(j, "%s cannot take %s here", what, names[value.kind]);
}

int64_t iso_jinja_need_integer(jinja *j, const char *what, jinja_value value)
{
    if (value.kind != JINJA_INTEGER && value.kind != JINJA_BOOLEAN)
        iso_jinja_wrong_kind(j, what, value);
    return value.integer;
}

double iso_jinja_need_number(jinja *j, const char *what, jinja_value value)
{
    return value.kind == JINJA_REAL ? value.real : (double)iso_jinja_need_integer(j, what, value);
}

jinja_text iso_jinja_need_text(jinja *j, const char *what, jinja_value value)
{
    if (value.kind != JINJA_STRING)
        iso_jinja_wrong_kind(j, what, value);
    return value.text;
}

const jinja_list *iso_jinja_iterate(jinja *j, jinja_value value)
{
    if (iso_jinja_is_sequence(value) || value.kind == JINJA_ITERATOR) {
        iso_jinja_charge(j, value.list->count);
        return value.list;
    }
    jinja_list *items = iso_jinja_container(j, JINJA_LIST).list;
    if (value.kind == JINJA_DICT) {
        for (size_t i = 0; i < value.list->count; i += 2)
            iso_jinja_push(j, items, value.list->items[i]);
    } else if (value.kind != JINJA_UNDEFINED) {
        const jinja_text text = iso_jinja_need_text(j, "a loop", value);
        for (size_t at = 0, end = 0; at < text.length; at = end) {
            iso_jinja_next_character(text, &end);
            iso_jinja_push(j, items, jinja_string(iso_jinja_part(text, at, end)));
        }
    }
    return items;
}

jinja_value iso_jinja_parse_number(jinja *j, jinja_text text)
{
    json_t *json = iso_json_read(text.bytes, text.length, JSON_DECODE_ANY, NULL);
    const jinja_value number = iso_jinja_from_json(j, json_is_number(json) ? json : NULL, 0);
    json_decref(json);
    return number;
}
