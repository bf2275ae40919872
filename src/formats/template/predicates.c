/* The tests that follow `is`. */
#include "formats/template/builtins.h"

#define KIND(kind) (1 << JINJA_##kind)

/* As in Jinja, an undefined value and a dict count as sequences, since both have a length and items. */
enum { SEQUENCES = KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(DICT) };

static jinja_value has_kind(jinja *j, const jinja_call *call)
{
    (void)j;
    return jinja_boolean(call->variant & (1 << call->subject.kind));
}

static jinja_value is_boolean(jinja *j, const jinja_call *call)
{
    (void)j;
    return jinja_boolean(call->subject.kind == JINJA_BOOLEAN && call->subject.integer == call->variant);
}

static jinja_value is_same(jinja *j, const jinja_call *call)
{
    if (call->at[0].kind != JINJA_NONE && call->at[0].kind != JINJA_BOOLEAN)
        iso_jinja_refuse(j, "%s with anything but true, false or none", call->name);
    return jinja_boolean(call->subject.kind == call->at[0].kind &&
                         iso_jinja_equal(j, call->subject, call->at[0]));
}

/* The variant is the remainder, and the divisor is 2 unless one is given. */
static jinja_value leaves_remainder(jinja *j, const jinja_call *call)
{
    const bool has_divisor = *call->name == 'd';
    const jinja_value remainder =
        iso_jinja_operate(j, "%", call->subject, has_divisor ? call->at[0] : jinja_integer(2));
    return jinja_boolean(remainder.integer == call->variant);
}

enum { EQUAL, UNEQUAL, LESS, AT_MOST, GREATER, AT_LEAST, INSIDE };

static jinja_value compares(jinja *j, const jinja_call *call)
{
    static const char *const symbols[] = {"==", "!=", "<", "<=", ">", ">=", "in"};
    return iso_jinja_operate(j, symbols[call->variant], call->subject, call->at[0]);
}

const jinja_builtin iso_jinja_tests[] = {
    {"defined", has_kind, ~KIND(UNDEFINED)},
    {"undefined", has_kind, KIND(UNDEFINED)},
    {"none", has_kind, KIND(NONE)},
    {"boolean", has_kind, KIND(BOOLEAN)},
    {"integer", has_kind, KIND(INTEGER)},
    {"float", has_kind, KIND(REAL)},
    {"number", has_kind, KIND(BOOLEAN) | KIND(INTEGER) | KIND(REAL)},
    {"string", has_kind, KIND(STRING)},
    {"mapping", has_kind, KIND(DICT)},
    {"sequence", has_kind, SEQUENCES},
    {"iterable", has_kind, SEQUENCES | KIND(ITERATOR) | KIND(LOOP)},
    {"true", is_boolean, 1},
    {"false", is_boolean, 0},
    {"sameas", is_same, 0, {"other"}},
    {"even", leaves_remainder, 0},
    {"odd", leaves_remainder, 1},
    {"divisibleby", leaves_remainder, 0, {"num"}},
    {"equalto", compares, EQUAL, {"other"}},
    {"eq", compares, EQUAL, {"other"}},
    {"==", compares, EQUAL, {"other"}},
    {"ne", compares, UNEQUAL, {"other"}},
    {"!=", compares, UNEQUAL, {"other"}},
    {"lt", compares, LESS, {"other"}},
    {"<", compares, LESS, {"other"}},
    {"le", compares, AT_MOST, {"other"}},
    {"<=", compares, AT_MOST, {"other"}},
    {"gt", compares, GREATER, {"other"}},
    {">", compares, GREATER, {"other"}},
    {"ge", compares, AT_LEAST, {"other"}},
    {">=", compares, AT_LEAST, {"other"}},
    {"in", compares, INSIDE, {"seq"}},
    {0},
};
