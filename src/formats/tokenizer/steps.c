/* From the normalizer and pre-tokenizer of tokenizer.json to steps. */
#include "formats/tokenizer/steps.h"

#include <string.h>
#include <utf8proc.h>

#include "base/error.h"
#include "formats/json.h"

/* GPT-2's rule, which the ByteLevel pre-tokenizer implies. */
#define BYTE_LEVEL_WORDS "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

iso_status iso_steps_add(iso_steps *steps, iso_step step)
{
    if (steps->count == ISO_MAX_STEPS)
        return iso_fail(ISO_UNSUPPORTED, "the normalizer and pre-tokenizer take more than %d steps",
                        ISO_MAX_STEPS);
    steps->items[steps->count++] = step;
    return ISO_OK;
}

static iso_status add_with_pattern(iso_steps *steps, iso_step step, const char *source, bool literal)
{
    ISO_TRY(iso_steps_add(steps, step));
    return iso_pattern_compile(source, literal, &steps->items[steps->count - 1].pattern);
}

static iso_status add_with_own_pattern(iso_steps *steps, iso_step step, const json_t *description)
{
    const json_t *pattern = json_object_get(description, "pattern");
    const json_t *literal = json_object_get(pattern, "String");
    const json_t *source = literal ? literal : json_object_get(pattern, "Regex");
    if (!json_is_string(source) || strlen(json_string_value(source)) != json_string_length(source))
        return iso_fail(ISO_INVALID, "a \"pattern\" must hold a \"String\" or a \"Regex\", without NUL");
    return add_with_pattern(steps, step, json_string_value(source), literal != NULL);
}

static iso_step split(iso_split_rule rule)
{
    return (iso_step){ISO_STEP_SPLIT, .rule = rule};
}

static iso_status read_rule(const json_t *description, iso_step *step)
{
    static const char *const names[] = {
        [ISO_SPLIT_ISOLATED] = "Isolated",
        [ISO_SPLIT_REMOVED] = "Removed",
        [ISO_SPLIT_WITH_PREVIOUS] = "MergedWithPrevious",
        [ISO_SPLIT_WITH_NEXT] = "MergedWithNext",
        [ISO_SPLIT_CONTIGUOUS] = "Contiguous",
    };
    const char *name = iso_json_string(description, "behavior", "Isolated");
    for (size_t rule = 0; rule < ISO_COUNT(names); rule++)
        if (strcmp(names[rule], name) == 0) {
            *step = split((iso_split_rule)rule);
            step->inverted = iso_json_flag(description, "invert", false);
            return ISO_OK;
        }
    return iso_fail(ISO_UNSUPPORTED, "the split behavior \"%s\" is not implemented", name);
}

static iso_status add_each(iso_steps *steps, const json_t *list,
                           iso_status (*add)(iso_steps *, const json_t *))
{
    for (size_t i = 0; i < json_array_size(list); i++)
        ISO_TRY(add(steps, json_array_get(list, i)));
    return ISO_OK;
}

iso_status iso_steps_add_normalizer(iso_steps *steps, const json_t *description)
{
    static const struct {
        const char *name;
        int options;
    } forms[] = {
        {"NFC", UTF8PROC_COMPOSE},
        {"NFKC", UTF8PROC_COMPOSE | UTF8PROC_COMPAT},
        {"NFD", UTF8PROC_DECOMPOSE},
        {"NFKD", UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT},
    };
    if (!description)
        return ISO_OK;
    for (size_t i = 0; i < ISO_COUNT(forms); i++)
        if (iso_json_has_type(description, forms[i].name))
            return iso_steps_add(
                steps, (iso_step){ISO_STEP_NORMALIZE, .unicode_form = forms[i].options | UTF8PROC_STABLE});
    if (iso_json_has_type(description, "Sequence"))
        return add_each(steps, json_object_get(description, "normalizers"), iso_steps_add_normalizer);
    if (iso_json_has_type(description, "Lowercase"))
        return iso_steps_add(steps, (iso_step){ISO_STEP_LOWERCASE});
    if (iso_json_has_type(description, "Prepend"))
        return iso_steps_add(
            steps, (iso_step){ISO_STEP_PREPEND, .text = iso_json_string(description, "prepend", "")});
    if (iso_json_has_type(description, "Replace"))
        return add_with_own_pattern(
            steps, (iso_step){ISO_STEP_REPLACE, .text = iso_json_string(description, "content", "")},
            description);
    return iso_json_refuse_type(description, "normalizer");
}

static iso_status add_byte_level(iso_steps *steps, const json_t *description)
{
    if (iso_json_flag(description, "add_prefix_space", true))
        ISO_TRY(iso_steps_add(steps, (iso_step){ISO_STEP_PREPEND, .text = " ", .unless_present = true}));
    if (iso_json_flag(description, "use_regex", true))
        ISO_TRY(add_with_pattern(steps, split(ISO_SPLIT_ISOLATED), BYTE_LEVEL_WORDS, false));
    return iso_steps_add(steps, (iso_step){ISO_STEP_BYTES});
}

static bool has_scheme(const json_t *description, const char *scheme)
{
    return strcmp(iso_json_string(description, "prepend_scheme", "always"), scheme) == 0;
}

bool iso_metaspace_prepends(const json_t *description)
{
    return iso_json_flag(description, "add_prefix_space", true) && !has_scheme(description, "never");
}

static iso_status add_metaspace(iso_steps *steps, const json_t *description)
{
    const char *mark = iso_json_string(description, "replacement", ISO_METASPACE);
    ISO_TRY(add_with_pattern(steps, (iso_step){ISO_STEP_REPLACE, .text = mark}, " ", true));
    if (iso_metaspace_prepends(description))
        ISO_TRY(iso_steps_add(steps, (iso_step){ISO_STEP_PREPEND, .text = mark, .unless_present = true,
                                                .at_start_only = has_scheme(description, "first")}));
    if (iso_json_flag(description, "split", true))
        ISO_TRY(add_with_pattern(steps, split(ISO_SPLIT_WITH_NEXT), mark, true));
    return ISO_OK;
}

iso_status iso_steps_add_pre_tokenizer(iso_steps *steps, const json_t *description)
{
    if (!description)
        return ISO_OK;
    if (iso_json_has_type(description, "Sequence"))
        return add_each(steps, json_object_get(description, "pretokenizers"), iso_steps_add_pre_tokenizer);
    if (iso_json_has_type(description, "ByteLevel"))
        return add_byte_level(steps, description);
    if (iso_json_has_type(description, "Metaspace"))
        return add_metaspace(steps, description);
    if (iso_json_has_type(description, "WhitespaceSplit"))
        return add_with_pattern(steps, split(ISO_SPLIT_REMOVED), "\\s+", false);
    if (iso_json_has_type(description, "Digits"))
        return add_with_pattern(steps, split(ISO_SPLIT_ISOLATED),
                                iso_json_flag(description, "individual_digits", false) ? "\\p{N}" : "\\p{N}+",
                                false);
    iso_step step;
    ISO_TRY(read_rule(description, &step));
    if (iso_json_has_type(description, "Punctuation"))
        return add_with_pattern(steps, step, "[\\p{P}$+<=>^`|~]", false);
    if (iso_json_has_type(description, "Split"))
        return add_with_own_pattern(steps, step, description);
    return iso_json_refuse_type(description, "pre-tokenizer");
}

void iso_steps_free(iso_steps *steps)
{
    for (int i = 0; i < steps->count; i++)
        pcre2_code_free(steps->items[i].pattern);
}
