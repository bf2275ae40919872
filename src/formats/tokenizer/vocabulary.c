#include "formats/tokenizer/vocabulary.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

/* The slot that holds the spelling's id, or the empty one where it belongs. */
static int32_t *slot_of(const iso_vocabulary *vocabulary, const char *spelling, size_t length)
{
    uint64_t key = length;
    for (size_t i = 0; i < length; i++)
        key = key * 257 + (unsigned char)spelling[i];
    for (size_t at = iso_first_slot(key, vocabulary->slot_count);;
         at = (at + 1) & (vocabulary->slot_count - 1)) {
        const int32_t id = vocabulary->slots[at];
        if (id == ISO_NO_TOKEN || (vocabulary->tokens.items[id].length == length &&
                                   memcmp(iso_vocabulary_spelling(vocabulary, id), spelling, length) == 0))
            return &vocabulary->slots[at];
    }
}

static iso_status grow_slots(iso_vocabulary *vocabulary)
{
    const size_t count = ISO_MAX(4 * vocabulary->slot_count, 1024);
    int32_t *slots = malloc(count * sizeof *slots);
    if (!slots)
        return iso_no_memory();
    memset(slots, ISO_NO_TOKEN, count * sizeof *slots);
    free(vocabulary->slots);
    vocabulary->slots = slots;
    vocabulary->slot_count = count;
    for (int32_t id = 0; (size_t)id < vocabulary->tokens.count; id++)
        if (vocabulary->tokens.items[id].defined)
            *slot_of(vocabulary, iso_vocabulary_spelling(vocabulary, id),
                     vocabulary->tokens.items[id].length) = id;
    return ISO_OK;
}

iso_status iso_vocabulary_add(iso_vocabulary *vocabulary, const char *spelling, size_t length, int64_t id)
{
    const size_t start = vocabulary->spellings.count;
    if (id < 0 || id >= ISO_MAX_TOKENS)
        return iso_fail(ISO_INVALID, "the id %" PRId64 " is not from 0 to %d", id, ISO_MAX_TOKENS - 1);
    if (iso_vocabulary_has(vocabulary, id))
        return iso_fail(ISO_INVALID, "two tokens have the id %" PRId64, id);
    if (start + length >= INT32_MAX)
        return iso_fail(ISO_UNSUPPORTED, "the vocabulary is larger than 2 GiB");
    if (2 * vocabulary->used >= vocabulary->slot_count)
        ISO_TRY(grow_slots(vocabulary));
    while (vocabulary->tokens.count <= (size_t)id)
        ISO_TRY(iso_push(&vocabulary->tokens, (iso_token){0}));
    ISO_TRY(iso_extend(&vocabulary->spellings, spelling, length));
    ISO_TRY(iso_push(&vocabulary->spellings, '\0'));
    vocabulary->tokens.items[id] = (iso_token){start, length, .defined = true};
    *slot_of(vocabulary, spelling, length) = (int32_t)id;
    vocabulary->used++;
    return ISO_OK;
}

int32_t iso_vocabulary_find(const iso_vocabulary *vocabulary, const char *spelling, size_t length)
{
    return vocabulary->slots ? *slot_of(vocabulary, spelling, length) : ISO_NO_TOKEN;
}

void iso_vocabulary_free(iso_vocabulary *vocabulary)
{
    free(vocabulary->tokens.items);
    free(vocabulary->spellings.items);
    free(vocabulary->slots);
}
