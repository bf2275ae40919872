/* Direct convolution. The filters' gradient is the same sum, with the two kinds of offset swapped. */
#include "bands.h"

/* With one vector across, the registers hold more rows. */
enum { BAND_VALUES = 1 << 13, TALL_ROWS = MICRO_ROWS * 3 / 2 };

/* The least position that a place's window covers. */
static int least_position(const iso_slide *s, int place)
{
    return iso_tap_position(s, place, s->dilation < 0 ? s->taps - 1 : 0);
}

static int positions_under(const iso_slide *s, int places)
{
    return (places - 1) * s->stride + (s->taps - 1) * ISO_MAX(s->dilation, -s->dilation) + 1;
}

static banding measure_bands(const iso_call *call)
{
    const iso_convolution *c = &call->attrs.convolution;
    const int most = ISO_CEIL_DIV(BAND_VALUES, c->across.places * ISO_MAX(c->channels, c->outputs));
    banding b = {call, c, ISO_CEIL_DIV(c->down.places, ISO_CEIL_DIV(c->down.places, most))};
    b.bands = ISO_CEIL_DIV(c->down.places, b.lines);
    b.pixels = b.lines * c->across.places;
    b.depth = iso_window_depth(c);
    b.width = positions_under(&c->across, c->across.places) * c->channels;
    const size_t copied = (size_t)positions_under(&c->down, b.lines) * b.width;
    const bool is_dw = call->kind == ISO_OP_CONVOLVE_DW;
    /* Skipping pays where a value of dy meets several whole vectors. */
    b.may_skip = c->outputs % ISO_LANES == 0 && c->down.taps * c->across.taps >= 4 &&
                 (is_dw ? c->channels % ISO_LANES == 0 : c->down.dilation < 0 && c->channels <= 64);
    const size_t sums = is_dw ? (size_t)b.depth * c->outputs : 2 * copied / c->channels * c->outputs;
    b.copied = ISO_ROUND_UP(copied, AHEAD);
    b.stretch = b.copied + ISO_ROUND_UP(b.may_skip * sums, AHEAD) + AHEAD;
    return b;
}

size_t iso_convolve_scratch(const iso_call *call, int threads)
{
    const banding b = measure_bands(call);
    return threads * b.stretch * sizeof(float) + ((size_t)b.pixels + b.depth) * sizeof(int);
}

static void list_offsets(const banding *b, int *windows, int *within)
{
    const iso_slide *down = &b->c->down, *across = &b->c->across;
    const int channels = b->c->channels;
    for (int line = 0; line < b->lines; line++)
        for (int place = 0; place < across->places; place++)
            *windows++ = line * down->stride * b->width + place * across->stride * channels;
    for (int row = 0; row < down->taps; row++)
        for (int col = 0; col < across->taps; col++) {
            const int first = (iso_tap_position(down, 0, row) - least_position(down, 0)) * b->width +
                              (iso_tap_position(across, 0, col) - least_position(across, 0)) * channels;
            for (int i = 0; i < channels; i++)
                *within++ = first + i;
        }
}

static banding open_bands(const iso_call *call, const iso_cpu *cpu)
{
    banding b = measure_bands(call);
    b.copies = call->scratch;
    b.windows = (int *)(b.copies + iso_pool_threads(cpu->pool) * b.stretch);
    b.within = b.windows + b.pixels;
    list_offsets(&b, b.windows, b.within);
    return b;
}

V_INLINE void copy_values(float *to, const float *from, int count)
{
    for (int i = 0; i < count; i += ISO_LANES)
        v_store_some(to + i, v_load_some(from + i, count - i), count - i);
}

static float *sums_of(const banding *b, const iso_worker *worker)
{
    return b->copies + worker->index * b->stretch + b->copied;
}

/* Copies what `count` lines of the result cover. They are in one example. */
static const float *copy_band(const banding *b, int line, int count, const iso_worker *worker)
{
    const iso_slide *down = &b->c->down, *across = &b->c->across;
    const int channels = b->c->channels, rows = positions_under(down, count), cols = b->width / channels;
    const int top = least_position(down, line % down->places), left = least_position(across, 0);
    const int first = ISO_CEIL_DIV(ISO_MAX(left, 0), across->spread);
    const int end = ISO_MIN(across->size, ISO_CEIL_DIV(ISO_MAX(left + cols, 0), across->spread));
    const int run = across->spread == 1 ? end - first : 1;
    const float *image =
        (const float *)b->call->in[0].data + line / down->places * down->size * across->size * channels;
    float *copy = memset(b->copies + worker->index * b->stretch, 0, (size_t)rows * b->width * sizeof *copy);
    for (int i = 0; i < rows; i++) {
        const int row = iso_pixel_at(down, top + i);
        for (int col = first; row >= 0 && col < end; col += run)
            copy_values(copy + i * b->width + (col * across->spread - left) * channels,
                        image + (row * across->size + col) * channels, run * channels);
    }
    return copy;
}

/* result[i][j] is the chain over n < count of x[starts[i] + steps[n]] * weights[n][j]. */
typedef struct {
    const float *x, *weights, *bias;
    const int *starts, *steps;
    int rows, cols, count;
    bool continues;
    float *result;
    int skipped; /* rows of `starts` and of the result that lie between each two of its own */
} weighing;

/* Rows past the last repeat it. */
V_INLINE void weigh_micro(int rows, int vecs, const weighing *w, int row, int col)
{
    const int cols = w->cols, left = cols - col, live = w->rows - row, every = w->skipped + 1;
    const float *x[TALL_ROWS], *weights = w->weights + col;
    float *result = w->result + (size_t)row * every * cols + col;
    vec sums[TALL_ROWS][MICRO_VECS], across[MICRO_VECS];
    UNROLLED (int i = 0; i < rows; i++) {
        x[i] = w->x + w->starts[(row + ISO_MIN(i, live - 1)) * every];
        UNROLLED (int j = 0; j < vecs; j++)
            sums[i][j] = v_zero();
    }
    if (w->continues)
        UNROLLED (int i = 0; i < rows; i++)
            UNROLLED (int j = 0; j < vecs; j++)
                sums[i][j] = v_load_some(result + ISO_MIN(i, live - 1) * every * cols + j * ISO_LANES,
                                         left - j * ISO_LANES);
    for (const int *step = w->steps, *end = step + w->count; step < end; step++, weights += cols) {
        UNROLLED (int j = 0; j < vecs; j++)
            across[j] = v_load_some(weights + j * ISO_LANES, left - j * ISO_LANES);
        UNROLLED (int i = 0; i < rows; i++)
            UNROLLED (int j = 0; j < vecs; j++)
                sums[i][j] = v_fma(v_set(x[i][*step]), across[j], sums[i][j]);
    }
    UNROLLED (int j = 0; j < vecs; j++)
        across[j] = w->bias ? v_load_some(w->bias + col + j * ISO_LANES, left - j * ISO_LANES) : v_zero();
    UNROLLED (int i = 0; i < rows; i++)
        UNROLLED (int j = 0; j < vecs; j++)
            if (i < live)
                v_store_some(result + i * every * cols + j * ISO_LANES, v_add(sums[i][j], across[j]),
                             left - j * ISO_LANES);
}

static void weigh(const weighing *w)
{
    for (int col = 0; col < w->cols; col += MICRO_VECS * ISO_LANES)
        if (MICRO_VECS > 1 && w->cols - col > ISO_LANES)
            for (int row = 0; row < w->rows; row += MICRO_ROWS)
                weigh_micro(MICRO_ROWS, MICRO_VECS, w, row, col);
        else
            for (int row = 0; row < w->rows; row += TALL_ROWS)
                weigh_micro(TALL_ROWS, 1, w, row, col);
}

/* One line of dx after a stride. Each tap meets only the places where it does not fall between the pixels of
 * dy. */
static void weigh_spread(const banding *b, const float *copy, const int *windows, int line, float *dx)
{
    const iso_convolution *c = b->c;
    const int every = c->across.spread;
    memset(dx, 0, sizeof *dx * c->across.places * c->outputs);
    for (int tap = 0; tap < c->down.taps * c->across.taps; tap++) {
        const int first = (every - iso_tap_position(&c->across, 0, tap % c->across.taps) % every) % every;
        const float *filters = (const float *)b->call->in[1].data + tap * c->channels * c->outputs;
        if (iso_pixel_at(&c->down, iso_tap_position(&c->down, line, tap / c->across.taps)) >= 0)
            weigh(&(weighing){copy, filters, NULL, windows + first, b->within + tap * c->channels,
                              ISO_CEIL_DIV(c->across.places - first, every), c->outputs, c->channels, true,
                              dx + first * c->outputs, every - 1});
    }
}

static void convolve_band(const void *context, int task, const iso_worker *worker)
{
    const banding *b = context;
    const iso_convolution *c = b->c;
    const int first = task % b->bands * b->lines, count = ISO_MIN(b->lines, c->down.places - first);
    const int line = task / b->bands * c->down.places + first;
    const int rows = positions_under(&c->down, count);
    const float *copy = copy_band(b, line, count, worker);
    float *y = (float *)b->call->out[0].data + line * c->across.places * c->outputs;
    if (b->may_skip && iso_is_mostly_zeros(copy, rows * b->width))
        iso_scatter_band(b, copy, rows, count, sums_of(b, worker), y);
    else if (b->skips_gaps)
        for (int i = 0; i < count; i++)
            weigh_spread(b, copy, b->windows + i * c->across.places, first + i,
                         y + i * c->across.places * c->outputs);
    else
        weigh(&(weighing){copy, b->call->in[1].data, b->call->in[2].data, b->windows, b->within,
                          count * c->across.places, c->outputs, b->depth, .result = y});
}

/* In vectors. */
static size_t work_in(const banding *b, const iso_view *y)
{
    return (size_t)iso_live(y) * y->cols * b->depth / ISO_LANES;
}

void iso_convolve_bands(const iso_call *call, const iso_cpu *cpu)
{
    banding b = open_bands(call, cpu);
    const bool has_gaps = b.c->down.spread * b.c->across.spread > 1;
    const bool finite = (b.may_skip || has_gaps) && iso_is_all_finite(call->in[1].data, call->in[1].cols);
    b.may_skip &= finite, b.skips_gaps = has_gaps && finite;
    const int examples = iso_convolved_lines(b.c, &call->out[0]) / b.c->down.places;
    iso_pool_run(cpu->pool, examples * b.bands, work_in(&b, &call->out[0]), convolve_band, &b);
}

static void add_pixels(const float *dy, int pixels, int cols, float *sums)
{
    for (int j = 0; j < cols; j += ISO_LANES) {
        vec sum = v_load_some(sums + j, cols - j);
        for (int i = 0; i < pixels; i++)
            sum = v_add(sum, v_load_some(dy + i * cols + j, cols - j));
        v_store_some(sums + j, sum, cols - j);
    }
}

static const float *gradient_at(const banding *b, int line)
{
    return (const float *)b->call->in[1].data + line * b->c->across.places * b->c->outputs;
}

static bool skips_zeros(const banding *b, int first, int end)
{
    const iso_convolution *c = b->c;
    const int size = c->down.size * c->across.size * c->channels, example = first / c->down.places;
    return b->may_skip && first < end &&
           iso_is_mostly_zeros(gradient_at(b, first), (end - first) * c->across.places * c->outputs) &&
           iso_is_all_finite((const float *)b->call->in[0].data + example * size,
                             (ISO_CEIL_DIV(end, c->down.places) - example) * size);
}

static void sum_part(const void *context, int part, const iso_worker *worker)
{
    const banding *b = context;
    const iso_convolution *c = b->c;
    const int lines = iso_convolved_lines(c, &b->call->in[1]), size = b->depth * c->outputs;
    const int first = iso_part_start(lines, part), end = iso_part_start(lines, part + 1);
    const bool skips = skips_zeros(b, first, end);
    float *result = iso_row(&b->call->out[0], part);
    float *chains = memset(skips ? sums_of(b, worker) : result, 0, size * sizeof *chains);
    float *bias = memset(iso_row(&b->call->out[1], part), 0, c->outputs * sizeof *bias);
    for (int line = first, count; line < end; line += count) {
        count = ISO_MIN(ISO_MIN(b->lines, end - line), c->down.places - line % c->down.places);
        const int pixels = count * c->across.places;
        const float *dy = gradient_at(b, line), *copy = copy_band(b, line, count, worker);
        if (skips)
            iso_gather_band(b, copy, dy, pixels, chains);
        else
            weigh(&(weighing){copy, dy, NULL, b->within, b->windows, b->depth, c->outputs, pixels, true,
                              chains});
        add_pixels(dy, pixels, c->outputs, bias);
    }
    if (!skips)
        return;
    for (int i = 0; i < size; i += ISO_LANES)
        v_store(chains + i, v_add(v_load(chains + i), v_zero()));
    iso_transpose(chains, b->depth, c->outputs, b->depth, result, c->outputs);
}

void iso_convolve_dw(const iso_call *call, const iso_cpu *cpu)
{
    const banding b = open_bands(call, cpu);
    iso_pool_run(cpu->pool, ISO_CONVOLUTION_PARTS, work_in(&b, &call->in[1]), sum_part, &b);
}
