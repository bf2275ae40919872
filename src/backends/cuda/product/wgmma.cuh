/* Hopper's warpgroup products, from boxes in shared memory. */
#pragma once

#include "backends/cuda/tma.cuh"

namespace iso
{

/* An operand is a row of boxes of 64 x 64, as the copy engine lays them out. Its summed index runs along
 * their rows, or with `DOWN` down their columns. */
enum { BOX = 64, BOX_BYTES = BOX * BOX_ROW_BYTES, INSTRUCTION_DEPTH = 16 };

struct alignas(1024) box {
    __half values[BOX][BOX];
};

template <bool DOWN> __device__ inline uint64_t describe(const box *boxes, int k)
{
    constexpr uint64_t SWIZZLE_128 = 1, NEXT_8_ROWS = 8 * BOX_ROW_BYTES >> 4, NEXT_BOX = BOX_BYTES >> 4;
    const uint32_t start = (shared_address(boxes) & 0x3ffff) >> 4;
    const uint32_t low = start + (NEXT_BOX << 16) + k * (DOWN ? BOX_ROW_BYTES : sizeof(__half)) / 16;
    return SWIZZLE_128 << 62 | NEXT_8_ROWS << 32 | low;
}

#define ISO_4(j) "+f"(d[j][0]), "+f"(d[j][1]), "+f"(d[j][2]), "+f"(d[j][3])
#define ISO_32(j) \
    ISO_4(j), ISO_4(j + 1), ISO_4(j + 2), ISO_4(j + 3), ISO_4(j + 4), ISO_4(j + 5), ISO_4(j + 6), ISO_4(j + 7)
#define ISO_TEN(t) \
    "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define ISO_SIXTY ISO_TEN() ISO_TEN(1) ISO_TEN(2) ISO_TEN(3) ISO_TEN(4) ISO_TEN(5)

/* Starts d = a b, or d += a b, for 64 rows, 128 columns and a depth of 16. */
template <bool A_DOWN, bool B_DOWN>
__device__ inline void start_product(float (&d)[16][4], uint64_t a, uint64_t b, bool add)
{
    asm volatile("{.reg .pred p; setp.ne.b32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16"
                 " {" ISO_SIXTY "%60,%61,%62,%63}, %64, %65, p, 1, 1, %67, %68;}"
                 : ISO_32(0), ISO_32(8)
                 : "l"(a), "l"(b), "r"((int)add), "n"((int)A_DOWN), "n"((int)B_DOWN));
}

/* The same for 192 columns. */
template <bool A_DOWN, bool B_DOWN>
__device__ inline void start_product(float (&d)[24][4], uint64_t a, uint64_t b, bool add)
{
    asm volatile("{.reg .pred p; setp.ne.b32 p, %98, 0; wgmma.mma_async.sync.aligned.m64n192k16.f32.f16.f16"
                 " {" ISO_SIXTY ISO_TEN(6) ISO_TEN(7)
                     ISO_TEN(8) "%90,%91,%92,%93,%94,%95}, %96, %97, p, 1, 1,"
                                " %99, %100;}"
                 : ISO_32(0), ISO_32(8), ISO_32(16)
                 : "l"(a), "l"(b), "r"((int)add), "n"((int)A_DOWN), "n"((int)B_DOWN));
}

/* The same for 64 columns, with `a` in registers. */
template <bool B_DOWN>
__device__ inline void start_product(float (&d)[8][4], const uint32_t (&a)[4], uint64_t b, bool add)
{
    asm volatile("{.reg .pred p; setp.ne.b32 p, %37, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16"
                 " {" ISO_TEN() ISO_TEN(1) ISO_TEN(2) "%30,%31}, {%32,%33,%34,%35}, %36, p, 1, 1, %38;}"
                 : ISO_32(0)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)add), "n"((int)B_DOWN));
}

/* Keeps the compiler from moving a use of `d` across this point. */
template <int N> __device__ inline void pin(float (&d)[N][4])
{
#pragma unroll
    for (int j = 0; j < N; j++)
        asm volatile("" : ISO_4(j)::"memory");
}

#undef ISO_4
#undef ISO_32
#undef ISO_TEN
#undef ISO_SIXTY

__device__ inline void begin_products()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void commit_products()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Starts one group of products over the whole depth of the boxes. */
template <bool A_DOWN, bool B_DOWN, int N>
__device__ inline void start_products(float (&d)[N][4], const box *a, const box *b, bool add)
{
    begin_products();
#pragma unroll
    for (int k = 0; k < BOX; k += INSTRUCTION_DEPTH)
        start_product<A_DOWN, B_DOWN>(d, describe<A_DOWN>(a, k), describe<B_DOWN>(b, k), add || k);
    commit_products();
}

template <int PENDING> __device__ inline void wait_for_products()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

} // namespace iso
