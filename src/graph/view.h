/* The reference layout of every type. A pack is its int16 values, row-major, then its scales, row-major,
 * one for each cell of values that share it. An f32 cache is a plain matrix. */
#ifndef ISO_GRAPH_VIEW_H
#define ISO_GRAPH_VIEW_H

#include "base/array.h"
#include "graph/call.h"

ISO_INLINE bool iso_is_dense(iso_type type)
{
    return type <= ISO_I32;
}

ISO_INLINE bool iso_is_packed(iso_type type)
{
    return !iso_is_dense(type) && type != ISO_F32_CACHE;
}

ISO_INLINE size_t iso_value_bytes(iso_type type)
{
    return type == ISO_F32 || type == ISO_I32 || type == ISO_F32_CACHE ? 4 : 2;
}

ISO_INLINE int iso_cell_rows(const iso_view *v)
{
    return v->type == ISO_COLUMN_PACK ? ISO_BLOCK : v->type == ISO_WEIGHT_COLUMNS ? v->rows : 1;
}

ISO_INLINE int iso_cell_cols(const iso_view *v)
{
    if (v->head_size)
        return v->head_size;
    return v->type == ISO_ROW_PACK ? ISO_BLOCK : v->type == ISO_WEIGHT_ROWS ? v->cols : 1;
}

ISO_INLINE size_t iso_scales_offset(const iso_view *v)
{
    return ISO_ROUND_UP((size_t)v->rows * v->cols * iso_value_bytes(v->type), 4);
}

ISO_INLINE size_t iso_scale_index(const iso_view *v, int row, int col)
{
    return (size_t)(row / iso_cell_rows(v)) * ISO_CEIL_DIV(v->cols, iso_cell_cols(v)) +
           col / iso_cell_cols(v);
}

ISO_INLINE size_t iso_reference_bytes(const iso_view *v)
{
    if (!iso_is_packed(v->type))
        return (size_t)v->rows * v->cols * iso_value_bytes(v->type);
    return iso_scales_offset(v) + sizeof(float) * (iso_scale_index(v, v->rows - 1, v->cols - 1) + 1);
}

ISO_INLINE float *iso_row(const iso_view *v, int row)
{
    return (float *)v->data + (size_t)row * v->cols;
}

ISO_INLINE int16_t *iso_int_row(const iso_view *v, int row)
{
    return (int16_t *)v->data + (size_t)row * v->cols;
}

ISO_INLINE float *iso_scale_slot(const iso_view *v, int row, int col)
{
    return (float *)((char *)v->data + iso_scales_offset(v)) + iso_scale_index(v, row, col);
}

/* 1 for a type that has no scales. */
ISO_INLINE float iso_scale(const iso_view *v, int row, int col)
{
    return iso_is_packed(v->type) ? *iso_scale_slot(v, row, col) : 1;
}

/* The stored number, before any scale. */
ISO_INLINE float iso_stored(const iso_view *v, int row, int col)
{
    if (iso_is_packed(v->type))
        return iso_int_row(v, row)[col];
    const char *at = (const char *)v->data + ((size_t)row * v->cols + col) * iso_value_bytes(v->type);
    if (iso_value_bytes(v->type) == 4) {
        float value;
        memcpy(&value, at, sizeof value);
        return value;
    }
    uint16_t half;
    memcpy(&half, at, sizeof half);
    return v->type == ISO_F16 ? iso_from_f16(half) : iso_from_bf16(half);
}

ISO_INLINE float iso_value(const iso_view *v, int row, int col)
{
    return iso_stored(v, row, col) * iso_scale(v, row, col);
}

#endif
