/* A softmax's terms from their exponents, in a general way and in a quick one for ordinary rows. */
#pragma once

#include "backends/cuda/attention/fragment.cuh"

namespace iso::attention
{

/* Kernels hold exponents times this. That loses bits only of those whose term is 1 anyway. */
constexpr float SHRINK = 0x1p-24f;

/* The reference's iso_softmax_term. */
struct any_term {
    bool exact;

    ISO_DEVICE float operator()(float shrunk) const
    {
        const float x = shrunk * (1 / SHRINK);
        return exact ? iso_exp2_coarse(x) : iso_exp2(x);
    }
};

/* Under a smaller top or log-sum than this, rounding leaves every exponent below 1/2. */
constexpr float TAME_TOP = 0x1p20f;

/* iso_exp2_coarse from the floor up to 1/2. A product in the subnormal range rounds the exponent to a whole
 * number and leaves its magnitude as bits. Ties go to even and the reference's to odd, but the polynomial's
 * value at 1/2 is exactly twice that at -1/2. */
struct tame_term {
    ISO_DEVICE float operator()(float shrunk) const
    {
        constexpr float GROW = 1 / SHRINK, TO_SUBNORMAL = 0x1p-125f;
        constexpr float C1 = ISO_COARSE_C1 * GROW, C2 = ISO_COARSE_C2 * GROW * GROW,
                        C3 = ISO_COARSE_C3 * GROW * GROW * GROW;
        const float whole = shrunk * TO_SUBNORMAL, f = fmaf(whole, -1 / TO_SUBNORMAL, shrunk);
        return iso_float(iso_bits(fmaf(fmaf(fmaf(C3, f, C2), f, C1), f, 1)) - (iso_bits(whole) << 23));
    }
};

/* The exponent that tame_term turns into zero. */
constexpr float NO_TERM = -127 * SHRINK;

/* No product of two packed heads is larger, so their scales bound a score. */
constexpr float MOST_DOT = 0x1p24f;
/* Exponents that are known to lie within this of zero need no floor. It leaves room for rounding. */
constexpr float CLEAR_RANGE = -ISO_COARSE_FLOOR - 1;

ISO_DEVICE void raise_to_floor(fragment &exponents)
{
#pragma unroll
    for (int i = 0; i < HELD; i++)
        exponents[i] = fmaxf(exponents[i], ISO_COARSE_FLOOR * SHRINK);
}

template <typename Term> ISO_DEVICE void make_terms(fragment &exponents, Term term)
{
#pragma unroll
    for (int i = 0; i < HELD; i++)
        exponents[i] = term(exponents[i]);
}

/* In the quickest way that suits a warp. It is `clear` if all its exponents are known to lie above the floor.
 */
template <typename IsTame> ISO_DEVICE void make_exact_terms(fragment &exponents, bool clear, IsTame is_tame)
{
    if (!clear) {
        if (!whole_warp(is_tame()))
            return make_terms(exponents, any_term{true});
        raise_to_floor(exponents);
    }
    make_terms(exponents, tame_term{});
}

} // namespace iso::attention
