/* simd.h's operations that AVX2 and AVX-512 spell alike. */
#ifdef __AVX512F__
#include "simd_avx512.h"
#else
#include "simd_avx2.h"
#endif

FLOAT_OP(v_add, add_ps)
FLOAT_OP(v_sub, sub_ps)
FLOAT_OP(v_mul, mul_ps)
FLOAT_OP(v_div, div_ps)
FLOAT_OP(v_max, max_ps) /* a > b ? a : b, as iso_max */
FLOAT_OP(v_and, and_ps)
FLOAT_OP(v_or, or_ps)
FLOAT_OP(v_xor, xor_ps)
COMPARE_OP(v_less, _CMP_LT_OQ) /* all ones where it holds, and otherwise zeros */
COMPARE_OP(v_at_most, _CMP_LE_OQ)
COMPARE_OP(v_equal, _CMP_EQ_OQ)
INT_OP(v_add_int, add_epi32)
INT_OP(v_sub_int, sub_epi32)
INT_OP(v_mul_int, mullo_epi32)
INT_OP(v_max_unsigned, max_epu32)
INT_OP(v_add_halves, add_epi16)
SHIFT_OP(v_shift_left, slli_epi32)
SHIFT_OP(v_shift_right, srli_epi32)
SHIFT_OP(v_shift_right_signed, srai_epi32)
SHIFT_OP(v_shift_halves_left, slli_epi16)
SHIFT_OP(v_shift_halves_right, srai_epi16) /* keeps the signs */

V_INLINE void v_end_streams(void)
{
    _mm_sfence();
}
