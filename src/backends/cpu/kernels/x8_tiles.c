/* Between tiles and the x8 packs of activations and gradients. */
#include "rounding.h"
#include "x8.h"

/* The words of four vectors from [row][col] on, which lie along that row or else 16 rows apart. */
V_INLINE vec words_at(iso_tile_values tile, int row, int col, bool along, vec inverse, bool dithers,
                      const noise *n)
{
    vec x[TURN_VECS];
    UNROLLED (int m = 0; m < TURN_VECS; m++) {
        const int i = row + !along * m * ISO_LANES, j = col + along * m * ISO_LANES;
        x[m] = rounded(v_load(&tile[i][j]), inverse, dithers, noise_at(n, dithers, i, j));
    }
    return v_quad(x, dithers ? -1 : 0);
}

static vec turn_rows(float (*rows)[ISO_TILE_STRIDE], int count, int cols)
{
    vec peaks[ISO_LANES];
    for (int i = 0; i < ISO_LANES; i++) {
        vec peak = v_zero(), x[TURN_VECS];
        for (int j = 0; i < count && j < cols; j += ISO_TURN) {
            UNROLLED (int m = 0; m < TURN_VECS; m++)
                x[m] = v_load(&rows[i][j + m * ISO_LANES]);
            peak = v_store_turned(&rows[i][j], x, j + ISO_TURN <= cols, peak);
        }
        peaks[i] = peak;
    }
    return v_largest(peaks, true);
}

V_INLINE void pack_rows(const iso_slabs *pack, area at, iso_tile_values tile, bool dithers, const noise *n)
{
    const int block = at.col / ISO_BLOCK;
    for (int first = 0; first < at.rows; first += ISO_LANES) {
        const int count = ISO_MIN(ISO_LANES, at.rows - first);
        const vec scales = v_byte_scale(turn_rows(tile + first, count, at.cols));
        float inverses[ISO_LANES];
        uint32_t usable[ISO_LANES];
        v_store(iso_slab_scale(pack, block, at.row + first), scales);
        v_store(inverses, v_inverse(scales));
        v_store(usable, v_usable(scales));
        iso_word *to = iso_slab_row(pack, block, at.row + first);
        vec excesses[ISO_LANES];
        for (int i = 0; i < ISO_LANES; i++, to += ISO_X8_BLOCK_WORDS) {
            vec excess = v_zero();
            for (int j = 0; i < count && j < at.cols; j += ISO_TURN) {
                const vec words = v_and(words_at(tile, first + i, j, true, v_set(inverses[i]), dithers, n),
                                        v_set_int(usable[i]));
                v_store(to + j / TURN_VECS, words);
                excess = v_dot_bytes(excess, words, v_zero());
            }
            excesses[i] = excess;
            fetch_some(&iso_wanted, FETCH);
        }
        v_store(iso_slab_excess(pack, block, at.row + first), v_int_sums(excesses));
    }
}

V_INLINE void pack_columns(const iso_panels *pack, area at, iso_tile_values tile, bool dithers,
                           const noise *n)
{
    const int block = at.row / ISO_BLOCK;
    for (int j = 0; j < ISO_ROUND_UP(at.cols, ISO_PANEL); j += ISO_LANES) {
        vec peaks[2] = {v_zero(), v_zero()}, excess = v_zero();
        for (int i = 0; i < ISO_BLOCK; i += 8)
            UNROLLED (int k = 0; k < 8; k++)
                peaks[k % 2] = v_max_abs(v_load(&tile[i + k][j]), peaks[k % 2]);
        const vec scales = v_byte_scale(v_max_unsigned(peaks[0], peaks[1]));
        const vec inverse = v_inverse(scales), usable = v_usable(scales);
        iso_word *to = iso_panel_block(pack, at.col + j, block) + j % ISO_PANEL;
        for (int w = 0; w < ISO_X8_BLOCK_WORDS;
             w++, to += ISO_PANEL, fetch_some(&iso_wanted, w % 2 ? 0 : FETCH)) {
            const int row = w / ISO_LANES * ISO_TURN + w % ISO_LANES;
            const vec words = v_and(words_at(tile, row, j, false, inverse, dithers, n), usable);
            v_store(to, words);
            excess = v_dot_bytes(excess, words, v_zero());
        }
        v_store(pack->scales + block * pack->breadth + at.col + j, scales);
        v_store(iso_panel_excess(pack, at.col + j, block), excess);
    }
}

void iso_pack_x8_rows(const iso_view *pack, area at, iso_tile_values tile, const noise *n)
{
    const iso_slabs slabs = iso_slabs_of(pack);
    if (n)
        pack_rows(&slabs, at, tile, true, n);
    else
        pack_rows(&slabs, at, tile, false, NULL);
}

void iso_pack_x8_columns(const iso_view *pack, area at, iso_tile_values tile, const noise *n)
{
    const iso_panels panels = iso_panels_of(pack);
    if (n)
        pack_columns(&panels, at, tile, true, n);
    else
        pack_columns(&panels, at, tile, false, NULL);
}

void iso_read_x8_area(const iso_view *pack, area at, iso_tile_values tile)
{
    const iso_slabs slabs = iso_slabs_of(pack);
    for (int i = 0; i < at.rows; i++, fetch_some(&iso_wanted, FETCH)) {
        const iso_word *words = iso_slab_row(&slabs, at.col / ISO_BLOCK, at.row + i);
        const vec scale = v_set(*iso_slab_scale(&slabs, at.col / ISO_BLOCK, at.row + i));
        for (int j = 0; j < at.cols; j += ISO_TURN) {
            vec x[TURN_VECS];
            v_unquad(v_load(words + j / TURN_VECS), x);
            if (j + ISO_TURN <= at.cols) {
                v_butterflies(x);
                UNROLLED (int m = 0; m < TURN_VECS; m++)
                    x[m] = v_mul(x[m], v_turn_factors(m));
            }
            UNROLLED (int m = 0; m < TURN_VECS; m++)
                v_store(&tile[i][j + m * ISO_LANES], v_mul(x[m], scale));
        }
    }
}
