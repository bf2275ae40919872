/* From variables to matrices. A variable's values keep their order, so any `cols` that divides an example
 * gives a view of it. Each is made with the columns that its first reader asks for, where it has a choice. */
#include <stdlib.h>

#include "base/error.h"
#include "net/pass.h"
#include "ops/rules.h"

enum { MAX_ROWS = 65535 * ISO_BLOCK }; /* the tiles in a GPU's grid */

typedef struct {
    iso_tensor *made, *copy;
} lowered;

typedef struct {
    iso_net *net;
    iso_net_pass *pass;
    iso_graph *g;
    lowered *vars;
    int dropouts;
} lowering;

static iso_tensor *port(lowering *l, iso_port_kind kind, iso_tensor *t, iso_var *var, int count)
{
    if (kind != ISO_PORT_GRADIENT)
        t->storage = ISO_INPUT;
    if (!l->g->status)
        l->g->status = iso_push(&l->pass->ports, (iso_port){kind, t, var, count});
    return t;
}

static iso_tensor *axis_for(lowering *l, int rows)
{
    for (size_t i = 0; i < l->pass->ports.count; i++)
        if (l->pass->ports.items[i].kind == ISO_PORT_AXIS && l->pass->ports.items[i].count == rows)
            return l->pass->ports.items[i].tensor;
    return port(l, ISO_PORT_AXIS, iso_axis_input(l->g, l->pass->examples * rows), NULL, rows);
}

static bool fits(lowering *l, const iso_var *x, int cols)
{
    const int64_t values = (int64_t)x->size * (iso_is_batched(x) ? l->pass->examples : 1);
    if (values > ISO_MAX_VALUES || values / cols > MAX_ROWS)
        iso_graph_fail(l->g, "%s at a batch of %d has over %d values or %d rows; use smaller batches",
                       ISO_SPELL(x->dims), l->pass->examples, ISO_MAX_VALUES, MAX_ROWS);
    return !l->g->status;
}

static iso_tensor *new_tensor(lowering *l, iso_type type, const iso_var *x, int cols)
{
    if (!fits(l, x, cols))
        return &l->g->dummy;
    const int rows = x->size / cols;
    iso_tensor *t = iso_tensor_new(l->g, type, iso_is_batched(x) ? l->pass->examples * rows : rows, cols);
    t->axis = iso_is_batched(x) ? axis_for(l, rows) : NULL;
    return t;
}

static iso_tensor *scalar_port(lowering *l, iso_port_kind kind, iso_var *var, int count)
{
    return port(l, kind, iso_tensor_new(l->g, ISO_F32, 1, 1), var, count);
}

static iso_tensor *table_of(lowering *l, const iso_table *table)
{
    return iso_external(l->g, "table", ISO_I32, table->rows, table->cols, &table->entries.data);
}

static iso_tensor *lower(lowering *l, iso_var *x, int wish);

static iso_tensor *folded(lowering *l, iso_var *x, int cols)
{
    if (!x)
        return NULL;
    iso_tensor *t = lower(l, x, cols), **copy = &l->vars[x->index].copy;
    if (t->cols == cols || l->g->status)
        return t;
    if (!*copy || (*copy)->cols != cols) {
        iso_tensor *table = iso_external(l->g, "table", ISO_I32, 1, 1, &l->net->zero.data);
        *copy =
            iso_remap(l->g, t, table, table, (iso_attrs){.run = x->size}, new_tensor(l, ISO_F32, x, cols));
    }
    return *copy;
}

static iso_tensor *lower_expression(lowering *l, iso_var *x, int wish)
{
    iso_tensor *operands[ISO_MAX_OPERANDS] = {0};
    int cols = x->cols;
    for (int n = 0; n < ISO_FORMULA_OPERANDS && x->in[n]; n++) {
        iso_var *in = x->in[n];
        const bool is_row = iso_is_batched(in) != iso_is_batched(x), whole = !is_row && in->size == x->size;
        if (whole && !cols)
            cols = lower(l, in, wish)->cols;
        operands[n] = folded(l, in, whole ? ISO_MAX(cols, 1) : is_row ? in->size : 1);
    }
    if (x->kind == ISO_VAR_DROPOUT)
        operands[1] = scalar_port(l, ISO_PORT_KEY, NULL, l->dropouts++);
    return iso_evaluate(l->g, x->expression, operands, new_tensor(l, ISO_F32, x, cols ? cols : wish));
}

static iso_tensor *lower_embedding(lowering *l, iso_var *x)
{
    iso_var *input = x->in[0];
    const int entries = x->in[1]->dims.sizes[0];
    iso_tensor *table = folded(l, x->in[1], iso_last_size(x)), *index = NULL;
    iso_tensor *ids = port(l, ISO_PORT_IDS, new_tensor(l, ISO_I32, input, 1), input, entries);
    if (table->needs_grad)
        index = port(l, ISO_PORT_INDEX, iso_tensor_new(l->g, ISO_I32, 1, entries + 1 + ids->rows), input,
                     entries);
    return iso_embedding(l->g, table, ids, index);
}

/* A row for each token. */
static iso_tensor *by_tokens(lowering *l, iso_var *x)
{
    return x ? folded(l, x, x->size / x->dims.sizes[1]) : NULL;
}

/* Values come after the copies of queries and keys, where the layer-by-layer form has its scores. So operands
 * with a common source add up their gradients in the same order in both forms. */
static iso_tensor *lower_attention(lowering *l, iso_var *x)
{
    const int tokens = x->dims.sizes[1], count = ISO_CEIL_DIV(tokens, ISO_RUN), examples = l->pass->examples;
    const int queries = x->size / tokens, keys = x->heads.kv_heads * x->heads.head_size;
    iso_tensor *parts[3] = {by_tokens(l, x->in[0])};
    parts[1] = by_tokens(l, x->in[1]);
    iso_var joined = {.dims = x->dims, .size = tokens * (queries + 2 * keys)};
    joined.dims.sizes[2] += 2 * x->heads.kv_heads;
    iso_tensor *qkv = new_tensor(l, ISO_F32, &joined, queries + 2 * keys);
    iso_place_columns(l->g, parts[0], examples, qkv, 0);
    iso_place_columns(l->g, parts[1], examples, qkv, queries);
    parts[2] = by_tokens(l, x->in[2]);
    iso_place_columns(l->g, parts[2], examples, qkv, queries + keys);
    if (l->g->status)
        return qkv;
    iso_tensor *runs =
        iso_input(l->g, ISO_I32, axis_for(l, count), examples * count, sizeof(iso_run) / sizeof(int32_t));
    return iso_attention(l->g, iso_head_pack_of_parts(l->g, qkv, parts, x->heads), x->heads,
                         port(l, ISO_PORT_RUNS, runs, NULL, tokens), NULL, NULL);
}

static iso_tensor *lower_stage(lowering *l, iso_var *x)
{
    if (x->kind == ISO_VAR_CELLS)
        return iso_cells(l->g, by_tokens(l, x->in[0]), iso_last_size(x->in[0]), false);
    const int keys = x->heads.keys;
    if (x->kind == ISO_VAR_SCORES) {
        iso_tensor *queries = by_tokens(l, x->in[0]), *key_cells = by_tokens(l, x->in[1]);
        return iso_scores(l->g, queries, key_cells, x->heads, x->scale, new_tensor(l, ISO_F32, x, keys));
    }
    iso_tensor *scores = folded(l, x->in[0], keys), *dots = folded(l, x->in[2], keys);
    iso_tensor *factors = by_tokens(l, x->in[3]), *values = by_tokens(l, x->in[1]);
    return iso_softmax_mix(l->g, scores, dots, factors, values, x->heads,
                           new_tensor(l, ISO_F32, x, x->size / x->heads.queries));
}

/* The layers that read rows of their first operand's last dimension. */
static iso_tensor *lower_rows(lowering *l, iso_var *x)
{
    const int cols = iso_last_size(x->in[0]);
    iso_tensor *rows = folded(l, x->in[0], cols);
    /* NLL is a sum with labels, whose port only checks their range. */
    if (x->labels) {
        iso_tensor *labels = port(l, ISO_PORT_LABELS, new_tensor(l, ISO_I32, x, 1), x->labels, cols);
        if (x->kind == ISO_VAR_CROSS_ENTROPY)
            return iso_cross_entropy(l->g, rows, labels);
    }
    if (x->kind == ISO_VAR_REDUCE)
        return iso_reduce_rows(l->g, rows, x->largest);
    if (x->kind == ISO_VAR_MATMUL)
        return iso_matmul(l->g, rows, folded(l, x->in[1], iso_last_size(x)), x->dims.sizes[x->dims.rank - 2]);
    iso_tensor *weight = folded(l, x->in[1], cols), *bias = folded(l, x->in[2], iso_last_size(x));
    return x->kind == ISO_VAR_LINEAR ? iso_linear(l->g, rows, weight, bias)
                                     : iso_rms_norm(l->g, rows, weight, x->epsilon);
}

/* For a reader that takes any columns. Short rows would make slow element-wise ops before it. */
static iso_tensor *lower_flat(lowering *l, iso_var *x)
{
    int cols = ISO_BLOCK;
    while (cols > iso_last_size(x) && x->size % cols)
        cols -= ISO_BLOCK / 8;
    return lower(l, x, iso_last_size(x) < ISO_BLOCK / 2 ? ISO_MAX(cols, iso_last_size(x)) : iso_last_size(x));
}

static iso_tensor *lower_convolution(lowering *l, iso_var *x, int wish)
{
    iso_tensor *image = lower_flat(l, x->in[0]), *rows[ISO_FORMULA_OPERANDS] = {0};
    for (int n = 1; n < ISO_FORMULA_OPERANDS && x->in[n]; n++)
        rows[n] = folded(l, x->in[n], x->in[n]->size);
    return iso_convolve(l->g, &x->convolution, image, rows[1], rows[2], rows[3],
                        new_tensor(l, ISO_F32, x, wish));
}

static iso_tensor *lower_leaf(lowering *l, iso_var *x, int cols)
{
    iso_tensor *t = new_tensor(l, ISO_F32, x, cols);
    t->needs_grad = x->trained && l->pass->backward;
    if (x->kind == ISO_VAR_INPUT)
        return port(l, ISO_PORT_FLOATS, t, x, 0);
    t->storage = ISO_EXTERNAL;
    t->home = &x->values.data;
    return t;
}

static iso_tensor *make(lowering *l, iso_var *x, int wish)
{
    switch (x->kind) {
    case ISO_VAR_INPUT:
    case ISO_VAR_STORED:
        return lower_leaf(l, x, wish);
    case ISO_VAR_RESHAPE:
        return lower(l, x->in[0], wish);
    case ISO_VAR_DROPOUT:
        return l->pass->training ? lower_expression(l, x, wish) : lower(l, x->in[0], wish);
    case ISO_VAR_EXPRESSION:
        return lower_expression(l, x, wish);
    case ISO_VAR_REMAP: {
        iso_tensor *from = lower_flat(l, x->in[0]), *table = table_of(l, &x->table);
        iso_tensor *inverse = table_of(l, &x->inverse);
        const iso_attrs how = {.run = x->run, .largest = x->largest, .turned = {x->turned[0], x->turned[1]}};
        return iso_remap(l->g, from, table, inverse, how, new_tensor(l, ISO_F32, x, wish));
    }
    case ISO_VAR_CONVOLUTION:
        return lower_convolution(l, x, wish);
    case ISO_VAR_EMBEDDING:
        return lower_embedding(l, x);
    case ISO_VAR_ATTENTION:
        return lower_attention(l, x);
    case ISO_VAR_CELLS:
    case ISO_VAR_SCORES:
    case ISO_VAR_MIX:
        return lower_stage(l, x);
    default:
        return lower_rows(l, x);
    }
}

static iso_tensor *lower(lowering *l, iso_var *x, int wish)
{
    lowered *known = &l->vars[x->index];
    if (!known->made)
        known->made = fits(l, x, x->size) ? make(l, x, wish) : &l->g->dummy;
    return known->made;
}

static iso_tensor *exported(lowering *l, iso_tensor *t)
{
    if (t->storage != ISO_TEMPORARY)
        t = iso_evaluate_text(l->g, "a", NULL, &t, iso_tensor_like(l->g, t));
    t->storage = ISO_OUTPUT;
    return t;
}

/* A tensor without the batch gets the sums over tokens of its uses, after what flowed to it directly. */
static iso_tensor *whole_gradient(iso_graph *g, iso_tensor *t)
{
    iso_tensor *summed = t->axis ? NULL : iso_parameter_gradient(g, t);
    return summed && t->grad ? iso_add(g, t->grad, summed) : summed ? summed : t->grad;
}

static void keep_gradient(lowering *l, iso_var *x, iso_tensor *gradient)
{
    iso_graph *g = l->g;
    if (x->kind == ISO_VAR_INPUT) {
        port(l, ISO_PORT_GRADIENT, exported(l, gradient), x, 0);
        return;
    }
    if (!g->status && !x->gradient.data)
        g->status = iso_buffer_allocate(l->net->runtime, x->size * sizeof(float), &x->gradient);
    iso_tensor *continues = scalar_port(l, ISO_PORT_CONTINUES, x, 0);
    /* A first batch's gradient is made in its place, unless it is another parameter's too. */
    if (!l->pass->accumulates && gradient->storage != ISO_EXTERNAL) {
        gradient->storage = ISO_EXTERNAL;
        gradient->home = &x->gradient.data;
        return;
    }
    iso_tensor *total =
        iso_external(g, "gradient", ISO_F32, gradient->rows, gradient->cols, &x->gradient.data);
    iso_evaluate_text(g, "where(c, a + b, b)", NULL, (iso_tensor *[]){total, gradient, continues}, total);
}

static void differentiate(lowering *l, iso_tensor *losses)
{
    iso_graph *g = l->g;
    if (!losses->needs_grad)
        iso_graph_fail(g, "the loss depends on nothing that is trained");
    const size_t forward = g->nodes.count;
    losses->grad = iso_evaluate_text(g, "1", NULL, NULL, iso_tensor_like(g, losses));
    for (size_t n = forward; n-- > 0 && !g->status;) {
        const iso_node *node = g->nodes.items[n];
        iso_tensor *dy = node->op->gradient && node->out[0] ? whole_gradient(g, node->out[0]) : NULL;
        if (dy)
            node->op->gradient(g, node, dy);
    }
    for (size_t i = 0; i < l->net->vars.count && !g->status; i++) {
        iso_var *x = l->net->vars.items[i];
        iso_tensor *gradient = x->trained && l->vars[i].made ? whole_gradient(g, l->vars[i].made) : NULL;
        if (gradient)
            keep_gradient(l, x, gradient);
    }
}

iso_status iso_net_lower(iso_net *net, iso_net_pass *pass)
{
    iso_graph *g = &pass->plan.graph;
    lowering l = {net, pass, g, calloc(net->vars.count, sizeof(lowered))};
    if (!l.vars)
        return iso_no_memory();
    g->math = net->math;
    g->collects = pass->plan.skips_mirror = true;
    iso_var *result = net->vars.items[pass->result->index];
    iso_tensor *output = lower(&l, result, iso_last_size(result));
    if (pass->backward && result->fills_ignored) {
        iso_tensor *operands[] = {output, folded(&l, result->labels, output->cols)};
        output = iso_evaluate_text(g, "where(b < 0, 0, a)", NULL, operands, iso_tensor_like(g, output));
    }
    pass->output = exported(&l, output);
    if (pass->backward)
        differentiate(&l, pass->output);
    free(l.vars);
    iso_merge_expressions(g);
    ISO_TRY(iso_plan_make(&pass->plan, net->runtime));
    ISO_TRY(iso_require_memory(net->runtime, pass->plan.layout.bytes, "use smaller batches"));
    return iso_plan_load(&pass->plan, NULL);
}
