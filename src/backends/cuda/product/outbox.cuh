/* A warp's results leave through boxes in shared memory, which the copy engine stores while the warp goes on.
 * No other warp is involved. */
#pragma once

#include "backends/cuda/product/patch.cuh"
#include "backends/cuda/roots.cuh"
#include "backends/cuda/span.cuh"
#include "backends/cuda/tma.cuh"

namespace iso
{

enum { WARP_ROWS = 16, F32_BOX_COLS = BOX_ROW_BYTES / sizeof(float) };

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

    /* Box `n` of a patch. */
    template <int WIDE> __device__ __forceinline__ void write_floats(patch<1, WIDE> &v, int n)
    {
        for_each_slot(v, n, [](const float *a, const float *b, float2 &one, float2 &other, bool crossed) {
            one = {crossed ? b[0] : a[0], crossed ? b[1] : a[1]};
            other = {crossed ? a[0] : b[0], crossed ? a[1] : b[1]};
        });
    }

    template <int WIDE> __device__ __forceinline__ void add_floats(patch<1, WIDE> &v, int n)
    {
        for_each_slot(v, n, [](float *a, float *b, const float2 one, const float2 other, bool crossed) {
            a[0] += crossed ? other.x : one.x, a[1] += crossed ? other.y : one.y;
            b[0] += crossed ? one.x : other.x, b[1] += crossed ? one.y : other.y;
        });
    }

  private:
    /* Visits two pairs of values, 16 columns apart, with their two slots. Neighbouring rows would meet in the
     * same banks, so odd rows get the slots `crossed`. */
    template <int WIDE, typename Visit>
    __device__ __forceinline__ void for_each_slot(patch<1, WIDE> &v, int n, Visit visit)
    {
        const int row = threadIdx.x % 32 / 4, lane = quad_lane();
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int j = 4 * n + i / 2, h = i % 2, number = j % 4 * 2 + row % 2 * 4 + lane / 2;
            const auto slot = [&](int number) -> float2 & {
                return ((float2 *)piece(row + 8 * h, number))[lane % 2];
            };
            visit(&v[0][j][2 * h], &v[0][j + 2][2 * h], slot(number), slot(number ^ 4), row % 2);
        }
    }
};

/* Of a block of 128 columns. */
using block_patch = patch<1, ISO_BLOCK / 8>;

/* The thread's upper or lower row. */
__device__ __forceinline__ span<2> row_of(const block_patch &v, int h)
{
    span<2> s;
#pragma unroll
    for (int i = 0; i < LANE_VALUES; i++)
        s.v[i] = v[0][i / 2][2 * h + i % 2];
    return s;
}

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

/* Rotates the whole turns of a block that has `cols` columns, as x8 does before it packs rows. */
__device__ __forceinline__ void rotate_rows(block_patch &v, int cols)
{
    using held = rotation<2, QUAD>;
#pragma unroll
    for (int n = 0; n < ISO_BLOCK / ISO_TURN; n++)
#pragma unroll
        for (int h = 0; h < 2 && cols >= (n + 1) * ISO_TURN; h++) {
            const auto at = [&](int i) -> float & { return v[0][(n * held::HELD + i) / 2][2 * h + i % 2]; };
            float x[held::HELD];
#pragma unroll
            for (int i = 0; i < held::HELD; i++)
                x[i] = at(i);
            held::rotate(x);
#pragma unroll
            for (int i = 0; i < held::HELD; i++)
                at(i) = x[i];
        }
}

/* Of a thread's two rows in a block. */
struct row_scale_pair {
    float scale[2], inverse[2];

    row_scale_pair() = default;

    __device__ __forceinline__ row_scale_pair(const block_patch &v, bool x8 = false)
    {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const span<2> s = row_of(v, h);
            scale[h] = x8 ? iso_byte_scale(s.peak()) : norm_scale(s.squares());
            inverse[h] = reciprocal(scale[h]);
        }
    }

    __device__ void store(const iso_view &pack, int top, int left) const
    {
        const int h = threadIdx.x % 2;
        row_scales(pack, left / ISO_BLOCK)[top + threadIdx.x % 32 / 4 + 8 * h] = h ? scale[1] : scale[0];
    }
};

/* 64 columns of a pack, in the order of a patch. */
struct integer_box {
    uint32_t pairs[8][2];

    template <typename Integer> __device__ __forceinline__ void set(int j, Integer integer)
    {
        const __half2 both[] = {__floats2half2_rn(integer(0), integer(1)),
                                __floats2half2_rn(integer(2), integer(3))};
        memcpy(pairs[j], both, sizeof both);
    }

    __device__ __forceinline__ void write(warp_box &to) const
    {
#pragma unroll
        for (int n = 0; n < 4; n++)
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                             shared_address(to.matrix_row(n))),
                         "r"(pairs[2 * n][0]), "r"(pairs[2 * n][1]), "r"(pairs[2 * n + 1][0]),
                         "r"(pairs[2 * n + 1][1])
                         : "memory");
    }
};

template <int BOXES> struct outbox {
    warp_box (&boxes)[BOXES];
    mbarrier &fetched;
    uint32_t parity = 0;

    /* `write` fills boxes, and then one lane's `store` sends them. Batches are as large as can be, since the
     * fence between the two waits for earlier stores. */
    template <typename Write, typename Store> __device__ __forceinline__ void send(Write write, Store store)
    {
        wait_for_stores();
        __syncwarp();
        write();
        publish_shared();
        __syncwarp();
        if (elected()) {
            store();
            commit_stores();
        }
    }

    /* Boxes `first` to `end` of a patch. */
    template <int WIDE> __device__ __forceinline__ void write_floats(patch<1, WIDE> &v, int first, int end)
    {
#pragma unroll
        for (int n = first; n < end; n++)
            boxes[n - first].write_floats(v, n);
    }

    template <int WIDE>
    __device__ __forceinline__ void send_boxes(const CUtensorMap &map, patch<1, WIDE> &v, int top, int left,
                                               int first, int end)
    {
        send([&] { write_floats(v, first, end); },
             [&] {
#pragma unroll
                 for (int n = first; n < end; n++)
                     store_f32(map, top, left + n * F32_BOX_COLS, &boxes[n - first]);
             });
    }

    /* The short batch goes first, so that a full one is left to drain during the next tile. */
    template <int WIDE>
    __device__ __forceinline__ void send_floats(const CUtensorMap &map, patch<1, WIDE> &v, int top, int left)
    {
#pragma unroll
        for (int end = (WIDE / 4 - 1) % BOXES + 1; end <= WIDE / 4; end += BOXES)
            send_boxes(map, v, top, left, max(end - BOXES, 0), end);
    }

    /* For rows that lie where the copy engine cannot reach. The boxes give each store a row's 128 bytes. */
    template <int WIDE>
    __device__ __forceinline__ void store_boxes(const iso_view &to, patch<1, WIDE> &v, int top, int left,
                                                int first, int end)
    {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int n = first; n < end; n++) {
            __syncwarp();
            write_floats(v, n, n + 1);
            __syncwarp();
            const int col = left + n * F32_BOX_COLS + lane, rows = col < to.cols ? to.rows - top : 0;
            float *column = iso_row(&to, top) + col;
#pragma unroll 8
            for (int row = 0; row < WARP_ROWS; row++)
                if (const float value = ((float *)boxes[0].piece(row, lane / 4))[lane % 4]; row < rows)
                    column[(size_t)row * to.cols] = value;
        }
    }

    /* One lane's `load` starts copies of that many bytes. The fence keeps them from overtaking the warp's
     * last reads, which can wait long for the tensor cores. */
    template <typename Load> __device__ __forceinline__ void fetch(uint32_t bytes, Load load)
    {
        publish_shared();
        __syncwarp();
        if (elected()) {
            fetched.arrive_expecting(bytes);
            load();
        }
    }

    /* Those of the `count` boxes for which there is no room go to the L2 cache. */
    __device__ __forceinline__ void fetch_floats(const CUtensorMap &map, int top, int left, int count)
    {
        wait_for_stores();
        fetch(min(count, BOXES) * sizeof(warp_box), [&] {
            for (int n = 0; n < count; n++)
                if (n < BOXES)
                    load_f32(&boxes[n], map, top, left + n * F32_BOX_COLS, fetched);
                else
                    prefetch_f32(map, top, left + n * F32_BOX_COLS);
        });
    }

    __device__ void wait_for_fetch()
    {
        fetched.wait(parity);
        parity ^= 1;
    }

    /* Adds a part of a matrix to a patch. The first boxes may have been `requested`. */
    template <int WIDE>
    __device__ __forceinline__ void add_matrix(const CUtensorMap &map, patch<1, WIDE> &v, int top, int left,
                                               bool requested)
    {
#pragma unroll
        for (int first = 0; first < WIDE / 4; first += BOXES) {
            const int end = min(first + BOXES, WIDE / 4);
            if (first || !requested)
                fetch_floats(map, top, left + first * F32_BOX_COLS, end - first);
            wait_for_fetch();
#pragma unroll
            for (int n = first; n < end; n++)
                boxes[n - first].add_floats(v, n);
        }
    }

    /* Rounds to nearest. The map moves two boxes at once. For x8, `v` is rotated already. */
    __device__ __forceinline__ void send_row_pack(const CUtensorMap &map, const iso_view &pack,
                                                  const block_patch &v, int top, int left, bool x8 = false)
    {
        const row_scale_pair scales(v, x8);
        integer_box integers[2];
#pragma unroll
        for (int j = 0; j < ISO_BLOCK / 8; j++)
            integers[j / 8].set(j % 8, [&](int i) { return iso_round(v[0][j][i], scales.inverse[i / 2]); });
        send([&] { integers[0].write(boxes[0]), integers[1].write(boxes[1]); },
             [&] { store_pack(map, top, left, boxes); });
        scales.store(pack, top, left);
    }

    /* The row pack of a tail, which uses `v` up. */
    __device__ __forceinline__ void send_tail_pack(const CUtensorMap &map, const iso_view &pack,
                                                   block_patch &v, const place &at, int top, int left)
    {
        clear_outside(v, at);
        if (pack.x8)
            rotate_rows(v, pack.cols - left);
        send_row_pack(map, pack, v, top, left, pack.x8);
    }
};

} // namespace iso
