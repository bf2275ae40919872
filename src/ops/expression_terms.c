/* Building expressions term by term, and their symbolic derivatives. */
#include "base/error.h"
#include "ops/expression.h"

static int append_term(iso_expression *e, iso_term term)
{
    for (int n = 0; n < ISO_MIN(e->count, ISO_MAX_TERMS); n++)
        if (e->terms[n].kind == term.kind && !memcmp(e->terms[n].of, term.of, sizeof term.of) &&
            iso_bits(e->terms[n].number) == iso_bits(term.number))
            return n;
    if (e->count >= ISO_MAX_TERMS) {
        e->count = ISO_MAX_TERMS + 1;
        return 0;
    }
    e->terms[e->count] = term;
    return e->count++;
}

int iso_term_of(iso_expression *e, iso_term_kind kind, int a, int b, int c)
{
    return append_term(e, (iso_term){kind, {a, b, c}});
}

int iso_number_term(iso_expression *e, float number)
{
    return append_term(e, (iso_term){ISO_TERM_NUMBER, .number = number});
}

iso_status iso_finish_expression(iso_expression *e, int result)
{
    if (e->count > ISO_MAX_TERMS)
        return iso_fail(ISO_INVALID, "it or a derivative has over %d operations; split it", ISO_MAX_TERMS);
    bool needed[ISO_MAX_TERMS] = {0};
    needed[result] = true;
    for (int n = result; n >= 0; n--)
        for (int i = 0; needed[n] && i < iso_term_arity(e->terms[n].kind); i++)
            needed[e->terms[n].of[i]] = true;
    uint8_t places[ISO_MAX_TERMS] = {0};
    e->count = 0;
    for (int n = 0; n <= result; n++) {
        iso_term term = e->terms[n];
        for (int i = 0; i < iso_term_arity(term.kind); i++)
            term.of[i] = places[term.of[i]];
        places[n] = e->count;
        if (needed[n])
            e->terms[e->count++] = term;
    }
    return ISO_OK;
}

/* A slope that is known to be zero has no term, so that it cannot meet an infinity. */
enum { ZERO = -1 };

static int spelled(iso_expression *e, int x)
{
    return x == ZERO ? iso_number_term(e, 0) : x;
}

static bool is_one(const iso_expression *e, int x)
{
    return e->terms[x].kind == ISO_TERM_NUMBER && e->terms[x].number == 1;
}

static int plus(iso_expression *e, int x, int y)
{
    return x == ZERO ? y : y == ZERO ? x : iso_term_of(e, ISO_TERM_ADD, x, y, 0);
}

static int minus(iso_expression *e, int x, int y)
{
    return y == ZERO ? x : iso_term_of(e, ISO_TERM_SUBTRACT, spelled(e, x), y, 0);
}

static int times(iso_expression *e, int x, int y)
{
    if (x == ZERO || y == ZERO)
        return ZERO;
    return is_one(e, x) ? y : is_one(e, y) ? x : iso_term_of(e, ISO_TERM_MULTIPLY, x, y, 0);
}

static int over(iso_expression *e, int x, int y)
{
    return x == ZERO ? ZERO : iso_term_of(e, ISO_TERM_DIVIDE, x, y, 0);
}

static int scaled(iso_expression *e, int x, float factor)
{
    return times(e, x, iso_number_term(e, factor));
}

/* The slope of term y, from those of its arguments. */
static int slope_of(iso_expression *e, int y, const int *slopes)
{
    const iso_term term = e->terms[y];
    const int a = term.of[0], b = term.of[1], arity = iso_term_arity(term.kind);
    const int da = slopes[a], db = arity > 1 ? slopes[b] : ZERO, dc = arity > 2 ? slopes[term.of[2]] : ZERO;
    if ((da == ZERO || term.kind == ISO_TERM_WHERE) && db == ZERO && dc == ZERO)
        return ZERO;
    switch (term.kind) {
    case ISO_TERM_SQRT:
        return over(e, da, plus(e, y, y));
    case ISO_TERM_EXP2:
        return times(e, scaled(e, da, ISO_LN_2), y);
    case ISO_TERM_LOG2:
        return over(e, scaled(e, da, ISO_LOG2_E), a);
    case ISO_TERM_SIGMOID:
        return times(e, da, times(e, y, minus(e, iso_number_term(e, 1), y)));
    case ISO_TERM_TANH: {
        const int square = times(e, y, y);
        return times(e, da, minus(e, iso_number_term(e, 1), square));
    }
    case ISO_TERM_ERF: {
        const int bell = iso_term_of(e, ISO_TERM_EXP2, scaled(e, times(e, a, a), -ISO_LOG2_E), 0, 0);
        return times(e, scaled(e, da, ISO_TWO_OVER_ROOT_PI), bell);
    }
    case ISO_TERM_ADD:
        return plus(e, da, db);
    case ISO_TERM_SUBTRACT:
        return minus(e, da, db);
    case ISO_TERM_MULTIPLY:
    case ISO_TERM_FMA: {
        const int left = times(e, da, b);
        return plus(e, plus(e, left, times(e, a, db)), dc);
    }
    case ISO_TERM_DIVIDE:
        return over(e, minus(e, da, times(e, y, db)), b);
    case ISO_TERM_WHERE: {
        const int then = spelled(e, db);
        return iso_term_of(e, ISO_TERM_WHERE, a, then, spelled(e, dc));
    }
    default:
        return ZERO;
    }
}

iso_status iso_derive_expression(const iso_expression *e, int operand, int dy, iso_expression *derivative)
{
    int slopes[ISO_MAX_TERMS] = {0}, slope = ZERO;
    *derivative = *e;
    for (int n = 0; n < e->count; slopes[n++] = slope) {
        const iso_term term = e->terms[n];
        const bool is_operand = term.kind == ISO_TERM_OPERAND && term.of[0] == operand;
        slope = is_operand                  ? iso_number_term(derivative, 1)
                : iso_term_arity(term.kind) ? slope_of(derivative, n, slopes)
                                            : ZERO;
    }
    if (slope == ZERO) {
        derivative->count = 0;
        return ISO_OK;
    }
    const int flowing = iso_term_of(derivative, ISO_TERM_OPERAND, dy, 0, 0);
    return iso_finish_expression(derivative, times(derivative, slope, flowing));
}
