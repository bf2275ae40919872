/* Knuth, Morris and Pratt's search, once for each string. */
#include "formats/tokenizer/stops.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "formats/tokenizer/unicode.h"

static size_t advance(const iso_stop *stop, size_t matched, char byte)
{
    while (matched && stop->bytes[matched] != byte)
        matched = stop->borders[matched];
    return matched + (stop->bytes[matched] == byte);
}

iso_status iso_stops_add(iso_stops *stops, const char *bytes, size_t length)
{
    if (stops->strings.count == ISO_MAX_STOPS)
        return iso_fail(ISO_INVALID, "there can be at most %d stop strings", ISO_MAX_STOPS);
    if (!length || length > ISO_MAX_STOP_BYTES)
        return iso_fail(ISO_INVALID, "a stop string must have 1 to %d bytes, not %zu", ISO_MAX_STOP_BYTES,
                        length);
    if (iso_valid_length(bytes, length) != length)
        return iso_fail(ISO_INVALID, "a stop string must be UTF-8 text");
    iso_stop stop = {malloc(length), length, .borders = calloc(length + 1, sizeof *stop.borders)};
    if (!stop.bytes || !stop.borders || iso_push(&stops->strings, stop)) {
        free(stop.bytes);
        free(stop.borders);
        return iso_no_memory();
    }
    memcpy(stop.bytes, bytes, length);
    for (size_t n = 1; n < length; n++)
        stop.borders[n + 1] = (uint16_t)advance(&stop, stop.borders[n], bytes[n]);
    return ISO_OK;
}

void iso_stops_free(iso_stops *stops)
{
    for (size_t i = 0; i < stops->strings.count; i++) {
        free(stops->strings.items[i].bytes);
        free(stops->strings.items[i].borders);
    }
    free(stops->strings.items);
}

bool iso_stops_contain(const iso_stops *stops, const char *bytes, size_t length)
{
    for (size_t i = 0; i < stops->strings.count; i++)
        if (stops->strings.items[i].length == length && !memcmp(stops->strings.items[i].bytes, bytes, length))
            return true;
    return false;
}

static iso_status append_held(const iso_stops *stops, iso_text *text)
{
    if (!stops->strings.count || stops->found)
        return ISO_OK;
    const iso_stop *stop = &stops->strings.items[stops->longest];
    return iso_extend(text, stop->bytes, stop->matched);
}

/* Returns how many of the text's last bytes are, or may become, a stop string. */
static size_t read_byte(iso_stops *stops, char byte)
{
    size_t partial = 0, whole = 0;
    for (size_t i = 0; i < stops->strings.count; i++) {
        iso_stop *stop = &stops->strings.items[i];
        stop->matched = advance(stop, stop->matched, byte);
        if (stop->matched == stop->length)
            whole = ISO_MAX(whole, stop->length);
        if (stop->matched > partial) {
            partial = stop->matched;
            stops->longest = i;
        }
    }
    stops->found = whole;
    return whole ? whole : partial;
}

iso_status iso_stops_pass(iso_stops *stops, const char *piece, size_t length, iso_text *text)
{
    if (!length || stops->found)
        return ISO_OK;
    ISO_TRY(append_held(stops, text));
    size_t read = 0, held = 0;
    while (read < length && !stops->found)
        held = read_byte(stops, piece[read++]);
    ISO_TRY(iso_extend(text, piece, read));
    text->count -= held;
    return ISO_OK;
}

iso_status iso_stops_release(iso_stops *stops, iso_text *text)
{
    ISO_TRY(append_held(stops, text));
    for (size_t i = 0; i < stops->strings.count; i++)
        stops->strings.items[i].matched = 0;
    return ISO_OK;
}
