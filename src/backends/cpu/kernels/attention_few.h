/* Attention for the runs whose queries are too few to fill the lanes of a vector. */
#ifndef ISO_CPU_ATTENTION_FEW_H
#define ISO_CPU_ATTENTION_FEW_H

#include "shared.h"

enum { FEW_QUERIES = 16 }; /* for each key head */

V_INLINE bool iso_has_few_queries(const iso_call *call, const iso_run *run)
{
    const iso_heads *h = &call->attrs.heads;
    return call->in[3].type == ISO_PACKED_CACHE && run->length &&
           run->count * h->heads <= FEW_QUERIES * h->kv_heads;
}

/* Does those runs, and tells whether there are no others. The call's scratch is free again afterwards. */
bool iso_attend_few(const iso_call *call, const iso_cpu *cpu);
size_t iso_attend_few_scratch(const iso_call *call);

#endif
