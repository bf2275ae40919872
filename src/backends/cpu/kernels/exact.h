/* Exact products of packs, one tile at a time. */
#ifndef ISO_CPU_EXACT_H
#define ISO_CPU_EXACT_H

#include "shared.h"

/* Continues the join chains in `tile` over the blocks from `first` to `end`; with `fresh` they start from +0.
 * `a` is a row pack and `b` a weight, whose own scale follows the last block, or both are column packs. */
void iso_join_blocks(const iso_cpu *cpu, const iso_view *a, const iso_view *b, area at, int first, int end,
                     bool fresh, iso_tile_values tile);

/* Joins a block's `sums` to the chains at c[col]. The scales of `columns` come with every block, and a
 * weight's after the last; until then they are NULL. */
V_INLINE void v_join(bool columns, vec sums, float a_scale, const float *b_scales, int col, bool fresh,
                     float *c)
{
    const vec scale = columns ? v_mul(v_set(a_scale), v_load(b_scales + col)) : v_set(a_scale);
    const vec joined = v_fma(v_from_int(sums), scale, fresh ? v_zero() : v_load(c + col));
    v_store(c + col, !columns && b_scales ? v_mul(joined, v_load(b_scales + col)) : joined);
}

#endif
