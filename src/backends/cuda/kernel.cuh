/* How a file of kernels joins the module: it defines a static `registration` for each. */
#pragma once

#include <cuda_runtime.h>

#include <vector>

#include "backends/cuda/layout.cuh"

namespace iso
{

/* What multiplies. Each path may also use those before it. */
enum class path { fma, mma, wgmma };

enum { FEW_ROWS = 256 }; /* the most that the kernels of batch/ take */

struct device {
    int capability; /* 90 for sm_90 */
    int processors;
    size_t shared_bytes; /* the most that a block can ask for */
    path products;       /* the best that passed the exactness test and that ISOBIT_CUDA_PATH allows */
};

/* Whether the path `gpu.products`, which is not fma, gives exact sums on the current device. */
bool multiplies_exactly(const device &gpu);

/* Records launches into a program's CUDA graph. After a failure, everything is a no-op. */
struct launcher {
    const device &gpu;
    cudaStream_t stream;
    std::vector<void *> &kept;
    cudaError_t error = cudaSuccess;

    void check(cudaError_t result)
    {
        error = error ? error : result;
    }

    /* Memory that lives as long as the program, for tables and counters: a copy of `initial`, or zeros. */
    void *keep(size_t bytes, const void *initial = nullptr);

    template <typename... Parameters, typename... Arguments>
    void launch(void (*function)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
                const Arguments &...arguments)
    {
        launch_with({}, function, grid, block, shared_bytes, arguments...);
    }

    /* `attributes` ask for clusters, cooperation or programmatic dependent launch. */
    template <typename... Parameters, typename... Arguments>
    void launch_with(std::vector<cudaLaunchAttribute> attributes, void (*function)(Parameters...), dim3 grid,
                     dim3 block, size_t shared_bytes, const Arguments &...arguments)
    {
        if (shared_bytes)
            allow_shared((const void *)function, shared_bytes);
        const cudaLaunchConfig_t config = {
            grid, block, shared_bytes, stream, attributes.data(), (unsigned)attributes.size()};
        if (!error)
            check(cudaLaunchKernelEx(&config, function, arguments...));
    }

    void allow_shared(const void *function, size_t bytes);
};

/* Of the kernels that accept a call, the one of the highest rank runs it. */
enum rank { GENERAL, TENSOR_CORES, HOPPER };

struct kernel {
    int rank;
    /* Sees shapes alone. It answers for the op, its types and its tail, and so also decides what is fused. */
    bool (*accepts)(const device &gpu, const iso_call &call);
    /* Calls that touch no common memory, going by their views and scratch, may run side by side. */
    void (*launch)(launcher &on, const iso_call &call);
    size_t (*scratch_bytes)(const device &gpu, const iso_call &call); /* optional */
};

/* Offered every position in a program, before the kernels are. It launches any number of calls from there
 * on, as one unit that nothing runs beside, and returns that number: 0 declines. */
using merger = int (*)(launcher &on, const iso_call *calls, int count);

struct registration {
    registration(const kernel &entry);
    registration(merger entry);
};

/* For mergers: the kernel that would run `call` alone, or NULL. */
const kernel *find_kernel(const device &gpu, const iso_call &call);

/* The `accepts` of a kernel that takes every call of one op. */
template <iso_op_kind KIND> bool is_kind(const device &, const iso_call &call)
{
    return call.kind == KIND;
}

} // namespace iso
