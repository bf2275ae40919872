#include "graph/arena.h"

#include <limits.h>
#include <stdlib.h>

#include "base/error.h"

enum { SMALL_ARENA = 128 << 20 };

typedef struct {
    size_t bytes, offset;
    int first, last; /* steps; first > last if it is never used */
    size_t index;
} region;

static void touch(region *regions, const iso_tensor *t, int step)
{
    if (t) {
        regions[t->index].first = ISO_MIN(regions[t->index].first, step);
        regions[t->index].last = ISO_MAX(regions[t->index].last, step);
    }
}

static int end_of_stage(const iso_steps *steps, int stage)
{
    int step = (int)steps->count - 1;
    while (step > 0 && steps->items[step].stage > stage)
        step--;
    return step;
}

static void find_lifetimes(const iso_graph *g, const iso_steps *steps, const iso_backend *backend,
                           region *regions)
{
    for (size_t i = 0; i < g->tensors.count; i++)
        regions[i] = (region){.first = INT_MAX, .last = -1, .index = i};
    int last_repeated = -1;
    for (int n = 0; n < (int)steps->count; n++) {
        const iso_step *step = &steps->items[n];
        for (int i = 0; i < ISO_INPUTS; i++)
            touch(regions, step->node.in[i], n);
        for (int i = 0; i < ISO_OUTPUTS; i++)
            touch(regions, step->node.out[i], n);
        const iso_call shapes = iso_call_shapes(step->kind, &step->node);
        const size_t index = g->tensors.count + n;
        regions[index] = (region){backend->scratch_bytes(backend, &shapes), 0, n, n, index};
        last_repeated = step->repeated ? n : last_repeated;
    }
    for (size_t i = 0; i < g->tensors.count; i++) {
        const iso_tensor *t = g->tensors.items[i];
        const iso_view shape = iso_shape(t);
        region *r = &regions[i];
        if (t->held) {
            touch(regions, t, end_of_stage(steps, t->held_from));
            touch(regions, t, end_of_stage(steps, t->held_to));
        }
        if (t->storage > ISO_KEPT || r->last < 0)
            continue;
        r->bytes = backend->view_bytes(&shape);
        if (t->storage != ISO_TEMPORARY && r->first <= last_repeated)
            r->first = 0, r->last = ISO_MAX(r->last, last_repeated);
        if (t->storage == ISO_KEPT)
            r->last = INT_MAX;
    }
}

static int largest_first(const void *left, const void *right)
{
    const region *a = left, *b = right;
    if (a->bytes != b->bytes)
        return a->bytes > b->bytes ? -1 : 1;
    return a->index < b->index ? -1 : 1;
}

/* Each region, largest first, goes into the lowest gap that fits. Returns the end of the highest. */
static size_t place(region *regions, size_t count, size_t start, bool only_equals_share)
{
    size_t end = start;
    qsort(regions, count, sizeof *regions, largest_first);
    /* The regions before the next are placed, and kept in address order. */
    for (size_t n = 0; n < count && regions[n].bytes; n++) {
        region next = regions[n];
        next.bytes = ISO_ROUND_UP(next.bytes, ISO_ALIGNMENT);
        next.offset = start;
        for (size_t i = 0; i < n && regions[i].offset < next.offset + next.bytes; i++)
            if ((regions[i].first <= next.last && next.first <= regions[i].last) ||
                (only_equals_share && regions[i].bytes != next.bytes))
                next.offset = ISO_MAX(next.offset, regions[i].offset + regions[i].bytes);
        size_t at = n;
        for (; at > 0 && regions[at - 1].offset > next.offset; at--)
            regions[at] = regions[at - 1];
        regions[at] = next;
        end = ISO_MAX(end, next.offset + next.bytes);
    }
    return end;
}

static size_t place_in_line(const iso_graph *g, iso_storage storage, const iso_backend *backend, size_t at,
                            size_t *offsets)
{
    for (size_t i = 0; i < g->tensors.count; i++)
        if (g->tensors.items[i]->storage == storage) {
            const iso_view shape = iso_shape(g->tensors.items[i]);
            offsets[i] = at;
            at += ISO_ROUND_UP(backend->view_bytes(&shape), ISO_ALIGNMENT);
        }
    return at;
}

iso_status iso_lay_out(const iso_graph *g, const iso_steps *steps, const iso_backend *backend,
                       iso_layout *layout)
{
    const size_t count = g->tensors.count + steps->count;
    region *regions = calloc(count + 1, sizeof *regions);
    layout->offsets = calloc(count + 1, sizeof *layout->offsets);
    layout->last_steps = calloc(count + 1, sizeof *layout->last_steps);
    if (!regions || !layout->offsets || !layout->last_steps) {
        free(regions);
        return iso_no_memory();
    }
    layout->input_bytes = place_in_line(g, ISO_INPUT, backend, 0, layout->offsets);
    const size_t start = place_in_line(g, ISO_OUTPUT, backend, layout->input_bytes, layout->offsets);
    layout->output_bytes = start - layout->input_bytes;

    find_lifetimes(g, steps, backend, regions);
    for (size_t i = 0; i < g->tensors.count; i++)
        layout->last_steps[i] = regions[i].last;
    layout->bytes = place(regions, count, start, false);
    /* When only equal tensors share memory, each row keeps its address, and so stays in the cache of the core
     * that works on it. That takes more room, which a small plan can spare. */
    if (backend->host_memory && layout->bytes < SMALL_ARENA)
        layout->bytes = place(regions, count, start, true);
    for (size_t n = 0; n < count && regions[n].bytes; n++)
        layout->offsets[regions[n].index] = regions[n].offset;
    free(regions);
    return ISO_OK;
}
