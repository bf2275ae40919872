/* A block of a panel of b stays in the nearest cache while all rows of a pass by it, a few at a time. */
#include "exact.h"

#include "winograd.h"

typedef enum { PLAIN, WINOGRAD, BYTES } method;

enum {
    ROUND = 4, /* words from one look at what is due to be fetched to the next */
    FEW_ROWS = 64,
};

/* One block of a, from the area's first row, and one block of a panel of b. */
typedef struct {
    const iso_word *a, *b;
    const iso_word *a_excess,
        *b_excess; /* what each row and column adds to its sums, if the method has that */
    const float *a_scales;
    const float *b_scales; /* a weight's come after the join, so they are NULL until the last block */
    size_t a_panel;        /* words from one panel, or 32 rows, to the next */
    int words;
    bool fresh;
    int wanted; /* lines of the next area that each pass fetches */
} block;

/* Fetches the next block of b evenly over the time of this one, however many rows pass by it. */
typedef struct {
    const char *at, *due;
    int step;
    const iso_word *a; /* the next block's, if it is to be fetched too */
} fetcher;

V_INLINE void fetch_due(fetcher *ahead, int rounds)
{
    ahead->due += rounds * ahead->step;
    if (STREAMED_PAGES > 1 && !ahead->a)
        for (; ahead->at < ahead->due; ahead->at += STREAMED_PAGES * LINE_BYTES)
            fetch_streamed(ahead->at);
    for (; ahead->at < ahead->due; ahead->at += LINE_BYTES)
        __builtin_prefetch(ahead->at);
}

V_INLINE void multiply_round(bool bytes, int rows, const iso_word *a, int row_step, int word_step,
                             const iso_word *b, vec sums[MICRO_ROWS][MICRO_VECS])
{
#ifdef V_HAS_SQUARES
    if (bytes && rows > 1) {
        UNROLLED (int w = 0; w < ROUND; w += 2, a += 2 * word_step, b += 2 * ISO_PANEL)
            UNROLLED (int i = 0; i < rows; i += 2) {
                const iso_word *upper = a + i * row_step, *lower = upper + row_step;
                const uint32_t square[] = {upper[0], upper[word_step], lower[0], lower[word_step]};
                v_dot_squares(sums[i], sums[i + 1], square, v_load(b), v_load(b + ISO_PANEL));
            }
        return;
    }
#endif
    UNROLLED (int w = 0; w < ROUND; w++, a += word_step, b += ISO_PANEL) {
        if (!bytes)
            v_multiply_step(true, rows, MICRO_VECS, a, row_step, b, sums);
        vec across[MICRO_VECS];
        UNROLLED (int j = 0; j < MICRO_VECS; j++)
            across[j] = v_load(b + j * ISO_LANES);
        UNROLLED (int i = 0; i < bytes * rows; i++)
            UNROLLED (int j = 0; j < MICRO_VECS; j++)
                sums[i][j] = v_dot_bytes(sums[i][j], v_set_int(a[i * row_step]), across[j]);
    }
}

/* A weight's scales, or NULL, come after the join, and a column pack's go into it. */
V_INLINE void join_sums(bool columns, int rows, int vecs, vec sums[][MICRO_VECS], const float *a_scales,
                        const float *b_scales, bool fresh, float *c)
{
    static const float zeros[MICRO_ROWS * ISO_TILE_STRIDE];
    const float *before = fresh ? zeros : c;
    UNROLLED (int i = 0; i < rows; i++)
        UNROLLED (int j = 0; j < vecs; j++) {
            const vec scale =
                columns ? v_mul(v_set(a_scales[i]), v_load(b_scales + j * ISO_LANES)) : v_set(a_scales[i]);
            const int at = i * ISO_TILE_STRIDE + j * ISO_LANES;
            v_store(c + at, v_fma(v_from_int(sums[i][j]), scale, v_load(before + at)));
        }
    if (columns || !b_scales)
        return;
    UNROLLED (int i = 0; i < rows; i++, c += ISO_TILE_STRIDE)
        UNROLLED (int j = 0; j < vecs * ISO_LANES; j += ISO_LANES)
            v_store(c + j, v_mul(v_load(c + j), v_load(b_scales + j)));
}

V_INLINE void join_micro(method how, bool columns, int rows, const block *k, int row, int col, fetcher *ahead,
                         float *c)
{
    const int row_step = columns ? 1 : how == BYTES ? ISO_X8_BLOCK_WORDS : ISO_BLOCK_WORDS;
    const int word_step = columns ? ISO_PANEL : 1, stride = how == WINOGRAD ? ISO_STRIP_WORDS : ROUND;
    const iso_word *a =
        k->a + (columns ? row / ISO_PANEL * k->a_panel + row % ISO_PANEL : (size_t)row * row_step);
    const iso_word *b = k->b + col, *end = b + k->words * ISO_PANEL;
    vec sums[MICRO_ROWS][MICRO_VECS];
    UNROLLED (int j = 0; j < MICRO_VECS; j++) {
        const vec start =
            how == WINOGRAD ? v_sub_int(v_zero(), v_load(k->b_excess + col + j * ISO_LANES)) : v_zero();
        UNROLLED (int i = 0; i < rows; i++)
            sums[i][j] = how == PLAIN ? start : v_sub_int(start, v_set_int(k->a_excess[row + i]));
    }
    do {
        fetch_due(ahead, stride / ROUND);
        if (how == WINOGRAD)
            multiply_strip(a, row_step, word_step, b, sums);
        else
            multiply_round(how == BYTES, rows, a, row_step, word_step, b, sums);
        a += stride * word_step, b += stride * ISO_PANEL;
    } while (b < end);
#ifdef V_HAS_SQUARES
    UNROLLED (int i = 0; i < (how == BYTES) * rows - 1; i += 2)
        v_part_squares(sums[i], sums[i + 1]);
#endif
    join_sums(columns, rows, MICRO_VECS, sums, k->a_scales + row, k->b_scales ? k->b_scales + col : NULL,
              k->fresh, c + row * ISO_TILE_STRIDE + col);
}

V_INLINE void join_panel(method how, bool columns, const block *k, int rows, fetcher ahead, float *c)
{
    enum { A_WORDS = MICRO_ROWS * MICRO_VECS * ISO_LANES / 2 };
    const method rest = how == BYTES ? BYTES : PLAIN; /* for the last few rows */
    for (int row = 0; row < rows; row += MICRO_ROWS)
        ROLLED (int col = 0; col < ISO_PANEL; col += MICRO_VECS * ISO_LANES) {
            if (ahead.a) {
                fetch_lines(ahead.a, how == BYTES ? A_WORDS / 2 : A_WORDS, false);
                ahead.a += how == BYTES ? A_WORDS / 2 : A_WORDS;
            }
            if (columns || rows - row > MICRO_ROWS / 2)
                join_micro(how, columns, MICRO_ROWS, k, row, col, &ahead, c);
            else if (rows - row > 2)
                join_micro(rest, false, MICRO_ROWS / 2, k, row, col, &ahead, c);
            else if (how != BYTES || rows - row == 2)
                join_micro(rest, false, 2, k, row, col, &ahead, c);
            else
                join_micro(rest, false, 1, k, row, col, &ahead, c);
            fetch_some(&iso_wanted, k->wanted);
        }
}

static void join_panel_by(method how, bool columns, const block *k, int rows, const fetcher *ahead, float *c)
{
    UNROLLED (int variant = 0; variant < 2 * (BYTES + 1); variant++)
        if (variant == 2 * (int)how + columns && (HAS_WINOGRAD || how != WINOGRAD))
            join_panel(variant / 2, variant % 2, k, rows, *ahead, c);
}

/* The first operand, whichever its layout. */
typedef struct {
    bool columns;
    iso_slabs slabs;
    iso_panels panels;
} operand;

V_INLINE block block_of(const operand *a, int row, int n)
{
    if (a->columns)
        return (block){.a = iso_panel_block(&a->panels, row, n),
                       .a_excess = iso_panel_excess(&a->panels, row, n),
                       .a_scales = a->panels.scales + n * a->panels.breadth + row,
                       .a_panel = a->panels.panel_words};
    return (block){.a = iso_slab_row(&a->slabs, n, row),
                   .a_excess = iso_slab_excess(&a->slabs, n, row),
                   .a_scales = iso_slab_scale(&a->slabs, n, row),
                   .a_panel = (size_t)ISO_PANEL * a->slabs.width};
}

/* One row multiplies narrow weights as they are widened, in registers. */
static void join_one_row(const iso_slabs *a, const iso_panels *b, area at, int first, int end, bool fresh,
                         float *c)
{
    for (int col = 0; col < at.cols; col += ISO_PANEL)
        for (int n = first; n < end; n++) {
            vec parts[2];
            iso_multiply_narrow(b, at.col + col, n, iso_slab_row(a, n, at.row), parts);
            UNROLLED (int half = 0, j = col; half < 2; half++, j += ISO_LANES)
                join_sums(false, 1, 1, (vec[][MICRO_VECS]){{parts[half]}}, iso_slab_scale(a, n, at.row),
                          n + 1 == end ? b->scales + at.col + j : NULL, fresh && n == first, c + j);
        }
}

static method method_for(const iso_cpu *cpu, const iso_view *a, int rows, int words)
{
    if (a->x8)
        return BYTES;
    return HAS_WINOGRAD && cpu->winograd && rows > MICRO_ROWS && words >= ISO_STRIP_WORDS ? WINOGRAD : PLAIN;
}

/* With few rows, b's memory is what matters. Each panel is then read from end to end, and fetched two blocks
 * ahead. With many, a block of a serves a sweep of all the area's panels, and after the last block comes,
 * most often, the first of the next area along. */
V_INLINE fetcher fetcher_for(const operand *a, const iso_panels *b, area at, int sweep, int col, int n,
                             int step)
{
    const int panel = at.col + col, next = n + 1 < (int)b->blocks ? n + 1 : 0;
    if (at.rows <= FEW_ROWS && !a->columns) {
        const char *ahead = (const char *)iso_panel_block(b, panel, n + 2);
        return (fetcher){ahead, ahead, step};
    }
    const int beside = panel + sweep < (int)b->breadth ? panel + sweep : col;
    const char *ahead = (const char *)iso_panel_block(b, next ? panel : beside, next);
    const block k = block_of(a, at.row, next);
    return (fetcher){ahead, ahead, step, k.a + col / ISO_PANEL * k.a_panel};
}

void iso_join_blocks(const iso_cpu *cpu, const iso_view *a, const iso_view *b, area at, int first, int end,
                     bool fresh, iso_tile_values tile)
{
    const bool columns = a->type == ISO_COLUMN_PACK;
    const operand left = {columns, columns ? (iso_slabs){0} : iso_slabs_of(a),
                          columns ? iso_panels_of(a) : (iso_panels){0}};
    const iso_panels right = iso_panels_of(b);
    if (right.narrow && at.rows == 1) {
        join_one_row(&left.slabs, &right, at, first, end, fresh, tile[0]);
        return;
    }
    /* Only a very short sum, such as an adapter's, has fewer words than a strip. */
    const bool is_short = !columns && !a->x8 && a->cols < ISO_BLOCK / 2;
    const int most_words = is_short ? ISO_CEIL_DIV(a->cols, 2 * ROUND) * ROUND : ISO_BLOCK_WORDS;
    const method how = method_for(cpu, a, at.rows, most_words);
    const int sweep = at.rows <= FEW_ROWS ? ISO_PANEL : ISO_ROUND_UP(at.cols, ISO_PANEL);
    const int passes = ISO_CEIL_DIV(at.rows, MICRO_ROWS) * (ISO_PANEL / ISO_LANES / MICRO_VECS);
    const int step = ISO_CEIL_DIV((int)(right.panel_words * sizeof(iso_word) * ROUND / right.depth), passes);
    iso_word excess[ISO_PANEL];
    wide_block wide;
    for (int start = 0; start < at.cols; start += sweep)
        for (int n = first; n < end; n++) {
            block k = block_of(&left, at.row, n);
            k.words = ISO_MIN(most_words, iso_block_words(&right, n)), k.fresh = fresh && n == first;
            /* Anything fetched earlier would have left the cache again. */
            k.wanted = n + 4 >= (int)right.blocks ? MICRO_ROWS * MICRO_VECS / (1 + a->x8) : 0;
            const float *scales = right.scales + (columns ? n * right.breadth : 0);
            for (int col = start, panel = at.col + col; col < start + sweep;
                 col += ISO_PANEL, panel += ISO_PANEL) {
                k.b = iso_read_block(&right, panel, n, 0, ISO_ROUND_UP(k.words, ISO_LANES), wide);
                k.b_scales = columns || n + 1 == end ? scales + panel : NULL;
                k.b_excess = columns ? iso_panel_excess(&right, panel, n) : excess;
                if (how == WINOGRAD && !columns)
                    find_panel_excess(k.b, k.words / ISO_STRIP_WORDS, excess);
                const fetcher ahead = fetcher_for(&left, &right, at, sweep, col, n, step);
                join_panel_by(how, columns, &k, at.rows, &ahead, &tile[0][col]);
            }
        }
}
