/* The engine's state, shared by its scheduler and its guessers. */
#ifndef ISO_INFER_ENGINE_H
#define ISO_INFER_ENGINE_H

#include "infer/pages.h"
#include "infer/runner.h"

typedef struct iso_sequence {
    iso_request request;    /* with its own biases, and `ids` in place of its prompt */
    ISO_ARRAY(int32_t) ids; /* the prompt and the tokens so far; this pass's guesses lie past the count */
    iso_page_list pages;
    int cached; /* how many of the ids the cache holds */
    int next;   /* the position of the next event */
    int end;    /* the length at which it is done */
    int reused;
    bool started, runs;
    int guesses;     /* in this pass */
    int misses;      /* passes in a row in which the first guess was wrong */
    int last_hits;   /* right guesses in the last pass that had any */
    bool draft_lags; /* the draft model's cache lacks the last of the cached ids */
    TAILQ_ENTRY(iso_sequence) in_queue;
    LIST_ENTRY(iso_sequence) by_tag;
    iso_token_value biases[];
} iso_sequence;

typedef TAILQ_HEAD(iso_queue, iso_sequence) iso_queue;

enum { ISO_TAG_BUCKETS = 4096 };

struct iso_engine {
    iso_engine_options options;
    iso_runner runner, draft; /* their caches have the same pages */
    iso_pages pages;
    iso_queue running, waiting; /* each from the oldest on, and all that run are older than all that wait */
    LIST_HEAD(iso_tagged, iso_sequence) by_tag[ISO_TAG_BUCKETS]; /* so that cancelling walks no queue */
    iso_engine_stats stats;
    int rows_beside_streams; /* the most in a pass in which some decode */

    /* The pass under way. Each array has room for the most that run at once. */
    bool without_adapter;
    iso_sequence **members;
    iso_piece *pieces, *draft_pieces;
    int member_count;
    ISO_ARRAY(iso_event) events;
};

/* Frees the sequence. */
void iso_drop_sequence(iso_engine *e, iso_sequence *s);
void iso_drop_all(iso_engine *e);

/* If the weights have changed, empties the cache, and has the running sequences start over. */
void iso_heed_updates(iso_engine *e);

/* Chooses the members and the pieces of the next pass. */
iso_status iso_schedule(iso_engine *e);
/* Offers the pages that hold the first `length` ids to later requests. */
void iso_offer_prefix(iso_engine *e, iso_sequence *s, int length);

/* How many tokens, up to `most`, are worth guessing for a sequence. Those from the text are written now. */
int iso_propose(const iso_engine *e, iso_sequence *s, int most);
/* Takes the draft model through the pass's pieces, and has it write their guesses. */
iso_status iso_run_draft(iso_engine *e);
/* Learns from the pass that `hits` of the sequence's guesses were right. */
void iso_grade_guesses(iso_engine *e, iso_sequence *s, int hits);

#endif
