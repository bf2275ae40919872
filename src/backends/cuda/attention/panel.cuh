/* Operands of the tensor cores, in global and in shared memory. */
#pragma once

#include "backends/cuda/attention/fragment.cuh"
#include "backends/cuda/mma.cuh"

namespace iso::attention
{

/* Heads of fp16 integers in global memory. Loads pad them with zeros to whole panels, which changes no sum.
 */
struct integer_heads {
    __half *values;
    int rows, heads, size;
    int row_stride;
    size_t head_stride;

    static integer_heads of_pack(const iso_view &pack)
    {
        const int size = pack.head_size;
        return {pack_row(pack, 0), pack.rows, pack.cols / size, size, pack_stride(pack), (size_t)size};
    }

    /* As [head][row][channel]. */
    static integer_heads apart(__half *values, int rows, int heads, int size)
    {
        return {values, rows, heads, size, size, (size_t)rows * size};
    }

    ISO_DEVICE __half *at(int head, int row) const
    {
        return values + head * head_stride + (size_t)row * row_stride;
    }
};

/* 64 channels of 64 tokens, in chunks of 8 that are swizzled as wgmma's 128-byte mode expects. */
struct alignas(1024) panel {
    uint4 chunks[ISO_RUN * 8];

    static ISO_DEVICE int place(int token, int chunk)
    {
        return token * 8 + (chunk ^ token % 8);
    }

    template <typename Run> ISO_DEVICE Run &at(int token, int channel)
    {
        return *(Run *)((__half *)&chunks[place(token, channel / 8)] + channel % 8);
    }
};

/* A fragment of whole numbers in fp16: pair n is values 2n and 2n + 1. */
using fragment_pairs = uint32_t[HELD / 2];

/* Starts a copy from global to shared memory. It reads nothing, and writes zeros, unless `present`. */
template <typename T> ISO_DEVICE void copy_or_clear(T *to, const void *from, bool present = true)
{
#if __CUDA_ARCH__ < 800
    *to = present ? *(const T *)from : T{};
#else
    asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, p;}"
                 :
                 : "r"(shared_address(to)), "l"(from), "r"((int)present), "n"(sizeof(T)));
#endif
}

/* Calls `visit(n)` for each n below COUNT, in one of THREADS neighbouring threads. */
template <int THREADS, int COUNT, typename Visit> ISO_DEVICE void share_out(Visit visit)
{
#pragma unroll
    for (int first = 0; first < COUNT; first += THREADS)
        if (const int n = first + threadIdx.x % THREADS; first + THREADS <= COUNT || n < COUNT)
            visit(n);
}

/* Lets the compiler keep a value that a whole warp shares in a uniform register. */
ISO_DEVICE int warp_uniform(int x)
{
    return __shfl_sync(ALL_LANES, x, 0);
}

/* The same for a structure of words in shared memory. */
template <typename Words> ISO_DEVICE Words read_uniform(const Words &shared)
{
    constexpr int COUNT = sizeof(Words) / sizeof(int);
    const int own = ((const int *)&shared)[min(threadIdx.x % 32, COUNT - 1)];
    int words[COUNT];
#pragma unroll
    for (int n = 0; n < COUNT; n++)
        words[n] = __shfl_sync(ALL_LANES, own, n);
    Words copy;
    memcpy(&copy, words, sizeof copy);
    return copy;
}

} // namespace iso::attention
