/* Works out, once, the bytes that each token decodes to. */
#include "formats/tokenizer/internal.h"

#include <string.h>

#include "base/error.h"
#include "formats/json.h"
#include "formats/tokenizer/unicode.h"

/* The decoders that are implemented, in the only order in which a sequence may have them. */
typedef enum { STAGE_NONE, STAGE_SPELLING, STAGE_BYTE_FALLBACK, STAGE_FUSE, STAGE_STRIP } stage;

typedef struct {
    stage reached;
    bool byte_level, byte_fallback;
    const char *replaced, *replacement;
    int leading_spaces;
} decoder_rules;

static stage read_strip(const json_t *description, decoder_rules *rules)
{
    const json_int_t start = json_integer_value(json_object_get(description, "start"));
    rules->leading_spaces += start == 1;
    /* Before Fuse, it would strip every token. */
    const bool implemented = rules->reached == STAGE_FUSE && (start == 0 || start == 1) &&
                             strcmp(iso_json_string(description, "content", ""), " ") == 0 &&
                             json_integer_value(json_object_get(description, "stop")) == 0;
    return implemented ? STAGE_STRIP : STAGE_NONE;
}

static stage read_stage(const json_t *description, decoder_rules *rules)
{
    if (iso_json_has_type(description, "ByteLevel")) {
        rules->byte_level = true;
        return STAGE_SPELLING;
    }
    if (iso_json_has_type(description, "Metaspace")) {
        rules->replaced = iso_json_string(description, "replacement", ISO_METASPACE);
        rules->replacement = " ";
        rules->leading_spaces = iso_metaspace_prepends(description);
        return STAGE_SPELLING;
    }
    if (iso_json_has_type(description, "Replace")) {
        rules->replaced = iso_json_string(json_object_get(description, "pattern"), "String", NULL);
        rules->replacement = iso_json_string(description, "content", "");
        return rules->replaced ? STAGE_SPELLING : STAGE_NONE;
    }
    if (iso_json_has_type(description, "ByteFallback")) {
        rules->byte_fallback = true;
        return STAGE_BYTE_FALLBACK;
    }
    if (iso_json_has_type(description, "Strip"))
        return read_strip(description, rules);
    return iso_json_has_type(description, "Fuse") ? STAGE_FUSE : STAGE_NONE;
}

static iso_status read_rules(const json_t *description, decoder_rules *rules)
{
    if (iso_json_has_type(description, "Sequence")) {
        const json_t *parts = json_object_get(description, "decoders");
        for (size_t i = 0; i < json_array_size(parts); i++)
            ISO_TRY(read_rules(json_array_get(parts, i), rules));
        return ISO_OK;
    }
    const stage next = read_stage(description, rules);
    if (next <= rules->reached)
        return iso_json_refuse_type(description, "use of the decoder");
    rules->reached = next;
    return ISO_OK;
}

static iso_status append_byte_level(iso_text *bytes, const char *spelling, size_t length)
{
    const size_t start = bytes->count;
    ISO_TRY(iso_reserve(bytes, length));
    for (size_t at = 0; at < length; at += iso_character_size(spelling[at])) {
        const int byte = iso_character_to_byte(iso_character_at(spelling + at));
        if (byte < 0) {
            bytes->count = start;
            return iso_extend(bytes, spelling, length);
        }
        bytes->items[bytes->count++] = (char)byte;
    }
    return ISO_OK;
}

static iso_status append_replaced(iso_text *bytes, const char *spelling, size_t length,
                                  const decoder_rules *rules)
{
    const size_t size = rules->replaced ? strlen(rules->replaced) : 0;
    const char *end = spelling + length;
    while (size) {
        const char *found = memmem(spelling, end - spelling, rules->replaced, size);
        if (!found)
            break;
        ISO_TRY(iso_extend(bytes, spelling, found - spelling));
        ISO_TRY(iso_extend(bytes, rules->replacement, strlen(rules->replacement)));
        spelling = found + size;
    }
    return iso_extend(bytes, spelling, end - spelling);
}

/* Such a token stands for its normalized spelling, which may start with a space. */
static iso_status append_normalized(iso_tokenizer *tokenizer, const char *spelling, size_t length,
                                    const decoder_rules *rules)
{
    iso_text text = {0};
    iso_status status = iso_tokenizer_normalize(tokenizer, spelling, length, &text);
    if (!status && text.count)
        status = append_replaced(&tokenizer->decoding.bytes, text.items, text.count, rules);
    free(text.items);
    return status;
}

static iso_status append_token(iso_tokenizer *tokenizer, const decoder_rules *rules, int32_t id)
{
    iso_text *bytes = &tokenizer->decoding.bytes;
    const iso_token *token = &tokenizer->vocabulary.tokens.items[id];
    const char *spelling = iso_vocabulary_spelling(&tokenizer->vocabulary, id);
    if (rules->byte_fallback && strncmp(spelling, "<0x", 3) == 0) {
        const unsigned char byte = strtoul(spelling + 3, NULL, 16);
        if (tokenizer->bpe.byte_tokens[byte] == id)
            return iso_push(bytes, (char)byte);
    }
    /* An added token is plain text, even where all its characters are in the byte alphabet. */
    if (rules->byte_level && !token->only_added)
        return append_byte_level(bytes, spelling, token->length);
    if (token->normalized)
        return append_normalized(tokenizer, spelling, token->length, rules);
    return append_replaced(bytes, spelling, token->length, rules);
}

iso_status iso_tokenizer_read_decoder(iso_tokenizer *tokenizer)
{
    iso_decoding *decoding = &tokenizer->decoding;
    const json_t *description = iso_json_get(tokenizer->document, "decoder");
    decoder_rules rules = {0};
    if (description)
        ISO_TRY(read_rules(description, &rules));
    /* With no decoder, a space goes between tokens. */
    decoding->leading_spaces = description ? rules.leading_spaces : 1;
    for (int32_t id = 0; id < iso_tokenizer_size(tokenizer); id++) {
        if (iso_vocabulary_has(&tokenizer->vocabulary, id)) {
            ISO_TRY(iso_extend(&decoding->bytes, " ", !description));
            ISO_TRY(append_token(tokenizer, &rules, id));
        }
        ISO_TRY(iso_push(&decoding->ends, decoding->bytes.count));
    }
    return ISO_OK;
}

const char *iso_token_bytes(const iso_tokenizer *tokenizer, int32_t id, size_t *length)
{
    const iso_decoding *decoding = &tokenizer->decoding;
    const bool known = iso_vocabulary_has(&tokenizer->vocabulary, id);
    const size_t start = known && id ? decoding->ends.items[id - 1] : 0;
    *length = known ? decoding->ends.items[id] - start : 0;
    return *length ? decoding->bytes.items + start : "";
}
