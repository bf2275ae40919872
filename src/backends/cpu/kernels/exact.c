/* Because integer sums are exact, they can be rearranged freely. Winograd's identity,
 *
 *     a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1,
 *
 * trades a multiplication for two additions, and its last two terms are shared by a whole row or column.
 * Applied to about two words in three, it keeps a core's adders and multipliers equally busy. */
#include "exact.h"

/* In each strip, word w pairs with word w + 16 while w < PAIRS. */
enum { PARTNER = ISO_STRIP_WORDS / 2, PAIRS = 11, LINE_WORDS = 16 };

/* One block of both operands, from the area's corner. */
typedef struct {
    const iso_word *a, *b; /* b as it is stored */
    const float *a_scales, *b_scales;
    size_t a_panel; /* words from one panel, or 32 rows, to the next */
    int index, strips;
    int strip_words; /* fewer than a strip's only in a very short sum, such as an adapter's */
    bool fresh;
    bool late; /* what is fetched for the next area from now on is still in the cache by then */
} block;

typedef struct {
    int32_t rows[ISO_BLOCK], cols[ISO_PANEL]; /* minus the shared terms */
} corrections;

V_INLINE void winograd_step(const iso_word *a, int row_step, int word_step, const iso_word *b,
                            vec sums[MICRO_ROWS][MICRO_VECS])
{
    vec b0[MICRO_VECS], b1[MICRO_VECS];
    UNROLLED (int j = 0; j < MICRO_VECS; j++)
        b0[j] = v_load(b + j * ISO_LANES), b1[j] = v_load(b + PARTNER * ISO_PANEL + j * ISO_LANES);
    UNROLLED (int i = 0; i < MICRO_ROWS; i++) {
        const vec a0 = v_set_int(a[i * row_step]), a1 = v_set_int(a[i * row_step + PARTNER * word_step]);
        UNROLLED (int j = 0; j < MICRO_VECS; j++)
            sums[i][j] = v_dot(sums[i][j], v_add_halves(a0, b1[j]), v_add_halves(a1, b0[j]));
    }
}

/* Memory that the next block needs, fetched a little in each round of this one. */
typedef struct {
    const iso_word *a, *b;
} fetcher;

V_INLINE void join_micro(bool columns, const corrections *fix, const block *k, const iso_word *b, int row,
                         int col, fetcher ahead, iso_tile_values tile)
{
    const int row_step = columns ? 1 : ISO_BLOCK_WORDS, word_step = columns ? ISO_PANEL : 1;
    const iso_word *a =
        k->a + (columns ? row / ISO_PANEL * k->a_panel + row % ISO_PANEL : (size_t)row * row_step);
    const int words = k->strip_words;
    vec sums[MICRO_ROWS][MICRO_VECS];
    UNROLLED (int i = 0; i < MICRO_ROWS; i++)
        UNROLLED (int j = 0; j < MICRO_VECS; j++)
            sums[i][j] = fix ? v_add_int(v_set_int(fix->rows[row + i]),
                                         v_load(&fix->cols[col % ISO_PANEL + j * ISO_LANES]))
                             : v_zero();
    for (int strip = 0; strip < k->strips;
         strip++, a += ISO_STRIP_WORDS * word_step, b += ISO_STRIP_WORDS * ISO_PANEL) {
        for (int line = 0; line < MICRO_ROWS * MICRO_VECS / 4;
             line++, ahead.a += LINE_WORDS, ahead.b += LINE_WORDS) {
            __builtin_prefetch(ahead.a, 0, 2);
            __builtin_prefetch(ahead.b, 0, 2);
        }
        if (!fix) {
            TWICE_UNROLLED (int w = 0; w < words; w++)
                v_multiply_step(true, MICRO_ROWS, MICRO_VECS, a + w * word_step, row_step, b + w * ISO_PANEL,
                                sums);
            continue;
        }
        ROLLED (int w = 0; w < PARTNER - PAIRS; w++)
            UNROLLED (int half = 0; half < 2; half++) {
                const int paired = w + half * (PARTNER - PAIRS), plain = PAIRS + w + half * PARTNER;
                winograd_step(a + paired * word_step, row_step, word_step, b + paired * ISO_PANEL, sums);
                v_multiply_step(true, MICRO_ROWS, MICRO_VECS, a + plain * word_step, row_step,
                                b + plain * ISO_PANEL, sums);
            }
        winograd_step(a + (PAIRS - 1) * word_step, row_step, word_step, b + (PAIRS - 1) * ISO_PANEL, sums);
    }
    const float *a_scales = k->a_scales + row, *b_scales = k->b_scales;
    const bool fresh = k->fresh;
    UNROLLED (int i = 0; i < MICRO_ROWS; i++)
        UNROLLED (int j = 0; j < MICRO_VECS; j++)
            v_join(columns, sums[i][j], a_scales[i], b_scales, col + j * ISO_LANES, fresh, tile[row + i]);
}

static void correct_panels(const iso_word *words, size_t panel_step, int count, int strips, int32_t *fix)
{
    for (int first = 0; first < count; first += ISO_PANEL, words += panel_step) {
        vec sums[2][2] = {{v_zero(), v_zero()}, {v_zero(), v_zero()}};
        for (int strip = 0; strip < strips; strip++)
            UNROLLED (int w = 0; w < PAIRS; w++)
                UNROLLED (int j = 0; j < 2; j++) {
                    const iso_word *at = words + (strip * ISO_STRIP_WORDS + w) * ISO_PANEL + j * ISO_LANES;
                    sums[j][w % 2] = v_dot(sums[j][w % 2], v_load(at), v_load(at + PARTNER * ISO_PANEL));
                }
        UNROLLED (int j = 0; j < 2; j++)
            v_store(fix + first + j * ISO_LANES, v_sub_int(v_sub_int(v_zero(), sums[j][0]), sums[j][1]));
    }
}

static void correct_rows(const iso_word *words, int count, int strips, int32_t *fix)
{
    for (int first = 0; first < count; first += ISO_LANES) {
        vec sums[ISO_LANES], total = v_zero();
        UNROLLED (int i = 0; i < ISO_LANES; i++, words += ISO_BLOCK_WORDS) {
            sums[i] = v_dot(v_zero(), v_load(words), v_load(words + PARTNER));
            if (strips > 1)
                sums[i] = v_dot(sums[i], v_load(words + ISO_STRIP_WORDS),
                                v_load(words + ISO_STRIP_WORDS + PARTNER));
        }
        v_transpose(sums);
        UNROLLED (int w = 0; w < PAIRS; w++)
            total = v_sub_int(total, sums[w]);
        v_store(fix + first, total);
    }
}

/* Each panel of b stays in the nearest cache while all rows of a pass by it. */
V_INLINE void join_block(bool columns, bool winograd, const block *k, const block *next, const iso_panels *b,
                         area at, iso_tile_values tile)
{
    corrections fix;
    if (winograd && columns)
        correct_panels(k->a, k->a_panel, at.rows, k->strips, fix.rows);
    else if (winograd)
        correct_rows(k->a, at.rows, k->strips, fix.rows);
    for (int panel = 0, first = 0; first < at.cols; panel++, first += ISO_PANEL) {
        wide_block wide;
        const iso_word *words = iso_read_block(b, at.col + first, k->index, 0,
                                               k->strips * ISO_ROUND_UP(k->strip_words, ISO_LANES), wide);
        if (winograd)
            correct_panels(words, 0, ISO_PANEL, k->strips, fix.cols);
        fetcher ahead = {next->a + panel * next->a_panel, next->b + panel * b->panel_words};
        for (int col = first; col < ISO_MIN(at.cols, first + ISO_PANEL); col += MICRO_VECS * ISO_LANES)
            for (int row = 0; row < at.rows; row += MICRO_ROWS) {
                join_micro(columns, winograd ? &fix : NULL, k, words + col - first, row, col, ahead, tile);
                fetch_some(&iso_wanted, k->late ? MICRO_ROWS * MICRO_VECS : 0);
                ahead.a += MICRO_ROWS * MICRO_VECS * LINE_WORDS / 2;
                ahead.b += MICRO_ROWS * MICRO_VECS * LINE_WORDS / 2;
            }
    }
}

static block block_of(const iso_view *a, const iso_panels *b, area at, int n)
{
    block k = {
        .b = iso_panel_block(b, at.col, n), .index = n, .strips = iso_block_words(b, n) / ISO_STRIP_WORDS};
    if (a->type == ISO_ROW_PACK) {
        const iso_slabs slabs = iso_slabs_of(a);
        k.a = iso_slab_row(&slabs, n, at.row);
        k.a_scales = iso_slab_scale(&slabs, n, at.row);
        k.a_panel = (size_t)ISO_PANEL * ISO_BLOCK_WORDS;
    } else {
        const iso_panels panels = iso_panels_of(a);
        k.a = iso_panel_block(&panels, at.row, n);
        k.a_scales = panels.scales + n * panels.breadth + at.row;
        k.a_panel = panels.panel_words;
        k.b_scales = b->scales + n * b->breadth + at.col;
    }
    return k;
}

/* With few rows the weights' memory is all that matters, so each panel is read from end to end. */
static void join_few_rows(const iso_view *a, const iso_panels *b, area at, int first, int end, bool fresh,
                          iso_tile_values tile)
{
    const iso_slabs slabs = iso_slabs_of(a);
    for (int col = 0; col < at.cols; col += ISO_PANEL)
        for (int n = first; n < end; n++)
            for (int row = 0; row < at.rows; row++) {
                vec parts[2];
                iso_multiply_narrow(b, at.col + col, n, iso_slab_row(&slabs, n, at.row + row), parts);
                const vec scale = v_set(*iso_slab_scale(&slabs, n, at.row + row));
                UNROLLED (int half = 0; half < 2; half++) {
                    const int j = col + half * ISO_LANES;
                    const vec joined =
                        v_fma(parts[half], scale, fresh && n == first ? v_zero() : v_load(&tile[row][j]));
                    v_store(&tile[row][j],
                            n + 1 == end ? v_mul(joined, v_load(b->scales + at.col + j)) : joined);
                }
            }
}

void iso_join_blocks(const iso_cpu *cpu, const iso_view *a, const iso_view *b, area at, int first, int end,
                     bool fresh, iso_tile_values tile)
{
    const iso_panels panels = iso_panels_of(b);
    const bool columns = a->type == ISO_COLUMN_PACK;
    if (panels.narrow && at.rows < 4) {
        join_few_rows(a, &panels, at, first, end, fresh, tile);
        return;
    }
    const int strip_words = columns ? ISO_STRIP_WORDS : ISO_MIN(ISO_STRIP_WORDS, ISO_CEIL_DIV(a->cols, 2));
    const bool winograd =
        MICRO_VECS > 1 && cpu->winograd && at.rows >= ISO_LANES && strip_words == ISO_STRIP_WORDS;
    for (int n = first; n < end; n++) {
        block k = block_of(a, &panels, at, n);
        k.fresh = fresh && n == first;
        k.strip_words = strip_words;
        k.late = n + 4 >= (int)panels.blocks;
        if (!columns && n + 1 == end)
            k.b_scales = panels.scales + at.col;
        /* After the last block comes, most often, the first of the next area along. */
        const area beside = {at.row, at.col + at.cols < (int)panels.breadth ? at.col + at.cols : 0};
        const block next =
            n + 1 < (int)panels.blocks ? block_of(a, &panels, at, n + 1) : block_of(a, &panels, beside, 0);
        if (winograd && columns)
            join_block(true, true, &k, &next, &panels, at, tile);
        else if (winograd)
            join_block(false, true, &k, &next, &panels, at, tile);
        else if (columns)
            join_block(true, false, &k, &next, &panels, at, tile);
        else
            join_block(false, false, &k, &next, &panels, at, tile);
    }
}
