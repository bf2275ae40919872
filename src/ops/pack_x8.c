/* Every pack of x8. A line is a row or a column, whichever a product sums along. Unless it runs over
 * tokens, each whole 64 values of it are rotated. Each cell is then scaled by its peak. Both operands of a
 * product turn alike, so their sum needs no turning back. */
#include <stdlib.h>

#include "arith/rotation.h"
#include "base/error.h"
#include "ops/rules.h"

static void pack_line(const iso_call *call, const iso_view *pack, bool down, int index, float *line,
                      int length)
{
    for (int first = 0; pack->type != ISO_COLUMN_PACK && first + ISO_TURN <= length; first += ISO_TURN)
        iso_rotate(line + first);
    const int cell = down ? iso_cell_rows(pack) : iso_cell_cols(pack);
    for (int first = 0; first < length; first += cell) {
        const int count = ISO_MIN(cell, length - first);
        const float scale = iso_byte_scale(iso_peak(line + first, count));
        *iso_scale_slot(pack, down ? first : index, down ? index : first) = scale;
        for (int k = first; k < first + count; k++) {
            const int row = down ? k : index, col = down ? index : k;
            iso_int_row(pack, row)[col] = iso_packed_at(call, row, col, line[k], scale);
        }
    }
}

static iso_status pack_lines(const iso_call *call, const iso_view *x, const iso_view *pack)
{
    const bool down = pack->type == ISO_COLUMN_PACK || pack->type == ISO_WEIGHT_COLUMNS;
    const int lines = down ? x->cols : iso_live(x), length = down ? iso_live(x) : x->cols;
    float *line = calloc(length + 1, sizeof *line);
    if (!line)
        return iso_no_memory();
    for (int i = 0; i < lines; i++) {
        for (int k = 0; k < length; k++)
            line[k] = down ? iso_stored(x, k, i) : iso_stored(x, i, k);
        pack_line(call, pack, down, i, line, length);
    }
    free(line);
    return ISO_OK;
}

static void unpack_row(const iso_view *pack, int row, float *x)
{
    for (int col = 0; col < pack->cols; col++)
        x[col] = iso_stored(pack, row, col);
    for (int first = 0; first + ISO_TURN <= pack->cols; first += ISO_TURN)
        iso_rotate_back(x + first);
    for (int col = 0; col < pack->cols; col++)
        x[col] *= iso_scale(pack, row, col);
}

iso_status iso_pack_x8(const iso_call *call, const iso_view *pack)
{
    const iso_view *x = &call->in[0];
    if (!x->x8)
        return pack_lines(call, x, pack);
    const iso_view values = {calloc((size_t)x->rows * x->cols, sizeof(float)), x->axis, ISO_F32, x->rows,
                             x->cols};
    if (!values.data)
        return iso_no_memory();
    for (int row = 0; row < iso_live(x); row++)
        unpack_row(x, row, iso_row(&values, row));
    const iso_status status = pack_lines(call, &values, pack);
    free(values.data);
    return status;
}
