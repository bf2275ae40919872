/* y = x / rms(x) * weight */
#include <stdlib.h>

#include "base/error.h"
#include "ops/rules.h"

static iso_status rms_norm(const iso_call *call)
{
    const int width = call->in[0].cols;
    const float *weight = call->in[1].data;
    for (int row = 0; row < iso_live(&call->in[0]); row++) {
        const float *x = iso_row(&call->in[0], row);
        const float inverse =
            iso_inverse_rms(iso_row_dot(x, x, width, ISO_ROW_FLOOR), width, call->attrs.scalar);
        *iso_row(&call->out[1], row) = inverse;
        for (int col = 0; col < width; col++)
            iso_row(&call->out[0], row)[col] = x[col] * inverse * weight[col];
    }
    return ISO_OK;
}

static iso_status rms_norm_grad(const iso_call *call)
{
    const iso_view *x = &call->in[0], *dy = &call->in[3];
    const float *weight = call->in[1].data, *inverse = call->in[2].data;
    const int width = x->cols, live = iso_live(x);
    float *normed = calloc(width, sizeof *normed);
    if (!normed)
        return iso_no_memory();
    for (int row = 0; row < live; row++) {
        float *dx = iso_row(&call->out[0], row);
        for (int col = 0; col < width; col++) {
            normed[col] = iso_row(x, row)[col] * inverse[row];
            dx[col] = iso_row(dy, row)[col] * weight[col];
        }
        const float mean = iso_row_dot(dx, normed, width, 0) * (1 / (float)width);
        for (int col = 0; col < width; col++)
            dx[col] = fmaf(normed[col], -mean, dx[col]) * inverse[row];
    }
    free(normed);
    for (int tile = 0; tile * ISO_BLOCK < live; tile++)
        for (int col = 0; col < width; col++) {
            float a[ISO_BLOCK], b[ISO_BLOCK];
            iso_read_column(dy, tile, col, a);
            iso_read_column(x, tile, col, b);
            for (int i = 0; i < ISO_BLOCK && tile * ISO_BLOCK + i < live; i++)
                b[i] *= inverse[tile * ISO_BLOCK + i];
            iso_row(&call->out[1], tile)[col] = iso_column_dot(a, b, 0);
        }
    return ISO_OK;
}

static const iso_op rms_norm_grad_op = {ISO_OP_RMS_NORM_GRAD, true, rms_norm_grad};

static void rms_norm_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy)
{
    iso_tensor *x = iso_recall(g, node->in[0]), *weight = node->in[1], *inverse = iso_recall(g, node->out[1]);
    iso_tensor *dx = iso_tensor_along(g, ISO_F32, x, x->cols), *sums = iso_tile_sums_for(g, dy, dy->cols);
    iso_append(g, (iso_node){&rms_norm_grad_op, .in = {x, weight, inverse, dy}, .out = {dx, sums}});
    iso_flow(g, node->in[0], dx);
    if (iso_wants_gradient(weight))
        iso_flow_tiles(g, sums, dy->axis, weight, node->site);
}

static const iso_op rms_norm_op = {ISO_OP_RMS_NORM, true, rms_norm, rms_norm_gradient};

iso_tensor *iso_rms_norm(iso_graph *g, iso_tensor *x, iso_tensor *weight, float epsilon)
{
    if (weight->rows != 1 || weight->cols != x->cols)
        return iso_graph_fail(g, "rms_norm: input is [%d, %d] but weight \"%s\" is [%d, %d]", x->rows,
                              x->cols, weight->name, weight->rows, weight->cols);
    iso_tensor *y = iso_tensor_along(g, ISO_F32, x, x->cols), *inverse = iso_tensor_along(g, ISO_F32, x, 1);
    return iso_append(
        g,
        (iso_node){
            &rms_norm_op, {.scalar = epsilon}, .in = {x, weight}, .out = {y, inverse}, .site = ++g->sites});
}
