/* Because integer sums are exact, they can be rearranged freely. Winograd's identity,
 *
 *     a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1,
 *
 * trades a multiplication for two additions, and its last two terms are shared by a whole row or column.
 * Applied to about two words in three, it keeps a core's adders and multipliers equally busy. */
#ifndef ISO_CPU_WINOGRAD_H
#define ISO_CPU_WINOGRAD_H

#include "shared.h"

/* In each strip, word w pairs with word w + 16 while w < PAIRS. */
enum { PARTNER = ISO_STRIP_WORDS / 2, PAIRS = 11 };

V_INLINE void winograd_step(const iso_word *a, int row_step, int word_step, const iso_word *b,
                            vec sums[MICRO_ROWS][MICRO_VECS])
{
    vec b0[MICRO_VECS], b1[MICRO_VECS];
    UNROLLED (int j = 0; j < MICRO_VECS; j++)
        b0[j] = v_load(b + j * ISO_LANES), b1[j] = v_load(b + PARTNER * ISO_PANEL + j * ISO_LANES);
    UNROLLED (int i = 0; i < MICRO_ROWS; i++) {
        const vec a0 = v_set_int(a[i * row_step]), a1 = v_set_int(a[i * row_step + PARTNER * word_step]);
        UNROLLED (int j = 0; j < MICRO_VECS; j++)
            sums[i][j] = v_dot(sums[i][j], v_add_halves(a0, b1[j]), v_add_halves(a1, b0[j]));
    }
}

V_INLINE void multiply_strip(const iso_word *a, int row_step, int word_step, const iso_word *b,
                             vec sums[MICRO_ROWS][MICRO_VECS])
{
    ROLLED (int w = 0; w < PARTNER - PAIRS; w++)
        UNROLLED (int half = 0; half < 2; half++) {
            const int paired = w + half * (PARTNER - PAIRS), plain = PAIRS + w + half * PARTNER;
            winograd_step(a + paired * word_step, row_step, word_step, b + paired * ISO_PANEL, sums);
            v_multiply_step(true, MICRO_ROWS, MICRO_VECS, a + plain * word_step, row_step,
                            b + plain * ISO_PANEL, sums);
        }
    winograd_step(a + (PAIRS - 1) * word_step, row_step, word_step, b + (PAIRS - 1) * ISO_PANEL, sums);
}

/* The shared terms of one block of a panel's lines, and of 16 rows. */
V_INLINE void find_panel_excess(const iso_word *words, int strips, iso_word *excess)
{
    vec sums[2][2] = {{v_zero(), v_zero()}, {v_zero(), v_zero()}};
    for (int strip = 0; strip < strips; strip++)
        UNROLLED (int w = 0; w < PAIRS; w++)
            UNROLLED (int j = 0; j < 2; j++) {
                const iso_word *at = words + (strip * ISO_STRIP_WORDS + w) * ISO_PANEL + j * ISO_LANES;
                sums[j][w % 2] = v_dot(sums[j][w % 2], v_load(at), v_load(at + PARTNER * ISO_PANEL));
            }
    UNROLLED (int j = 0; j < 2; j++)
        v_store(excess + j * ISO_LANES, v_add_int(sums[j][0], sums[j][1]));
}

V_INLINE void find_row_excess(const iso_word *words, int strips, iso_word *excess)
{
    vec sums[ISO_LANES], total = v_zero();
    UNROLLED (int i = 0; i < ISO_LANES; i++, words += ISO_BLOCK_WORDS) {
        sums[i] = v_dot(v_zero(), v_load(words), v_load(words + PARTNER));
        if (strips > 1)
            sums[i] =
                v_dot(sums[i], v_load(words + ISO_STRIP_WORDS), v_load(words + ISO_STRIP_WORDS + PARTNER));
    }
    v_transpose(sums);
    UNROLLED (int w = 0; w < PAIRS; w++)
        total = v_add_int(total, sums[w]);
    v_store(excess, total);
}

#endif
