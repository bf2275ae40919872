/* The two blocks of a cluster send each other registers, each thread to its like. A block may send again only
 * when the other has answered. */
#pragma once

#include "backends/cuda/tma.cuh"

namespace iso::batch
{

struct mailbox {
    static constexpr int THREADS = 128;

    mbarrier &arrived; /* expects one arrival */
    float4 *memory;
    uint32_t lap = 0;

    static constexpr __host__ __device__ int bytes(int values)
    {
        return THREADS * values * sizeof(float);
    }

    template <int COUNT> __device__ void send(const float (&values)[COUNT][4]) const
    {
        const uint32_t barrier = arrived.address_in(~blockIdx.x % 2);
        const uint32_t to = barrier - arrived.address() + shared_address(memory + threadIdx.x);
#pragma unroll
        for (int j = 0; j < COUNT; j++)
            asm volatile(
                "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4},"
                " [%5];" ::"r"(to + bytes(4 * j)),
                "f"(values[j][0]), "f"(values[j][1]), "f"(values[j][2]), "f"(values[j][3]), "r"(barrier)
                : "memory");
    }

    template <int COUNT> __device__ void receive(float (&values)[COUNT][4])
    {
        if (threadIdx.x == 0)
            arrived.arrive_expecting(bytes(4 * COUNT));
        arrived.wait(lap);
        lap ^= 1;
#pragma unroll
        for (int j = 0; j < COUNT; j++) {
            const float4 v = memory[j * THREADS + threadIdx.x];
            values[j][0] = v.x, values[j][1] = v.y, values[j][2] = v.z, values[j][3] = v.w;
        }
    }
};

} // namespace iso::batch
