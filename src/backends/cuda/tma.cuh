/* Hopper's copy engine, and the barriers in shared memory on which its loads complete. */
#pragma once

#include <cuda.h>

#include "backends/cuda/kernel.cuh"
#include "backends/cuda/mma.cuh"

namespace iso
{

/* A box's rows are 128 bytes long. In shared memory, which is aligned to 1024 bytes, piece p (of 16 bytes) of
 * row r lies at place p ^ (r % 8). */
enum { BOX_ROW_BYTES = 128 };

/* Of fp16 or f32, in up to four dimensions. Past the edges, loads give zeros and stores are dropped. */
inline CUtensorMap encode_map(launcher &on, bool halves, void *data, int rank, const cuuint64_t *size,
                              const cuuint64_t *strides, const cuuint32_t *box,
                              CUtensorMapL2promotion promotion)
{
    const cuuint32_t steps[] = {1, 1, 1, 1};
    CUtensorMap map = {};
    void *encode = nullptr;
    on.check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault));
    if (!encode || ((decltype(&cuTensorMapEncodeTiled))encode)(
                       &map, halves ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32, rank,
                       data, size, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                       CU_TENSOR_MAP_SWIZZLE_128B, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE))
        on.check(cudaErrorInvalidValue);
    return map;
}

/* One copy moves `boxes` that lie side by side in the pack, and one after the other in shared memory. */
inline CUtensorMap pack_map(launcher &on, const iso_view &v, unsigned box_rows, unsigned boxes = 1)
{
    const cuuint64_t stride = pack_stride(v), rows = padded_rows(v);
    const cuuint64_t size[] = {STRIDE_STEP, rows, stride / STRIDE_STEP},
                     strides[] = {stride * sizeof(__half), BOX_ROW_BYTES};
    const cuuint32_t box[] = {STRIDE_STEP, box_rows, boxes};
    return encode_map(on, true, v.data, 3, size, strides, box, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

/* The number of columns is a multiple of 4. */
inline CUtensorMap f32_map(launcher &on, const iso_view &v, unsigned box_rows)
{
    const cuuint64_t size[] = {(cuuint64_t)v.cols, (cuuint64_t)v.rows}, stride = v.cols * sizeof(float);
    const cuuint32_t box[] = {BOX_ROW_BYTES / sizeof(float), box_rows};
    return encode_map(on, false, v.data, 2, size, &stride, box, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

struct mbarrier {
    uint64_t state;

    __device__ void init(int arrivals)
    {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
    }

    /* Until the phase of this parity is over. A new barrier has just finished an odd one. */
    __device__ void wait(uint32_t parity)
    {
        asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
                     "@!p bra again;}" ::"r"(address()),
                     "r"(parity)
                     : "memory");
    }

    __device__ void arrive_expecting(uint32_t bytes)
    {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                     : "memory");
    }

    /* Of the same barrier in that block of the cluster. */
    __device__ uint32_t address_in(uint32_t block) const
    {
        uint32_t there;
        asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(address()), "r"(block));
        return there;
    }

    __device__ uint32_t address() const
    {
        return shared_address(this);
    }
};

__device__ inline void arrive_in_cluster(uint32_t barrier, bool condition)
{
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(
            barrier),
        "r"((int)condition)
        : "memory");
}

/* Also makes new barriers visible to the whole cluster. */
__device__ inline void sync_cluster()
{
    asm volatile(
        "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
            : "memory");
}

/* True in one lane of a whole warp. Unlike a test of the lane, it lets copies use uniform registers. */
__device__ inline bool elected()
{
    uint32_t chosen;
    asm volatile("{.reg .pred p; elect.sync _|p, ~0; selp.b32 %0, 1, 0, p;}" : "=r"(chosen));
    return chosen;
}

__device__ inline void prefetch_map(const CUtensorMap &map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline void load_f32(void *to, const CUtensorMap &map, int row, int col, mbarrier &done)
{
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
                 "l"(&map), "r"(col), "r"(row), "r"(done.address())
                 : "memory");
}

__device__ inline void load_pack(void *to, const CUtensorMap &map, int row, unsigned col, mbarrier &done)
{
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {0, %2, %3}], [%4];" ::"r"(shared_address(to)),
                 "l"(&map), "r"(row), "r"(col / STRIDE_STEP), "r"(done.address())
                 : "memory");
}

/* To the same place, and the same barrier, in both blocks of a cluster. */
__device__ inline void load_pack_for_pair(void *to, const CUtensorMap &map, int row, unsigned col,
                                          mbarrier &done)
{
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {0, %2, %3}], [%4], %5;" ::"r"(shared_address(to)),
                 "l"(&map), "r"(row), "r"(col / STRIDE_STEP), "r"(done.address()), "h"((uint16_t)3)
                 : "memory");
}

/* Both addresses and the length are multiples of 16. */
__device__ inline void load_bytes(void *to, const void *from, uint32_t bytes, mbarrier &done)
{
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            shared_address(to)),
        "l"(from), "r"(bytes), "r"(done.address())
        : "memory");
}

/* Into the L2 cache. */
__device__ inline void prefetch_f32(const CUtensorMap &map, int row, int col)
{
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(col),
                 "r"(row));
}

/* Lets the copy engine and the tensor cores see this thread's writes to shared memory. */
__device__ inline void publish_shared()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void store_f32(const CUtensorMap &map, int row, int col, const void *from)
{
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
                 "r"(col), "r"(row), "r"(shared_address(from))
                 : "memory");
}

/* Adds to what is in memory, rounding to nearest. It may take subnormal terms and sums for zeros. */
__device__ inline void add_f32(const CUtensorMap &map, int row, int col, const void *from)
{
    asm volatile(
        "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
        "r"(col), "r"(row), "r"(shared_address(from))
        : "memory");
}

__device__ inline void store_pack(const CUtensorMap &map, int row, unsigned col, const void *from)
{
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {0, %1, %2}], [%3];" ::"l"(&map),
                 "r"(row), "r"(col / STRIDE_STEP), "r"(shared_address(from))
                 : "memory");
}

__device__ inline void commit_stores()
{
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

/* Until the stores that this thread committed have left shared memory. */
__device__ inline void wait_for_stores()
{
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/* Until they have arrived. */
__device__ inline void finish_stores()
{
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

} // namespace iso
