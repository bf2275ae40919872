/* The tokenizer's parts, and what its files call in each other. */
#ifndef ISO_TOKENIZER_INTERNAL_H
#define ISO_TOKENIZER_INTERNAL_H

#include "formats/tokenizer/bpe.h"
#include "formats/tokenizer/steps.h"

/* What each token decodes to. */
typedef struct {
    iso_text bytes;
    iso_offsets ends;   /* by id */
    int leading_spaces; /* that the encoder put before the text, and decoding takes off */
} iso_decoding;

struct iso_tokenizer {
    json_t *document; /* tokenizer.json without its vocabulary and merges */
    iso_vocabulary vocabulary;
    iso_bpe bpe;
    iso_steps steps;
    iso_added_set raw_tokens, normalized_tokens; /* matched before and after the normalizer */
    iso_ids before, after;                       /* what ISO_ADD_SPECIAL adds */
    iso_decoding decoding;
    int32_t bos, eos;
};

/* Fills in `document`, `vocabulary` and `bpe.merges`. Errors name the file. */
iso_status iso_tokenizer_read_file(iso_tokenizer *tokenizer, const char *path);

/* Fills in `decoding`, once the vocabulary is complete. */
iso_status iso_tokenizer_read_decoder(iso_tokenizer *tokenizer);

/* Appends `text` as the normalizer leaves it. */
iso_status iso_tokenizer_normalize(const iso_tokenizer *tokenizer, const char *text, size_t length,
                                   iso_text *normalized);

#endif
