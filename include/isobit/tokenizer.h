/* Text to token ids and back, as the model's tokenizer.json defines them. */
#ifndef ISOBIT_TOKENIZER_H
#define ISOBIT_TOKENIZER_H

#include <stdbool.h>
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

/* Bytes `begin` up to `end` of a text. */
typedef struct {
    size_t begin, end;
} iso_span;

typedef struct {
    size_t *items;
    size_t count, capacity;
} iso_offsets;

/* Like iso_encode, except that a special token's spelling stays text if it overlaps one of the `literal`
 * spans, which are in order and apart. The spans change nothing else: tokens may cross their edges.
 * `offsets`, if not NULL, receives for each id the byte of `text` at which its token starts. Offsets never
 * decrease; tokens that ISO_ADD_SPECIAL adds are at 0 and at `length`. */
ISO_API iso_status iso_encode_spans(const iso_tokenizer *tokenizer, const char *text, size_t length,
                                    int flags, const iso_span *literal, size_t literal_count, iso_ids *ids,
                                    iso_offsets *offsets);

/* Appends valid UTF-8, followed by a NUL that `count` leaves out. */
ISO_API iso_status iso_decode(const iso_tokenizer *tokenizer, const int32_t *ids, size_t count,
                              iso_text *text);

/* Turns generated ids into text as they come. The pieces join to what the ids add to the prompt's text. */
typedef struct iso_decoder iso_decoder;

/* With `skip_special`, special tokens give no text. The prompt may be empty. */
ISO_API iso_status iso_decoder_open(const iso_tokenizer *tokenizer, const int32_t *prompt,
                                    size_t prompt_count, bool skip_special, iso_decoder **decoder);
ISO_API void iso_decoder_close(iso_decoder *decoder);

/* Appends, like iso_decode, the whole characters that `id` completes, and holds back a partial one. */
ISO_API iso_status iso_decoder_push(iso_decoder *decoder, int32_t id, iso_text *text);

/* Appends what is held back, with U+FFFD for a character that was left unfinished. */
ISO_API iso_status iso_decoder_flush(iso_decoder *decoder, iso_text *text);

enum { ISO_MAX_STOPS = 64, ISO_MAX_STOP_BYTES = 1024 };

/* Ends the new text before the first stop string that it completes, or the longest of several that end
 * together. Text that may begin one is held back. A skipped special token stops the text if it spells one. */
ISO_API iso_status iso_decoder_add_stop(iso_decoder *decoder, const char *stop, size_t length);

/* Whether a stop string was met. Later ids give no text. */
ISO_API bool iso_decoder_stopped(const iso_decoder *decoder);

/* One more than the largest id. A model may have more rows; their ids decode to nothing. */
ISO_API int32_t iso_tokenizer_size(const iso_tokenizer *tokenizer);

/* The ids of the tokens that tokenizer_config.json names, or -1. */
ISO_API int32_t iso_tokenizer_bos(const iso_tokenizer *tokenizer);
ISO_API int32_t iso_tokenizer_eos(const iso_tokenizer *tokenizer);

/* A token's id from its spelling in tokenizer.json, or -1, and the spelling from the id, or NULL. */
ISO_API int32_t iso_token_id(const iso_tokenizer *tokenizer, const char *spelling);
ISO_API const char *iso_token_spelling(const iso_tokenizer *tokenizer, int32_t id);
ISO_API bool iso_token_is_special(const iso_tokenizer *tokenizer, int32_t id);

/* The bytes that a token stands for inside a text, which may be part of a character. */
ISO_API const char *iso_token_bytes(const iso_tokenizer *tokenizer, int32_t id, size_t *length);

#endif
