/* The x8 packs of weights. A whole line shares one scale, so its values are rotated into scratch first. */
#include "x8.h"

V_INLINE vec words_of(const float *turn, vec inverse)
{
    vec x[TURN_VECS];
    UNROLLED (int m = 0; m < TURN_VECS; m++)
        x[m] = v_round(v_load(turn + m * ISO_LANES), inverse);
    return v_quad(x, 0);
}

V_INLINE vec scale_of(vec peaks)
{
    return v_byte_scale(v_spread_largest(peaks, true));
}

/* Each thread has a row of floats, and the words of 16 rows. */
size_t iso_pack_weight_scratch(const iso_call *call, int threads)
{
    const size_t padded = ISO_ROUND_UP(call->in[0].cols, ISO_TURN);
    return call->out[0].x8 * (padded * sizeof(float) + ISO_LANES * padded) * threads;
}

V_INLINE vec turn_row(iso_type type, const iso_view *w, int row, float *turned)
{
    const size_t unit = iso_value_bytes(type);
    const char *from = (const char *)w->data + (size_t)row * w->cols * unit;
    vec peaks = v_zero(), x[TURN_VECS];
    int j = 0;
    for (; j + ISO_TURN <= w->cols; j += ISO_TURN) {
        UNROLLED (int m = 0; m < TURN_VECS; m++) {
            x[m] = v_load_as(type, from + (j + m * ISO_LANES) * unit, ISO_LANES);
            __builtin_prefetch(from + (j + m * ISO_LANES) * unit + AHEAD * sizeof(iso_word));
        }
        peaks = v_store_turned(turned + j, x, true, peaks);
    }
    if (j == w->cols)
        return peaks;
    for (int m = 0, k = j; m < TURN_VECS; m++, k += ISO_LANES)
        x[m] = v_load_as(type, from + k * unit, w->cols - k);
    return v_store_turned(turned + j, x, false, peaks);
}

void iso_pack_x8_panel(const void *context, int task, const iso_worker *worker)
{
    const iso_call *call = context;
    const iso_view *w = &call->in[0];
    const iso_panels pack = iso_panels_of(&call->out[0]);
    const int depth = (int)pack.depth;
    float *turned = (float *)((char *)call->scratch + iso_pack_weight_scratch(call, worker->index));
    iso_word *words = (iso_word *)turned + TURN_VECS * pack.depth;
    for (int row = task * ISO_PANEL, lane = 0; lane < ISO_PANEL; row++) {
        /* Rows past the weight's end are zeros, under a scale that is a number. */
        const vec scale = row >= w->rows       ? v_set(1)
                          : w->type == ISO_F32 ? scale_of(turn_row(ISO_F32, w, row, turned))
                                               : scale_of(turn_row(w->type, w, row, turned));
        const vec inverse = v_inverse(scale), usable = row < w->rows ? v_usable(scale) : v_zero();
        v_store_some(pack.scales + row, scale, 1);
        for (int j = 0; j < depth; j += ISO_LANES)
            v_store(words + lane % ISO_LANES * pack.depth + j,
                    v_and(words_of(turned + j * TURN_VECS, inverse), usable));
        if (++lane % ISO_LANES == 0)
            iso_transpose(words, depth, ISO_LANES, depth, iso_panel_block(&pack, row, 0) + lane - ISO_LANES,
                          ISO_PANEL);
    }
}

/* 64 rows of 64 columns of a weight, as [column][row]. */
typedef float square[ISO_TURN][ISO_TURN];

/* The values of 16 rows. Their columns lie in different vectors, so turning them back needs no shuffle. */
static void unpack_lanes(const iso_word *words, vec scales, bool whole, float *to)
{
    for (int w = 0; w < ISO_LANES; w++) {
        vec x[TURN_VECS];
        v_unquad(v_load(words + w * ISO_PANEL), x);
        if (whole)
            v_butterflies_down(x, TURN_VECS);
        UNROLLED (int m = 0; m < TURN_VECS; m++)
            v_store(to + (m * ISO_LANES + w) * ISO_TURN, whole ? x[m] : v_mul(x[m], scales));
    }
    /* Scales are far from underflow, so they take the factor exactly. */
    const vec factors[2] = {v_mul(scales, v_set(fabsf(iso_turn_factor(0)))),
                            v_mul(scales, v_set(-fabsf(iso_turn_factor(0))))};
    for (int first = 0; whole && first < ISO_TURN; first += ISO_LANES) {
        vec x[ISO_LANES];
        UNROLLED (int i = 0; i < ISO_LANES; i++)
            x[i] = v_load(to + (first + i) * ISO_TURN);
        v_butterflies_down(x, ISO_LANES);
        UNROLLED (int i = 0; i < ISO_LANES; i++)
            v_store(to + (first + i) * ISO_TURN, v_mul(x[i], factors[ISO_TURN_SIGNS >> (first + i) & 1]));
    }
}

static void turn_square(const iso_view *w, const iso_panels *from, int row, int col, square values,
                        vec peaks[ISO_TURN])
{
    const int lanes = ISO_MIN(ISO_TURN, (int)from->breadth - row);
    if (lanes < ISO_TURN)
        memset(values, 0, sizeof(square));
    for (int i = 0; i < lanes; i += ISO_LANES) {
        const iso_word *words = iso_panel_block(from, row + i, 0) + col / TURN_VECS * ISO_PANEL;
        fetch_lines(words + 4 * from->panel_words + i % ISO_PANEL * ISO_LANES, ISO_LANES * ISO_LANES, false);
        unpack_lanes(words + i % ISO_PANEL, v_load(from->scales + row + i), col + ISO_TURN <= w->cols,
                     &values[0][i]);
    }
    for (int j = 0; j < ISO_TURN; j++) {
        vec x[TURN_VECS];
        UNROLLED (int m = 0; m < TURN_VECS; m++)
            x[m] = v_load(&values[j][m * ISO_LANES]);
        peaks[j] = v_store_turned(values[j], x, row + ISO_TURN <= w->rows, peaks[j]);
    }
}

/* The first squares wait in scratch for the scales. The others share its last place, and are made twice. */
void iso_repack_x8_turn(const void *context, int task, const iso_worker *worker)
{
    enum { KEPT = ISO_WORKER_TILES * sizeof(iso_tile_values) / sizeof(square) - 1 };
    const iso_call *call = context;
    const iso_view *w = &call->in[0];
    const iso_panels from = iso_panels_of(w), to = iso_panels_of(&call->out[0]);
    const int col = task * ISO_TURN, cols = ISO_MIN(ISO_TURN, (int)to.breadth - col);
    const int count = ISO_CEIL_DIV(w->rows, ISO_TURN);
    square *squares = worker->scratch;
    vec peaks[ISO_TURN], usable[TURN_VECS];
    float inverses[ISO_TURN];
    memset(peaks, 0, sizeof peaks);
    for (int n = 0; n < count; n++)
        turn_square(w, &from, n * ISO_TURN, col, squares[ISO_MIN(n, KEPT)], peaks);
    for (int j = 0; j < cols; j += ISO_LANES) {
        const vec scales = v_byte_scale(v_largest(peaks + j, true));
        v_store(to.scales + col + j, scales);
        v_store(inverses + j, v_inverse(scales));
        usable[j / ISO_LANES] = v_usable(scales);
    }
    for (int n = 0; n < count; n++) {
        float(*values)[ISO_TURN] = squares[ISO_MIN(n, KEPT)];
        if (n >= KEPT)
            turn_square(w, &from, n * ISO_TURN, col, values, peaks);
        for (int j = 0; j < cols; j += ISO_LANES) {
            iso_word *words =
                iso_panel_block(&to, col + j, 0) + (size_t)n * ISO_LANES * ISO_PANEL + j % ISO_PANEL;
            vec lanes[ISO_LANES];
            UNROLLED (int i = 0; i < ISO_LANES; i++)
                lanes[i] = words_of(values[j + i], v_set(inverses[j + i]));
            v_transpose(lanes);
            UNROLLED (int i = 0; i < ISO_LANES; i++) {
                __builtin_prefetch(words + (2 * ISO_LANES + i) * ISO_PANEL, 1);
                v_store(words + i * ISO_PANEL, v_and(lanes[i], usable[j / ISO_LANES]));
            }
        }
    }
}
