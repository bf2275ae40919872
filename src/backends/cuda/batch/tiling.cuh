/* How a product of a few rows is dealt to the processors.
 *
 * Each narrow tile reads all of the rows, which can take longer than its weights do. In a relay, a pair of
 * processors shares a tile of twice the width instead: they take legs of the depth in turn, multiply them
 * side by side, and hand the chain on. */
#pragma once

#include <algorithm>

#include "backends/cuda/product/wgmma.cuh"

namespace iso::batch
{

constexpr int NARROWEST = 16, WIDEST = 128;
/* The blocks that a narrow tile has on the tensor cores at once, to hide their latency. */
constexpr int LEG = 4;
/* Wider relays measure slower. The cost of the last leg's wait is in loads of one row of a block. */
constexpr int RELAY_WIDTH = 32, HANDOVER_COST = 320;

struct tiling {
    int rows, width, count;
    bool relay;
};

/* Of one tile, by its busier processor. */
inline int blocks_taken(const iso_view &x, tiling t)
{
    const int blocks = padded_cols(x) / ISO_BLOCK;
    return t.width == WIDEST ? blocks : ISO_CEIL_DIV(blocks, LEG << t.relay) * LEG;
}

/* The tiling with which the busiest processor loads the least. */
inline tiling best_tiling(const device &gpu, const iso_call &call)
{
    const int all_rows = call.in[0].rows, rows = std::min<int>(ISO_ROUND_UP(all_rows, 8), BOX);
    const auto cost = [&](tiling t) {
        return ISO_CEIL_DIV(t.count, gpu.processors) * (BOX + t.width) * blocks_taken(call.in[0], t) +
               t.relay * HANDOVER_COST;
    };
    tiling best = {};
    for (int width = NARROWEST; width <= WIDEST; width *= 2) {
        tiling t = {rows, width, ISO_CEIL_DIV(all_rows, rows) * ISO_CEIL_DIV(call.in[1].rows, width)};
        if (!best.count || cost(t) < cost(best))
            best = t;
        t.relay = true;
        if (width == RELAY_WIDTH && 2 * t.count <= gpu.processors && cost(t) < cost(best))
            best = t;
    }
    return best;
}

} // namespace iso::batch
