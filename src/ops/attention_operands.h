/* Attention reads one matrix, qkv. This is how separate queries, keys and values get there, and how their
 * gradients get back. C and CUDA both compile it. */
#ifndef ISO_OPS_ATTENTION_OPERANDS_H
#define ISO_OPS_ATTENTION_OPERANDS_H

#include "graph/view.h"

/* One row of a copy of columns. `from` is NULL where an example of the input has run out of tokens. */
typedef struct {
    const float *from;
    float *to;
    int count;
} iso_row_copy;

/* An example has `attrs.units` rows in the input, and `attrs.run` in the result. The narrower of the two
 * starts at column `attrs.offset` of the other. */
ISO_INLINE iso_row_copy iso_row_copy_at(const iso_call *call, int row)
{
    const iso_attrs *a = &call->attrs;
    const bool joins = call->in[0].cols < call->out[0].cols;
    iso_row_copy copy = {NULL, iso_row(&call->out[0], row) + (joins ? a->offset : 0),
                         ISO_MIN(call->in[0].cols, call->out[0].cols)};
    if (row % a->run < a->units)
        copy.from = iso_row(&call->in[0], row / a->run * a->units + row % a->run) + (joins ? 0 : a->offset);
    return copy;
}

ISO_INLINE void iso_copy_columns(const iso_call *call, int first, int end)
{
    for (int row = first; row < end; row++) {
        const iso_row_copy copy = iso_row_copy_at(call, row);
        if (copy.from)
            memcpy(copy.to, copy.from, copy.count * sizeof(float));
        else
            memset(copy.to, 0, copy.count * sizeof(float));
    }
}

/* Of queries, keys and values, the one that holds column `*col` of qkv; that becomes its own column.
 * `queries` may be all of qkv, and `keys` comes just before the values. */
ISO_INLINE const iso_view *iso_part_at(const iso_view *queries, const iso_view *keys, int *col)
{
    if (*col < queries->cols)
        return queries;
    const bool is_value = *col >= queries->cols + keys->cols;
    *col -= queries->cols + (is_value ? keys->cols : 0);
    return keys + is_value;
}

/* The input of a call that packs heads. */
ISO_INLINE const iso_view *iso_head_source(const iso_call *call, int *col)
{
    return iso_part_at(&call->in[0], &call->in[3], col);
}

/* A place in dqkv, which attention's gradient writes as three outputs if its pack came from three inputs. */
ISO_INLINE float *iso_dqkv_at(const iso_call *call, int row, int col)
{
    const iso_view *part = iso_part_at(&call->out[0], &call->out[1], &col);
    return iso_row(part, row) + col;
}

#endif
