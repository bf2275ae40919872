/* Calls on a few rows run as a sequence of short kernels. From sm_90 on, each starts long before the one
 * before it ends, and meanwhile fetches what no kernel of the sequence writes: weights and integer inputs. */
#pragma once

#include "backends/cuda/kernel.cuh"

namespace iso::batch
{

struct sequence {
    launcher &on;
    bool started = false;

    template <typename Job>
    void launch(void (*function)(Job), dim3 grid, int threads, size_t shared_bytes, const Job &job)
    {
        /* Kernels share a processor only if they split its memory in the same way. */
        on.check(cudaFuncSetAttribute(function, cudaFuncAttributePreferredSharedMemoryCarveout,
                                      cudaSharedmemCarveoutMaxShared));
        cudaFuncAttributes compiled = {};
        on.check(cudaFuncGetAttributes(&compiled, function));
        std::vector<cudaLaunchAttribute> attributes;
        if (started && compiled.ptxVersion >= 90) {
            attributes.push_back({cudaLaunchAttributeProgrammaticStreamSerialization});
            attributes.back().val.programmaticStreamSerializationAllowed = true;
        }
        on.launch_with(attributes, function, grid, threads, shared_bytes, job);
        started = true;
    }
};

__device__ inline void let_next_start()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void await_earlier()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* For a block that may not have waited. One stays, so that a kernel never ends before those before it. */
__device__ inline void leave()
{
    if (!blockIdx.x && !blockIdx.y)
        await_earlier();
}

/* Into the L2 cache. The address and the length are multiples of 16. */
__device__ inline void prefetch_bytes(const void *from, unsigned bytes)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

/* The run that holds a live row. A whole block calls it, once. */
__device__ inline iso_run find_run(const iso_view &runs, int row)
{
    __shared__ iso_run found;
    for (int n = threadIdx.x, live = iso_live(&runs); n < live; n += blockDim.x)
        if (const iso_run run = ((const iso_run *)runs.data)[n]; row >= run.row && row < run.row + run.count)
            found = run;
    __syncthreads();
    return found;
}

/* A gather, an element-wise op or a norm, with its tail. */
void launch_rows(sequence &s, const iso_call &call);
bool fits_rows(const iso_call &call);

/* Rotates and packs heads, after the call `norm` and before the call `store`, which may be NULL. */
void launch_heads(sequence &s, const iso_call *norm, const iso_call &rope, const iso_call *store);

/* Any output may be left out, and out[ISO_ROWS] may be there if `attention_packs`. */
void launch_attention(sequence &s, const iso_call &call);
bool attention_packs(const iso_heads &heads);

/* A product, with SwiGLU or not, to out[0]. */
void launch_product(sequence &s, const iso_call &call);
/* Whether that beats the kernels for many rows. */
bool prefers_product(const device &gpu, const iso_call &call);

} // namespace iso::batch
