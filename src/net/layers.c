/* The layers with weights, those along one dimension, and the losses on labels. */
#include <stdio.h>
#include <stdlib.h>

#include "arith/control.h"
#include "base/error.h"
#include "net/net.h"

static iso_dims with_last(iso_dims dims, int size)
{
    dims.sizes[dims.rank - 1] = size;
    return dims;
}

iso_var *iso_nn_linear(iso_net *net, iso_var *x, iso_var *weight, iso_var *bias)
{
    if (!iso_net_takes_batch(net, "linear", x, 2) || !iso_net_takes(net, "linear", weight))
        return NULL;
    const int outputs = weight->dims.sizes[0];
    if (outputs == ISO_BATCH || !iso_same_dims(weight->dims, ISO_DIMS(outputs, iso_last_size(x))))
        return iso_net_refuse(net, "linear: input is %s, so weight \"%s\" must be [*, %d], not %s",
                              ISO_SPELL(x->dims), iso_var_name(weight), iso_last_size(x),
                              ISO_SPELL(weight->dims));
    if (bias && !iso_net_takes_dims(net, "linear", "bias", bias, ISO_DIMS(outputs)))
        return NULL;
    return iso_net_append(net, "linear",
                          (iso_var){ISO_VAR_LINEAR, with_last(x->dims, outputs), {x, weight, bias}});
}

iso_var *iso_nn_matmul(iso_net *net, iso_var *a, iso_var *b)
{
    if (!iso_net_takes_batch(net, "matmul", a, 3) || !iso_net_takes(net, "matmul", b))
        return NULL;
    iso_dims expected = with_last(a->dims, iso_last_size(b));
    expected.sizes[expected.rank - 2] = iso_last_size(a);
    if (!iso_same_dims(b->dims, expected))
        return iso_net_refuse(net, "matmul: the first input is %s, so the second must be %s, not %s",
                              ISO_SPELL(a->dims), ISO_SPELL(expected), ISO_SPELL(b->dims));
    return iso_net_append(net, "matmul",
                          (iso_var){ISO_VAR_MATMUL, with_last(a->dims, iso_last_size(b)), {a, b}});
}

/* Both are uniform within 1 / sqrt(inputs). */
static void draw_pair(iso_net *net, const char *name, iso_dims dims, iso_var *pair[2])
{
    ISO_DEFAULT_FLOATS;
    const float bound = (float)(1 / sqrt((double)iso_size_from(dims, 1)));
    for (int i = 0; i < 2; i++) {
        char *full;
        if (!name)
            iso_net_refuse(net, "a layer's parameters need a name");
        else if (asprintf(&full, "%s.%s", name, i ? "bias" : "weight") < 0)
            iso_net_fail(net, iso_no_memory());
        else
            pair[i] = iso_net_parameter(net, full, i ? ISO_DIMS(dims.sizes[0]) : dims, ISO_UNIFORM, bound),
            free(full);
    }
}

iso_var *iso_nn_dense(iso_net *net, const char *name, iso_var *x, int outputs)
{
    iso_var *pair[2] = {0};
    if (iso_net_takes_batch(net, "linear", x, 2))
        draw_pair(net, name, ISO_DIMS(outputs, iso_last_size(x)), pair);
    return iso_nn_linear(net, x, pair[0], pair[1]);
}

iso_var *iso_nn_conv(iso_net *net, const char *name, iso_var *x, int outputs, iso_window window)
{
    iso_var *pair[2] = {0};
    if (iso_net_takes_batch(net, "conv2d", x, 4))
        draw_pair(net, name, ISO_DIMS(outputs, x->dims.sizes[1], window.kernel[0], window.kernel[1]), pair);
    return iso_nn_conv2d(net, x, pair[0], pair[1], window);
}

/* The input that `x` is or reshapes, since the host checks and indexes integers before a run. */
static iso_var *integers_of(iso_net *net, const char *op, iso_var *x)
{
    if (!iso_net_takes(net, op, x))
        return NULL;
    while (x->kind == ISO_VAR_RESHAPE)
        x = x->in[0];
    return x->integers ? x : iso_net_refuse(net, "%s: ids and labels must be an input of integers", op);
}

iso_var *iso_nn_embedding(iso_net *net, iso_var *ids, iso_var *table)
{
    iso_var *input = integers_of(net, "embedding", ids);
    if (!input || !iso_net_takes(net, "embedding", table))
        return NULL;
    if (iso_is_batched(table) || table->dims.rank != 2 || ids->dims.rank == ISO_MAX_RANK)
        return iso_net_refuse(net,
                              "embedding: ids %s cannot index table \"%s\", %s; it must be [entries, width]",
                              ISO_SPELL(ids->dims), iso_var_name(table), ISO_SPELL(table->dims));
    iso_dims dims = ids->dims;
    dims.sizes[dims.rank++] = iso_last_size(table);
    return iso_net_append(net, "embedding", (iso_var){ISO_VAR_EMBEDDING, dims, {input, table}});
}

/* ---- Along the last dimension. ---- */

static iso_var *reduced(iso_net *net, iso_var *x, bool largest)
{
    return x ? iso_net_append(net, "sum",
                              (iso_var){ISO_VAR_REDUCE, with_last(x->dims, 1), {x}, .largest = largest})
             : NULL;
}

static iso_var *sum(iso_net *net, iso_var *x)
{
    return reduced(net, x, false);
}

static iso_var *softmax(iso_net *net, iso_var *x)
{
    iso_var *terms = iso_net_formula(net, "softmax", "exp(a - b)", NULL, x, reduced(net, x, true));
    return iso_net_formula(net, "softmax", "a / b", NULL, terms, sum(net, terms));
}

static iso_var *log_softmax(iso_net *net, iso_var *x)
{
    iso_var *top = reduced(net, x, true);
    iso_var *sums = sum(net, iso_net_formula(net, "log_softmax", "exp(a - b)", NULL, x, top));
    return iso_net_formula(net, "log_softmax", "a - b - c", NULL, x, top,
                           iso_net_formula(net, "log_softmax", "log(a)", NULL, sums));
}

static iso_var *along(iso_net *net, const char *op, iso_var *x, int dim, iso_var *layer(iso_net *, iso_var *))
{
    if (!iso_net_takes_dim(net, op, x, &dim))
        return NULL;
    return iso_nn_transpose(net, layer(net, iso_nn_transpose(net, x, dim, -1)), dim, -1);
}

iso_var *iso_nn_sum(iso_net *net, iso_var *x, int dim)
{
    return along(net, "sum", x, dim, sum);
}

iso_var *iso_nn_softmax(iso_net *net, iso_var *x, int dim)
{
    return along(net, "softmax", x, dim, softmax);
}

iso_var *iso_nn_log_softmax(iso_net *net, iso_var *x, int dim)
{
    return along(net, "log_softmax", x, dim, log_softmax);
}

/* ---- Norms. ---- */

static bool takes_norm(iso_net *net, const char *op, iso_var *x, int dim, iso_var *weight, iso_var *bias,
                       float epsilon)
{
    if (!(epsilon >= 0))
        iso_net_refuse(net, "%s: epsilon is %g, but cannot be negative", op, epsilon);
    if (!iso_net_takes_batch(net, op, x, 2) || !iso_net_takes_dim(net, op, x, &dim))
        return false;
    const iso_dims vector = ISO_DIMS(x->dims.sizes[dim]);
    return (!weight || iso_net_takes_dims(net, op, "weight", weight, vector)) &&
           (!bias || iso_net_takes_dims(net, op, "bias", bias, vector));
}

/* Value i is first + i * step. */
static iso_var *ramp(iso_net *net, int count, int first, int step)
{
    float *values = malloc(count * sizeof *values);
    if (!values)
        return iso_net_fail(net, iso_no_memory());
    for (int i = 0; i < count; i++)
        values[i] = (float)(first + i * step);
    iso_var *x = iso_net_constant(net, ISO_DIMS(count), values);
    free(values);
    return x;
}

iso_var *iso_nn_rms_norm(iso_net *net, iso_var *x, iso_var *weight, float epsilon)
{
    if (!takes_norm(net, "rms_norm", x, -1, weight, NULL, epsilon))
        return NULL;
    weight = weight ? weight : ramp(net, iso_last_size(x), 1, 0);
    return iso_net_append(net, "rms_norm",
                          (iso_var){ISO_VAR_RMS_NORM, x->dims, {x, weight}, .epsilon = epsilon});
}

/* A layer norm is the RMS norm of values less their mean. */
static iso_var *normalized(iso_net *net, iso_var *x, iso_var *weight, float epsilon)
{
    ISO_DEFAULT_FLOATS;
    const float count = x ? (float)iso_last_size(x) : 1;
    iso_var *mean = iso_net_formula(net, "norm", "a / p", &count, sum(net, x));
    return iso_nn_rms_norm(net, iso_net_formula(net, "norm", "a - b", NULL, x, mean), weight, epsilon);
}

iso_var *iso_nn_layer_norm(iso_net *net, iso_var *x, iso_var *weight, iso_var *bias, float epsilon)
{
    if (!takes_norm(net, "layer_norm", x, -1, weight, bias, epsilon))
        return NULL;
    iso_var *y = normalized(net, x, weight, epsilon);
    return bias ? iso_nn_add(net, y, bias) : y;
}

iso_var *iso_nn_group_norm(iso_net *net, iso_var *x, int groups, iso_var *weight, iso_var *bias,
                           float epsilon)
{
    if (!takes_norm(net, "group_norm", x, 1, weight, bias, epsilon))
        return NULL;
    const int channels = x->dims.sizes[1];
    if (groups < 1 || channels % groups)
        return iso_net_refuse(net, "group_norm: input is %s, and its %d channels do not make %d equal groups",
                              ISO_SPELL(x->dims), channels, groups);
    iso_var *y =
        normalized(net, iso_nn_reshape(net, x, ISO_DIMS(ISO_BATCH, groups, x->size / groups)), NULL, epsilon);
    y = iso_nn_reshape(net, y, ISO_DIMS(ISO_BATCH, channels, x->size / channels));
    if (weight)
        y = iso_nn_multiply(net, y, iso_nn_reshape(net, weight, ISO_DIMS(channels, 1)));
    if (bias)
        y = iso_nn_add(net, y, iso_nn_reshape(net, bias, ISO_DIMS(channels, 1)));
    return iso_nn_reshape(net, y, x->dims);
}

/* ---- Losses on labels. ---- */

/* The labels' input, once their shape fits. */
static iso_var *labels_for(iso_net *net, const char *op, const iso_var *x, iso_var *labels)
{
    enum { MAX_CLASSES = 1 << 24 }; /* floats count exactly up to here */
    if (!iso_net_takes_batch(net, op, x, 2) || iso_last_size(x) > MAX_CLASSES)
        return iso_net_refuse(net, "%s: there are over %d classes", op, MAX_CLASSES);
    iso_dims dims = x->dims;
    dims.rank--;
    return iso_net_takes_dims(net, op, "labels", labels, dims) ? integers_of(net, op, labels) : NULL;
}

iso_var *iso_nn_cross_entropy(iso_net *net, iso_var *logits, iso_var *labels)
{
    iso_var *input = labels_for(net, "cross_entropy", logits, labels);
    if (!input)
        return NULL;
    iso_var *losses = iso_net_append(
        net, "cross_entropy", (iso_var){ISO_VAR_CROSS_ENTROPY, labels->dims, {logits}, .labels = input});
    losses = iso_net_formula(net, "cross_entropy", "where(b < 0, 0, a)", NULL, losses, labels);
    if (losses)
        losses->fills_ignored = false;
    return losses;
}

iso_var *iso_nn_nll(iso_net *net, iso_var *log_probs, iso_var *labels)
{
    iso_var *input = labels_for(net, "nll", log_probs, labels);
    if (!input)
        return NULL;
    iso_var *classes = ramp(net, iso_last_size(log_probs), 0, 1);
    iso_var *column = iso_nn_reshape(net, labels, with_last(log_probs->dims, 1));
    iso_var *losses =
        sum(net, iso_net_formula(net, "nll", "where(b == c, -a, 0)", NULL, log_probs, column, classes));
    if (losses)
        losses->labels = input;
    return iso_nn_reshape(net, losses, labels->dims);
}
