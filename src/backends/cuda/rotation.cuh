/* The rotation of x8 in registers. LANES neighbours hold a turn, and deal it out in runs of RUN values. Whole
 * warps make each call. */
#pragma once

#include "arith/rotation.h"

namespace iso
{

/* iso_butterflies of COUNT values in one lane, from one distance up to another. */
template <int COUNT> __device__ __forceinline__ void butterflies(float *x, int from = 1, int end = COUNT)
{
#pragma unroll
    for (int distance = from; distance < end; distance *= 2)
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (!(i & distance)) {
                const float a = x[i], b = x[i + distance];
                x[i] = a + b, x[i + distance] = a - b;
            }
}

/* What a butterfly multiplies the own value by, before it adds that of the thread `distance` away. */
__device__ inline float butterfly_sign(int distance)
{
    return threadIdx.x & distance ? -1 : 1;
}

template <int RUN, int LANES> struct rotation {
    enum { HELD = ISO_TURN / LANES };

    static __device__ __forceinline__ float factor(int i)
    {
        return iso_turn_factor(i / RUN * RUN * LANES + threadIdx.x % LANES * RUN + i % RUN);
    }

    /* iso_rotate of x[0] to x[HELD - 1]. */
    static __device__ __forceinline__ void rotate(float *x)
    {
#pragma unroll
        for (int i = 0; i < HELD; i++)
            x[i] *= factor(i);
        butterflies<HELD>(x, 1, RUN);
#pragma unroll
        for (int distance = 1; distance < LANES; distance *= 2)
#pragma unroll
            for (int i = 0; i < HELD; i++)
                x[i] = fmaf(x[i], butterfly_sign(distance), __shfl_xor_sync(~0u, x[i], distance));
        butterflies<HELD>(x, RUN);
    }

    /* Rotates the whole turns among the first `count` values of a block. Lanes may have different blocks. */
    static __device__ __forceinline__ void rotate_block(float *x, int count)
    {
#pragma unroll
        for (int n = 0; n < ISO_BLOCK / ISO_TURN; n++) {
            float turned[HELD];
#pragma unroll
            for (int i = 0; i < HELD; i++)
                turned[i] = x[n * HELD + i];
            rotate(turned);
#pragma unroll
            for (int i = 0; i < HELD; i++)
                x[n * HELD + i] = count >= (n + 1) * ISO_TURN ? turned[i] : x[n * HELD + i];
        }
    }
};

/* The scale of a cell, from its peak in x8, and otherwise from its sum of squares. */
__device__ inline float cell_scale(bool x8, float size)
{
    return x8 ? iso_byte_scale(size) : iso_norm_scale(size);
}

/* iso_round. The rounder leaves the integer in the lowest bits. */
__device__ inline int8_t round_to_byte(float x, float inverse)
{
    return (int8_t)iso_bits(fmaf(x, inverse, ISO_ROUNDER));
}

} // namespace iso
