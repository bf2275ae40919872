/* The packs of weights, and the column packs that the backward pass makes from row packs. */
#include "ops/rules.h"

/* A row's one scale is the largest of its blocks' scales. */
static iso_status pack_weight(const iso_call *call)
{
    const iso_view *w = &call->in[0], *pack = &call->out[0];
    if (pack->x8)
        return iso_pack_x8(call, pack);
    for (int row = 0; row < w->rows; row++) {
        float squares = 0;
        for (int first = 0; first < w->cols; first += ISO_BLOCK) {
            float block[ISO_BLOCK];
            const int count = ISO_MIN(ISO_BLOCK, w->cols - first);
            for (int i = 0; i < count; i++)
                block[i] = iso_stored(w, row, first + i);
            squares = iso_max_abs(iso_block_dot(block, block, count, ISO_ROW_FLOOR), squares);
        }
        const float scale = *iso_scale_slot(pack, row, 0) = iso_norm_scale(squares);
        for (int col = 0; col < w->cols; col++)
            iso_int_row(pack, row)[col] = iso_packed(iso_stored(w, row, col), scale);
    }
    return ISO_OK;
}

/* A cell is one tile of a column, or for a weight the whole column. */
static iso_status repack(const iso_call *call)
{
    const iso_view *x = &call->in[0], *pack = &call->out[0];
    if (pack->x8)
        return iso_pack_x8(call, pack);
    for (int first = 0; first < iso_live(x); first += iso_cell_rows(pack))
        for (int col = 0; col < x->cols; col++) {
            const int end = ISO_MIN(first + iso_cell_rows(pack), iso_live(x));
            float squares = 0, column[ISO_BLOCK];
            for (int row = first; row < end; row += ISO_BLOCK) {
                iso_read_column(x, row / ISO_BLOCK, col, column);
                squares = iso_max_abs(iso_column_dot(column, column, ISO_COLUMN_FLOOR), squares);
            }
            const float scale = *iso_scale_slot(pack, first, col) = iso_norm_scale(squares);
            for (int row = first; row < end; row++)
                iso_int_row(pack, row)[col] = iso_packed(iso_value(x, row, col), scale);
        }
    return ISO_OK;
}

static const iso_op pack_weight_op = {ISO_OP_PACK_WEIGHT, false, pack_weight};
static const iso_op repack_op = {ISO_OP_REPACK, false, repack};

iso_tensor *iso_weight_pack(iso_graph *g, iso_tensor *weight)
{
    if (g->math == ISO_MATH_F32 || weight->type == ISO_WEIGHT_ROWS)
        return weight;
    if (!weight->row_pack) {
        weight->row_pack = iso_tensor_new(g, ISO_WEIGHT_ROWS, weight->rows, weight->cols);
        weight->row_pack->origin = weight;
        weight->row_pack->x8 = g->math == ISO_MATH_X8;
        iso_append(g, (iso_node){&pack_weight_op, .in = {weight}, .out = {weight->row_pack}});
    }
    return weight->row_pack;
}

iso_tensor *iso_column_pack(iso_graph *g, iso_tensor *rows)
{
    if (g->math == ISO_MATH_F32)
        return rows;
    if (!rows->column_pack) {
        const iso_type type = rows->type == ISO_WEIGHT_ROWS ? ISO_WEIGHT_COLUMNS : ISO_COLUMN_PACK;
        rows->column_pack = iso_tensor_along(g, type, rows, rows->cols);
        rows->column_pack->x8 = rows->x8;
        iso_append(g, (iso_node){&repack_op, .in = {rows}, .out = {rows->column_pack}});
    }
    return rows->column_pack;
}
