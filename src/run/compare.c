/* What differs between two records. */
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "run/printout.h"
#include "run/record.h"

typedef struct {
    const char *separator;
    FILE *text;
    int count;
} findings;

__attribute__((format(printf, 2, 3))) static void found(findings *list, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs(list->separator, list->text);
    vfprintf(list->text, format, arguments);
    va_end(arguments);
    list->count++;
}

static bool differ(const json_t *a, const json_t *b, const char *key)
{
    const json_t *left = json_object_get(a, key), *right = json_object_get(b, key);
    return left != right && !json_equal(left, right);
}

typedef void member_reporter(findings *list, const char *owner, const char *key, const json_t *a,
                             const json_t *b);

/* Reports each member that differs, or that only one object has. */
static void compare_members(findings *list, const char *owner, json_t *a, json_t *b, member_reporter *report)
{
    const char *key;
    json_t *value;
    json_object_foreach (a, key, value)
        if (differ(a, b, key))
            report(list, owner, key, value, json_object_get(b, key));
    json_object_foreach (b, key, value)
        if (!json_object_get(a, key))
            report(list, owner, key, NULL, value);
}

static void report_setting(findings *list, const char *owner, const char *key, const json_t *a,
                           const json_t *b)
{
    (void)owner;
    const iso_field *field = iso_find_field(key);
    found(list, "%s", field->info.name);
    if (field->rival && iso_find_field(field->rival)->info.role == ISO_ROLE_SHORTHAND)
        fprintf(list->text, " (or %s)", field->rival);
    fputs(": ", list->text);
    iso_print_value(list->text, a);
    fputs(" against ", list->text);
    iso_print_value(list->text, b);
}

static void report_file(findings *list, const char *owner, const char *key, const json_t *a, const json_t *b)
{
    found(list, "%s: %s %s", owner, key, a && b ? "has other content" : "is in only one");
}

static void compare_files(findings *list, const json_t *a, const json_t *b, const char *name)
{
    compare_members(list, name, json_object_get(json_object_get(a, name), "files"),
                    json_object_get(json_object_get(b, name), "files"), report_file);
}

/* Returns whether the same bytes gave other examples, whose cause then lies elsewhere. */
static bool compare_data(findings *list, const json_t *inputs_a, const json_t *inputs_b, const char *name)
{
    const json_t *a = json_object_get(inputs_a, name), *b = json_object_get(inputs_b, name);
    const char *flag = iso_find_field(name)->info.name;
    if (!differ(a, b, "examples_sha256"))
        return false;
    if (!a || !b)
        found(list, "%s: only one has it", flag);
    else if (differ(a, b, "sha256"))
        found(list, "%s: %s has other content (%lld examples against %lld)", flag,
              iso_json_string(b, "path", "the valid split"),
              json_integer_value(json_object_get(a, "examples")),
              json_integer_value(json_object_get(b, "examples")));
    else
        return true;
    return false;
}

int iso_record_differences(const json_t *a, const json_t *b, const char *separator, FILE *text)
{
    findings list = {separator, text, 0};
    if (differ(a, b, "arithmetic_version"))
        found(&list, "arithmetic version: %lld against %lld",
              json_integer_value(json_object_get(a, "arithmetic_version")),
              json_integer_value(json_object_get(b, "arithmetic_version")));
    const json_t *inputs_a = json_object_get(a, "inputs"), *inputs_b = json_object_get(b, "inputs");
    compare_files(&list, inputs_a, inputs_b, "model");
    compare_files(&list, inputs_a, inputs_b, "adapter");
    bool unexplained = compare_data(&list, inputs_a, inputs_b, "data");
    unexplained |= compare_data(&list, inputs_a, inputs_b, "eval_data");
    if (unexplained) {
        compare_files(&list, inputs_a, inputs_b, "tokenizer");
        if (differ(json_object_get(inputs_a, "chat_template"), json_object_get(inputs_b, "chat_template"),
                   "sha256"))
            found(&list, "chat-template: another template");
    }
    compare_members(&list, "recipe", json_object_get(a, "recipe"), json_object_get(b, "recipe"),
                    report_setting);
    if (unexplained && !list.count)
        found(&list, "data: the same files give other tokens in isobit %s and %s",
              iso_json_string(a, "isobit_version", "?"), iso_json_string(b, "isobit_version", "?"));
    return list.count;
}

iso_status iso_record_require_equal(const json_t *a, const json_t *b, const char *heading)
{
    iso_printout phrases;
    ISO_TRY(iso_printout_open(&phrases));
    const int count = iso_record_differences(a, b, "\n  ", phrases.stream);
    ISO_TRY(iso_printout_finish(&phrases, ISO_OK));
    const iso_status status = count ? iso_fail(ISO_MISMATCH, "%s%s", heading, phrases.text) : ISO_OK;
    free(phrases.text);
    return status;
}

iso_status iso_record_require_same(const json_t *stored, const json_t *now)
{
    return iso_record_require_equal(stored, now, "the run's record, against what is given now:");
}
