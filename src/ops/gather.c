/* Looking up rows: embeddings, and the tokens that go on to the head. */
#include "ops/rules.h"

static iso_status gather(const iso_call *call)
{
    const iso_view *y = &call->out[0];
    const int32_t *ids = call->in[1].data;
    for (int row = 0; row < iso_live(y); row++)
        for (int col = 0; col < y->cols; col++)
            iso_row(y, row)[col] = ids[row] < 0 ? 0 : iso_stored(&call->in[0], ids[row], col);
    return ISO_OK;
}

void iso_index_ids(const int32_t *ids, int count, int vocabulary, int32_t *index)
{
    int32_t *rows = index + vocabulary + 1;
    memset(index, 0, (vocabulary + 1) * sizeof *index);
    for (int row = 0; row < count; row++)
        if (ids[row] >= 0)
            index[ids[row]]++;
    for (int id = 0; id < vocabulary; id++)
        index[id + 1] += index[id];
    for (int row = count; row-- > 0;)
        if (ids[row] >= 0)
            rows[--index[ids[row]]] = row;
}

/* An id's chain adds its rows of dy in order. */
static void add_rows(const iso_call *call, int tile, float *chains, void *context)
{
    (void)context;
    const iso_view *dy = &call->in[0];
    const int32_t *offsets = call->in[1].data, *rows = offsets + call->out[0].rows + 1;
    for (int id = 0; id < call->out[0].rows; id++)
        for (int at = offsets[id]; at < offsets[id + 1]; at++)
            if (rows[at] / ISO_BLOCK == tile)
                iso_add_scaled(chains + (size_t)id * dy->cols, 1, iso_row(dy, rows[at]), dy->cols);
}

static iso_status gather_grad(const iso_call *call)
{
    return iso_join_groups(call, call->in[0].axis, add_rows, NULL);
}

static iso_status zero(const iso_call *call)
{
    memset(call->out[0].data, 0, (size_t)iso_live(&call->out[0]) * call->out[0].cols * sizeof(float));
    return ISO_OK;
}

static iso_status scatter(const iso_call *call)
{
    const iso_view *x = &call->in[0];
    const int32_t *rows = call->in[1].data;
    for (int row = 0; row < iso_live(x); row++)
        if (rows[row] >= 0)
            memcpy(iso_row(&call->out[0], rows[row]), iso_row(x, row), x->cols * sizeof(float));
    return ISO_OK;
}

static const iso_op gather_grad_op = {ISO_OP_GATHER_GRAD, false, gather_grad};
static const iso_op zero_op = {ISO_OP_ZERO, false, zero};
static const iso_op scatter_op = {ISO_OP_SCATTER, false, scatter};

static void embedding_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy)
{
    if (node->extra && dy->axis)
        iso_append_use(g, (iso_node){&gather_grad_op, .in = {dy, node->extra}}, node->in[0], node->site);
    else
        iso_graph_fail(g, "embedding: training \"%s\" needs an axis and an index of the ids",
                       node->in[0]->name);
}

/* Successive picks from one tensor scatter into one gradient. */
static void pick_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy)
{
    iso_tensor *x = node->in[0], *dx = x->grad;
    const bool fresh = !dx || !dx->producer || dx->producer->op != &scatter_op;
    if (fresh)
        dx = iso_append(g, (iso_node){&zero_op, .out = {iso_tensor_along(g, ISO_F32, x, x->cols)}});
    iso_append(g, (iso_node){&scatter_op, .in = {dy, node->in[1]}, .out = {dx}});
    if (fresh)
        iso_flow(g, x, dx);
}

static void spread_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy)
{
    iso_tensor *x = node->in[0];
    iso_flow(g, x,
             iso_remap(g, dy, node->extra, node->in[1], (iso_attrs){.run = x->cols}, iso_tensor_like(g, x)));
}

static const iso_op spread_op = {ISO_OP_GATHER, true, gather, spread_gradient};
static const iso_op embedding_op = {ISO_OP_GATHER, true, gather, embedding_gradient};
static const iso_op pick_op = {ISO_OP_GATHER, true, gather, pick_gradient};

iso_tensor *iso_embedding(iso_graph *g, iso_tensor *table, iso_tensor *ids, iso_tensor *index)
{
    iso_tensor *y = iso_tensor_along(g, ISO_F32, ids, table->cols);
    return iso_append(g, (iso_node){&embedding_op, .in = {table, ids}, .out = {y}, index, ++g->sites});
}

iso_tensor *iso_pick(iso_graph *g, iso_tensor *x, iso_tensor *rows)
{
    iso_tensor *y = iso_tensor_along(g, ISO_F32, rows, x->cols);
    return iso_append(g, (iso_node){&pick_op, .in = {x, rows}, .out = {y}});
}

iso_tensor *iso_spread(iso_graph *g, iso_tensor *x, iso_tensor *rows, iso_tensor *copies)
{
    if ((int64_t)rows->rows * x->cols > INT32_MAX)
        return iso_graph_fail(g, "spread: [%d, %d] is too large; use shorter or fewer bins in a pass",
                              rows->rows, x->cols);
    iso_tensor *y = iso_tensor_along(g, ISO_F32, rows, x->cols);
    return iso_append(g, (iso_node){&spread_op, .in = {x, rows}, .out = {y}, copies});
}
