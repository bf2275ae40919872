#include "formats/tokenizer/bpe.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "formats/tokenizer/unicode.h"

enum { NONE = -1 };

static int32_t *rank_slot(const iso_bpe *bpe, int32_t left, int32_t right)
{
    const uint64_t key = (uint64_t)left * ISO_MAX_TOKENS + right;
    for (size_t at = iso_first_slot(key, bpe->slot_count);; at = (at + 1) & (bpe->slot_count - 1)) {
        const int32_t rank = bpe->ranks[at];
        if (rank == NONE || (bpe->merges.items[rank].left == left && bpe->merges.items[rank].right == right))
            return &bpe->ranks[at];
    }
}

static unsigned char first_byte(const iso_vocabulary *vocabulary, int32_t id)
{
    return *iso_vocabulary_spelling(vocabulary, id);
}

static unsigned char last_byte(const iso_vocabulary *vocabulary, int32_t id)
{
    const uint32_t length = vocabulary->tokens.items[id].length;
    return iso_vocabulary_spelling(vocabulary, id)[length ? length - 1 : 0];
}

iso_status iso_bpe_prepare(iso_bpe *bpe, const iso_vocabulary *vocabulary)
{
    for (bpe->slot_count = 1; bpe->slot_count <= 3 * bpe->merges.count;)
        bpe->slot_count *= 2;
    bpe->ranks = malloc(bpe->slot_count * sizeof *bpe->ranks);
    if (!bpe->ranks)
        return iso_no_memory();
    memset(bpe->ranks, NONE, bpe->slot_count * sizeof *bpe->ranks);
    for (size_t rank = 0; rank < bpe->merges.count; rank++) {
        const iso_merge merge = bpe->merges.items[rank];
        /* Text that spells a special token and is not read as one must not become one by merging. */
        if (vocabulary->tokens.items[merge.merged].special)
            continue;
        *rank_slot(bpe, merge.left, merge.right) = (int32_t)rank;
        bpe->can_join[last_byte(vocabulary, merge.left)][first_byte(vocabulary, merge.right)] = true;
    }
    for (unsigned byte = 0; byte < ISO_COUNT(bpe->byte_tokens); byte++) {
        char spelling[sizeof "<0xFF>"];
        snprintf(spelling, sizeof spelling, "<0x%02X>", byte);
        bpe->byte_tokens[byte] = iso_vocabulary_find(vocabulary, spelling, sizeof spelling - 1);
    }
    return ISO_OK;
}

/* The queue is a binary heap of (rank, position), so the leftmost of the best pairs comes out first. */
static iso_status offer_pair(const iso_bpe *bpe, iso_bpe_work *work, const iso_symbol *symbols, int32_t left)
{
    if (left == NONE || symbols[left].next == NONE)
        return ISO_OK;
    const int32_t rank = *rank_slot(bpe, symbols[left].id, symbols[symbols[left].next].id);
    if (rank == NONE)
        return ISO_OK;
    const uint64_t entry = (uint64_t)rank << 32 | left;
    ISO_TRY(iso_push(&work->queue, entry));
    uint64_t *heap = work->queue.items;
    size_t at = work->queue.count - 1;
    for (; at && heap[(at - 1) / 2] > entry; at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = entry;
    return ISO_OK;
}

static uint64_t take_best_pair(iso_bpe_work *work)
{
    uint64_t *heap = work->queue.items;
    const size_t count = --work->queue.count;
    const uint64_t best = heap[0], moved = heap[count];
    size_t at = 0;
    for (size_t child = 1; child < count; at = child, child = 2 * child + 1) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (moved <= heap[child])
            break;
        heap[at] = heap[child];
    }
    heap[at] = moved;
    return best;
}

/* Merges the symbols from `first` to the last, and closes the gaps that this leaves. */
static iso_status merge_from(const iso_bpe *bpe, iso_bpe_work *work, size_t first)
{
    if (work->symbols.count - first < 2)
        return ISO_OK;
    if (work->symbols.count - first > INT32_MAX)
        return iso_fail(ISO_UNSUPPORTED, "the text has a word of more than 2^31 characters");
    iso_symbol *symbols = work->symbols.items + first;
    const int32_t count = (int32_t)(work->symbols.count - first);
    for (int32_t i = 0; i < count; i++) {
        symbols[i].previous = i - 1;
        symbols[i].next = i + 1 < count ? i + 1 : NONE;
        ISO_TRY(offer_pair(bpe, work, symbols, i));
    }
    while (work->queue.count) {
        const uint64_t entry = take_best_pair(work);
        const iso_merge merge = bpe->merges.items[entry >> 32];
        const int32_t left = (int32_t)(entry & UINT32_MAX), right = symbols[left].next;
        if (symbols[left].id != merge.left || right == NONE || symbols[right].id != merge.right)
            continue;
        symbols[left].id = merge.merged;
        symbols[right].id = ISO_NO_TOKEN;
        symbols[left].next = symbols[right].next;
        if (symbols[left].next != NONE)
            symbols[symbols[left].next].previous = left;
        ISO_TRY(offer_pair(bpe, work, symbols, symbols[left].previous));
        ISO_TRY(offer_pair(bpe, work, symbols, left));
    }
    work->symbols.count = first;
    for (int32_t i = 0; i != NONE; i = symbols[i].next)
        work->symbols.items[work->symbols.count++] = symbols[i];
    return ISO_OK;
}

typedef struct {
    const iso_bpe *bpe;
    const iso_vocabulary *vocabulary;
    iso_bpe_work *work;
    size_t settled; /* symbols before this one are final */
} word_state;

/* A SentencePiece tokenizer takes a whole document as one word. Merging up to each place that no merge can
 * cross gives the same tokens, and keeps the queue short. */
static iso_status add_symbol(word_state *word, int32_t id, size_t offset)
{
    iso_bpe_work *work = word->work;
    const size_t count = work->symbols.count;
    if (count && !word->bpe->can_join[last_byte(word->vocabulary, work->symbols.items[count - 1].id)]
                                     [first_byte(word->vocabulary, id)]) {
        ISO_TRY(merge_from(word->bpe, work, word->settled));
        word->settled = work->symbols.count;
    }
    return iso_push(&work->symbols, (iso_symbol){.id = id, .offset = offset});
}

static int32_t find_in_model(const iso_vocabulary *vocabulary, const char *text, size_t length)
{
    const int32_t id = iso_vocabulary_find(vocabulary, text, length);
    return id == ISO_NO_TOKEN || vocabulary->tokens.items[id].only_added ? ISO_NO_TOKEN : id;
}

static bool has_byte_tokens(const iso_bpe *bpe, const char *text, size_t length)
{
    bool all = bpe->byte_fallback;
    for (size_t i = 0; i < length; i++)
        all &= bpe->byte_tokens[(unsigned char)text[i]] != ISO_NO_TOKEN;
    return all;
}

iso_status iso_bpe_encode(const iso_bpe *bpe, const iso_vocabulary *vocabulary, const char *word,
                          size_t length, iso_bpe_work *work)
{
    word_state state = {bpe, vocabulary, work};
    work->symbols.count = 0;
    const int32_t whole = bpe->ignore_merges ? find_in_model(vocabulary, word, length) : ISO_NO_TOKEN;
    if (whole != ISO_NO_TOKEN && !vocabulary->tokens.items[whole].special)
        return add_symbol(&state, whole, 0);
    size_t unknown_end = SIZE_MAX;
    for (size_t at = 0, size; at < length; at += size) {
        size = iso_character_size(word[at]);
        const int32_t id = find_in_model(vocabulary, word + at, size);
        if (id != ISO_NO_TOKEN) {
            ISO_TRY(add_symbol(&state, id, at));
        } else if (has_byte_tokens(bpe, word + at, size)) {
            for (size_t i = at; i < at + size; i++)
                ISO_TRY(add_symbol(&state, bpe->byte_tokens[(unsigned char)word[i]], i));
        } else if (bpe->unknown != ISO_NO_TOKEN) {
            if (!bpe->fuse_unknown || unknown_end != at)
                ISO_TRY(add_symbol(&state, bpe->unknown, at));
            unknown_end = at + size;
        }
    }
    return merge_from(bpe, work, state.settled);
}
