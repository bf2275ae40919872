/* The per-value formulas that more than one back end evaluates. */
#ifndef ISO_ARITH_FORMULAS_H
#define ISO_ARITH_FORMULAS_H

#include "arith/pack.h"

typedef enum { ISO_MAP_MULTIPLY, ISO_MAP_SCALE, ISO_MAP_SILU, ISO_MAP_SILU_GRAD } iso_map_function;

/* `b` is the second input, where the function has one. */
ISO_INLINE float iso_map_value(iso_map_function function, float a, float b, float scalar)
{
    switch (function) {
    case ISO_MAP_MULTIPLY:
        return a * b;
    case ISO_MAP_SCALE:
        return a * scalar;
    case ISO_MAP_SILU:
        return a * iso_sigmoid(a);
    default:
        return b * iso_silu_slope(a, iso_sigmoid(a));
    }
}

ISO_INLINE float iso_swiglu_value(float gate, float up)
{
    return gate * iso_sigmoid(gate) * up;
}

ISO_INLINE void iso_swiglu_slopes(float gate, float up, float dy, float *d_gate, float *d_up)
{
    const float s = iso_sigmoid(gate);
    *d_gate = dy * up * iso_silu_slope(gate, s);
    *d_up = dy * (gate * s);
}

ISO_INLINE float iso_inverse_rms(float squares, int width, float epsilon)
{
    return 1 / sqrtf(fmaf(squares, 1 / (float)width, epsilon));
}

/* A softmax in base two: its terms, divided by 2^top, add up to `sum`. As `top` is a whole number,
 * moving from one top to another is exact. */
typedef struct {
    float top, sum;
} iso_softmax;

ISO_INLINE float iso_log_prob_value(float logit, iso_softmax softmax)
{
    const float value = (fmaf(logit, ISO_LOG2_E, -softmax.top) - iso_log2(softmax.sum)) * ISO_LN_2;
    return value > 0 ? 0 : value;
}

/* One row's draw. `sharpness` is log2(e) / temperature, or 0 for the likeliest token. */
typedef struct {
    float sharpness;
    uint32_t low, high;
    int32_t given; /* the token, for a row that is only scored; -1 to draw one */
} iso_sampling;

/* Whether the temperature makes log-probabilities differ from the model's own. */
ISO_INLINE bool iso_is_tempered(iso_sampling s)
{
    return s.sharpness != 0 && s.sharpness != ISO_LOG2_E;
}

ISO_INLINE bool iso_needs_weights(iso_sampling s)
{
    return s.given < 0 ? s.sharpness != 0 : iso_is_tempered(s);
}

/* Whole numbers, so that their running sum is the same in any order. */
ISO_INLINE uint32_t iso_sample_weight(float logit, float most, float sharpness)
{
    return (uint32_t)(iso_exp2(iso_max((logit - most) * sharpness, -127)) * 0x1p30f);
}

/* Relative to the likeliest token's weight. A total of 0, from logits that are not finite, gives NaN. */
ISO_INLINE float iso_log2_total(uint64_t total)
{
    return total ? iso_log2((float)total * 0x1p-30f) : NAN;
}

ISO_INLINE float iso_weighed_log_prob(float logit, float most, float sharpness, uint64_t total)
{
    return ((logit - most) * sharpness - iso_log2_total(total)) * ISO_LN_2;
}

/* What brings gradients of this norm to `limit`, which is 0 for none; NaN if the norm is not finite. */
ISO_INLINE float iso_clip_factor(float norm, float limit)
{
    const float factor = limit / (norm + 1e-6f);
    return fmaf(norm, 0, limit > 0 && factor < 1 ? factor : 1);
}

/* One AdamW update's constants, rounded from doubles. */
typedef struct {
    float beta1, rest1, beta2, rest2; /* rest = 1 - beta */
    float step_size;                  /* rate / (1 - beta1^t) */
    float unbias;                     /* 1 / sqrt(1 - beta2^t) */
    float epsilon;
    float decay; /* 1 - rate * weight decay */
    uint32_t key;
} iso_adamw;

/* `gradient` is already clipped; `decay` is 1 for a tensor that does not decay. Without `v`, this is SGD with
 * momentum. */
ISO_INLINE float iso_adamw_value(const iso_adamw *h, float decay, float weight, float gradient, float *m,
                                 float *v)
{
    *m = fmaf(h->beta1, *m, h->rest1 * gradient);
    if (!v)
        return fmaf(-h->step_size, *m, weight * decay);
    *v = fmaf(h->beta2, *v, h->rest2 * gradient * gradient);
    return fmaf(-h->step_size, *m / fmaf(sqrtf(*v), h->unbias, h->epsilon), weight * decay);
}

/* Rounds away from zero with the probability of the part cut off. `noise` has 16 bits. */
ISO_INLINE uint16_t iso_to_bf16_stochastic(float x, uint32_t noise)
{
    return (uint16_t)((iso_bits(x) + noise) >> 16);
}

#endif
