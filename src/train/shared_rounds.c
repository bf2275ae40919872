/* The passes of a shared step, and the exchange of gradients behind the backward pass. */
#include "base/error.h"
#include "train/sharing.h"

/* Rank r has the round's r-th group, if that is below `sum.count`. */
typedef struct {
    iso_shard_sum sum;
    const iso_bin *first, *end; /* of this rank's group, or NULL */
} step_round;

/* Moves `next` past the round's groups. One without targets has a gradient of +0, and is left out. */
static void deal(const iso_ranks *ranks, const iso_bins *bins, const iso_bin **next, step_round *round)
{
    *round = (step_round){{.adds = round->sum.count > 0}};
    while (*next < bins->bins.items + bins->bin_count && round->sum.count < ranks->count) {
        const iso_bin *first = *next;
        while ((*next)->group == first->group)
            ++*next;
        if ((*next)->first_target > first->first_target && round->sum.count++ == ranks->rank)
            round->first = first, round->end = *next;
    }
}

static iso_status post_bucket(iso_sharing *s, int bucket, const step_round *round)
{
    iso_ranks *ranks = s->ranks;
    for (const iso_shared_use *use = iso_bucket_start(s, bucket); use < iso_bucket_start(s, bucket + 1);
         use++) {
        float *total = iso_plan_view(&s->pass->llama.plan, use->total).data;
        const size_t own = use->entry->own.count;
        /* Each rank starts with its neighbour, so that they do not all call on the same one. */
        for (int distance = 1; distance < ranks->count; distance++) {
            const int to = (ranks->rank + distance) % ranks->count;
            const int from = (ranks->rank + ranks->count - distance) % ranks->count;
            const iso_shard shard = iso_shard_of_rank(use->entry, to, ranks->count);
            if (own && from < round->sum.count)
                ISO_TRY(iso_ranks_receive(ranks, from,
                                          (float *)use->own_received + (from - (from > ranks->rank)) * own,
                                          own * sizeof(float)));
            if (round->first)
                ISO_TRY(iso_ranks_send(ranks, to, total + shard.first, shard.count * sizeof(float)));
        }
    }
    return iso_ranks_post(ranks, bucket);
}

/* Runs the group's last pass, which has been filled. A rank without a group only receives and adds. */
static iso_status run_and_exchange(iso_sharing *s, const step_round *round)
{
    const int buckets = (int)s->bucket_ends.count;
    *(iso_shard_sum *)iso_plan_host(&s->sums, s->round) = round->sum;
    for (int stage = 0; stage < buckets + ISO_BUCKETS_AHEAD; stage++) {
        if (stage < buckets && round->first)
            ISO_TRY(iso_plan_run_stage(&s->pass->llama.plan, stage));
        if (stage < buckets)
            ISO_TRY(post_bucket(s, stage, round));
        if (stage >= ISO_BUCKETS_AHEAD) {
            ISO_TRY(iso_ranks_wait(s->ranks, stage - ISO_BUCKETS_AHEAD));
            ISO_TRY(iso_plan_run_stage(&s->sums, stage - ISO_BUCKETS_AHEAD));
        }
    }
    return ISO_OK;
}

static iso_status run_stages(iso_plan *plan)
{
    for (int stage = 0; stage <= (int)plan->graph.cuts.count; stage++)
        ISO_TRY(iso_plan_run_stage(plan, stage));
    return ISO_OK;
}

static iso_status run_round(iso_sharing *s, iso_pass *pass, const iso_bins *bins, const step_round *round,
                            const iso_document *documents, float *log_probs)
{
    const bool exchanges = pass == s->pass;
    if (!round->first)
        return exchanges ? run_and_exchange(s, round) : ISO_OK;
    for (const iso_bin *first = round->first, *end; first < round->end; first = end) {
        end = first + ISO_MIN(pass->bins, round->end - first);
        ISO_TRY(iso_pass_fill(pass, bins, first, end, documents));
        ISO_TRY(exchanges && end == round->end ? run_and_exchange(s, round) : run_stages(&pass->llama.plan));
        iso_pass_collect(pass, first->first_target, log_probs);
    }
    return ISO_OK;
}

iso_status iso_sharing_run(iso_sharing *s, iso_pass *pass, const iso_bins *bins,
                           const iso_document *documents, float *log_probs)
{
    const size_t bytes = bins->targets * sizeof(float);
    memset(log_probs, 0, bytes);
    if (pass->options->entropy) {
        ISO_TRY(iso_reserve(&pass->entropies, (size_t)bins->targets));
        memset(pass->entropies.items, 0, bytes);
    }
    const iso_bin *next = bins->bins.items;
    step_round round = {0};
    for (deal(s->ranks, bins, &next, &round); round.sum.count; deal(s->ranks, bins, &next, &round))
        ISO_TRY(run_round(s, pass, bins, &round, documents, log_probs));
    if (pass->options->entropy)
        ISO_TRY(iso_ranks_merge(s->ranks, pass->entropies.items, bytes));
    return iso_ranks_merge(s->ranks, log_probs, bytes);
}
