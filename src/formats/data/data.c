/* Loads a data set: files are cut into records, records become documents, and documents examples. */
#include "isobit/data.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/digest.h"
#include "base/error.h"
#include "base/file.h"
#include "formats/data/cutter.h"
#include "formats/data/files.h"

/* These bound the memory that loading takes, whatever the size of the files. */
enum { BATCH_BYTES = 4 << 20, BATCH_RECORDS = 8192 };

struct iso_data {
    iso_paths paths;
    iso_store *store;
    iso_data_stats stats;
};

typedef struct {
    iso_row_context context;
    iso_cutter cutter;
    iso_digest *digest;
} loader;

typedef iso_status next_record(iso_reader *reader, iso_record *record);

static iso_status choose_reader(iso_reader *reader, next_record **next)
{
    const iso_data_options *options = reader->options;
    iso_data_format format;
    ISO_TRY(iso_data_format_of(reader->path, options->format, reader->at, reader->end - reader->at, &format));
    if (iso_skip_blanks(reader->at, reader->end) == reader->end)
        return iso_fail(ISO_INVALID, "%s is empty", reader->path);
    if (format != ISO_FORMAT_TEXT && reader->end - reader->at >= 3 && !memcmp(reader->at, "```", 3))
        return iso_fail(ISO_INVALID, "%s:1: the rows are inside a Markdown fence; remove the ``` lines",
                        reader->path);
    if (format == ISO_FORMAT_CSV || format == ISO_FORMAT_TSV) {
        *next = iso_next_csv_row;
        return iso_csv_open(reader, format == ISO_FORMAT_TSV ? '\t' : ',');
    }
    if (format != ISO_FORMAT_TEXT) {
        *next = format == ISO_FORMAT_JSONL && iso_has_row_per_line(reader) ? iso_next_json_line
                                                                           : iso_next_json_value;
        return ISO_OK;
    }
    *next = iso_next_text_piece;
    if (options->text_column || options->prompt_column || options->completion_column ||
        (options->objective && !strcmp(options->objective, "dpo")))
        return iso_fail(ISO_INVALID,
                        "%s is read as plain text, which has no columns; pass --data-format csv or jsonl",
                        reader->path);
    if (!reader->tokenizer)
        return iso_fail(ISO_INVALID, "%s is plain text, and the model has no tokenizer.json", reader->path);
    return ISO_OK;
}

static iso_status fill_batch(iso_reader *reader, next_record *next, iso_batch *batch)
{
    const char *start = reader->at;
    while (reader->at - start < BATCH_BYTES && batch->jobs.count < BATCH_RECORDS) {
        iso_record record = {0};
        ISO_TRY(iso_reserve(&batch->jobs, 1));
        ISO_TRY(next(reader, &record));
        if (!record.bytes)
            break;
        batch->jobs.items[batch->jobs.count++] = (iso_row_job){.record = record};
    }
    return ISO_OK;
}

static iso_status load_batch(loader *load, iso_reader *reader, next_record *next, iso_batch *batch)
{
    /* A fault in the file's layout waits, since a row above it may hold an earlier one. */
    const iso_status layout = fill_batch(reader, next, batch);
    char message[1024];
    snprintf(message, sizeof message, "%s", layout ? iso_error_message() : "");
    ISO_TRY(iso_batch_run(batch));
    return layout ? iso_fail(layout, "%s", message) : iso_cutter_add(&load->cutter, batch);
}

static iso_status load_file(loader *load, const char *path)
{
    iso_mapping file = {0};
    ISO_TRY(iso_map_file(path, &file));
    const char *start = file.data + iso_byte_order_mark(file.data, file.size);
    iso_reader reader = {
        path, start, start, file.data + file.size, 1, load->context.options, load->context.tokenizer};
    next_record *next = NULL;
    iso_status status = choose_reader(&reader, &next);
    iso_batch batch = {.context = &load->context, .path = path, .plain_text = next == iso_next_text_piece};
    const char *hashed = file.data;
    for (bool more = true; more && !status; hashed = reader.at) {
        status = load_batch(load, &reader, next, &batch);
        more = batch.jobs.count;
        iso_batch_clear(&batch);
        if (!status)
            status = iso_digest_add(load->digest, hashed, reader.at - hashed);
        iso_release_pages(hashed, reader.at - hashed);
    }
    free(batch.jobs.items);
    iso_csv_close(&reader);
    iso_unmap_file(&file);
    return status;
}

static iso_status load_files(loader *load, iso_data *data)
{
    const iso_data_options *options = load->context.options;
    ISO_TRY(iso_data_files(options->path, options->split, &data->paths));
    ISO_TRY(iso_store_open(&data->store));
    ISO_TRY(iso_digest_open(&load->digest));
    load->cutter = (iso_cutter){.store = data->store, .stats = &data->stats};
    for (size_t i = 0; i < data->paths.count; i++)
        ISO_TRY(load_file(load, data->paths.items[i]));
    if (!data->stats.rows)
        return iso_fail(ISO_INVALID, "%s has no rows", options->path);
    if (!load->cutter.stored)
        return iso_fail(ISO_INVALID,
                        "%s: nothing to learn, as no row has a target within its first %d tokens (%" PRId64
                        " skipped; the longest has %" PRId64 ")%s",
                        options->path, options->seq_len, data->stats.skipped, data->stats.longest_row,
                        data->stats.longest_row > options->seq_len ? "; raise --seq-len" : "");
    ISO_TRY(iso_digest_finish(load->digest, data->stats.files_sha256));
    return iso_store_finish(data->store, &data->stats);
}

iso_status iso_data_open(const iso_data_options *options, const iso_tokenizer *tokenizer, iso_data **data)
{
    *data = calloc(1, sizeof **data);
    if (!*data)
        return iso_no_memory();
    loader load = {0};
    iso_status status = iso_row_context_open(&load.context, options, tokenizer);
    if (!status)
        status = load_files(&load, *data);
    iso_row_context_close(&load.context);
    iso_cutter_free(&load.cutter);
    iso_digest_close(load.digest);
    if (status) {
        iso_data_close(*data);
        *data = NULL;
    }
    return status;
}

void iso_data_close(iso_data *data)
{
    if (!data)
        return;
    iso_store_close(data->store);
    iso_paths_free(&data->paths);
    free(data);
}

int64_t iso_data_count(const iso_data *data)
{
    return data->stats.examples;
}

iso_example iso_data_example(const iso_data *data, int64_t index)
{
    return iso_store_get(data->store, index);
}

const iso_data_stats *iso_data_statistics(const iso_data *data)
{
    return &data->stats;
}
