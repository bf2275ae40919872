/* The CPU back end: vector kernels, chosen at run time, on a pool of threads. */
#ifndef ISO_BACKENDS_CPU_CPU_H
#define ISO_BACKENDS_CPU_CPU_H

#include "backends/cpu/helper/helper.h"
#include "graph/backend.h"

iso_status iso_cpu_open(iso_isa isa, int threads, iso_backend **backend);

/* Gives the back end its one helper, which it then owns. */
iso_status iso_cpu_add_helper(iso_backend *backend, const iso_helper_settings *settings, iso_helper **helper);

#endif
