/* Sharing a matrix out among the threads, and moving its areas to and from their tiles. */
#include "shared.h"

enum { MOST_FETCHED_BYTES = 1 << 18 };

typedef struct {
    const iso_call *call;
    const iso_cpu *cpu;
    tile_kernel *run;
    int rows, cols, height, width;
    int own_cols;          /* all, or those of this turn of a shared product */
    int first_tiled_input; /* products and look-ups reach their first two in other ways */
    bool crosses;          /* there is one tile of rows, so every thread of a product reads all of a pack */
} tiling;

fetch_list *iso_wanted_list(void)
{
    static _Thread_local fetch_list list;
    return &list;
}

static int own_cols(const iso_share *share, int cols)
{
    if (!share)
        return cols;
    const int hosts = cols / share->period * share->split + ISO_MIN(cols % share->period, share->split);
    return share->helpers_turn ? cols - hosts : hosts;
}

/* From a place among the own columns to the matrix's column. */
static int column_of(const iso_share *share, int own)
{
    if (!share)
        return own;
    return share->helpers_turn ? iso_shared_row(share, own)
                               : own / share->split * share->period + own % share->split;
}

static int area_count(const tiling *t)
{
    return ISO_CEIL_DIV(t->rows, t->height) * ISO_CEIL_DIV(t->own_cols, t->width);
}

static area area_of(const tiling *t, int task)
{
    const int across = ISO_CEIL_DIV(t->own_cols, t->width), row = task / across * t->height,
              col = column_of(t->cpu->share, task % across * t->width);
    return (area){row, col, ISO_MIN(t->height, t->rows - row), ISO_MIN(t->width, t->cols - col)};
}

/* Nothing this large is still in a cache when it is next read. */
static bool is_streamed(const iso_view *view)
{
    return (size_t)view->rows * view->cols > 1 << 22 && view->cols % ISO_LANES == 0;
}

static void want(stripe s)
{
    if (iso_wanted.count < MOST_STRIPES)
        iso_wanted.stripes[iso_wanted.count++] = s;
}

static void want_area(const iso_view *view, area at, bool writes)
{
    enum { RUN_LINES = 8, RUN_BYTES = RUN_LINES * LINE_BYTES };
    if (view->type == ISO_F32 && !(writes && is_streamed(view))) {
        want((stripe){(const char *)(iso_row(view, at.row) + at.col), view->cols * sizeof(float), at.rows,
                      ISO_CEIL_DIV(at.cols, ISO_LANES), writes});
    } else if (view->type == ISO_ROW_PACK) {
        const iso_slabs slabs = iso_slabs_of(view);
        want((stripe){(const char *)iso_slab_row(&slabs, at.col / ISO_BLOCK, at.row), RUN_BYTES,
                      ISO_CEIL_DIV(at.rows * slabs.width, RUN_LINES * ISO_LANES), RUN_LINES, writes});
    } else if (view->type == ISO_COLUMN_PACK) {
        const iso_panels panels = iso_panels_of(view);
        for (int col = ISO_ROUND_UP(at.cols, ISO_PANEL); (col -= ISO_PANEL) >= 0;)
            want((stripe){(const char *)iso_panel_block(&panels, at.col + col, at.row / ISO_BLOCK), RUN_BYTES,
                          (int)(panels.block_depth * ISO_PANEL * sizeof(iso_word) / RUN_BYTES), RUN_LINES,
                          writes});
    }
}

/* An operand that lies over the areas counts, and so do both halves of gate|up. */
static void want_operand(const tiling *t, const iso_view *view, area at, bool writes)
{
    const bool halves = view->cols == 2 * ISO_ROUND_UP(t->cols, ISO_BLOCK);
    if (view->rows < t->rows || (view->cols != t->cols && !halves))
        return;
    if (halves)
        want_area(view, (area){at.row, at.col + view->cols / 2, at.rows, at.cols}, writes);
    want_area(view, at, writes);
}

/* Taking back lines that a distant core has read is slow, unless they are cleared in one go. */
static bool reclaim_pack(const tiling *t, const iso_view *view, area at)
{
    if (view->cols != t->cols || (view->type != ISO_ROW_PACK && view->type != ISO_COLUMN_PACK))
        return false;
    if (view->type == ISO_ROW_PACK) {
        const iso_slabs slabs = iso_slabs_of(view);
        memset(iso_slab_row(&slabs, at.col / ISO_BLOCK, at.row), 0, sizeof(iso_word) * at.rows * slabs.width);
        return true;
    }
    const iso_panels panels = iso_panels_of(view);
    for (int col = at.col; col < at.col + at.cols; col += ISO_PANEL)
        memset(iso_panel_block(&panels, col, 0), 0, panels.block_depth * ISO_PANEL * sizeof(iso_word));
    return true;
}

/* Lines that another core wrote come several times faster in order than as a product reads them. */
static void fetch_pack(const iso_view *view)
{
    const size_t bytes =
        view->type == ISO_ROW_PACK || view->type == ISO_COLUMN_PACK ? iso_cpu_view_bytes(view) : 0;
    for (size_t at = 0; at < bytes && bytes <= MOST_FETCHED_BYTES; at += LINE_BYTES)
        (void)((const volatile char *)view->data)[at];
}

static void run_area(const void *context, int task, const iso_worker *worker)
{
    const tiling *t = context;
    const iso_call *call = t->call;
    const int count = area_count(t);
    const area at = area_of(t, task), next = area_of(t, task + 1);
    const bool looks_ahead = t->rows >= ISO_LANES && !iso_pool_starts_at(t->cpu->pool, count, task + 1);
    iso_wanted.count = 0;
    for (int i = ISO_OUTPUTS; i-- > 0;)
        if (!(t->crosses && reclaim_pack(t, &call->out[i], at)) && looks_ahead &&
            (i != 1 || call->out[1].type == ISO_ROW_PACK))
            want_operand(t, &call->out[i], next, true);
    for (int i = ISO_INPUTS; looks_ahead && i-- > t->first_tiled_input;)
        want_operand(t, &call->in[i], next, false);
    if (t->crosses && iso_pool_starts_at(t->cpu->pool, count, task))
        for (int i = 0; i < t->first_tiled_input; i++)
            fetch_pack(&call->in[i]);
    t->run(call, t->cpu, at, worker->scratch);
}

/* A single band of few areas, which leaves some thread a whole area behind. */
static bool is_uneven(const tiling *t, int threads)
{
    return threads > 1 && t->rows <= t->height && area_count(t) < 8 * threads &&
           t->own_cols % (t->width * threads);
}

void iso_for_areas(const iso_call *call, const iso_cpu *cpu, int rows, int cols, area_kernel how)
{
    tiling t = {call, cpu, how.run, rows, cols, ISO_BLOCK, ISO_BLOCK, own_cols(cpu->share, cols)};
    t.first_tiled_input = how.depth || how.looks_up ? 2 : 0;
    const bool whole_columns = how.needs_columns || call->out[ISO_COLUMNS].type;
    const bool whole_rows = how.needs_rows || call->out[ISO_ROWS].type || call->out[ISO_COLUMNS].type ||
                            call->out[1].type == ISO_ROW_PACK;
    const int threads = iso_pool_threads(cpu->pool), wanted = 6 * (threads - 1);
    /* Threads share a weight by rows wherever else it is read or written, and each keeps its own in cache. */
    while (call->kind == ISO_OP_PRODUCT_DW && ISO_CEIL_DIV(rows, t.height) < threads &&
           area_count(&t) < 2 * wanted && t.height > ISO_PANEL)
        t.height /= 2;
    while (!whole_rows && t.width > ISO_PANEL && (area_count(&t) < wanted || is_uneven(&t, threads)))
        t.width /= 2;
    while (area_count(&t) < wanted / 2 && !whole_columns && t.height > ISO_PANEL)
        t.height /= 2;
    /* With rows enough to reuse what it reads, a product takes far less time for each value touched. */
    const bool streams = rows < ISO_LANES && call->kind != ISO_OP_PRODUCT_DW;
    const size_t work = ISO_MAX(how.depth, 1u + how.reads_two) * rows * t.own_cols /
                        (streams     ? 1
                         : how.depth ? 32
                                     : 3);
    t.crosses = threads > 1 && rows >= ISO_LANES && rows <= ISO_BLOCK;
    if (work < ISO_WORTH_SHARING)
        t.height = t.width = ISO_BLOCK;
    iso_pool_run(cpu->pool, area_count(&t), work, run_area, &t);
}

typedef struct {
    const iso_call *call;
    row_kernel *run;
    int rows, height;
} banding;

static void run_band(const void *context, int task, const iso_worker *worker)
{
    const banding *b = context;
    b->run(b->call, task * b->height, ISO_MIN((task + 1) * b->height, b->rows), worker);
}

void iso_for_rows(const iso_call *call, const iso_cpu *cpu, const iso_view *view, row_kernel *run)
{
    const int rows = iso_live(view);
    const banding b = {call, run, rows, rows > 2 * ISO_PANEL || view->cols < 1 << 14 ? ISO_PANEL : 1};
    iso_pool_run(cpu->pool, ISO_CEIL_DIV(rows, b.height), (size_t)rows * view->cols, run_band, &b);
}

void iso_read_area(const iso_view *view, area at, iso_tile_values tile)
{
    if (view->type == ISO_F32) {
        const float *from = iso_row(view, at.row) + at.col;
        const size_t step = view->cols;
        for (int i = 0; i < at.rows; i++, from += step, fetch_some(&iso_wanted, FETCH))
            for (int j = 0; j < at.cols; j += ISO_LANES)
                v_store(&tile[i][j], v_load_some(from + j, at.cols - j));
        return;
    }
    const iso_slabs pack = iso_slabs_of(view);
    for (int i = 0; i < at.rows; i++) {
        fetch_some(&iso_wanted, FETCH);
        const iso_word *words = iso_slab_row(&pack, at.col / ISO_BLOCK, at.row + i) + at.col % ISO_BLOCK / 2;
        const vec scale = v_set(*iso_slab_scale(&pack, at.col / ISO_BLOCK, at.row + i));
        for (int j = 0; j < at.cols; j += ISO_LANES)
            v_store(&tile[i][j], v_mul(v_from_int(v_load_int16(words + j / 2)), scale));
    }
}

void iso_write_area(const iso_view *view, area at, iso_tile_values tile)
{
    float *to = iso_row(view, at.row) + at.col;
    const size_t step = view->cols;
    const bool streams = is_streamed(view);
    for (int i = 0; i < at.rows; i++, to += step, fetch_some(&iso_wanted, FETCH))
        for (int j = 0; j < at.cols; j += ISO_LANES)
            if (streams)
                v_stream(to + j, v_load(&tile[i][j]));
            else
                v_store_some(to + j, v_load(&tile[i][j]), at.cols - j);
    if (streams)
        v_end_streams();
}

void iso_clear_around(area at, int rows, iso_tile_values tile)
{
    const int width = ISO_ROUND_UP(at.cols, 2 * ISO_STRIP_WORDS);
    for (int i = 0; at.cols < width && i < at.rows; i++)
        memset(&tile[i][at.cols], 0, (width - at.cols) * sizeof(float));
    for (int i = at.rows; i < rows; i++)
        memset(tile[i], 0, width * sizeof(float));
}

float iso_dot(const float *a, const float *b, int count, float start)
{
    if (count <= ISO_BLOCK)
        return v_sum(v_block_chains(a, b, count, start));
    int span = ISO_BLOCK, parts = 0;
    while ((int64_t)span * ISO_BLOCK < count)
        span *= ISO_BLOCK;
    float sums[ISO_BLOCK];
    for (int at = 0; at < count; at += span)
        sums[parts++] = span == ISO_BLOCK ? v_sum(v_block_chains(a + at, b + at, count - at, start))
                                          : iso_dot(a + at, b + at, ISO_MIN(span, count - at), start);
    vec chains = v_zero();
    for (int i = 0; i < parts; i += ISO_LANES)
        chains = v_add(v_load_some(sums + i, parts - i), chains);
    return v_sum(chains);
}
