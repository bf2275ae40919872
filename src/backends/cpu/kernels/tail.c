/* The tail: a tile's addend, its f32 copy, and its row and column packs. */
#include "rounding.h"
#include "winograd.h"
#include "x8.h"

V_INLINE vec stored(vec halves, bool dithers, vec usable)
{
    return v_and(v_half_integers(dithers ? v_add_halves(halves, v_set_int(~0u)) : halves), usable);
}

V_INLINE void pack_rows(const iso_slabs *pack, area at, iso_tile_values tile, bool dithers, const noise *n)
{
    const int width = ISO_ROUND_UP(at.cols, 2 * ISO_STRIP_WORDS), block = at.col / ISO_BLOCK;
    for (int first = 0; first < at.rows; first += ISO_LANES) {
        const int count = ISO_MIN(ISO_LANES, at.rows - first);
        vec chains[ISO_LANES];
        for (int i = 0; i < ISO_LANES; i++)
            chains[i] =
                i < count ? v_block_chains(tile[first + i], tile[first + i], width, ISO_ROW_FLOOR) : v_set(1);
        const vec scales = v_norm_scale(v_sums(chains));
        float inverses[ISO_LANES];
        uint32_t usable[ISO_LANES];
        v_store(iso_slab_scale(pack, block, at.row + first), scales);
        v_store(inverses, v_inverse(scales));
        v_store(usable, v_usable(scales));
        iso_word *words = iso_slab_row(pack, block, at.row + first);
        for (int i = 0, row = first; i < count;
             i++, row++, words += ISO_BLOCK_WORDS, fetch_some(&iso_wanted, FETCH))
            for (int j = 0; j < width; j += 2 * ISO_LANES) {
                const vec inverse = v_set(inverses[i]);
                const vec a = rounded(v_load(&tile[row][j]), inverse, dithers, noise_at(n, dithers, row, j));
                const vec b = rounded(v_load(&tile[row][j + ISO_LANES]), inverse, dithers,
                                      noise_at(n, dithers, row, j + ISO_LANES));
                v_store(words + j / 2, stored(v_narrow(a, b), dithers, v_set_int(usable[i])));
            }
        if (HAS_WINOGRAD)
            find_row_excess(iso_slab_row(pack, block, at.row + first), width / 2 / ISO_STRIP_WORDS,
                            iso_slab_excess(pack, block, at.row + first));
    }
}

V_INLINE void pack_columns(const iso_panels *pack, area at, iso_tile_values tile, bool dithers,
                           const noise *n)
{
    for (int first = 0; first < at.cols; first += ISO_PANEL) {
        vec inverse[2], usable[2];
        UNROLLED (int half = 0; half < 2; half++) {
            const float *column = &tile[0][first + half * ISO_LANES];
            const vec scales = v_norm_scale(v_column_dot(column, column, ISO_TILE_STRIDE, ISO_COLUMN_FLOOR));
            v_store(pack->scales + at.row / ISO_BLOCK * pack->breadth + at.col + first + half * ISO_LANES,
                    scales);
            inverse[half] = v_inverse(scales), usable[half] = v_usable(scales);
        }
        iso_word *words = iso_panel_block(pack, at.col + first, at.row / ISO_BLOCK);
        for (int i = 0; i < ISO_BLOCK; i += 2, words += ISO_PANEL, fetch_some(&iso_wanted, i % 4 ? 0 : FETCH))
            UNROLLED (int half = 0; half < 2; half++) {
                const int j = first + half * ISO_LANES;
                const vec a =
                    rounded(v_load(&tile[i][j]), inverse[half], dithers, noise_at(n, dithers, i, j));
                const vec b =
                    rounded(v_load(&tile[i + 1][j]), inverse[half], dithers, noise_at(n, dithers, i + 1, j));
                v_store(words + half * ISO_LANES, stored(v_pair(a, b), dithers, usable[half]));
            }
        if (HAS_WINOGRAD)
            find_panel_excess(words - ISO_BLOCK_WORDS * ISO_PANEL, ISO_BLOCK_WORDS / ISO_STRIP_WORDS,
                              iso_panel_excess(pack, at.col + first, at.row / ISO_BLOCK));
    }
}

void iso_pack_rows(const iso_view *pack, area at, iso_tile_values tile, const noise *n)
{
    const iso_slabs slabs = iso_slabs_of(pack);
    if (n)
        pack_rows(&slabs, at, tile, true, n);
    else
        pack_rows(&slabs, at, tile, false, NULL);
}

void iso_pack_columns(const iso_view *pack, area at, iso_tile_values tile, const noise *n)
{
    const iso_panels panels = iso_panels_of(pack);
    if (n)
        pack_columns(&panels, at, tile, true, n);
    else
        pack_columns(&panels, at, tile, false, NULL);
}

void iso_finish(const iso_call *call, area at, iso_tile_values tile)
{
    const iso_view *addend = &call->in[ISO_ADDEND], *rows = &call->out[ISO_ROWS],
                   *columns = &call->out[ISO_COLUMNS];
    for (int i = 0; addend->type && i < at.rows; i++) {
        const float *from = iso_row(addend, at.row + i) + at.col;
        for (int j = 0; j < at.cols; j += ISO_LANES)
            v_store(&tile[i][j], v_add(v_load(&tile[i][j]), v_load_some(from + j, at.cols - j)));
    }
    if (call->out[0].type)
        iso_write_area(&call->out[0], at, tile);
    if (!rows->type && !columns->type)
        return;
    noise drawn;
    const noise *n =
        call->attrs.dither ? draw_noise(iso_dither_key(call, at.row / ISO_BLOCK), at, &drawn) : NULL;
    iso_clear_around(at, columns->type ? ISO_BLOCK : 0, tile);
    if (columns->type)
        (columns->x8 ? iso_pack_x8_columns : iso_pack_columns)(columns, at, tile, n);
    if (rows->type)
        (rows->x8 ? iso_pack_x8_rows : iso_pack_rows)(rows, at, tile, n);
}
