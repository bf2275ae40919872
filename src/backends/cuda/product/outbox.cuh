/* A warp's results leave through boxes in shared memory, which the copy engine stores while the warp goes on.
 * No other warp is involved. */
#pragma once

#include "backends/cuda/product/patch.cuh"
#include "backends/cuda/span.cuh"
#include "backends/cuda/tma.cuh"

namespace iso
{

enum { WARP_ROWS = 16 };

struct alignas(1024) warp_box {
    uint4 pieces[WARP_ROWS][8];

    __device__ void *piece(int row, int number)
    {
        return &pieces[row][number ^ row % 8];
    }

    /* What this lane gives to move halves 16 n to 16 n + 15 of each row, as four matrices. */
    __device__ void *matrix_row(int n)
    {
        return piece(threadIdx.x % 16, 2 * n + threadIdx.x % 32 / 16);
    }
};

/* Of a block of 128 columns. */
using block_patch = patch<1, ISO_BLOCK / 8>;

/* A pack counts what lies outside the result as zeros. */
__device__ __forceinline__ void clear_outside(block_patch &v, const place &at)
{
    if (__any_sync(~0u, at.row + 8 >= at.rows || at.col + ISO_BLOCK - 7 >= at.cols))
        for_each_pair(v, [&](float &x, float &y, int down, int across) {
            const bool live = at.row + down < at.rows;
            x = live && at.col + across < at.cols ? x : 0;
            y = live && at.col + across + 1 < at.cols ? y : 0;
        });
}

/* Stores the scales of a block's rows, and returns the inverses of this thread's two. */
__device__ __forceinline__ float2 store_row_scales(const iso_view &pack, const block_patch &v, int top,
                                                   int left)
{
    float squares[2];
#pragma unroll
    for (int h = 0; h < 2; h++)
        squares[h] = span<2>::sum(ISO_ROW_FLOOR, [&](int i, float chain) {
            const float x = v[0][i / 2][2 * h + i % 2];
            return fmaf(x, x, chain);
        });
    /* Each lane of a quad takes the square root and divides for only one of the rows. */
    const int h = threadIdx.x % 2;
    const float scale = iso_norm_scale(h ? squares[1] : squares[0]), mine = 1 / scale;
    row_scales(pack, left / ISO_BLOCK)[top + threadIdx.x % 32 / 4 + 8 * h] = scale;
    const float other = __shfl_xor_sync(~0u, mine, 1);
    return h ? float2{other, mine} : float2{mine, other};
}

/* 64 columns of a pack, in the order of a patch. */
struct integer_box {
    uint32_t pairs[8][2];

    template <typename Integer> __device__ __forceinline__ void set(int j, Integer integer)
    {
        const __half2 both[] = {__floats2half2_rn(integer(0), integer(1)),
                                __floats2half2_rn(integer(2), integer(3))};
        memcpy(pairs[j], both, sizeof both);
    }
};

template <int BOXES> struct outbox {
    warp_box *const boxes;

    template <int WIDE>
    __device__ __forceinline__ void send_floats(const CUtensorMap &map, const patch<1, WIDE> &v, int top,
                                                int left, int cols)
    {
        const int row = threadIdx.x % 32 / 4, lane = quad_lane();
#pragma unroll
        for (int first = 0; first < WIDE; first += 4) {
            if (left + 8 * first >= cols)
                break;
            warp_box &to = open();
#pragma unroll
            for (int n = 0; n < 8; n++) {
                const float *pair = &v[0][first + n / 2][n % 2 * 2];
                ((float2 *)to.piece(row + n % 2 * 8, n / 2 * 2 + lane / 2))[lane % 2] = {pair[0], pair[1]};
            }
            send(to, map, top, left + 8 * first);
        }
    }

    __device__ __forceinline__ void send_integers(const CUtensorMap &map, const integer_box &v, int top,
                                                  int left)
    {
        warp_box &to = open();
#pragma unroll
        for (int n = 0; n < 4; n++)
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                             shared_address(to.matrix_row(n))),
                         "r"(v.pairs[2 * n][0]), "r"(v.pairs[2 * n][1]), "r"(v.pairs[2 * n + 1][0]),
                         "r"(v.pairs[2 * n + 1][1])
                         : "memory");
        send(to, map, top, left);
    }

    /* Rounds to nearest. */
    __device__ __forceinline__ void send_row_pack(const CUtensorMap &map, const iso_view &pack,
                                                  const block_patch &v, int top, int left)
    {
        const float2 inverse = store_row_scales(pack, v, top, left);
#pragma unroll
        for (int first = 0; first < ISO_BLOCK / 8; first += 8) {
            integer_box integers;
#pragma unroll
            for (int j = 0; j < 8; j++)
                integers.set(
                    j, [&](int i) { return iso_round(v[0][first + j][i], i < 2 ? inverse.x : inverse.y); });
            send_integers(map, integers, top, left + 8 * first);
        }
    }

    int next = 0;

  private:
    __device__ warp_box &open()
    {
        wait_for_stores<BOXES - 1>();
        __syncwarp();
        warp_box &box = boxes[next];
        next = next + 1 < BOXES ? next + 1 : 0;
        return box;
    }

    static __device__ void send(const warp_box &box, const CUtensorMap &map, int top, int left)
    {
        publish_shared();
        __syncwarp();
        if (elected())
            store_box(map, top, left, &box);
    }
};

} // namespace iso
