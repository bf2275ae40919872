/* A vector of sixteen 32-bit lanes on every instruction set, so that layouts and the orders of sums are
 * written once. Besides the plain operations, each set's header gives:
 *
 *   MICRO_ROWS x MICRO_VECS    the accumulators that fit its registers
 *   v_load_some, v_store_some  the first `count` lanes, for any count; the rest load as zeros
 *   v_store_chosen             the lanes that a mask chooses, then anything up to 16; returns their number
 *   v_stream                   an aligned store that bypasses the caches
 *   v_if_less                  a select on signed integers
 *   v_dot                      sum + the two products of each lane's int16 halves, wrapping
 *   v_dot_bytes                sum + the four products of each lane's int8, none of which is -128; it may
 *                              take the second operand's bytes as 128 more, which callers subtract
 *   v_swap                     each lane's partner at a distance of 1, 2, 4 or 8
 *   v_pair, v_narrow           the low halves of two vectors: interleaved, or one after the other
 *   v_half_integers            iso_half_integer on 32 int16
 *   v_signs                    the top bit of each lane
 *   v_halves_set               a bit for each of 32 int16 that is not zero
 *   v_sum                      the lanes added at distances 8, 1, 2 and 4 */
#ifndef ISO_CPU_SIMD_H
#define ISO_CPU_SIMD_H

#include "backends/cpu/layout.h"

#define V_INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16") for
#define TWICE_UNROLLED _Pragma("GCC unroll 2") for
#define ROLLED _Pragma("GCC unroll 1") for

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

#endif
