/* Formulas, how their operands broadcast, and the layers that are one formula. */
#include <stdlib.h>

#include "arith/control.h"
#include "base/error.h"
#include "net/net.h"
#include "ops/expression.h"

/* The size of `x` in dimension i of `rank`, with the last ones aligned. */
static int size_at(const iso_var *x, int rank, int i)
{
    return i < rank - x->dims.rank ? 1 : x->dims.sizes[i - (rank - x->dims.rank)];
}

static bool broadcast_dims(iso_net *net, const char *op, iso_var *y)
{
    y->dims = y->in[0]->dims;
    for (int n = 1; n < ISO_FORMULA_OPERANDS && y->in[n]; n++) {
        const iso_var so_far = *y;
        y->dims.rank = ISO_MAX(y->dims.rank, y->in[n]->dims.rank);
        for (int i = 0; i < y->dims.rank; i++) {
            const int a = size_at(&so_far, y->dims.rank, i), b = size_at(y->in[n], y->dims.rank, i);
            y->dims.sizes[i] = a == 1 ? b : a;
            if ((a != b && a != 1 && b != 1) || (i && y->dims.sizes[i] == ISO_BATCH))
                iso_net_refuse(net, "%s: inputs are %s and %s, which do not broadcast", op,
                               ISO_SPELL(so_far.dims), ISO_SPELL(y->in[n]->dims));
        }
    }
    return iso_net_takes_size(net, op, y->dims);
}

/* The first dimension from which `x` has only ones. */
static int ones_from(const iso_var *x, int rank)
{
    int first = rank;
    while (first > 0 && size_at(x, rank, first - 1) == 1)
        first--;
    return first;
}

/* Whether `x` is one column when `y` is a matrix whose rows hold the dimensions from `split` on. */
static bool is_column(const iso_var *x, const iso_var *y, int split)
{
    return ones_from(x, y->dims.rank) <= split &&
           x->size * iso_size_from(y->dims, split) == iso_size_from(y->dims, 0);
}

/* A row holds every dimension in which an operand without the batch varies; failing that, those along which
 * some operand repeats. */
static int choose_split(const iso_var *y)
{
    const int rank = y->dims.rank;
    int split = rank;
    for (int n = 0; n < ISO_FORMULA_OPERANDS && y->in[n]; n++)
        for (int i = 0; iso_is_batched(y->in[n]) != iso_is_batched(y) && i < split; i++)
            if (size_at(y->in[n], rank, i) != 1)
                split = i;
    for (int n = 0; split == rank && n < ISO_FORMULA_OPERANDS && y->in[n]; n++)
        if (iso_is_batched(y->in[n]) == iso_is_batched(y) &&
            is_column(y->in[n], y, ones_from(y->in[n], rank)))
            split = ones_from(y->in[n], rank);
    return split;
}

/* Leaves each operand whole, one row, one column or one value. */
static void fit_operands(iso_net *net, iso_var *y)
{
    const int split = choose_split(y), size = (int)iso_size_from(y->dims, 0);
    iso_dims row = {y->dims.rank - split};
    memcpy(row.sizes, y->dims.sizes + split, row.rank * sizeof *row.sizes);
    for (int n = 0; n < ISO_FORMULA_OPERANDS && y->in[n]; n++) {
        iso_var *x = y->in[n];
        const bool is_row = iso_is_batched(x) != iso_is_batched(y);
        if (is_row ? x->size > 1 : x->size < size && is_column(x, y, split))
            y->cols = (int)iso_size_from(row, 0);
        if (is_row ? x->size > 1 && x->size < y->cols : x->size < size && !is_column(x, y, split))
            y->in[n] = iso_net_expand(net, x, is_row ? row : y->dims);
        if (x->size == size && !y->labels)
            y->labels = x->labels;
        y->fills_ignored = y->labels;
    }
}

/* If all operands are images of one shape that windows made, or single values, takes them as they lie. */
static bool takes_channels_last(iso_var *y)
{
    iso_var moved = *y;
    for (int n = 0; n < ISO_FORMULA_OPERANDS && y->in[n]; n++) {
        const iso_var *x = y->in[n];
        if (x->channels_last && iso_same_dims(x->dims, y->dims))
            moved.in[n] = x->channels_last, moved.dims = x->channels_last->dims;
        else if (x->size > 1 || iso_is_batched(x))
            return false;
    }
    if (!iso_is_batched(y))
        return false;
    *y = moved;
    return true;
}

static iso_status read_formula(const char *text, int count, const float *numbers, iso_expression *e)
{
    iso_expression slope;
    ISO_TRY(iso_parse_expression(text, count, numbers, e));
    for (int n = 0; n < count; n++)
        ISO_TRY(iso_derive_expression(e, n, ISO_FORMULA_OPERANDS, &slope));
    return ISO_OK;
}

static iso_var *append_formula(iso_net *net, const char *op, const char *text, const float *numbers,
                               iso_var y)
{
    ISO_DEFAULT_FLOATS;
    int count = 0;
    while (count < ISO_FORMULA_OPERANDS && (y.in[count] || !count))
        if (!iso_net_takes(net, op, y.in[count++]))
            return NULL;
    iso_expression e;
    const iso_status status = read_formula(text, count + (y.kind == ISO_VAR_DROPOUT), numbers, &e);
    if (status)
        return iso_net_fail(net, iso_fail(status, "%s \"%.200s\": %s", op, text, iso_error_message()));
    if (!broadcast_dims(net, op, &y))
        return NULL;
    const bool moved = takes_channels_last(&y);
    fit_operands(net, &y);
    iso_var *made = iso_net_append(net, op, y);
    if (!made || !(made->expression = malloc(sizeof e)))
        return iso_net_fail(net, iso_no_memory());
    *made->expression = e;
    return moved ? iso_net_channels_first(net, made) : made;
}

iso_var *iso_net_formula_of(iso_net *net, const char *op, const char *text, const float *numbers,
                            iso_var *const operands[ISO_FORMULA_OPERANDS])
{
    iso_var y = {ISO_VAR_EXPRESSION};
    memcpy(y.in, operands, sizeof y.in);
    return append_formula(net, op, text, numbers, y);
}

iso_var *iso_nn_formula(iso_net *net, const char *text, iso_var *const *operands, int count)
{
    if (!text || count < 1 || count > ISO_FORMULA_OPERANDS)
        return iso_net_refuse(net, "formula: it needs a text and 1 to %d operands", ISO_FORMULA_OPERANDS);
    iso_var y = {ISO_VAR_EXPRESSION};
    for (int n = 0; n < count; n++)
        if (!iso_net_takes(net, "formula", y.in[n] = operands[n]))
            return NULL;
    return append_formula(net, "formula", text, NULL, y);
}

static iso_var *of_two(iso_net *net, const char *op, const char *text, float number, iso_var *a, iso_var *b)
{
    return iso_net_takes(net, op, b) ? iso_net_formula(net, op, text, &number, a, b) : NULL;
}

iso_var *iso_nn_add(iso_net *net, iso_var *a, iso_var *b)
{
    return of_two(net, "add", "a + b", 0, a, b);
}

iso_var *iso_nn_multiply(iso_net *net, iso_var *a, iso_var *b)
{
    return of_two(net, "multiply", "a * b", 0, a, b);
}

iso_var *iso_nn_axpy(iso_net *net, float scale, iso_var *x, iso_var *y)
{
    return of_two(net, "axpy", "fma(p, a, b)", scale, x, y);
}

iso_var *iso_nn_affine(iso_net *net, iso_var *x, float scale, float shift)
{
    ISO_DEFAULT_FLOATS;
    const float numbers[] = {scale, shift};
    if (iso_net_takes(net, "affine", x) && x->kind == ISO_VAR_SCORES && x->scale == 1 && isnormal(scale) &&
        scale > 0 && shift == 0)
        return iso_net_scale_scores(net, x, scale);
    return iso_net_formula(net, "affine", "fma(p, a, q)", numbers, x);
}

iso_var *iso_nn_relu(iso_net *net, iso_var *x)
{
    iso_var *y = iso_net_formula(net, "relu", "where(a <= 0, 0, a)", NULL, x);
    if (y)
        y->relu_of = x;
    return y;
}

iso_var *iso_nn_silu(iso_net *net, iso_var *x)
{
    return iso_net_formula(net, "silu", "a * sigmoid(a)", NULL, x);
}

iso_var *iso_nn_gelu(iso_net *net, iso_var *x)
{
    return iso_net_formula(net, "gelu", "a * fma(erf(a * 0.70710678), 0.5, 0.5)", NULL, x);
}

iso_var *iso_nn_sigmoid(iso_net *net, iso_var *x)
{
    return iso_net_formula(net, "sigmoid", "sigmoid(a)", NULL, x);
}

iso_var *iso_nn_tanh(iso_net *net, iso_var *x)
{
    return iso_net_formula(net, "tanh", "tanh(a)", NULL, x);
}

iso_var *iso_nn_mse(iso_net *net, iso_var *x, iso_var *target)
{
    if (!iso_net_takes(net, "mse", x) || !iso_net_takes_dims(net, "mse", "target", target, x->dims))
        return NULL;
    return iso_net_formula(net, "mse", "(a - b) * (a - b)", NULL, x, target);
}

iso_var *iso_nn_dropout(iso_net *net, iso_var *x, float probability)
{
    ISO_DEFAULT_FLOATS;
    if (!(probability >= 0 && probability <= 1))
        return iso_net_refuse(net, "dropout: the probability is %g, but must be from 0 to 1", probability);
    const float numbers[] = {probability, probability < 1 ? 1 / (1 - probability) : 0};
    return append_formula(net, "dropout", "where(noise(b) < p, 0, a * q)", numbers,
                          (iso_var){ISO_VAR_DROPOUT, .in = {x}});
}

iso_var *iso_nn_fill_triangle(iso_net *net, iso_var *x, int diagonal, float value)
{
    int dim = -2;
    if (!iso_net_takes_dim(net, "fill_triangle", x, &dim))
        return NULL;
    const int rows = x->dims.sizes[dim], cols = iso_last_size(x);
    float *mask = malloc((size_t)rows * cols * sizeof *mask);
    if (!mask)
        return iso_net_fail(net, iso_no_memory());
    for (int i = 0; i < rows * cols; i++)
        mask[i] = i % cols - i / cols > diagonal;
    iso_var *filled = iso_net_constant(net, ISO_DIMS(rows, cols), mask);
    free(mask);
    iso_var *y = of_two(net, "fill_triangle", "where(b, p, a)", value, x, filled);
    if (y && x->dots && value == -INFINITY) {
        y->dots = of_two(net, "fill_triangle", "where(b, p, a)", value, x->dots, filled);
        y->factors = x->factors;
    }
    return net->status ? NULL : y;
}
