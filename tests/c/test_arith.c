/* The arithmetic's own claims: accuracy, the bound that makes sums exact, and unbiased dither. */
#include "arith/rotation.h"
#include "arith/sums.h"
#include "arith/wide.h"
#include "ops/rules.h"
#include "support/scratch.h"

static double uniform(uint32_t i)
{
    return iso_hash(i) / 0x1p32;
}

/* The known answers published with Random123. */
static void philox_gives_its_known_answers(void **state)
{
    (void)state;
    const uint32_t zeros[] = {0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8};
    const uint32_t pi[] = {0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1};
    iso_draw draw = iso_random(0, 0, 0, 0);
    assert_memory_equal(draw.word, zeros, sizeof zeros);
    draw = iso_random(0x299f31d0a4093822, (iso_purpose)0x03707344, 0x13198a2e, 0x85a308d3243f6a88);
    assert_memory_equal(draw.word, pi, sizeof pi);
}

static void functions_are_accurate(void **state)
{
    (void)state;
    for (uint32_t i = 0; i < 100000; i++) {
        const double x = (float)(uniform(i) * 160 - 60), positive = (float)exp2(x); /* both are floats */
        assert_true(fabs(iso_exp2(x) / exp2(x) - 1) < 2.5e-7);
        assert_true(fabs(iso_exp2_coarse(x) / exp2(x) - 1) < 1.1e-4);
        assert_true(fabs(iso_log2(positive) - log2(positive)) < 1.5e-7 * (1 + fabs(x)));
        assert_true(fabs(iso_sigmoid(x) - 1 / (1 + exp(-x))) < 2e-7);
        assert_true(fabs(iso_wide_exp(x) / exp(x) - 1) < 1e-15);
        assert_true(fabs(iso_wide_log(positive) - log(positive)) < 5e-16 * (1 + fabs(x)));
        double sine, cosine;
        iso_wide_sincos(x * 1e4, &sine, &cosine);
        assert_true(fabs(sine - sin(x * 1e4)) < 1e-15 && fabs(cosine - cos(x * 1e4)) < 1e-15);
    }
    assert_true(iso_exp2(0) == 1 && iso_exp2_coarse(0) == 1 && iso_log2(1) == 0);
    assert_true(iso_exp2(-INFINITY) == 0 && iso_pow2(-INFINITY) == 0 && iso_pow2(-3) == 0.125f);
    assert_true(isnan(iso_exp2(NAN)) && isnan(iso_exp2_coarse(NAN)) && isnan(iso_log2(INFINITY)));
}

static void halves_convert_exactly(void **state)
{
    (void)state;
    for (uint32_t bits = 0; bits < 0x7c00; bits++) {
        const double value =
            bits < 0x400 ? ldexp(bits, -24) : ldexp(bits % 0x400 + 0x400, (int)(bits >> 10) - 25);
        assert_true(iso_from_f16(bits) == value && iso_from_f16(bits | 0x8000) == -value);
    }
    assert_true(isinf(iso_from_f16(0x7c00)) && isnan(iso_from_f16(0x7e00)));
    assert_int_equal(iso_to_bf16(iso_float(0x3f808000)), 0x3f80);
    assert_int_equal(iso_to_bf16(iso_float(0x3f818000)), 0x3f82);
}

/* Blocks of every magnitude, flat or with few large values, rounded away from zero as far as dither can. */
static void packed_norms_stay_below_4096(void **state)
{
    (void)state;
    for (uint32_t trial = 0; trial < 20000; trial++) {
        float x[ISO_BLOCK];
        const double size = exp2(uniform(~trial) * 200 - 145);
        for (uint32_t i = 0; i < ISO_BLOCK; i++)
            x[i] = (float)(size * (trial % 2 && i > trial % 7 ? 1e-5 : 1) *
                           (1 + uniform(trial << 7 | i) * (trial % 3)));
        const float scale = iso_norm_scale(iso_block_dot(x, x, ISO_BLOCK, ISO_ROW_FLOOR));
        double nearest = 0, dithered = 0;
        for (int i = 0; i < ISO_BLOCK; i++) {
            nearest += pow(iso_packed(x[i], scale), 2);
            dithered += pow(iso_half_integer(iso_round_dithered(x[i], 1 / scale, iso_dither(~0u))), 2);
        }
        assert_true(isnormal(scale) && nearest < 0x1p24 && dithered < 0x1p24);
    }
}

static void dither_keeps_small_values_on_average(void **state)
{
    (void)state;
    const float values[] = {0, 0.01f, -0.01f, 0.4f, -7.25f};
    for (size_t v = 0; v < ISO_COUNT(values); v++) {
        double sum = 0;
        for (uint32_t key = 0; key < 64; key++)
            for (int i = 0; i < ISO_BLOCK * ISO_BLOCK; i++) {
                const uint32_t site = iso_site_key(key, 1);
                const uint32_t noise =
                    iso_row_noise(site, i / ISO_BLOCK) + iso_column_noise(site, i % ISO_BLOCK);
                sum += iso_round_dithered(values[v], 1, iso_dither(noise));
            }
        assert_true(fabs(sum / (64 * ISO_BLOCK * ISO_BLOCK) - values[v]) <= (values[v] == 0 ? 0 : 2e-3));
    }
}

static void bytes_stay_within_127(void **state)
{
    (void)state;
    for (uint32_t trial = 0; trial < 200000; trial++) {
        const float peak = (float)exp2(uniform(trial) * 276 - 149), inverse = 1 / iso_byte_scale(peak);
        assert_true(iso_round_dithered(peak, inverse, iso_dither(~0u)) <= 127);
        assert_true(iso_round_dithered(-peak, inverse, iso_dither(0)) >= -127);
        assert_true(peak < 0x1p-40f || iso_round(peak, inverse) == 127);
    }
}

/* The last trial is a constant, and the others are a single value in each place. */
static void rotation_flattens_spikes_and_constants_and_turns_back(void **state)
{
    (void)state;
    for (int trial = 0; trial <= ISO_TURN; trial++) {
        float x[ISO_TURN], y[ISO_TURN];
        for (int i = 0; i < ISO_TURN; i++)
            x[i] = y[i] = trial == ISO_TURN ? 3.0f : i == trial ? 24.0f : 0;
        iso_rotate(y);
        for (int i = 0; i < ISO_TURN; i++)
            assert_true(fabsf(y[i]) == 3);
        iso_rotate_back(y);
        for (int i = 0; i < ISO_TURN; i++)
            assert_true(y[i] == x[i]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(philox_gives_its_known_answers),
        cmocka_unit_test(functions_are_accurate),
        cmocka_unit_test(halves_convert_exactly),
        cmocka_unit_test(packed_norms_stay_below_4096),
        cmocka_unit_test(bytes_stay_within_127),
        cmocka_unit_test(rotation_flattens_spikes_and_constants_and_turns_back),
        cmocka_unit_test(dither_keeps_small_values_on_average),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
