/* Exact products of x8 packs. Each panel of b is read from end to end, which is all that matters with few
 * rows, and all rows of a pass by each block of it while that is in the nearest cache. */
#include "exact.h"
#include "x8.h"

enum { ROUND = 4 /* words between one look at what is due to be fetched and the next */ };

/* One block of a, from the area's first row, and one block of a panel of b. */
typedef struct {
    const iso_word *a, *a_excess, *b;
    const float *a_scales;
    const float *b_scales; /* a weight's are NULL until its last block */
    size_t a_panel;
    int words;
    bool fresh;
} block;

/* Fetches b evenly over the time of its block's products, however many rows they have. */
typedef struct {
    const char *at, *due;
    int step;
} fetcher;

V_INLINE void join_micro(bool columns, int rows, const block *k, int row, int col, fetcher *ahead, float *c)
{
    const int row_step = columns ? 1 : ISO_X8_BLOCK_WORDS, word_step = columns ? ISO_PANEL : 1;
    const iso_word *a =
        k->a + (columns ? row / ISO_PANEL * k->a_panel + row % ISO_PANEL : (size_t)row * row_step);
    const iso_word *b = k->b + col, *end = b + k->words * ISO_PANEL;
    vec sums[MICRO_ROWS][MICRO_VECS];
    UNROLLED (int i = 0; i < rows; i++)
        UNROLLED (int j = 0; j < MICRO_VECS; j++)
            sums[i][j] = v_sub_int(v_zero(), v_set_int(k->a_excess[row + i]));
    do {
        for (ahead->due += ahead->step; ahead->at < ahead->due; ahead->at += LINE_BYTES)
            __builtin_prefetch(ahead->at);
        UNROLLED (int w = 0; w < ROUND; w++, a += word_step, b += ISO_PANEL) {
            vec across[MICRO_VECS];
            UNROLLED (int j = 0; j < MICRO_VECS; j++)
                across[j] = v_load(b + j * ISO_LANES);
            UNROLLED (int i = 0; i < rows; i++)
                UNROLLED (int j = 0; j < MICRO_VECS; j++)
                    sums[i][j] = v_dot_bytes(sums[i][j], v_set_int(a[i * row_step]), across[j]);
        }
    } while (b < end);
    const float *a_scales = k->a_scales + row, *b_scales = k->b_scales;
    const bool fresh = k->fresh;
    UNROLLED (int i = 0; i < rows; i++)
        UNROLLED (int j = 0; j < MICRO_VECS; j++)
            v_join(columns, sums[i][j], a_scales[i], b_scales, col + j * ISO_LANES, fresh,
                   c + (row + i) * ISO_TILE_STRIDE);
}

V_INLINE void join_panel(bool columns, const block *k, int rows, fetcher *ahead, float *c)
{
    for (int col = 0; col < ISO_PANEL; col += MICRO_VECS * ISO_LANES)
        for (int row = 0; row < rows; row += MICRO_ROWS)
            if (columns || rows - row > MICRO_ROWS / 2)
                join_micro(columns, MICRO_ROWS, k, row, col, ahead, c), fetch_some(&iso_wanted, 4);
            else if (rows - row > 1)
                join_micro(false, MICRO_ROWS / 2, k, row, col, ahead, c);
            else
                join_micro(false, 1, k, row, col, ahead, c);
}

void iso_join_x8_blocks(const iso_view *a, const iso_view *b, area at, int first, int end, bool fresh,
                        iso_tile_values tile)
{
    const bool columns = a->type == ISO_COLUMN_PACK;
    const iso_panels panels = iso_panels_of(b), a_panels = columns ? iso_panels_of(a) : panels;
    const iso_slabs slabs = iso_slabs_of(a);
    const int passes = ISO_CEIL_DIV(at.rows, MICRO_ROWS) * (ISO_PANEL / ISO_LANES / MICRO_VECS);
    for (int col = 0; col < at.cols; col += ISO_PANEL)
        for (int n = first; n < end; n++) {
            block k = {.b = iso_panel_block(&panels, at.col + col, n),
                       .words = iso_block_words(&panels, n),
                       .fresh = fresh && n == first};
            const char *next = (const char *)(k.b + AHEAD);
            if (columns && n + 1 == end)
                next = (const char *)iso_panel_block(&panels, at.col + col + ISO_PANEL, first);
            fetcher ahead = {next, next, ISO_CEIL_DIV(ROUND * ISO_PANEL * (int)sizeof(iso_word), passes)};
            if (columns) {
                k.a = iso_panel_block(&a_panels, at.row, n), k.a_panel = a_panels.panel_words;
                k.a_scales = a_panels.scales + n * a_panels.breadth + at.row;
                k.a_excess = iso_panel_excess(&a_panels, at.row, n);
                k.b_scales = panels.scales + n * panels.breadth + at.col + col;
                join_panel(true, &k, at.rows, &ahead, &tile[0][col]);
            } else {
                k.a = iso_slab_row(&slabs, n, at.row);
                k.a_scales = iso_slab_scale(&slabs, n, at.row),
                k.a_excess = iso_slab_excess(&slabs, n, at.row);
                k.b_scales = n + 1 == end ? panels.scales + at.col + col : NULL;
                join_panel(false, &k, at.rows, &ahead, &tile[0][col]);
            }
        }
}
