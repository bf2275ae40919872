/* Plain text, in pieces whose ids join to those of the whole file.
 *
 * A piece is encoded behind the character that precedes it, whose tokens are then dropped, so that what a
 * tokenizer does at the start of a text happens only once. A cut lies at an edge of a short run of blanks,
 * and only where the tokenizer is seen to give the same ids for the surrounding text with and without it. */
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/error.h"
#include "formats/data/reader.h"

enum { PIECE_BYTES = 1 << 16, TRIAL_BYTES = 256, TRIALS_PER_PIECE = 16, LONGEST_BLANK_RUN = 8 };

static const char *character_start(const char *at)
{
    for (int i = 0; i < 3 && (*at & 0xC0) == 0x80; i++)
        at--;
    return at;
}

/* Every line ends in LF, as when Python reads a file as text. */
static iso_status append_lines(iso_text *text, const char *at, const char *end)
{
    ISO_TRY(iso_reserve(text, end - at + 1));
    while (at < end) {
        const bool is_return = *at == '\r';
        text->items[text->count++] = is_return ? '\n' : *at;
        at = is_return ? iso_next_line(at, end) : at + 1;
    }
    return ISO_OK;
}

iso_status iso_encode_text_piece(const iso_tokenizer *tokenizer, int flags, const iso_record *piece,
                                 iso_ids *ids)
{
    const char *lead = piece->first ? piece->bytes : character_start(piece->bytes - 1);
    const size_t before = ids->count;
    iso_text text = {0};
    iso_offsets offsets = {0};
    iso_status status = append_lines(&text, lead, piece->bytes + piece->size);
    if (!status)
        status = iso_encode_spans(tokenizer, text.items, text.count, flags | ISO_ADD_SPECIAL, NULL, 0, ids,
                                  &offsets);
    ids->count = before;
    for (size_t i = 0; !status && i < offsets.count; i++)
        if (offsets.items[i] >= (size_t)(piece->bytes - lead) &&
            (piece->last || offsets.items[i] < text.count))
            ids->items[ids->count++] = ids->items[before + i];
    free(text.items);
    free(offsets.items);
    return status;
}

static bool is_safe_cut(const iso_reader *reader, const char *cut)
{
    const char *from = character_start(cut - TRIAL_BYTES), *to = character_start(cut + TRIAL_BYTES);
    const iso_record whole = {.bytes = from, .size = to - from, .first = true};
    const iso_record left = {.bytes = from, .size = cut - from, .first = true};
    const iso_record right = {.bytes = cut, .size = to - cut};
    const int flags = reader->options->parse_special ? ISO_PARSE_SPECIAL : 0;
    iso_ids uncut = {0}, joined = {0};
    const bool safe = !iso_encode_text_piece(reader->tokenizer, flags, &whole, &uncut) &&
                      !iso_encode_text_piece(reader->tokenizer, flags, &left, &joined) &&
                      !iso_encode_text_piece(reader->tokenizer, flags, &right, &joined) &&
                      uncut.count == joined.count && uncut.count &&
                      !memcmp(uncut.items, joined.items, uncut.count * sizeof(int32_t));
    free(uncut.items);
    free(joined.items);
    return safe;
}

static const char *find_cut(const iso_reader *reader)
{
    const char *at = reader->at;
    for (int trials = 0;; trials++) {
        const ptrdiff_t skipped = trials % TRIALS_PER_PIECE ? 0 : PIECE_BYTES;
        if (reader->end - at <= skipped)
            return reader->end;
        at = iso_skip_blanks(at + skipped, reader->end);
        while (at < reader->end && iso_skip_blanks(at, at + 1) == at)
            at++;
        const char *run = at;
        at = iso_skip_blanks(run, reader->end);
        if (reader->end - at <= TRIAL_BYTES)
            return reader->end;
        if (at - run > LONGEST_BLANK_RUN)
            continue;
        if (is_safe_cut(reader, run))
            return run;
        if (is_safe_cut(reader, at))
            return at;
    }
}

iso_status iso_next_text_piece(iso_reader *reader, iso_record *record)
{
    if (reader->at == reader->end)
        return ISO_OK;
    const char *cut = find_cut(reader);
    ISO_TRY(iso_check_text(reader, cut));
    *record = (iso_record){.bytes = reader->at,
                           .size = cut - reader->at,
                           .line = reader->line,
                           .first = reader->at == reader->start,
                           .last = cut == reader->end};
    iso_reader_advance(reader, cut);
    return ISO_OK;
}
