/* Binary operators. */
#include <string.h>

#include "formats/template/value.h"

static jinja_value join_texts(jinja *j, jinja_text a, jinja_text b)
{
    jinja_writer out = {.capacity = a.length + b.length};
    out.bytes = iso_jinja_allocate(j, out.capacity, 1);
    out.marks = iso_jinja_allocate(j, out.capacity, sizeof(jinja_mark));
    iso_jinja_write(j, &out, a);
    iso_jinja_write(j, &out, b);
    return jinja_string(iso_jinja_written(&out));
}

static void push_all(jinja *j, jinja_list *list, const jinja_list *items)
{
    for (size_t i = 0; i < items->count; i++)
        iso_jinja_push(j, list, items->items[i]);
}

static jinja_value add_sequences(jinja *j, jinja_value a, jinja_value b)
{
    if (a.kind != b.kind)
        iso_jinja_wrong_kind(j, "+", b);
    if (a.kind == JINJA_STRING)
        return join_texts(j, a.text, b.text);
    const jinja_value sum = iso_jinja_container(j, a.kind);
    push_all(j, sum.list, a.list);
    push_all(j, sum.list, b.list);
    return sum;
}

static jinja_value repeat(jinja *j, jinja_value sequence, int64_t times)
{
    jinja_writer out = {0};
    const jinja_value list = iso_jinja_container(j, sequence.kind);
    for (int64_t i = 0; i < times; i++) {
        iso_jinja_charge(j, 1);
        if (sequence.kind == JINJA_STRING)
            iso_jinja_write(j, &out, sequence.text);
        else
            push_all(j, list.list, sequence.list);
    }
    return sequence.kind == JINJA_STRING ? jinja_string(iso_jinja_written(&out)) : list;
}

static bool contains(jinja *j, jinja_value whole, jinja_value part)
{
    if (whole.kind == JINJA_STRING)
        return iso_jinja_find(j, whole.text, iso_jinja_need_text(j, "in", part), 0) != SIZE_MAX;
    if (whole.kind == JINJA_DICT)
        return iso_jinja_lookup(j, whole.list, part);
    const jinja_list *items = iso_jinja_iterate(j, whole);
    for (size_t i = 0; i < items->count; i++)
        if (iso_jinja_equal(j, items->items[i], part))
            return true;
    return false;
}

static jinja_value integer_arithmetic(jinja *j, const char *symbol, int64_t a, int64_t b)
{
    int64_t result = 0;
    bool overflow;
    if (*symbol == '+') {
        overflow = __builtin_add_overflow(a, b, &result);
    } else if (*symbol == '-') {
        overflow = __builtin_sub_overflow(a, b, &result);
    } else if (*symbol == '*') {
        overflow = __builtin_mul_overflow(a, b, &result);
    } else if (!(overflow = !b || (a == INT64_MIN && b == -1))) {
        /* Python rounds quotients down, where C rounds them towards zero. */
        const bool rounded_up = a % b && (a < 0) != (b < 0);
        result = *symbol == '%' ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    }
    if (overflow)
        iso_jinja_fail(j, "the result of %s does not fit in 64 bits", symbol);
    return jinja_integer(result);
}

static jinja_value arithmetic(jinja *j, const char *symbol, jinja_value a, jinja_value b)
{
    const double x = iso_jinja_need_number(j, symbol, a), y = iso_jinja_need_number(j, symbol, b);
    if ((*symbol == '/' || *symbol == '%') && y == 0)
        iso_jinja_fail(j, "division by zero");
    if (!strcmp(symbol, "/"))
        return JINJA_VALUE(REAL, .real = x / y);
    if (a.kind != JINJA_REAL && b.kind != JINJA_REAL)
        return integer_arithmetic(j, symbol, a.integer, b.integer);
    if (*symbol == '/' || *symbol == '%')
        iso_jinja_refuse(j, "%s on floats", symbol);
    return JINJA_VALUE(REAL, .real = *symbol == '+' ? x + y : *symbol == '-' ? x - y : x * y);
}

static bool is_repeatable(jinja_value value)
{
    return value.kind == JINJA_STRING || iso_jinja_is_sequence(value);
}

jinja_value iso_jinja_operate(jinja *j, const char *symbol, jinja_value a, jinja_value b)
{
    if (*symbol == '=' || *symbol == '!')
        return jinja_boolean(iso_jinja_equal(j, a, b) == (*symbol == '='));
    if (*symbol == '<' || *symbol == '>') {
        const int order = iso_jinja_order(j, a, b);
        return jinja_boolean(order ? (order < 0) == (*symbol == '<') : symbol[1] == '=');
    }
    if (!strcmp(symbol, "in") || !strcmp(symbol, "not in"))
        return jinja_boolean(contains(j, b, a) == (*symbol == 'i'));
    if (*symbol == '~')
        return join_texts(j, iso_jinja_to_text(j, a), iso_jinja_to_text(j, b));
    if (*symbol == '+' && is_repeatable(a))
        return add_sequences(j, a, b);
    if (*symbol == '*' && is_repeatable(a))
        return repeat(j, a, iso_jinja_need_integer(j, symbol, b));
    if (*symbol == '*' && is_repeatable(b))
        return repeat(j, b, iso_jinja_need_integer(j, symbol, a));
    if (*symbol == '%' && a.kind == JINJA_STRING)
        iso_jinja_refuse(j, "formatting a string with %s", symbol);
    return arithmetic(j, symbol, a, b);
}
