/* Text to token ids and back, as the model's tokenizer.json defines them. */
#ifndef ISOBIT_TOKENIZER_H
#define ISOBIT_TOKENIZER_H

#include <stddef.h>
#include <stdint.h>

#include "isobit/status.h"

/* Growable results. Start them zeroed, and free() `items`. Calls append. */
typedef struct {
    int32_t *items;
    size_t count, capacity;
} iso_ids;

typedef struct {
    char *items;
    size_t count, capacity;
} iso_text;

typedef struct iso_tokenizer iso_tokenizer;

enum {
    ISO_ADD_SPECIAL = 1,   /* add what the tokenizer puts around a text, such as a BOS token */
    ISO_PARSE_SPECIAL = 2, /* read the spellings of special tokens as those tokens, not as text */
};

ISO_API iso_status iso_tokenizer_open(const char *folder, iso_tokenizer **tokenizer);
ISO_API void iso_tokenizer_close(iso_tokenizer *tokenizer);

/* Safe to call from several threads at once. */
ISO_API iso_status iso_encode(const iso_tokenizer *tokenizer, const char *text, size_t length, int flags,
                              iso_ids *ids);

/* Appends valid UTF-8, followed by a NUL that `count` leaves out. */
ISO_API iso_status iso_decode(const iso_tokenizer *tokenizer, const int32_t *ids, size_t count,
                              iso_text *text);

#endif
