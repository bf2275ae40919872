/* Rows that are already tokenized. */
#include "base/error.h"
#include "formats/data/row.h"

enum { NO_LOSS = -100 };

typedef iso_status column_step(iso_row_tokens *document, const json_t *list, const char *name);

static iso_status apply_labels(iso_row_tokens *document, const json_t *labels, const char *name)
{
    for (size_t i = 0; i < document->ids.count; i++) {
        const json_int_t label = json_integer_value(json_array_get(labels, i));
        if (label != NO_LOSS && label != document->ids.items[i])
            return iso_fail(ISO_INVALID,
                            "\"%s\"[%zu] is %" JSON_INTEGER_FORMAT ", but must be -100 or that place's id, "
                            "%d; labels are not shifted",
                            name, i, label, document->ids.items[i]);
        document->is_target.items[i] &= label != NO_LOSS;
    }
    document->divisible = false;
    return ISO_OK;
}

static iso_status apply_mask(iso_row_tokens *document, const json_t *mask, const char *name)
{
    (void)name;
    for (size_t i = 0; i < document->ids.count; i++)
        document->is_target.items[i] &= json_integer_value(json_array_get(mask, i)) != 0;
    document->divisible = false;
    return ISO_OK;
}

static iso_status remove_padding(iso_row_tokens *document, const json_t *mask, const char *name)
{
    (void)name;
    size_t kept = 0;
    for (size_t i = 0; i < document->ids.count; i++) {
        document->ids.items[kept] = document->ids.items[i];
        document->is_target.items[kept] = document->is_target.items[i];
        kept += json_integer_value(json_array_get(mask, i)) != 0;
    }
    document->ids.count = document->is_target.count = kept;
    return ISO_OK;
}

static iso_status take_ids(iso_row_tokens *document, const json_t *ids, const char *name)
{
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const json_int_t id = json_integer_value(json_array_get(ids, i));
        if (id < 0 || id > INT32_MAX)
            return iso_fail(ISO_INVALID, "\"%s\"[%zu] is %" JSON_INTEGER_FORMAT ", which is no token's id",
                            name, i, id);
        ISO_TRY(iso_push(&document->ids, (int32_t)id));
    }
    document->divisible = true;
    return iso_set_targets(document, 0);
}

static iso_status apply_column(iso_row_tokens *document, json_t *row, const char *name, column_step *step)
{
    json_t *list;
    ISO_TRY(iso_list_column(row, name, &list));
    if (!list)
        return ISO_OK;
    iso_status status = ISO_OK;
    if (step != take_ids && json_array_size(list) != document->ids.count)
        status = iso_fail(ISO_INVALID, "\"%s\" has %zu values and \"input_ids\" has %zu", name,
                          json_array_size(list), document->ids.count);
    for (size_t i = 0; !status && i < json_array_size(list); i++)
        if (!json_is_integer(json_array_get(list, i)))
            status = iso_fail(ISO_INVALID, "\"%s\"[%zu] is not a whole number", name, i);
    if (!status)
        status = step(document, list, name);
    json_decref(list);
    return status;
}

iso_status iso_read_ids_row(const iso_row_context *context, json_t *row, const char *first,
                            const char *second, iso_row_tokens *document)
{
    (void)context, (void)second;
    if (json_array_size(iso_column(row, "seq_lengths")) > 1)
        return iso_fail(ISO_UNSUPPORTED,
                        "\"seq_lengths\" marks a packed row; give each document a row of its own");
    ISO_TRY(apply_column(document, row, first, take_ids));
    ISO_TRY(apply_column(document, row, "labels", apply_labels));
    ISO_TRY(apply_column(document, row, "completion_mask", apply_mask));
    ISO_TRY(apply_column(document, row, "assistant_masks", apply_mask));
    return apply_column(document, row, "attention_mask", remove_padding);
}
