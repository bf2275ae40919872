/* From the text of a formula to its terms. */
#include <locale.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/system.h"
#include "ops/expression.h"

enum { MAX_DEPTH = 32, MAX_TEXT = 4096 };

typedef struct {
    iso_expression *e;
    const char *at, *problem; /* a problem ends the reading */
    const float *numbers;
    int operands, depth;
    locale_t plain;
} parser;

/* Functions that are written out in the primitives. */
enum { EXP = ISO_TERM_WHERE + 1, LOG, ABS, MIN, MAX };

static const struct {
    const char *name;
    int kind, arity;
} functions[] = {
    {"sqrt", ISO_TERM_SQRT, 1},
    {"exp2", ISO_TERM_EXP2, 1},
    {"log2", ISO_TERM_LOG2, 1},
    {"sigmoid", ISO_TERM_SIGMOID, 1},
    {"tanh", ISO_TERM_TANH, 1},
    {"erf", ISO_TERM_ERF, 1},
    {"fma", ISO_TERM_FMA, 3},
    {"where", ISO_TERM_WHERE, 3},
    {"exp", EXP, 1},
    {"log", LOG, 1},
    {"abs", ABS, 1},
    {"min", MIN, 2},
    {"max", MAX, 2},
    {"noise", ISO_TERM_NOISE, 1},
};

/* Each spelling comes before those that it starts with. */
static const struct {
    const char *sign;
    int level;
    iso_term_kind kind;
    bool swaps;
} operators[] = {
    {"<=", 0, ISO_TERM_AT_MOST},   {">=", 0, ISO_TERM_AT_MOST, true}, {"<", 0, ISO_TERM_LESS},
    {">", 0, ISO_TERM_LESS, true}, {"==", 0, ISO_TERM_EQUAL},         {"+", 1, ISO_TERM_ADD},
    {"-", 1, ISO_TERM_SUBTRACT},   {"*", 2, ISO_TERM_MULTIPLY},       {"/", 2, ISO_TERM_DIVIDE},
};

enum { LEVELS = 3 };

static int refuse(parser *p, const char *problem)
{
    p->problem = p->problem ? p->problem : problem;
    return 0;
}

static bool take(parser *p, const char *sign)
{
    p->at += strspn(p->at, " \t\r\n");
    const bool found = !p->problem && !strncmp(p->at, sign, strlen(sign));
    p->at += found ? strlen(sign) : 0;
    return found;
}

static int pair(iso_expression *e, iso_term_kind kind, int a, int b)
{
    return iso_term_of(e, kind, a, b, 0);
}

static int scaled(iso_expression *e, int x, float factor)
{
    return pair(e, ISO_TERM_MULTIPLY, x, iso_number_term(e, factor));
}

/* As in PyTorch, abs has no slope at 0, and min and max pass a NaN on. */
static int apply(iso_expression *e, int kind, const int x[3])
{
    if (kind == EXP)
        return pair(e, ISO_TERM_EXP2, scaled(e, x[0], ISO_LOG2_E), 0);
    if (kind == LOG)
        return scaled(e, pair(e, ISO_TERM_LOG2, x[0], 0), ISO_LN_2);
    if (kind == ABS) {
        const int zero = iso_number_term(e, 0), positive = pair(e, ISO_TERM_LESS, zero, x[0]);
        const int sign = pair(e, ISO_TERM_SUBTRACT, positive, pair(e, ISO_TERM_LESS, x[0], zero));
        return pair(e, ISO_TERM_MULTIPLY, x[0], sign);
    }
    if (kind == MIN || kind == MAX) {
        const int first_wins = pair(e, ISO_TERM_AT_MOST, x[kind == MAX], x[kind == MIN]);
        const int winner = iso_term_of(e, ISO_TERM_WHERE, first_wins, x[0], x[1]);
        return iso_term_of(e, ISO_TERM_WHERE, pair(e, ISO_TERM_EQUAL, x[0], x[0]), winner, x[0]);
    }
    return iso_term_of(e, kind, x[0], x[1], x[2]);
}

static int read_level(parser *p, int level);

static int read_call(parser *p, size_t length)
{
    for (size_t f = 0; f < ISO_COUNT(functions); f++) {
        if (strlen(functions[f].name) != length || strncmp(p->at, functions[f].name, length) != 0 ||
            (functions[f].kind == ISO_TERM_NOISE && !p->numbers))
            continue;
        p->at += length;
        int x[3] = {0};
        for (int i = 0; i < functions[f].arity; i++)
            x[i] = take(p, i ? "," : "(") ? read_level(p, 0) : refuse(p, i ? "a comma" : "\"(\"");
        return take(p, ")") ? apply(p->e, functions[f].kind, x) : refuse(p, "\")\"");
    }
    return refuse(p, "a number, one of the operands given or a known function");
}

static int read_value(parser *p)
{
    if (take(p, "-"))
        return scaled(p->e, read_level(p, LEVELS), -1);
    if (take(p, "(")) {
        const int inside = read_level(p, 0);
        return take(p, ")") ? inside : refuse(p, "\")\"");
    }
    char *end;
    const float number = strtof_l(p->at, &end, p->plain);
    if (end > p->at) {
        p->at = end;
        return iso_number_term(p->e, number);
    }
    const size_t length = strspn(p->at, "abcdefghijklmnopqrstuvwxyz0123456789_");
    if (length == 1 && *p->at >= 'a' && *p->at < 'a' + p->operands)
        return iso_term_of(p->e, ISO_TERM_OPERAND, *p->at++ - 'a', 0, 0);
    if (length == 1 && p->numbers && *p->at >= 'p' && *p->at <= 's')
        return iso_number_term(p->e, p->numbers[*p->at++ - 'p']);
    return read_call(p, length);
}

static int read_level(parser *p, int level)
{
    if (level == LEVELS) {
        const int value = ++p->depth > MAX_DEPTH || p->problem ? refuse(p, "less nesting") : read_value(p);
        p->depth--;
        return value;
    }
    int left = read_level(p, level + 1);
    for (size_t i = 0; i < ISO_COUNT(operators);) {
        if (operators[i].level != level || !take(p, operators[i].sign)) {
            i++;
            continue;
        }
        const int right = read_level(p, level + 1);
        left = operators[i].swaps ? pair(p->e, operators[i].kind, right, left)
                                  : pair(p->e, operators[i].kind, left, right);
        /* "0 < a < 1" would not mean what it seems to. */
        i = level ? 0 : ISO_COUNT(operators);
    }
    return left;
}

iso_status iso_parse_expression(const char *text, int operands, const float *numbers, iso_expression *e)
{
    if (strnlen(text, MAX_TEXT + 1) > MAX_TEXT)
        return iso_fail(ISO_INVALID, "it has over %d characters; split it", MAX_TEXT);
    parser p = {e, text, .numbers = numbers, .operands = operands,
                .plain = newlocale(LC_ALL_MASK, "C", NULL)};
    if (!p.plain)
        return iso_no_memory();
    *e = (iso_expression){0};
    const int result = read_level(&p, 0);
    freelocale(p.plain);
    if (*p.at)
        refuse(&p, "+, -, *, / or the end");
    if (p.problem)
        return iso_fail(ISO_INVALID, "expected %s at character %d", p.problem, (int)(p.at - text) + 1);
    return iso_finish_expression(e, result);
}
