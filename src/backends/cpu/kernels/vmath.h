/* The functions of src/arith, a vector at a time. Each has its scalar twin's bits. */
#ifndef ISO_CPU_VMATH_H
#define ISO_CPU_VMATH_H

#include "simd.h"

V_INLINE vec v_zero(void)
{
    return v_set(0);
}
V_INLINE vec v_negate(vec a)
{
    return v_xor(a, v_set(-0.0f));
}
V_INLINE vec v_inverse(vec a)
{
    return v_div(v_set(1), a);
}
V_INLINE vec v_max_abs(vec a, vec most)
{
    return v_max_unsigned(v_and(a, v_set_int(0x7fffffff)), most);
}
V_INLINE vec v_at_least(vec a, float least)
{
    return v_max(v_set(least), a);
}
V_INLINE vec v_finite_or_nan(vec a)
{
    return v_fma(a, v_zero(), a);
}

/* first, first + 1, ... */
V_INLINE vec v_count_from(uint32_t first)
{
    static const int32_t lanes[ISO_LANES] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return v_add_int(v_load(lanes), v_set_int(first));
}

V_INLINE vec v_if_first(int count, vec then, vec otherwise)
{
    return v_if_less(v_count_from(0), v_set_int(count), then, otherwise);
}

/* By the top bit of `mask`. */
V_INLINE vec v_select(vec mask, vec then, vec otherwise)
{
    return v_if_less(mask, v_zero(), then, otherwise);
}

V_INLINE vec v_pow2(vec n)
{
    return v_shift_left(v_add(v_max(n, v_set(-127)), v_set(ISO_EXPONENT_ROUNDER)), 23);
}

V_INLINE vec v_exp2_as(vec x, bool coarse)
{
    x = v_at_least(x, coarse ? ISO_COARSE_FLOOR : -127);
    const vec rounder = v_set(ISO_EXPONENT_ROUNDER), rounded = v_add(x, rounder),
              f = v_sub(x, v_sub(rounded, rounder));
    vec p = v_set(ISO_COARSE_C3);
    if (!coarse)
        p = v_fma(v_fma(v_set(ISO_EXP2_C5), f, v_set(ISO_EXP2_C4)), f, v_set(ISO_EXP2_C3));
    p = v_fma(p, f, v_set(coarse ? ISO_COARSE_C2 : ISO_EXP2_C2));
    p = v_fma(p, f, v_set(coarse ? ISO_COARSE_C1 : ISO_EXP2_C1));
    return v_mul(v_fma(p, f, v_set(1)), v_shift_left(rounded, 23));
}

V_INLINE vec v_exp2(vec x)
{
    return v_exp2_as(x, false);
}

V_INLINE vec v_sigmoid(vec x)
{
    return v_inverse(v_add(v_set(1), v_exp2(v_mul(v_at_least(x, -80), v_set(-ISO_LOG2_E)))));
}

V_INLINE vec v_silu_slope(vec x, vec s)
{
    return v_fma(v_mul(x, s), v_sub(v_set(1), s), s);
}

V_INLINE vec v_hash(vec x)
{
    x = v_mul_int(v_xor(x, v_shift_right(x, 16)), v_set_int(ISO_HASH_C1));
    x = v_mul_int(v_xor(x, v_shift_right(x, 13)), v_set_int(ISO_HASH_C2));
    return v_xor(x, v_shift_right(x, 16));
}

V_INLINE vec v_norm_scale(vec squares)
{
    return v_finite_or_nan(v_mul(v_sqrt(squares), v_set(ISO_NORM_STEP)));
}
V_INLINE vec v_peak_scale(vec peak)
{
    return v_finite_or_nan(v_fma(peak, v_set(ISO_PEAK_STEP), v_set(ISO_PEAK_FLOOR)));
}

/* All ones where a scale is a number, and zero where it is NaN. */
V_INLINE vec v_usable(vec scale)
{
    return v_if_less(v_max_abs(scale, v_zero()), v_set(INFINITY), v_set_int(~0u), v_zero());
}

/* Leaves the nearest integer in each lane's low half. */
V_INLINE vec v_round(vec x, vec inverse)
{
    return v_fma(x, inverse, v_set(ISO_ROUNDER));
}

/* The first `count` values of a dense row, and zeros after them. */
V_INLINE vec v_load_as(iso_type type, const void *p, int count)
{
    if (type == ISO_F32)
        return v_load_some(p, count);
    uint16_t some[ISO_LANES] = {0};
    if (count < ISO_LANES)
        p = memcpy(some, p, ISO_MAX(count, 0) * sizeof *some);
    return type == ISO_F16 ? v_load_f16(p) : v_shift_left(v_load_int16(p), 16);
}

V_INLINE vec v_add_eight(const vec s[8])
{
    return v_add(v_add(v_add(s[0], s[1]), v_add(s[2], s[3])), v_add(v_add(s[4], s[5]), v_add(s[6], s[7])));
}

/* Adds sixteen chains as iso_block_dot does. */
V_INLINE vec v_join_chains(const vec c[ISO_LANES])
{
    vec s[8];
    UNROLLED (int i = 0; i < 8; i++)
        s[i] = v_add(c[i], c[i + 8]);
    return v_add_eight(s);
}

/* Lane i of the result is v_sum(rows[i]), or the largest lane of rows[i]. These spoil `rows`. */
V_INLINE vec v_sums(vec rows[ISO_LANES])
{
    v_transpose(rows);
    return v_join_chains(rows);
}

V_INLINE vec v_int_sums(vec rows[ISO_LANES])
{
    v_transpose(rows);
    UNROLLED (int i = 1; i < ISO_LANES; i++)
        rows[0] = v_add_int(rows[0], rows[i]);
    return rows[0];
}

V_INLINE vec v_largest(vec rows[ISO_LANES], bool magnitudes)
{
    v_transpose(rows);
    UNROLLED (int step = 8; step; step /= 2)
        UNROLLED (int i = 0; i < step; i++)
            rows[i] = magnitudes ? v_max_unsigned(rows[i], rows[i + step]) : v_max(rows[i], rows[i + step]);
    return rows[0];
}

/* The largest lane, in every lane. */
V_INLINE vec v_spread_largest(vec x, bool magnitudes)
{
    UNROLLED (int level = 0; level < 4; level++)
        x = magnitudes ? v_max_unsigned(x, v_swap(x, 1 << level)) : v_max(x, v_swap(x, 1 << level));
    return x;
}

V_INLINE float v_first_lane(vec x)
{
    float lanes[ISO_LANES];
    v_store(lanes, x);
    return lanes[0];
}

/* The chains of iso_block_dot. */
V_INLINE vec v_block_chains(const float *a, const float *b, int count, float start)
{
    vec chains = v_set(start);
    if (count >= ISO_BLOCK) {
        UNROLLED (int i = 0; i < ISO_BLOCK; i += ISO_LANES)
            chains = v_fma(v_load(a + i), v_load(b + i), chains);
        return chains;
    }
    for (int i = 0; i < count; i += ISO_LANES)
        chains = v_fma(v_load_some(a + i, count - i), v_load_some(b + i, count - i), chains);
    return chains;
}

/* iso_column_dot of sixteen columns. A NULL `b` is all ones. */
V_INLINE vec v_column_dot(const float *a, const float *b, size_t stride, float start)
{
    vec sixteens[8];
    for (int group = 0; group < 8; group++) {
        vec c[8];
        UNROLLED (int i = 0; i < 8; i++) {
            const size_t at = (group * 16 + i) * stride, next = at + 8 * stride;
            c[i] = v_fma(v_load(a + at), b ? v_load(b + at) : v_set(1), v_set(start));
            c[i] = v_fma(v_load(a + next), b ? v_load(b + next) : v_set(1), c[i]);
        }
        sixteens[group] = v_add_eight(c);
    }
    return v_add_eight(sixteens);
}

#endif
