/* A link between ranks' GPUs over NCCL, which is loaded when it is needed. */
#pragma once

#include <cuda_runtime.h>

#include "ranks/link.h"

namespace iso
{

/* The back end's open_link, for the current device. Transfers start after what is already in `compute`. */
iso_status open_nccl(cudaStream_t compute, void (*set_error)(const char *, ...), iso_peers *peers,
                     iso_link **link, const char **reason);

} // namespace iso
