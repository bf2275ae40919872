#include "backends/cpu/cpu.h"

#include <stdlib.h>

#include "backends/host.h"
#include "base/error.h"

iso_status iso_cpu_open(iso_isa isa, int threads, iso_backend **backend)
{
    (void)isa, (void)threads;
    if (!(*backend = malloc(sizeof **backend)))
        return iso_no_memory();
    **backend = iso_reference_backend;
    return ISO_OK;
}
