/* The Llama family as a graph, written once for training and inference. */
#ifndef ISO_MODELS_LLAMA_H
#define ISO_MODELS_LLAMA_H

#include "models/model.h"
#include "runtime/plan.h"

typedef struct {
    int rows, documents; /* the most in one pass */
    int positions;       /* rows of the RoPE table */
    const iso_buffer *rope;
    bool differentiated, recompute;
    const iso_buffer *caches; /* one for each layer, after iso_model_prepare_inference; or NULL */
    int cache_pages, page_table_size;
    /* NULL, or the trained matrices' packs are up to date too, and this has each frozen one's weight columns.
     */
    const iso_buffer *kept_columns;
    bool without_adapter; /* see iso_check_adapter_switch */
    int attended_rows;    /* if documents overlap, the most tokens in all of them; otherwise 0 */
} iso_llama_shape;

/* The most documents that share a row. */
enum { ISO_MOST_COPIES = 16 };

/* Between the tokens' rows and those that attention sees. -1 stands for none. */
typedef struct {
    iso_tensor *sources;        /* each attended row's token */
    iso_tensor *homes, *copies; /* each token's first attended row, and all of them */
    int last_start;             /* the latest document's first attended row */
} iso_overlap;

/* A plan under construction or in use, with the inputs that describe its tokens. */
typedef struct {
    iso_plan plan;
    const iso_model *model;
    iso_llama_shape shape;
    iso_tensor *ids, *positions, *runs, *pages, *id_index, *rope;
    iso_overlap overlap;
    iso_tensor **values, **packs; /* of each parameter, once it is used */
} iso_llama;

/* Adds everything below the head, and returns the normalized hidden states. */
iso_tensor *iso_llama_body(iso_llama *llama, const iso_model *model, iso_llama_shape shape);
/* The logits of the picked rows of the hidden states. */
iso_tensor *iso_llama_head(iso_llama *llama, iso_tensor *hidden, iso_tensor *picks);
void iso_llama_free(iso_llama *llama);

iso_view iso_cache_shape(const iso_model *model, int pages);

/* Filling a loaded plan's inputs: start, then append tokens and padding in the order of their rows. */
void iso_llama_start(iso_llama *llama);
int iso_llama_rows(const iso_llama *llama);
/* Appends `count` tokens that follow `position` cached ones. `pages` is as in iso_run. */
void iso_llama_append(iso_llama *llama, const int32_t *ids, int count, int position, int pages);
void iso_llama_pad_tile(iso_llama *llama);

/* The same two for a shape with attended_rows. The first `shared` tokens are those of the last document. */
void iso_llama_append_overlapping(iso_llama *llama, const int32_t *ids, int count, int shared);
void iso_llama_pad_overlapping(iso_llama *llama);

/* What those are made of. NULL ids are padding, and so are runs of length 0. */
void iso_llama_add_overlap_inputs(iso_llama *llama);
int32_t *iso_llama_live(const iso_llama *llama, const iso_tensor *t);
void iso_llama_add_rows(iso_llama *llama, const int32_t *ids, int count, int position);
void iso_llama_add_runs(iso_llama *llama, iso_run whole);

iso_status iso_check_ids(const iso_model *model, const int32_t *ids, int count);

#endif
