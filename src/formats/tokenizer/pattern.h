/* The patterns of tokenizer.json, which are written for Oniguruma, matched by PCRE2. */
#ifndef ISO_TOKENIZER_PATTERN_H
#define ISO_TOKENIZER_PATTERN_H

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "isobit/tokenizer.h"

/* A pattern that can match nothing is refused, so every match moves on. */
iso_status iso_pattern_compile(const char *source, bool literal, pcre2_code **pattern);

/* The first match at or after `from` in valid UTF-8, or an empty span at `length`. */
iso_status iso_pattern_find(const pcre2_code *pattern, pcre2_match_data *work, const char *text,
                            size_t length, size_t from, iso_span *match);

#endif
