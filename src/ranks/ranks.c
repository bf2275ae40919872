#include "ranks/ranks.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/system.h"
#include "ranks/staged.h"

typedef struct {
    char host[_POSIX_HOST_NAME_MAX + 1];
    int first_core;
    bool host_memory, has_link;
} member;

static member describe_self(const iso_backend *backend)
{
    member self;
    memset(&self, 0, sizeof self);
    gethostname(self.host, sizeof self.host - 1);
    self.first_core = iso_first_core();
    self.host_memory = backend && backend->host_memory;
    self.has_link = backend && backend->open_link;
    return self;
}

/* `backend` is NULL until there is one. `links` counts the ranks whose devices have a link of their own. */
static iso_status meet(iso_ranks *ranks, const iso_backend *backend, int *links)
{
    member *all = calloc(ranks->count, sizeof *all);
    if (!all)
        return iso_no_memory();
    const member self = describe_self(backend);
    memcpy(&all[ranks->rank], &self, sizeof self);
    const iso_status status = iso_ranks_merge(ranks, all, ranks->count * sizeof *all);
    ranks->place = *links = 0;
    ranks->core_sharers = ranks->memory_sharers = 1;
    for (int i = 0; i < ranks->count; i++) {
        *links += all[i].has_link;
        if (i == ranks->rank || strcmp(all[i].host, self.host) != 0)
            continue;
        ranks->place += i < ranks->rank;
        ranks->core_sharers += all[i].first_core == self.first_core;
        ranks->memory_sharers += all[i].host_memory && self.host_memory;
    }
    free(all);
    return status;
}

iso_status iso_ranks_open(iso_peers *peers, iso_ranks **ranks)
{
    if (!(*ranks = malloc(sizeof **ranks))) {
        peers->link.close(&peers->link, false);
        return iso_no_memory();
    }
    **ranks = (iso_ranks){peers->rank, peers->count, .peers = peers};
    int links;
    const iso_status status = meet(*ranks, NULL, &links);
    if (status) {
        iso_ranks_abandon(*ranks);
        iso_ranks_close(*ranks);
        *ranks = NULL;
    }
    return status;
}

static iso_status choose_link(iso_ranks *ranks, iso_backend *backend)
{
    int links;
    ISO_TRY(meet(ranks, backend, &links));
    if (links == ranks->count)
        ISO_TRY(backend->open_link(backend, ranks->peers, &ranks->link, &ranks->detour));
    else if (links)
        ranks->detour = "not every rank has one";
    if (ranks->link)
        return ISO_OK;
    if (!backend->host_memory)
        return iso_staged_link_open(backend, &ranks->peers->link, &ranks->link);
    ranks->link = &ranks->peers->link;
    return ISO_OK;
}

iso_status iso_ranks_connect(iso_ranks *ranks, iso_backend *backend)
{
    const iso_status status = choose_link(ranks, backend);
    if (status)
        iso_ranks_abandon(ranks);
    return status;
}

/* The peers stop first, as they may be writing to a staged link's memory. */
static void leave(iso_ranks *ranks, bool orderly)
{
    if (!ranks || !ranks->peers)
        return;
    iso_link *host = &ranks->peers->link, *device = ranks->link == host ? NULL : ranks->link;
    host->close(host, orderly);
    if (device)
        device->close(device, orderly);
    ranks->peers = NULL;
    ranks->link = NULL;
}

void iso_ranks_abandon(iso_ranks *ranks)
{
    leave(ranks, false);
}

void iso_ranks_close(iso_ranks *ranks)
{
    leave(ranks, true);
    if (ranks)
        free(ranks->queue.items);
    free(ranks);
}

static iso_status require_peers(const iso_ranks *ranks)
{
    return ranks->peers ? ISO_OK : iso_fail(ISO_IO, "this rank has left the others after a failure");
}

iso_status iso_ranks_merge(iso_ranks *ranks, void *data, size_t bytes)
{
    ISO_TRY(require_peers(ranks));
    return ranks->peers->merge(ranks->peers, data, bytes);
}

iso_status iso_ranks_tell(iso_ranks *ranks, void *data, size_t bytes)
{
    if (ranks->rank)
        memset(data, 0, bytes);
    return iso_ranks_merge(ranks, data, bytes);
}

static iso_status share_failure(iso_ranks *ranks, uint8_t *statuses)
{
    char message[1024] = "";
    ISO_TRY(iso_ranks_merge(ranks, statuses, ranks->count));
    int first = 0, failures = 0;
    for (int i = ranks->count; i-- > 0;)
        if (statuses[i])
            first = i, failures++;
    if (!failures)
        return ISO_OK;
    if (first == ranks->rank)
        snprintf(message, sizeof message, "%s", iso_error_message());
    ISO_TRY(iso_ranks_merge(ranks, message, sizeof message));
    ranks->failed_together = true;
    return failures == ranks->count ? iso_fail(statuses[first], "%s", message)
                                    : iso_fail(statuses[first], "rank %d: %s", first, message);
}

iso_status iso_ranks_agree(iso_ranks *ranks, iso_status status)
{
    if (!ranks)
        return status;
    uint8_t *statuses = calloc(ranks->count, 1);
    if (statuses)
        statuses[ranks->rank] = (uint8_t)status;
    ranks->failed_together = false;
    status = statuses ? share_failure(ranks, statuses) : iso_no_memory();
    free(statuses);
    if (status && !ranks->failed_together)
        iso_ranks_abandon(ranks);
    return status;
}

iso_status iso_ranks_send(iso_ranks *ranks, int peer, void *data, size_t bytes)
{
    return bytes ? iso_push(&ranks->queue, (iso_parcel){data, bytes, peer, true}) : ISO_OK;
}

iso_status iso_ranks_receive(iso_ranks *ranks, int peer, void *data, size_t bytes)
{
    return bytes ? iso_push(&ranks->queue, (iso_parcel){data, bytes, peer, false}) : ISO_OK;
}

iso_status iso_ranks_post(iso_ranks *ranks, int exchange)
{
    const int count = (int)ranks->queue.count;
    ranks->queue.count = 0;
    ISO_TRY(require_peers(ranks));
    return ranks->link->post(ranks->link, exchange % ISO_EXCHANGES, ranks->queue.items, count);
}

iso_status iso_ranks_wait(iso_ranks *ranks, int exchange)
{
    return ranks->link->wait(ranks->link, exchange % ISO_EXCHANGES);
}
