#include "formats/data/batch.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/system.h"
#include "formats/json.h"

enum { MAX_THREADS = 64 };

typedef struct {
    iso_batch *batch;
    atomic_size_t next;
} queue;

static iso_status read_piece(const iso_row_context *context, const iso_record *piece,
                             iso_row_tokens *document)
{
    ISO_TRY(iso_encode_text_piece(context->tokenizer, context->encode_flags, piece, &document->ids));
    document->spelled = iso_spells_special(context, piece->bytes, piece->size);
    return iso_set_targets(document, 0);
}

static iso_status check_document(const iso_batch *batch, const iso_ids *ids)
{
    const iso_data_options *options = batch->context->options;
    for (size_t i = 0; options->vocab_size && i < ids->count; i++)
        if (ids->items[i] >= options->vocab_size)
            return iso_fail(ISO_INVALID, "token id %d is outside the model's vocabulary of %d", ids->items[i],
                            options->vocab_size);
    if (batch->plain_text || !options->whole_rows)
        return ISO_OK;
    if (ids->count > (size_t)options->seq_len)
        return iso_fail(ISO_INVALID,
                        "the row has %zu tokens and the limit is %d; shorten it, or raise --seq-len",
                        ids->count, options->seq_len);
    return ids->count ? ISO_OK : iso_fail(ISO_INVALID, "the row has no tokens; remove it");
}

static iso_status run_job(const iso_batch *batch, iso_row_job *job)
{
    iso_record *record = &job->record;
    if (!batch->plain_text && !record->row)
        ISO_TRY(iso_json_parse(record->bytes, record->size, batch->path, record->line, &record->row));
    iso_status status = batch->plain_text ? read_piece(batch->context, record, job->documents)
                                          : iso_row_to_document(batch->context, record->row, job->documents);
    json_decref(record->row);
    record->row = NULL;
    for (int i = 0; !status && i <= job->documents->has_rival; i++)
        status = check_document(batch, &job->documents[i].ids);
    return status ? iso_fail(status, "%s:%" PRId64 ": %s", batch->path, record->line, iso_error_message())
                  : ISO_OK;
}

static void *work(void *argument)
{
    queue *q = argument;
    const size_t count = q->batch->jobs.count;
    for (size_t i; (i = atomic_fetch_add(&q->next, 1)) < count;) {
        iso_row_job *job = &q->batch->jobs.items[i];
        job->status = run_job(q->batch, job);
        if (job->status) {
            job->message = strdup(iso_error_message());
            /* Every earlier job is already taken, and the later ones no longer matter. */
            atomic_store(&q->next, count);
        }
    }
    return NULL;
}

static size_t count_threads(const iso_batch *batch)
{
    const int asked = batch->context->options->threads, wanted = asked > 0 ? asked : iso_host_cores();
    return ISO_MIN((size_t)ISO_MIN(wanted, MAX_THREADS), batch->jobs.count);
}

iso_status iso_batch_run(iso_batch *batch)
{
    queue q = {.batch = batch};
    pthread_t threads[MAX_THREADS];
    const size_t wanted = count_threads(batch);
    size_t started = 0;
    while (started + 1 < wanted && !pthread_create(&threads[started], NULL, work, &q))
        started++;
    work(&q);
    while (started)
        pthread_join(threads[--started], NULL);
    for (size_t i = 0; i < batch->jobs.count; i++) {
        const iso_row_job *job = &batch->jobs.items[i];
        if (job->status)
            return job->message ? iso_fail(job->status, "%s", job->message) : iso_no_memory();
    }
    return ISO_OK;
}

void iso_batch_clear(iso_batch *batch)
{
    for (size_t i = 0; i < batch->jobs.count; i++) {
        iso_row_job *job = &batch->jobs.items[i];
        json_decref(job->record.row);
        for (size_t side = 0; side < ISO_COUNT(job->documents); side++) {
            free(job->documents[side].ids.items);
            free(job->documents[side].is_target.items);
        }
        free(job->message);
    }
    batch->jobs.count = 0;
}
