/* The end of an inference plan: from rows of logits to tokens, and to what a request asks about them. */
#ifndef ISO_INFER_CHOOSER_H
#define ISO_INFER_CHOOSER_H

#include "isobit/engine.h"
#include "ops/shaping.h"
#include "runtime/plan.h"

/* A plan of one level serves the requests of that level and below, with the same bits. The first only scores
 * given tokens, and a plain one knows only the temperature. */
typedef enum { ISO_CHOOSE_GIVEN, ISO_CHOOSE_PLAIN, ISO_CHOOSE_FULL, ISO_CHOOSE_LEVELS } iso_chooser_level;

typedef struct {
    iso_plan *plan;
    iso_chooser_level level;
    int vocabulary;
    iso_tensor *settings, *penalties, *alternative_counts; /* inputs */
    iso_drawn drawn;
    iso_tensor *log_probs, *alternatives;
    const iso_request *last_request;
} iso_chooser;

iso_status iso_check_sampling(const iso_request *request, int vocabulary);
/* For the tokens up to the one at `position`. */
iso_chooser_level iso_chooser_level_of(const iso_request *request, int position);

/* The input that the full choosers of a plan share. They are asked about at most `sequences` sequences, whose
 * lengths add up to at most `tokens`. */
iso_tensor *iso_chooser_list(iso_plan *plan, int sequences, int tokens);
void iso_chooser_build(iso_chooser *chooser, iso_plan *plan, iso_tensor *logits, iso_chooser_level level,
                       iso_tensor *list);

/* Asks `row` for the token at `position`, which follows `ids`. Rows are asked in order, from 0 and an empty
 * list, and those of one request are adjacent. Inside the prompt that token is scored, and past it one is
 * drawn. */
void iso_chooser_ask(iso_chooser *chooser, int row, const iso_request *request, const int32_t *ids,
                     int position);

/* After the run: fills in the event's id, log-probabilities, entropy and alternatives. */
void iso_chooser_answer(const iso_chooser *chooser, int row, const iso_request *request, iso_event *event);

#endif
