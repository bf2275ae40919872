#include "train/pass.h"

#include <stdlib.h>

#include "ops/ops.h"
#include "ops/shaping.h"

enum { SMALL_LOGITS = 1 << 22 };

static void add_chunk(iso_pass *pass, int rows)
{
    iso_graph *g = &pass->llama.plan.graph;
    iso_tensor *axis = iso_axis_input(g, rows);
    iso_chunk chunk = {0};
    chunk.picks = iso_input(g, ISO_I32, axis, rows, 1);
    chunk.ids = iso_input(g, ISO_I32, axis, rows, 1);
    chunk.weights = iso_input(g, ISO_F32, axis, rows, 1);
    if (iso_is_shaped(pass->shaping) || pass->options->entropy)
        chunk.shapings = iso_shaping_input(g, chunk.ids);
    if (!g->status)
        g->status = iso_push(&pass->chunks, chunk);
}

static iso_tensor *output(iso_tensor *t)
{
    t->storage = ISO_OUTPUT;
    return t;
}

/* An `early` head is not differentiated. Its logits are not kept for the one that is, as they are large. */
static void add_head(iso_pass *pass, iso_tensor *hidden, iso_chunk *chunk, bool early)
{
    iso_graph *g = &pass->llama.plan.graph;
    const size_t first_node = g->nodes.count;
    iso_tensor *logits = iso_llama_head(&pass->llama, hidden, chunk->picks);
    iso_tensor *weights = early ? NULL : chunk->weights;
    iso_tensor **entropies = !early && pass->options->entropy ? &chunk->entropies : NULL;
    iso_tensor *log_probs = output(
        chunk->shapings ? iso_shaped_log_prob(g, logits, chunk->ids, chunk->shapings, weights, entropies)
                        : iso_log_prob(g, logits, chunk->ids, weights));
    if (entropies)
        output(*entropies);
    if (early) {
        pass->llama.plan.pause = chunk->early_log_probs = log_probs;
        return;
    }
    chunk->log_probs = log_probs;
    if (pass->llama.shape.differentiated)
        iso_backward(g, first_node);
}

static void add_heads(iso_pass *pass, iso_tensor *hidden, uint32_t sites, bool early)
{
    iso_graph *g = &pass->llama.plan.graph;
    for (size_t i = 0; i < pass->chunks.count && !g->status; i++) {
        g->sites = sites; /* the chunks are one use of the head */
        add_head(pass, hidden, &pass->chunks.items[i], early);
    }
}

static int head_rows(const iso_model *model)
{
    const iso_tuning *tuning = &model->runtime->backend->tuning;
    int rows = model->head->trained ? tuning->head_rows : tuning->frozen_head_rows;
    /* A small vocabulary's logits take little room, and are fastest in few pieces. */
    while ((size_t)rows * model->config.vocab < SMALL_LOGITS)
        rows *= 2;
    return rows;
}

void iso_pass_build(iso_pass *pass, const iso_model *model, const iso_trainer_options *options,
                    const iso_buffer *rope, const iso_buffer *kept_columns, iso_pass_kind kind)
{
    const bool differentiated = kind == ISO_PASS_TRAINS;
    const int bin_rows = ISO_ROUND_UP(options->seq_len, ISO_BLOCK), rows = options->micro_batch * bin_rows;
    const int group_bins = ISO_CEIL_DIV(options->batch_size, options->groups);
    const int chunk_rows = ISO_MIN(rows, head_rows(model));
    const int groups_per_chunk = chunk_rows / bin_rows / group_bins;
    pass->options = options;
    pass->shaping = iso_shaping_of(options->distribution, model->config.vocab, options->entropy);
    pass->bins = options->micro_batch;
    pass->whole_groups = pass->bins >= group_bins;
    pass->chunks_hold_groups = pass->whole_groups && groups_per_chunk > 0;
    const int chunks = pass->chunks_hold_groups && chunk_rows < rows
                           ? ISO_CEIL_DIV(ISO_MIN(options->groups, pass->bins), groups_per_chunk)
                           : ISO_CEIL_DIV(rows, chunk_rows);

    iso_graph *g = &pass->llama.plan.graph;
    const iso_llama_shape shape = {rows,
                                   options->batch_size,
                                   options->seq_len,
                                   rope,
                                   differentiated,
                                   options->recompute,
                                   .kept_columns = kept_columns,
                                   .without_adapter = kind == ISO_PASS_SCORES_BASE,
                                   .attended_rows = options->overlap > 1 ? options->overlap * rows : 0};
    iso_tensor *hidden = iso_llama_body(&pass->llama, model, shape);
    const uint32_t sites = g->sites;
    g->cuts_groups = !pass->chunks_hold_groups;
    for (int i = 0; i < chunks; i++)
        add_chunk(pass, chunk_rows);
    if (differentiated && options->weigh && !model->runtime->ranks)
        add_heads(pass, hidden, sites, true);
    add_heads(pass, hidden, sites, false);
    g->cuts_groups = !pass->whole_groups;
    if (differentiated)
        iso_backward(g, 0);
}

void iso_pass_free(iso_pass *pass)
{
    iso_llama_free(&pass->llama);
    free(pass->chunks.items);
    free(pass->picks.items);
    free(pass->entropies.items);
    free(pass->early_log_probs.items);
    *pass = (iso_pass){0};
}

static void *host(const iso_pass *pass, const iso_tensor *t)
{
    return iso_plan_host(&pass->llama.plan, t);
}

static iso_status fill_tokens(iso_pass *pass, const iso_bins *bins, const iso_bin *first, const iso_bin *end,
                              const iso_document *documents)
{
    iso_llama *llama = &pass->llama;
    iso_llama_start(llama);
    pass->picks.count = 0;
    ISO_TRY(iso_reserve(&pass->picks, (size_t)llama->shape.rows));
    for (const iso_bin *bin = first; bin < end; bin++) {
        for (const iso_document *d = documents + bin->first_document; d < documents + bin[1].first_document;
             d++) {
            const int shared = iso_shared_start(pass->options, documents + bin->first_document, d);
            for (int i = 0; i < d->length; i++)
                if (iso_is_target(d, i))
                    pass->picks.items[pass->picks.count++] = iso_llama_rows(llama) + i - 1 - shared;
            if (llama->shape.attended_rows)
                iso_llama_append_overlapping(llama, d->ids, d->length, shared);
            else
                iso_llama_append(llama, d->ids, d->length, 0, 0);
        }
        (llama->shape.attended_rows ? iso_llama_pad_overlapping : iso_llama_pad_tile)(llama);
        while (pass->picks.count % ISO_BLOCK)
            pass->picks.items[pass->picks.count++] = -1;
    }
    iso_fill_axis(bins, ISO_TOKEN_AXIS, first->first_tile[ISO_TOKEN_AXIS], end->first_tile[ISO_TOKEN_AXIS],
                  host(pass, llama->ids->axis));
    if (llama->id_index)
        iso_index_ids(host(pass, llama->ids), iso_llama_rows(llama), llama->model->config.vocab,
                      host(pass, llama->id_index));
    return ISO_OK;
}

static void fill_chunks(iso_pass *pass, const iso_bins *bins, int tile, int end_tile)
{
    const iso_tile *tiles = bins->tiles[ISO_TARGET_AXIS].items;
    const int32_t *token_ids = host(pass, pass->llama.ids), *pick = pass->picks.items;
    for (const iso_chunk *chunk = pass->chunks.items; chunk < pass->chunks.items + pass->chunks.count;
         chunk++) {
        int end = ISO_MIN(end_tile, tile + chunk->picks->rows / ISO_BLOCK);
        while (pass->chunks_hold_groups && end < end_tile && tiles[end].group == tiles[end - 1].group)
            end--;
        iso_fill_axis(bins, ISO_TARGET_AXIS, tile, end, host(pass, chunk->picks->axis));
        int32_t *picks = host(pass, chunk->picks), *ids = host(pass, chunk->ids);
        for (int row = 0; row < (end - tile) * ISO_BLOCK; row++, pick++) {
            picks[row] = *pick;
            ids[row] = *pick < 0 ? -1 : token_ids[*pick + 1];
            if (chunk->shapings)
                ((iso_shaping *)host(pass, chunk->shapings))[row] = pass->shaping;
        }
        tile = end;
    }
}

static int live_rows(const iso_pass *pass, const iso_chunk *chunk)
{
    return ((const iso_axis *)host(pass, chunk->ids->axis))->live;
}

/* `next` is the pass's first document. */
static void fill_weights(iso_pass *pass, const iso_bins *bins, const iso_document *next)
{
    const float usual = (float)(1 / (double)bins->targets), *given = NULL;
    int left = 0;
    for (const iso_chunk *chunk = pass->chunks.items; chunk < pass->chunks.items + pass->chunks.count;
         chunk++) {
        const int32_t *ids = host(pass, chunk->ids);
        float *weights = host(pass, chunk->weights);
        for (int row = 0; row < live_rows(pass, chunk); row++) {
            for (; ids[row] >= 0 && !left; next++)
                left = iso_count_targets(next), given = next->weights;
            weights[row] = ids[row] < 0 ? 0 : given ? *given++ : usual;
            left -= ids[row] >= 0;
        }
    }
}

/* Copies a chunk's values without its padding, and returns their number. */
static int collect(const iso_pass *pass, const iso_chunk *chunk, const iso_tensor *from, float *to)
{
    const int32_t *ids = host(pass, chunk->ids);
    const float *values = host(pass, from);
    int count = 0;
    for (int row = 0; row < live_rows(pass, chunk); row++)
        if (ids[row] >= 0)
            to[count++] = values[row];
    return count;
}

void iso_pass_collect(const iso_pass *pass, int target, float *log_probs)
{
    for (const iso_chunk *chunk = pass->chunks.items; chunk < pass->chunks.items + pass->chunks.count;
         chunk++) {
        if (chunk->entropies)
            collect(pass, chunk, chunk->entropies, pass->entropies.items + target);
        target += collect(pass, chunk, chunk->log_probs, log_probs + target);
    }
}

/* Runs the forward pass, and has the documents weighed that have not been with an earlier pass. */
static iso_status weigh(iso_pass *pass, const iso_bin *first, const iso_bin *end,
                        const iso_document *documents)
{
    const iso_trainer_options *options = pass->options;
    ISO_TRY(iso_plan_run(&pass->llama.plan, ISO_OPENING_PART));
    float *log_probs = pass->early_log_probs.items + first->first_target, *to = log_probs;
    for (size_t i = 0; i < pass->chunks.count; i++)
        to += collect(pass, &pass->chunks.items[i], pass->chunks.items[i].early_log_probs, to);
    int from = first->first_document;
    for (; from % options->weighed_together; from++)
        log_probs += iso_count_targets(&documents[from]);
    const int count = ISO_ROUND_UP(end->first_document, options->weighed_together) - from;
    return iso_call_weigh(options, from, count, log_probs);
}

iso_status iso_call_weigh(const iso_trainer_options *options, int first, int count, const float *log_probs)
{
    return !count || options->weigh(options->weigh_context, first, count, log_probs)
               ? ISO_OK
               : iso_fail(ISO_STOPPED, "the step was stopped before its update");
}

const iso_bin *iso_pass_end(const iso_pass *pass, const iso_bins *bins, const iso_bin *first)
{
    const iso_bin *end = first + ISO_MIN(pass->bins, bins->bins.items + bins->bin_count - first);
    while (pass->whole_groups && end->group == end[-1].group)
        end--;
    return end;
}

iso_status iso_pass_fill(iso_pass *pass, const iso_bins *bins, const iso_bin *first, const iso_bin *end,
                         const iso_document *documents)
{
    ISO_TRY(fill_tokens(pass, bins, first, end, documents));
    fill_chunks(pass, bins, first->first_tile[ISO_TARGET_AXIS], end->first_tile[ISO_TARGET_AXIS]);
    if (pass->llama.plan.pause)
        ISO_TRY(weigh(pass, first, end, documents));
    fill_weights(pass, bins, documents + first->first_document);
    return ISO_OK;
}

iso_status iso_pass_run(iso_pass *pass, iso_part part, const iso_bins *bins, const iso_document *documents,
                        float *log_probs)
{
    ISO_TRY(iso_reserve(&pass->entropies, pass->options->entropy ? (size_t)bins->targets : 0));
    for (const iso_bin *first = bins->bins.items, *end; first < bins->bins.items + bins->bin_count;
         first = end) {
        end = iso_pass_end(pass, bins, first);
        ISO_TRY(iso_pass_fill(pass, bins, first, end, documents));
        ISO_TRY(iso_plan_run(&pass->llama.plan, part));
        iso_pass_collect(pass, first->first_target, log_probs);
    }
    return ISO_OK;
}
