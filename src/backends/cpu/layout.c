#include "backends/cpu/layout.h"

static bool has_panels(iso_type type)
{
    return type == ISO_COLUMN_PACK || type == ISO_WEIGHT_ROWS || type == ISO_WEIGHT_COLUMNS;
}

size_t iso_cpu_view_bytes(const iso_view *view)
{
    if (!iso_is_packed(view->type))
        return iso_reference_bytes(view);
    if (has_panels(view->type)) {
        const iso_panels p = iso_panels_of(view);
        return (p.depth + p.scale_blocks) * p.breadth * sizeof(iso_word);
    }
    const iso_slabs s = iso_slabs_of(view);
    return s.slabs * s.rows * (s.width + 1) * sizeof(iso_word);
}

static int16_t half_of(iso_word word, int index)
{
    return (int16_t)(word >> index % 2 * 16);
}

static void export_panels(const iso_view *from, const iso_view *to)
{
    const iso_panels p = iso_panels_of(from);
    for (int row = 0; row < from->rows; row++)
        for (int col = 0; col < from->cols; col++) {
            const int free_index = from->type == ISO_WEIGHT_ROWS ? row : col, k = row + col - free_index;
            iso_int_row(to, row)[col] = half_of(*iso_panel_word(&p, free_index, k / 2), k);
            if (k % ISO_BLOCK == 0)
                *iso_scale_slot(to, row, col) =
                    p.scales[k / ISO_BLOCK % p.scale_blocks * p.breadth + free_index];
        }
}

static void export_slabs(const iso_view *from, const iso_view *to)
{
    const iso_slabs s = iso_slabs_of(from);
    const int size = iso_cell_cols(from);
    for (int row = 0; row < from->rows; row++)
        for (int slab = 0; slab < s.slabs; slab++) {
            *iso_scale_slot(to, row, slab * size) = *iso_slab_scale(&s, slab, row);
            for (int k = 0; k < ISO_MIN(size, from->cols - slab * size); k++)
                iso_int_row(to, row)[slab * size + k] = half_of(iso_slab_row(&s, slab, row)[k / 2], k);
        }
}

void iso_cpu_export(const iso_view *from, const iso_view *to)
{
    if (!iso_is_packed(from->type))
        memcpy(to->data, from->data, iso_reference_bytes(from));
    else if (has_panels(from->type))
        export_panels(from, to);
    else
        export_slabs(from, to);
}
