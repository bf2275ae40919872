#include "formats/tokenizer/added.h"

#include "base/error.h"
#include "formats/tokenizer/unicode.h"

static uint32_t child_of(const iso_added_set *set, uint32_t parent, char byte)
{
    uint32_t node = parent ? set->nodes.items[parent].child : set->roots[(unsigned char)byte];
    while (node && set->nodes.items[node].byte != byte)
        node = set->nodes.items[node].sibling;
    return node;
}

iso_status iso_added_insert(iso_added_set *set, const char *spelling, size_t length, iso_added_token token)
{
    if (!set->nodes.count)
        ISO_TRY(iso_push(&set->nodes, (iso_trie_node){0}));
    uint32_t node = 0;
    for (size_t i = 0; i < length; i++) {
        const uint32_t parent = node;
        node = child_of(set, parent, spelling[i]);
        if (node)
            continue;
        node = set->nodes.count;
        ISO_TRY(iso_push(&set->nodes, (iso_trie_node){.token.id = ISO_NO_TOKEN, .byte = spelling[i]}));
        uint32_t *first = parent ? &set->nodes.items[parent].child : &set->roots[(unsigned char)spelling[i]];
        set->nodes.items[node].sibling = *first;
        *first = node;
    }
    set->nodes.items[node].token = token;
    return ISO_OK;
}

const iso_added_token *iso_added_find(const iso_added_set *set, const char *text, size_t length, size_t from,
                                      iso_span *match)
{
    const iso_added_token *longest = NULL;
    for (size_t begin = from; set->nodes.count && begin < length && !longest; begin++) {
        uint32_t node = 0;
        for (size_t at = begin; at < length; at++) {
            node = child_of(set, node, text[at]);
            if (!node)
                break;
            if (set->nodes.items[node].token.id != ISO_NO_TOKEN) {
                longest = &set->nodes.items[node].token;
                *match = (iso_span){begin, at + 1};
            }
        }
    }
    return longest;
}

static int32_t character_before(const char *text, size_t end)
{
    return iso_character_at(text + iso_character_before(text, end));
}

bool iso_added_fit(const iso_added_token *token, const char *text, size_t length, size_t from,
                   iso_span *match)
{
    if (token->single_word &&
        ((match->begin && iso_is_word_character(character_before(text, match->begin))) ||
         (match->end < length && iso_is_word_character(iso_character_at(text + match->end)))))
        return false;
    while (token->strips_left && match->begin > from && iso_is_space(character_before(text, match->begin)))
        match->begin = iso_character_before(text, match->begin);
    while (token->strips_right && match->end < length && iso_is_space(iso_character_at(text + match->end)))
        match->end += iso_character_size(text[match->end]);
    return true;
}
