/* Expressions, a term at a time over a chunk of vectors, so that choosing the term costs little. */
#include "ops/expression.h"
#include "shared.h"

enum { CHUNK = 24, CHUNK_VALUES = CHUNK * ISO_LANES, TASK_VALUES = 32 * CHUNK_VALUES };

typedef union {
    vec vectors[CHUNK];
    float lanes[CHUNK_VALUES];
} chunk;

_Static_assert(ISO_MAX_TERMS * sizeof(chunk) <= (ISO_WORKER_TILES - 1) * sizeof(iso_tile_values),
               "every term fits in the spare tiles");

static void load_operand(const iso_view *operand, area at, vec *to)
{
    const float *from = iso_operand_at(operand, at.row, at.col);
    const size_t step = operand->rows == 1 ? 0 : operand->cols;
    const bool repeats = operand->cols == 1;
    for (int i = 0; i < at.rows; i++, from += step, fetch_some(&iso_wanted, FETCH))
        for (int j = 0; j < at.cols; j += ISO_LANES)
            *to++ = repeats ? v_set(*from) : v_load_some(from + j, at.cols - j);
}

static void draw_noise(area at, int cols, const float *key, vec *to)
{
    for (int i = 0; i < at.rows; i++)
        for (int j = 0; j < at.cols; j += ISO_LANES, key += ISO_LANES) {
            const vec place = v_count_from((uint32_t)(at.row + i) * cols + at.col + j);
            const vec bits = v_shift_right(v_hash(v_xor(v_hash(place), v_load(key))), 8);
            *to++ = v_mul(v_from_int(bits), v_set(0x1p-24f));
        }
}

V_INLINE vec v_horner(const float *coefficients, int count, vec x)
{
    vec sum = v_set(coefficients[0]);
    UNROLLED (int i = 1; i < count; i++)
        sum = v_fma(sum, x, v_set(coefficients[i]));
    return sum;
}

V_INLINE vec v_copy_sign(vec magnitude, vec x)
{
    return v_or(v_max_abs(magnitude, v_zero()), v_and(x, v_set(-0.0f)));
}

V_INLINE vec v_tanh(vec x)
{
    static const float series[] = {ISO_TANH_SERIES};
    const vec z = v_mul(x, x), e = v_exp2(v_mul(v_max_abs(x, v_zero()), v_set(-2 * ISO_LOG2_E)));
    return v_select(v_less(z, v_set(ISO_TANH_NEAR)),
                    v_fma(v_mul(x, z), v_horner(series, ISO_COUNT(series), z), x),
                    v_copy_sign(v_div(v_sub(v_set(1), e), v_add(v_set(1), e)), x));
}

V_INLINE vec v_erf(vec x)
{
    static const float series[] = {ISO_ERF_SERIES}, tail[] = {ISO_ERF_TAIL};
    const vec z = v_mul(x, x), t = v_inverse(v_fma(v_max_abs(x, v_zero()), v_set(ISO_ERF_STRETCH), v_set(1)));
    const vec near = v_mul(v_mul(x, v_set(ISO_TWO_OVER_ROOT_PI)), v_horner(series, ISO_COUNT(series), z));
    const vec bell = v_exp2(v_mul(z, v_set(-ISO_LOG2_E)));
    const vec far = v_fma(v_negate(v_mul(v_horner(tail, ISO_COUNT(tail), t), t)), bell, v_set(1));
    return v_select(v_less(z, v_set(ISO_ERF_NEAR)), near, v_copy_sign(far, x));
}

V_INLINE vec v_term(int kind, vec a, vec b, vec c)
{
    switch (kind) {
    case ISO_TERM_SQRT:
        return v_sqrt(a);
    case ISO_TERM_EXP2:
        return v_exp2(v_select(v_less(v_set(128), a), v_set(128), a));
    case ISO_TERM_SIGMOID:
        return v_sigmoid(a);
    case ISO_TERM_TANH:
        return v_tanh(a);
    case ISO_TERM_ERF:
        return v_erf(a);
    case ISO_TERM_ADD:
        return v_add(a, b);
    case ISO_TERM_SUBTRACT:
        return v_sub(a, b);
    case ISO_TERM_MULTIPLY:
        return v_mul(a, b);
    case ISO_TERM_DIVIDE:
        return v_div(a, b);
    case ISO_TERM_LESS:
        return v_and(v_less(a, b), v_set(1));
    case ISO_TERM_AT_MOST:
        return v_and(v_at_most(a, b), v_set(1));
    case ISO_TERM_EQUAL:
        return v_and(v_equal(a, b), v_set(1));
    case ISO_TERM_FMA:
        return v_fma(a, b, c);
    default:
        return v_select(v_equal(a, v_zero()), c, b);
    }
}

/* `places` says where each earlier term's values are. */
static void compute_term(iso_term term, const float *const *places, int count, float *to)
{
    const float *a = places[term.of[0]], *b = places[term.of[1]], *c = places[term.of[2]];
    for (int i = 0; term.kind == ISO_TERM_LOG2 && i < count; i++)
        to[i] = iso_any_log2(a[i]);
    /* Unrolling gives each kind a loop of its own. */
    UNROLLED (int kind = ISO_TERM_SQRT; kind <= ISO_TERM_WHERE; kind++)
        for (int i = 0; kind == term.kind && kind != ISO_TERM_LOG2 && i < count; i += ISO_LANES)
            v_store(to + i, v_term(kind, v_load(a + i), v_load(b + i), v_load(c + i)));
}

/* Fills in the numbers, and gives each term its own chunk. */
static void open_terms(const iso_expression *e, chunk *values, const float **places)
{
    for (int n = 0; n < e->count; n++) {
        places[n] = values[n].lanes;
        for (int i = 0; e->terms[n].kind == ISO_TERM_NUMBER && i < CHUNK; i++)
            values[n].vectors[i] = v_set(e->terms[n].number);
    }
}

/* Any term but a number. */
static void fill_term(const iso_call *call, int n, area band, const float *const *places, chunk *values)
{
    const iso_term term = call->attrs.expression->terms[n];
    if (term.kind == ISO_TERM_OPERAND)
        load_operand(&call->in[term.of[0]], band, values[n].vectors);
    else if (term.kind == ISO_TERM_NOISE)
        draw_noise(band, iso_result(call)->cols, places[term.of[0]], values[n].vectors);
    else if (term.kind != ISO_TERM_NUMBER)
        compute_term(term, places, band.rows * ISO_ROUND_UP(band.cols, ISO_LANES), values[n].lanes);
}

static void expression_area(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values *tiles)
{
    (void)cpu;
    const iso_expression *e = call->attrs.expression;
    chunk *values = (chunk *)tiles[1];
    const float *places[ISO_MAX_TERMS];
    const int height = CHUNK / ISO_CEIL_DIV(at.cols, ISO_LANES);
    open_terms(e, values, places);
    for (int first = 0; first < at.rows; first += height) {
        const area band = {at.row + first, at.col, ISO_MIN(height, at.rows - first), at.cols};
        for (int n = 0; n < e->count; n++)
            fill_term(call, n, band, places, values);
        const vec *result = values[e->count - 1].vectors;
        for (int i = 0; i < band.rows; i++)
            for (int j = 0; j < at.cols; j += ISO_LANES)
                v_store(&tiles[0][first + i][j], *result++);
    }
    iso_finish(call, at, tiles[0]);
}

/* Without a tail, the values are just one long row. Short rows that repeat make that slow. */
static bool is_flat(const iso_call *call)
{
    const iso_view *y = &call->out[0];
    bool flat = !iso_has_tail(call);
    for (const iso_view *x = call->in; y->cols < ISO_LANES && x < call->in + ISO_MAX_OPERANDS; x++)
        flat &= x->rows * x->cols <= 1 || (x->rows == y->rows && x->cols == y->cols);
    return flat;
}

/* The operand's values for `count` of the result's from `at` on: in place if they fill a chunk, else in `to`.
 */
static const float *read_stretch(const iso_view *x, const iso_view *y, int at, int count, chunk *to)
{
    const bool whole = x->rows == y->rows && x->cols == y->cols;
    const int cols = whole || x->rows * x->cols == 1 ? INT32_MAX : y->cols;
    for (int done = 0, row = at / cols, col = at % cols; done < count; row++, col = 0) {
        const float *from = whole ? (const float *)x->data + at : iso_operand_at(x, row, col);
        const int length = ISO_MIN(count - done, cols - col);
        const bool repeats = !whole && x->cols == 1;
        if (length == CHUNK_VALUES && !repeats)
            return from;
        for (int j = 0; j < length; j += ISO_LANES)
            v_store_some(to->lanes + done + j, repeats ? v_set(*from) : v_load_some(from + j, length - j),
                         CHUNK_VALUES - done - j);
        done += length;
    }
    return to->lanes;
}

/* The last term goes straight to the result. */
static void evaluate_stretch(const void *context, int task, const iso_worker *worker)
{
    const iso_call *call = context;
    const iso_expression *e = call->attrs.expression;
    const int last = e->count - 1,
              end = ISO_MIN((task + 1) * TASK_VALUES, iso_live(&call->out[0]) * call->out[0].cols);
    chunk *values = worker->scratch;
    const float *places[ISO_MAX_TERMS];
    open_terms(e, values, places);
    for (int at = task * TASK_VALUES; at < end; at += CHUNK_VALUES) {
        const area band = {0, at, 1, ISO_MIN(CHUNK_VALUES, end - at)};
        const bool direct = band.cols == CHUNK_VALUES && e->terms[last].kind > ISO_TERM_NOISE;
        float *y = (float *)call->out[0].data + at;
        for (int n = 0; n <= last - direct; n++)
            if (e->terms[n].kind == ISO_TERM_OPERAND)
                places[n] =
                    read_stretch(&call->in[e->terms[n].of[0]], &call->out[0], at, band.cols, &values[n]);
            else
                fill_term(call, n, band, places, values);
        if (direct)
            compute_term(e->terms[last], places, CHUNK_VALUES, y);
        else
            memmove(y, places[last], band.cols * sizeof *y);
    }
}

void iso_evaluate_areas(const iso_call *call, const iso_cpu *cpu)
{
    const int rows = iso_live(iso_result(call)), cols = iso_result(call)->cols;
    if (is_flat(call))
        iso_pool_run(cpu->pool, ISO_CEIL_DIV(rows * cols, TASK_VALUES), rows * cols / 2, evaluate_stretch,
                     call);
    else
        iso_for_areas(call, cpu, rows, cols, (area_kernel){expression_area, .reads_two = true});
}

static void reduce_rows(const iso_call *call, int first, int end, const iso_worker *worker)
{
    (void)worker;
    const int cols = call->in[0].cols;
    for (int row = first; row < end; row++) {
        const float *x = iso_row(&call->in[0], row);
        vec sums = v_zero(), tops = v_set(-INFINITY);
        for (int j = 0; j < cols; j += ISO_LANES) {
            const vec some = v_load_some(x + j, cols - j);
            sums = v_add(sums, some);
            tops = v_max(v_if_first(cols - j, some, tops), tops);
        }
        float lanes[ISO_LANES], most = -INFINITY;
        v_store(lanes, tops);
        for (int i = 0; call->attrs.largest && i < ISO_LANES; i++)
            most = iso_max(lanes[i], most);
        *iso_row(&call->out[0], row) = call->attrs.largest ? most + 0 : v_sum(sums);
    }
}

void iso_reduce(const iso_call *call, const iso_cpu *cpu)
{
    iso_for_rows(call, cpu, &call->in[0], reduce_rows);
}
