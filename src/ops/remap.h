/* A remap sees each example as units of `run` adjacent values. Row u of its table lists the input's units
 * that make unit u of the result, with -1 for none. C and CUDA both compile this. */
#ifndef ISO_OPS_REMAP_H
#define ISO_OPS_REMAP_H

#include "graph/view.h"

/* In all live examples. */
ISO_INLINE int iso_remapped_units(const iso_call *call)
{
    return iso_live(&call->out[0]) * call->out[0].cols / call->attrs.run;
}

/* Writes value i of one unit of one example. Sums start from +0, in the table's order. The largest is the
 * first of equals, or the last NaN, and out[1] records its unit. Given such a record as in[2], a sum takes
 * only the values that chose this unit. */
ISO_INLINE void iso_remap_value(const iso_call *call, int example, int unit, int i)
{
    const iso_view *table = &call->in[1];
    const int32_t *sources = (const int32_t *)table->data + unit * table->cols;
    const int32_t *choices = (const int32_t *)call->in[2].data;
    float value = 0;
    int32_t choice = -1;
    for (int n = 0; n < table->cols; n++) {
        const int from = (example * call->attrs.units + sources[n]) * call->attrs.run + i;
        if (sources[n] < 0 || (choices && choices[from] != unit))
            continue;
        const float x = ((const float *)call->in[0].data)[from];
        if (!call->attrs.largest)
            value += x;
        else if (choice < 0 || value < x || x != x)
            value = x, choice = sources[n];
    }
    const int to = (example * table->rows + unit) * call->attrs.run + i;
    ((float *)call->out[0].data)[to] = value;
    if (call->attrs.largest)
        ((int32_t *)call->out[1].data)[to] = choice;
}

#endif
