/* What a run of queries sees. C and CUDA both compile this. */
#ifndef ISO_OPS_ATTENTION_RUNS_H
#define ISO_OPS_ATTENTION_RUNS_H

#include "graph/view.h"

/* Whether query i of the run sees any key. If not, its results are zeros. */
ISO_INLINE bool iso_attends(const iso_heads *heads, const iso_run *run, int i)
{
    return run->length && iso_key_end(heads, run->length, run->position + i);
}

/* One past the last key that any of them sees. */
ISO_INLINE int iso_keys_seen(const iso_heads *heads, const iso_run *run)
{
    if (!run->length)
        return 0;
    return heads->keys ? iso_key_end(heads, run->length, run->position) : run->position + run->count;
}

/* One past the last key that is late for none of `count` queries from `position` on. */
ISO_INLINE int iso_keys_shared(const iso_heads *heads, int length, int position, int count)
{
    return iso_key_end(heads, length, heads->keys ? position + count - 1 : position);
}

#endif
