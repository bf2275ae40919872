#include "ranks/staged.h"

#include <stdlib.h>

#include "base/array.h"
#include "base/error.h"

typedef struct {
    ISO_ARRAY(iso_parcel) asked, staged; /* the same parcels, on the device and in `bytes` */
    ISO_ARRAY(char) bytes;
} exchange;

typedef struct {
    iso_link link;
    iso_backend *backend;
    iso_link *host;
    exchange slots[ISO_EXCHANGES];
} staged_link;

/* What goes to one rank after another is fetched once. */
static bool repeats(const iso_parcel *parcels, int i)
{
    const iso_parcel *m = parcels + i;
    return i && m->sends && m[-1].sends && m->data == m[-1].data && m->bytes == m[-1].bytes;
}

static iso_status post(iso_link *link, int slot, const iso_parcel *parcels, int count)
{
    staged_link *self = (staged_link *)link;
    exchange *e = &self->slots[slot];
    size_t bytes = 0;
    for (int i = 0; i < count; i++)
        bytes += repeats(parcels, i) ? 0 : parcels[i].bytes;
    e->asked.count = e->staged.count = e->bytes.count = 0;
    ISO_TRY(iso_reserve(&e->bytes, bytes));
    for (int i = 0; i < count; i++) {
        iso_parcel staged = parcels[i];
        e->bytes.count += repeats(parcels, i) ? 0 : staged.bytes;
        staged.data = e->bytes.items + e->bytes.count - staged.bytes;
        if (staged.sends && !repeats(parcels, i))
            ISO_TRY(self->backend->download(self->backend, staged.data, parcels[i].data, staged.bytes));
        ISO_TRY(iso_push(&e->asked, parcels[i]));
        ISO_TRY(iso_push(&e->staged, staged));
    }
    return self->host->post(self->host, slot, e->staged.items, count);
}

static iso_status wait_for(iso_link *link, int slot)
{
    staged_link *self = (staged_link *)link;
    const exchange *e = &self->slots[slot];
    ISO_TRY(self->host->wait(self->host, slot));
    for (size_t i = 0; i < e->asked.count; i++)
        if (!e->asked.items[i].sends)
            ISO_TRY(self->backend->upload(self->backend, e->asked.items[i].data, e->staged.items[i].data,
                                          e->asked.items[i].bytes));
    return ISO_OK;
}

static void close_link(iso_link *link, bool orderly)
{
    (void)orderly;
    staged_link *self = (staged_link *)link;
    for (exchange *e = self->slots; e < self->slots + ISO_EXCHANGES; e++) {
        free(e->asked.items);
        free(e->staged.items);
        free(e->bytes.items);
    }
    free(self);
}

iso_status iso_staged_link_open(iso_backend *backend, iso_link *host, iso_link **link)
{
    staged_link *self = malloc(sizeof *self);
    if (!self)
        return iso_no_memory();
    *self = (staged_link){{host->name, post, wait_for, close_link}, backend, host};
    *link = &self->link;
    return ISO_OK;
}
