/* y = x / rms(x) * weight, over a whole row or over each of its query and key heads. */
#include "ops/rms_norm.h"

#include <stdlib.h>

#include "base/error.h"
#include "ops/rules.h"

static iso_status rms_norm(const iso_call *call)
{
    const int width = iso_span_width(call);
    for (int row = 0; row < iso_live(&call->in[0]); row++) {
        const float *x = iso_row(&call->in[0], row);
        float *y = memcpy(iso_row(&call->out[0], row), x, call->in[0].cols * sizeof *y);
        for (int span = 0; span < call->out[1].cols; span++, x += width, y += width) {
            const float *weight = iso_span_weight(call, span);
            const float inverse =
                iso_inverse_rms(iso_row_dot(x, x, width, ISO_ROW_FLOOR), width, call->attrs.scalar);
            iso_row(&call->out[1], row)[span] = inverse;
            for (int col = 0; col < width; col++)
                y[col] = x[col] * inverse * weight[col];
        }
    }
    return ISO_OK;
}

static void sum_weight_gradient(const iso_call *call)
{
    const int width = iso_span_width(call), live = iso_live(&call->in[0]);
    for (int tile = 0; tile * ISO_BLOCK < live; tile++)
        for (int col = 0; col < call->out[1].cols; col++) {
            float a[ISO_BLOCK], b[ISO_BLOCK];
            iso_read_column(&call->in[3], tile, col, a);
            iso_read_column(&call->in[0], tile, col, b);
            for (int i = 0; i < ISO_BLOCK && tile * ISO_BLOCK + i < live; i++)
                b[i] *= iso_row(&call->in[2], tile * ISO_BLOCK + i)[col / width];
            iso_row(&call->out[1], tile)[col] = iso_column_dot(a, b, 0);
        }
}

static iso_status rms_norm_grad(const iso_call *call)
{
    const int width = iso_span_width(call);
    float *normed = calloc(width, sizeof *normed);
    if (!normed)
        return iso_no_memory();
    for (int row = 0; row < iso_live(&call->in[0]); row++) {
        const float *x = iso_row(&call->in[0], row);
        float *dx =
            memcpy(iso_row(&call->out[0], row), iso_row(&call->in[3], row), call->in[0].cols * sizeof *dx);
        for (int span = 0; span < call->in[2].cols; span++, x += width, dx += width) {
            const float *weight = iso_span_weight(call, span), inverse = iso_row(&call->in[2], row)[span];
            for (int col = 0; col < width; col++) {
                normed[col] = x[col] * inverse;
                dx[col] *= weight[col];
            }
            const float mean = iso_row_dot(dx, normed, width, 0) * (1 / (float)width);
            for (int col = 0; col < width; col++)
                dx[col] = fmaf(normed[col], -mean, dx[col]) * inverse;
        }
    }
    free(normed);
    sum_weight_gradient(call);
    return ISO_OK;
}

/* The heads that share a weight add their tile sums in index order, from +0. */
static iso_status head_sums(const iso_call *call)
{
    const iso_heads *h = &call->attrs.heads;
    for (int tile = 0; tile < iso_live_tiles(call->in[1].data); tile++) {
        float *sums = memset(iso_row(&call->out[0], tile), 0, call->out[0].cols * sizeof *sums);
        for (int col = 0; col < call->in[0].cols; col++)
            sums[col % h->head_size + (col / h->head_size < h->heads ? 0 : h->head_size)] +=
                iso_row(&call->in[0], tile)[col];
    }
    return ISO_OK;
}

static const iso_op rms_norm_grad_op = {ISO_OP_RMS_NORM_GRAD, true, rms_norm_grad};
static const iso_op head_norm_grad_op = {ISO_OP_HEAD_NORM_GRAD, true, rms_norm_grad};
static const iso_op head_sums_op = {ISO_OP_HEAD_SUMS, false, head_sums};

static void norm_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy)
{
    const int head_size = node->attrs.heads.head_size;
    iso_tensor *x = iso_recall(g, node->in[0]), *weight = node->in[1], *inverse = iso_recall(g, node->out[1]);
    iso_tensor *dx = iso_tensor_along(g, ISO_F32, x, x->cols);
    iso_tensor *sums = iso_tile_sums_for(g, dy, head_size ? inverse->cols * head_size : x->cols);
    iso_append(g, (iso_node){head_size ? &head_norm_grad_op : &rms_norm_grad_op, node->attrs,
                             .in = {x, weight, inverse, dy}, .out = {dx, sums}});
    iso_flow(g, node->in[0], dx);
    if (!iso_wants_gradient(weight))
        return;
    if (head_size)
        sums = iso_append(g, (iso_node){&head_sums_op, node->attrs, .in = {sums, dy->axis},
                                        .out = {iso_tile_sums_for(g, dy, weight->cols)}});
    iso_flow_tiles(g, sums, dy->axis, weight, node->site);
}

static const iso_op rms_norm_op = {ISO_OP_RMS_NORM, true, rms_norm, norm_gradient};
static const iso_op head_norm_op = {ISO_OP_HEAD_NORM, true, rms_norm, norm_gradient};

static iso_tensor *append_norm(iso_graph *g, iso_tensor *x, iso_tensor *weight, iso_attrs attrs)
{
    const iso_heads *h = &attrs.heads;
    if (weight->rows != 1 || weight->cols != (h->head_size ? 2 * h->head_size : x->cols))
        return iso_graph_fail(g, "rms_norm: input is [%d, %d] but weight \"%s\" is [%d, %d]", x->rows,
                              x->cols, weight->name, weight->rows, weight->cols);
    iso_node node = {h->head_size ? &head_norm_op : &rms_norm_op, attrs, {x, weight}, .site = ++g->sites};
    node.out[0] = iso_tensor_along(g, ISO_F32, x, x->cols);
    node.out[1] = iso_tensor_along(g, ISO_F32, x, h->head_size ? h->heads + h->kv_heads : 1);
    return iso_append(g, node);
}

iso_tensor *iso_rms_norm(iso_graph *g, iso_tensor *x, iso_tensor *weight, float epsilon)
{
    return append_norm(g, x, weight, (iso_attrs){.scalar = epsilon});
}

iso_tensor *iso_head_norm(iso_graph *g, iso_tensor *qkv, iso_heads heads, iso_tensor *weight, float epsilon)
{
    if (!iso_check_heads(g, "head_norm", qkv, heads))
        return &g->dummy;
    return append_norm(g, qkv, weight, (iso_attrs){.heads = heads, .scalar = epsilon});
}
