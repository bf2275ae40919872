/* The distribution that tokens are drawn from: temperature, truncation and penalties. Its sums are sums of
 * whole numbers and its kept set is all logits from one value up, so no result depends on an order. */
#ifndef ISO_ARITH_SHAPING_H
#define ISO_ARITH_SHAPING_H

#include "arith/formulas.h"
#include "arith/random.h"

enum { ISO_WANTS_ENTROPY = 1, ISO_PENALIZED = 2 };

/* One row's settings. A zero switches a truncation off, and `top_k` is below the number of logits. */
typedef struct {
    iso_sampling sampling;
    int32_t top_k;
    float top_p, min_p;
    uint32_t flags;
} iso_shaping;

ISO_INLINE bool iso_truncates(iso_shaping s)
{
    return s.top_k || s.top_p != 0 || s.min_p != 0;
}

/* Whether the distribution differs from the model's own. */
ISO_INLINE bool iso_is_shaped(iso_shaping s)
{
    return iso_is_tempered(s.sampling) || iso_truncates(s) || s.flags & ISO_PENALIZED;
}

/* Whether the row needs the total of its weights. */
ISO_INLINE bool iso_is_weighed(iso_shaping s)
{
    return iso_needs_weights(s.sampling) || iso_is_shaped(s) || s.flags & ISO_WANTS_ENTROPY;
}

ISO_INLINE float iso_sharpness(iso_shaping s)
{
    return s.sampling.sharpness == 0 ? ISO_LOG2_E : s.sampling.sharpness;
}

/* A logit as it is ranked: NaN comes last, and zero has one sign. */
ISO_INLINE float iso_ranked(float logit)
{
    return iso_max(logit, -INFINITY) + 0;
}

/* The least logit that min-p keeps. */
ISO_INLINE float iso_min_p_floor(iso_shaping s, float most)
{
    return s.min_p == 0 || !isfinite(most) ? -INFINITY : most + iso_log2(s.min_p) / iso_sharpness(s);
}

/* The weight that top-p keeps of a total: at least 1. */
ISO_INLINE uint64_t iso_top_p_weight(float top_p, uint64_t total)
{
    return total - iso_below(0, 0u - (uint32_t)iso_max(top_p * 0x1p32f, 1), total);
}

/* For kernels: top-p keeps no logit below this, as `count` of those weigh less than the `dropped` weight.
 * The slack covers all rounding. */
ISO_INLINE float iso_top_p_bound(uint64_t dropped, int count, float most, float sharpness)
{
    const float exponent = iso_log2(iso_max((float)dropped / (float)count, 1) * 0x1p-30f) - 0.125f;
    return most + exponent / sharpness - fabsf(most) * 0x1p-22f;
}

/* A token's weight, before it is rounded, times the bits by which it is less likely than the likeliest. */
ISO_INLINE uint32_t iso_surprise_weight(float logit, float most, float sharpness)
{
    const float exponent = iso_max((logit - most) * sharpness, -127);
    return (uint32_t)(iso_exp2(exponent) * -0x1p30f * exponent);
}

/* Whether both weights of this logit, and of all lower ones, are zero. */
ISO_INLINE bool iso_is_negligible(float logit, float most, float sharpness)
{
    return !((logit - most) * sharpness > -36);
}

/* What is known of a row once it is weighed. The totals are over the logits from `least` up. */
typedef struct {
    float most, least;
    uint64_t weight, surprise;
} iso_kept;

ISO_INLINE float iso_entropy_value(iso_kept kept)
{
    return (iso_log2_total(kept.weight) + (float)kept.surprise / (float)kept.weight) * ISO_LN_2;
}

/* One row's terms of the gradient of a log-probability: exp2(fma(logit - shift, sharpness, -top)) / sum for
 * the logits from `least` up, less 1 at the target, all times `scale`. */
typedef struct {
    iso_softmax softmax;
    float shift, sharpness, least, scale;
} iso_slope;

ISO_INLINE iso_slope iso_own_slope(iso_softmax softmax)
{
    const iso_slope slope = {softmax, 0, ISO_LOG2_E, -INFINITY, 1};
    return slope;
}

/* A target that is not kept gives no gradient, whatever its weight. */
ISO_INLINE float iso_slope_weight(iso_slope slope, float weight)
{
    return slope.scale == 0 ? 0 : weight * slope.scale;
}

ISO_INLINE float iso_slope_logit(iso_slope slope, float logit)
{
    return logit < slope.least ? -INFINITY : logit - slope.shift;
}

/* One row's penalties. `history` and `biases` are offsets into a list of 32-bit words: `length` ids, of which
 * the first `prompt` are not generated, and `bias_count` pairs of a distinct id and a float. */
typedef struct {
    float repetition, presence, frequency;
    int32_t history, prompt, length;
    int32_t biases, bias_count;
} iso_penalty;

ISO_INLINE bool iso_penalizes(iso_penalty p)
{
    return p.length || p.bias_count;
}

/* The logit of a token of the history, with its bias already added. */
ISO_INLINE float iso_penalized(iso_penalty p, float logit, int generated)
{
    logit = logit < 0 ? logit * p.repetition : logit / p.repetition;
    return generated ? logit - (float)generated * p.frequency - p.presence : logit;
}

#endif
