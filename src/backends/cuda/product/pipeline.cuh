/* The main loop of Hopper's products. One warp loads operands into a ring of stages. Two warpgroups have 64
 * rows of the tile each, and take turns: one joins a block while the other has the tensor cores.
 *
 * A block's exact sums need registers beside the running ones, so a tile of 256 columns takes two waves. */
#pragma once

#include <algorithm>
#include <cstdlib>

#include "backends/cuda/product/outbox.cuh"
#include "backends/cuda/product/schedule.cuh"
#include "backends/cuda/product/wgmma.cuh"

namespace iso
{

enum {
    PRODUCT_WARPS = 8,
    PRODUCT_THREADS = 32 * PRODUCT_WARPS,
    LOADER_THREADS = 128,
    PREPARE_STEPS = 8,
    STAGGERED_ROUNDS = 3
};

/* Barriers of the threads that multiply. */
enum { FIRST_TURN = 1, SECOND_TURN, ALL_PRODUCT_THREADS, FIRST_WARPGROUP };

__device__ inline void wait_at(int barrier)
{
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(+PRODUCT_THREADS) : "memory");
}

__device__ inline void arrive_at(int barrier)
{
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(+PRODUCT_THREADS) : "memory");
}

__device__ inline void sync_warpgroup(int group)
{
    asm volatile("bar.sync %0, 128;" ::"r"(FIRST_WARPGROUP + group) : "memory");
}

struct product_job {
    CUtensorMap a, b, twin_a, twin_b;
    CUtensorMap tail[3];
    iso_call call;
    int most_slices;
    int twin_steps; /* 0 if there is no twin */
    int stagger;    /* cycles between the starts of the first block and the last */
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
    static constexpr int SLOTS = DW ? (STAGES + 3) / 2 : STAGES;

    /* Reading column scales holds up the tensor cores. So dW's warpgroups lie side by side instead, and each
     * one's waves, one above the other, share them. */
    static constexpr bool STACKED = DW && WAVES == 2;
    static constexpr int EARLY_SCALES = STACKED ? WIDE : 8;
    static constexpr int REGISTERS = STACKED ? 240 : 232, LOADER_REGISTERS = 504 - 2 * REGISTERS;

    using sums = patch<1, WIDE>[WAVES];

    struct stage {
        box a[2], b[WAVES * WAVE_BOXES];
    };

    struct alignas(16) state {
        float scales[SLOTS][ISO_BLOCK + (DW ? WAVES * WAVE_COLS : 0)];
        mbarrier full[STAGES], empty[STAGES];
        mbarrier fetched[PRODUCT_WARPS]; /* for whatever a warp loads itself */
        slices found;
    };

    static constexpr __host__ __device__ tiling tiles()
    {
        return {GATED ? WAVE_COLS : WAVES * WAVE_COLS, WAVES == 2 && !GATED && !STACKED};
    }

    const product_job &job;
    stage *const stages;
    state &shared;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0); /* so the compiler knows that lanes agree */
    const uint32_t first_empty = shared.empty[0].address_in((blockIdx.x ^ threadIdx.x) % 2);
    int rows, cols;
    schedule plan;
    work_queue queue;
    uint32_t turn = 0; /* counts steps, each of which fills one stage */

    /* The whole cluster calls this. */
    __device__ __forceinline__ pipeline(const product_job &job, stage *stages, state &shared)
        : job(job), stages(stages), shared(shared)
    {
        if (threadIdx.x == 0)
            prefetch_map(job.a), prefetch_map(job.b);
        const iso_view &a = job.call.in[0], &b = job.call.in[1];
        rows = DW ? a.cols : iso_live(&a);
        cols = B_DOWN ? b.cols : GATED ? b.rows / 2 : b.rows;
        if (DW)
            find_slices(job.call, job.most_slices, shared.found);
        plan = best_schedule(tiles(), rows, cols, DW ? shared.found.count : 1, gridDim.x);
        if (threadIdx.x < STAGES) {
            shared.full[threadIdx.x].init(1);
            shared.empty[threadIdx.x].init(PRODUCT_WARPS * plan.pair);
        }
        if (threadIdx.x < PRODUCT_WARPS)
            shared.fetched[threadIdx.x].init(1);
        sync_cluster();
    }

    /* Runs `make(work)` for each of the block's tiles, in the threads that multiply. */
    template <typename Make> __device__ __forceinline__ void run(Make make)
    {
        run(make, [](const work &) {});
    }

    /* The loader calls `load_more(work)` after each tile's operands, and `make` takes those steps. */
    template <typename Make, typename Load> __device__ __forceinline__ void run(Make make, Load load_more)
    {
        if (threadIdx.x >= PRODUCT_THREADS) {
            asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LOADER_REGISTERS));
            if (warp == PRODUCT_WARPS && elected())
                load_all(load_more);
        } else {
            asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
            if (warp >= 4)
                arrive_at(FIRST_TURN);
            for (queue.start(plan, rows); queue.has_work(plan); queue.advance(plan, rows))
                make(queue.peek(0));
        }
    }

    __device__ bool has_wave(const work &w, int wave) const
    {
        if (wave == 0 || GATED)
            return true;
        return STACKED ? w.top + BOX < rows : plan.width > WAVE_COLS && w.left + WAVE_COLS < cols;
    }

    __device__ int wave_left(const work &w, int wave) const
    {
        return b_left(w, b_part(wave));
    }

    /* Of this warp's rows. */
    __device__ int wave_top(const work &w, int wave) const
    {
        return w.top + a_part(wave) * BOX + warp % 4 * WARP_ROWS;
    }

    /* The same where all waves have the same rows. */
    __device__ int warp_top(const work &w) const
    {
        return w.top + warp * WARP_ROWS;
    }

    __device__ bool warp_has_rows(const work &w) const
    {
        return w.wanted && warp_top(w) < rows;
    }

    __device__ place place_of(const work &w, int wave) const
    {
        return place_in_warp(wave_top(w, wave), wave_left(w, wave), w.wanted ? rows : 0,
                             GATED ? 2 * cols : cols);
    }

    /* Continues the tile's chains over the next `steps` stages. A few blocks before the end, when the last
     * tile's results have long left, it calls `prepare` to start loading what the end will need. dW
     * keeps its last two stages, until it calls `release`. */
    template <typename Prepare>
    __device__ __forceinline__ void multiply(const work &w, sums &sum, int steps, Prepare prepare)
    {
        const bool both = WAVES == 2 && has_wave(w, 1);
        patch<1, WIDE> part;
#pragma unroll 1
        for (const int prepare_at = min(steps, PREPARE_STEPS - steps % 2); steps > 0; steps -= 2) {
            if (steps == prepare_at)
                prepare();
            multiply_block<false>(sum, part, DW || steps > 1, both, DW && steps == 2, nullptr);
        }
    }

    /* The whole of a product with a weight, its scales included. */
    template <typename Prepare>
    __device__ __forceinline__ void multiply(const work &w, sums &sum, Prepare prepare)
    {
        weight_scales<WIDE> scales[WAVES];
#pragma unroll
        for (int wave = 0; wave < WAVES; wave++) {
            scales[wave].load(job.call.in[1], wave_left(w, wave));
            clear(sum[wave]);
        }
        multiply(w, sum, depth_steps(), prepare);
#pragma unroll
        for (int wave = 0; wave < WAVES; wave++)
            scales[wave].apply(sum[wave]);
    }

    /* A twin is one block deep, so its result can be made in the registers of a block's exact sums. */
    __device__ __forceinline__ void add_twin(const work &w, sums &sum)
    {
        if (!job.twin_steps)
            return;
        weight_scales<WIDE> scales[WAVES];
#pragma unroll
        for (int wave = 0; wave < WAVES; wave++)
            scales[wave].load(job.call.in[ISO_TWIN_WEIGHT], wave_left(w, wave));
        patch<1, WIDE> part;
        multiply_block<true>(sum, part, job.twin_steps > 1, WAVES == 2 && has_wave(w, 1), false, scales);
    }

    __device__ stage &stage_of(uint32_t step) const
    {
        return stages[step % STAGES];
    }

    /* The loader's start of step `turn`. Returns the barrier on which that many bytes are to arrive. */
    __device__ mbarrier &claim_stage(uint32_t bytes) const
    {
        shared.empty[turn % STAGES].wait(~(turn / STAGES) & 1);
        shared.full[turn % STAGES].arrive_expecting(bytes);
        return shared.full[turn % STAGES];
    }

    __device__ void wait_until_full(uint32_t step) const
    {
        shared.full[step % STAGES].wait(step / STAGES & 1);
    }

    /* Gives back the stages of a step and the next, which this warp has used for more than products. */
    __device__ void release(uint32_t step) const
    {
        __syncwarp();
        give_back(step, true), give_back(step + 1, true);
    }

  private:
    /* Which part of the stage's A and B this warpgroup multiplies in a wave. */
    __device__ int a_part(int wave) const
    {
        return STACKED ? wave : warp / 4;
    }

    __device__ int b_part(int wave) const
    {
        return STACKED ? warp / 4 : wave;
    }

    __device__ int b_left(const work &w, int part) const
    {
        return w.left + part * (GATED ? cols : WAVE_COLS);
    }

    __device__ int depth_steps() const
    {
        return pack_stride(job.call.in[0]) / BOX;
    }

    __device__ float *scales_of(uint32_t step) const
    {
        return shared.scales[(DW ? step / 2 : step) % SLOTS];
    }

    template <typename Load> __device__ __forceinline__ void load_all(Load load_more)
    {
        /* Blocks that keep in step all want memory at the same time, and leave it idle in between. */
        if (plan.count() * plan.pair > STAGGERED_ROUNDS * gridDim.x)
            for (const uint32_t start = clock();
                 (uint32_t)clock() - start < job.stagger * (blockIdx.x & ~1) / gridDim.x;)
                ;
        for (unsigned n = in_pairs(plan, blockIdx.x); n < plan.count(); n += in_pairs(plan, gridDim.x)) {
            const work w = work_of(plan, n, rows);
            load_tile(w);
            load_more(w);
        }
        /* The other block of a pair arrives at this one's barriers until it has finished too. */
        for (int i = 0; i < STAGES; i++, turn++)
            shared.empty[turn % STAGES].wait(~(turn / STAGES) & 1);
    }

    __device__ __forceinline__ void load_tile(const work &w)
    {
        const int first = DW ? 2 * shared.found.first[w.slice] : 0;
        const int end = DW ? 2 * shared.found.first[w.slice + 1] : depth_steps();
        load_steps(w, job.a, job.b, job.call.in[0], first, end);
        if (!DW && job.twin_steps)
            load_steps(w, job.twin_a, job.twin_b, job.call.in[ISO_TWIN_ROWS], 0, job.twin_steps);
    }

    __device__ __forceinline__ void load_steps(const work &w, const CUtensorMap &a_map,
                                               const CUtensorMap &b_map, const iso_view &a, int first,
                                               int end)
    {
        const iso_view &b = job.call.in[1]; /* for dW's scales */
        const int waves = STACKED || (WAVES == 2 && has_wave(w, 1)) ? 2 : 1;
        const int b_scale_bytes = DW ? min(waves * WAVE_COLS, padded_cols(b) - w.left) * sizeof(float) : 0;
        const float *a_scales = (DW ? column_scales(a, first / 2) : row_scales(a, 0)) + w.top;
        const float *b_scales = column_scales(b, first / 2) + w.left;
#pragma unroll 1
        for (int step = first; step < end; step++, turn++) {
            stage &to = stages[turn % STAGES];
            const int k = step * BOX, scale_bytes = step & 1 ? 0 : ISO_BLOCK * sizeof(float) + b_scale_bytes;
            mbarrier &full = claim_stage((2 + waves * WAVE_BOXES) * BOX_BYTES + scale_bytes);
            load_pack(to.a, a_map, A_DOWN ? k : w.top, A_DOWN ? w.top : k, full);
#pragma unroll
            for (int wave = 0; wave < WAVES; wave++) {
                const int row = B_DOWN ? k : b_left(w, wave), col = B_DOWN ? b_left(w, wave) : k;
                if (wave < waves && plan.pair == 1)
                    load_pack(&to.b[wave * WAVE_BOXES], b_map, row, col, full);
                else if (wave < waves && (step + wave + blockIdx.x) % 2)
                    load_pack_for_pair(&to.b[wave * WAVE_BOXES], b_map, row, col, full);
            }
            if (scale_bytes) {
                load_bytes(scales_of(turn), a_scales, ISO_BLOCK * sizeof(float), full);
                a_scales += DW ? padded_cols(a) : padded_rows(a);
                if (DW)
                    load_bytes(scales_of(turn) + ISO_BLOCK, b_scales, b_scale_bytes, full);
                b_scales += padded_cols(b);
            }
        }
    }

    /* One lane tells each block that filled the stage. */
    __device__ void give_back(uint32_t step, bool now) const
    {
        arrive_in_cluster(first_empty + step % STAGES * sizeof(mbarrier),
                          now && threadIdx.x % 32 < plan.pair);
    }

    static __device__ __forceinline__ void join_twin(patch<1, WIDE> &sum, patch<1, WIDE> &part,
                                                     const float (&a_scales)[2],
                                                     const weight_scales<WIDE> &scales)
    {
        for_each_pair(part, [&](float &x, float &y, int down, int) {
            x = fmaf(x, a_scales[down / 8], 0), y = fmaf(y, a_scales[down / 8], 0);
        });
        scales.apply(part);
        add(sum, part);
    }

    /* A block has two steps if it is `whole`, and else one. Their stages go back unless it `keeps` them. */
    template <bool TWIN>
    __device__ __forceinline__ void multiply_block(sums &sum, patch<1, WIDE> &part, bool whole,
                                                   bool both_waves, bool keeps,
                                                   const weight_scales<WIDE> *twin_scales)
    {
        const int group = warp / 4;
        const stage &first = stages[turn % STAGES], &second = stages[(turn + 1) % STAGES];
        const place at =
            place_in_warp(threadIdx.x % 128 / 32 * WARP_ROWS, ISO_BLOCK + b_part(0) * WAVE_COLS, 0, 0);
        const float *scales = scales_of(turn);
        float a_scales[2];
        float2 b_scales[WIDE];
        const auto read_b_scales = [&](int from, int end) {
#pragma unroll
            for (int j = from; DW && j < end; j++)
                b_scales[j] = *(const float2 *)(scales + at.col + 8 * j);
            if (DW)
                __syncwarp(); /* or the compiler puts each read off until its use */
        };
        wait_until_full(turn);
#pragma unroll
        for (int wave = 0; wave < WAVES; wave++) {
            if (wave && !both_waves)
                break;
            const bool last = (wave || !both_waves) && !keeps;
            const int a = a_part(wave), b = b_part(wave) * WAVE_BOXES;
            if (!wave || STACKED)
                a_scales[0] = scales[a * BOX + at.row], a_scales[1] = scales[a * BOX + at.row + 8];
            wait_at(FIRST_TURN + group);
            start_products<A_DOWN, B_DOWN>(part[0], &first.a[a], &first.b[b], false);
            if (whole) {
                if (!wave)
                    wait_until_full(turn + 1);
                start_products<A_DOWN, B_DOWN>(part[0], &second.a[a], &second.b[b], true);
            }
            arrive_at(SECOND_TURN - group);
            if (!wave)
                read_b_scales(0, EARLY_SCALES);
            wait_for_products<1>();
            give_back(turn, last && whole);
            wait_for_products<0>();
            pin(part[0]);
            give_back(turn + whole, last);
            if constexpr (TWIN)
                join_twin(sum[wave], part, a_scales, twin_scales[wave]);
#pragma unroll
            for (int j = 0; !TWIN && j < WIDE; j++) {
                if (!STACKED &&
                    j == (WIDE - EARLY_SCALES) / 4) /* the join has freed registers for the rest */
                    read_b_scales(EARLY_SCALES, WIDE);
                join<KIND>(sum[wave], part, j, a_scales, b_scales[j]);
            }
        }
        turn += 1 + whole;
    }
};

/* All of a block's shared memory, with `BOXES` for each warp. */
template <typename Pipeline, int BOXES> struct product_memory {
    typename Pipeline::stage stages[Pipeline::STAGES];
    warp_box boxes[PRODUCT_WARPS][BOXES];
    typename Pipeline::state state;

    __device__ outbox<BOXES> outbox_of(const Pipeline &p)
    {
        return {boxes[p.warp % PRODUCT_WARPS], state.fetched[p.warp % PRODUCT_WARPS]};
    }
};

template <typename Pipeline> product_job job_for(launcher &on, const iso_call &call, int most_slices = 1)
{
    const auto operand = [&](const iso_view &v, bool down, int width) {
        return down ? pack_map(on, v, BOX, width / BOX) : pack_map(on, v, width);
    };
    product_job job = {operand(call.in[0], Pipeline::A_DOWN, ISO_BLOCK),
                       operand(call.in[1], Pipeline::B_DOWN, Pipeline::WAVE_COLS)};
    if (iso_has_twin(&call)) {
        job.twin_a = operand(call.in[ISO_TWIN_ROWS], Pipeline::A_DOWN, ISO_BLOCK);
        job.twin_b = operand(call.in[ISO_TWIN_WEIGHT], Pipeline::B_DOWN, Pipeline::WAVE_COLS);
        job.twin_steps = pack_stride(call.in[ISO_TWIN_ROWS]) / BOX;
    }
    job.call = call;
    job.most_slices = most_slices;
    return job;
}

/* Plans of few rows have their own ways to join ops, so they are offered those apart. */
inline bool has_many_rows(const iso_call &call)
{
    return call.in[0].rows > (getenv("ISOBIT_CUDA_PAIRS") ? 1 : FEW_ROWS);
}

inline bool fits_pipeline(const device &gpu, const iso_call &call, iso_op_kind kind)
{
    const bool twin_fits =
        !iso_has_twin(&call) || (call.in[ISO_TWIN_ROWS].cols <= ISO_BLOCK && has_many_rows(call));
    return gpu.products == path::wgmma && call.kind == kind && iso_is_packed(call.in[0].type) && twin_fits;
}

/* With ISOBIT_CUDA_PAIRS, tests get the tilings and the many rounds of large products from small ones. */
inline int product_blocks(const device &gpu)
{
    const char *most = getenv("ISOBIT_CUDA_PAIRS");
    const int pairs = gpu.processors / 2;
    return 2 * (most ? std::clamp(atoi(most), 1, pairs) : pairs);
}

inline void launch_product(launcher &on, void (*kernel)(product_job), size_t shared_bytes,
                           const product_job &job)
{
    on.launch(kernel, product_blocks(on.gpu), PRODUCT_THREADS + LOADER_THREADS, shared_bytes, job);
}

#define ISO_PRODUCT_KERNEL \
    __global__ __launch_bounds__(PRODUCT_THREADS + LOADER_THREADS, 1) __cluster_dims__(2, 1, 1)

} // namespace iso
