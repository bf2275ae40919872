/* What the back ends that run in the host's memory share, and the simplest of them. */
#ifndef ISO_BACKENDS_HOST_H
#define ISO_BACKENDS_HOST_H

#include "graph/backend.h"

/* A host program is just its calls. */
struct iso_program {
    const iso_call *calls;
    int count;
};

/* Runs the reference kernels, unfused, on one thread. A faster back end starts from a copy of it. */
extern const iso_backend iso_reference_backend;

#endif
