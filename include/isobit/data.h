/* Data sets: files of text, conversations or token ids, turned into the examples that a model sees. */
#ifndef ISOBIT_DATA_H
#define ISOBIT_DATA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "isobit/chat.h"
#include "isobit/status.h"
#include "isobit/tokenizer.h"

typedef enum { ISO_SPLIT_TRAIN, ISO_SPLIT_VALID } iso_split;

/* Only `path` and `seq_len` are required. The strings need not outlive iso_data_open. */
typedef struct {
    const char *path;         /* a file, or a folder with train and perhaps valid files */
    iso_split split;          /* which files of a folder to read; a lone file is read whatever this says */
    const char *format;       /* "text", "jsonl", "json", "csv" or "tsv"; NULL goes by the file's name */
    int seq_len;              /* the most tokens in an example */
    int vocab_size;           /* ids must be below this; 0 checks nothing */
    const char *model_folder; /* where the chat template and the end token are read from */
    const char *text_column;
    const char *prompt_column, *completion_column;
    /* Rows with "chosen" and "rejected" become pairs. "dpo" insists on them, and "sft" reads other columns.
     */
    const char *objective;
    const char *loss_on; /* "answers" (also when NULL), "last-answer" or "all" */
    /* "plain" joins a prompt and a completion that are strings, and "chat" makes them a user's and an
     * assistant's turn. NULL is "plain", except for Alpaca rows when the model has a chat template. */
    const char *prompt_style;
    bool parse_special; /* spellings of special tokens in the data become those tokens */
    iso_chat_options chat;
    /* For scoring: one example a row, with just the row's ids. No end token is added to "text", no row is
     * skipped, and a row longer than seq_len is an error. Plain text is still cut into pieces. */
    bool whole_rows;
    int threads; /* 0 uses every core; the examples do not depend on it */
} iso_data_options;

/* One document. The pointers last until iso_data_close. */
typedef struct {
    const int32_t *ids;
    const uint8_t *is_target; /* 1 where predicting ids[i] carries loss; is_target[0] is always 0 */
    int length;               /* from 1 to seq_len */
    int targets;              /* at least 1, unless whole_rows is set */
    const char *file;
    int64_t line; /* where the row, or the piece of plain text, starts */
} iso_example;

typedef struct {
    int64_t rows; /* a plain text file is one row */
    int64_t examples, tokens, targets;
    int64_t pairs;         /* if above 0, every chosen example is followed by its rejected one */
    int64_t split;         /* documents cut into several examples, which loses nothing */
    int64_t truncated;     /* rows kept without their tokens past seq_len */
    int64_t skipped;       /* rows left out for having no target within seq_len */
    int64_t spelled;       /* rows in which the spelling of a special token stayed text */
    int64_t plain_prompts; /* rows joined as plain text by default, although the model has a chat template */
    int64_t empty_answers; /* rows whose completion or output is an empty string */
    int64_t longest_row;
    int median, p90, p99, longest; /* lengths of the examples */
    char files_sha256[65];         /* of the input's bytes, file after file; in hex */
    char examples_sha256[65];      /* of every example's length, ids and targets */
} iso_data_stats;

typedef struct iso_data iso_data;

enum { ISO_DEFAULT_SEQ_LEN = 1024 };

/* For reading data without opening the model: sets `vocab_size`, and `seq_len` if it is 0, as training would,
 * from any config.json in `model_folder`. */
ISO_API iso_status iso_data_fit_model(iso_data_options *options);

/* Checks and tokenizes every row, so a bad one is reported, with its file and line, before any work starts.
 * A data set without examples is an error. `tokenizer` may be NULL if the rows hold "input_ids". */
ISO_API iso_status iso_data_open(const iso_data_options *options, const iso_tokenizer *tokenizer,
                                 iso_data **data);
ISO_API void iso_data_close(iso_data *data);

/* Whether `path` is a folder with files for ISO_SPLIT_VALID. */
ISO_API bool iso_data_has_valid_split(const char *path);

ISO_API int64_t iso_data_count(const iso_data *data);
/* Takes constant time, and is safe to call from several threads at once. */
ISO_API iso_example iso_data_example(const iso_data *data, int64_t index);
ISO_API const iso_data_stats *iso_data_statistics(const iso_data *data);

#endif
