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
    bool without_adapter; /* see iso_check_adapter_switch */
} iso_llama_shape;

/* A plan under construction or in use, with the inputs that describe its tokens. */
typedef struct {
    iso_plan plan;
    const iso_model *model;
    iso_llama_shape shape;
    iso_tensor *ids, *positions, *runs, *pages, *id_index, *rope;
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

iso_status iso_check_ids(const iso_model *model, const int32_t *ids, int count);

#endif
