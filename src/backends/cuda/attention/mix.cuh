/* Rounds a fragment of weights to +-512 in fp16, with a scale for each row, as iso_mix does. */
#pragma once

#include "backends/cuda/attention/panel.cuh"
#include "backends/cuda/roots.cuh"

namespace iso::attention
{

/* The low halves of two sums with a rounder. */
ISO_DEVICE uint32_t low_halves(float first, float second)
{
    return __byte_perm(iso_bits(first), iso_bits(second), 0x5410);
}

/* iso_round of two values that it takes within +-512. From 1024 to 2048, fp16 counts in ones. */
ISO_DEVICE uint32_t round_pair(float first, float first_inverse, float second, float second_inverse)
{
    constexpr float ROUNDER = ISO_ROUNDER + 0x6600; /* the bits of 1536 */
    uint32_t pair = low_halves(fmaf(first, first_inverse, ROUNDER), fmaf(second, second_inverse, ROUNDER));
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x66006600));
    return pair;
}

struct rounded_weights {
    fragment_pairs pairs;
    float scale[2];
    float lift; /* a power of two: the pairs hold the integers divided by it */

    ISO_DEVICE void round(const fragment &weights)
    {
        lift = 1;
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const float inverse = set_scale(side, row_peak(weights, side));
#pragma unroll
            for (int i = 2 * side; i < HELD; i += 4)
                pairs[i / 2] = round_pair(weights[i], inverse, weights[i + 1], inverse);
        }
    }

    /* Faster, for weights that are not negative. They are ordered as their bits are, and the bits of a small
     * whole number are already an fp16, though a subnormal one. */
    template <typename Cores> ISO_DEVICE void round_positive(const fragment &weights)
    {
        if constexpr (!Cores::SUBNORMALS)
            return round(weights);
        lift = 0x1p24f;
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const auto most =
                across_row_bits<uint32_t>(weights, side, [](uint32_t a, uint32_t b) { return max(a, b); });
            const float inverse = set_scale(side, iso_float(most));
#pragma unroll
            for (int i = 2 * side; i < HELD; i += 4)
                pairs[i / 2] = low_halves(fmaf(weights[i], inverse, ISO_ROUNDER),
                                          fmaf(weights[i + 1], inverse, ISO_ROUNDER));
        }
    }

    ISO_DEVICE void join(fragment &sums, const fragment &part, float upper_factor = 1,
                         float lower_factor = 1) const
    {
        const float factor[2] = {scale[0] * upper_factor * lift, scale[1] * lower_factor * lift};
#pragma unroll
        for (int i = 0; i < HELD; i++)
            sums[i] = fmaf(part[i], factor[side_of(i)], sums[i]);
    }

    /* After `round`, for values with a scale for each channel. */
    ISO_DEVICE void join(fragment &sums, const fragment &part, const held_floats &channel_scales) const
    {
#pragma unroll
        for (int i = 0; i < HELD; i++)
            sums[i] = fmaf(part[i], scale[side_of(i)] * channel_scales.of_value(i), sums[i]);
    }

  private:
    ISO_DEVICE float set_scale(int side, float peak)
    {
        scale[side] = iso_peak_scale(peak);
        return reciprocal(scale[side]);
    }
};

} // namespace iso::attention
