/* Small products and transposes of words, in cache. */
#include "shared.h"

V_INLINE void multiply_micro(bool exact, bool continues, int vecs, broadcast a, const iso_word *b, int b_step,
                             int depth, float *c, int c_step)
{
    vec sums[MICRO_ROWS][MICRO_VECS];
    UNROLLED (int i = 0; i < MICRO_ROWS; i++)
        UNROLLED (int j = 0; j < vecs; j++)
            sums[i][j] = !exact && continues ? v_load(c + i * c_step + j * ISO_LANES) : v_zero();
    const iso_word *down = a.words;
    TWICE_UNROLLED (int w = 0; w < depth; w++, down += a.word_step, b += b_step)
        v_multiply_step(exact, MICRO_ROWS, vecs, down, a.row_step, b, sums);
    UNROLLED (int i = 0; i < MICRO_ROWS; i++)
        UNROLLED (int j = 0; j < vecs; j++)
            v_store(c + i * c_step + j * ISO_LANES, exact ? v_from_int(sums[i][j]) : sums[i][j]);
}

V_INLINE void multiply_all(bool exact, bool continues, broadcast a, int rows, const iso_word *b, int b_step,
                           int cols, int depth, float *c, int c_step)
{
    for (int j = 0; j < cols; j += MICRO_VECS * ISO_LANES)
        for (int i = 0; i < rows; i += MICRO_ROWS) {
            const broadcast from = {(const iso_word *)a.words + i * a.row_step, a.row_step, a.word_step};
            if (MICRO_VECS > 1 && cols - j <= ISO_LANES)
                multiply_micro(exact, continues, 1, from, b + j, b_step, depth, c + i * c_step + j, c_step);
            else
                multiply_micro(exact, continues, MICRO_VECS, from, b + j, b_step, depth, c + i * c_step + j,
                               c_step);
        }
}

void iso_multiply_words(word_kind kind, broadcast a, int rows, const void *b, int b_step, int cols, int depth,
                        float *c, int c_step)
{
    /* Constant steps free the registers that would hold each row's address. */
    if (kind != EXACT_WORDS)
        multiply_all(false, kind == MORE_FLOAT_WORDS, a, rows, b, b_step, cols, depth, c, c_step);
    else if (a.row_step == 1)
        multiply_all(true, false, (broadcast){a.words, 1, a.word_step}, rows, b, b_step, cols, depth, c,
                     c_step);
    else if (a.row_step == ISO_RUN / 2 && a.word_step == 1)
        multiply_all(true, false, (broadcast){a.words, ISO_RUN / 2, 1}, rows, b, b_step, cols, depth, c,
                     c_step);
    else
        multiply_all(true, false, a, rows, b, b_step, cols, depth, c, c_step);
}

void iso_transpose(const void *from, int from_step, int rows, int cols, void *to, int to_step)
{
    for (int row = 0; row < rows; row += ISO_LANES)
        for (int col = 0; col < cols; col += ISO_LANES) {
            vec square[ISO_LANES];
            UNROLLED (int i = 0; i < ISO_LANES; i++)
                square[i] = v_load((const iso_word *)from + (row + i) * from_step + col);
            v_transpose(square);
            UNROLLED (int i = 0; i < ISO_LANES; i++)
                v_store((iso_word *)to + (col + i) * to_step + row, square[i]);
        }
}
