/* Cutting a file into records, which threads can then tokenize independently. */
#ifndef ISO_FORMATS_DATA_READER_H
#define ISO_FORMATS_DATA_READER_H

#include <jansson.h>

#include "isobit/data.h"

enum { ISO_MAX_ROW_BYTES = 64 << 20 };

/* A row, or a piece of a plain text file. */
typedef struct {
    const char *bytes; /* NULL once the file has no more records */
    size_t size;
    int64_t line;
    json_t *row;      /* a CSV row's cells, which the receiver frees */
    bool first, last; /* where a piece of plain text lies in its file */
} iso_record;

typedef struct iso_csv iso_csv;

typedef struct {
    const char *path;
    const char *start, *at, *end; /* the content after any byte-order mark, and the reader's place in it */
    int64_t line;                 /* of `at` */
    const iso_data_options *options;
    const iso_tokenizer *tokenizer;
    enum { ISO_OUTSIDE_ARRAY, ISO_BEFORE_ELEMENT, ISO_AFTER_ELEMENT } json_place;
    iso_csv *csv;
} iso_reader;

/* Each fills in a zeroed record, and moves the reader past it. */
iso_status iso_next_json_line(iso_reader *reader, iso_record *record);
iso_status iso_next_json_value(iso_reader *reader, iso_record *record);
iso_status iso_next_csv_row(iso_reader *reader, iso_record *record);
iso_status iso_next_text_piece(iso_reader *reader, iso_record *record);

/* False for a file that is named like JSON Lines but holds an array or indented objects. */
bool iso_has_row_per_line(const iso_reader *reader);

/* Finds the separator and reads the header. The reader needs closing after a failure too. */
iso_status iso_csv_open(iso_reader *reader, char likeliest_separator);
void iso_csv_close(iso_reader *reader);

/* Appends the ids that the piece has in an encoding of its whole file. */
iso_status iso_encode_text_piece(const iso_tokenizer *tokenizer, int flags, const iso_record *piece,
                                 iso_ids *ids);

/* Lines end in LF, CRLF or CR. */
const char *iso_line_end(const char *at, const char *end);
const char *iso_next_line(const char *line_end, const char *end);
const char *iso_skip_blanks(const char *at, const char *end);
void iso_reader_advance(iso_reader *reader, const char *to);

/* Fails, with the line, unless the reader's bytes up to `to` are UTF-8 text. Rows also have a size limit. */
iso_status iso_check_text(const iso_reader *reader, const char *to);
iso_status iso_check_row_size(const iso_reader *reader, int64_t line, size_t size);

#endif
