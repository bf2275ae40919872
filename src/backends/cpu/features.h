/* Choosing the kernels that this processor can run. */
#ifndef ISO_BACKENDS_CPU_FEATURES_H
#define ISO_BACKENDS_CPU_FEATURES_H

#include "backends/cpu/kernels.h"
#include "isobit/runtime.h"

typedef struct {
    iso_isa isa;
    const char *name;
    const iso_kernel_table *kernels; /* NULL stands for the reference */
    bool present, winograd;
} iso_kernel_set;

iso_status iso_choose_kernels(iso_isa isa, iso_kernel_set *set);

#endif
