/* The two orders in which floats are summed: along a row, and down the rows of a tile. */
#ifndef ISO_ARITH_SUMS_H
#define ISO_ARITH_SUMS_H

#include <stddef.h>

#include "arith/pack.h"

/* Up to 128 products. Term i joins chain i % 16 by fma, each chain starting at `start`; then chains are
 * added to their partners at distances 8, 1, 2 and 4. A NULL `b` is all ones. */
ISO_INLINE float iso_block_dot(const float *a, const float *b, int count, float start)
{
    float chain[16];
    for (int i = 0; i < 16; i++)
        chain[i] = start;
    for (int i = 0; i < count; i++)
        chain[i % 16] = fmaf(a[i], b ? b[i] : 1, chain[i % 16]);
    for (int i = 0; i < 8; i++)
        chain[i] += chain[i + 8];
    return ((chain[0] + chain[1]) + (chain[2] + chain[3])) + ((chain[4] + chain[5]) + (chain[6] + chain[7]));
}

/* Any number of products: blocks of 128 as above, then blocks of their sums (from 0), until one is left. */
float iso_row_dot(const float *a, const float *b, size_t count, float start);

/* Exactly 128 products. Terms i and i + 8 (where i & 8 is 0) form a chain from `start`; then chains are
 * added to their partners at distances 1, 2, 4, 16, 32 and 64. A NULL `b` is all ones. */
float iso_column_dot(const float *a, const float *b, float start);

ISO_INLINE float iso_peak(const float *x, int count)
{
    float peak = 0;
    for (int i = 0; i < count; i++)
        peak = iso_max_abs(x[i], peak);
    return peak;
}

/* sum[i] = fma(a, b[i], sum[i]), where the two do not overlap. */
void iso_add_scaled(float *sum, float a, const float *b, int count);

#endif
