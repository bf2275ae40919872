/* Rows that reach the model without a chat template. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "formats/data/row.h"

/* Text that was laid out for a model may spell the BOS token that the tokenizer adds too. */
static iso_status encode(const iso_row_context *context, const char *text, size_t length, iso_ids *ids)
{
    ISO_TRY(iso_encode(context->tokenizer, text, length, ISO_ADD_SPECIAL | context->encode_flags, ids));
    const int32_t bos = iso_tokenizer_bos(context->tokenizer);
    if (context->options->parse_special && ids->count > 1 && ids->items[0] == bos && ids->items[1] == bos)
        memmove(ids->items, ids->items + 1, --ids->count * sizeof(int32_t));
    return ISO_OK;
}

static iso_status add_end_token(const iso_row_context *context, iso_ids *ids)
{
    const int32_t end = iso_tokenizer_eos(context->tokenizer);
    if (end < 0)
        return iso_fail(ISO_INVALID,
                        "the row needs an end token; set \"eos_token\" in the model's tokenizer_config.json");
    return ids->count && ids->items[ids->count - 1] == end ? ISO_OK : iso_push(ids, end);
}

iso_status iso_plain_document(const iso_row_context *context, const iso_text *text, size_t prompt_length,
                              iso_row_tokens *document)
{
    ISO_TRY(encode(context, text->items, text->count, &document->ids));
    document->spelled = iso_spells_special(context, text->items, text->count);
    document->joined_plainly = true;
    /* Tokens can merge across the prompt's end, so the answer starts where the two encodings part. */
    iso_ids prompt = {0};
    const iso_status status = encode(context, text->items, prompt_length, &prompt);
    size_t shared = 0;
    while (shared < ISO_MIN(prompt.count, document->ids.count) &&
           prompt.items[shared] == document->ids.items[shared])
        shared++;
    free(prompt.items);
    ISO_TRY(status);
    ISO_TRY(add_end_token(context, &document->ids));
    return iso_set_targets(document, ISO_MIN(shared, document->ids.count - 1));
}

iso_status iso_read_text_row(const iso_row_context *context, json_t *row, const char *first,
                             const char *second, iso_row_tokens *document)
{
    (void)second;
    iso_text text = {0};
    iso_status status = iso_append_column(row, first, &text);
    if (!status)
        status = encode(context, text.items, text.count, &document->ids);
    /* An empty row gets no end token, so it is skipped and does not teach the model to say nothing. */
    if (!status && text.count && !context->options->whole_rows)
        status = add_end_token(context, &document->ids);
    document->spelled = iso_spells_special(context, text.items, text.count);
    document->divisible = true;
    free(text.items);
    return status ? status : iso_set_targets(document, 0);
}
