/* What happens to a text before BPE. Added tokens, normalizers and pre-tokenizers all come down to one list
 * of steps. Each step rewrites a piece of the text or cuts it into pieces, and hands them to the next. */
#ifndef ISO_TOKENIZER_STEPS_H
#define ISO_TOKENIZER_STEPS_H

#include <jansson.h>

#include "formats/tokenizer/added.h"
#include "formats/tokenizer/pattern.h"

enum { ISO_MAX_STEPS = 32 };

typedef enum {
    ISO_STEP_ADDED,
    ISO_STEP_SPLIT,
    ISO_STEP_NORMALIZE,
    ISO_STEP_LOWERCASE,
    ISO_STEP_PREPEND,
    ISO_STEP_REPLACE,
    ISO_STEP_BYTES,
} iso_step_kind;

/* What a split does with the matches of its pattern. */
typedef enum {
    ISO_SPLIT_ISOLATED,
    ISO_SPLIT_REMOVED,
    ISO_SPLIT_WITH_PREVIOUS,
    ISO_SPLIT_WITH_NEXT,
    ISO_SPLIT_CONTIGUOUS,
} iso_split_rule;

typedef struct {
    iso_step_kind kind;
    const iso_added_set *added;
    pcre2_code *pattern; /* to split at, or to replace */
    iso_split_rule rule;
    bool inverted;
    int unicode_form;                   /* as utf8proc's options */
    const char *text;                   /* to prepend, or to replace with; it belongs to the JSON document */
    bool unless_present, at_start_only; /* conditions on prepending */
} iso_step;

typedef struct {
    iso_step items[ISO_MAX_STEPS];
    int count;
} iso_steps;

/* These append. A NULL description adds nothing. */
iso_status iso_steps_add(iso_steps *steps, iso_step step);
iso_status iso_steps_add_normalizer(iso_steps *steps, const json_t *description);
iso_status iso_steps_add_pre_tokenizer(iso_steps *steps, const json_t *description);
void iso_steps_free(iso_steps *steps);

/* Whether a Metaspace pre-tokenizer or decoder marks the start of a text with a space. */
bool iso_metaspace_prepends(const json_t *description);

#define ISO_METASPACE "\xE2\x96\x81"

/* Valid UTF-8 on its way through the steps. */
typedef struct {
    const char *text;
    size_t length;
    /* Where each byte comes from in the caller's text: `origins[i]`, or without them `base + i`. */
    const size_t *origins;
    size_t base;
} iso_piece;

static inline size_t iso_origin(iso_piece piece, size_t at)
{
    return piece.origins ? piece.origins[at] : piece.base + at;
}

/* Room for a rewritten piece. Origins take eight bytes a byte, so they are kept only on request. */
typedef struct {
    iso_text text;
    iso_offsets origins;
    bool keeps_origins;
} iso_draft;

/* Applies a step that does not cut. Afterwards `piece` lies in `draft`. */
iso_status iso_step_rewrite(const iso_step *step, pcre2_match_data *work, iso_draft *draft, iso_piece *piece);

#endif
