/* Byte-pair encoding: a word starts as its characters, and the earliest-listed pair merges first. */
#ifndef ISO_TOKENIZER_BPE_H
#define ISO_TOKENIZER_BPE_H

#include "formats/tokenizer/vocabulary.h"

typedef struct {
    int32_t left, right, merged;
} iso_merge;

/* Starts zeroed. */
typedef struct {
    ISO_ARRAY(iso_merge) merges; /* in order of rank */
    int32_t unknown;
    bool fuse_unknown, byte_fallback, ignore_merges;

    /* iso_bpe_prepare derives the rest. */
    int32_t *ranks; /* by pair, with open addressing */
    size_t slot_count;
    int32_t byte_tokens[256];
    bool can_join[256][256]; /* whether any merge puts a token with that first byte after that last one */
} iso_bpe;

typedef struct {
    int32_t id;
    int32_t previous, next; /* among the symbols being merged */
    size_t offset;          /* in the word */
} iso_symbol;

/* One thread's working memory, which starts zeroed. */
typedef struct {
    ISO_ARRAY(iso_symbol) symbols;
    ISO_ARRAY(uint64_t) queue;
} iso_bpe_work;

iso_status iso_bpe_prepare(iso_bpe *bpe, const iso_vocabulary *vocabulary);

/* Leaves the tokens of a word of valid UTF-8 in `work->symbols`. */
iso_status iso_bpe_encode(const iso_bpe *bpe, const iso_vocabulary *vocabulary, const char *word,
                          size_t length, iso_bpe_work *work);

#endif
