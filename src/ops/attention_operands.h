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

/* The input of a call that packs heads which holds column `*col` of qkv. Changes that to the input's own. */
ISO_INLINE const iso_view *iso_head_source(const iso_call *call, int *col)
{
    const int queries = call->in[0].cols, keys = call->in[3].cols;
    const int slot = *col < queries ? 0 : *col < queries + keys ? 3 : 4;
    *col -= slot == 0 ? 0 : slot == 3 ? queries : queries + keys;
    return &call->in[slot];
}

#endif
