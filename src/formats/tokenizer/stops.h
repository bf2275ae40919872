/* Finds stop strings in a text that comes piece by piece, in time linear in its length. */
#ifndef ISO_TOKENIZER_STOPS_H
#define ISO_TOKENIZER_STOPS_H

#include "base/array.h"
#include "isobit/tokenizer.h"

typedef struct {
    char *bytes;
    size_t length;
    size_t matched;    /* the text so far ends with this many of the bytes */
    uint16_t *borders; /* [n]: the longest proper prefix of the first n bytes that also ends them */
} iso_stop;

/* Starts zeroed. */
typedef struct {
    ISO_ARRAY(iso_stop) strings;
    size_t longest; /* the string that is matched furthest, whose start is thus the text held back */
    bool found;
} iso_stops;

iso_status iso_stops_add(iso_stops *stops, const char *bytes, size_t length);
void iso_stops_free(iso_stops *stops);

bool iso_stops_contain(const iso_stops *stops, const char *bytes, size_t length);

/* Appends what of a piece, and of the text held back before it, can no longer be part of a stop string. */
iso_status iso_stops_pass(iso_stops *stops, const char *piece, size_t length, iso_text *text);

/* Appends the text that is held back. */
iso_status iso_stops_release(iso_stops *stops, iso_text *text);

#endif
