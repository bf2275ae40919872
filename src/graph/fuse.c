#include "graph/fuse.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"

typedef struct {
    int readers, writers;
    iso_step *writer; /* the last so far */
} usage;

typedef struct {
    const iso_backend *backend;
    usage *usages;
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
    const bool fits = source && source->node.out[0] == x && source->node.op->has_tail &&
                      usage_of(f, x)->writers == 1 && source->repeated == reader->repeated &&
                      source->part_count < ISO_MAX_PARTS;
    return fits ? source : NULL;
}

static bool has_one_reader(const fuser *f, const iso_tensor *x)
{
    return x->storage == ISO_TEMPORARY && usage_of(f, x)->readers == 1;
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
    if (!source || a == b || !has_one_reader(f, x) || source->node.in[ISO_ADDEND] || has_packs(source))
        return add;
    iso_step *other = source_of(f, addend, add);
    if (f->backend->adds_products && is_bare_product(source) && is_bare_product(other) &&
        fuse_twins(f, add, other, source) != add)
        return source;
    iso_step merged = *source;
    merged.node.in[ISO_ADDEND] = addend;
    merged.node.out[0] = add->node.out[0];
    return merge(f, merged, source, add, source);
}

static iso_step *fuse_packs(const fuser *f, iso_step *pack)
{
    iso_step *source = source_of(f, pack->node.in[0], pack);
    if (!source || has_packs(source))
        return pack;
    iso_step merged = *source;
    merged.node.out[ISO_ROWS] = pack->node.out[ISO_ROWS];
    merged.node.out[ISO_COLUMNS] = pack->node.out[ISO_COLUMNS];
    merged.node.attrs.dither = pack->node.attrs.dither;
    return merge(f, merged, source, pack, source);
}

static const struct {
    iso_op_kind first, second, fused;
    int slot; /* the second's input that the first makes */
} pairs[] = {
    {ISO_OP_PRODUCT, ISO_OP_SWIGLU, ISO_OP_PRODUCT_SWIGLU, 0},
    {ISO_OP_PRODUCT_DX, ISO_OP_SWIGLU_GRAD, ISO_OP_DX_SWIGLU_GRAD, 1},
    {ISO_OP_ROPE, ISO_OP_PACK_HEADS, ISO_OP_ROPE_PACK_HEADS, 0},
};

static iso_step *fuse_pair(const fuser *f, iso_step *second)
{
    for (size_t i = 0; i < ISO_COUNT(pairs); i++) {
        if (second->kind != pairs[i].second)
            continue;
        const iso_tensor *x = second->node.in[pairs[i].slot];
        iso_step *first = source_of(f, x, second);
        if (!first || first->kind != pairs[i].first || !has_one_reader(f, x) || first->node.in[ISO_ADDEND] ||
            (first->kind == ISO_OP_PRODUCT ? first->node.in[2] != NULL : has_packs(first)))
            continue;
        iso_step merged = *first;
        merged.kind = pairs[i].fused;
        merged.node.op = second->node.op;
        merged.node.out[0] = second->node.out[0];
        merged.node.out[1] = first->node.out[ISO_ROWS];
        merged.node.out[ISO_ROWS] = NULL;
        if (pairs[i].slot)
            merged.node.in[2] = second->node.in[0];
        /* The first's pack may have readers between the two. */
        return merge(f, merged, first, second, merged.node.out[1] ? first : second);
    }
    return second;
}

/* Heads that are rotated and packed in one step may also join the product that makes them. */
static iso_step *fuse_projection(const fuser *f, iso_step *heads)
{
    if (heads->kind != ISO_OP_ROPE_PACK_HEADS)
        return heads;
    iso_step *product = source_of(f, heads->node.in[0], heads);
    if (!is_bare_product(product) || product->kind != ISO_OP_PRODUCT || !has_one_reader(f, heads->node.in[0]))
        return heads;
    iso_step merged = *product;
    merged.kind = ISO_OP_PRODUCT_HEADS;
    merged.node.op = heads->node.op;
    merged.node.attrs = heads->node.attrs;
    merged.node.in[3] = heads->node.in[1];
    merged.node.in[4] = heads->node.in[2];
    merged.node.out[0] = heads->node.out[0];
    return merge(f, merged, product, heads, heads);
}

/* Heads that are packed without a turn may join the attention right after them, unless it has a cache. */
static iso_step *fuse_attention(const fuser *f, iso_step *attention)
{
    if (attention->kind != ISO_OP_ATTENTION || attention->node.in[3])
        return attention;
    iso_tensor *pack = attention->node.in[0];
    iso_step *packing = usage_of(f, pack)->writer;
    if (packing != attention - 1 || packing->kind != ISO_OP_PACK_HEADS ||
        packing->repeated != attention->repeated)
        return attention;
    iso_step merged = *packing;
    merged.kind = ISO_OP_PACK_ATTENTION;
    merged.node.op = attention->node.op;
    merged.node.attrs = attention->node.attrs;
    merged.node.in[1] = attention->node.in[1];
    merged.node.out[0] = attention->node.out[0];
    merged.node.out[1] = attention->node.out[1];
    merged.node.out[2] = has_one_reader(f, pack) && !pack->held ? NULL : pack;
    return merge(f, merged, packing, attention, attention);
}

iso_status iso_fuse(const iso_graph *g, const iso_backend *backend, iso_steps *steps)
{
    fuser f = {backend, calloc(g->tensors.count + 1, sizeof(usage))};
    if (!f.usages || iso_reserve(steps, g->nodes.count + 1)) {
        free(f.usages);
        return iso_no_memory();
    }
    find_live_steps(&f, g, steps->items);
    for (iso_step *step = steps->items; step < steps->items + g->nodes.count; step++) {
        if (!step->part_count)
            continue;
        const iso_node *node = step->parts[0];
        iso_step *home = step->kind != ISO_OP_EMIT
                             ? fuse_attention(&f, fuse_projection(&f, fuse_pair(&f, step)))
                         : node->in[ISO_ADDEND] ? fuse_add(&f, step)
                                                : fuse_packs(&f, step);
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

static const char *const names[ISO_OP_COUNT] = {
    [ISO_OP_EMIT] = "emit",
    [ISO_OP_PACK_WEIGHT] = "pack_weight",
    [ISO_OP_REPACK] = "repack",
    [ISO_OP_PRODUCT] = "product",
    [ISO_OP_PRODUCT_DX] = "product_dx",
    [ISO_OP_PRODUCT_DW] = "product_dw",
    [ISO_OP_COLUMN_SUMS] = "column_sums",
    [ISO_OP_JOIN_TILES] = "join_tiles",
    [ISO_OP_GATHER] = "gather",
    [ISO_OP_GATHER_GRAD] = "gather_grad",
    [ISO_OP_ZERO] = "zero",
    [ISO_OP_SCATTER] = "scatter",
    [ISO_OP_RMS_NORM] = "rms_norm",
    [ISO_OP_RMS_NORM_GRAD] = "rms_norm_grad",
    [ISO_OP_HEAD_NORM] = "head_norm",
    [ISO_OP_HEAD_NORM_GRAD] = "head_norm_grad",
    [ISO_OP_HEAD_SUMS] = "head_sums",
    [ISO_OP_ROPE] = "rope",
    [ISO_OP_PACK_HEADS] = "pack_heads",
    [ISO_OP_CACHE_STORE] = "cache_store",
    [ISO_OP_ATTENTION] = "attention",
    [ISO_OP_ATTENTION_GRAD] = "attention_grad",
    [ISO_OP_SWIGLU] = "swiglu",
    [ISO_OP_SWIGLU_GRAD] = "swiglu_grad",
    [ISO_OP_MAP] = "map",
    [ISO_OP_LOG_PROB] = "log_prob",
    [ISO_OP_LOG_PROB_GRAD] = "log_prob_grad",
    [ISO_OP_SAMPLE] = "sample",
    [ISO_OP_PENALIZE] = "penalize",
    [ISO_OP_SHAPED_SAMPLE] = "shaped_sample",
    [ISO_OP_SHAPED_LOG_PROB] = "shaped_log_prob",
    [ISO_OP_ALTERNATIVES] = "alternatives",
    [ISO_OP_SQUARES] = "squares",
    [ISO_OP_CLIP] = "clip",
    [ISO_OP_ADAMW] = "adamw",
    [ISO_OP_ADD_SHARDS] = "add_shards",
    [ISO_OP_EXPRESSION] = "expression",
    [ISO_OP_REMAP] = "remap",
    [ISO_OP_REDUCE] = "reduce",
    [ISO_OP_MATMUL] = "matmul",
    [ISO_OP_CELLS] = "cells",
    [ISO_OP_SCORES] = "scores",
    [ISO_OP_PARTIAL_SOFTMAX] = "partial_softmax",
    [ISO_OP_MIX] = "mix",
    [ISO_OP_SOFTMAX_GRAD] = "softmax_grad",
    [ISO_OP_MIX_GRAD] = "mix_grad",
    [ISO_OP_COPY_COLUMNS] = "copy_columns",
    [ISO_OP_CONVOLVE] = "convolve",
    [ISO_OP_CONVOLVE_DW] = "convolve_dw",
    [ISO_OP_PRODUCT_SWIGLU] = "product_swiglu",
    [ISO_OP_DX_SWIGLU_GRAD] = "dx_swiglu_grad",
    [ISO_OP_ROPE_PACK_HEADS] = "rope_pack_heads",
    [ISO_OP_PRODUCT_HEADS] = "product_heads",
    [ISO_OP_PACK_ATTENTION] = "pack_attention",
};

void iso_describe_step(const iso_step *step, char *text, size_t size)
{
    const iso_node *node = &step->node;
    const iso_call shapes = iso_call_shapes(step->kind, node);
    const iso_view *from = &shapes.in[0], *to = iso_result(&shapes);
    snprintf(text, size, "%s%s%s%s%s [%d, %d] -> [%d, %d]", names[step->kind],
             iso_has_twin(&shapes) ? "+twin" : "", node->in[ISO_ADDEND] ? "+add" : "",
             node->out[ISO_ROWS] ? "+rows" : "", node->out[ISO_COLUMNS] ? "+columns" : "", from->rows,
             from->cols, to->rows, to->cols);
}
