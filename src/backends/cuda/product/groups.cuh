/* dW's groups. A small result cannot fill the GPU, so the tokens are cut into slices that run side by side.
 * Each of the last groups is a slice, whose chain goes to scratch and is added afterwards, in order.
 * Slice 0 has all the groups before those, and adds to the total itself. */
#pragma once

#include "backends/cuda/product/patch.cuh"

namespace iso
{

enum { MOST_SLICES = 8 };

struct slice {
    int number;
    int first, end; /* tiles */
    bool last;
};

struct slices {
    int count;
    int first[MOST_SLICES + 1];

    __device__ slice operator[](int number) const
    {
        return {number, first[number], first[number + 1], number + 1 == count};
    }
};

/* Scratch holds the count, and then a chain for each slice but the first. */
ISO_INLINE size_t slice_offset(const iso_call &call, int slice)
{
    constexpr int LINE = 32;
    return LINE + (slice - 1) * ISO_ROUND_UP((size_t)call.out[0].rows * call.out[0].cols, LINE);
}

__device__ inline float *slice_chain(const iso_call &call, int slice)
{
    return (float *)call.scratch + slice_offset(call, slice);
}

size_t slice_scratch_bytes(const iso_call &call, int most);
/* How many groups a call of this length probably has. It only guides the choice of a kernel. */
int likely_groups(const iso_call &call);
/* Follows a kernel that cut `call` into up to `most` slices. */
void add_slices(launcher &on, const iso_call &call, int most);

/* The whole block calls this. `found` is in shared memory. */
__device__ inline void find_slices(const iso_call &call, int most, slices &found)
{
    const iso_axis *axis = call.in[0].axis;
    const int tiles = iso_live_tiles(axis);
    if (threadIdx.x <= MOST_SLICES)
        found.first[threadIdx.x] = 0;
    __syncthreads();
    for (int tile = threadIdx.x + 1; most > 1 && tile < tiles; tile += blockDim.x) {
        const int group = axis->tiles[tile].group, from_end = axis->tiles[tiles - 1].group - group;
        if (group != axis->tiles[tile - 1].group && from_end < most - 1)
            found.first[most - 1 - from_end] = tile;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        int count = 1;
        for (int slice = 1; slice < most; slice++)
            if (found.first[slice])
                found.first[count++] = found.first[slice];
        found.first[count] = tiles;
        found.count = count;
        if (most > 1 && blockIdx.x + blockIdx.y + blockIdx.z == 0)
            *(int *)call.scratch = count;
    }
    __syncthreads();
}

/* The first tile after `tile`, up to `end`, that is in another group. The whole warp calls this. */
__device__ inline int group_end(const iso_axis *axis, int tile, int end)
{
    for (int first = tile; first < end; first += 32) {
        const int mine = first + threadIdx.x % 32;
        const unsigned past =
            __ballot_sync(~0u, mine < end && axis->tiles[mine].group != axis->tiles[tile].group);
        if (past)
            return first + __ffs(past) - 1;
    }
    return end;
}

/* Sums one slice into `patches` that lie side by side. `join_tiles(first, end)` continues their
 * chains over those tiles. */
template <bool EVEN, int PATCHES, int TALL, int WIDE, typename Join>
__device__ __forceinline__ void sum_slice(const iso_call &call, const slice mine,
                                          float (&chain)[PATCHES][TALL][WIDE][4], int patches,
                                          const place &at, Join join_tiles)
{
    const iso_axis *axis = call.in[0].axis;
    const auto place_of = [&](int p) {
        return place{at.row, at.col + p * 8 * WIDE, p < patches ? at.rows : 0, at.cols};
    };
    const uint32_t flags = axis->flags;
    int tile = mine.first;
    do {
        const int end = group_end(axis, tile, mine.end);
#pragma unroll
        for (int p = 0; p < PATCHES; p++)
            if (tile == 0 && flags & ISO_RESUMES)
                load<EVEN>(chain[p], place_of(p), call.out[1].data);
            else
                clear(chain[p]);
        join_tiles(tile, end);
        const bool suspends = flags & ISO_SUSPENDS && mine.last && end == mine.end;
        if (end == 0 && !suspends)
            return;
        void *to = mine.number ? slice_chain(call, mine.number) : call.out[suspends].data;
#pragma unroll
        for (int p = 0; p < PATCHES; p++) {
            if (!mine.number && !suspends) {
                patch<TALL, WIDE> total;
                if (tile || flags & ISO_ADDS)
                    load<EVEN>(total, place_of(p), to);
                else
                    clear(total);
                add(chain[p], total);
            }
            store<EVEN>(chain[p], place_of(p), to);
        }
        tile = end;
    } while (tile < mine.end);
}

} // namespace iso
