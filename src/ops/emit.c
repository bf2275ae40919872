/* Adding and packing activations and gradients. Fusion makes both the tail of the op before. */
#include "base/error.h"
#include "ops/rules.h"

void iso_read_column(const iso_view *x, int tile, int col, float column[ISO_BLOCK])
{
    for (int i = 0, row = tile * ISO_BLOCK; i < ISO_BLOCK; i++, row++)
        column[i] = row < iso_live(x) ? iso_value(x, row, col) : 0;
}

int16_t iso_packed_at(const iso_call *call, int row, int col, float x, float scale)
{
    if (!call->attrs.dither || isnan(scale))
        return iso_packed(x, scale);
    const uint32_t key = iso_dither_key(call, row / ISO_BLOCK);
    const float dither = iso_dither(iso_row_noise(key, row % ISO_BLOCK) + iso_column_noise(key, col));
    return (int16_t)iso_half_integer(iso_round_dithered(x, 1 / scale, dither));
}

static void pack_rows(const iso_call *call, const iso_view *x, const iso_view *pack)
{
    for (int row = 0; row < iso_live(x); row++)
        for (int first = 0; first < x->cols; first += ISO_BLOCK) {
            const int count = ISO_MIN(ISO_BLOCK, x->cols - first);
            const float *block = iso_row(x, row) + first;
            const float scale = iso_norm_scale(iso_block_dot(block, block, count, ISO_ROW_FLOOR));
            *iso_scale_slot(pack, row, first) = scale;
            for (int col = first; col < first + count; col++)
                iso_int_row(pack, row)[col] = iso_packed_at(call, row, col, iso_row(x, row)[col], scale);
        }
}

static void pack_columns(const iso_call *call, const iso_view *x, const iso_view *pack)
{
    for (int first = 0; first < iso_live(x); first += ISO_BLOCK)
        for (int col = 0; col < x->cols; col++) {
            float column[ISO_BLOCK];
            iso_read_column(x, first / ISO_BLOCK, col, column);
            const float scale = iso_norm_scale(iso_column_dot(column, column, ISO_COLUMN_FLOOR));
            *iso_scale_slot(pack, first, col) = scale;
            for (int row = first; row < ISO_MIN(first + ISO_BLOCK, iso_live(x)); row++)
                iso_int_row(pack, row)[col] = iso_packed_at(call, row, col, column[row - first], scale);
        }
}

/* One node either adds or packs. */
static iso_status emit(const iso_call *call)
{
    const iso_view *x = &call->in[0], *addend = &call->in[ISO_ADDEND];
    for (int row = 0; addend->type && row < iso_live(x); row++)
        for (int col = 0; col < x->cols; col++)
            iso_row(&call->out[0], row)[col] = iso_row(x, row)[col] + iso_row(addend, row)[col];
    for (const iso_view *pack = &call->out[ISO_ROWS]; pack <= &call->out[ISO_COLUMNS]; pack++)
        if (pack->x8)
            ISO_TRY(iso_pack_x8(call, pack));
        else if (pack->type == ISO_ROW_PACK)
            pack_rows(call, x, pack);
        else if (pack->type)
            pack_columns(call, x, pack);
    return ISO_OK;
}

static void add_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy)
{
    iso_flow(g, node->in[0], dy);
    iso_flow(g, node->in[ISO_ADDEND], dy);
}

static const iso_op emit_op = {ISO_OP_EMIT, true, emit, add_gradient};

iso_tensor *iso_add(iso_graph *g, iso_tensor *a, iso_tensor *b)
{
    if (a->rows != b->rows || a->cols != b->cols || a->axis != b->axis)
        return iso_graph_fail(g, "add: inputs are [%d, %d] and [%d, %d]", a->rows, a->cols, b->rows, b->cols);
    iso_tensor *sum = iso_tensor_along(g, ISO_F32, a, a->cols);
    return iso_append(g, (iso_node){&emit_op, .in = {a, [ISO_ADDEND] = b}, .out = {sum}});
}

static iso_tensor *row_pack(iso_graph *g, iso_tensor *x, bool x8)
{
    if (g->math == ISO_MATH_F32)
        return x;
    iso_tensor **pack = x8 ? &x->x8_pack : &x->row_pack;
    if (!*pack) {
        *pack = iso_tensor_along(g, ISO_ROW_PACK, x, x->cols);
        (*pack)->origin = x, (*pack)->x8 = x8;
        iso_append(g, (iso_node){&emit_op, .in = {x}, .out = {[ISO_ROWS] = *pack}});
    }
    return *pack;
}

iso_tensor *iso_row_pack(iso_graph *g, iso_tensor *x)
{
    return row_pack(g, x, g->math == ISO_MATH_X8);
}

iso_tensor *iso_value_pack(iso_graph *g, iso_tensor *x)
{
    return row_pack(g, x, false);
}

void iso_gradient_packs(iso_graph *g, iso_tensor *dy, uint32_t site)
{
    if (!dy->axis)
        iso_graph_fail(g, "gradients need a run-time axis, which gives their groups and dither");
    if (g->math == ISO_MATH_F32 || g->status) {
        dy->grad_rows = dy->grad_columns = dy;
    } else if (!dy->grad_rows) {
        dy->grad_rows = iso_tensor_along(g, ISO_ROW_PACK, dy, dy->cols);
        dy->grad_columns = iso_tensor_along(g, ISO_COLUMN_PACK, dy, dy->cols);
        dy->grad_rows->x8 = dy->grad_columns->x8 = g->math == ISO_MATH_X8;
        iso_append(g, (iso_node){&emit_op,
                                 {.dither = site},
                                 .in = {dy},
                                 .out = {[ISO_ROWS] = dy->grad_rows, [ISO_COLUMNS] = dy->grad_columns}});
    }
}
