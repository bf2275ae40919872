#include "support/threads_as_ranks.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    iso_peers peers;
    pthread_t thread;
    ISO_ARRAY(iso_parcel) slots[ISO_EXCHANGES];
    bool under_way[ISO_EXCHANGES];
    const uint8_t *merged;
} member;

static struct {
    member members[MOST_RANKS];
    pthread_barrier_t barrier;
    pthread_mutex_t turn;
    void (*work)(iso_ranks *ranks, void *context);
    void *context;
} world = {.turn = PTHREAD_MUTEX_INITIALIZER};

static void require(bool condition, const char *fault)
{
    if (condition)
        return;
    fprintf(stderr, "a rank failed: %s\n", fault);
    abort();
}

void require_ok(iso_status status)
{
    require(status == ISO_OK, iso_error_message());
}

static void meet(void)
{
    pthread_mutex_unlock(&world.turn);
    pthread_barrier_wait(&world.barrier);
    pthread_mutex_lock(&world.turn);
}

static iso_status post(iso_link *link, int slot, const iso_parcel *parcels, int count)
{
    member *self = (member *)link;
    require(!self->under_way[slot], "a slot is in use");
    self->under_way[slot] = true;
    self->slots[slot].count = 0;
    for (int i = 0; i < count; i++) {
        require_ok(iso_push(&self->slots[slot], parcels[i]));
        if (!parcels[i].sends)
            memset(parcels[i].data, 0xff, parcels[i].bytes);
    }
    return ISO_OK;
}

/* NULL after the last. */
static const iso_parcel *next_parcel(const member *m, int slot, size_t *at, int peer, bool sends)
{
    while (*at < m->slots[slot].count) {
        const iso_parcel *parcel = &m->slots[slot].items[(*at)++];
        if (parcel->peer == peer && parcel->sends == sends)
            return parcel;
    }
    return NULL;
}

static void take_parcels(const member *self, const member *sender, int slot)
{
    for (size_t sent = 0, received = 0;;) {
        const iso_parcel *from = next_parcel(sender, slot, &sent, self->peers.rank, true);
        const iso_parcel *to = next_parcel(self, slot, &received, sender->peers.rank, false);
        if (!from && !to)
            return;
        require(from && to && from->bytes == to->bytes, "the ends of a parcel do not match");
        memcpy(to->data, from->data, to->bytes);
    }
}

static iso_status wait_for(iso_link *link, int slot)
{
    member *self = (member *)link;
    require(self->under_way[slot], "nothing was posted");
    meet();
    for (int rank = 0; rank < self->peers.count; rank++)
        take_parcels(self, &world.members[rank], slot);
    meet();
    self->under_way[slot] = false;
    return ISO_OK;
}

static iso_status merge(iso_peers *peers, void *data, size_t bytes)
{
    uint8_t *all = calloc(bytes, 1);
    require(all, "out of memory");
    ((member *)peers)->merged = data;
    meet();
    for (int rank = 0; rank < peers->count; rank++)
        for (size_t i = 0; i < bytes; i++)
            all[i] |= world.members[rank].merged[i];
    meet();
    memcpy(data, all, bytes);
    free(all);
    return ISO_OK;
}

static void close_link(iso_link *link, bool orderly)
{
    require(orderly, iso_error_message());
    for (int slot = 0; slot < ISO_EXCHANGES; slot++)
        free(((member *)link)->slots[slot].items);
}

static void *serve(void *peers)
{
    iso_ranks *ranks;
    pthread_mutex_lock(&world.turn);
    require_ok(iso_ranks_open(peers, &ranks));
    world.work(ranks, world.context);
    pthread_mutex_unlock(&world.turn);
    return NULL;
}

void run_as_ranks(int count, void (*work)(iso_ranks *ranks, void *context), void *context)
{
    world.work = work;
    world.context = context;
    pthread_barrier_init(&world.barrier, NULL, count);
    for (int rank = 0; rank < count; rank++) {
        member *m = &world.members[rank];
        *m = (member){{{"threads", post, wait_for, close_link}, rank, count, merge}};
        require(pthread_create(&m->thread, NULL, serve, m) == 0, "cannot start a thread");
    }
    for (int rank = 0; rank < count; rank++)
        pthread_join(world.members[rank].thread, NULL);
    pthread_barrier_destroy(&world.barrier);
}
