/* Tells the kinds of row apart, and reads their columns. */
#include "formats/data/row.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "formats/json.h"

typedef struct {
    const char *first, *second;
    iso_row_reader *read;
} row_kind;

/* The more structured kind wins, since data sets often carry a flattened "text" or "prompt" beside it. */
static const row_kind kinds[] = {
    {"input_ids", NULL, iso_read_ids_row},
    {"prompt", "completion", iso_read_completion_row},
    {"messages", NULL, iso_read_messages_row},
    {"conversations", NULL, iso_read_messages_row},
    {"conversation", NULL, iso_read_messages_row},
    {"instruction", "output", iso_read_alpaca_row},
    {"text", NULL, iso_read_text_row},
};

json_t *iso_column(json_t *row, const char *name)
{
    json_t *value = json_object_get(row, name);
    const size_t length = strlen(name);
    for (void *at = json_object_iter(row); at && !value; at = json_object_iter_next(row, at)) {
        const char *key = json_object_iter_key(at);
        key += strspn(key, " ");
        if (!strncasecmp(key, name, length) && !key[length + strspn(key + length, " ")])
            value = json_object_iter_value(at);
    }
    return json_is_null(value) ? NULL : value;
}

iso_status iso_list_column(json_t *row, const char *name, json_t **list)
{
    json_t *value = iso_column(row, name);
    *list = NULL;
    if (!value || (json_is_string(value) && !json_string_length(value)))
        return ISO_OK;
    if (!json_is_string(value))
        *list = json_incref(value);
    else if (iso_json_parse(json_string_value(value), json_string_length(value), name, 1, list))
        *list = NULL;
    if (json_is_array(*list))
        return ISO_OK;
    json_decref(*list);
    *list = NULL;
    return iso_fail(ISO_INVALID, "\"%s\" must be a JSON array", name);
}

iso_status iso_append_column(json_t *row, const char *name, iso_text *text)
{
    const json_t *value = iso_column(row, name);
    char digits[24];
    /* Even an empty text gets a buffer, so that callers can pass `items` on. */
    ISO_TRY(iso_reserve(text, 1));
    if (json_is_integer(value))
        return iso_extend(
            text, digits,
            snprintf(digits, sizeof digits, "%" JSON_INTEGER_FORMAT, json_integer_value(value)));
    if (value && !json_is_string(value))
        return iso_fail(ISO_INVALID, "\"%s\" must be a string", name);
    return iso_extend(text, value ? json_string_value(value) : "", json_string_length(value));
}

static bool fits(const row_kind *kind, json_t *row)
{
    return iso_column(row, kind->first) && (!kind->second || iso_column(row, kind->second));
}

static void list_columns(json_t *row, char *list, size_t size)
{
    size_t used = 0;
    snprintf(list, size, "no columns");
    for (void *at = json_object_iter(row); at && used < size; at = json_object_iter_next(row, at))
        used += snprintf(list + used, size - used, "%s\"%.40s\"%s", used ? ", " : "",
                         json_object_iter_key(at), json_is_null(json_object_iter_value(at)) ? " (null)" : "");
}

static iso_status find_kind(const iso_data_options *options, json_t *row, row_kind *kind)
{
    if (!json_is_object(row))
        return iso_fail(ISO_INVALID, "a row must be an object, such as {\"text\": \"...\"}");
    const bool insists = options->objective && !strcmp(options->objective, "dpo");
    const bool may_pair =
        !options->objective && !options->whole_rows && !options->text_column && !options->completion_column;
    *kind = (row_kind){"chosen", "rejected", iso_read_pair_row};
    const bool pairs = insists || (may_pair && iso_column(row, kind->first) && iso_column(row, kind->second));
    const bool chosen = pairs || options->text_column || options->prompt_column || options->completion_column;
    if (options->text_column)
        *kind = (row_kind){options->text_column, NULL, iso_read_text_row};
    else if (chosen && !pairs)
        *kind = (row_kind){options->prompt_column ? options->prompt_column : "prompt",
                           options->completion_column ? options->completion_column : "completion",
                           iso_read_completion_row};
    for (size_t i = 0; i < (chosen ? 1 : ISO_COUNT(kinds)); i++) {
        if (!chosen)
            *kind = kinds[i];
        if (fits(kind, row))
            return ISO_OK;
    }
    char columns[256];
    list_columns(row, columns, sizeof columns);
    if (chosen)
        return iso_fail(ISO_INVALID, "the row has no \"%s\"; it has %s",
                        iso_column(row, kind->first) ? kind->second : kind->first, columns);
    return iso_fail(
        ISO_INVALID,
        "the row has %s, but needs \"text\", \"messages\", \"prompt\" and \"completion\", \"conversations\", "
        "\"instruction\" and \"output\", %sor \"input_ids\"; name other columns with --text-column, or with "
        "--prompt-column and --completion-column",
        columns, may_pair ? "\"chosen\" and \"rejected\", " : "");
}

iso_status iso_check_columns(const iso_data_options *options, json_t *row)
{
    row_kind kind;
    return find_kind(options, row, &kind);
}

iso_status iso_row_to_document(const iso_row_context *context, json_t *row, iso_row_tokens document[2])
{
    row_kind kind;
    ISO_TRY(find_kind(context->options, row, &kind));
    if (!context->tokenizer && kind.read != iso_read_ids_row)
        return iso_fail(ISO_INVALID, "the model has no tokenizer.json, so rows must hold \"input_ids\"");
    const json_t *answer = kind.second ? iso_column(row, kind.second) : NULL;
    document->empty_answer = json_is_string(answer) && !json_string_length(answer);
    ISO_TRY(kind.read(context, row, kind.first, kind.second, document));
    return context->loss_on == ISO_LOSS_ALL ? iso_set_targets(document, 0) : ISO_OK;
}

iso_status iso_set_targets(iso_row_tokens *document, size_t first_target)
{
    document->is_target.count = 0;
    ISO_TRY(iso_reserve(&document->is_target, document->ids.count));
    for (size_t i = 0; i < document->ids.count; i++)
        document->is_target.items[document->is_target.count++] = i >= first_target;
    return ISO_OK;
}
