#include "formats/data/cutter.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

static int64_t count_line_breaks(const iso_tokenizer *tokenizer, const iso_example *example)
{
    int64_t count = 0;
    for (int i = 0; i < example->length; i++) {
        size_t length = 0;
        const char *bytes = iso_token_bytes(tokenizer, example->ids[i], &length);
        while (length)
            count += bytes[--length] == '\n';
    }
    return count;
}

static iso_status store_example(iso_cutter *cutter, const iso_batch *batch, size_t first, size_t length)
{
    uint8_t *is_target = cutter->rest.is_target.items + first;
    iso_example example = {
        cutter->rest.ids.items + first, is_target, (int)length, 0, batch->path, cutter->line};
    is_target[0] = 0;
    for (size_t i = 0; i < length; i++)
        example.targets += is_target[i];
    if (batch->plain_text)
        cutter->line += count_line_breaks(batch->context->tokenizer, &example);
    if (!example.targets && !batch->context->options->whole_rows)
        return ISO_OK;
    cutter->stored++;
    return iso_store_add(cutter->store, &example);
}

static iso_status append_tokens(iso_row_tokens *rest, const iso_row_tokens *added, size_t count)
{
    ISO_TRY(iso_reserve(&rest->ids, count + 1));
    ISO_TRY(iso_reserve(&rest->is_target, count + 1));
    for (size_t i = 0; i < count; i++) {
        rest->ids.items[rest->ids.count++] = added->ids.items[i];
        rest->is_target.items[rest->is_target.count++] = added->is_target.items[i];
    }
    rest->spelled |= added->spelled;
    return ISO_OK;
}

/* Stores every full example, and at the row's end the shorter one that is left. */
static iso_status drain(iso_cutter *cutter, const iso_batch *batch, bool row_ends)
{
    iso_row_tokens *rest = &cutter->rest;
    const size_t limit = batch->context->options->seq_len;
    size_t done = 0;
    while (rest->ids.count - done >= (row_ends ? 1 : limit)) {
        const size_t length = ISO_MIN(rest->ids.count - done, limit);
        ISO_TRY(store_example(cutter, batch, done, length));
        done += length;
    }
    rest->is_target.count = rest->ids.count -= done;
    memmove(rest->ids.items, rest->ids.items + done, rest->ids.count * sizeof(int32_t));
    memmove(rest->is_target.items, rest->is_target.items + done, rest->ids.count);
    return ISO_OK;
}

static iso_status add_document(iso_cutter *cutter, const iso_batch *batch, const iso_row_tokens *document,
                               bool row_ends)
{
    const size_t limit = batch->context->options->seq_len;
    const bool divisible = batch->plain_text || document->divisible;
    ISO_TRY(append_tokens(&cutter->rest, document,
                          divisible ? document->ids.count : ISO_MIN(limit, document->ids.count)));
    return drain(cutter, batch, row_ends);
}

static bool keeps_a_target(const iso_row_tokens *document, size_t limit)
{
    const size_t length = ISO_MIN(limit, document->ids.count);
    return length > 1 && memchr(document->is_target.items + 1, true, length - 1);
}

/* Both answers are stored, or neither. */
static iso_status add_pair(iso_cutter *cutter, const iso_batch *batch, const iso_row_tokens answers[2])
{
    const size_t limit = batch->context->options->seq_len;
    if (!keeps_a_target(&answers[0], limit) || !keeps_a_target(&answers[1], limit))
        return ISO_OK;
    cutter->stats->pairs++;
    ISO_TRY(add_document(cutter, batch, &answers[0], true));
    return add_document(cutter, batch, &answers[1], true);
}

static iso_status add_job(iso_cutter *cutter, const iso_batch *batch, const iso_row_job *job)
{
    const iso_row_tokens *document = job->documents;
    const bool row_ends = !batch->plain_text || job->record.last;
    if (cutter->stats->rows && cutter->pairs != document->has_rival)
        return iso_fail(ISO_INVALID,
                        "%s:%" PRId64
                        ": the row %s \"chosen\" and \"rejected\", unlike the rows before it; a "
                        "data set holds either pairs or other rows",
                        batch->path, job->record.line, cutter->pairs ? "lacks one of" : "has");
    cutter->pairs = document->has_rival;
    if (!batch->plain_text || job->record.first) {
        cutter->line = job->record.line;
        cutter->row_tokens = 0;
        cutter->stored_before_row = cutter->stored;
        cutter->rest.spelled = false;
    }
    cutter->row_tokens += (int64_t)ISO_MAX(document[0].ids.count, document[1].ids.count);
    ISO_TRY(cutter->pairs ? add_pair(cutter, batch, document)
                          : add_document(cutter, batch, document, row_ends));
    if (row_ends) {
        iso_data_stats *stats = cutter->stats;
        const int64_t examples = cutter->stored - cutter->stored_before_row;
        stats->rows++;
        stats->skipped += !examples;
        stats->split += examples > 1 && !cutter->pairs;
        stats->truncated += examples && !batch->plain_text && !document->divisible &&
                            cutter->row_tokens > batch->context->options->seq_len;
        stats->spelled += cutter->rest.spelled;
        stats->empty_answers += document->empty_answer;
        stats->plain_prompts += document->plain_prompt;
        stats->longest_row = ISO_MAX(stats->longest_row, cutter->row_tokens);
    }
    return ISO_OK;
}

iso_status iso_cutter_add(iso_cutter *cutter, const iso_batch *batch)
{
    for (size_t i = 0; i < batch->jobs.count; i++)
        ISO_TRY(add_job(cutter, batch, &batch->jobs.items[i]));
    return ISO_OK;
}

void iso_cutter_free(iso_cutter *cutter)
{
    free(cutter->rest.ids.items);
    free(cutter->rest.is_target.items);
}
