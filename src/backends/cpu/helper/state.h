/* What the helper's files share. */
#ifndef ISO_HELPER_STATE_H
#define ISO_HELPER_STATE_H

#include "backends/cpu/helper/courier.h"
#include "backends/cpu/helper/helper.h"

/* The device's copy of the rows of a weight that `share` gives it. */
typedef struct {
    iso_share share;
    void *copy;
    size_t bytes;
} iso_held;

struct iso_helper {
    iso_helper_settings settings;
    const char *host;
    const iso_kernel_table *kernels;
    const iso_cpu *cpu;
    iso_courier *courier;
    iso_helper_device device; /* as it last was between orders */
    size_t in_bytes, out_bytes;
    ISO_ARRAY(iso_held) held;
    ISO_ARRAY(float) spots;
    int errors;
    bool hung;
    iso_helper_report report; /* once it has `trouble`, the device gets no more work */
};

/* These give false if the device failed, and heed the circuit breaker. */
bool iso_helper_reserve(iso_helper *h, size_t in_bytes, size_t out_bytes);
bool iso_helper_await(iso_helper *h, iso_order *order);
bool iso_helper_order(iso_helper *h, iso_order *order);

/* Where word `word` of a row's block lies in an operand of `rows` rows. */
static inline size_t iso_operand_place(const iso_helper *h, iso_helper_shape s, int rows, int block, int row,
                                       int word)
{
    const int lanes = h->device.transposed ? ISO_HELPER_TILE : 1;
    return ((size_t)block * rows + row - row % lanes) * s.words + (size_t)word * lanes + row % lanes;
}

bool iso_helper_passes_trial(iso_helper *h);

/* Sends the device about `fraction` of each part. False if that is nothing, or it fails. */
bool iso_hold_share(iso_helper *h, const iso_offer *offer, double fraction, iso_held *held);
void iso_drop_share(iso_helper *h, const iso_held *held);
/* The device's memory that this would take. */
size_t iso_share_bytes(const iso_offer *offer, double fraction);
void iso_run_shared(iso_helper *h, const iso_call *call, const iso_held *held);

/* The fraction at which the two finish soonest, or 0 if that gains under 5%. Measured once, then cached. */
double iso_calibrate(iso_helper *h, const iso_offer *offer);

#endif
