/* Streams panels through shared memory with Hopper's copy engine. Every warp computes, and they take turns
 * to start the loads, so groups wait for one another only when one is a whole step ahead. */
#pragma once

#include "backends/cuda/attention/panel.cuh"
#include "backends/cuda/tma.cuh"

namespace iso::attention
{

/* Its indices are a channel, a place in a window of 64 rows, the row before which that window ends, and a
 * head. A box that starts late in its window runs out of it, and so has zeros for the tokens that a short run
 * lacks. */
inline CUtensorMap window_map(launcher &on, const integer_heads &from)
{
    const cuuint64_t row_bytes = from.row_stride * sizeof(__half);
    const cuuint64_t size[] = {(cuuint64_t)from.size, ISO_RUN, from.rows + 1ul, (cuuint64_t)from.heads},
                     strides[] = {row_bytes, row_bytes, from.head_stride * sizeof(__half)};
    const cuuint32_t box[] = {ISO_RUN, ISO_RUN, 1, 1};
    return encode_map(on, true, (void *)((uintptr_t)from.values - ISO_RUN * row_bytes), 4, size, strides, box,
                      CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

/* One warp's loads, which complete a phase of `landed`. */
struct warp_loader {
    static constexpr int THREADS = 32, ARRIVALS = THREADS + 1;
    mbarrier &landed;
    uint32_t bytes = 0;

    template <int PANELS>
    ISO_DEVICE void panels(panel (&to)[PANELS], const CUtensorMap &from, int head, int row, int count)
    {
        bytes += sizeof to;
        if (!elected())
            return;
        /* A box that is wholly outside its window can fault, since the map starts before the matrix. A group
         * without tokens uses no row, so it gets one. */
        count = max(count, 1);
#pragma unroll
        for (int n = 0; n < PANELS; n++)
            asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                         " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(to + n)),
                         "l"(&from), "r"(n * ISO_RUN), "r"(ISO_RUN - count), "r"(row + count), "r"(head),
                         "r"(landed.address())
                         : "memory");
    }

    /* Each lane arrives once its own small copies have landed. That can overtake its earlier instructions, so
     * the panels' bytes come with an arrival of their own. */
    ISO_DEVICE ~warp_loader()
    {
        if (elected())
            landed.arrive_expecting(bytes);
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(landed.address())
                     : "memory");
    }
};

template <typename Stage, typename Shape> struct box_ring {
    static constexpr int STAGES = Shape::STAGES, WARPS = Shape::THREADS / 32;
    static_assert(STAGES <= WARPS + 1, "each of a task's first loads has a warp of its own");

    struct memory {
        Stage stages[STAGES];
        mbarrier full[STAGES], empty[STAGES], own[Shape::GROUPS];
    };

    memory &shared;
    const int warp = warp_uniform(threadIdx.x / 32);
    int slot = 0;
    uint32_t parity = 0, own_parity = 0;
    int index, count; /* of the task's steps */
    int turn;         /* the step after which this warp next loads */

    ISO_DEVICE box_ring(memory &shared) : shared(shared)
    {
        if (threadIdx.x < STAGES) {
            shared.full[threadIdx.x].init(warp_loader::ARRIVALS);
            shared.empty[threadIdx.x].init(Shape::THREADS);
        }
        if (threadIdx.x < Shape::GROUPS)
            shared.own[threadIdx.x].init(warp_loader::ARRIVALS);
        publish_shared();
    }

    /* Follows a barrier of the block, so all stages are free. */
    template <typename Load, typename LoadOwn> ISO_DEVICE void open(int steps, Load load, LoadOwn load_own)
    {
        index = 0, count = steps, turn = warp - (STAGES - 1);
        if (warp % 4 == 3) {
            warp_loader loader{shared.own[warp / 4]};
            load_own(loader);
        }
        if (turn < 0)
            fill(load, (slot + warp) % STAGES);
    }

    ISO_DEVICE void wait_for_own()
    {
        shared.own[warp / 4].wait(own_parity);
        own_parity ^= 1;
    }

    ISO_DEVICE const Stage &acquire() const
    {
        shared.full[slot].wait(parity);
        return shared.stages[slot];
    }

    /* The stage that gets refilled is that of the step before, which most groups have left by now. */
    template <typename Load> ISO_DEVICE void release(Load load)
    {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared.empty[slot].address())
                     : "memory");
        if (index++ == turn) {
            const int before = slot ? slot - 1 : STAGES - 1;
            shared.empty[before].wait(parity ^ !slot);
            fill(load, before);
        }
        if (++slot == STAGES)
            slot = 0, parity ^= 1;
    }

  private:
    template <typename Load> ISO_DEVICE void fill(Load load, int into)
    {
        if (turn + STAGES - 1 < count) {
            warp_loader loader{shared.full[into]};
            load(loader, shared.stages[into], turn + STAGES - 1);
        }
        turn += WARPS;
    }
};

} // namespace iso::attention
