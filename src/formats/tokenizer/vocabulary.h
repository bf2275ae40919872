/* Tokens by id and by spelling. */
#ifndef ISO_TOKENIZER_VOCABULARY_H
#define ISO_TOKENIZER_VOCABULARY_H

#include "base/array.h"
#include "isobit/tokenizer.h"

enum { ISO_NO_TOKEN = -1, ISO_MAX_TOKENS = 1 << 22 };

typedef struct {
    uint32_t start, length; /* in `spellings` */
    bool defined, special;
    bool normalized; /* an added token that is looked for in normalized text */
    bool only_added; /* BPE never gives it */
} iso_token;

/* Starts zeroed. */
typedef struct {
    ISO_ARRAY(iso_token) tokens;
    iso_text spellings; /* each followed by a NUL */
    int32_t *slots;     /* open addressing, at most half full */
    size_t slot_count, used;
} iso_vocabulary;

iso_status iso_vocabulary_add(iso_vocabulary *vocabulary, const char *spelling, size_t length, int64_t id);
int32_t iso_vocabulary_find(const iso_vocabulary *vocabulary, const char *spelling, size_t length);
void iso_vocabulary_free(iso_vocabulary *vocabulary);

static inline bool iso_vocabulary_has(const iso_vocabulary *vocabulary, int64_t id)
{
    return id >= 0 && (size_t)id < vocabulary->tokens.count && vocabulary->tokens.items[id].defined;
}

static inline const char *iso_vocabulary_spelling(const iso_vocabulary *vocabulary, int32_t id)
{
    return vocabulary->spellings.items + vocabulary->tokens.items[id].start;
}

/* The high bits of a product with 2^64 / the golden ratio depend on all bits of the key. */
static inline size_t iso_first_slot(uint64_t key, size_t slot_count)
{
    return (key * 0x9E3779B97F4A7C15U >> 32) & (slot_count - 1);
}

#endif
