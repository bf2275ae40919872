/* The filters and methods that work on lists and dicts, or on any value. */
#include "base/array.h"
#include "formats/template/builtins.h"

static const jinja_arguments no_arguments;

static jinja_value length(jinja *j, const jinja_call *call)
{
    const jinja_value subject = call->subject;
    if (iso_jinja_is_sequence(subject) || subject.kind == JINJA_DICT)
        return jinja_integer(subject.list->count / (subject.kind == JINJA_DICT ? 2 : 1));
    if (subject.kind == JINJA_UNDEFINED)
        return jinja_integer(0);
    return jinja_integer(iso_jinja_count_characters(j, iso_jinja_need_text(j, call->name, subject)));
}

static jinja_value or_default(jinja *j, const jinja_call *call)
{
    (void)j;
    if (iso_jinja_is_true(call->at[1]) ? iso_jinja_is_true(call->subject)
                                       : call->subject.kind != JINJA_UNDEFINED)
        return call->subject;
    return call->at[0].kind == JINJA_UNDEFINED ? jinja_string(iso_jinja_text("")) : call->at[0];
}

/* Converts to the kind in the variant. What is not a number gives the default. */
static jinja_value to_number(jinja *j, const jinja_call *call)
{
    jinja_value number = call->subject;
    if (number.kind == JINJA_UNDEFINED)
        iso_jinja_wrong_kind(j, call->name, number);
    if (number.kind == JINJA_STRING) {
        jinja_text digits = iso_jinja_strip(j, number.text, NULL, JINJA_LEFT | JINJA_RIGHT);
        iso_jinja_charge(j, digits.length);
        while (digits.length > 1 && (*digits.bytes == '0' || *digits.bytes == '+') && digits.bytes[1] != '.')
            digits = iso_jinja_part(digits, 1, digits.length);
        number = iso_jinja_parse_number(j, digits);
    }
    if (!iso_jinja_is_number(number) && call->at[0].kind != JINJA_UNDEFINED)
        return call->at[0];
    if (!iso_jinja_is_number(number))
        number = jinja_integer(0);
    if (call->variant == JINJA_REAL)
        return JINJA_VALUE(REAL, .real = iso_jinja_need_number(j, call->name, number));
    if (number.kind == JINJA_REAL && !(number.real > -0x1p63 && number.real < 0x1p63))
        iso_jinja_fail(j, "the result of int does not fit in 64 bits");
    return jinja_integer(number.kind == JINJA_REAL ? (int64_t)number.real : number.integer);
}

static jinja_value to_list(jinja *j, const jinja_call *call)
{
    const jinja_value list = iso_jinja_container(j, JINJA_LIST);
    *list.list = *iso_jinja_iterate(j, call->subject);
    return list;
}

/* The variant is the index. */
static jinja_value end_item(jinja *j, const jinja_call *call)
{
    return iso_jinja_item(j, to_list(j, call), jinja_integer(call->variant));
}

static jinja_value reverse(jinja *j, const jinja_call *call)
{
    const bool is_text = call->subject.kind == JINJA_STRING;
    const jinja_value backwards[] = {JINJA_VALUE(NONE), JINJA_VALUE(NONE), jinja_integer(-1)};
    jinja_value reversed = iso_jinja_slice(j, is_text ? call->subject : to_list(j, call), backwards);
    reversed.kind = is_text ? JINJA_STRING : JINJA_ITERATOR;
    return reversed;
}

static jinja_value pair_at(jinja *j, const jinja_list *dict, size_t place)
{
    const jinja_value pair = iso_jinja_container(j, JINJA_TUPLE);
    *pair.list = (jinja_list){dict->items + 2 * place, 2, 2};
    return pair;
}

enum { KEYS, VALUES, PAIRS, LAZY_PAIRS };

static jinja_value dict_view(jinja *j, const jinja_call *call)
{
    const jinja_value view =
        iso_jinja_container(j, call->variant == LAZY_PAIRS ? JINJA_ITERATOR : JINJA_LIST);
    if (call->subject.kind == JINJA_UNDEFINED)
        return view;
    if (call->subject.kind != JINJA_DICT)
        iso_jinja_wrong_kind(j, call->name, call->subject);
    const jinja_list *dict = call->subject.list;
    for (size_t i = 0; i < dict->count / 2; i++)
        iso_jinja_push(j, view.list,
                       call->variant >= PAIRS ? pair_at(j, dict, i) : dict->items[2 * i + call->variant]);
    return view;
}

static jinja_value get(jinja *j, const jinja_call *call)
{
    const jinja_value *found = iso_jinja_lookup(j, call->subject.list, call->at[0]);
    return found ? *found : call->arguments->positional.count > 1 ? call->at[1] : JINJA_VALUE(NONE);
}

/* Follows a path such as "function.name" or "calls.0". */
static jinja_value follow(jinja *j, jinja_value item, jinja_value path)
{
    if (path.kind != JINJA_STRING)
        return iso_jinja_is_absent(path) ? item : iso_jinja_item(j, item, path);
    for (size_t at = 0, end; at <= path.text.length; at = end + 1) {
        const size_t dot = iso_jinja_find(j, path.text, iso_jinja_text("."), at);
        end = ISO_MIN(dot, path.text.length);
        const jinja_text step = iso_jinja_part(path.text, at, end);
        const bool is_index = step.length && *step.bytes >= '0' && *step.bytes <= '9';
        item = iso_jinja_item(j, item, is_index ? iso_jinja_parse_number(j, step) : jinja_string(step));
    }
    return item;
}

/* The arguments after the first `used`, for the filter or test that those name. */
static jinja_arguments remaining(const jinja_call *call, size_t used)
{
    jinja_arguments rest = *call->arguments;
    rest.positional.items += used;
    rest.positional.count -= used;
    return rest;
}

enum { REJECT = 1, BY_ATTRIBUTE = 2 };

static jinja_value select_items(jinja *j, const jinja_call *call)
{
    const jinja_list *given = &call->arguments->positional;
    const size_t test_at = (call->variant & BY_ATTRIBUTE) != 0;
    if (given->count < test_at)
        iso_jinja_fail(j, "%s needs the name of an attribute", call->name);
    const jinja_value chosen = iso_jinja_container(j, JINJA_ITERATOR);
    const jinja_list *items =
        iso_jinja_is_true(call->subject) ? iso_jinja_iterate(j, call->subject) : &no_arguments.positional;
    for (size_t i = 0; i < items->count; i++) {
        jinja_value verdict = test_at ? follow(j, items->items[i], given->items[0]) : items->items[i];
        if (given->count > test_at) {
            const jinja_arguments rest = remaining(call, test_at + 1);
            verdict =
                iso_jinja_test(j, iso_jinja_need_text(j, call->name, given->items[test_at]), verdict, &rest);
        }
        if (iso_jinja_is_true(verdict) != (call->variant & REJECT))
            iso_jinja_push(j, chosen.list, items->items[i]);
    }
    return chosen;
}

static jinja_value attribute_or_default(jinja *j, const jinja_call *call)
{
    const jinja_value found = follow(j, call->subject, call->at[0]);
    return found.kind == JINJA_UNDEFINED && !iso_jinja_is_absent(call->at[1]) ? call->at[1] : found;
}

static jinja_value map_item(jinja *j, const jinja_call *call, jinja_value item)
{
    static const jinja_builtin by_attribute = {"map", attribute_or_default, 0, {"attribute", "default"}};
    const jinja_list *given = &call->arguments->positional;
    if (!given->count)
        return iso_jinja_call(j, &by_attribute, item, call->arguments);
    const jinja_arguments rest = remaining(call, 1);
    return iso_jinja_filter(j, iso_jinja_need_text(j, call->name, given->items[0]), item, &rest);
}

static jinja_value map(jinja *j, const jinja_call *call)
{
    const jinja_value mapped = iso_jinja_container(j, JINJA_ITERATOR);
    const jinja_list *items =
        iso_jinja_is_true(call->subject) ? iso_jinja_iterate(j, call->subject) : &no_arguments.positional;
    for (size_t i = 0; i < items->count; i++)
        iso_jinja_push(j, mapped.list, map_item(j, call, items->items[i]));
    return mapped;
}

/* A merge sort, since a comparison may fail and jump out, which qsort does not allow for. */
const size_t *iso_jinja_sorted_places(jinja *j, const jinja_list *keys, bool descending)
{
    const size_t count = keys->count;
    size_t *from = iso_jinja_allocate(j, count, sizeof *from), *to = iso_jinja_allocate(j, count, sizeof *to);
    for (size_t i = 0; i < count; i++)
        from[i] = i;
    for (size_t width = 1; width < count; width *= 2) {
        for (size_t start = 0; start < count; start += 2 * width) {
            const size_t middle = ISO_MIN(start + width, count), end = ISO_MIN(middle + width, count);
            for (size_t a = start, b = middle, i = start; i < end; i++) {
                const int order = a < middle && b < end
                                      ? iso_jinja_order(j, keys->items[from[a]], keys->items[from[b]])
                                      : 0;
                to[i] = a == middle || (descending ? order < 0 : order > 0) ? from[b++] : from[a++];
            }
        }
        size_t *merged = to;
        to = from;
        from = merged;
    }
    return from;
}

static const jinja_list *keys_of(jinja *j, const jinja_list *items, jinja_value path,
                                 jinja_value case_sensitive)
{
    jinja_list *keys = iso_jinja_container(j, JINJA_LIST).list;
    for (size_t i = 0; i < items->count; i++) {
        const jinja_value key = follow(j, items->items[i], path);
        const bool folded = key.kind == JINJA_STRING && !iso_jinja_is_true(case_sensitive);
        iso_jinja_push(j, keys,
                       folded ? iso_jinja_filter(j, iso_jinja_text("lower"), key, &no_arguments) : key);
    }
    return keys;
}

static jinja_value sorted_by(jinja *j, jinja_value subject, jinja_value path, jinja_value case_sensitive,
                             jinja_value descending)
{
    const jinja_list *items = iso_jinja_iterate(j, subject);
    const size_t *places =
        iso_jinja_sorted_places(j, keys_of(j, items, path, case_sensitive), iso_jinja_is_true(descending));
    const jinja_value sorted = iso_jinja_container(j, JINJA_LIST);
    for (size_t i = 0; i < items->count; i++)
        iso_jinja_push(j, sorted.list, items->items[places[i]]);
    return sorted;
}

static jinja_value sort(jinja *j, const jinja_call *call)
{
    return sorted_by(j, call->subject, call->at[2], call->at[1], call->at[0]);
}

static jinja_value sort_dict(jinja *j, const jinja_call *call)
{
    const bool by_value = call->at[1].kind == JINJA_STRING && iso_jinja_text_is(call->at[1].text, "value");
    return sorted_by(j, dict_view(j, call), jinja_integer(by_value), call->at[0], call->at[2]);
}

/* The variant says whether the largest is wanted. */
static jinja_value extreme(jinja *j, const jinja_call *call)
{
    return iso_jinja_item(j,
                          sorted_by(j, call->subject, call->at[1], call->at[0], jinja_boolean(call->variant)),
                          jinja_integer(0));
}

static jinja_value unique(jinja *j, const jinja_call *call)
{
    const jinja_list *items = iso_jinja_iterate(j, call->subject),
                     *keys = keys_of(j, items, call->at[1], call->at[0]);
    const jinja_value firsts = iso_jinja_container(j, JINJA_ITERATOR);
    for (size_t i = 0; i < items->count; i++) {
        size_t first = 0;
        while (first < i && !iso_jinja_equal(j, keys->items[first], keys->items[i]))
            first++;
        if (first == i)
            iso_jinja_push(j, firsts.list, items->items[i]);
    }
    return firsts;
}

const jinja_builtin iso_jinja_collection_filters[] = {
    {"length", length},
    {"count", length},
    {"default", or_default, 0, {"default_value", "boolean"}},
    {"d", or_default, 0, {"default_value", "boolean"}},
    {"int", to_number, JINJA_INTEGER, {"default"}},
    {"float", to_number, JINJA_REAL, {"default"}},
    {"list", to_list},
    {"first", end_item, 0},
    {"last", end_item, -1},
    {"reverse", reverse},
    {"items", dict_view, LAZY_PAIRS},
    {"select", select_items, 0, {"*"}},
    {"reject", select_items, REJECT, {"*"}},
    {"selectattr", select_items, BY_ATTRIBUTE, {"*"}},
    {"rejectattr", select_items, BY_ATTRIBUTE | REJECT, {"*"}},
    {"map", map, 0, {"*"}},
    {"sort", sort, 0, {"reverse", "case_sensitive", "attribute"}},
    {"dictsort", sort_dict, PAIRS, {"case_sensitive", "by", "reverse"}},
    {"min", extreme, false, {"case_sensitive", "attribute"}},
    {"max", extreme, true, {"case_sensitive", "attribute"}},
    {"unique", unique, 0, {"case_sensitive", "attribute"}},
    {0},
};

const jinja_builtin iso_jinja_dict_methods[] = {
    {"keys", dict_view, KEYS},
    {"values", dict_view, VALUES},
    {"items", dict_view, PAIRS},
    {"get", get, 0, {"key", "default"}},
    {0},
};
