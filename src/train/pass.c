#include "train/pass.h"

#include <stdlib.h>

#include "ops/ops.h"

enum { SMALL_LOGITS = 1 << 22 };

static void add_chunk(iso_pass *pass, iso_tensor *hidden, int rows)
{
    iso_graph *g = &pass->llama.plan.graph;
    const size_t first_node = g->nodes.count;
    iso_tensor *axis = iso_axis_input(g, rows);
    iso_chunk chunk = {0};
    chunk.picks = iso_input(g, ISO_I32, axis, rows, 1);
    chunk.ids = iso_input(g, ISO_I32, axis, rows, 1);
    chunk.weights = iso_input(g, ISO_F32, axis, rows, 1);
    chunk.log_probs =
        iso_log_prob(g, iso_llama_head(&pass->llama, hidden, chunk.picks), chunk.ids, chunk.weights);
    chunk.log_probs->storage = ISO_OUTPUT;
    if (pass->llama.shape.differentiated)
        iso_backward(g, first_node);
    if (!g->status)
        g->status = iso_push(&pass->chunks, chunk);
}

static int head_rows(const iso_model *model)
{
    const iso_backend *backend = model->runtime->backend;
    /* Long chunks spare the traffic of adding up the head's gradient, and a frozen head has none. */
    int rows = backend->host_memory && !model->head->trained ? ISO_BLOCK : backend->head_rows;
    /* A small vocabulary's logits take little room, and are fastest in few pieces. */
    while ((size_t)rows * model->config.vocab < SMALL_LOGITS)
        rows *= 2;
    while (backend->most_logits && (size_t)rows * model->config.vocab > backend->most_logits &&
           rows % (2 * ISO_BLOCK) == 0)
        rows /= 2;
    return rows;
}

void iso_pass_build(iso_pass *pass, const iso_model *model, const iso_trainer_options *options,
                    const iso_buffer *rope, bool differentiated)
{
    const int bin_rows = ISO_ROUND_UP(options->seq_len, ISO_BLOCK), rows = options->micro_batch * bin_rows;
    const int group_bins = ISO_CEIL_DIV(options->batch_size, options->groups);
    const int chunk_rows = ISO_MIN(rows, head_rows(model));
    const int groups_per_chunk = chunk_rows / bin_rows / group_bins;
    pass->bins = options->micro_batch;
    pass->whole_groups = pass->bins >= group_bins;
    pass->chunks_hold_groups = pass->whole_groups && groups_per_chunk > 0;
    const int chunks = pass->chunks_hold_groups && chunk_rows < rows
                           ? ISO_CEIL_DIV(ISO_MIN(options->groups, pass->bins), groups_per_chunk)
                           : ISO_CEIL_DIV(rows, chunk_rows);

    iso_graph *g = &pass->llama.plan.graph;
    const iso_llama_shape shape = {rows, options->batch_size, options->seq_len,
                                   rope, differentiated,      options->recompute};
    iso_tensor *hidden = iso_llama_body(&pass->llama, model, shape);
    const uint32_t sites = g->sites;
    g->cuts_groups = !pass->chunks_hold_groups;
    for (int i = 0; i < chunks && !g->status; i++) {
        g->sites = sites; /* the chunks are one use of the head */
        add_chunk(pass, hidden, chunk_rows);
    }
    g->cuts_groups = !pass->whole_groups;
    if (differentiated)
        iso_backward(g, 0);
}

void iso_pass_free(iso_pass *pass)
{
    iso_llama_free(&pass->llama);
    free(pass->chunks.items);
    free(pass->picks.items);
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
            for (int i = 0; i < d->length; i++)
                if (iso_is_target(d, i))
                    pass->picks.items[pass->picks.count++] = iso_llama_rows(llama) + i - 1;
            iso_llama_append(llama, d->ids, d->length, 0, 0);
        }
        iso_llama_pad_tile(llama);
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
    const float weight = (float)(1 / (double)bins->targets);
    for (const iso_chunk *chunk = pass->chunks.items; chunk < pass->chunks.items + pass->chunks.count;
         chunk++) {
        int end = ISO_MIN(end_tile, tile + chunk->picks->rows / ISO_BLOCK);
        while (pass->chunks_hold_groups && end < end_tile && tiles[end].group == tiles[end - 1].group)
            end--;
        iso_fill_axis(bins, ISO_TARGET_AXIS, tile, end, host(pass, chunk->picks->axis));
        int32_t *picks = host(pass, chunk->picks), *ids = host(pass, chunk->ids);
        float *weights = host(pass, chunk->weights);
        for (int row = 0; row < (end - tile) * ISO_BLOCK; row++, pick++) {
            picks[row] = *pick;
            ids[row] = *pick < 0 ? -1 : token_ids[*pick + 1];
            weights[row] = *pick < 0 ? 0 : weight;
        }
        tile = end;
    }
}

static float *collect_log_probs(const iso_pass *pass, float *log_probs)
{
    for (const iso_chunk *chunk = pass->chunks.items; chunk < pass->chunks.items + pass->chunks.count;
         chunk++) {
        const int32_t *ids = host(pass, chunk->ids);
        const float *values = host(pass, chunk->log_probs);
        for (int row = 0; row < ((const iso_axis *)host(pass, chunk->ids->axis))->live; row++)
            if (ids[row] >= 0)
                *log_probs++ = values[row];
    }
    return log_probs;
}

iso_status iso_pass_run(iso_pass *pass, iso_part part, const iso_bins *bins, const iso_document *documents,
                        float *log_probs)
{
    const iso_bin *last = bins->bins.items + bins->bin_count;
    for (const iso_bin *first = bins->bins.items, *end; first < last; first = end) {
        end = first + ISO_MIN(pass->bins, last - first);
        while (pass->whole_groups && end->group == end[-1].group)
            end--;
        ISO_TRY(fill_tokens(pass, bins, first, end, documents));
        fill_chunks(pass, bins, first->first_tile[ISO_TARGET_AXIS], end->first_tile[ISO_TARGET_AXIS]);
        ISO_TRY(iso_plan_run(&pass->llama.plan, part));
        log_probs = collect_log_probs(pass, log_probs);
    }
    return ISO_OK;
}
