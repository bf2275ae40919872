/* How the blocks of a persistent product kernel share out its tiles. The kernel decides this when it starts,
 * since only then are the rows and groups known. */
#pragma once

#include "backends/cuda/product/groups.cuh"

namespace iso
{

/* A kernel's tiles are 128 rows by `width` columns. It may also be able to make them half as wide. */
struct tiling {
    int width;
    bool halves;
};

struct schedule {
    int width;
    int pair;         /* 2 if the blocks of a cluster make tiles one above the other, and share B; else 1 */
    int down, across; /* pairs of tiles, or single ones */
    int slices;
    int cost; /* in arbitrary units */

    __host__ __device__ int count() const
    {
        return down * across * slices;
    }
};

ISO_INLINE schedule schedule_with(int width, int pair, int rows, int cols, int slices, int blocks)
{
    /* Narrow tiles and unshared operands both take more traffic for the same arithmetic. */
    constexpr int NARROW_OVERHEAD = 20, SHARED = 32, UNSHARED = 33;
    schedule s = {width, pair, ISO_CEIL_DIV(rows, pair * ISO_BLOCK), ISO_CEIL_DIV(cols, width), slices};
    s.cost = ISO_CEIL_DIV(s.count() * pair, blocks) * (width + (width <= ISO_BLOCK ? NARROW_OVERHEAD : 0)) *
             (pair == 2 ? SHARED : UNSHARED);
    return s;
}

/* The cheapest, which is mostly the one that leaves the fewest blocks idle in its last round. */
ISO_INLINE schedule best_schedule(tiling tiles, int rows, int cols, int slices, int blocks)
{
    schedule best = schedule_with(tiles.width, 2, rows, cols, slices, blocks);
    for (int other = 1; other < (tiles.halves ? 4 : 2); other++) {
        const schedule s = schedule_with(tiles.width >> other / 2, 2 - other % 2, rows, cols, slices, blocks);
        if (s.cost < best.cost)
            best = s;
    }
    return best;
}

struct work {
    int top, left;
    int slice;
    bool wanted; /* false for the spare half of a pair, which repeats the other's tile */
};

__device__ inline work work_of(const schedule &s, unsigned number, int rows)
{
    constexpr int BAND_TILES = 16;
    const unsigned tiles = s.down * s.across, slice = number / tiles;
    const int2 tile = tile_in_bands(number - slice * tiles, s.down, s.across, BAND_TILES / s.pair);
    const int top = (tile.y * s.pair + (blockIdx.x & (s.pair - 1))) * ISO_BLOCK;
    return {top < rows ? top : top - ISO_BLOCK, tile.x * s.width, (int)slice, top < rows};
}

ISO_INLINE unsigned in_pairs(const schedule &s, unsigned blocks)
{
    return blocks >> (s.pair - 1);
}

/* A block's tiles, for a whole warp. The tensor cores wait between tiles, so the lanes work out many at once.
 */
struct work_queue {
    unsigned number, lane = 0;
    int top_and_rest, left;

    __device__ void start(const schedule &s, int rows)
    {
        number = in_pairs(s, blockIdx.x);
        refill(s, rows);
    }

    __device__ bool has_work(const schedule &s) const
    {
        return number < s.count();
    }

    __device__ void advance(const schedule &s, int rows)
    {
        number += in_pairs(s, gridDim.x);
        if (++lane == 31)
            refill(s, rows);
    }

    /* The present tile or the next, which is not wanted if there is none. */
    __device__ work peek(int ahead) const
    {
        const unsigned packed = __shfl_sync(~0u, top_and_rest, lane + ahead);
        return {(int)(packed / ISO_BLOCK * ISO_BLOCK), __shfl_sync(~0u, left, lane + ahead),
                (int)(packed % ISO_BLOCK / 2), (bool)(packed % 2)};
    }

  private:
    __device__ void refill(const schedule &s, int rows)
    {
        const unsigned mine = number + threadIdx.x % 32 * in_pairs(s, gridDim.x);
        const work w = mine < s.count() ? work_of(s, mine, rows) : work{};
        top_and_rest = w.top + 2 * w.slice + w.wanted, left = w.left, lane = 0;
    }
};

} // namespace iso
