#include "graph/fuse.h"

#include <stdlib.h>

#include "base/error.h"
#include "graph/pairs.h"

typedef struct {
    int readers, writers;
    iso_step *writer; /* the last so far */
} usage;

typedef struct {
    const iso_backend *backend;
    usage *usages;
    bool repeats;
} fuser;

static usage *usage_of(const fuser *f, const iso_tensor *t)
{
    return &f->usages[t->index];
}

static bool is_read(const fuser *f, const iso_tensor *t)
{
    return t &&
           (usage_of(f, t)->readers || t->held || (t->storage != ISO_TEMPORARY && t->storage != ISO_CARRIED));
}

static void drop_unread_results(const fuser *f, iso_node *node)
{
    const int slots[] = {0, ISO_ROWS, ISO_COLUMNS};
    for (int i = 0; node->op->has_tail && i < 3; i++)
        if (!is_read(f, node->out[slots[i]]))
            node->out[slots[i]] = NULL;
}

/* Leaves a dead node's step with no parts. */
static void find_live_steps(const fuser *f, const iso_graph *g, iso_step *steps)
{
    for (size_t n = g->nodes.count; n-- > 0;) {
        const iso_node *node = g->nodes.items[n];
        bool live = false;
        for (int i = 0; i < ISO_OUTPUTS; i++)
            live |= is_read(f, node->out[i]);
        steps[n] = (iso_step){node->op->kind, *node, {node}, live, n < g->repeated};
        for (int i = 0; live && i < ISO_INPUTS; i++)
            if (node->in[i])
                usage_of(f, node->in[i])->readers++;
        for (int i = ISO_ROWS; i <= ISO_COLUMNS; i++)
            if (!is_read(f, node->out[i]))
                steps[n].node.out[i] = NULL;
    }
}

/* The step whose result is `x`, if `reader` may merge with it. */
static iso_step *source_of(const fuser *f, const iso_tensor *x, const iso_step *reader)
{
    iso_step *source = usage_of(f, x)->writer;
    const bool fits = source && source->node.out[0] == x && usage_of(f, x)->writers == 1 &&
                      source->repeated == reader->repeated &&
                      source->part_count + reader->part_count <= ISO_MAX_PARTS;
    return fits ? source : NULL;
}

static bool has_one_reader(const fuser *f, const iso_tensor *x)
{
    const bool passing = x->storage == ISO_TEMPORARY || (x->storage == ISO_CARRIED && !f->repeats);
    return passing && !x->held && usage_of(f, x)->readers == 1;
}

static bool has_packs(const iso_step *step)
{
    return step->node.out[ISO_ROWS] || step->node.out[ISO_COLUMNS];
}

/* Replaces `first` and `second` by `merged`, in the place of `home`, if the back end takes it. */
static iso_step *merge(const fuser *f, iso_step merged, iso_step *first, iso_step *second, iso_step *home)
{
    const iso_call shapes = iso_call_shapes(merged.kind, &merged.node);
    if (!f->backend->fuses(f->backend, &shapes))
        return second;
    usage_of(f, first->node.out[0])->readers--;
    for (int i = 0; i < second->part_count; i++)
        merged.parts[merged.part_count++] = second->parts[i];
    first->part_count = second->part_count = 0;
    *home = merged;
    return home;
}

static bool is_bare_product(const iso_step *step)
{
    return step && step->part_count == 1 &&
           (step->kind == ISO_OP_PRODUCT || step->kind == ISO_OP_PRODUCT_DX) &&
           step->node.in[0]->type == ISO_ROW_PACK;
}

/* Of two products that are only added together, as an adapter's is to its base's, the shallower becomes the
 * other's twin, and neither result goes through memory. */
static iso_step *fuse_twins(const fuser *f, iso_step *add, iso_step *earlier, iso_step *later)
{
    const bool swapped = earlier->node.in[0]->cols > later->node.in[0]->cols;
    const iso_node *twin = &(swapped ? later : earlier)->node;
    if (earlier->kind != later->kind || twin->in[2] || !has_one_reader(f, earlier->node.out[0]))
        return add;
    iso_step merged = *(swapped ? earlier : later);
    merged.node.in[ISO_TWIN_ROWS] = twin->in[0];
    merged.node.in[ISO_TWIN_WEIGHT] = twin->in[1];
    merged.node.out[0] = add->node.out[0];
    merged.parts[merged.part_count++] = (swapped ? later : earlier)->parts[0];
    iso_step *home = merge(f, merged, later, add, later);
    if (home != add)
        earlier->part_count = 0;
    return home;
}

/* A sum joins the step that makes its later operand; the earlier one is ready by then. */
static iso_step *fuse_add(const fuser *f, iso_step *add)
{
    iso_tensor *x = add->node.in[0], *addend = add->node.in[ISO_ADDEND];
    const iso_step *a = usage_of(f, x)->writer, *b = usage_of(f, addend)->writer;
    if (b && (!a || b > a))
        x = addend, addend = add->node.in[0];
    iso_step *source = source_of(f, x, add);
    if (!source || !source->node.op->has_tail || a == b || !has_one_reader(f, x) ||
        source->node.in[ISO_ADDEND] || has_packs(source))
        return add;
    iso_step *other = source_of(f, addend, add);
    if (is_bare_product(source) && is_bare_product(other) && fuse_twins(f, add, other, source) != add)
        return source;
    iso_step merged = *source;
    merged.node.in[ISO_ADDEND] = addend;
    merged.node.out[0] = add->node.out[0];
    return merge(f, merged, source, add, source);
}

static iso_step *fuse_packs(const fuser *f, iso_step *pack)
{
    iso_step *source = source_of(f, pack->node.in[0], pack);
    if (!source || !source->node.op->has_tail || has_packs(source))
        return pack;
    iso_step merged = *source;
    merged.node.out[ISO_ROWS] = pack->node.out[ISO_ROWS];
    merged.node.out[ISO_COLUMNS] = pack->node.out[ISO_COLUMNS];
    merged.node.attrs.dither = pack->node.attrs.dither;
    return merge(f, merged, source, pack, source);
}

/* Moves the picked operands of two steps to a third, and says whether that was all of them. */
static bool move_operands(iso_tensor **to, const int *picks, int count, iso_tensor **of_first,
                          iso_tensor **of_second)
{
    for (int i = 0; i < count; i++) {
        iso_tensor **from = picks[i] >= ISO_OF_SECOND  ? &of_second[picks[i] - ISO_OF_SECOND]
                            : picks[i] >= ISO_OF_FIRST ? &of_first[picks[i] - ISO_OF_FIRST]
                                                       : NULL;
        to[i] = from ? *from : NULL;
        if (from)
            *from = NULL;
    }
    for (int i = 0; i < count; i++)
        if (of_first[i] || of_second[i])
            return false;
    return true;
}

/* Makes the step that `pair` describes, unless that would lose an operand. */
static bool join_pair(const fuser *f, const iso_pair *pair, const iso_step *first, const iso_step *second,
                      iso_step *merged)
{
    iso_node a = first->node, b = second->node;
    b.in[pair->slot] = NULL;
    if (has_one_reader(f, a.out[0]))
        a.out[0] = NULL;
    *merged = *first;
    merged->kind = pair->fused;
    merged->node.op = b.op;
    merged->node.attrs = pair->second_attrs ? b.attrs : a.attrs;
    merged->node.attrs.inverse = a.attrs.inverse || b.attrs.inverse;
    return move_operands(merged->node.in, pair->in, ISO_INPUTS, a.in, b.in) &&
           move_operands(merged->node.out, pair->out, ISO_OUTPUTS, a.out, b.out);
}

/* A result of the first step may have readers between the two, so a pair that keeps one takes its place. NULL
 * if the pair's inputs are not ready there. */
static iso_step *place_of_pair(const fuser *f, const iso_node *merged, iso_step *first, iso_step *second)
{
    bool keeps = false, ready = true;
    for (int i = 0; i < ISO_OUTPUTS; i++)
        keeps |= merged->out[i] && usage_of(f, merged->out[i])->writer == first;
    for (int i = 0; i < ISO_INPUTS; i++) {
        const iso_step *writer = merged->in[i] ? usage_of(f, merged->in[i])->writer : NULL;
        ready &= !writer || writer < first;
    }
    return !keeps ? second : ready ? first : NULL;
}

static iso_step *fuse_pairs(const fuser *f, iso_step *second)
{
    for (const iso_pair *pair = iso_pairs; pair->fused; pair++) {
        iso_step *first =
            second->kind == pair->second ? source_of(f, second->node.in[pair->slot], second) : NULL;
        iso_step merged, *home;
        if (first && first->kind == pair->first && join_pair(f, pair, first, second, &merged) &&
            (home = place_of_pair(f, &merged.node, first, second)))
            second = merge(f, merged, first, second, home);
    }
    return second;
}

static iso_step *fuse_step(const fuser *f, iso_step *step)
{
    iso_step *home = fuse_pairs(f, step);
    if (home->kind != ISO_OP_EMIT)
        return home;
    return step->node.in[ISO_ADDEND] ? fuse_add(f, step) : fuse_packs(f, step);
}

iso_status iso_fuse(const iso_graph *g, const iso_backend *backend, iso_steps *steps)
{
    fuser f = {backend, calloc(g->tensors.count + 1, sizeof(usage)), g->repeated != 0};
    if (!f.usages || iso_reserve(steps, g->nodes.count + 1)) {
        free(f.usages);
        return iso_no_memory();
    }
    find_live_steps(&f, g, steps->items);
    for (iso_step *step = steps->items; step < steps->items + g->nodes.count; step++) {
        if (!step->part_count)
            continue;
        const iso_node *node = step->parts[0];
        iso_step *home = fuse_step(&f, step);
        for (int i = 0; i < ISO_OUTPUTS; i++)
            if (node->out[i]) {
                usage_of(&f, node->out[i])->writer = home;
                usage_of(&f, node->out[i])->writers++;
            }
    }
    for (size_t n = 0, stage = 0; n < g->nodes.count; n++) {
        iso_step *step = &steps->items[n];
        while (stage < g->cuts.count && g->cuts.items[stage] <= n)
            stage++;
        step->stage = (int)stage;
        /* An unfused reference kernel always writes its result. */
        if (step->part_count > 1 && has_packs(step))
            drop_unread_results(&f, &step->node);
        if (step->part_count)
            steps->items[steps->count++] = *step;
    }
    free(f.usages);
    return ISO_OK;
}
