/* Calls on a few rows run as a sequence of short kernels. From sm_90 on, each starts long before the one
 * before it ends, and meanwhile fetches what no kernel of the sequence writes: weights and integer inputs. */
#pragma once

#include "backends/cuda/decode/head.cuh"
#include "backends/cuda/decode/logits.cuh"
#include "backends/cuda/kernel.cuh"

namespace iso::batch
{

struct sequence {
    launcher &on;
    bool started = false;

    template <typename Job>
    void launch(void (*function)(Job), dim3 grid, int threads, size_t shared_bytes, const Job &job,
                unsigned cluster = 1)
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
        if (cluster > 1) {
            attributes.push_back({cudaLaunchAttributeClusterDimension});
            attributes.back().val.clusterDim = {cluster, 1, 1};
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

/* For the L2 cache. What is read once should push nothing else out of it. */
__device__ inline uint64_t cache_policy(bool read_once)
{
    uint64_t policy = 0;
#if __CUDA_ARCH__ >= 900
    if (read_once)
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else
        asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
#endif
    return policy;
}

/* Into the L2 cache. The address is a multiple of 16. */
__device__ inline void prefetch_bytes(const void *from, unsigned bytes)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes & ~15));
#endif
}

/* Of each run: the pages whose keys the kernel of the heads asks for, and attention therefore does not. */
ISO_INLINE int early_pages(const iso_heads &h, int rows)
{
    constexpr int BYTES = 16 << 20, MOST = 16;
    return ISO_MIN(MOST, BYTES / ISO_RUN / (int)sizeof(__half) / h.head_size / h.kv_heads / rows);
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

/* The memory for attending to a few sequences of up to `context` tokens; 0 if launch_attention is faster. */
size_t long_attention_bytes(const device &gpu, const iso_call &call, int context);
void launch_long_attention(sequence &s, const iso_call &call, int context, void *memory);

/* For a head's product to fill, if `product_surveys`. */
struct logit_survey {
    decode::block_summary *summaries; /* [row][block] */
    /* If nothing else reads the logits. A row that takes the likeliest then stores few others. */
    const iso_sampling *sampling;
};

/* A product, with SwiGLU or not, to out[0]; or if `product_packs`, to out[ISO_ROWS]. */
void launch_product(sequence &s, const iso_call &call, logit_survey survey = {});
bool product_packs(const device &gpu, const iso_call &call);
bool product_surveys(const device &gpu, const iso_call &call);
/* Whether it beats the kernels for many rows. */
bool prefers_product(const device &gpu, const iso_call &call);

/* A sample and its log-probability, after the product `head`, which may be NULL. Nothing may follow them in
 * the sequence. */
void launch_choice(sequence &s, const iso_call &sample, const iso_call &log_prob,
                   const iso_call *head = nullptr);
bool fits_choice(const iso_call &sample, const iso_call &log_prob);

} // namespace iso::batch
