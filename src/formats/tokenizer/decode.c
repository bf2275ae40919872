/* Ids to text, one at a time. Each longest run of bytes that only starts a character becomes one U+FFFD. */
#include "formats/tokenizer/internal.h"

#include "base/error.h"
#include "formats/tokenizer/stops.h"
#include "formats/tokenizer/unicode.h"

struct iso_decoder {
    const iso_tokenizer *tokenizer;
    bool skip_special;
    int spaces_to_drop;
    char held[4]; /* the start of a character */
    size_t held_count;
    iso_stops stops;
};

static iso_status terminate(iso_text *text)
{
    ISO_TRY(iso_push(text, '\0'));
    text->count--;
    return ISO_OK;
}

/* Whether the held bytes are a character, or can become one. Only a second byte has a narrowed range, and
 * each such range includes 0x80 or 0xBF. */
static bool can_complete(const iso_decoder *decoder)
{
    char low[] = "\x80\x80\x80\x80", high[] = "\xBF\xBF\xBF\xBF";
    for (size_t i = 0; i < decoder->held_count; i++)
        low[i] = high[i] = decoder->held[i];
    const size_t size = iso_character_size(decoder->held[0]);
    return iso_valid_length(low, size) == size || iso_valid_length(high, size) == size;
}

static iso_status replace_held(iso_decoder *decoder, iso_text *text)
{
    decoder->held_count = 0;
    return iso_stops_pass(&decoder->stops, "\xEF\xBF\xBD", 3, text);
}

static iso_status push_byte(iso_decoder *decoder, char byte, iso_text *text)
{
    decoder->held[decoder->held_count++] = byte;
    const size_t count = decoder->held_count;
    if (!can_complete(decoder)) {
        ISO_TRY(replace_held(decoder, text));
        return count > 1 ? push_byte(decoder, byte, text) : ISO_OK;
    }
    if (count < iso_character_size(decoder->held[0]))
        return ISO_OK;
    decoder->held_count = 0;
    return iso_stops_pass(&decoder->stops, decoder->held, count, text);
}

iso_status iso_decoder_push(iso_decoder *decoder, int32_t id, iso_text *text)
{
    if (id < 0)
        return iso_fail(ISO_INVALID, "decode: %d is not a token id", id);
    size_t length;
    const char *bytes = iso_token_bytes(decoder->tokenizer, id, &length);
    if (decoder->skip_special && iso_token_is_special(decoder->tokenizer, id)) {
        if (iso_stops_contain(&decoder->stops, bytes, length)) {
            ISO_TRY(iso_decoder_flush(decoder, text));
            decoder->stops.found = true;
        }
        length = 0;
    }
    for (size_t i = 0; i < length; i++) {
        if (decoder->spaces_to_drop && bytes[i] == ' ') {
            decoder->spaces_to_drop--;
        } else {
            decoder->spaces_to_drop = 0;
            ISO_TRY(push_byte(decoder, bytes[i], text));
        }
    }
    return terminate(text);
}

iso_status iso_decoder_flush(iso_decoder *decoder, iso_text *text)
{
    if (decoder->held_count)
        ISO_TRY(replace_held(decoder, text));
    ISO_TRY(iso_stops_release(&decoder->stops, text));
    return terminate(text);
}

iso_status iso_decoder_add_stop(iso_decoder *decoder, const char *stop, size_t length)
{
    return iso_stops_add(&decoder->stops, stop, length);
}

bool iso_decoder_stopped(const iso_decoder *decoder)
{
    return decoder->stops.found;
}

static iso_status push_all(iso_decoder *decoder, const int32_t *ids, size_t count, iso_text *text)
{
    for (size_t i = 0; i < count; i++)
        ISO_TRY(iso_decoder_push(decoder, ids[i], text));
    return ISO_OK;
}

iso_status iso_decode(const iso_tokenizer *tokenizer, const int32_t *ids, size_t count, iso_text *text)
{
    iso_decoder decoder = {tokenizer, false, tokenizer->decoding.leading_spaces};
    ISO_TRY(push_all(&decoder, ids, count, text));
    return iso_decoder_flush(&decoder, text);
}

iso_status iso_decoder_open(const iso_tokenizer *tokenizer, const int32_t *prompt, size_t prompt_count,
                            bool skip_special, iso_decoder **decoder)
{
    iso_decoder state = {tokenizer, skip_special, tokenizer->decoding.leading_spaces};
    iso_text prompt_text = {0};
    const iso_status status = push_all(&state, prompt, prompt_count, &prompt_text);
    free(prompt_text.items);
    *decoder = NULL;
    ISO_TRY(status);
    *decoder = malloc(sizeof state);
    if (!*decoder)
        return iso_no_memory();
    **decoder = state;
    return ISO_OK;
}

void iso_decoder_close(iso_decoder *decoder)
{
    if (decoder)
        iso_stops_free(&decoder->stops);
    free(decoder);
}
