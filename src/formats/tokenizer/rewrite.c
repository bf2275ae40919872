/* The steps that change a piece's text, each noting where the new bytes come from. */
#include "formats/tokenizer/steps.h"

#include <string.h>
#include <utf8proc.h>

#include "base/error.h"
#include "formats/tokenizer/unicode.h"

/* Putting a letter's marks in order takes time in the square of their number. */
enum { MAX_CLUSTER = 1024 };

/* Writes text that stands for what is at `at` in the source. */
static iso_status put(iso_draft *draft, const char *text, size_t length, iso_piece source, size_t at)
{
    for (size_t i = 0; draft->keeps_origins && i < length; i++)
        ISO_TRY(iso_push(&draft->origins, iso_origin(source, at)));
    return iso_extend(&draft->text, text, length);
}

static iso_status keep(iso_draft *draft, iso_piece source, size_t begin, size_t end)
{
    for (size_t at = begin; draft->keeps_origins && at < end; at++)
        ISO_TRY(iso_push(&draft->origins, iso_origin(source, at)));
    return iso_extend(&draft->text, source.text + begin, end - begin);
}

static iso_status put_character(iso_draft *draft, int32_t character, iso_piece source, size_t at)
{
    uint8_t bytes[4];
    const size_t length = utf8proc_encode_char(character, bytes);
    return put(draft, (const char *)bytes, length, source, at);
}

/* Whether normalizing can move this character, or join it to the one before. */
static bool attaches(const char *text, int form)
{
    if (iso_character_size(*text) == 1)
        return false;
    int32_t first = 0;
    int boundary = 0;
    utf8proc_decompose_char(iso_character_at(text), &first, 1, form, &boundary);
    const bool hangul_vowel_or_final = first >= 0x1160 && first <= 0x11FF;
    return hangul_vowel_or_final || iso_is_mark(first);
}

static iso_status normalize_cluster(int form, iso_piece source, size_t begin, size_t end, iso_draft *draft)
{
    int32_t characters[MAX_CLUSTER + 1];
    const char *text = source.text + begin;
    const utf8proc_ssize_t count = utf8proc_decompose((const uint8_t *)text, (utf8proc_ssize_t)(end - begin),
                                                      characters, MAX_CLUSTER, form);
    if (count < 0 || count > MAX_CLUSTER)
        return iso_fail(ISO_UNSUPPORTED, "the text has more than %d combining marks in a row",
                        MAX_CLUSTER - 1);
    const size_t length = utf8proc_reencode(characters, count, form);
    if (length == end - begin && memcmp(characters, text, length) == 0)
        return keep(draft, source, begin, end);
    return put(draft, (const char *)characters, length, source, begin);
}

static iso_status normalize(int form, iso_piece source, iso_draft *draft)
{
    size_t written = 0;
    for (size_t begin = 0, end; begin < source.length; begin = end) {
        end = begin + iso_character_size(source.text[begin]);
        while (end < source.length && attaches(source.text + end, form))
            end += iso_character_size(source.text[end]);
        if (end - begin > 1) {
            ISO_TRY(keep(draft, source, written, begin));
            ISO_TRY(normalize_cluster(form, source, begin, end, draft));
            written = end;
        }
    }
    return keep(draft, source, written, source.length);
}

static iso_status lowercase(iso_piece source, iso_draft *draft)
{
    enum { CAPITAL_I_WITH_DOT = 0x130, DOT_ABOVE = 0x307 };
    for (size_t at = 0; at < source.length; at += iso_character_size(source.text[at])) {
        const int32_t character = iso_character_at(source.text + at);
        ISO_TRY(put_character(draft, utf8proc_tolower(character), source, at));
        /* This is the one letter whose lower case is two characters. */
        if (character == CAPITAL_I_WITH_DOT)
            ISO_TRY(put_character(draft, DOT_ABOVE, source, at));
    }
    return ISO_OK;
}

static iso_status prepend(const iso_step *step, iso_piece source, iso_draft *draft)
{
    const size_t length = strlen(step->text);
    const bool present = source.length >= length && memcmp(source.text, step->text, length) == 0;
    if (!(step->unless_present && present) && !(step->at_start_only && iso_origin(source, 0) > 0))
        ISO_TRY(put(draft, step->text, length, source, 0));
    return keep(draft, source, 0, source.length);
}

static iso_status replace(const iso_step *step, pcre2_match_data *work, iso_piece source, iso_draft *draft)
{
    const size_t length = strlen(step->text);
    for (iso_span match = {0}; match.end < source.length;) {
        const size_t from = match.end;
        ISO_TRY(iso_pattern_find(step->pattern, work, source.text, source.length, from, &match));
        ISO_TRY(keep(draft, source, from, match.begin));
        if (match.begin < match.end)
            ISO_TRY(put(draft, step->text, length, source, match.begin));
    }
    return ISO_OK;
}

static iso_status spell_bytes(iso_piece source, iso_draft *draft)
{
    size_t written = 0;
    for (size_t at = 0; at < source.length; at++) {
        const int32_t character = iso_byte_to_character(source.text[at]);
        if (character >= 0x80) {
            ISO_TRY(keep(draft, source, written, at));
            ISO_TRY(put_character(draft, character, source, at));
            written = at + 1;
        }
    }
    return keep(draft, source, written, source.length);
}

static iso_status write_draft(const iso_step *step, pcre2_match_data *work, iso_piece source,
                              iso_draft *draft)
{
    switch (step->kind) {
    case ISO_STEP_NORMALIZE:
        return normalize(step->unicode_form, source, draft);
    case ISO_STEP_LOWERCASE:
        return lowercase(source, draft);
    case ISO_STEP_PREPEND:
        return prepend(step, source, draft);
    case ISO_STEP_REPLACE:
        return replace(step, work, source, draft);
    default:
        return spell_bytes(source, draft);
    }
}

iso_status iso_step_rewrite(const iso_step *step, pcre2_match_data *work, iso_draft *draft, iso_piece *piece)
{
    draft->text.count = draft->origins.count = 0;
    ISO_TRY(write_draft(step, work, *piece, draft));
    *piece = (iso_piece){draft->text.items, draft->text.count, draft->origins.items, piece->base};
    return ISO_OK;
}
