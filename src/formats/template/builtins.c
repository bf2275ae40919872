/* Finding and calling builtins, and the global functions. */
#include "formats/template/builtins.h"

#include <locale.h>
#include <string.h>

#include "base/system.h"

/* The limit of Jinja's sandbox. */
enum { MAX_RANGE = 100000 };

const jinja_builtin *iso_jinja_find_builtin(const jinja_builtin *table, jinja_text name)
{
    for (; name.length && table->name; table++)
        if (*table->name == *name.bytes && iso_jinja_text_is(name, table->name))
            return table;
    return NULL;
}

const jinja_builtin *iso_jinja_find_method(jinja_value subject, jinja_text name)
{
    if (subject.kind == JINJA_STRING)
        return iso_jinja_find_builtin(iso_jinja_string_methods, name);
    return subject.kind == JINJA_DICT ? iso_jinja_find_builtin(iso_jinja_dict_methods, name) : NULL;
}

static void bind_arguments(jinja *j, const jinja_builtin *builtin, jinja_call *call)
{
    const jinja_list *positional = &call->arguments->positional, *named = &call->arguments->named;
    size_t count = 0;
    for (; count < JINJA_MAX_PARAMETERS && builtin->parameters[count]; count++)
        call->at[count] = count < positional->count
                              ? positional->items[count]
                              : jinja_undefined(iso_jinja_text(builtin->parameters[count]));
    if (positional->count > count)
        iso_jinja_refuse(j, "%s with %zu arguments", builtin->name, positional->count);
    for (size_t i = 0; i < named->count; i += 2) {
        size_t place = positional->count;
        while (place < count && !iso_jinja_text_is(named->items[i].text, builtin->parameters[place]))
            place++;
        if (place == count)
            iso_jinja_refuse(j, "the argument '%.*s' of %s", JINJA_SHOW(named->items[i].text), builtin->name);
        call->at[place] = named->items[i + 1];
    }
}

jinja_value iso_jinja_call(jinja *j, const jinja_builtin *builtin, jinja_value subject,
                           const jinja_arguments *arguments)
{
    jinja_call call = {
        .name = builtin->name, .variant = builtin->variant, .subject = subject, .arguments = arguments};
    if (!builtin->parameters[0] || *builtin->parameters[0] != '*')
        bind_arguments(j, builtin, &call);
    iso_jinja_enter(j);
    const jinja_value result = builtin->run(j, &call);
    iso_jinja_leave(j);
    return result;
}

jinja_value iso_jinja_filter(jinja *j, jinja_text name, jinja_value subject, const jinja_arguments *arguments)
{
    const jinja_builtin *filter = iso_jinja_find_builtin(iso_jinja_string_filters, name);
    if (!filter && !(filter = iso_jinja_find_builtin(iso_jinja_collection_filters, name)))
        iso_jinja_refuse(j, "the filter '%.*s'", JINJA_SHOW(name));
    return iso_jinja_call(j, filter, subject, arguments);
}

jinja_value iso_jinja_test(jinja *j, jinja_text name, jinja_value subject, const jinja_arguments *arguments)
{
    const jinja_builtin *test = iso_jinja_find_builtin(iso_jinja_tests, name);
    if (!test)
        iso_jinja_refuse(j, "the test '%.*s'", JINJA_SHOW(name));
    return iso_jinja_call(j, test, subject, arguments);
}

static jinja_value raise_exception(jinja *j, const jinja_call *call)
{
    const jinja_text message = iso_jinja_to_text(j, call->at[0]);
    iso_jinja_fail(j, "the template refuses the conversation: %.*s", JINJA_SHOW(message));
}

/* The names of months and days are English, whatever locale a host program has set. */
static jinja_value strftime_now(jinja *j, const jinja_call *call)
{
    enum { ROOM = 1024 };
    const jinja_text format = iso_jinja_need_text(j, call->name, call->at[0]);
    const char *terminated = iso_jinja_enlarge(j, format.bytes, format.length, format.length + 1, 1);
    for (const char *at = terminated; (at = strchr(at, '%')) && *++at; at++) {
        at += strspn(at, "-_0^#EO123456789");
        if (!*at || strchr("sZzf", *at))
            iso_jinja_refuse(j, "the date format '%.*s'", JINJA_SHOW(format));
    }
    char *date = iso_jinja_allocate(j, ROOM, 1);
    const locale_t english = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!english)
        iso_jinja_raise(j, ISO_NO_MEMORY, "out of memory");
    const size_t length = strftime_l(date, ROOM, terminated, j->date, english);
    freelocale(english);
    if (!length && format.length)
        iso_jinja_fail(j, "the date is over %d bytes long", ROOM);
    return jinja_string(((jinja_text){date, NULL, length}));
}

static jinja_value make_range(jinja *j, const jinja_call *call)
{
    const bool has_start = call->arguments->positional.count > 1;
    int64_t at = has_start ? iso_jinja_need_integer(j, call->name, call->at[0]) : 0;
    const int64_t stop = iso_jinja_need_integer(j, call->name, call->at[has_start]);
    const int64_t step =
        call->arguments->positional.count > 2 ? iso_jinja_need_integer(j, call->name, call->at[2]) : 1;
    if (!step)
        iso_jinja_fail(j, "a range's step is zero");
    const jinja_value range = iso_jinja_container(j, JINJA_LIST);
    for (bool overflow = false; !overflow && (step > 0 ? at < stop : at > stop);) {
        if (range.list->count == MAX_RANGE)
            iso_jinja_fail(j, "a range has over %d items", MAX_RANGE);
        iso_jinja_push(j, range.list, jinja_integer(at));
        overflow = __builtin_add_overflow(at, step, &at);
    }
    return range;
}

static jinja_value make_keyed(jinja *j, const jinja_call *call)
{
    const jinja_value result = iso_jinja_container(j, call->variant);
    const jinja_list *positional = &call->arguments->positional;
    for (size_t i = 0; i <= positional->count; i++) {
        if (i < positional->count && (i || positional->items[i].kind != JINJA_DICT))
            iso_jinja_wrong_kind(j, call->name, positional->items[i]);
        const jinja_list *pairs = i < positional->count ? positional->items[i].list : &call->arguments->named;
        for (size_t k = 0; k < pairs->count; k += 2)
            iso_jinja_set(j, result.list, pairs->items[k], pairs->items[k + 1]);
    }
    return result;
}

const jinja_builtin iso_jinja_functions[] = {
    {"raise_exception", raise_exception, 0, {"message"}},
    {"strftime_now", strftime_now, 0, {"format"}},
    {"range", make_range, 0, {"start", "stop", "step"}},
    {"namespace", make_keyed, JINJA_NAMESPACE, {"*"}},
    {"dict", make_keyed, JINJA_DICT, {"*"}},
    {0},
};
