/* What x8 adds to packing: a rotation that spreads each large value over its neighbours, and a scale that
 * makes the results fit a byte. */
#ifndef ISO_ARITH_ROTATION_H
#define ISO_ARITH_ROTATION_H

#include "arith/pack.h"

enum { ISO_TURN = 64 }; /* values that are rotated together */

/* Bit i negates value i. The pattern is bent, so equal values keep their magnitude instead of piling up. */
#define ISO_TURN_SIGNS 0xf0ccaa695affc366ull

/* A little over 1 / 127, so that not even a dithered integer passes 127. */
#define ISO_BYTE_STEP 0x1.0208p-7f

ISO_INLINE float iso_byte_scale(float peak)
{
    return iso_finite_or_nan(fmaf(peak, ISO_BYTE_STEP, ISO_PEAK_FLOOR));
}

/* The eighth makes the rotation orthonormal. */
ISO_INLINE float iso_turn_factor(int i)
{
    return ISO_TURN_SIGNS >> i & 1 ? -0.125f : 0.125f;
}

/* The Walsh-Hadamard transform. */
ISO_INLINE void iso_butterflies(float x[ISO_TURN])
{
    for (int distance = 1; distance < ISO_TURN; distance *= 2)
        for (int first = 0; first < ISO_TURN; first += 2 * distance)
            for (int i = first; i < first + distance; i++) {
                const float a = x[i], b = x[i + distance];
                x[i] = a + b, x[i + distance] = a - b;
            }
}

ISO_INLINE void iso_rotate(float x[ISO_TURN])
{
    for (int i = 0; i < ISO_TURN; i++)
        x[i] *= iso_turn_factor(i);
    iso_butterflies(x);
}

/* Only a pack's integers are turned back, which is exact in any order. */
ISO_INLINE void iso_rotate_back(float x[ISO_TURN])
{
    iso_butterflies(x);
    for (int i = 0; i < ISO_TURN; i++)
        x[i] *= iso_turn_factor(i);
}

#endif
