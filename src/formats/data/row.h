/* From one row, whatever its columns, to the tokens that the model sees. */
#ifndef ISO_FORMATS_DATA_ROW_H
#define ISO_FORMATS_DATA_ROW_H

#include <jansson.h>

#include "base/array.h"
#include "formats/template/conversation.h"
#include "isobit/data.h"

/* Starts zeroed. */
typedef struct {
    iso_ids ids;
    iso_flags is_target; /* one for each id */
    bool divisible;      /* a long one is cut into several examples, not truncated */
    bool spelled;        /* its text holds the spelling of a special token */
    bool empty_answer;
    bool has_rival;      /* it is a chosen answer, and the next document is the rejected one */
    bool joined_plainly; /* all that follows its prompt is a target */
    bool plain_prompt;   /* it was joined as plain text by default, although there is a template */
} iso_row_tokens;

typedef enum { ISO_LOSS_ANSWERS, ISO_LOSS_LAST_ANSWER, ISO_LOSS_ALL } iso_loss_on;
typedef enum { ISO_STYLE_DEFAULT, ISO_STYLE_PLAIN, ISO_STYLE_CHAT } iso_prompt_style;

/* What all rows of a data set share. Threads only read it. */
typedef struct {
    const iso_data_options *options;
    const iso_tokenizer *tokenizer;
    iso_chat *chat;
    iso_loss_on loss_on;
    iso_prompt_style style;
    int encode_flags;
    ISO_ARRAY(const char *) specials; /* the spellings of the special tokens */
    bool starts_special[256];
} iso_row_context;

/* The context needs closing after a failure too. */
iso_status iso_row_context_open(iso_row_context *context, const iso_data_options *options,
                                const iso_tokenizer *tokenizer);
void iso_row_context_close(iso_row_context *context);

/* The messages of these calls leave out the file and line. */
iso_status iso_check_columns(const iso_data_options *options, json_t *row);
/* May change the row. Only a pair fills the second document. */
iso_status iso_row_to_document(const iso_row_context *context, json_t *row, iso_row_tokens document[2]);

/* ---- Shared by the kinds of row ---- */

/* A column that is not null, whatever the case of its name and the spaces around it. */
json_t *iso_column(json_t *row, const char *name);

/* A new reference to an array, which a CSV file holds as JSON text. Gives NULL for an absent column. */
iso_status iso_list_column(json_t *row, const char *name, json_t **list);

/* Appends a column that holds a string or a whole number. An absent column adds nothing. */
iso_status iso_append_column(json_t *row, const char *name, iso_text *text);

bool iso_spells_special(const iso_row_context *context, const char *text, size_t length);

/* Gives every id a flag, which is set from `first_target` on. */
iso_status iso_set_targets(iso_row_tokens *document, size_t first_target);

/* Encodes `text` and the end token, with loss on what follows its first `prompt_length` bytes. */
iso_status iso_plain_document(const iso_row_context *context, const iso_text *text, size_t prompt_length,
                              iso_row_tokens *document);

/* A kind of row reads the columns that identify it, `first` and perhaps `second`, and any optional ones. */
typedef iso_status iso_row_reader(const iso_row_context *context, json_t *row, const char *first,
                                  const char *second, iso_row_tokens *document);

iso_row_reader iso_read_ids_row, iso_read_text_row, iso_read_completion_row, iso_read_messages_row,
    iso_read_alpaca_row, iso_read_pair_row;

#endif
