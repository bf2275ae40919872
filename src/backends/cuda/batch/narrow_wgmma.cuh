/* Warpgroup products of 64 rows, 16 to 128 columns and a depth of 16: d = a b, or d += a b. */
#pragma once

#include "backends/cuda/product/wgmma.cuh"

namespace iso::batch
{

#define ISO_8(j)                                                                                      \
    "+f"(d[j][0]), "+f"(d[j][1]), "+f"(d[j][2]), "+f"(d[j][3]), "+f"(d[j + 1][0]), "+f"(d[j + 1][1]), \
        "+f"(d[j + 1][2]), "+f"(d[j + 1][3])

__device__ inline void start_narrow(float (&d)[2][4], uint64_t a, uint64_t b, bool add)
{
    asm volatile("{.reg .pred p; setp.ne.b32 p, %10, 0; wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16"
                 " {%0,%1,%2,%3,%4,%5,%6,%7}, %8, %9, p, 1, 1, 0, 0;}"
                 : ISO_8(0)
                 : "l"(a), "l"(b), "r"((int)add));
}

__device__ inline void start_narrow(float (&d)[4][4], uint64_t a, uint64_t b, bool add)
{
    asm volatile("{.reg .pred p; setp.ne.b32 p, %18, 0; wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16"
                 " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, %16, %17, p, 1, 1, 0, 0;}"
                 : ISO_8(0), ISO_8(2)
                 : "l"(a), "l"(b), "r"((int)add));
}

__device__ inline void start_narrow(float (&d)[8][4], uint64_t a, uint64_t b, bool add)
{
    asm volatile("{.reg .pred p; setp.ne.b32 p, %34, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16"
                 " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"
                 "%24,%25,%26,%27,%28,%29,%30,%31}, %32, %33, p, 1, 1, 0, 0;}"
                 : ISO_8(0), ISO_8(2), ISO_8(4), ISO_8(6)
                 : "l"(a), "l"(b), "r"((int)add));
}

#undef ISO_8

__device__ inline void start_narrow(float (&d)[16][4], uint64_t a, uint64_t b, bool add)
{
    start_product<false, false>(d, a, b, add);
}

} // namespace iso::batch
