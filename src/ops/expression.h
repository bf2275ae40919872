/* Reading, differentiating and evaluating element-wise expressions. C and CUDA both compile this. */
#ifndef ISO_OPS_EXPRESSION_H
#define ISO_OPS_EXPRESSION_H

#include "graph/view.h"

/* An operand with one row, or one column, repeats it. */
ISO_INLINE const float *iso_operand_at(const iso_view *operand, int row, int col)
{
    return iso_row(operand, operand->rows == 1 ? 0 : row) + (operand->cols == 1 ? 0 : col);
}

ISO_INLINE float iso_expression_value(const iso_expression *e, const iso_call *call, int row, int col)
{
    const uint32_t place = (uint32_t)row * call->out[0].cols + col;
    float values[ISO_MAX_TERMS], value = 0;
    for (int n = 0; n < e->count; values[n++] = value) {
        const iso_term t = e->terms[n];
        value = t.kind == ISO_TERM_NUMBER ? t.number
                : t.kind == ISO_TERM_OPERAND
                    ? *iso_operand_at(&call->in[t.of[0]], row, col)
                    : iso_term_value(t.kind, values[t.of[0]], values[t.of[1]], values[t.of[2]], place);
    }
    return value;
}

/* Reads the language of iso_nn_formula. Only the library's own texts have `numbers`, which p, q, r and s
 * stand for, and may call noise(key). */
iso_status iso_parse_expression(const char *text, int operands, const float *numbers, iso_expression *e);

/* The derivative by one operand, times operand number `dy`. It has no terms if it is zero everywhere. */
iso_status iso_derive_expression(const iso_expression *e, int operand, int dy, iso_expression *derivative);

/* These append a term unless it is there already, and give its number. If there is no room, they leave a
 * count past ISO_MAX_TERMS. */
int iso_term_of(iso_expression *e, iso_term_kind kind, int a, int b, int c);
int iso_number_term(iso_expression *e, float number);
/* Keeps only the terms that term `result` needs. Fails if any has found no room. */
iso_status iso_finish_expression(iso_expression *e, int result);

#endif
