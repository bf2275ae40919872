/* Items, attributes and slices. */
#include "base/array.h"
#include "formats/template/builtins.h"

static jinja_value loop_attribute(jinja *j, jinja_value loop, jinja_text name)
{
    const jinja_list *items = loop.loop.items;
    const size_t index = loop.loop.index, after = items->count - 1 - index;
    const struct {
        const char *name;
        jinja_value value;
    } attributes[] = {
        {"index0", jinja_integer(index)},
        {"index", jinja_integer(index + 1)},
        {"first", jinja_boolean(!index)},
        {"last", jinja_boolean(!after)},
        {"length", jinja_integer(items->count)},
        {"revindex0", jinja_integer(after)},
        {"revindex", jinja_integer(after + 1)},
        {"previtem", index ? items->items[index - 1] : jinja_undefined(name)},
        {"nextitem", after ? items->items[index + 1] : jinja_undefined(name)},
    };
    for (size_t i = 0; i < ISO_COUNT(attributes); i++)
        if (iso_jinja_text_is(name, attributes[i].name))
            return attributes[i].value;
    iso_jinja_refuse(j, "loop.%.*s", JINJA_SHOW(name));
}

jinja_value iso_jinja_attribute(jinja *j, jinja_value subject, jinja_text name)
{
    if (subject.kind == JINJA_UNDEFINED)
        iso_jinja_wrong_kind(j, ".", subject);
    if (subject.kind == JINJA_LOOP)
        return loop_attribute(j, subject, name);
    /* A method that is not called can be tested for, but is of no other use. */
    if (iso_jinja_find_method(subject, name))
        return JINJA_VALUE(FUNCTION, .function = NULL);
    const bool keyed = subject.kind == JINJA_DICT || subject.kind == JINJA_NAMESPACE;
    const jinja_value *found = keyed ? iso_jinja_lookup(j, subject.list, jinja_string(name)) : NULL;
    return found ? *found : jinja_undefined(name);
}

jinja_value iso_jinja_item(jinja *j, jinja_value subject, jinja_value key)
{
    if (subject.kind == JINJA_UNDEFINED)
        iso_jinja_wrong_kind(j, "[]", subject);
    const jinja_value *found = subject.kind == JINJA_DICT ? iso_jinja_lookup(j, subject.list, key) : NULL;
    if (found)
        return *found;
    if (key.kind == JINJA_STRING)
        return iso_jinja_attribute(j, subject, key.text);
    if ((key.kind == JINJA_INTEGER || key.kind == JINJA_BOOLEAN) &&
        (iso_jinja_is_sequence(subject) || subject.kind == JINJA_STRING)) {
        const jinja_list *items = subject.kind == JINJA_STRING ? iso_jinja_iterate(j, subject) : subject.list;
        const size_t index = (size_t)key.integer + (key.integer < 0 ? items->count : 0);
        if (index < items->count)
            return items->items[index];
    }
    return jinja_undefined(iso_jinja_to_text(j, key));
}

static int64_t slice_bound(jinja *j, jinja_value bound, int64_t count, bool backwards, int64_t otherwise)
{
    if (bound.kind == JINJA_NONE)
        return otherwise;
    int64_t index = iso_jinja_need_integer(j, "a slice", bound);
    index += index < 0 ? count : 0;
    return ISO_MAX(-(int64_t)backwards, ISO_MIN(index, count - backwards));
}

static size_t skip_characters(jinja_text text, size_t at, int64_t count)
{
    while (count-- > 0)
        iso_jinja_next_character(text, &at);
    return at;
}

jinja_value iso_jinja_slice(jinja *j, jinja_value subject, const jinja_value bounds[3])
{
    const jinja_value start = bounds[0], stop = bounds[1], step = bounds[2];
    const bool is_text = subject.kind == JINJA_STRING;
    if (!is_text && !iso_jinja_is_sequence(subject))
        iso_jinja_wrong_kind(j, "a slice", subject);
    const int64_t stride = step.kind == JINJA_NONE ? 1 : iso_jinja_need_integer(j, "a slice", step);
    if (!stride || stride > INT32_MAX || stride < -INT32_MAX)
        iso_jinja_fail(j, "a slice's step is zero or too large");
    const bool backwards = stride < 0;
    const int64_t count =
        (int64_t)(is_text ? iso_jinja_count_characters(j, subject.text) : subject.list->count);
    const int64_t from = slice_bound(j, start, count, backwards, backwards ? count - 1 : 0);
    const int64_t to = slice_bound(j, stop, count, backwards, backwards ? -1 : count);
    if (is_text && stride == 1) {
        const size_t begin = skip_characters(subject.text, 0, from);
        return jinja_string(
            iso_jinja_part(subject.text, begin, skip_characters(subject.text, begin, to - from)));
    }
    const jinja_list *items = is_text ? iso_jinja_iterate(j, subject) : subject.list;
    const jinja_value list = iso_jinja_container(j, subject.kind);
    jinja_writer out = {0};
    for (int64_t i = from; backwards ? i > to : i < to; i += stride) {
        if (is_text)
            iso_jinja_write(j, &out, items->items[i].text);
        else
            iso_jinja_push(j, list.list, items->items[i]);
    }
    return is_text ? jinja_string(iso_jinja_written(&out)) : list;
}
