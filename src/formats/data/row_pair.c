/* Preference rows: a chosen and a rejected answer to one prompt, which may be their common start. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "formats/data/row.h"

static const char *const ANSWERS[2] = {"chosen", "rejected"};

/* The messages that both lists start with. Each keeps at least one of its own. */
static size_t shared_messages(const json_t *a, const json_t *b)
{
    size_t count = 0;
    while (count + 1 < ISO_MIN(json_array_size(a), json_array_size(b)) &&
           json_equal(json_array_get(a, count), json_array_get(b, count)))
        count++;
    return count;
}

/* The same in bytes of whole characters. A space goes with the word after it, as tokenizers have it. */
static size_t shared_text(const json_t *a, const json_t *b)
{
    const char *left = json_string_value(a), *right = json_string_value(b);
    size_t count = 0;
    while (count + 1 < ISO_MIN(json_string_length(a), json_string_length(b)) && left[count] == right[count])
        count++;
    while (count && (left[count] & 0xC0) == 0x80)
        count--;
    return count - (count && left[count - 1] == ' ');
}

/* A new list or string with the items from `first` up to `end`; NULL if memory runs out. */
static json_t *part_of(json_t *whole, size_t first, size_t end)
{
    if (json_is_string(whole))
        return json_stringn(json_string_value(whole) + first,
                            ISO_MIN(end, json_string_length(whole)) - first);
    json_t *part = json_array();
    for (size_t i = first; part && i < ISO_MIN(end, json_array_size(whole)); i++)
        if (json_array_append(part, json_array_get(whole, i))) {
            json_decref(part);
            part = NULL;
        }
    return part;
}

/* Two answers may start alike by chance. That is no prompt if it is less than a word, or if the row has a
 * column that is null or that data sets keep their prompts in. */
static iso_status check_shared_text(json_t *row, const char *prompt, size_t shared)
{
    static const char *const NAMES[] = {"question", "instruction", "input", "query", "problem", "context"};
    for (size_t i = 0; i < ISO_COUNT(NAMES); i++)
        if (json_string_length(iso_column(row, NAMES[i])))
            return iso_fail(ISO_INVALID,
                            "the row has no \"%s\", but it has \"%s\"; name the prompt's column with "
                            "--prompt-column",
                            prompt, NAMES[i]);
    if (json_object_get(row, prompt))
        return iso_fail(ISO_INVALID, "\"%s\" is null", prompt);
    const char *text = json_string_value(iso_column(row, ANSWERS[0]));
    for (size_t i = 1; i <= shared; i++)
        if (!isalnum((unsigned char)text[i]) && !isspace((unsigned char)text[i - 1]))
            return ISO_OK;
    return iso_fail(ISO_INVALID,
                    "the row has no \"%s\", and \"chosen\" and \"rejected\" do not start alike; name the "
                    "prompt's column with --prompt-column",
                    prompt);
}

/* Moves what the answers start with into the column `prompt`, unless that holds the prompt already. */
static iso_status separate_prompt(json_t *row, const char *prompt)
{
    json_t *chosen = iso_column(row, ANSWERS[0]), *rejected = iso_column(row, ANSWERS[1]);
    if (json_is_array(chosen) != json_is_array(rejected))
        return iso_fail(ISO_INVALID,
                        "\"chosen\" and \"rejected\" must be both text or both lists of messages");
    size_t shared = shared_messages(chosen, rejected);
    /* Whole conversations often have a copy of the prompt beside them. */
    const char *role = json_string_value(json_object_get(json_array_get(chosen, 0), "role"));
    const json_t *given = iso_column(row, prompt);
    const bool whole = shared && (!json_is_array(given) || (role && strcmp(role, "assistant") != 0));
    if (given && !whole)
        return ISO_OK;
    if (!shared) {
        shared = shared_text(chosen, rejected);
        ISO_TRY(check_shared_text(row, prompt, shared));
    }
    json_t *start = part_of(chosen, 0, shared);
    int failed = json_object_set_new(row, ANSWERS[0], part_of(chosen, shared, SIZE_MAX));
    failed |= json_object_set_new(row, ANSWERS[1], part_of(rejected, shared, SIZE_MAX));
    failed |= json_object_set_new(row, prompt, start);
    return failed ? iso_no_memory() : ISO_OK;
}

static size_t first_target(const iso_row_tokens *document)
{
    size_t at = 0;
    while (at < document->ids.count && !document->is_target.items[at])
        at++;
    return at;
}

iso_status iso_read_pair_row(const iso_row_context *context, json_t *row, const char *first,
                             const char *second, iso_row_tokens *document)
{
    (void)first, (void)second;
    if (context->loss_on == ISO_LOSS_ALL)
        return iso_fail(ISO_INVALID, "--loss-on all does not apply to \"chosen\" and \"rejected\" answers");
    const char *prompt = context->options->prompt_column ? context->options->prompt_column : "prompt";
    if (context->options->prompt_column && !iso_column(row, prompt))
        return iso_fail(ISO_INVALID, "the row has no \"%s\"", prompt);
    ISO_TRY(separate_prompt(row, prompt));
    for (int i = 0; i < 2; i++) {
        ISO_TRY(iso_read_completion_row(context, row, prompt, ANSWERS[i], &document[i]));
        document->spelled |= document[i].spelled;
    }
    document->has_rival = true;
    /* If the prompt's last token merges with only one answer, both are compared from that token on. */
    const size_t start = ISO_MIN(first_target(&document[0]), first_target(&document[1]));
    for (int i = 0; i < 2 && document[i].joined_plainly; i++)
        ISO_TRY(iso_set_targets(&document[i], start));
    return ISO_OK;
}
