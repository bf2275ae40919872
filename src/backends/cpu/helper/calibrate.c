/* Finding the share at which host and helper finish soonest, by timing the product itself. */
#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/helper/state.h"
#include "base/disk_cache.h"
#include "base/system.h"
#include "graph/backend.h"

enum { ROWS = 512, RUNS = 3 }; /* a full pass of a prompt; the first run warms up */

static const double WORTHWHILE = 1.05;

/* Infinite if the helper cannot take that share. */
static double time_at(iso_helper *h, const iso_call *call, const iso_offer *offer, double fraction)
{
    const size_t room = h->device.memory - h->report.bytes;
    iso_held held;
    if (fraction && (iso_share_bytes(offer, fraction) > room || !iso_hold_share(h, offer, fraction, &held)))
        return INFINITY;
    double best = INFINITY;
    for (int run = 0; run < RUNS; run++) {
        const double started = iso_seconds();
        if (fraction)
            iso_run_shared(h, call, &held);
        else
            h->kernels->ops[call->kind].run(call, h->cpu);
        best = fmin(best, iso_seconds() - started);
    }
    if (fraction)
        iso_drop_share(h, &held);
    return best;
}

/* Doubles the share for as long as that helps, so a slow helper is never given much, and then tries the
 * neighbours of the best. */
static double search(iso_helper *h, const iso_call *call, const iso_offer *offer)
{
    const double alone = time_at(h, call, offer, 0);
    double best = 0, least = alone;
    for (int eighths = 1; eighths <= 8; eighths *= 2) {
        if (!iso_share_bytes(offer, eighths / 8.0))
            continue;
        const double seconds = time_at(h, call, offer, eighths / 8.0);
        if (seconds > least * WORTHWHILE * WORTHWHILE)
            break;
        if (seconds < least)
            best = eighths / 8.0, least = seconds;
    }
    const double near[] = {best * 0.75, best * 0.875, best * 1.25, best * 1.5};
    for (size_t i = 0; i < ISO_COUNT(near); i++) {
        const double seconds = near[i] > 0 && near[i] < 1 ? time_at(h, call, offer, near[i]) : INFINITY;
        if (seconds < least)
            best = near[i], least = seconds;
    }
    return least * WORTHWHILE <= alone ? best : 0;
}

/* Negative if something went wrong, so that nothing is cached. */
static double measure(iso_helper *h, const iso_offer *offer)
{
    const iso_view *weight = &offer->weight;
    iso_call call = {ISO_OP_PRODUCT,
                     .in = {{NULL, NULL, ISO_ROW_PACK, ROWS, weight->cols, .x8 = weight->x8}, *weight},
                     .out = {{NULL, NULL, ISO_F32, ROWS, weight->rows}}};
    const size_t in_bytes = ISO_ROUND_UP(iso_cpu_view_bytes(&call.in[0]), ISO_ALIGNMENT);
    char *memory = aligned_alloc(ISO_ALIGNMENT, in_bytes + iso_cpu_view_bytes(&call.out[0]));
    if (!memory)
        return -1;
    call.in[0].data = memset(memory, 0, in_bytes);
    call.out[0].data = memory + in_bytes;
    iso_helper_report before = h->report;
    const int errors = h->errors;
    const double fraction = search(h, &call, offer);
    free(memory);
    before.trouble = h->report.trouble;
    h->report = before;
    return before.trouble || h->errors > errors ? -1 : fraction;
}

double iso_calibrate(iso_helper *h, const iso_offer *offer)
{
    const iso_view *w = &offer->weight;
    char what[320], key[ISO_SHA256_HEX], folder[PATH_MAX];
    snprintf(what, sizeof what, "%s; %s; %s; %d x %d in %d, %d", ISOBIT_VERSION, h->host, h->device.name,
             w->rows, w->cols, offer->parts, w->x8);
    const bool caches = iso_disk_cache_folder("shares", folder) && !iso_sha256(what, strlen(what), key);
    double fraction;
    iso_cached_part part = {NULL, sizeof fraction};
    iso_mapping mapping;
    if (caches && iso_disk_cache_map(folder, key, &part, 1, &mapping)) {
        memcpy(&fraction, part.data, sizeof fraction);
        iso_unmap_file(&mapping);
        return fraction;
    }
    fraction = measure(h, offer);
    part.data = &fraction;
    if (caches && fraction >= 0)
        iso_disk_cache_store(folder, key, &part, 1);
    return fmax(fraction, 0);
}
