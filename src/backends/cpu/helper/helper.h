/* A second accelerator that takes a share of the output channels of the CPU's products. Whatever goes wrong
 * with it, the CPU does that share instead, so only opening can fail. */
#ifndef ISO_HELPER_HELPER_H
#define ISO_HELPER_HELPER_H

#include "backends/cpu/helper/device.h"
#include "backends/cpu/kernels.h"
#include "isobit/runtime.h"

typedef struct iso_helper iso_helper;

typedef struct {
    iso_helper_open_function *open;
    int index;
    double share;    /* 0: calibrated */
    size_t memory;   /* 0: what the device has */
    double patience; /* seconds for a small product */
} iso_helper_settings;

/* `host` describes the CPU, and outlives the helper like the other two. */
iso_status iso_helper_open(const iso_helper_settings *settings, const char *host,
                           const iso_kernel_table *kernels, const iso_cpu *cpu, iso_helper **helper);
void iso_helper_close(iso_helper *helper);

typedef struct {
    iso_view weight;
    int parts; /* of equal size, each of which is shared alike: 2 for gate|up, and otherwise 1 */
} iso_offer;

/* Hands over a share of each weight, cut down in proportion if memory is short. They must not change until
 * they are withdrawn. */
void iso_helper_offer(iso_helper *helper, const iso_offer *offers, int count);
void iso_helper_withdraw(iso_helper *helper, const void *weight);

/* Runs the call and gives true, if it is a product worth sharing. */
bool iso_helper_run(iso_helper *helper, const iso_call *call);

iso_helper_report iso_helper_describe(const iso_helper *helper);

#endif
