/* The second stage of one token's attention, in which its runs of keys join in order. */
#pragma once

#include "backends/cuda/decode/head.cuh"
#include "backends/cuda/decode/stage.cuh"

namespace iso::decode
{

struct join_workspace {
    struct alignas(16) {
        float before, now, sum, scale;
    } factors[WARP];
    float o[WARP];
    iso_softmax softmax;
};

/* Up to 32 runs in a warp's registers: the mixes of one channel in each lane, and one summary. */
struct held_mixes {
    static constexpr int GROUP = 8; /* runs between checks of the count */
    int count;
    float mixes[WARP], top;
    run_summary run;

    __device__ void load(const float *from, const run_summary *summaries)
    {
        run = lane() < count ? summaries[lane()] : run_summary{-INFINITY};
#pragma unroll
        for (int first = 0; first < WARP; first += GROUP)
            if (first < count)
#pragma unroll
                for (int i = first; i < first + GROUP; i++)
                    mixes[i] = i < count ? __ldcg(from + i * WARP + lane()) : 0;
        top = scan_warp(run.top, [](float a, float b) { return iso_max(a, b); });
    }

    /* A run past the end has the factors 1 and 0. */
    __device__ void join(float &o, iso_softmax &softmax, join_workspace &w) const
    {
        const float joined = iso_max(top, softmax.top), earlier = __shfl_up_sync(~0u, joined, 1);
        const float now = iso_pow2(run.top - joined);
        w.factors[lane()] = {iso_pow2((lane() ? earlier : softmax.top) - joined), now, run.sum,
                             run.scale * now};
        softmax.top = __shfl_sync(~0u, joined, WARP - 1);
        __syncwarp();
#pragma unroll
        for (int first = 0; first < WARP; first += GROUP)
            if (first < count)
#pragma unroll
                for (int i = first; i < first + GROUP; i++) {
                    const auto f = w.factors[i];
                    softmax.sum = fmaf(f.sum, f.now, softmax.sum * f.before);
                    o = fmaf(mixes[i], f.scale, o * f.before);
                }
    }
};

/* A crew takes the 32 channels from `col` on, and `runs` runs from `skipped` on. Its warps load their runs
 * side by side, and then take turns. `out` and `log_sums` start at line 0; the second may be NULL. */
__device__ inline void join_channels(const run_parts &parts, int size, int col, int skipped, int runs,
                                     float *out, float *log_sums, join_workspace &w)
{
    const int line = size == 64 ? col / 64 : col / 128, channel = col - line * room_for(size) + lane();
    float o = 0;
    iso_softmax softmax = {0, 1};
    for (int base = 0; base < runs; base += CREW) {
        const int first = base + warp() * WARP;
        held_mixes held = {runs - first};
        if (held.count > 0)
            held.load(parts.mix(col, skipped + first), parts.summary(line, skipped + first));
#pragma unroll 1
        for (int turn = base; turn < min(runs, base + CREW); turn += WARP) {
            if (turn == first) {
                o = first ? w.o[lane()] : 0;
                softmax = first ? w.softmax : iso_softmax{-INFINITY, 0};
                held.join(o, softmax, w);
                w.o[lane()] = o, w.softmax = softmax;
            }
            sync_crew();
        }
    }
    if (warp() == max(runs - 1, 0) % CREW / WARP) {
        if (channel < size)
            publish(out + line * size + channel, fmaf(o, 1 / softmax.sum, 0));
        if (log_sums && channel == 0)
            log_sums[line] = softmax.top + iso_log2(softmax.sum);
    }
}

__device__ inline void run_join(const attention_stage &s, int runs, char *workspace)
{
    const int size = s.heads.head_size, cols = s.heads.heads * room_for(size);
    await_inputs();
    for (int col = blockIdx.x * WARP; col < cols; col += gridDim.x * WARP)
        join_channels(s.parts, size, col, 0, runs, s.out, s.log_sums, *(join_workspace *)workspace);
}

} // namespace iso::decode
