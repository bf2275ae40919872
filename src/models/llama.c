#include "models/llama.h"

#include <stdlib.h>

#include "ops/ops.h"

static iso_tensor *values_of(iso_llama *llama, const iso_parameter *p)
{
    if (!p)
        return NULL;
    iso_tensor **t = &llama->values[p - llama->model->parameters];
    if (!*t) {
        *t = iso_external(&llama->plan.graph, p->slices[0].name, iso_values_type(llama->model, p), p->rows,
                          p->cols, &p->values.data);
        (*t)->needs_grad = p->trained && llama->shape.differentiated;
    }
    return *t;
}

static iso_tensor *held_pack(iso_llama *llama, const iso_parameter *p, iso_type type, const iso_buffer *home)
{
    iso_tensor *t = iso_external(&llama->plan.graph, p->slices[0].name, type, p->rows, p->cols, &home->data);
    t->x8 = iso_pack_view(llama->model, p).x8;
    return t;
}

static iso_tensor *weight_of(iso_llama *llama, const iso_parameter *p)
{
    const iso_llama_shape *s = &llama->shape;
    const ptrdiff_t index = p - llama->model->parameters;
    if (!(s->caches || s->kept_columns ? iso_has_pack : iso_holds_pack)(llama->model, p))
        return values_of(llama, p);
    if (llama->packs[index])
        return llama->packs[index];
    iso_tensor *pack = llama->packs[index] = held_pack(llama, p, ISO_WEIGHT_ROWS, &p->pack);
    if (s->differentiated && p->trained)
        pack->origin = values_of(llama, p);
    else if (s->differentiated && s->kept_columns)
        pack->column_pack = held_pack(llama, p, ISO_WEIGHT_COLUMNS, &s->kept_columns[index]);
    return pack;
}

/* The adapter's share of a result, from `narrow`, which is A's. */
static iso_tensor *widen(iso_llama *llama, iso_tensor *narrow, const iso_parameter *p)
{
    iso_graph *g = &llama->plan.graph;
    const float scale = llama->model->adapter.scale;
    narrow = scale == 1 ? narrow : iso_times(g, narrow, scale);
    return iso_linear(g, narrow, weight_of(llama, p->b), NULL);
}

/* Each product adds to what is there before it, the residual if there is one, so that all sums fuse. */
static iso_tensor *project(iso_llama *llama, iso_tensor *x, iso_projection p, iso_tensor *sum)
{
    iso_graph *g = &llama->plan.graph;
    if (p.weight->a && !llama->shape.without_adapter) {
        iso_tensor *share = widen(llama, iso_linear(g, x, weight_of(llama, p.weight->a), NULL), p.weight);
        sum = sum ? iso_add(g, sum, share) : share;
    }
    iso_tensor *weight = weight_of(llama, p.weight);
    iso_tensor *y = iso_linear(g, x, weight, values_of(llama, p.bias));
    return sum ? iso_add(g, sum, y) : y;
}

static iso_tensor *embed(iso_llama *llama)
{
    iso_graph *g = &llama->plan.graph;
    const iso_parameter *p = llama->model->embedding;
    iso_tensor *x = iso_embedding(g, values_of(llama, p), llama->ids, llama->id_index);
    if (!p->a || llama->shape.without_adapter)
        return x;
    return iso_add(g, x,
                   widen(llama, iso_embedding(g, values_of(llama, p->a), llama->ids, llama->id_index), p));
}

static iso_tensor *normalize(iso_llama *llama, iso_tensor *x, const iso_parameter *weight)
{
    return iso_rms_norm(&llama->plan.graph, x, values_of(llama, weight),
                        (float)llama->model->config.norm_eps);
}

iso_view iso_cache_shape(const iso_model *model, int pages)
{
    const iso_model_config *c = &model->config;
    return (iso_view){.type = model->options.math == ISO_MATH_F32 ? ISO_F32_CACHE : ISO_PACKED_CACHE,
                      .rows = pages * ISO_RUN,
                      .cols = 2 * c->kv_heads * c->head_size,
                      .head_size = c->head_size};
}

static iso_tensor *cache_of(iso_llama *llama, int layer)
{
    if (!llama->shape.caches)
        return NULL;
    const iso_view shape = iso_cache_shape(llama->model, llama->shape.cache_pages);
    iso_tensor *cache = iso_external(&llama->plan.graph, "cache", shape.type, shape.rows, shape.cols,
                                     &llama->shape.caches[layer].data);
    cache->head_size = shape.head_size;
    return cache;
}

static iso_tensor *attend(iso_llama *llama, int n, iso_tensor *x)
{
    iso_graph *g = &llama->plan.graph;
    const iso_model_config *c = &llama->model->config;
    const iso_layer *layer = &llama->model->layers[n];
    const iso_heads heads = {c->heads, c->kv_heads, c->head_size, c->window[n]};
    iso_tensor *qkv = project(llama, normalize(llama, x, layer->attention_norm), layer->qkv, NULL);
    if (layer->head_norm)
        qkv = iso_head_norm(g, qkv, heads, values_of(llama, layer->head_norm), (float)c->norm_eps);
    qkv = iso_rope(g, qkv, heads, llama->positions, llama->rope);
    const iso_overlap *overlap = &llama->overlap;
    if (overlap->sources)
        qkv = iso_spread(g, qkv, overlap->sources, overlap->copies);
    iso_tensor *o = iso_attention(g, qkv, heads, llama->runs, llama->pages, cache_of(llama, n));
    if (overlap->sources)
        o = iso_pick(g, o, overlap->homes);
    return project(llama, o, layer->out, x);
}

static iso_tensor *feed_forward(iso_llama *llama, int n, iso_tensor *x)
{
    iso_graph *g = &llama->plan.graph;
    const iso_layer *layer = &llama->model->layers[n];
    iso_tensor *gate_up = project(llama, normalize(llama, x, layer->ffn_norm), layer->gate_up, NULL);
    return project(llama, iso_swiglu(g, gate_up, llama->model->config.ffn_width), layer->down, x);
}

static void add_inputs(iso_llama *llama)
{
    iso_graph *g = &llama->plan.graph;
    const iso_llama_shape *s = &llama->shape;
    iso_tensor *tokens = iso_axis_input(g, s->rows);
    llama->ids = iso_input(g, ISO_I32, tokens, s->rows, 1);
    llama->positions = iso_input(g, ISO_I32, tokens, s->rows, 1);
    /* Each document may start and end inside a run, or end inside one and be followed by padding. */
    const int attended = ISO_MAX(s->rows, s->attended_rows);
    const int runs = ISO_MIN(attended, attended / ISO_RUN + 2 * s->documents);
    llama->runs = iso_input(g, ISO_I32, iso_axis_input(g, runs), runs, sizeof(iso_run) / sizeof(int32_t));
    llama->rope =
        iso_external(g, "rope", ISO_F32, s->positions, llama->model->config.head_size, &s->rope->data);
    if (s->attended_rows)
        iso_llama_add_overlap_inputs(llama);
    if (s->caches)
        llama->pages = iso_input(g, ISO_I32, NULL, s->page_table_size, 1);
    if (s->differentiated && (llama->model->embedding->trained || llama->model->embedding->a))
        llama->id_index = iso_input(g, ISO_I32, NULL, llama->model->config.vocab + 1 + s->rows, 1);
}

/* Marks what the device would rather compute again in the layers' backward pass than keep. Small norms are
 * not worth it. */
static void mark_remade(iso_llama *llama)
{
    enum { MANY_VALUES = 1 << 23 };
    iso_graph *g = &llama->plan.graph;
    const iso_model_config *c = &llama->model->config;
    const iso_remaking remakes = llama->model->runtime->backend->tuning.remakes;
    const bool large = (size_t)llama->shape.rows * c->width * c->layers >= MANY_VALUES;
    for (size_t i = 0; i < g->nodes.count; i++) {
        const iso_node *node = g->nodes.items[i];
        if (remakes == ISO_REMAKES_WEIGHTS && node->op->kind == ISO_OP_PACK_WEIGHT)
            node->out[0]->remade = true;
        if (remakes == ISO_REMAKES_NORMS && node->op->kind == ISO_OP_RMS_NORM && large)
            node->out[0]->remade = node->out[1]->remade = iso_row_pack(g, node->out[0])->remade = true;
    }
}

iso_tensor *iso_llama_body(iso_llama *llama, const iso_model *model, iso_llama_shape shape)
{
    iso_graph *g = &llama->plan.graph;
    *llama = (iso_llama){.plan.graph.math = model->options.math, .model = model, .shape = shape};
    if (!(llama->values = calloc(model->parameter_count, 2 * sizeof(iso_tensor *)))) {
        g->status = iso_no_memory();
        return &g->dummy;
    }
    llama->packs = llama->values + model->parameter_count;
    add_inputs(llama);
    iso_tensor *x = embed(llama);
    g->remakes = shape.recompute;
    for (int n = 0; n < model->config.layers; n++) {
        x = feed_forward(llama, n, attend(llama, n, x));
        x->remade = false;
    }
    g->remakes = false;
    mark_remade(llama);
    return normalize(llama, x, model->final_norm);
}

iso_tensor *iso_llama_head(iso_llama *llama, iso_tensor *hidden, iso_tensor *picks)
{
    iso_graph *g = &llama->plan.graph;
    return g->status ? &g->dummy
                     : project(llama, iso_pick(g, hidden, picks), (iso_projection){llama->model->head}, NULL);
}

void iso_llama_free(iso_llama *llama)
{
    iso_plan_free(&llama->plan);
    free(llama->values);
    *llama = (iso_llama){0};
}
