/* What happens to each head between the projection and attention: rotation and packing. */
#include "ops/attention_operands.h"
#include "ops/rules.h"

bool iso_check_heads(iso_graph *g, const char *op, const iso_tensor *qkv, iso_heads h)
{
    if (h.head_size < 2 || h.head_size > ISO_MAX_HEAD || h.head_size % 2)
        iso_graph_fail(g, "%s: the head size is %d, but must be even and at most %d", op, h.head_size,
                       ISO_MAX_HEAD);
    else if (h.kv_heads < 1 || h.heads % h.kv_heads || qkv->cols != (h.heads + 2 * h.kv_heads) * h.head_size)
        iso_graph_fail(g, "%s: input is [%d, %d], which is not %d query, %d key and %d value heads of %d", op,
                       qkv->rows, qkv->cols, h.heads, h.kv_heads, h.kv_heads, h.head_size);
    return !g->status;
}

/* Channel i turns with channel i + head_size / 2. Value heads pass through. */
static iso_status rope(const iso_call *call)
{
    const iso_heads *h = &call->attrs.heads;
    const int half = h->head_size / 2;
    const int32_t *positions = call->in[1].data;
    for (int row = 0; row < iso_live(&call->in[0]); row++) {
        const float *turn = iso_row(&call->in[2], positions[row]);
        float *y =
            memcpy(iso_row(&call->out[0], row), iso_row(&call->in[0], row), call->in[0].cols * sizeof *y);
        for (int head = 0; head < h->heads + h->kv_heads; head++, y += h->head_size)
            for (int i = 0; i < half; i++) {
                const float a = y[i], b = y[half + i];
                const float cosine = turn[i], sine = call->attrs.inverse ? -turn[half + i] : turn[half + i];
                y[i] = fmaf(a, cosine, -(b * sine));
                y[half + i] = fmaf(b, cosine, a * sine);
            }
    }
    return ISO_OK;
}

static void rope_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy)
{
    iso_node back = {node->op, node->attrs, .in = {dy, node->in[1], node->in[2]}};
    back.attrs.inverse = true;
    back.out[0] = iso_tensor_along(g, ISO_F32, dy, dy->cols);
    iso_flow(g, node->in[0], iso_append(g, back));
}

static const iso_op rope_op = {ISO_OP_ROPE, true, rope, rope_gradient};

iso_tensor *iso_rope(iso_graph *g, iso_tensor *qkv, iso_heads heads, iso_tensor *positions, iso_tensor *table)
{
    if (!iso_check_heads(g, "rope", qkv, heads) || table->cols != heads.head_size)
        return iso_graph_fail(g, "rope: the table has %d columns for heads of %d", table->cols,
                              heads.head_size);
    iso_tensor *y = iso_tensor_along(g, ISO_F32, qkv, qkv->cols);
    return iso_append(g, (iso_node){&rope_op, {.heads = heads}, .in = {qkv, positions, table}, .out = {y}});
}

static iso_status pack_heads(const iso_call *call)
{
    const iso_heads *h = &call->attrs.heads;
    const iso_view *pack = &call->out[0];
    const int size = h->head_size, first_value = (h->heads + h->kv_heads) * size;
    for (int row = 0; row < iso_live(pack); row++)
        for (int col = 0; col < pack->cols; col += size) {
            int own_col = col;
            const iso_view *source = iso_head_source(call, &own_col);
            const float *x = iso_row(source, row) + own_col;
            const float squares = iso_row_dot(x, x, size, ISO_ROW_FLOOR);
            const float scale =
                col < first_value ? iso_norm_scale(squares) : iso_value_scale(squares, iso_peak(x, size));
            *iso_scale_slot(pack, row, col) = scale;
            for (int i = 0; i < size; i++)
                iso_int_row(pack, row)[col + i] = iso_packed(x[i], scale);
        }
    return ISO_OK;
}

static const iso_op pack_heads_op = {ISO_OP_PACK_HEADS, false, pack_heads};

iso_tensor *iso_head_pack(iso_graph *g, iso_tensor *qkv, iso_heads heads)
{
    if (g->math == ISO_MATH_F32 || qkv->type == ISO_HEAD_PACK)
        return qkv;
    iso_tensor *pack = iso_tensor_along(g, ISO_HEAD_PACK, qkv, qkv->cols);
    pack->head_size = heads.head_size;
    pack->origin = qkv;
    return iso_append(g, (iso_node){&pack_heads_op, {.heads = heads}, .in = {qkv}, .out = {pack}});
}

iso_tensor *iso_head_pack_of_parts(iso_graph *g, iso_tensor *qkv, iso_tensor *const parts[3], iso_heads heads)
{
    iso_tensor *pack = iso_head_pack(g, qkv, heads);
    if (pack != qkv && !g->status && parts[0]->rows == parts[1]->rows) {
        iso_tensor **in = pack->producer->in;
        in[0] = parts[0], in[3] = parts[1], in[4] = parts[2];
    }
    return pack;
}
