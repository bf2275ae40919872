/* Stacks of small products in f32. C and CUDA both compile this. */
#ifndef ISO_OPS_MATMUL_H
#define ISO_OPS_MATMUL_H

#include "graph/view.h"

/* In all live examples. */
ISO_INLINE int iso_matmul_count(const iso_call *call)
{
    return iso_live(&call->out[0]) / call->attrs.matmul.rows;
}

/* Matrix `index` of operand 0 or 1. */
ISO_INLINE float *iso_matmul_operand(const iso_call *call, int operand, int index)
{
    const iso_matmul_shape *s = &call->attrs.matmul;
    return (float *)call->in[operand].data + (size_t)index * (operand ? s->cols : s->rows) * s->depth;
}

/* One fma chain from +0, as in a linear layer's f32 products. `row` counts through the whole stack. */
ISO_INLINE float iso_matmul_value(const iso_call *call, int row, int col)
{
    const iso_matmul_shape *s = &call->attrs.matmul;
    const float *a = iso_matmul_operand(call, 0, row / s->rows),
                *b = iso_matmul_operand(call, 1, row / s->rows);
    const int i = row % s->rows;
    float sum = 0;
    for (int k = 0; k < s->depth; k++)
        sum = fmaf(a[s->form == ISO_OP_PRODUCT_DW ? k * s->rows + i : i * s->depth + k],
                   b[s->form == ISO_OP_PRODUCT ? col * s->depth + k : k * s->cols + col], sum);
    return sum;
}

#endif
