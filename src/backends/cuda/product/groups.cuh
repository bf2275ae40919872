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
    constexpr int COUNT_VALUES = 32;
    return COUNT_VALUES + (slice - 1) * (size_t)padded_rows(call.out[0]) * call.out[0].cols;
}

ISO_INLINE float *slice_chain(const iso_call &call, int slice)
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

/* The tiles of a group that lie in this call, and what becomes of their chain. */
struct group {
    int first, end;
    bool suspends; /* it is stored for the next call */
    bool totals;   /* it is added to the total; with neither, it goes to scratch */
    bool adds;     /* the total holds earlier groups */
};

/* A result as patches that lie 64 rows apart. */
template <int PATCHES, int TALL, int WIDE> struct chains {
    patch<TALL, WIDE> sum[PATCHES];
    place at;

    __device__ place place_of(int p) const
    {
        return {at.row + 64 * p, at.col, at.rows, at.cols};
    }

    /* Calls `make(group)`, which joins its tiles and ends it, for each group of a slice. */
    template <bool EVEN, typename Make>
    __device__ __forceinline__ void for_each_group(const iso_call &call, const slice mine, Make make)
    {
        const iso_axis *axis = call.in[0].axis;
        const uint32_t flags = axis->flags;
        const bool suspends_last = flags & ISO_SUSPENDS && mine.last && !mine.number;
        if (mine.end == 0 && !suspends_last)
            return;
        int tile = mine.first;
        do {
            group g = {tile, group_end(axis, tile, mine.end)};
            g.suspends = suspends_last && g.end == mine.end;
            g.totals = !mine.number && !g.suspends;
            g.adds = g.totals && (tile || flags & ISO_ADDS);
#pragma unroll
            for (int p = 0; p < PATCHES; p++)
                if (tile == 0 && flags & ISO_RESUMES)
                    load<EVEN>(sum[p], place_of(p), call.out[1].data);
                else
                    clear(sum[p]);
            make(g);
            tile = g.end;
        } while (tile < mine.end);
    }

    template <bool EVEN> __device__ __forceinline__ void add_total(const iso_call &call, bool adds)
    {
#pragma unroll
        for (int p = 0; p < PATCHES; p++) {
            patch<TALL, WIDE> total;
            if (adds)
                load<EVEN>(total, place_of(p), call.out[0].data);
            else
                clear(total);
            add(sum[p], total);
        }
    }

    template <bool EVEN>
    __device__ __forceinline__ void store_group(const iso_call &call, int slice, const group &g)
    {
#pragma unroll
        for (int p = 0; p < PATCHES; p++)
            store<EVEN>(sum[p], place_of(p), slice ? slice_chain(call, slice) : call.out[g.suspends].data);
    }
};

} // namespace iso
