/* Added tokens, which are cut out of a text by their spelling before BPE sees it. */
#ifndef ISO_TOKENIZER_ADDED_H
#define ISO_TOKENIZER_ADDED_H

#include "formats/tokenizer/vocabulary.h"

typedef struct {
    int32_t id;
    bool single_word, strips_left, strips_right;
} iso_added_token;

typedef struct {
    iso_added_token token;   /* with the id ISO_NO_TOKEN where no spelling ends */
    uint32_t child, sibling; /* 0 for none */
    char byte;
} iso_trie_node;

/* Starts zeroed; the owner frees `nodes.items`. */
typedef struct {
    ISO_ARRAY(iso_trie_node) nodes;
    uint32_t roots[256];
} iso_added_set;

iso_status iso_added_insert(iso_added_set *set, const char *spelling, size_t length, iso_added_token token);

/* The longest of the leftmost spellings at or after `from`, or NULL. */
const iso_added_token *iso_added_find(const iso_added_set *set, const char *text, size_t length, size_t from,
                                      iso_span *match);

/* Widens a match over the spaces that its token swallows. False if the token does not count at this place. */
bool iso_added_fit(const iso_added_token *token, const char *text, size_t length, size_t from,
                   iso_span *match);

#endif
