/* Operands of the tensor cores in shared memory, and the ring of stages through which they stream. */
#pragma once

#include "backends/cuda/attention/fragment.cuh"

namespace iso::attention
{

/* 64 channels of 64 tokens, in chunks of 8 that are swizzled as wgmma's 128-byte mode expects. */
struct alignas(1024) panel {
    uint4 chunks[ISO_RUN * 8];

    static ISO_DEVICE int offset(int token, int chunk)
    {
        return token * 128 + (chunk ^ token % 8) * 16;
    }
};

/* A fragment of whole numbers in fp16: pair n is values 2n and 2n + 1. */
using fragment_pairs = uint32_t[HELD / 2];

ISO_DEVICE uint32_t shared_address(const void *p)
{
    return (uint32_t)__cvta_generic_to_shared(p);
}

/* Starts a copy from global to shared memory. It reads nothing, and writes zeros, unless `present`. */
template <typename T> ISO_DEVICE void copy_async(T *to, const void *from, bool present = true)
{
#if __CUDA_ARCH__ < 800
    *to = present ? *(const T *)from : T{};
#else
    if constexpr (sizeof(T) == 16)
        asm volatile(
            "{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(
                shared_address(to)),
            "l"(from), "r"((int)present));
    else
        asm volatile(
            "{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p;}" ::"r"(
                shared_address(to)),
            "l"(from), "r"((int)present));
#endif
}

/* Waits for this thread's copies, then for the block. */
template <typename Cores> ISO_DEVICE void finish_copies()
{
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    Cores::publish();
    asm volatile("bar.sync 0;" ::: "memory");
}

/* The rows of one head: fp16 integers in global memory. */
struct head_rows {
    __half *values;
    int stride;

    ISO_DEVICE __half *at(int row, int channel) const
    {
        return values + channel + (ptrdiff_t)row * stride;
    }
};

/* THREADS threads copy `count` tokens from `row` on. Missing tokens become zeros. */
template <int THREADS, int PANELS>
ISO_DEVICE void load_panels(panel (&to)[PANELS], const head_rows &from, int row, int count)
{
    const int token = threadIdx.x % THREADS / 8, chunk = threadIdx.x % 8;
#pragma unroll
    for (int skip = 0; skip < ISO_RUN; skip += THREADS / 8)
#pragma unroll
        for (int n = 0; n < PANELS; n++)
            copy_async((uint4 *)((char *)&to[n] + panel::offset(token, chunk) + skip * 128),
                       from.at(row + token + skip, chunk * 8) + n * ISO_RUN, token + skip < count);
}

/* Streams what each step needs to all of a block's threads. `load(stage)` starts to copy the next step's,
 * if there is one. In each step, every thread calls `refill` once, at any point, and ends with `next`. */
template <typename Cores, typename Stage, typename Load> struct ring {
    static constexpr int STAGES = Cores::STAGES;
    static_assert(STAGES == 1 || STAGES == 3, "one stage is in use, one has landed, and one is being loaded");

    Stage *stages;
    Load load;
    int slot = 0;

    ISO_DEVICE ring(Cores, Stage *stages, Load first_load) : stages(stages), load(first_load)
    {
        load(stages[0]);
        if (STAGES > 1)
            load(stages[1]);
    }

    /* Comes before the first step. It also completes the block's other copies and writes. */
    ISO_DEVICE void start()
    {
        finish_copies<Cores>();
    }

    ISO_DEVICE const Stage &current() const
    {
        return stages[slot];
    }

    ISO_DEVICE void refill()
    {
        if (STAGES == 1)
            return;
        finish_copies<Cores>();
        load(stages[slot ? slot - 1 : STAGES - 1]);
    }

    ISO_DEVICE void next()
    {
        slot = slot == STAGES - 1 ? 0 : slot + 1;
        if (STAGES > 1)
            return;
        __syncthreads();
        load(stages[0]);
        finish_copies<Cores>();
    }
};

} // namespace iso::attention
