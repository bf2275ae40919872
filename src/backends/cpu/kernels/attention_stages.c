/* Attention, layer by layer. A task takes one run of one head's tokens past each run of the other tokens, and
 * multiplies their cells. */
#include "ops/attention_stages.h"

#include "heads.h"
#include "ops/attention_operands.h"

enum { VECS = ISO_RUN / ISO_LANES, RUN_VALUES = ISO_RUN * ISO_MAX_HEAD };

/* Rows of cells are `channels` apart. */
typedef struct {
    float square[ISO_RUN][ISO_RUN]; /* [own token][other token] */
    float cells[RUN_VALUES], part[RUN_VALUES], own[RUN_VALUES], total[RUN_VALUES];
    float cell_scales[ISO_RUN], channel_scales[ISO_MAX_HEAD];
    float peaks[ISO_RUN], scales[ISO_RUN]; /* of the square's rows */
    iso_stage_run run;
    int size, channels;
    bool pairs; /* cells are read as words of two integers, not as floats */
} workspace;

_Static_assert(sizeof(workspace) <= ISO_WORKER_TILES * sizeof(iso_tile_values), "it fits a worker's tiles");

static workspace *open_task(const iso_call *call, int task, const iso_worker *worker)
{
    workspace *w = worker->scratch;
    w->run = iso_stage_run_at(call, task);
    w->size = call->attrs.heads.head_size, w->channels = ISO_ROUND_UP(w->size, ISO_LANES);
    w->pairs = call->attrs.stage.exact && (call->kind == ISO_OP_SCORES || call->kind == ISO_OP_SOFTMAX_GRAD);
    return w;
}

static void read_cells(workspace *w, const iso_view *cells, int row, int head, int count, float *to)
{
    for (int i = 0; i < count; i++) {
        const float *cell = iso_cell(cells, row + i, head, w->size);
        for (int d = 0; !w->pairs && d < w->size; d += ISO_LANES)
            v_store(to + i * w->channels + d, v_load_some(cell + d, w->size - d));
        for (int d = 0; w->pairs && d < w->size; d += 2 * ISO_LANES)
            v_store(to + i * w->channels + d / 2,
                    v_narrow(v_round(v_load_some(cell + d, w->size - d), v_set(1)),
                             v_round(v_load_some(cell + d + ISO_LANES, w->size - d - ISO_LANES), v_set(1))));
        w->cell_scales[i] = cell[w->size];
    }
}

/* ---- Products of cells. ---- */

/* Fills the square with iso_cell_dot of the own cells and a run of keys or values. */
static void multiply_cells(workspace *w, const iso_view *cells, int row, int head, int count)
{
    read_cells(w, cells, row, head, count, w->cells);
    const int words = w->pairs ? w->size / 2 : w->size;
    iso_transpose(w->cells, w->channels, count, words, w->part, ISO_RUN);
    iso_multiply_words(w->pairs ? EXACT_WORDS : FLOAT_WORDS, (broadcast){w->own, w->channels, 1},
                       w->run.count, w->part, ISO_RUN, count, words, w->square[0], ISO_RUN);
    for (int i = 0; i < w->run.count; i++)
        for (int j = 0; j < count; j += ISO_LANES)
            v_store(&w->square[i][j], v_mul(v_load(&w->square[i][j]), v_load(w->cell_scales + j)));
}

static void make_scores(const void *context, int task, const iso_worker *worker)
{
    const iso_call *call = context;
    workspace *w = open_task(call, task, worker);
    const int keys = call->attrs.heads.keys, row = iso_first_dots_row(&call->attrs.heads, w->run);
    const iso_dots_row at = iso_dots_row_at(&call->attrs.heads, row);
    read_cells(w, &call->in[0], at.query, at.head, w->run.count, w->own);
    for (int i = 0; i < w->run.count; i++)
        w->scales[i] = call->attrs.scalar ? w->cell_scales[i] * call->attrs.scalar : 1;
    for (int first = 0; first < keys; first += ISO_RUN) {
        const int count = ISO_MIN(ISO_RUN, keys - first);
        multiply_cells(w, &call->in[1], at.first_key + first, at.key_head, count);
        for (int i = 0; i < w->run.count; i++)
            for (int j = 0; j < count; j += ISO_LANES)
                v_store_some(iso_row(&call->out[0], row + i) + first + j,
                             v_mul(v_load(&w->square[i][j]), v_set(w->scales[i])), count - j);
    }
}

V_INLINE vec unless_masked(vec dots, vec x)
{
    return v_select(v_equal(dots, v_set(-INFINITY)), v_zero(), x);
}

V_INLINE vec softmax_terms(const iso_call *call, vec dots, float factor, float shift)
{
    const vec x = v_fma(dots, v_set(factor), v_set(-shift));
    return call->attrs.stage.exact ? v_exp2_as(x, true) : v_exp2(x);
}

static void make_softmax_grad(const void *context, int task, const iso_worker *worker)
{
    const iso_call *call = context;
    workspace *w = open_task(call, task, worker);
    const int keys = call->attrs.heads.keys, row = iso_first_dots_row(&call->attrs.heads, w->run);
    const iso_dots_row at = iso_dots_row_at(&call->attrs.heads, row);
    float deltas[ISO_RUN] = {0};
    read_cells(w, &call->in[4], at.query, at.head, w->run.count, w->own);
    for (int i = 0; i < w->run.count; i++)
        w->scales[i] = w->cell_scales[i], deltas[i] = iso_softmax_delta(call, at.query + i, at.head);
    for (int first = 0; first < keys; first += ISO_RUN) {
        const int count = ISO_MIN(ISO_RUN, keys - first);
        multiply_cells(w, &call->in[2], at.first_key + first, at.key_head, count);
        for (int i = 0; i < w->run.count; i++)
            for (int j = 0; j < count; j += ISO_LANES) {
                const float *notes = iso_row(&call->in[1], row + i);
                const vec dots = v_load_some(iso_row(&call->in[0], row + i) + first + j, count - j);
                const vec p = softmax_terms(call, dots, notes[1], notes[0]), scale = v_set(w->scales[i]);
                const vec ds = v_mul(p, v_fma(v_load(&w->square[i][j]), scale, v_set(-deltas[i])));
                v_store_some(iso_row(&call->out[0], row + i) + first + j, unless_masked(dots, ds), count - j);
                v_store_some(iso_row(&call->out[1], row + i) + first + j,
                             unless_masked(dots, v_mul(p, scale)), count - j);
            }
    }
}

/* ---- Mixes. ---- */

V_INLINE vec v_nearest(vec x, vec inverse)
{
    return v_sub(v_round(x, inverse), v_set(ISO_ROUNDER));
}

/* Gives whether any of the square's weights is not zero. They end with zeros up to a whole vector. */
static bool round_weights(workspace *w, int count, bool exact)
{
    bool any = false;
    for (int i = 0; i < w->run.count; i++) {
        vec peak = v_zero();
        for (int j = 0; j < count; j += ISO_LANES)
            peak = v_max_abs(v_load(&w->square[i][j]), peak);
        w->peaks[i] = v_first_lane(v_spread_largest(peak, true));
        w->scales[i] = exact ? iso_peak_scale(w->peaks[i]) : 1;
        for (int j = 0; exact && j < count; j += ISO_LANES)
            v_store(&w->square[i][j], v_nearest(v_load(&w->square[i][j]), v_set(1 / w->scales[i])));
        any |= w->peaks[i] != 0;
    }
    return any;
}

/* iso_mix_cells for each row of the square, once that is rounded. */
static void mix_cells(workspace *w, int count, bool repacks)
{
    for (int d = 0; d < w->size; d += ISO_LANES) {
        vec peak = v_zero();
        float *column = w->cells + d;
        for (int j = 0; repacks && j < count; j++) {
            const vec x = v_mul(v_load(column + j * w->channels), v_set(w->cell_scales[j]));
            v_store(column + j * w->channels, x);
            peak = v_max_abs(x, peak);
        }
        const vec scale = repacks ? v_peak_scale(peak) : v_set(1), inverse = v_inverse(scale);
        for (int j = 0; repacks && j < count; j++)
            v_store(column + j * w->channels, v_nearest(v_load(column + j * w->channels), inverse));
        v_store(w->channel_scales + d, scale);
    }
    iso_multiply_words(FLOAT_WORDS, (broadcast){w->square, ISO_RUN, 1}, w->run.count, w->cells, w->channels,
                       w->size, count, w->part, w->channels);
}

static void write_total(const iso_call *call, const workspace *w, int i, float factor)
{
    float *to = iso_row(&call->out[0], w->run.token + i) + w->run.head * w->size;
    for (int d = 0; d < w->size; d += ISO_LANES)
        v_store_some(to + d, v_fma(v_load(w->total + i * w->channels + d), v_set(factor), v_zero()),
                     w->size - d);
}

static void join_partial(workspace *w, int i, const float *partial, iso_softmax *s)
{
    const float top = iso_max(partial[0], s->top), before = iso_pow2(s->top - top),
                now = iso_pow2(partial[0] - top);
    *s = (iso_softmax){top, fmaf(partial[1], now, s->sum * before)};
    for (int d = i * w->channels; d < (i + 1) * w->channels; d += ISO_LANES)
        v_store(w->total + d, v_fma(v_load(w->part + d), v_set(w->scales[i] * now),
                                    v_mul(v_load(w->total + d), v_set(before))));
}

static void make_mix(const void *context, int task, const iso_worker *worker)
{
    const iso_call *call = context;
    workspace *w = open_task(call, task, worker);
    const int keys = call->attrs.heads.keys, row = iso_first_dots_row(&call->attrs.heads, w->run);
    const iso_dots_row at = iso_dots_row_at(&call->attrs.heads, row);
    iso_softmax softmaxes[ISO_RUN];
    for (int i = 0; i < ISO_RUN; i++)
        softmaxes[i] = (iso_softmax){-INFINITY, 0};
    memset(w->total, 0, sizeof(float) * ISO_RUN * w->channels);
    for (int first = 0, place = keys; first < keys; first += ISO_RUN, place += 2) {
        const int count = ISO_MIN(ISO_RUN, keys - first);
        bool seen = false;
        for (int i = 0; i < w->run.count; i++)
            seen |= iso_row(&call->in[0], row + i)[place + 1] != 0;
        if (!seen)
            continue;
        read_cells(w, &call->in[1], at.first_key + first, at.key_head, count, w->cells);
        for (int i = 0; i < w->run.count; i++)
            for (int j = 0; j < count; j += ISO_LANES) {
                const vec terms = v_load_some(iso_row(&call->in[0], row + i) + first + j, count - j);
                v_store(&w->square[i][j], v_select(v_equal(terms, v_zero()), v_zero(),
                                                   v_mul(terms, v_load(w->cell_scales + j))));
            }
        round_weights(w, count, call->attrs.stage.exact);
        mix_cells(w, count, false);
        for (int i = 0; i < w->run.count; i++)
            if (iso_row(&call->in[0], row + i)[place + 1] != 0)
                join_partial(w, i, iso_row(&call->in[0], row + i) + place, &softmaxes[i]);
    }
    for (int i = 0; i < w->run.count; i++) {
        write_total(call, w, i, 1 / softmaxes[i].sum);
        iso_write_notes(call, row + i, softmaxes[i].top, softmaxes[i].sum);
    }
}

/* The weights between the own tokens and `count` others from `first` on, in one query head. */
static void read_weights(const iso_call *call, workspace *w, int head, int first, int count)
{
    const iso_heads *h = &call->attrs.heads;
    const bool by_keys = call->attrs.stage.by_keys;
    const float *from = iso_weights_of(call, w->run, head, first);
    const int rows = by_keys ? count : w->run.count, cols = by_keys ? w->run.count : count;
    float *to = by_keys ? w->part : w->square[0];
    for (int i = 0; i < ISO_ROUND_UP(rows, ISO_LANES); i++)
        for (int j = 0; j < cols; j += ISO_LANES)
            v_store(to + i * ISO_RUN + j,
                    i < rows ? v_load_some(from + (size_t)i * h->keys + j, cols - j) : v_zero());
    if (by_keys)
        iso_transpose(to, ISO_RUN, rows, cols, w->square, ISO_RUN);
}

/* Sums one query head's mixes in w->own. */
static void mix_member(const iso_call *call, workspace *w, int member)
{
    const iso_heads *h = &call->attrs.heads;
    const bool by_keys = call->attrs.stage.by_keys, exact = call->attrs.stage.exact;
    const int others = by_keys ? h->queries : h->keys,
              head = by_keys ? member : member / (h->heads / h->kv_heads);
    memset(w->own, 0, sizeof(float) * ISO_RUN * w->channels);
    for (int first = 0; first < others; first += ISO_RUN) {
        const int count = ISO_MIN(ISO_RUN, others - first);
        read_weights(call, w, member, first, count);
        if (!round_weights(w, count, exact))
            continue;
        read_cells(w, &call->in[1], w->run.example * others + first, head, count, w->cells);
        mix_cells(w, count, exact && !call->attrs.stage.of_values);
        for (int i = 0; i < w->run.count; i++)
            for (int d = 0, at = i * w->channels; w->peaks[i] != 0 && d < w->size; d += ISO_LANES)
                v_store(w->own + at + d, v_fma(v_load(w->part + at + d),
                                               v_mul(v_load(w->channel_scales + d), v_set(w->scales[i])),
                                               v_load(w->own + at + d)));
    }
}

static void make_mix_grad(const void *context, int task, const iso_worker *worker)
{
    const iso_call *call = context;
    workspace *w = open_task(call, task, worker);
    const int members = call->attrs.stage.by_keys ? call->attrs.heads.heads / call->attrs.heads.kv_heads : 1;
    memset(w->total, 0, sizeof(float) * ISO_RUN * w->channels);
    for (int member = w->run.head * members; member < (w->run.head + 1) * members; member++) {
        mix_member(call, w, member);
        for (int d = 0; d < w->run.count * w->channels; d += ISO_LANES)
            v_store(w->total + d, v_add(v_load(w->total + d), v_load(w->own + d)));
    }
    for (int i = 0; i < w->run.count; i++)
        write_total(call, w, i, call->attrs.scalar);
}

/* ---- The stages that go row by row. ---- */

static void make_partials(const iso_call *call, int row)
{
    const int keys = call->attrs.heads.keys;
    const float factor = iso_dots_factor(call, row), *dots = iso_row(&call->in[0], row);
    float *partials = iso_row(&call->out[0], row), *run = partials + keys;
    for (int first = 0; first < keys; first += ISO_RUN, run += 2) {
        vec x[VECS], most = v_set(-INFINITY), chains = v_zero();
        const int count = ISO_MIN(ISO_RUN, keys - first);
        for (int j = 0; j < count; j += ISO_LANES) {
            x[j / ISO_LANES] =
                v_if_first(count - j, v_load_some(dots + first + j, count - j), v_set(-INFINITY));
            most = v_max(x[j / ISO_LANES], most);
        }
        const float top = iso_run_top(v_first_lane(v_spread_largest(most, false)), factor);
        for (int j = 0; j < count; j += ISO_LANES) {
            const vec terms =
                unless_masked(x[j / ISO_LANES], softmax_terms(call, x[j / ISO_LANES], factor, top));
            v_store_some(partials + first + j, terms, count - j);
            chains = v_add(chains, terms);
        }
        run[0] = top, run[1] = v_sum(chains);
    }
    *run = factor;
}

/* One cell of up to 16 rows. */
static void pack_cells(const iso_call *call, int row, int rows, int index, workspace *w)
{
    const int size = call->attrs.heads.head_size, count = ISO_MIN(size, call->in[0].cols - index * size);
    const int channels = ISO_ROUND_UP(size, 2 * ISO_LANES);
    const iso_word *words = (iso_word *)w->part;
    for (int i = 0; i < rows; i++)
        for (int d = 0; d < channels; d += ISO_LANES)
            v_store(w->cells + i * channels + d,
                    v_load_some(iso_row(&call->in[0], row + i) + index * size + d, count - d));
    iso_pack_head_rows(w->cells, rows, channels, call->attrs.stage.of_values, (iso_word *)w->part,
                       channels / 2, w->scales);
    for (int i = 0; i < rows; i++, words += channels / 2) {
        float *cell = iso_cell(&call->out[0], row + i, index, size);
        for (int d = 0; d < size; d += ISO_LANES)
            v_store_some(cell + d, v_from_int(v_load_int16(words + d / 2)), size - d);
        cell[size] = w->scales[i];
    }
}

static void stage_rows(const iso_call *call, int first, int end, const iso_worker *worker)
{
    if (call->kind == ISO_OP_COPY_COLUMNS)
        iso_copy_columns(call, first, end);
    else if (call->kind == ISO_OP_PARTIAL_SOFTMAX)
        for (int row = first; row < end; row++)
            make_partials(call, row);
    else if (!call->attrs.stage.exact)
        iso_make_stage_rows(call, first, end);
    else
        for (int row = first; row < end; row += ISO_LANES)
            for (int index = 0; index < iso_stage_items(call); index++)
                pack_cells(call, row, ISO_MIN(ISO_LANES, end - row), index, worker->scratch);
}

void iso_attention_stage(const iso_call *call, const iso_cpu *cpu)
{
    static iso_task *const by_runs[ISO_OP_COUNT] = {[ISO_OP_SCORES] = make_scores,
                                                    [ISO_OP_SOFTMAX_GRAD] = make_softmax_grad,
                                                    [ISO_OP_MIX] = make_mix,
                                                    [ISO_OP_MIX_GRAD] = make_mix_grad};
    if (by_runs[call->kind])
        iso_pool_run(cpu->pool, iso_stage_runs(call, iso_live(&call->out[0])), SIZE_MAX, by_runs[call->kind],
                     call);
    else
        iso_for_rows(call, cpu, &call->out[0], stage_rows);
}
