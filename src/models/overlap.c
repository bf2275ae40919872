/* Documents that start as the one before them does. A common start has one set of rows everywhere but in
 * attention, which sees each document whole. So every value keeps its bits. */
#include <string.h>

#include "models/llama.h"

void iso_llama_add_overlap_inputs(iso_llama *llama)
{
    iso_graph *g = &llama->plan.graph;
    const iso_llama_shape *s = &llama->shape;
    iso_overlap *o = &llama->overlap;
    o->sources = iso_input(g, ISO_I32, iso_axis_input(g, s->attended_rows), s->attended_rows, 1);
    o->homes = iso_input(g, ISO_I32, llama->ids->axis, s->rows, 1);
    o->copies = iso_input(g, ISO_I32, NULL, s->rows, ISO_MIN(s->documents, ISO_MOST_COPIES));
}

/* Adds token rows that attention sees from row `home` on, or not at all if that is -1. */
static void add_rows(iso_llama *llama, const int32_t *ids, int count, int position, int home)
{
    const iso_overlap *o = &llama->overlap;
    int32_t *homes = iso_plan_host(&llama->plan, o->homes), *copies = iso_plan_host(&llama->plan, o->copies);
    const int row = iso_llama_rows(llama);
    for (int i = 0; i < count; i++)
        homes[row + i] = home < 0 ? -1 : home + i;
    memset(copies + (size_t)row * o->copies->cols, -1, sizeof *copies * count * o->copies->cols);
    iso_llama_add_rows(llama, ids, count, position);
}

void iso_llama_append_overlapping(iso_llama *llama, const int32_t *ids, int count, int shared)
{
    iso_overlap *o = &llama->overlap;
    int32_t *sources = iso_plan_host(&llama->plan, o->sources), *live = iso_llama_live(llama, o->sources);
    const int first = *live, row = iso_llama_rows(llama);
    add_rows(llama, ids + shared, count - shared, shared, first + shared);
    for (int i = 0; i < count; i++) {
        sources[first + i] = i < shared ? sources[o->last_start + i] : row + i - shared;
        int32_t *copy =
            (int32_t *)iso_plan_host(&llama->plan, o->copies) + (size_t)sources[first + i] * o->copies->cols;
        while (*copy >= 0)
            copy++;
        *copy = first + i;
    }
    iso_llama_add_runs(llama, (iso_run){first, count, 0, count});
    o->last_start = first;
    *live += count;
}

void iso_llama_pad_overlapping(iso_llama *llama)
{
    const iso_overlap *o = &llama->overlap;
    int32_t *sources = iso_plan_host(&llama->plan, o->sources), *live = iso_llama_live(llama, o->sources);
    const int rows = iso_llama_rows(llama), count = ISO_ROUND_UP(*live, ISO_BLOCK) - *live;
    add_rows(llama, NULL, ISO_ROUND_UP(rows, ISO_BLOCK) - rows, 0, -1);
    memset(sources + *live, -1, sizeof *sources * count);
    iso_llama_add_runs(llama, (iso_run){*live, count});
    *live += count;
}
