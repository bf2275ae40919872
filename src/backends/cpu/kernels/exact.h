/* Exact products of packs, one tile at a time. */
#ifndef ISO_CPU_EXACT_H
#define ISO_CPU_EXACT_H

#include "shared.h"

/* Continues the join chains in `tile` over the blocks from `first` to `end`; with `fresh` they start from +0.
 * `a` is a row pack and `b` a weight, whose own scale follows the last block, or both are column packs. */
void iso_join_blocks(const iso_cpu *cpu, const iso_view *a, const iso_view *b, area at, int first, int end,
                     bool fresh, iso_tile_values tile);

#endif
