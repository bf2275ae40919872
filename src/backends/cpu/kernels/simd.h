/* A vector of sixteen 32-bit lanes on every instruction set, so that layouts and the orders of sums are
 * written once. Besides the plain operations, each set's header gives those below. */
/* clang-format off */
/*   MICRO_ROWS x MICRO_VECS    the accumulators that fit its registers
 *   HAS_WINOGRAD               whether some of its cores gain from winograd.h
 *   STREAMED_PAGES             the pages from which decoding fetches weights side by side
 *   v_max                      a > b ? a : b, as iso_max
 *   v_less, v_at_most, v_equal all ones where it holds, and otherwise zeros
 *   v_load_some, v_store_some  the first `count` lanes, for any count; the rest load as zeros
 *   v_store_chosen             the lanes that a mask chooses, then anything up to 16; returns their number
 *   v_stream                   an aligned store that may bypass the caches, until v_end_streams
 *   v_floor_int                INT32_MIN for what no int32 holds
 *   v_if_less                  a select on signed integers
 *   v_dot                      sum + the two products of each lane's int16 halves, wrapping
 *   v_dot_bytes                sum + the four products of each lane's int8, none of which is -128. It may take
 *                              each byte of the second operand as 128 more, an excess that callers subtract.
 *   v_swap                     each lane's partner at a distance of 1, 2, 4 or 8
 *   v_pair, v_narrow           the low halves of two vectors: interleaved, or one after the other
 *   v_half_integers            iso_half_integer on 32 int16
 *   v_signs                    the top bit of each lane
 *   v_halves_set               a bit for each of 32 int16 that is not zero
 *   v_sum                      the lanes added at distances 8, 1, 2 and 4 */
/* clang-format on */
#ifndef ISO_CPU_SIMD_H
#define ISO_CPU_SIMD_H

#include "backends/cpu/layout.h"

#define V_INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16") for
#define TWICE_UNROLLED _Pragma("GCC unroll 2") for
#define ROLLED _Pragma("GCC unroll 1") for

#ifdef __aarch64__
#include "simd_neon.h"
#else
#include "simd_x86.h"
#endif

#endif
