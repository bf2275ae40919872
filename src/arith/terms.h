/* Element-wise expressions, as lists of terms over the arithmetic's primitives. */
#ifndef ISO_ARITH_TERMS_H
#define ISO_ARITH_TERMS_H

#include "arith/random.h"

/* In order of how many earlier terms each takes. */
typedef enum {
    ISO_TERM_NUMBER,
    ISO_TERM_OPERAND,
    ISO_TERM_SQRT,
    ISO_TERM_EXP2,
    ISO_TERM_LOG2,
    ISO_TERM_SIGMOID,
    ISO_TERM_TANH,
    ISO_TERM_ERF,
    ISO_TERM_NOISE,
    ISO_TERM_ADD,
    ISO_TERM_SUBTRACT,
    ISO_TERM_MULTIPLY,
    ISO_TERM_DIVIDE,
    ISO_TERM_LESS,
    ISO_TERM_AT_MOST,
    ISO_TERM_EQUAL,
    ISO_TERM_FMA,
    ISO_TERM_WHERE,
} iso_term_kind;

enum { ISO_MAX_TERMS = 128, ISO_MAX_OPERANDS = 5 };

/* `of` lists earlier terms, or an operand's number first, and then zeros. */
typedef struct {
    uint8_t kind, of[3];
    float number;
} iso_term;

/* Its value is its last term's. */
typedef struct {
    int count;
    iso_term terms[ISO_MAX_TERMS];
} iso_expression;

ISO_INLINE int iso_term_arity(int kind)
{
    return (kind >= ISO_TERM_SQRT) + (kind >= ISO_TERM_ADD) + (kind >= ISO_TERM_FMA);
}

/* iso_log2 of any x. */
ISO_INLINE float iso_any_log2(float x)
{
    const bool tiny = x < 0x1p-126f;
    const float value = iso_log2(tiny ? x * 0x1p24f : x) - (tiny ? 24.0f : 0.0f);
    return x == 0 ? -INFINITY : x < 0 ? NAN : x == INFINITY ? x : value;
}

/* Coefficients, highest first. Where x * x is below the limit, tanh and erf follow Taylor's series, as their
 * other forms would cancel. That of erf is formula 7.1.26 of Abramowitz and Stegun. */
#define ISO_TANH_NEAR 0.0625f
#define ISO_TANH_SERIES 62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3
#define ISO_ERF_NEAR 0.25f
#define ISO_ERF_SERIES -1.0f / 1320, 1.0f / 216, -1.0f / 42, 1.0f / 10, -1.0f / 3, 1
#define ISO_ERF_TAIL 1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f
#define ISO_ERF_STRETCH 0.3275911f
#define ISO_TWO_OVER_ROOT_PI 0x1.20dd76p+0f

ISO_INLINE float iso_horner(const float *coefficients, int count, float x)
{
    float sum = coefficients[0];
    for (int i = 1; i < count; i++)
        sum = fmaf(sum, x, coefficients[i]);
    return sum;
}

ISO_INLINE float iso_tanh(float x)
{
    const float series[] = {ISO_TANH_SERIES}, z = x * x;
    if (z < ISO_TANH_NEAR)
        return fmaf(x * z, iso_horner(series, sizeof series / sizeof *series, z), x);
    const float e = iso_exp2(fabsf(x) * (-2 * ISO_LOG2_E));
    return copysignf((1 - e) / (1 + e), x);
}

ISO_INLINE float iso_erf(float x)
{
    const float series[] = {ISO_ERF_SERIES}, tail[] = {ISO_ERF_TAIL}, z = x * x;
    if (z < ISO_ERF_NEAR)
        return x * ISO_TWO_OVER_ROOT_PI * iso_horner(series, sizeof series / sizeof *series, z);
    const float t = 1 / fmaf(fabsf(x), ISO_ERF_STRETCH, 1);
    const float factor = iso_horner(tail, sizeof tail / sizeof *tail, t) * t;
    return copysignf(fmaf(-factor, iso_exp2(z * -ISO_LOG2_E), 1), x);
}

/* Any term but a number or an operand. `place` is the value's row-major index in its tensor. */
ISO_INLINE float iso_term_value(int kind, float a, float b, float c, uint32_t place)
{
    switch (kind) {
    case ISO_TERM_SQRT:
        return sqrtf(a);
    case ISO_TERM_EXP2:
        return iso_exp2(128 < a ? 128 : a);
    case ISO_TERM_LOG2:
        return iso_any_log2(a);
    case ISO_TERM_SIGMOID:
        return iso_sigmoid(a);
    case ISO_TERM_TANH:
        return iso_tanh(a);
    case ISO_TERM_ERF:
        return iso_erf(a);
    case ISO_TERM_NOISE: /* uniform in [0, 1); the bits of `a` are the key */
        return (float)(int32_t)(iso_hash(iso_hash(place) ^ iso_bits(a)) >> 8) * 0x1p-24f;
    case ISO_TERM_ADD:
        return a + b;
    case ISO_TERM_SUBTRACT:
        return a - b;
    case ISO_TERM_MULTIPLY:
        return a * b;
    case ISO_TERM_DIVIDE:
        return a / b;
    case ISO_TERM_LESS:
        return a < b;
    case ISO_TERM_AT_MOST:
        return a <= b;
    case ISO_TERM_EQUAL:
        return a == b;
    case ISO_TERM_FMA:
        return fmaf(a, b, c);
    default:
        return a == 0 ? c : b;
    }
}

#endif
