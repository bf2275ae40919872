/* Clipping and AdamW on each rank's shards, and the exchange of the new weights. */
#include "base/error.h"
#include "train/sharing.h"

enum { SQUARES_STAGE, CLIP_STAGE, FIRST_UPDATE_STAGE };

/* The parameter's gradient takes the place of its leading use's sum. */
static void add_gradient(iso_sharing *s, iso_shared_use *use)
{
    iso_graph *g = &s->update.graph;
    iso_trained *entry = use->entry;
    iso_tensor *gradient = iso_shard_tensor(g, use, &use->sum.data);
    for (size_t i = use - s->uses.items; i-- > 0;)
        if (s->uses.items[i].entry == entry)
            iso_add_shards(g, NULL, iso_shard_tensor(g, use, &s->uses.items[i].sum.data), 0, s->add_one,
                           gradient);
    if (entry->mask) {
        gradient = iso_multiply(g, gradient, iso_shard_tensor(g, use, &use->own_mask));
        gradient->storage = ISO_EXTERNAL;
        gradient->home = &use->sum.data;
    }
    iso_squares_into(g, gradient, s->own_squares,
                     entry->first_chunk + (int)(entry->own.first / ISO_SQUARES_CHUNK));
    entry->gradient = gradient;
}

static bool updates_here(const iso_shared_use *use)
{
    return use->leads && use->entry->own.count;
}

iso_status iso_plan_shared_update(iso_sharing *s)
{
    iso_graph *g = &s->update.graph;
    s->add_one = iso_input(g, ISO_I32, NULL, 1, sizeof(iso_shard_sum) / sizeof(int32_t));
    s->constants = iso_input(g, ISO_I32, NULL, 1, sizeof(iso_adamw) / sizeof(int32_t));
    s->squares = iso_input(g, ISO_F32, NULL, 1, s->trained->chunks);
    s->own_squares = iso_tensor_like(g, s->squares);
    s->own_squares->storage = ISO_OUTPUT; /* so the other ranks' chunks stay zeros */
    for (iso_shared_use *use = s->uses.items; use < s->uses.items + s->uses.count; use++)
        if (updates_here(use))
            add_gradient(s, use);
    ISO_TRY(iso_push(&g->cuts, g->nodes.count));
    s->clip = iso_clip(g, s->squares, (float)s->pass->options->max_grad_norm);
    s->clip->storage = ISO_OUTPUT;
    for (int bucket = 0; bucket < (int)s->bucket_ends.count; bucket++) {
        ISO_TRY(iso_push(&g->cuts, g->nodes.count));
        for (iso_shared_use *use = iso_bucket_start(s, bucket); use < iso_bucket_start(s, bucket + 1); use++)
            if (updates_here(use))
                iso_update_trained(g, s->trained, use->entry, iso_shard_tensor(g, use, &use->own_weights),
                                   use->entry->gradient, s->clip, s->constants);
    }
    return iso_plan_make(&s->update, s->trained->runtime);
}

static iso_status list_weights(iso_ranks *ranks, const iso_trained *entry)
{
    float *values = entry->parameter->values.data;
    for (int distance = 1; distance < ranks->count; distance++) {
        const int from = (ranks->rank + ranks->count - distance) % ranks->count;
        const iso_shard shard = iso_shard_of_rank(entry, from, ranks->count);
        ISO_TRY(iso_ranks_receive(ranks, from, values + shard.first, shard.count * sizeof(float)));
    }
    for (int distance = 1; distance < ranks->count; distance++)
        ISO_TRY(iso_ranks_send(ranks, (ranks->rank + distance) % ranks->count, values + entry->own.first,
                               entry->own.count * sizeof(float)));
    return ISO_OK;
}

static iso_status post_weights(iso_sharing *s, int bucket)
{
    for (const iso_shared_use *use = iso_bucket_start(s, bucket); use < iso_bucket_start(s, bucket + 1);
         use++)
        if (use->leads)
            ISO_TRY(list_weights(s->ranks, use->entry));
    return iso_ranks_post(s->ranks, bucket);
}

iso_status iso_share_weights(iso_sharing *s, bool updates)
{
    const int buckets = (int)s->bucket_ends.count;
    for (int bucket = 0; bucket < buckets + ISO_BUCKETS_AHEAD; bucket++) {
        if (bucket < buckets && updates)
            ISO_TRY(iso_plan_run_stage(&s->update, FIRST_UPDATE_STAGE + bucket));
        if (bucket < buckets)
            ISO_TRY(post_weights(s, bucket));
        if (bucket >= ISO_BUCKETS_AHEAD)
            ISO_TRY(iso_ranks_wait(s->ranks, bucket - ISO_BUCKETS_AHEAD));
    }
    return ISO_OK;
}

iso_status iso_sharing_update(iso_sharing *s, iso_adamw constants, float *squares, float *norm)
{
    iso_plan *plan = &s->update;
    const size_t bytes = s->trained->chunks * sizeof(float);
    *(iso_shard_sum *)iso_plan_host(plan, s->add_one) = (iso_shard_sum){1, true};
    *(iso_adamw *)iso_plan_host(plan, s->constants) = constants;
    ISO_TRY(iso_plan_run(plan, ISO_LAST_PART + SQUARES_STAGE));
    memcpy(squares, iso_plan_host(plan, s->own_squares), bytes);
    ISO_TRY(iso_ranks_merge(s->ranks, squares, bytes));
    memcpy(iso_plan_host(plan, s->squares), squares, bytes);
    ISO_TRY(iso_plan_run(plan, ISO_LAST_PART + CLIP_STAGE));
    *norm = *(const float *)iso_plan_host(plan, s->clip);
    return isfinite(*norm) ? iso_share_weights(s, true) : ISO_OK;
}
