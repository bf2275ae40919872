/* How packs lie in GPU memory: fp16 integers, row-major whatever the type, and then f32 scales.
 *
 * Rows are padded to a multiple of 128 and columns to a multiple of 64. Whoever makes a pack writes zeros
 * wherever a product sums over padding:
 *   - the columns from `cols` to the stride, in every live row;
 *   - in a column pack, the rows past `live` in the last live tile;
 *   - in a weight, the rows past `rows`.
 * Other padding, and the scales of padding, may hold anything.
 *
 * In x8, weight rows end with a second copy of their integers, as bytes, which is what one row is multiplied
 * by. */
#pragma once

#include <cuda_fp16.h>

#include "graph/view.h"

namespace iso
{

enum { STRIDE_STEP = 64 };

ISO_INLINE int padded_rows(const iso_view &v)
{
    return ISO_ROUND_UP(v.rows, ISO_BLOCK);
}

ISO_INLINE int padded_cols(const iso_view &v)
{
    return ISO_ROUND_UP(v.cols, ISO_BLOCK);
}

/* In values. */
ISO_INLINE int pack_stride(const iso_view &v)
{
    return ISO_ROUND_UP(v.cols, STRIDE_STEP);
}

ISO_INLINE __half *pack_row(const iso_view &v, int row)
{
    return (__half *)v.data + (size_t)row * pack_stride(v);
}

ISO_INLINE bool scales_columns(const iso_view &v)
{
    return v.type == ISO_COLUMN_PACK || v.type == ISO_WEIGHT_COLUMNS;
}

/* A scale for each row of block or head number `block`. Weight rows have only block 0. */
ISO_INLINE float *row_scales(const iso_view &v, int block)
{
    return (float *)pack_row(v, padded_rows(v)) + (size_t)block * padded_rows(v);
}

/* A scale for each column of tile number `tile`. Weight columns have only tile 0. */
ISO_INLINE float *column_scales(const iso_view &v, int tile)
{
    return (float *)pack_row(v, padded_rows(v)) + (size_t)tile * padded_cols(v);
}

ISO_INLINE float *pack_scale(const iso_view &v, int row, int col)
{
    return scales_columns(v) ? column_scales(v, row / iso_cell_rows(&v)) + col
                             : row_scales(v, col / iso_cell_cols(&v)) + row;
}

/* A row of a weight's bytes. It has whole blocks, padded with zeros. */
ISO_INLINE int8_t *byte_row(const iso_view &v, int row)
{
    return (int8_t *)row_scales(v, 1) + (size_t)row * padded_cols(v);
}

/* Where a column lies among those bytes: two pairs of bits swap, so that a lane of a span writes 16 at once.
 */
ISO_INLINE int byte_place(int col)
{
    return (col & ~0x3c) | (col & 0xc) << 2 | (col & 0x30) >> 2;
}

ISO_INLINE size_t pack_bytes(const iso_view &v)
{
    const size_t copy = v.x8 && v.type == ISO_WEIGHT_ROWS ? (size_t)padded_rows(v) * padded_cols(v) : 0;
    const size_t scales = scales_columns(v)
                              ? (size_t)ISO_CEIL_DIV(v.rows, iso_cell_rows(&v)) * padded_cols(v)
                              : (size_t)ISO_CEIL_DIV(v.cols, iso_cell_cols(&v)) * padded_rows(v);
    return (size_t)padded_rows(v) * pack_stride(v) * sizeof(__half) + scales * sizeof(float) + copy;
}

} // namespace iso
