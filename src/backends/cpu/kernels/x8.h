/* The packs of x8, and the vector forms of arith/rotation.h. */
#ifndef ISO_CPU_X8_H
#define ISO_CPU_X8_H

#include "arith/rotation.h"
#include "shared.h"

/* As iso_pack_rows, which here spoils the tile, iso_pack_columns and iso_read_area. */
void iso_pack_x8_rows(const iso_view *pack, area at, iso_tile_values tile, const noise *n);
void iso_pack_x8_columns(const iso_view *pack, area at, iso_tile_values tile, const noise *n);
void iso_read_x8_area(const iso_view *pack, area at, iso_tile_values tile);

/* The tasks of a call that packs a weight, 32 rows each, and of one that repacks it, 64 columns each. */
iso_task iso_pack_x8_panel, iso_repack_x8_turn;

enum { TURN_VECS = ISO_TURN / ISO_LANES };

/* Negates lane i of `x` where bit i of `bits`, a constant, is set. */
V_INLINE vec v_with_signs(float x, uint64_t bits)
{
    float lanes[ISO_LANES];
    UNROLLED (int i = 0; i < ISO_LANES; i++)
        lanes[i] = bits >> i & 1 ? -x : x;
    return v_load(lanes);
}

V_INLINE vec v_turn_factors(int part)
{
    return v_with_signs(fabsf(iso_turn_factor(0)), ISO_TURN_SIGNS >> part * ISO_LANES);
}

/* The transform of `count` vectors, lane by lane. */
V_INLINE void v_butterflies_down(vec *x, int count)
{
    UNROLLED (int level = 0; level < __builtin_ctz(count); level++)
        UNROLLED (int i = 0; i < count; i++)
            if (!(i >> level & 1)) {
                const vec a = x[i], b = x[i + (1 << level)];
                x[i] = v_add(a, b), x[i + (1 << level)] = v_sub(a, b);
            }
}

V_INLINE void v_butterflies(vec x[TURN_VECS])
{
    UNROLLED (int i = 0; i < TURN_VECS; i++) {
        x[i] = v_fma(x[i], v_with_signs(1, 0xaaaa), v_swap(x[i], 1));
        x[i] = v_fma(x[i], v_with_signs(1, 0xcccc), v_swap(x[i], 2));
        x[i] = v_fma(x[i], v_with_signs(1, 0xf0f0), v_swap(x[i], 4));
        x[i] = v_fma(x[i], v_with_signs(1, 0xff00), v_swap(x[i], 8));
    }
    v_butterflies_down(x, TURN_VECS);
}

/* Stores 64 values, rotated if they are `whole`, and raises `peak` to their magnitudes. */
V_INLINE vec v_store_turned(float *to, vec x[TURN_VECS], bool whole, vec peak)
{
    if (whole) {
        UNROLLED (int i = 0; i < TURN_VECS; i++)
            x[i] = v_mul(x[i], v_turn_factors(i));
        v_butterflies(x);
    }
    UNROLLED (int i = 0; i < TURN_VECS; i++) {
        v_store(to + i * ISO_LANES, x[i]);
        peak = v_max_abs(x[i], peak);
    }
    return peak;
}

V_INLINE vec v_byte_scale(vec peak)
{
    return v_finite_or_nan(v_fma(peak, v_set(ISO_BYTE_STEP), v_set(ISO_PEAK_FLOOR)));
}

/* Words of the four vectors' low bytes, after adding `shift` to each. */
V_INLINE vec v_quad(const vec x[TURN_VECS], int shift)
{
    const vec more = v_set_int((uint16_t)shift * 0x10001u);
    vec even = v_pair(x[0], x[2]), odd = v_pair(x[1], x[3]);
    if (shift)
        even = v_add_halves(even, more), odd = v_add_halves(odd, more);
    return v_or(v_and(even, v_set_int(0x00ff00ff)), v_shift_halves_left(odd, 8));
}

/* Its inverse, as floats. */
V_INLINE void v_unquad(vec words, vec x[TURN_VECS])
{
    UNROLLED (int i = 0; i < TURN_VECS; i++)
        x[i] = v_from_int(v_shift_right_signed(v_shift_left(words, 24 - 8 * i), 24));
}

#endif
