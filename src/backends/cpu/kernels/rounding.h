/* Rounding a tile to integers, with or without dither. */
#ifndef ISO_CPU_ROUNDING_H
#define ISO_CPU_ROUNDING_H

#include "shared.h"

/* One more than the dithered integer, or the nearest one; in each lane's low half. */
V_INLINE vec rounded(vec x, vec inverse, bool dithers, vec bits)
{
    if (!dithers)
        return v_round(x, inverse);
    return v_floor_int(v_fma(x, inverse, v_or(v_and(bits, v_set_int(0x7fffff)), v_set(1))));
}

struct noise {
    uint32_t rows[ISO_BLOCK];
    vec columns[ISO_BLOCK / ISO_LANES];
};

V_INLINE const noise *draw_noise(uint32_t key, area at, noise *n)
{
    for (int i = 0; i < ISO_BLOCK; i += ISO_LANES) {
        v_store(&n->rows[i], v_hash(v_sub_int(v_set_int(key - 1), v_count_from(at.row % ISO_BLOCK + i))));
        n->columns[i / ISO_LANES] = v_hash(v_count_from(key + at.col + i));
    }
    return n;
}

V_INLINE vec noise_at(const noise *n, bool dithers, int row, int col)
{
    return dithers ? v_add_int(v_set_int(n->rows[row]), n->columns[col / ISO_LANES]) : v_zero();
}

#endif
