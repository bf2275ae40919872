/* The plans and the memory of a shared step. */
#include "train/sharing.h"

#include <stdlib.h>

#include "base/error.h"

/* More buckets start the traffic sooner, and fewer give the largest gradient longer to arrive. */
enum { BUCKETS = 16 };

static iso_trained *entry_of(const iso_sharing *s, const iso_tensor *values)
{
    const iso_llama *llama = &s->pass->llama;
    iso_trained *entry = s->trained->items;
    while (llama->values[entry->parameter - llama->model->parameters] != values)
        entry++;
    return entry;
}

/* The buckets depend on the model alone, so ranks with different devices and micro-batches agree on them. */
static iso_status list_uses(iso_sharing *s)
{
    const iso_graph *g = &s->pass->llama.plan.graph;
    const size_t enough = (size_t)ISO_CEIL_DIV(s->trained->chunks, BUCKETS) * ISO_SQUARES_CHUNK;
    size_t values = 0;
    for (size_t i = 0; i < g->uses.count; i++) {
        const iso_use *use = &g->uses.items[i];
        iso_shared_use shared = {entry_of(s, use->parameter), use->total, .leads = true};
        for (size_t later = i + 1; later < g->uses.count; later++)
            shared.leads &= g->uses.items[later].parameter != use->parameter;
        ISO_TRY(iso_push(&s->uses, shared));
        values += ISO_ROUND_UP((size_t)use->total->rows * use->total->cols, ISO_SQUARES_CHUNK);
        if (values >= enough || i + 1 == g->uses.count) {
            ISO_TRY(iso_push(&s->bucket_ends, i + 1));
            values = 0;
        }
    }
    return ISO_OK;
}

static size_t nodes_until_written(const iso_graph *g, const iso_tensor *t)
{
    size_t count = g->nodes.count;
    while (g->nodes.items[count - 1]->out[0] != t)
        count--;
    return count;
}

/* Once it has been sent and summed, a gradient leaves its place in the arena to later ones. */
static void hold(iso_tensor *t, int bucket)
{
    t->held = true;
    t->held_from = bucket;
    t->held_to = bucket + ISO_BUCKETS_AHEAD;
}

static iso_status cut_pass(iso_sharing *s)
{
    iso_graph *g = &s->pass->llama.plan.graph;
    size_t cut = 0;
    for (int bucket = 0; bucket < (int)s->bucket_ends.count; bucket++) {
        if (bucket)
            ISO_TRY(iso_push(&g->cuts, cut));
        for (iso_shared_use *use = iso_bucket_start(s, bucket); use < iso_bucket_start(s, bucket + 1);
             use++) {
            const size_t written = nodes_until_written(g, use->total);
            cut = ISO_MAX(cut, written);
            hold(use->total, bucket);
            if (use->entry->own.count && s->ranks->count > 1) {
                use->received = iso_tensor_new(g, ISO_F32, s->ranks->count - 1, (int)use->entry->own.count);
                hold(use->received, bucket);
            }
        }
    }
    return ISO_OK;
}

/* Element-wise kernels work on tiles, which one long row would leave nearly empty. */
iso_tensor *iso_shard_tensor(iso_graph *g, const iso_shared_use *use, void *const *home)
{
    const size_t count = use->entry->own.count, cols = count % ISO_BLOCK ? count : ISO_BLOCK;
    return iso_external(g, "shard", ISO_F32, (int)(count / cols), (int)cols, home);
}

static iso_status plan_sums(iso_sharing *s)
{
    iso_graph *g = &s->sums.graph;
    s->round = iso_input(g, ISO_I32, NULL, 1, sizeof(iso_shard_sum) / sizeof(int32_t));
    for (int bucket = 0; bucket < (int)s->bucket_ends.count; bucket++) {
        if (bucket)
            ISO_TRY(iso_push(&g->cuts, g->nodes.count));
        for (iso_shared_use *use = iso_bucket_start(s, bucket); use < iso_bucket_start(s, bucket + 1);
             use++) {
            if (!use->entry->own.count)
                continue;
            const iso_tensor *like = use->received;
            iso_tensor *others =
                like ? iso_external(g, "received", ISO_F32, like->rows, like->cols, &use->own_received)
                     : NULL;
            iso_tensor *own = iso_shard_tensor(g, use, &use->own_total);
            iso_add_shards(g, others, own, s->ranks->rank, s->round,
                           iso_shard_tensor(g, use, &use->sum.data));
        }
    }
    return iso_plan_make(&s->sums, s->trained->runtime);
}

iso_status iso_sharing_plan(iso_sharing *s, iso_pass *pass, iso_trained_list *trained)
{
    *s = (iso_sharing){trained->runtime->ranks, pass, trained};
    ISO_TRY(list_uses(s));
    ISO_TRY(cut_pass(s));
    ISO_TRY(iso_plan_make(&pass->llama.plan, trained->runtime));
    ISO_TRY(plan_sums(s));
    return iso_plan_shared_update(s);
}

size_t iso_sharing_bytes(const iso_sharing *s)
{
    size_t bytes = s->sums.layout.bytes + s->update.layout.bytes;
    for (size_t i = 0; i < s->uses.count; i++)
        bytes += s->uses.items[i].entry->own.count * sizeof(float);
    return bytes;
}

iso_status iso_sharing_load(iso_sharing *s)
{
    const iso_plan *plan = &s->pass->llama.plan;
    for (iso_shared_use *use = s->uses.items; use < s->uses.items + s->uses.count; use++) {
        const iso_trained *entry = use->entry;
        if (!entry->own.count)
            continue;
        ISO_TRY(iso_buffer_allocate(plan->runtime, entry->own.count * sizeof(float), &use->sum));
        use->own_total = (float *)iso_plan_view(plan, use->total).data + entry->own.first;
        use->own_received = iso_plan_view(plan, use->received).data;
        use->own_weights = (float *)entry->parameter->values.data + entry->own.first;
        use->own_mask = entry->mask ? (float *)entry->mask->data + entry->own.first : NULL;
    }
    ISO_TRY(iso_plan_load(&s->sums, NULL));
    return iso_plan_load(&s->update, NULL);
}

void iso_sharing_free(iso_sharing *s)
{
    iso_plan_free(&s->sums);
    iso_plan_free(&s->update);
    for (size_t i = 0; i < s->uses.count; i++)
        iso_buffer_free(s->trained->runtime, &s->uses.items[i].sum);
    free(s->uses.items);
    free(s->bucket_ends.items);
    *s = (iso_sharing){0};
}
