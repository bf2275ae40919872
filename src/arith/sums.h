/* The two orders in which floats are summed: along a row, and down the rows of a tile. */
#ifndef ISO_ARITH_SUMS_H
#define ISO_ARITH_SUMS_H

#include <stddef.h>

#include "arith/pack.h"

/* Up to 128 products. Term i joins chain i % 16 by fma, each chain starting at `start`; then chains are
 * added to their partners at distances 8, 1, 2 and 4. A NULL `b` is all ones. */
float iso_block_dot(const float *a, const float *b, int count, float start);

/* Any number of products: blocks of 128 as above, then blocks of their sums (from 0), until one is left. */
float iso_row_dot(const float *a, const float *b, size_t count, float start);

/* Exactly 128 products. Terms i and i + 8 (where i & 8 is 0) form a chain from `start`; then chains are
 * added to their partners at distances 1, 2, 4, 16, 32 and 64. A NULL `b` is all ones. */
float iso_column_dot(const float *a, const float *b, float start);

float iso_peak(const float *x, int count);

/* sum[i] = fma(a, b[i], sum[i]) */
void iso_add_scaled(float *restrict sum, float a, const float *restrict b, int count);

#endif
