/* Moving the ranks' shards to and from one file, which is that of a process that is alone. */
#include <stdlib.h>

#include "base/error.h"
#include "graph/view.h"
#include "train/sharing.h"

typedef struct {
    iso_sharing *sharing;
    const iso_shadow *given;
    iso_shadow *whole; /* where the first rank holds each while it reads or writes it */
} transfer;

static bool holds_weights(const iso_shadow *shadow)
{
    return shadow->data == shadow->parameter->values.data;
}

static iso_status move_shards(const transfer *t, int index, bool gathers)
{
    iso_ranks *ranks = t->sharing->ranks;
    const iso_trained *entry = &t->sharing->trained->items[index];
    const iso_shadow *given = &t->given[index];
    const size_t unit = iso_value_bytes(given->type);
    const bool in_place = holds_weights(given);
    if (in_place && gathers)
        return ISO_OK;
    if (ranks->rank || !in_place) {
        void *own = in_place ? (char *)given->data + entry->own.first * unit : given->data;
        ISO_TRY((gathers ? iso_ranks_send : iso_ranks_receive)(ranks, 0, own, entry->own.count * unit));
    }
    for (int peer = in_place; !ranks->rank && peer < ranks->count; peer++) {
        const iso_shard shard = iso_shard_of_rank(entry, peer, ranks->count);
        char *place = (char *)t->whole[index].data + shard.first * unit;
        ISO_TRY((gathers ? iso_ranks_receive : iso_ranks_send)(ranks, peer, place, shard.count * unit));
    }
    ISO_TRY(iso_ranks_post(ranks, 0));
    return iso_ranks_wait(ranks, 0);
}

static iso_status gather(void *context, int index)
{
    return move_shards(context, index, true);
}

static iso_status scatter(void *context, int index)
{
    return move_shards(context, index, false);
}

/* Between steps, the place of a parameter's gradient in the arena is free. */
static iso_status open_transfer(iso_sharing *s, const iso_shadow *shadows, transfer *t)
{
    *t = (transfer){s, shadows, calloc(s->trained->count, sizeof *t->whole)};
    if (!t->whole)
        return iso_no_memory();
    for (const iso_shared_use *use = s->uses.items; use < s->uses.items + s->uses.count; use++) {
        const size_t i = use->entry - s->trained->items;
        t->whole[i] = shadows[i];
        if (!holds_weights(&shadows[i]))
            t->whole[i].data = iso_plan_view(&s->pass->llama.plan, use->total).data;
    }
    return ISO_OK;
}

static iso_status follow(const iso_shadow_hooks *hooks, int count)
{
    for (int i = 0; i < count; i++) {
        ISO_TRY(hooks->before(hooks->context, i));
        if (hooks->after)
            ISO_TRY(hooks->after(hooks->context, i));
    }
    return ISO_OK;
}

iso_status iso_sharing_write(iso_sharing *s, const iso_shadow *shadows, const char *path, char sha256[65])
{
    transfer t;
    ISO_TRY(open_transfer(s, shadows, &t));
    const iso_shadow_hooks hooks = {gather, NULL, &t};
    const int count = (int)s->trained->count;
    const iso_status status =
        s->ranks->rank ? follow(&hooks, count)
                       : iso_write_shadows(s->pass->llama.model, t.whole, count, &hooks, path, sha256);
    free(t.whole);
    return status;
}

/* Gathering first keeps the zeros that lie between a parameter's slices, which no file holds. */
iso_status iso_sharing_read(iso_sharing *s, const iso_shadow *shadows, const char *path)
{
    transfer t;
    ISO_TRY(open_transfer(s, shadows, &t));
    const iso_shadow_hooks hooks = {gather, scatter, &t};
    const int count = (int)s->trained->count;
    const iso_status status = s->ranks->rank
                                  ? follow(&hooks, count)
                                  : iso_read_shadows(s->pass->llama.model, t.whole, count, &hooks, path);
    free(t.whole);
    return !status && holds_weights(shadows) ? iso_share_weights(s, false) : status;
}
