/* A helper's life: opening, the weights that it holds, and its circuit breaker. */
#include <stdlib.h>

#include "backends/cpu/helper/state.h"
#include "base/error.h"

enum { MOST_ERRORS = 3, FEWEST_ROWS = 64, OPENING_PATIENCE = 12 /* it may compile its kernels */ };

static const double SLOWEST_RATE = 1e9; /* multiply-adds, or bytes, a second */

bool iso_helper_await(iso_helper *h, iso_order *order)
{
    const iso_helper_shape s = order->shape;
    const double work = (double)s.rows * s.cols * s.blocks * ISO_BLOCK + (double)order->in_bytes;
    const double patience = h->settings.patience * (order->verb == ISO_COURIER_OPEN ? OPENING_PATIENCE : 1);
    const iso_courier_result result = iso_courier_wait(h->courier, patience + work / SLOWEST_RATE, order);
    if (result == ISO_COURIER_HUNG) {
        h->hung = true;
        h->report.trouble = "it stopped answering";
    } else if (iso_courier_device(h->courier)) {
        h->device = *iso_courier_device(h->courier);
    }
    if (result == ISO_COURIER_FAILED && ++h->errors == MOST_ERRORS)
        h->report.trouble = "it kept failing";
    return result == ISO_COURIER_DONE;
}

bool iso_helper_order(iso_helper *h, iso_order *order)
{
    if (h->hung || (h->report.trouble && order->verb != ISO_COURIER_DROP))
        return false;
    iso_courier_send(h->courier, *order);
    return iso_helper_await(h, order);
}

bool iso_helper_reserve(iso_helper *h, size_t in_bytes, size_t out_bytes)
{
    if (in_bytes <= h->in_bytes && out_bytes <= h->out_bytes)
        return !h->report.trouble;
    iso_order order = {ISO_COURIER_RESERVE, .in_bytes = ISO_MAX(in_bytes, h->in_bytes),
                       .out_bytes = ISO_MAX(ISO_MAX(out_bytes, h->out_bytes), sizeof(float))};
    const bool reserved = iso_helper_order(h, &order);
    h->in_bytes = reserved ? order.in_bytes : 0;
    h->out_bytes = reserved ? order.out_bytes : 0;
    return reserved;
}

iso_status iso_helper_open(const iso_helper_settings *settings, const char *host,
                           const iso_kernel_table *kernels, const iso_cpu *cpu, iso_helper **helper)
{
    iso_helper *h = calloc(1, sizeof *h);
    if (!h)
        return iso_no_memory();
    *h = (iso_helper){*settings, host, kernels, cpu, .device.name = "unnamed"};
    iso_status status = iso_courier_open(settings->open, settings->index, &h->courier);
    if (!status && !iso_helper_order(h, &(iso_order){ISO_COURIER_OPEN}) && !h->hung)
        status = iso_fail(ISO_DEVICE, "%s", iso_courier_reason(h->courier));
    if (!status && !iso_helper_passes_trial(h) && !h->hung)
        h->report.trouble = "it failed the start-up test";
    if (status)
        iso_helper_close(h);
    *helper = status ? NULL : h;
    return status;
}

void iso_helper_close(iso_helper *helper)
{
    if (!helper)
        return;
    while (helper->held.count)
        iso_helper_withdraw(helper, helper->held.items->share.weight);
    if (helper->courier)
        iso_courier_close(helper->courier, helper->settings.patience);
    free(helper->held.items);
    free(helper->spots.items);
    free(helper);
}

static iso_held *find_held(const iso_helper *h, const void *weight)
{
    for (size_t i = 0; i < h->held.count; i++)
        if (h->held.items[i].share.weight == weight)
            return &h->held.items[i];
    return NULL;
}

static double fraction_of(iso_helper *h, const iso_offer *offers, const double *earlier, int index)
{
    const iso_offer *offer = &offers[index];
    if (h->settings.share)
        return h->settings.share;
    for (int i = 0; i < index; i++)
        if (offers[i].weight.rows == offer->weight.rows && offers[i].weight.cols == offer->weight.cols &&
            offers[i].parts == offer->parts)
            return earlier[i];
    return iso_calibrate(h, offer);
}

void iso_helper_offer(iso_helper *helper, const iso_offer *offers, int count)
{
    iso_helper *h = helper;
    const size_t memory =
        h->settings.memory ? ISO_MIN(h->settings.memory, h->device.memory) : h->device.memory;
    double *fractions = calloc(count + 1, sizeof *fractions), wanted = 0;
    if (!fractions || h->report.bytes == memory || iso_reserve(&h->held, (size_t)count))
        count = 0;
    for (int i = 0; i < count && !h->report.trouble; i++) {
        fractions[i] = fraction_of(h, offers, fractions, i);
        wanted += (double)iso_share_bytes(&offers[i], fractions[i]);
    }
    /* A smaller share of every weight beats the whole of a few, since the two then work at once. */
    for (int i = 0; i < count && wanted > 0; i++) {
        const size_t left = memory - h->report.bytes;
        double fraction = fractions[i] * ISO_MIN(1, (double)left / wanted);
        wanted -= (double)iso_share_bytes(&offers[i], fractions[i]);
        while (iso_share_bytes(&offers[i], fraction) > left)
            fraction *= 0.99;
        iso_held *held = &h->held.items[h->held.count];
        if (iso_hold_share(h, &offers[i], fraction, held))
            h->held.count++, h->report.bytes += held->bytes;
    }
    free(fractions);
}

void iso_helper_withdraw(iso_helper *helper, const void *weight)
{
    iso_held *held = find_held(helper, weight);
    if (!held)
        return;
    iso_drop_share(helper, held);
    helper->report.bytes -= held->bytes;
    *held = helper->held.items[--helper->held.count];
}

bool iso_helper_run(iso_helper *helper, const iso_call *call)
{
    if (helper->report.trouble || (call->kind != ISO_OP_PRODUCT && call->kind != ISO_OP_PRODUCT_SWIGLU) ||
        iso_live(&call->in[0]) < FEWEST_ROWS)
        return false;
    const iso_held *held = find_held(helper, call->in[1].data);
    if (held)
        iso_run_shared(helper, call, held);
    return held;
}

iso_helper_report iso_helper_describe(const iso_helper *helper)
{
    iso_helper_report report = helper->report;
    report.name = helper->device.name;
    return report;
}
