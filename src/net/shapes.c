/* The layers that only move values, each as the table of a remap. */
#include <stdlib.h>

#include "base/error.h"
#include "net/net.h"

enum { MAX_TABLE = 1 << 28 };

static int32_t *new_table(iso_net *net, const char *op, int64_t rows, int64_t cols)
{
    if (cols > MAX_TABLE || rows * cols > MAX_TABLE) {
        iso_net_refuse(net, "%s: one example would take over %d separate moves", op, MAX_TABLE);
        return NULL;
    }
    int32_t *table = malloc(rows * cols * sizeof *table);
    if (!table)
        iso_net_fail(net, iso_no_memory());
    return table ? memset(table, -1, rows * cols * sizeof *table) : NULL;
}

int32_t *iso_net_table(iso_net *net, const char *op, iso_dims dims, int run, int64_t width)
{
    return iso_net_takes_size(net, op, dims) ? new_table(net, op, iso_size_from(dims, 0) / run, width) : NULL;
}

static void store_table(iso_net *net, iso_table *table, const int32_t *entries)
{
    const iso_status status =
        iso_net_upload(net, &table->entries, entries, (size_t)table->rows * table->cols * sizeof *entries);
    if (status)
        iso_net_fail(net, status);
}

static void invert_table(iso_net *net, iso_var *y, const int32_t *table)
{
    const int count = y->table.rows * y->table.cols;
    iso_table *inverse = &y->inverse;
    *inverse = (iso_table){.rows = y->in[0]->size / y->run, .cols = 1};
    int *readers = calloc(inverse->rows, sizeof *readers);
    if (!readers) {
        iso_net_fail(net, iso_no_memory());
        return;
    }
    for (int i = 0; i < count; i++)
        if (table[i] >= 0 && ++readers[table[i]] > inverse->cols)
            inverse->cols++;
    int32_t *entries = new_table(net, "the gradient", inverse->rows, inverse->cols);
    for (int i = count; entries && i-- > 0;)
        if (table[i] >= 0)
            entries[table[i] * inverse->cols + --readers[table[i]]] = i / y->table.cols;
    if (entries)
        store_table(net, inverse, entries);
    free(entries);
    free(readers);
}

/* Notes it if the table transposes a stack of matrices, which a back end can do faster than look it up. */
static void find_turn(const int32_t *table, int units, int turned[2])
{
    const int cols = units > 1 ? table[1] : 0;
    int rows = 1;
    while (cols > 1 && rows < units && table[rows] == (int64_t)rows * cols)
        rows++;
    bool turns = rows > 1 && units % ((int64_t)rows * cols) == 0;
    for (int i = 0; turns && i < units; i++)
        turns = table[i] == i - i % (rows * cols) + i % rows * cols + i / rows % cols;
    if (turns)
        turned[0] = rows, turned[1] = cols;
}

iso_var *iso_net_remap(iso_net *net, iso_var *x, iso_dims dims, int32_t *table, int run, int width,
                       bool largest)
{
    const iso_var remap = {ISO_VAR_REMAP, dims, {x}, .run = run, .largest = largest};
    iso_var *y = table ? iso_net_append(net, "remap", remap) : NULL;
    if (y) {
        y->table = (iso_table){.rows = y->size / run, .cols = width};
        if (run == 1 && width == 1 && !largest && y->size == x->size)
            find_turn(table, y->size, y->turned);
        store_table(net, &y->table, table);
        invert_table(net, y, table);
    }
    free(table);
    return net->status ? NULL : y;
}

static int stride_of(const iso_var *x, int dim)
{
    return (int)iso_size_from(x->dims, dim + 1);
}

/* The result steps through `x` by `strides`, from `offset`. */
static iso_var *strided(iso_net *net, const char *op, iso_var *x, iso_dims dims, const int *strides,
                        int offset)
{
    const int first = dims.sizes[0] == ISO_BATCH;
    int run = 1, end = dims.rank;
    for (; end > first && (strides[end - 1] == run || dims.sizes[end - 1] == 1); end--)
        run *= dims.sizes[end - 1];
    if (end == first && run == x->size)
        return iso_nn_reshape(net, x, dims);
    int32_t *table = iso_net_table(net, op, dims, run, 1);
    for (int unit = 0, units = (int)(iso_size_from(dims, 0) / run); table && unit < units; unit++) {
        int at = offset;
        for (int i = end - 1, rest = unit; i >= first; rest /= dims.sizes[i--])
            at += rest % dims.sizes[i] * strides[i];
        table[unit] = at / run;
    }
    return iso_net_remap(net, x, dims, table, run, 1, false);
}

iso_var *iso_net_permute(iso_net *net, iso_var *x, const int order[ISO_MAX_RANK])
{
    if (!iso_net_takes(net, "transpose", x))
        return NULL;
    iso_dims dims = x->dims;
    int strides[ISO_MAX_RANK] = {0};
    for (int i = 0; i < dims.rank; i++)
        dims.sizes[i] = x->dims.sizes[order[i]], strides[i] = stride_of(x, order[i]);
    return strided(net, "transpose", x, dims, strides, 0);
}

iso_var *iso_net_expand(iso_net *net, iso_var *x, iso_dims dims)
{
    int strides[ISO_MAX_RANK] = {0};
    for (int i = dims.rank, own = x->dims.rank; i-- > 0 && own-- > 0;)
        strides[i] = x->dims.sizes[own] == 1 ? 0 : stride_of(x, own);
    return strided(net, "broadcast", x, dims, strides, 0);
}

iso_var *iso_nn_reshape(iso_net *net, iso_var *x, iso_dims dims)
{
    if (!iso_net_takes(net, "reshape", x) || !iso_net_takes_size(net, "reshape", dims))
        return NULL;
    if (iso_size_from(dims, 0) != x->size || (dims.sizes[0] == ISO_BATCH) != iso_is_batched(x))
        return iso_net_refuse(net, "reshape: %s cannot become %s", ISO_SPELL(x->dims), ISO_SPELL(dims));
    if (iso_same_dims(dims, x->dims))
        return x;
    return iso_net_append(
        net, "reshape",
        (iso_var){ISO_VAR_RESHAPE, dims, {x}, .labels = x->labels, .fills_ignored = x->fills_ignored});
}

iso_var *iso_nn_flatten(iso_net *net, iso_var *x)
{
    if (!iso_net_takes_batch(net, "flatten", x, 2))
        return NULL;
    return iso_nn_reshape(net, x, ISO_DIMS(ISO_BATCH, x->size));
}

iso_var *iso_nn_transpose(iso_net *net, iso_var *x, int dim, int other_dim)
{
    if (!iso_net_takes_dim(net, "transpose", x, &dim) || !iso_net_takes_dim(net, "transpose", x, &other_dim))
        return NULL;
    int order[ISO_MAX_RANK];
    for (int i = 0; i < ISO_MAX_RANK; i++)
        order[i] = i == dim ? other_dim : i == other_dim ? dim : i;
    return iso_net_permute(net, x, order);
}

static int common_divisor(int a, int b)
{
    return b ? common_divisor(b, a % b) : a;
}

/* `x` with dimension `dim` cut or padded with zeros to `length`, from `start`, which may be negative. */
static iso_var *shifted(iso_net *net, const char *op, iso_var *x, int dim, int start, int length)
{
    iso_dims dims = x->dims;
    dims.sizes[dim] = length;
    const int unit = common_divisor(common_divisor(x->dims.sizes[dim], length), abs(start));
    const int run = unit * stride_of(x, dim), from = x->dims.sizes[dim] / unit, to = length / unit;
    int32_t *table = iso_net_table(net, op, dims, run, 1);
    for (int i = 0, units = x->size / run / from * to; table && i < units; i++) {
        const int place = i % to + start / unit;
        if (place >= 0 && place < from)
            table[i] = i / to * from + place;
    }
    return iso_net_remap(net, x, dims, table, run, 1, false);
}

iso_var *iso_nn_narrow(iso_net *net, iso_var *x, int dim, int start, int length)
{
    if (!iso_net_takes_dim(net, "narrow", x, &dim))
        return NULL;
    if (start < 0 || length < 1 || start > x->dims.sizes[dim] - length)
        return iso_net_refuse(net, "narrow: input is %s, so dimension %d has no %d entries from %d on",
                              ISO_SPELL(x->dims), dim, length, start);
    return shifted(net, "narrow", x, dim, start, length);
}

/* Joining halves keeps each value's moves to the logarithm of the count. */
iso_var *iso_nn_concatenate(iso_net *net, iso_var *const *parts, int count, int dim)
{
    if (count < 2)
        return iso_net_takes_dim(net, "concatenate", count == 1 ? parts[0] : NULL, &dim) ? parts[0] : NULL;
    iso_var *a = iso_nn_concatenate(net, parts, count / 2, dim);
    iso_var *b = iso_nn_concatenate(net, parts + count / 2, count - count / 2, dim);
    if (!b || !iso_net_takes_dim(net, "concatenate", a, &dim))
        return NULL;
    iso_dims dims = a->dims;
    dims.sizes[dim] = b->dims.sizes[dim];
    if (!iso_same_dims(dims, b->dims))
        return iso_net_refuse(net, "concatenate: %s and %s differ in more than dimension %d",
                              ISO_SPELL(a->dims), ISO_SPELL(b->dims), dim);
    dims.sizes[dim] = (int)ISO_MIN((int64_t)a->dims.sizes[dim] + b->dims.sizes[dim], INT32_MAX);
    if (!iso_net_takes_size(net, "concatenate", dims))
        return NULL;
    iso_var *left = shifted(net, "concatenate", a, dim, 0, dims.sizes[dim]);
    return iso_nn_add(net, left, shifted(net, "concatenate", b, dim, -a->dims.sizes[dim], dims.sizes[dim]));
}
