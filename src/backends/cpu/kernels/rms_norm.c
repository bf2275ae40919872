/* The RMS norm and the head norm. Each kernel first finds one number for every span, and then makes the
 * tiles. */
#include "ops/rms_norm.h"
#include "shared.h"

static void find_inverses(const iso_call *call, int first, int end, const iso_worker *worker)
{
    (void)worker;
    const int width = iso_span_width(call);
    for (int row = first; row < end; row++) {
        const float *x = iso_row(&call->in[0], row);
        for (int span = 0; span < call->out[1].cols; span++, x += width)
            iso_row(&call->out[1], row)[span] =
                iso_inverse_rms(iso_dot(x, x, width, ISO_ROW_FLOOR), width, call->attrs.scalar);
    }
}

/* The columns of an area that lie in one span. Pieces are made from left to right, as a piece's last vector
 * may spill into the next. */
typedef struct {
    int span, cols;
    const float *weight;
} piece;

static piece piece_at(const iso_call *call, area at, int start)
{
    const int width = iso_span_width(call), span = (at.col + start) / width, into = (at.col + start) % width;
    return (piece){span, ISO_MIN(width - into, at.cols - start), iso_span_weight(call, span) + into};
}

/* How many of an area's columns lie in the spans. */
static int normalized_cols(const iso_call *call, const iso_view *inverses, area at)
{
    return ISO_MAX(0, ISO_MIN(at.cols, inverses->cols * iso_span_width(call) - at.col));
}

static void pass_through(const iso_view *from, area at, int start, iso_tile_values tile)
{
    for (int i = 0; i < at.rows; i++)
        for (int j = start; j < at.cols; j += ISO_LANES)
            v_store(&tile[i][j], v_load_some(iso_row(from, at.row + i) + at.col + j, at.cols - j));
}

static void normalize_area(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values *tiles)
{
    (void)cpu;
    const int end = normalized_cols(call, &call->out[1], at);
    for (int start = 0; start < end;) {
        const piece p = piece_at(call, at, start);
        for (int i = 0; i < at.rows; i++) {
            const float *x = iso_row(&call->in[0], at.row + i) + at.col + start;
            const vec inverse = v_set(iso_row(&call->out[1], at.row + i)[p.span]);
            for (int j = 0; j < p.cols; j += ISO_LANES)
                v_store(&tiles[0][i][start + j], v_mul(v_mul(v_load_some(x + j, p.cols - j), inverse),
                                                       v_load_some(p.weight + j, p.cols - j)));
        }
        start += p.cols;
    }
    pass_through(&call->in[0], at, end, tiles[0]);
    iso_finish(call, at, tiles[0]);
}

void iso_rms_norm(const iso_call *call, const iso_cpu *cpu)
{
    iso_for_rows(call, cpu, &call->in[0], find_inverses);
    iso_for_areas(call, cpu, iso_live(&call->in[0]), call->in[0].cols, (area_kernel){normalize_area});
}

/* The scratch is each span's mean, and then two spans for each thread. */
static size_t padded(size_t count)
{
    return ISO_ROUND_UP(count, ISO_LANES);
}

static size_t scratch_before(const iso_call *call, int thread)
{
    return padded((size_t)call->in[2].rows * call->in[2].cols) + 2 * padded(iso_span_width(call)) * thread;
}

size_t iso_rms_norm_grad_scratch(const iso_call *call, int threads)
{
    return scratch_before(call, threads) * sizeof(float);
}

static void find_means(const iso_call *call, int first, int end, const iso_worker *worker)
{
    const int width = iso_span_width(call), spans = call->in[2].cols;
    float *means = call->scratch, *normed = means + scratch_before(call, worker->index);
    float *weighted = normed + padded(width);
    for (int row = first; row < end; row++) {
        const float *x = iso_row(&call->in[0], row), *dy = iso_row(&call->in[3], row);
        for (int span = 0; span < spans; span++, x += width, dy += width) {
            const float *weight = iso_span_weight(call, span);
            const vec inverse = v_set(iso_row(&call->in[2], row)[span]);
            fetch_lines(x + AHEAD, width, false);
            fetch_lines(dy + AHEAD, width, false);
            for (int j = 0; j < width; j += ISO_LANES) {
                v_store(normed + j, v_mul(v_load_some(x + j, width - j), inverse));
                v_store(weighted + j,
                        v_mul(v_load_some(dy + j, width - j), v_load_some(weight + j, width - j)));
            }
            means[(size_t)row * spans + span] = iso_dot(weighted, normed, width, 0) * (1 / (float)width);
        }
    }
}

/* Leaves dx in tiles[0], dy in tiles[1] and the normalized x in tiles[2]. */
static void gradient_piece(const iso_call *call, area at, int start, piece p, iso_tile_values *tiles)
{
    const float *inverses = call->in[2].data, *means = call->scratch;
    for (int i = 0, row = at.row; i < at.rows; i++, row++) {
        const float *x = iso_row(&call->in[0], row) + at.col + start;
        const float *dy = iso_row(&call->in[3], row) + at.col + start;
        const size_t index = (size_t)row * call->in[2].cols + p.span;
        const vec inverse = v_set(inverses[index]), mean = v_set(-means[index]);
        for (int j = 0; j < p.cols; j += ISO_LANES) {
            const vec normed = v_mul(v_load_some(x + j, p.cols - j), inverse),
                      slope = v_load_some(dy + j, p.cols - j);
            const vec weighted = v_mul(slope, v_load_some(p.weight + j, p.cols - j));
            v_store(&tiles[0][i][start + j], v_mul(v_fma(normed, mean, weighted), inverse));
            v_store(&tiles[1][i][start + j], slope);
            v_store(&tiles[2][i][start + j], normed);
        }
    }
}

static void gradient_area(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values *tiles)
{
    (void)cpu;
    const int end = normalized_cols(call, &call->in[2], at);
    for (int start = 0; start < end;) {
        const piece p = piece_at(call, at, start);
        gradient_piece(call, at, start, p, tiles);
        start += p.cols;
    }
    pass_through(&call->in[3], at, end, tiles[0]);
    iso_clear_around(at, ISO_BLOCK, tiles[1]);
    iso_clear_around(at, ISO_BLOCK, tiles[2]);
    for (int j = 0; j < end; j += ISO_LANES)
        v_store_some(iso_row(&call->out[1], at.row / ISO_BLOCK) + at.col + j,
                     v_column_dot(&tiles[1][0][j], &tiles[2][0][j], ISO_TILE_STRIDE, 0), end - j);
    iso_finish(call, at, tiles[0]);
}

void iso_rms_norm_grad(const iso_call *call, const iso_cpu *cpu)
{
    iso_for_rows(call, cpu, &call->in[0], find_means);
    iso_for_areas(call, cpu, iso_live(&call->in[0]), call->in[0].cols,
                  (area_kernel){gradient_area, .reads_two = true, .needs_columns = true});
}
