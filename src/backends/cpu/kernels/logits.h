/* Reading a row of logits. Past its end they are -inf. */
#ifndef ISO_CPU_LOGITS_H
#define ISO_CPU_LOGITS_H

#include "shared.h"

V_INLINE vec load_logits(const float *logits, int count)
{
    return count >= ISO_LANES ? v_load(logits)
                              : v_if_first(count, v_load_some(logits, count), v_set(-INFINITY));
}

V_INLINE vec lane_maxima(const float *logits, int count)
{
    vec most = v_set(-INFINITY);
    for (int j = 0; j < count; j += ISO_LANES)
        most = v_max(load_logits(logits + j, count - j), most);
    return most;
}

static inline float largest(const float *logits, int count)
{
    float lanes[ISO_LANES], most = -INFINITY;
    v_store(lanes, lane_maxima(logits, count));
    for (int i = 0; i < ISO_LANES; i++)
        most = iso_max(lanes[i], most);
    return most;
}

/* The largest logit of each of sixteen blocks, in which `count` logits exist. */
V_INLINE vec block_maxima(const float *logits, int count)
{
    vec lanes[ISO_LANES];
    for (int b = 0; b < ISO_LANES; b++)
        lanes[b] = lane_maxima(logits + b * ISO_BLOCK, ISO_MIN(ISO_BLOCK, count - b * ISO_BLOCK));
    return v_largest(lanes, false);
}

enum { SPAN = ISO_LANES * ISO_BLOCK };

static inline size_t padded_blocks(const iso_call *call)
{
    return ISO_ROUND_UP(ISO_CEIL_DIV(call->in[0].cols, ISO_BLOCK), ISO_LANES);
}

#endif
