/* How the RMS norm and the head norm see a row: as spans that are each normalized alone, and then, in the
 * head norm, the value heads, which pass through. */
#ifndef ISO_OPS_RMS_NORM_H
#define ISO_OPS_RMS_NORM_H

#include "graph/view.h"

static inline int iso_span_width(const iso_call *call)
{
    return call->attrs.heads.head_size ? call->attrs.heads.head_size : call->in[0].cols;
}

/* The weight of a head norm is the query heads' and then the key heads'. */
static inline const float *iso_span_weight(const iso_call *call, int span)
{
    return iso_row(&call->in[1], 0) + (span < call->attrs.heads.heads ? 0 : call->attrs.heads.head_size);
}

#endif
