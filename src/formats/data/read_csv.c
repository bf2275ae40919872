/* CSV and TSV rows, through libcsv, as objects keyed by the header's names. */
#include <csv.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/error.h"
#include "formats/data/reader.h"
#include "formats/data/row.h"

/* How much, in titles and notes, may stand above the header. */
enum { MAX_TITLE_ROWS = 16, MAX_TITLE_BYTES = 1 << 16 };

struct iso_csv {
    struct csv_parser parser;
    json_t *header, *cells;
    int64_t line; /* where `cells` starts */
    bool complete, out_of_memory;
};

static void on_cell(void *text, size_t length, void *context)
{
    iso_csv *csv = context;
    csv->out_of_memory |=
        json_array_append_new(csv->cells, json_stringn_nocheck(length ? text : "", length)) != 0;
}

static void on_row_end(int terminator, void *context)
{
    (void)terminator;
    ((iso_csv *)context)->complete = true;
}

static int is_never_space(unsigned char c)
{
    (void)c;
    return 0;
}

/* Spaces are data, as a completion often starts with one, unless the header has one after every separator. */
static void choose_trimming(const iso_reader *reader, char separator)
{
    const char *at = iso_skip_blanks(reader->at, reader->end), *end = iso_line_end(at, reader->end);
    bool padded = memchr(at, separator, end - at);
    for (; at + 1 < end; at++)
        padded &= *at != separator || at[1] == ' ';
    csv_set_space_func(&reader->csv->parser, padded ? NULL : is_never_space);
}

static iso_status feed(const iso_reader *reader, const char *at, size_t size)
{
    iso_csv *csv = reader->csv;
    for (const char *end = at + size; at < end;) {
        /* libcsv grows its buffer by a fixed step, which would take quadratic time on a long cell. */
        csv_set_blk_size(&csv->parser, csv_get_buffer_size(&csv->parser) + size + 1);
        at += csv_parse(&csv->parser, at, end - at, on_cell, on_row_end, csv);
        if (at == end)
            break;
        if (csv_error(&csv->parser) != CSV_EPARSE)
            return iso_no_memory();
        if (csv->parser.quoted)
            return iso_fail(ISO_INVALID,
                            "%s:%" PRId64 ": text follows the closing quote of a cell; write a quote "
                            "inside a quoted cell as \"\"",
                            reader->path, csv->line);
        /* A quote inside an unquoted cell, as in 5" disk, can only be text. */
        csv_set_opts(&csv->parser, 0);
        at += csv_parse(&csv->parser, at, 1, on_cell, on_row_end, csv);
        csv_set_opts(&csv->parser, CSV_STRICT);
    }
    return csv->out_of_memory ? iso_no_memory() : ISO_OK;
}

static bool is_blank_cell(const json_t *cell)
{
    const char *text = json_string_value(cell), *end = text + json_string_length(cell);
    return iso_skip_blanks(text, end) == end;
}

static bool is_blank_from(const json_t *cells, size_t first)
{
    for (size_t i = first; i < json_array_size(cells); i++)
        if (!is_blank_cell(json_array_get(cells, i)))
            return false;
    return true;
}

/* Reads the next row that is not blank into `cells`, which is left empty at the file's end. */
static iso_status read_cells(iso_reader *reader)
{
    iso_csv *csv = reader->csv;
    const char *row_start = reader->at;
    json_array_clear(csv->cells);
    csv->line = reader->line;
    while (reader->at < reader->end) {
        const char *end =
            iso_line_end(reader->at, reader->at + ISO_MIN(reader->end - reader->at, ISO_MAX_ROW_BYTES + 1));
        const bool empty_row = end == row_start;
        ISO_TRY(iso_check_row_size(reader, csv->line, end - row_start));
        ISO_TRY(iso_check_text(reader, end));
        csv->complete = empty_row;
        ISO_TRY(feed(reader, reader->at, end - reader->at));
        ISO_TRY(feed(reader, "\n", 1));
        iso_reader_advance(reader, iso_next_line(end, reader->end));
        if (!csv->complete)
            continue;
        if (!is_blank_from(csv->cells, 0))
            return ISO_OK;
        json_array_clear(csv->cells);
        row_start = reader->at;
        csv->line = reader->line;
    }
    if (reader->at == row_start)
        return ISO_OK;
    return iso_fail(ISO_INVALID, "%s:%" PRId64 ": a quote opens a cell and none closes it", reader->path,
                    csv->line);
}

/* NULL if memory runs out. Columns without a name, such as a data frame's index, are left out. */
static json_t *name_cells(const json_t *names, const json_t *cells)
{
    json_t *row = json_object();
    for (size_t i = 0; row && i < ISO_MIN(json_array_size(names), json_array_size(cells)); i++) {
        const json_t *name = json_array_get(names, i);
        if (!is_blank_cell(name) &&
            json_object_set_nocheck(row, json_string_value(name), json_array_get(cells, i))) {
            json_decref(row);
            return NULL;
        }
    }
    return row;
}

static size_t count_names(const json_t *cells)
{
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(cells); i++)
        count += !is_blank_cell(json_array_get(cells, i));
    return count;
}

/* Reads from the top, up to the first of `rows` rows that names the columns of a known kind of row. */
static iso_status seek_header(iso_reader *reader, char separator, int rows)
{
    iso_csv *csv = reader->csv;
    csv_free(&csv->parser);
    csv_init(&csv->parser, CSV_STRICT);
    csv_set_delim(&csv->parser, separator);
    reader->at = reader->start;
    reader->line = 1;
    iso_status status = ISO_INVALID;
    size_t widest_title = 0;
    for (int i = 0; i < rows && status; i++) {
        choose_trimming(reader, separator);
        ISO_TRY(read_cells(reader));
        json_t *names = name_cells(csv->cells, csv->cells);
        if (!names)
            return iso_no_memory();
        status = iso_check_columns(reader->options, names);
        if (!status && json_object_size(names) != count_names(csv->cells))
            status = iso_fail(ISO_INVALID, "two columns have the same name; rename one");
        /* Below a row as wide as itself, a cell that reads "text" is data, not a column's name. */
        if (!status && widest_title > 1 && widest_title >= json_object_size(names))
            status = iso_fail(ISO_INVALID, "this is not the header");
        widest_title = ISO_MAX(widest_title, count_names(csv->cells));
        json_decref(names);
    }
    return status ? iso_fail(status, "%s:%" PRId64 ": %s", reader->path, csv->line, iso_error_message())
                  : ISO_OK;
}

/* The separator that shows a header nearest to the top. Without one, the likeliest makes the best message. */
static char find_separator(const iso_reader *reader, char likeliest, int *rows)
{
    const char separators[] = {likeliest, ',', ';', '\t', '|'};
    iso_reader top = *reader;
    top.end = top.start + ISO_MIN(top.end - top.start, MAX_TITLE_BYTES);
    for (*rows = 1; *rows <= MAX_TITLE_ROWS + 1; ++*rows)
        for (size_t i = 0; i < ISO_COUNT(separators); i++)
            if (!seek_header(&top, separators[i], *rows))
                return separators[i];
    *rows = 1;
    return likeliest;
}

iso_status iso_csv_open(iso_reader *reader, char likeliest_separator)
{
    iso_csv *csv = reader->csv = calloc(1, sizeof *csv);
    if (!csv || !(csv->cells = json_array()))
        return iso_no_memory();
    int rows;
    const char separator = find_separator(reader, likeliest_separator, &rows);
    ISO_TRY(seek_header(reader, separator, rows));
    csv->header = json_copy(csv->cells);
    return csv->header ? ISO_OK : iso_no_memory();
}

void iso_csv_close(iso_reader *reader)
{
    if (!reader->csv)
        return;
    csv_free(&reader->csv->parser);
    json_decref(reader->csv->header);
    json_decref(reader->csv->cells);
    free(reader->csv);
}

iso_status iso_next_csv_row(iso_reader *reader, iso_record *record)
{
    iso_csv *csv = reader->csv;
    const char *start = reader->at;
    /* Files that were joined end to end repeat their header. */
    do
        ISO_TRY(read_cells(reader));
    while (json_equal(csv->cells, csv->header));
    const size_t count = json_array_size(csv->cells), expected = json_array_size(csv->header);
    if (!count)
        return ISO_OK;
    if (!is_blank_from(csv->cells, expected) || !is_blank_from(csv->header, count))
        return iso_fail(ISO_INVALID,
                        "%s:%" PRId64 ": the header has %zu cells and the row has %zu; a cell that holds "
                        "the separator or a line break needs quotes",
                        reader->path, csv->line, expected, count);
    *record = (iso_record){.bytes = start, .size = reader->at - start, .line = csv->line};
    record->row = name_cells(csv->header, csv->cells);
    return record->row ? ISO_OK : iso_no_memory();
}
