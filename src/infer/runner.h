/* One model's passes over pieces of sequences: its KV cache, and a plan for each size of pass. */
#ifndef ISO_INFER_RUNNER_H
#define ISO_INFER_RUNNER_H

#include "infer/chooser.h"
#include "models/llama.h"

/* The head takes a pass's asked rows in up to this many parts, of the back end's `head_rows` each. */
enum { ISO_MOST_HEAD_PARTS = 4 };

/* What a pass and the cache can hold. */
typedef struct {
    int context, sequences, rows;
    int pages, table_size; /* in the cache, and in the page tables of one pass */
} iso_capacity;

/* `count` tokens of a sequence, from `position` on. The last `asked` are asked what follows them. */
typedef struct {
    const iso_request *request;
    const int32_t *ids, *pages; /* of the whole sequence */
    int position, count, asked;
} iso_piece;

typedef struct iso_stage iso_stage;

typedef struct {
    iso_model *model;
    iso_capacity capacity;
    iso_buffer rope, *caches;
    int64_t loads, updates; /* the model's, when it last ran */
    int head_rows;
    iso_stage *stages, *last;
} iso_runner;

/* The device memory that opening a runner with that many pages would take. */
size_t iso_runner_missing_bytes(const iso_model *model, int pages);

iso_status iso_runner_open(iso_runner *runner, iso_model *model, iso_capacity capacity);
/* Accepts a zeroed runner. */
void iso_runner_close(iso_runner *runner);

/* Whether the weights have changed since the last pass, so that nothing in the cache holds. */
bool iso_runner_is_stale(const iso_runner *runner);

/* A piece may read pages that another fills. */
iso_status iso_runner_run(iso_runner *runner, const iso_piece *pieces, int count, bool without_adapter);
/* Answers are numbered through the pieces of the last pass. */
void iso_runner_answer(const iso_runner *runner, int number, const iso_request *request, iso_event *event);

/* Runs one piece, and copies the logits of its asked rows, which are at most `head_rows`. */
iso_status iso_runner_logits(iso_runner *runner, const iso_piece *piece, float *logits);

#endif
