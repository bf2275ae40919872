/* Correctly rounded reciprocals and square roots, for values far from overflow and underflow. They are the
 * compiler's own sequences without its branch for other values, which keeps work from overlapping. */
#pragma once

#include "arith/pack.h"

namespace iso
{

/* 1 / x, for NaN or x in [2^-124, 2^124]. */
__device__ inline float reciprocal(float x)
{
    float estimate;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x));
    return fmaf(estimate, fmaf(-x, estimate, 1), estimate);
}

/* iso_norm_scale. A sum of squares is at least 2^-100, and an infinite one gives NaN by itself. */
__device__ inline float norm_scale(float squares)
{
    float estimate;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(squares));
    const float root = squares * estimate;
    return fmaf(fmaf(-root, root, squares), estimate * 0.5f, root) * ISO_NORM_STEP;
}

/* iso_sigmoid, whose divisor lies in [1, 2^116]. */
__device__ inline float sigmoid(float x)
{
    return reciprocal(1 + iso_exp2(iso_at_least(x, -80) * -ISO_LOG2_E));
}

} // namespace iso
