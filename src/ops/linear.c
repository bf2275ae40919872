/* The three products of a linear layer: multiply each block's integers exactly, then join blocks in order.
 * Floats hold the integers here, since every partial sum is below 2^24. */
#include <stdlib.h>

#include "base/error.h"
#include "ops/rules.h"

/* A matrix seen as [free index][summed index]. */
typedef struct {
    const iso_view *view;
    bool transposed;
} operand;

static float stored(operand m, int i, int k)
{
    return m.transposed ? iso_stored(m.view, k, i) : iso_stored(m.view, i, k);
}

static float scale_of(operand m, int i, int k)
{
    return m.transposed ? iso_scale(m.view, k, i) : iso_scale(m.view, i, k);
}

typedef struct {
    operand a, b;
    int rows, cols, depth;
    float *scratch;
} product;

static iso_status open_product(product *p)
{
    p->scratch = calloc((size_t)(ISO_BLOCK + 2) * p->cols, sizeof(float));
    return p->scratch ? ISO_OK : iso_no_memory();
}

/* Continues every output's chain over one block of the summed index. */
static void join_block(const iso_call *call, int block, float *c, void *context)
{
    const product *p = context;
    const int first = block * ISO_BLOCK, count = ISO_MIN(ISO_BLOCK, p->depth - first), cols = p->cols;
    float *part = p->scratch, *b_scales = part + cols, *b = b_scales + cols;
    for (int j = 0; j < cols; j++) {
        b_scales[j] = call->kind == ISO_OP_PRODUCT_DW ? scale_of(p->b, j, first) : 1;
        for (int k = 0; k < count; k++)
            b[(size_t)k * cols + j] = stored(p->b, j, first + k);
    }
    const bool exact = iso_is_packed(p->a.view->type);
    for (int i = 0; i < p->rows; i++, c += cols) {
        memset(part, 0, cols * sizeof *part);
        for (int k = 0; k < count; k++)
            iso_add_scaled(exact ? part : c, stored(p->a, i, first + k), b + (size_t)k * cols, cols);
        const float a_scale = scale_of(p->a, i, first);
        for (int j = 0; exact && j < cols; j++)
            c[j] = fmaf(part[j], a_scale * b_scales[j], c[j]);
    }
}

/* y = x W^T + bias, or dx = dy W. The weight's one scale comes after the join. */
static iso_status weight_product(const iso_call *call)
{
    const iso_view *x = &call->in[0], *bias = &call->in[2], *y = &call->out[0];
    product p = {{x, false}, {&call->in[1], call->kind == ISO_OP_PRODUCT_DX}, iso_live(x), y->cols, x->cols};
    ISO_TRY(open_product(&p));
    memset(y->data, 0, (size_t)p.rows * p.cols * sizeof(float));
    for (int block = 0; block * ISO_BLOCK < p.depth; block++)
        join_block(call, block, y->data, &p);
    for (int j = 0; j < p.cols; j++) {
        const float scale = scale_of(p.b, j, 0);
        for (int i = 0; i < p.rows; i++) {
            iso_row(y, i)[j] *= scale;
            if (bias->type)
                iso_row(y, i)[j] += iso_row(bias, 0)[j];
        }
    }
    free(p.scratch);
    return ISO_OK;
}

/* dW = dy^T x */
static iso_status token_product(const iso_call *call)
{
    const iso_view *dy = &call->in[0], *x = &call->in[1];
    product p = {{dy, true}, {x, true}, dy->cols, x->cols, iso_live(dy)};
    ISO_TRY(open_product(&p));
    const iso_status status = iso_join_groups(call, dy->axis, join_block, &p);
    free(p.scratch);
    return status;
}

static iso_status column_sums(const iso_call *call)
{
    const iso_view *dy = &call->in[0];
    for (int tile = 0; tile * ISO_BLOCK < iso_live(dy); tile++)
        for (int col = 0; col < dy->cols; col++) {
            float column[ISO_BLOCK];
            iso_read_column(dy, tile, col, column);
            iso_row(&call->out[0], tile)[col] = iso_column_dot(column, NULL, 0);
        }
    return ISO_OK;
}

static const iso_op dx_op = {ISO_OP_PRODUCT_DX, true, weight_product};
static const iso_op dw_op = {ISO_OP_PRODUCT_DW, false, token_product};
static const iso_op column_sums_op = {ISO_OP_COLUMN_SUMS, false, column_sums};

iso_tensor *iso_sum_tiles(iso_graph *g, iso_tensor *x)
{
    return iso_append(g, (iso_node){&column_sums_op, .in = {x}, .out = {iso_tile_sums_for(g, x, x->cols)}});
}

void iso_flow_column_sums(iso_graph *g, iso_tensor *dy, iso_tensor *parameter, uint32_t site)
{
    iso_flow_tiles(g, iso_sum_tiles(g, dy), dy->axis, parameter, site);
}

static void linear_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy)
{
    iso_tensor *x = node->in[0], *weight = node->in[1], *bias = node->in[2];
    iso_gradient_packs(g, dy, node->site);
    if (iso_wants_gradient(bias))
        iso_flow_column_sums(g, dy, bias, node->site);
    if (iso_wants_gradient(weight)) {
        iso_tensor *columns = iso_column_pack(g, iso_recall(g, x));
        iso_append_use(g, (iso_node){&dw_op, .in = {dy->grad_columns, columns}}, iso_origin(weight),
                       node->site);
    }
    if (iso_wants_gradient(x)) {
        iso_tensor *columns = iso_column_pack(g, iso_recall(g, weight));
        iso_tensor *dx = iso_tensor_along(g, ISO_F32, x, x->cols);
        iso_flow(g, x, iso_append(g, (iso_node){&dx_op, .in = {dy->grad_rows, columns}, .out = {dx}}));
    }
}

static const iso_op product_op = {ISO_OP_PRODUCT, true, weight_product, linear_gradient};

iso_tensor *iso_linear(iso_graph *g, iso_tensor *x, iso_tensor *weight, iso_tensor *bias)
{
    if (x->cols != weight->cols)
        return iso_graph_fail(g, "linear: input is [%d, %d] but weight \"%s\" expects [*, %d]", x->rows,
                              x->cols, weight->name, weight->cols);
    if (bias && (bias->rows != 1 || bias->cols != weight->rows))
        return iso_graph_fail(g, "linear: bias \"%s\" is [%d, %d] but the weight has %d rows", bias->name,
                              bias->rows, bias->cols, weight->rows);
    iso_node node = {&product_op, .site = ++g->sites};
    node.in[0] = iso_row_pack(g, x);
    node.in[1] = iso_weight_pack(g, weight);
    node.in[2] = bias;
    node.out[0] = iso_tensor_along(g, ISO_F32, x, weight->rows);
    return iso_append(g, node);
}
