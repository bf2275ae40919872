/* The values that a template computes with, which behave as Python's do. */
#ifndef ISO_FORMATS_TEMPLATE_VALUE_H
#define ISO_FORMATS_TEMPLATE_VALUE_H

#include "formats/template/text.h"

typedef enum {
    JINJA_UNDEFINED,
    JINJA_NONE,
    JINJA_BOOLEAN,
    JINJA_INTEGER,
    JINJA_REAL,
    JINJA_STRING,
    JINJA_LIST,
    JINJA_TUPLE,
    JINJA_ITERATOR, /* what select and map give: true even when empty, and without a length */
    JINJA_DICT,
    JINJA_NAMESPACE,
    JINJA_LOOP,
    JINJA_MACRO,
    JINJA_FUNCTION,
} jinja_kind;

typedef struct jinja_list jinja_list;

typedef struct {
    jinja_kind kind;
    union {
        int64_t integer; /* of a boolean too */
        double real;
        jinja_text text;  /* of a string, or the name that is undefined */
        jinja_list *list; /* a dict and a namespace hold keys and values in turn */
        struct {
            const jinja_list *items;
            size_t index;
        } loop;
        struct {
            const struct jinja_node *definition;
            struct jinja_scope *scope;
        } macro;
        const struct jinja_builtin *function;
    };
} jinja_value;

struct jinja_list {
    jinja_value *items;
    size_t count, capacity;
    jinja_mark turn; /* the number of the message that this dict is, or 0 */
};

#define JINJA_VALUE(of_kind, ...) ((jinja_value){.kind = JINJA_##of_kind, __VA_ARGS__})
#define jinja_boolean(truth) JINJA_VALUE(BOOLEAN, .integer = (truth) != 0)
#define jinja_integer(number) JINJA_VALUE(INTEGER, .integer = (int64_t)(number))
#define jinja_string(from_text) JINJA_VALUE(STRING, .text = (from_text))
#define jinja_undefined(name) JINJA_VALUE(UNDEFINED, .text = (name))

/* ---- value.c ---- */

/* An empty list, tuple, iterator, dict or namespace. */
jinja_value iso_jinja_container(jinja *j, jinja_kind kind);
void iso_jinja_push(jinja *j, jinja_list *list, jinja_value item);

/* A dict's value, or NULL. */
jinja_value *iso_jinja_lookup(jinja *j, const jinja_list *dict, jinja_value key);
void iso_jinja_set(jinja *j, jinja_list *dict, jinja_value key, jinja_value value);

jinja_value iso_jinja_from_json(jinja *j, json_t *json, jinja_mark mark);

/* A number as JSON spells it, or else none. */
jinja_value iso_jinja_parse_number(jinja *j, jinja_text text);

bool iso_jinja_is_number(jinja_value value);
bool iso_jinja_is_sequence(jinja_value value); /* a list or a tuple */
bool iso_jinja_is_absent(jinja_value value);   /* undefined or none */
bool iso_jinja_is_true(jinja_value value);
bool iso_jinja_equal(jinja *j, jinja_value a, jinja_value b);
int iso_jinja_order(jinja *j, jinja_value a, jinja_value b);

/* Fails with "`what` cannot take a list", or with the name that is undefined. */
__attribute__((noreturn)) void iso_jinja_wrong_kind(jinja *j, const char *what, jinja_value value);
int64_t iso_jinja_need_integer(jinja *j, const char *what, jinja_value value);
double iso_jinja_need_number(jinja *j, const char *what, jinja_value value);
jinja_text iso_jinja_need_text(jinja *j, const char *what, jinja_value value);

/* What a loop over the value visits: items, keys or characters. */
const jinja_list *iso_jinja_iterate(jinja *j, jinja_value value);

/* ---- print.c ---- */

typedef struct {
    bool ensure_ascii, sort_keys;
    const jinja_text *indent; /* NULL keeps everything on one line */
    jinja_text comma, colon;
} jinja_json_style;

/* Python's str() and json.dumps(). */
jinja_text iso_jinja_to_text(jinja *j, jinja_value value);
jinja_text iso_jinja_to_json(jinja *j, jinja_value value, const jinja_json_style *style);

/* ---- operators.c ---- */

/* Any binary operator but `and` and `or`, by its spelling. */
jinja_value iso_jinja_operate(jinja *j, const char *symbol, jinja_value a, jinja_value b);

/* ---- access.c ---- */

/* a[key] and a.key, which differ in whether a dict's item or its method comes first. */
jinja_value iso_jinja_item(jinja *j, jinja_value subject, jinja_value key);
jinja_value iso_jinja_attribute(jinja *j, jinja_value subject, jinja_text name);

/* `bounds` is the start, the stop and the step, each of which may be none. */
jinja_value iso_jinja_slice(jinja *j, jinja_value subject, const jinja_value bounds[3]);

/* ---- collections.c ---- */

/* The places of `keys` in their stable ascending or descending order. */
const size_t *iso_jinja_sorted_places(jinja *j, const jinja_list *keys, bool descending);

#endif
