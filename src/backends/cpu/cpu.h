/* The CPU back end: vector kernels, chosen at run time, on a pool of threads. */
#ifndef ISO_BACKENDS_CPU_CPU_H
#define ISO_BACKENDS_CPU_CPU_H

#include "graph/backend.h"
#include "isobit/runtime.h"

iso_status iso_cpu_open(iso_isa isa, int threads, iso_backend **backend);

#endif
