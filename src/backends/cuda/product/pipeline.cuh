/* The main loop of Hopper's products. One warp loads operands into a ring of stages. Two warpgroups have 64
 * rows of the tile each, and take turns: one joins a block while the other has the tensor cores.
 *
 * A block's exact sums need registers beside the running ones, so a tile of 256 columns takes two waves. */
#pragma once

#include "backends/cuda/product/schedule.cuh"
#include "backends/cuda/product/wgmma.cuh"

namespace iso
{

enum { PRODUCT_WARPS = 8, PRODUCT_THREADS = 32 * PRODUCT_WARPS, LOADER_THREADS = 128, ADDEND_BOX_COLS = 32 };

/* Named barriers. */
enum { FIRST_TURN = 1, SECOND_TURN, ALL_PRODUCT_THREADS };

struct product_job {
    CUtensorMap a, b, half_b;
    CUtensorMap addend; /* only prefetched */
    CUtensorMap tail[3];
    iso_call call;
    int most_slices;
    int tune;
};

template <iso_op_kind KIND_, int WAVES_, int WAVE_COLS_, int STAGES_> struct pipeline {
    static constexpr iso_op_kind KIND = KIND_;
    static constexpr int WAVES = WAVES_, WAVE_COLS = WAVE_COLS_, STAGES = STAGES_;
    static constexpr int WIDE = WAVE_COLS / 8, WAVE_BOXES = WAVE_COLS / BOX;
    static constexpr bool DW = KIND == ISO_OP_PRODUCT_DW, A_DOWN = sums_down_a(KIND),
                          B_DOWN = sums_down_b(KIND);
    /* The waves of a gated product are a block of the gate and the same block of `up`. */
    static constexpr bool GATED = KIND == ISO_OP_PRODUCT_SWIGLU;
    /* dW reads its scales after it has given their stage back, so they outlive it by a block. */
    static constexpr int SLOTS = DW ? 4 : STAGES;
    static_assert(!DW || STAGES + 2 <= 2 * SLOTS);

    using sums = patch<1, WIDE>[WAVES];

    struct stage {
        box a[2], b[WAVES * WAVE_BOXES];
    };

    struct alignas(16) state {
        float scales[SLOTS][ISO_BLOCK + (DW ? WAVES * WAVE_COLS : 0)];
        mbarrier full[STAGES], empty[STAGES];
        slices found;
    };

    static constexpr __host__ __device__ tiling tiles()
    {
        return {GATED ? WAVE_COLS : WAVES * WAVE_COLS, WAVES == 2 && !GATED};
    }

    const product_job &job;
    stage *const stages;
    state &shared;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0); /* so the compiler knows that lanes agree */
    const uint32_t first_empty = shared.empty[0].address_in((blockIdx.x ^ threadIdx.x) % 2);
    int rows, cols;
    schedule plan;
    uint32_t turn = 0; /* counts steps, each of which fills one stage */

    /* The whole cluster calls this. */
    __device__ __forceinline__ pipeline(const product_job &job, stage *stages, state &shared)
        : job(job), stages(stages), shared(shared)
    {
        if (threadIdx.x == 0)
            prefetch_map(job.a), prefetch_map(job.b), prefetch_map(job.half_b);
        const iso_view &a = job.call.in[0], &b = job.call.in[1];
        rows = DW ? a.cols : iso_live(&a);
        cols = B_DOWN ? b.cols : GATED ? b.rows / 2 : b.rows;
        if (DW)
            find_slices(job.call, job.most_slices, shared.found);
        plan = best_schedule(tiles(), rows, cols, DW ? shared.found.count : 1, gridDim.x);
        if (job.tune & 3)
            plan = schedule_with(tiles().width >> (job.tune >> 2 & tiles().halves), job.tune & 3, rows, cols,
                                 plan.slices, gridDim.x);
        if (threadIdx.x < STAGES) {
            shared.full[threadIdx.x].init(1);
            shared.empty[threadIdx.x].init(PRODUCT_WARPS * plan.pair);
        }
        sync_cluster();
    }

    /* Runs `make(work)` for each of the block's tiles, in the threads that multiply. */
    template <typename Make> __device__ __forceinline__ void run(Make make)
    {
        if (threadIdx.x >= PRODUCT_THREADS) {
            asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
            if (warp == PRODUCT_WARPS && elected())
                load_all();
        } else {
            asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
            if (warp >= 4)
                pass_turn(1);
            for_each_work(plan, rows, make);
        }
    }

    __device__ bool has_wave(const work &w, int wave) const
    {
        return wave == 0 || GATED || (plan.width > WAVE_COLS && w.left + WAVE_COLS < cols);
    }

    __device__ int wave_left(const work &w, int wave) const
    {
        return w.left + wave * (GATED ? cols : WAVE_COLS);
    }

    __device__ place place_of(const work &w, int wave) const
    {
        return place_in_warp(w.top + threadIdx.x / 32 * 16, wave_left(w, wave), w.wanted ? rows : 0,
                             GATED ? 2 * cols : cols);
    }

    /* Continues the tile's chains over the next `steps` stages. */
    __device__ __forceinline__ void multiply(const work &w, sums &sum, int steps)
    {
        const bool both = WAVES == 2 && has_wave(w, 1);
        patch<1, WIDE> part;
#pragma unroll 1
        for (; steps > 0; steps -= 2)
            multiply_block(sum, part, DW || steps > 1, both);
    }

    /* The whole of a product with a weight. */
    __device__ __forceinline__ void multiply(const work &w, sums &sum)
    {
        if (threadIdx.x < WAVES * WAVE_COLS && has_wave(w, threadIdx.x / WAVE_COLS))
            asm volatile("prefetch.global.L1 [%0];" ::"l"(
                weight_scales(job.call.in[1]) +
                min(wave_left(w, threadIdx.x / WAVE_COLS) + (int)threadIdx.x % WAVE_COLS,
                    (GATED ? 2 : 1) * cols - 1)));
#pragma unroll
        for (int wave = 0; wave < WAVES; wave++)
            clear(sum[wave]);
        multiply(w, sum, depth_steps());
    }

  private:
    __device__ int depth_steps() const
    {
        return pack_stride(job.call.in[0]) / BOX;
    }

    __device__ float *scales_of(uint32_t step) const
    {
        return shared.scales[(DW ? step / 2 : step) % SLOTS];
    }

    __device__ __forceinline__ void load_all()
    {
        const bool adds = DW ? job.call.in[0].axis->flags & ISO_ADDS : job.call.in[ISO_ADDEND].type;
        for_each_work(plan, rows, [&](const work &w) {
            const int first = DW ? 2 * shared.found.first[w.slice] : 0;
            const int end = DW ? 2 * shared.found.first[w.slice + 1] : depth_steps();
            const int addend_end = adds && !w.slice && !(job.tune & 8) ? min(w.left + plan.width, cols) : 0;
            for (int step = first, addend = w.left; step < end; step++, addend += ADDEND_BOX_COLS) {
                load_step(w, step);
                if (addend < addend_end)
                    prefetch_box(job.addend, w.top, addend);
                if (job.tune & 16 && step + 4 < end)
                    for (int i = 0; i < 2; i++)
                        A_DOWN ? prefetch_box(job.a, (step + 4) * BOX, w.top + i * BOX)
                               : prefetch_box(job.a, w.top + i * BOX, (step + 4) * BOX);
            }
        });
        /* The other block of a pair arrives at this one's barriers until it has finished too. */
        for (int i = 0; i < STAGES; i++, turn++)
            shared.empty[turn % STAGES].wait(~(turn / STAGES) & 1);
    }

    __device__ __forceinline__ void load_step(const work &w, int step)
    {
        const iso_view &a = job.call.in[0], &b = job.call.in[1];
        stage &to = stages[turn % STAGES];
        mbarrier &full = shared.full[turn % STAGES];
        const int waves = WAVES == 2 && has_wave(w, 1) ? 2 : 1, k = step * BOX;
        const int a_scales = step % 2 ? 0 : ISO_BLOCK;
        const int b_scales = step % 2 || !DW ? 0 : min(waves * WAVE_COLS, padded_cols(b) - w.left);
        shared.empty[turn % STAGES].wait(~(turn / STAGES) & 1);
        full.arrive_expecting((2 + waves * WAVE_BOXES) * BOX_BYTES + (a_scales + b_scales) * sizeof(float));
#pragma unroll
        for (int i = 0; i < 2; i++)
            load_box(&to.a[i], job.a, A_DOWN ? k : w.top + i * BOX, A_DOWN ? w.top + i * BOX : k, full);
        const int half = blockIdx.x % 2 * (BOX / 2);
#pragma unroll
        for (int i = 0; i < WAVES * WAVE_BOXES; i++) {
            const int left = wave_left(w, i / WAVE_BOXES) + i % WAVE_BOXES * BOX;
            const int row = B_DOWN ? k : left, col = B_DOWN ? left : k;
            if (i >= waves * WAVE_BOXES)
                break;
            if (plan.pair == 2)
                load_box_for_pair(to.b[i].values[half], job.half_b, row + half, col, full);
            else
                load_box(&to.b[i], job.b, row, col, full);
        }
        if (a_scales)
            load_bytes(scales_of(turn), (DW ? column_scales(a, step / 2) : row_scales(a, step / 2)) + w.top,
                       a_scales * sizeof(float), full);
        if (b_scales)
            load_bytes(scales_of(turn) + ISO_BLOCK, column_scales(b, step / 2) + w.left,
                       b_scales * sizeof(float), full);
        turn++;
    }

    static __device__ void wait_for_turn(int group)
    {
        asm volatile("bar.sync %0, %1;" ::"r"(FIRST_TURN + group), "n"(+PRODUCT_THREADS) : "memory");
    }

    static __device__ void pass_turn(int group)
    {
        asm volatile("bar.arrive %0, %1;" ::"r"(SECOND_TURN - group), "n"(+PRODUCT_THREADS) : "memory");
    }

    __device__ void wait_until_full(uint32_t step) const
    {
        shared.full[step % STAGES].wait(step / STAGES & 1);
    }

    /* One lane tells each block that filled the stage. */
    __device__ void give_back(uint32_t step, bool now) const
    {
        arrive_in_cluster(first_empty + step % STAGES * sizeof(mbarrier),
                          now && threadIdx.x % 32 < plan.pair);
    }

    /* A block has two steps if it is `whole`, and else one. */
    __device__ __forceinline__ void multiply_block(sums &sum, patch<1, WIDE> &part, bool whole,
                                                   bool both_waves)
    {
        const int group = warp / 4;
        const place at = place_in_warp(threadIdx.x / 32 * 16, ISO_BLOCK, 0, 0);
        const stage &first = stages[turn % STAGES], &second = stages[(turn + 1) % STAGES];
        wait_until_full(turn);
        const float *scales = scales_of(turn), a_scales[] = {scales[at.row], scales[at.row + 8]};
#pragma unroll
        for (int wave = 0; wave < WAVES; wave++) {
            if (wave && !both_waves)
                break;
            const bool last = wave || !both_waves;
#if VARIANT == 2
            if (whole && !wave)
                wait_until_full(turn + 1);
#endif
            wait_for_turn(group);
            start_products<A_DOWN, B_DOWN>(part[0], &first.a[group], &first.b[wave * WAVE_BOXES], false);
#if VARIANT == 1
            pass_turn(group);
#endif
            if (whole) {
#if VARIANT != 2
                if (!wave)
                    wait_until_full(turn + 1);
#endif
                start_products<A_DOWN, B_DOWN>(part[0], &second.a[group], &second.b[wave * WAVE_BOXES], true);
            }
#if VARIANT != 1
            pass_turn(group);
#endif
            wait_for_products<1>();
            give_back(turn, last && whole);
            wait_for_products<0>();
            pin(part[0]);
            give_back(turn + whole, last);
            join<KIND>(sum[wave], part, a_scales, scales + at.col + wave * WAVE_COLS);
        }
        turn += 1 + whole;
    }
};

extern int iso_tune[4];

inline product_job job_for(launcher &on, const iso_call &call, int most_slices = 1)
{
    product_job job = {box_map(on, call.in[0], BOX), box_map(on, call.in[1], BOX),
                       box_map(on, call.in[1], BOX / 2)};
    const iso_view &addend = call.kind == ISO_OP_PRODUCT_DW ? call.out[0] : call.in[ISO_ADDEND];
    if (addend.type)
        job.addend = box_map(on, addend, ISO_BLOCK);
    job.call = call;
    job.most_slices = most_slices;
    job.tune = iso_tune[0];
    return job;
}

inline int product_blocks(const device &gpu)
{
    return gpu.processors / 2 * 2;
}

inline void launch_product(launcher &on, void (*kernel)(product_job), size_t shared_bytes,
                           const product_job &job)
{
    on.launch(kernel, product_blocks(on.gpu), PRODUCT_THREADS + LOADER_THREADS, shared_bytes, job);
}

#define ISO_PRODUCT_KERNEL \
    __global__ __launch_bounds__(PRODUCT_THREADS + LOADER_THREADS, 1) __cluster_dims__(2, 1, 1)

} // namespace iso
