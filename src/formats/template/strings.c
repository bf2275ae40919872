/* The filters and methods that work on strings, or make them. */
#include <utf8proc.h>

#include "formats/template/builtins.h"

static jinja_value stringify(jinja *j, const jinja_call *call)
{
    return jinja_string(iso_jinja_to_text(j, call->subject));
}

static jinja_value strip(jinja *j, const jinja_call *call)
{
    const bool given = !iso_jinja_is_absent(call->at[0]);
    const jinja_text characters =
        given ? iso_jinja_need_text(j, call->name, call->at[0]) : iso_jinja_text("");
    return jinja_string(
        iso_jinja_strip(j, iso_jinja_to_text(j, call->subject), given ? &characters : NULL, call->variant));
}

enum { LOWER, UPPER, CAPITALIZE, TITLE_METHOD, TITLE_FILTER };

/* Whether the character after this one starts a word. Python and Jinja differ on that. */
static bool ends_word(int32_t character, int variant)
{
    if (variant == TITLE_METHOD)
        return utf8proc_tolower(character) == utf8proc_toupper(character);
    return variant == TITLE_FILTER &&
           (iso_jinja_is_space(character) || character == '-' || character == '(' || character == '{' ||
            character == '[' || character == '<');
}

static jinja_value change_case(jinja *j, const jinja_call *call)
{
    const jinja_text text = iso_jinja_to_text(j, call->subject);
    jinja_writer out = {0};
    bool capital = call->variant != LOWER;
    for (size_t at = 0, end = 0; at < text.length; at = end) {
        const int32_t character = iso_jinja_next_character(text, &end);
        iso_jinja_write_character(
            j, &out, capital ? utf8proc_toupper(character) : utf8proc_tolower(character), text, at);
        capital = call->variant == UPPER || ends_word(character, call->variant);
    }
    return jinja_string(iso_jinja_written(&out));
}

static int64_t limit_of(jinja *j, const jinja_call *call, jinja_value limit)
{
    const int64_t count = iso_jinja_is_absent(limit) ? -1 : iso_jinja_need_integer(j, call->name, limit);
    return count < 0 ? INT64_MAX : count;
}

static jinja_value split_at(jinja *j, const jinja_call *call, jinja_text text, jinja_text separator,
                            int64_t limit)
{
    if (!separator.length)
        iso_jinja_refuse(j, "%s at an empty string", call->name);
    const jinja_value parts = iso_jinja_container(j, JINJA_LIST);
    size_t at = 0;
    for (size_t found; limit-- && (found = iso_jinja_find(j, text, separator, at)) != SIZE_MAX;
         at = found + separator.length)
        iso_jinja_push(j, parts.list, jinja_string(iso_jinja_part(text, at, found)));
    iso_jinja_push(j, parts.list, jinja_string(iso_jinja_part(text, at, text.length)));
    return parts;
}

static jinja_value split(jinja *j, const jinja_call *call)
{
    jinja_text text = call->subject.text;
    int64_t limit = limit_of(j, call, call->at[1]);
    if (!iso_jinja_is_absent(call->at[0]))
        return split_at(j, call, text, iso_jinja_need_text(j, call->name, call->at[0]), limit);
    const jinja_value words = iso_jinja_container(j, JINJA_LIST);
    iso_jinja_charge(j, text.length);
    while ((text = iso_jinja_strip(j, text, NULL, JINJA_LEFT)).length) {
        size_t end = limit-- ? 0 : text.length;
        for (size_t next = 0;
             end < text.length && !iso_jinja_is_space(iso_jinja_next_character(text, &next));)
            end = next;
        iso_jinja_push(j, words.list, jinja_string(iso_jinja_part(text, 0, end)));
        text = iso_jinja_part(text, end, text.length);
    }
    return words;
}

static jinja_value join_with(jinja *j, jinja_value items, jinja_text separator)
{
    const jinja_list *list = iso_jinja_iterate(j, items);
    jinja_writer out = {0};
    for (size_t i = 0; i < list->count; i++) {
        if (i)
            iso_jinja_write(j, &out, separator);
        iso_jinja_write(j, &out, iso_jinja_to_text(j, list->items[i]));
    }
    return jinja_string(iso_jinja_written(&out));
}

static jinja_value join_filter(jinja *j, const jinja_call *call)
{
    return join_with(j, call->subject, iso_jinja_to_text(j, call->at[0]));
}

static jinja_value join_method(jinja *j, const jinja_call *call)
{
    return join_with(j, call->at[0], call->subject.text);
}

static jinja_value replace(jinja *j, const jinja_call *call)
{
    const jinja_value parts = split_at(j, call, iso_jinja_to_text(j, call->subject),
                                       iso_jinja_to_text(j, call->at[0]), limit_of(j, call, call->at[2]));
    return join_with(j, parts, iso_jinja_to_text(j, call->at[1]));
}

static jinja_value has_affix(jinja *j, const jinja_call *call)
{
    const jinja_text text = call->subject.text;
    const bool several = call->at[0].kind == JINJA_TUPLE;
    for (size_t i = 0; i < (several ? call->at[0].list->count : 1); i++) {
        const jinja_value affix = several ? call->at[0].list->items[i] : call->at[0];
        const size_t length = iso_jinja_need_text(j, call->name, affix).length;
        const size_t at = call->variant == JINJA_LEFT ? 0 : text.length - length;
        if (length <= text.length &&
            iso_jinja_equal(j, jinja_string(iso_jinja_part(text, at, at + length)), affix))
            return jinja_boolean(true);
    }
    return jinja_boolean(false);
}

static jinja_value find(jinja *j, const jinja_call *call)
{
    const size_t at =
        iso_jinja_find(j, call->subject.text, iso_jinja_need_text(j, call->name, call->at[0]), 0);
    if (at == SIZE_MAX)
        return jinja_integer(-1);
    return jinja_integer(iso_jinja_count_characters(j, iso_jinja_part(call->subject.text, 0, at)));
}

/* A width is a string, or a number of spaces. */
static jinja_text indentation(jinja *j, jinja_value width)
{
    if (width.kind == JINJA_STRING)
        return width.text;
    return iso_jinja_operate(j, "*", jinja_string(iso_jinja_text(" ")), width).text;
}

static jinja_value indent(jinja *j, const jinja_call *call)
{
    const jinja_text margin =
        indentation(j, call->at[0].kind == JINJA_UNDEFINED ? jinja_integer(4) : call->at[0]);
    const jinja_text text = iso_jinja_need_text(j, call->name, call->subject);
    const jinja_list *lines = split_at(j, call, text, iso_jinja_text("\n"), INT64_MAX).list;
    jinja_writer out = {0};
    for (size_t i = 0; i < lines->count; i++) {
        iso_jinja_write_string(j, &out, i ? "\n" : "");
        if (i ? lines->items[i].text.length || iso_jinja_is_true(call->at[2])
              : iso_jinja_is_true(call->at[1]))
            iso_jinja_write(j, &out, margin);
        iso_jinja_write(j, &out, lines->items[i].text);
    }
    return jinja_string(iso_jinja_written(&out));
}

/* The filter of transformers, which unlike Jinja's own escapes no HTML and keeps the keys' order. */
static jinja_value to_json(jinja *j, const jinja_call *call)
{
    const bool indented = !iso_jinja_is_absent(call->at[1]);
    const jinja_text margin = indentation(j, indented ? call->at[1] : jinja_integer(0));
    jinja_json_style style = {.ensure_ascii = iso_jinja_is_true(call->at[0]),
                              .sort_keys = iso_jinja_is_true(call->at[3]),
                              .indent = indented ? &margin : NULL,
                              .comma = iso_jinja_text(indented ? "," : ", "),
                              .colon = iso_jinja_text(": ")};
    if (!iso_jinja_is_absent(call->at[2])) {
        style.comma = iso_jinja_need_text(j, call->name, iso_jinja_item(j, call->at[2], jinja_integer(0)));
        style.colon = iso_jinja_need_text(j, call->name, iso_jinja_item(j, call->at[2], jinja_integer(1)));
    }
    return jinja_string(iso_jinja_to_json(j, call->subject, &style));
}

const jinja_builtin iso_jinja_string_filters[] = {
    {"string", stringify},
    {"safe", stringify},
    {"trim", strip, JINJA_LEFT | JINJA_RIGHT, {"chars"}},
    {"lower", change_case, LOWER},
    {"upper", change_case, UPPER},
    {"capitalize", change_case, CAPITALIZE},
    {"title", change_case, TITLE_FILTER},
    {"replace", replace, 0, {"old", "new", "count"}},
    {"join", join_filter, 0, {"d"}},
    {"indent", indent, 0, {"width", "first", "blank"}},
    {"tojson", to_json, 0, {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {0},
};

const jinja_builtin iso_jinja_string_methods[] = {
    {"strip", strip, JINJA_LEFT | JINJA_RIGHT, {"chars"}},
    {"lstrip", strip, JINJA_LEFT, {"chars"}},
    {"rstrip", strip, JINJA_RIGHT, {"chars"}},
    {"lower", change_case, LOWER},
    {"upper", change_case, UPPER},
    {"capitalize", change_case, CAPITALIZE},
    {"title", change_case, TITLE_METHOD},
    {"replace", replace, 0, {"old", "new", "count"}},
    {"split", split, 0, {"sep", "maxsplit"}},
    {"join", join_method, 0, {"iterable"}},
    {"startswith", has_affix, JINJA_LEFT, {"prefix"}},
    {"endswith", has_affix, JINJA_RIGHT, {"suffix"}},
    {"find", find, 0, {"sub"}},
    {0},
};
