/* The passes over all logits spread each row over the device: a quad takes a block of 128, and a warp a group
 * of 8 blocks. They leave a few values for each, from which one warp or one block of threads finishes the
 * row. */
#pragma once

#include "backends/cuda/decode/logits.cuh"
#include "backends/cuda/kernel.cuh"
#include "backends/cuda/span.cuh"
#include "ops/shaping.h"

namespace iso::sampling
{

using decode::combine_lanes, decode::lane, decode::largest_in, decode::warp, decode::WARP;

constexpr int GROUP_BLOCKS = WARP / QUAD, GROUP = GROUP_BLOCKS * ISO_BLOCK, WIDE_WARPS = 4;

/* A row's part of the scratch. */
struct row_notes {
    int count, blocks, groups;
    uint64_t *weights, *surprises; /* of each group */
    float *group_maxima, *maxima, *least;

    __host__ __device__ row_notes(const iso_call &call, int row)
        : count(call.in[0].cols), blocks(ISO_CEIL_DIV(count, ISO_BLOCK)), groups(ISO_CEIL_DIV(count, GROUP))
    {
        weights = (uint64_t *)((uintptr_t)call.scratch + row * bytes()), surprises = weights + groups;
        group_maxima = (float *)(surprises + groups), maxima = group_maxima + groups, least = maxima + blocks;
    }

    __host__ __device__ size_t bytes() const
    {
        return ISO_ROUND_UP(2 * groups * sizeof(uint64_t) + (groups + blocks + 1) * sizeof(float), 128);
    }

    /* A whole warp calls it, after the survey. */
    __device__ float largest() const
    {
        float most = -INFINITY;
#pragma unroll 5
        for (int group = lane(); group < groups; group += WARP)
            most = iso_max(group_maxima[group], most);
        return largest_in<WARP>(most) + 0;
    }
};

/* A quad's place in a wide kernel. */
struct place {
    int row, group, block;

    __device__ explicit place(const iso_call &call)
    {
        const int groups = ISO_CEIL_DIV(call.in[0].cols, GROUP);
        const unsigned index = blockIdx.x * WIDE_WARPS + warp();
        row = index / groups, group = index % groups, block = group * GROUP_BLOCKS + lane() / QUAD;
    }

    __device__ span<> load(const float *logits, int count) const
    {
        span<> x;
        x.load(logits + block * ISO_BLOCK, count - block * ISO_BLOCK, -INFINITY);
        return x;
    }
};

template <typename... Arguments>
void launch_wide(launcher &on, void (*function)(iso_call, Arguments...), const iso_call &call,
                 Arguments... arguments)
{
    const size_t warps = (size_t)call.in[0].rows * ISO_CEIL_DIV(call.in[0].cols, GROUP);
    on.launch(function, ISO_CEIL_DIV(warps, WIDE_WARPS), WIDE_WARPS * WARP, 0, call, arguments...);
}

__device__ inline float largest_of(const span<> &x)
{
    float most = -INFINITY;
#pragma unroll
    for (int i = 0; i < LANE_VALUES; i++)
        most = iso_max(x.v[i], most);
    return largest_in<QUAD>(most);
}

/* Notes the largest logit of a block and of its group. */
__device__ inline void survey(const iso_call &call, place at, const float *logits)
{
    const row_notes notes(call, at.row);
    const float most = largest_of(at.load(logits, notes.count)), of_group = largest_in<WARP>(most);
    if (at.block < notes.blocks && quad_lane() == 0)
        notes.maxima[at.block] = most;
    if (lane() == 0)
        notes.group_maxima[at.group] = of_group;
}

__device__ inline uint64_t sum_warp(uint64_t x)
{
    return combine_lanes<WARP>(x, [](uint64_t a, uint64_t b) { return a + b; });
}

inline size_t scratch_bytes(const device &, const iso_call &call)
{
    return call.in[0].rows * row_notes(call, 0).bytes();
}

} // namespace iso::sampling
