/* Copies packs into the reference layout. */
#include "arith/rotation.h"
#include "shared.h"

/* Value number `index` of a line whose words are `step` apart. */
static int16_t integer_at(const iso_view *pack, const iso_word *words, int step, int index)
{
    if (!pack->x8)
        return (int16_t)(words[index / 2 * step] >> index % 2 * 16);
    const iso_word word = words[(index / ISO_TURN * ISO_LANES + index % ISO_LANES) * step];
    return (int16_t)((int32_t)(word << (24 - index % ISO_TURN / ISO_LANES * 8)) >> 24);
}

static void export_panels(const iso_view *from, const iso_view *to)
{
    const iso_panels p = iso_panels_of(from);
    const bool along = from->type == ISO_WEIGHT_ROWS;
    const int breadth = along ? from->rows : from->cols, depth = along ? from->cols : from->rows;
    for (int panel = 0; panel < breadth; panel += ISO_PANEL)
        for (int n = 0; n < (int)p.blocks; n++) {
            wide_block wide;
            const iso_word *words = iso_read_block(&p, panel, n, 0, iso_block_words(&p, n), wide);
            for (int i = panel; i < ISO_MIN(breadth, panel + ISO_PANEL); i++)
                for (int j = 0, k = n * ISO_BLOCK; j < ISO_BLOCK && k < depth; j++, k++) {
                    const int row = along ? i : k, col = along ? k : i;
                    iso_int_row(to, row)[col] = integer_at(from, words + i - panel, ISO_PANEL, j);
                    if (j == 0)
                        *iso_scale_slot(to, row, col) = p.scales[n % p.scale_blocks * p.breadth + i];
                }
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
                iso_int_row(to, row)[slab * size + k] = integer_at(from, iso_slab_row(&s, slab, row), 1, k);
        }
}

void iso_export(const iso_view *from, const iso_view *to)
{
    if (!iso_is_packed(from->type))
        memcpy(to->data, from->data, iso_reference_bytes(from));
    else if (iso_has_panels(from->type))
        export_panels(from, to);
    else
        export_slabs(from, to);
}
