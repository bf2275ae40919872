/* Runs a text through the steps, depth first, so that each step needs room for one piece only. */
#include "formats/tokenizer/internal.h"

#include "base/error.h"
#include "formats/tokenizer/unicode.h"

typedef struct {
    const iso_tokenizer *tokenizer;
    bool parse_special;
    const iso_span *literal;
    size_t literal_count;
    iso_ids *ids;
    iso_offsets *offsets;

    pcre2_match_data *match_work;
    iso_draft drafts[ISO_MAX_STEPS];
    iso_bpe_work bpe_work;
} encoder;

static iso_status run_from(encoder *self, int step_index, iso_piece piece);

static iso_piece slice(iso_piece piece, size_t begin, size_t end)
{
    return (iso_piece){piece.text + begin, end - begin, piece.origins ? piece.origins + begin : NULL,
                       piece.base + begin};
}

static iso_status emit(encoder *self, int32_t id, size_t offset)
{
    if (self->offsets)
        ISO_TRY(iso_push(self->offsets, offset));
    return iso_push(self->ids, id);
}

static iso_status encode_word(encoder *self, iso_piece word)
{
    iso_bpe_work *work = &self->bpe_work;
    ISO_TRY(
        iso_bpe_encode(&self->tokenizer->bpe, &self->tokenizer->vocabulary, word.text, word.length, work));
    for (size_t i = 0; i < work->symbols.count; i++)
        ISO_TRY(emit(self, work->symbols.items[i].id, iso_origin(word, work->symbols.items[i].offset)));
    return ISO_OK;
}

static bool touches_literal(const encoder *self, size_t first, size_t last)
{
    size_t low = 0;
    for (size_t high = self->literal_count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (self->literal[middle].end <= first)
            low = middle + 1;
        else
            high = middle;
    }
    for (; low < self->literal_count && self->literal[low].begin <= last; low++)
        if (self->literal[low].begin < self->literal[low].end)
            return true;
    return false;
}

static bool stays_text(const encoder *self, int32_t id, iso_piece piece, iso_span match)
{
    const iso_token *token = &self->tokenizer->vocabulary.tokens.items[id];
    /* A normalized spelling may start with a space that is not the token's own. */
    const size_t begin = match.end - ISO_MIN(token->length, match.end - match.begin);
    return token->special && (!self->parse_special || touches_literal(self, iso_origin(piece, begin),
                                                                      iso_origin(piece, match.end - 1)));
}

static iso_status cut_added_tokens(encoder *self, const iso_step *step, int next, iso_piece piece)
{
    size_t done = 0;
    for (iso_span match = {0};;) {
        const iso_added_token *token =
            iso_added_find(step->added, piece.text, piece.length, match.end, &match);
        if (!token)
            return run_from(self, next, slice(piece, done, piece.length));
        if (stays_text(self, token->id, piece, match) ||
            !iso_added_fit(token, piece.text, piece.length, done, &match))
            continue;
        ISO_TRY(run_from(self, next, slice(piece, done, match.begin)));
        ISO_TRY(emit(self, token->id, iso_origin(piece, match.begin)));
        done = match.end;
    }
}

/* A split sees its piece as stretches, which either match or do not. */
typedef struct {
    const iso_step *step;
    int next;
    iso_piece piece;
    iso_span held; /* the stretches that are not yet handed on */
    bool last_matched;
} splitter;

static bool joins_previous(iso_split_rule rule, bool previous_matched, bool matched)
{
    return (rule == ISO_SPLIT_WITH_PREVIOUS && matched && !previous_matched) ||
           (rule == ISO_SPLIT_WITH_NEXT && previous_matched && !matched) ||
           (rule == ISO_SPLIT_CONTIGUOUS && previous_matched == matched);
}

static iso_status hand_on(encoder *self, splitter *split)
{
    const iso_span held = split->held;
    split->held.begin = held.end;
    if (split->step->rule == ISO_SPLIT_REMOVED && split->last_matched)
        return ISO_OK;
    return run_from(self, split->next, slice(split->piece, held.begin, held.end));
}

static iso_status add_stretch(encoder *self, splitter *split, size_t end, bool matched)
{
    if (end == split->held.end)
        return ISO_OK;
    if (!joins_previous(split->step->rule, split->last_matched, matched))
        ISO_TRY(hand_on(self, split));
    split->held.end = end;
    split->last_matched = matched;
    return ISO_OK;
}

static iso_status split_piece(encoder *self, const iso_step *step, int next, iso_piece piece)
{
    splitter split = {step, next, piece};
    for (iso_span match = {0}; match.end < piece.length;) {
        ISO_TRY(
            iso_pattern_find(step->pattern, self->match_work, piece.text, piece.length, match.end, &match));
        ISO_TRY(add_stretch(self, &split, match.begin, step->inverted));
        ISO_TRY(add_stretch(self, &split, match.end, !step->inverted));
    }
    return hand_on(self, &split);
}

static iso_status run_from(encoder *self, int step_index, iso_piece piece)
{
    const iso_steps *steps = &self->tokenizer->steps;
    if (!piece.length)
        return ISO_OK;
    if (step_index == steps->count)
        return encode_word(self, piece);
    const iso_step *step = &steps->items[step_index];
    if (step->kind == ISO_STEP_ADDED)
        return cut_added_tokens(self, step, step_index + 1, piece);
    if (step->kind == ISO_STEP_SPLIT)
        return split_piece(self, step, step_index + 1, piece);
    self->drafts[step_index].keeps_origins = self->offsets || self->literal_count;
    ISO_TRY(iso_step_rewrite(step, self->match_work, &self->drafts[step_index], &piece));
    return run_from(self, step_index + 1, piece);
}

static iso_status start(encoder *self)
{
    self->match_work = pcre2_match_data_create(1, NULL);
    return self->match_work ? ISO_OK : iso_no_memory();
}

static void finish(encoder *self)
{
    pcre2_match_data_free(self->match_work);
    for (int i = 0; i < self->tokenizer->steps.count; i++) {
        free(self->drafts[i].text.items);
        free(self->drafts[i].origins.items);
    }
    free(self->bpe_work.symbols.items);
    free(self->bpe_work.queue.items);
}

static iso_status check_text(const char *text, size_t length)
{
    const size_t valid = iso_valid_length(text, length);
    if (valid == length)
        return ISO_OK;
    return iso_fail(ISO_INVALID, "the text is not UTF-8 at its byte %zu, on its line %zu; save it as UTF-8",
                    valid + 1, iso_line_at(text, valid));
}

static iso_status encode(encoder *self, const char *text, size_t length, bool add_special)
{
    const iso_tokenizer *tokenizer = self->tokenizer;
    ISO_TRY(check_text(text, length));
    ISO_TRY(start(self));
    for (size_t i = 0; add_special && i < tokenizer->before.count; i++)
        ISO_TRY(emit(self, tokenizer->before.items[i], 0));
    ISO_TRY(run_from(self, 0, (iso_piece){text, length}));
    for (size_t i = 0; add_special && i < tokenizer->after.count; i++)
        ISO_TRY(emit(self, tokenizer->after.items[i], length));
    return ISO_OK;
}

iso_status iso_encode_spans(const iso_tokenizer *tokenizer, const char *text, size_t length, int flags,
                            const iso_span *literal, size_t literal_count, iso_ids *ids, iso_offsets *offsets)
{
    for (size_t i = 0; i < literal_count; i++)
        if (literal[i].begin > literal[i].end || (i && literal[i].begin < literal[i - 1].end))
            return iso_fail(ISO_INVALID, "encode: literal span %zu is out of order", i);
    encoder self = {tokenizer, flags & ISO_PARSE_SPECIAL, literal, literal_count, ids, offsets};
    const iso_status status = encode(&self, text, length, flags & ISO_ADD_SPECIAL);
    finish(&self);
    return status;
}

iso_status iso_encode(const iso_tokenizer *tokenizer, const char *text, size_t length, int flags,
                      iso_ids *ids)
{
    return iso_encode_spans(tokenizer, text, length, flags, NULL, 0, ids, NULL);
}

iso_status iso_tokenizer_normalize(const iso_tokenizer *tokenizer, const char *text, size_t length,
                                   iso_text *normalized)
{
    encoder self = {tokenizer};
    iso_piece piece = {text, length};
    iso_status status = start(&self);
    /* The normalizer is what lies between the two steps for added tokens. */
    for (int i = 1; !status && piece.length && tokenizer->steps.items[i].kind != ISO_STEP_ADDED; i++)
        status = iso_step_rewrite(&tokenizer->steps.items[i], self.match_work, &self.drafts[i], &piece);
    if (!status)
        status = iso_extend(normalized, piece.text, piece.length);
    finish(&self);
    return status;
}
