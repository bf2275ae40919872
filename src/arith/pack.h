/* The scales and roundings that turn floats into integers whose products sum exactly. */
#ifndef ISO_ARITH_PACK_H
#define ISO_ARITH_PACK_H

#include "arith/random.h"

enum {
    ISO_BLOCK = 128, /* values that share a scale in a product; also the rows of a tile */
    ISO_RUN = 64,    /* weights that share a scale in attention; also the tokens of a cache page */
    ISO_MAX_HEAD = 256,
};

/* Rounding moves a block by less than 48 in norm, so packed norms stay below 2^12. */
#define ISO_NORM_STEP (1.0f / 4048)
/* 64 * 512 * 512 = 2^24. */
#define ISO_PEAK_STEP (1.0f / 512)
#define ISO_PEAK_FLOOR 0x1p-62f

/* Where the chains of a sum of squares start. Both add up to 2^-100 and keep every step normal. */
#define ISO_ROW_FLOOR 0x1p-104f
#define ISO_COLUMN_FLOOR 0x1p-106f

ISO_INLINE float iso_norm_scale(float squares)
{
    return iso_finite_or_nan(sqrtf(squares) * ISO_NORM_STEP);
}

ISO_INLINE float iso_peak_scale(float peak)
{
    return iso_finite_or_nan(fmaf(peak, ISO_PEAK_STEP, ISO_PEAK_FLOOR));
}

/* For V and dO, which enter both a dot product and a mix. */
ISO_INLINE float iso_value_scale(float squares, float peak)
{
    return iso_max_abs(iso_norm_scale(squares), iso_peak_scale(peak));
}

/* `inverse` is 1 / scale. Under a NaN scale, a stored pack holds zeros instead. */
ISO_INLINE float iso_round(float x, float inverse)
{
    return fmaf(x, inverse, ISO_ROUNDER) - ISO_ROUNDER;
}

/* What a pack stores of a rounded value: as fp16 does, it takes an odd integer past 2048 to the nearest
 * multiple of 4. A block has at most three of them, which the margin in ISO_NORM_STEP covers. */
ISO_INLINE float iso_half_integer(float rounded)
{
    return fabsf(rounded) > 2048 ? (rounded + 2 * ISO_ROUNDER) - 2 * ISO_ROUNDER : rounded;
}

/* The integer that a pack stores for `x` under `scale`, to nearest. */
ISO_INLINE int16_t iso_packed(float x, float scale)
{
    return (int16_t)(scale != scale ? 0 : iso_half_integer(iso_round(x, 1 / scale)));
}

/* `key` is the site's key under the tile's; `row` counts within the tile. */
ISO_INLINE uint32_t iso_row_noise(uint32_t key, int row)
{
    return iso_hash(key - 1 - (uint32_t)row);
}

ISO_INLINE uint32_t iso_column_noise(uint32_t key, int column)
{
    return iso_hash(key + (uint32_t)column);
}

/* Uniform in [1, 2), from the wrapping sum of a row's and a column's noise. */
ISO_INLINE float iso_dither(uint32_t noise)
{
    return iso_float((noise & 0x7fffff) | 0x3f800000);
}

ISO_INLINE float iso_round_dithered(float x, float inverse, float dither)
{
    return floorf(fmaf(x, inverse, dither)) - 1;
}

#endif
