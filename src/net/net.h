/* A net is a list of N-dimensional variables. A pass lowers those that one result needs to a graph of
 * matrices, and plans that. */
#ifndef ISO_NET_NET_H
#define ISO_NET_NET_H

#include "formats/safetensors.h"
#include "isobit/layers.h"
#include "runtime/plan.h"

/* Kernels index a tensor's values with an int, and lowering recurses once for each variable on a path. */
enum { ISO_MAX_VALUES = 1 << 30, ISO_MAX_DEPTH = 4096, ISO_CACHED_PASSES = 16 };

typedef enum {
    ISO_VAR_INPUT,
    ISO_VAR_STORED, /* a parameter, or without a name a constant */
    ISO_VAR_RESHAPE,
    ISO_VAR_EXPRESSION,
    ISO_VAR_DROPOUT, /* an expression whose second operand is a key */
    ISO_VAR_REMAP,
    ISO_VAR_REDUCE,
    ISO_VAR_LINEAR,
    ISO_VAR_MATMUL,
    ISO_VAR_CONVOLUTION, /* of an image, the filters, the turned filters and perhaps a bias */
    ISO_VAR_RMS_NORM,
    ISO_VAR_EMBEDDING,
    ISO_VAR_CROSS_ENTROPY,
    ISO_VAR_ATTENTION,
    ISO_VAR_CELLS,
    ISO_VAR_SCORES,
    ISO_VAR_MIX, /* of scores, values, dots and perhaps factors; it includes the partial softmax */
} iso_var_kind;

typedef struct {
    iso_buffer entries;
    int rows, cols;
} iso_table;

struct iso_var {
    iso_var_kind kind;
    iso_dims dims;
    iso_var *in[ISO_FORMULA_OPERANDS];
    const iso_net *net;
    int index, depth;
    int size; /* of one example, or of the whole if it has no batch dimension */
    char *name;

    bool integers, trained, has_gradient;
    iso_buffer values;
    iso_buffer gradient; /* of a parameter: that of the sum of the losses */
    float *input_gradient;
    size_t input_gradient_count;

    iso_expression *expression;
    int cols; /* in which an expression's smaller operands are one row or one column; 0 if any will do */
    iso_table table, inverse;
    int run, turned[2];
    bool largest;
    float epsilon;
    iso_heads heads;
    iso_convolution convolution;
    float scale; /* of scores; 0 for dots */
    /* The same scores as a partial softmax reads them, if they have kept that form. */
    iso_var *dots, *factors;
    iso_var *partial_softmax_of;

    /* The same image as [batch, height, width, channels], which windows read and write. Layers go through
     * this, so the image itself is seldom computed. */
    iso_var *channels_last;
    iso_var *relu_of;
    iso_var *labels;    /* of a loss; the ignored ones do not count in its mean */
    bool fills_ignored; /* a formula may have put something other than 0 in their places */
};

typedef struct iso_net_pass iso_net_pass;

struct iso_net {
    iso_runtime *runtime;
    iso_math math;
    uint64_t seed;
    iso_status status;
    char message[512];
    ISO_ARRAY(iso_var *) vars, parameters;
    iso_buffer zero;                         /* the table of a plain copy */
    iso_net_pass *passes[ISO_CACHED_PASSES]; /* the latest first */
    int64_t draws;                           /* batches that have drawn random numbers */
    int64_t targets;                         /* behind the gradients */
};

static inline bool iso_is_batched(const iso_var *x)
{
    return x->dims.sizes[0] == ISO_BATCH;
}

static inline int iso_last_size(const iso_var *x)
{
    return ISO_MAX(1, x->dims.sizes[x->dims.rank - 1]);
}

/* The product of the sizes from `first` on, without the batch; past ISO_MAX_VALUES, just some larger number.
 */
int64_t iso_size_from(iso_dims dims, int first);
bool iso_same_dims(iso_dims a, iso_dims b);

typedef struct {
    char text[96];
} iso_dims_text;

/* Such as "[batch, 3, 28]", until the end of the full expression. */
iso_dims_text iso_spell_dims(iso_dims dims);
#define ISO_SPELL(dims) (iso_spell_dims(dims).text)

/* These stick an error to the net, unless it has one, and yield NULL. The second takes the thread's message.
 */
__attribute__((format(printf, 2, 3))) iso_var *iso_net_refuse(iso_net *net, const char *format, ...);
iso_var *iso_net_fail(iso_net *net, iso_status status);

/* Whether building may go on with `x`. */
static inline bool iso_net_takes(iso_net *net, const char *op, const iso_var *x)
{
    if (x && x->net == net)
        return !net->status;
    iso_net_refuse(net, "%s: an operand is %s", op, x ? "from another net" : "missing");
    return false;
}

/* The same, where `x` must have a batch dimension and at least `rank` in all. */
bool iso_net_takes_batch(iso_net *net, const char *op, const iso_var *x, int rank);
/* The same, where `x` must have exactly these dimensions. */
bool iso_net_takes_dims(iso_net *net, const char *op, const char *role, const iso_var *x, iso_dims dims);
/* Turns `dim` into the index of a dimension of `x` other than the batch. */
bool iso_net_takes_dim(iso_net *net, const char *op, const iso_var *x, int *dim);
bool iso_net_takes_size(iso_net *net, const char *op, iso_dims dims);

/* Appends a copy of `var`. */
iso_var *iso_net_append(iso_net *net, const char *op, iso_var var);
iso_status iso_net_upload(iso_net *net, iso_buffer *buffer, const void *data, size_t bytes);

/* A formula of the library's own, on up to four operands that end at the first NULL. */
#define iso_net_formula(net, op, text, numbers, ...) \
    iso_net_formula_of(net, op, text, numbers, (iso_var *[ISO_FORMULA_OPERANDS]){__VA_ARGS__})
iso_var *iso_net_formula_of(iso_net *net, const char *op, const char *text, const float *numbers,
                            iso_var *const operands[ISO_FORMULA_OPERANDS]);

/* Room for a remap's table, or NULL. iso_net_remap frees it, and yields NULL for NULL. */
int32_t *iso_net_table(iso_net *net, const char *op, iso_dims dims, int run, int64_t width);
iso_var *iso_net_remap(iso_net *net, iso_var *x, iso_dims dims, int32_t *table, int run, int width,
                       bool largest);
/* Dimension i of the result is dimension order[i] of `x`. */
iso_var *iso_net_permute(iso_net *net, iso_var *x, const int order[ISO_MAX_RANK]);
/* Repeats `x` to fill `dims`, to which it broadcasts. */
iso_var *iso_net_expand(iso_net *net, iso_var *x, iso_dims dims);
iso_var *iso_net_channels_first(iso_net *net, iso_var *channels_last);

/* `scores` of the kind ISO_VAR_SCORES, under another scale. */
iso_var *iso_net_scale_scores(iso_net *net, const iso_var *scores, float scale);

void iso_net_forget_passes(iso_net *net);

/* A tensor of a safetensors file, and its place on the device. */
typedef struct {
    const char *name;
    iso_dims dims;
    iso_buffer *buffer;
    iso_stored_type type;
} iso_net_entry;

iso_status iso_net_save_entries(iso_net *net, const iso_net_entry *entries, size_t count,
                                const char *const *metadata, const char *path);
/* Changes nothing unless the file holds exactly these. Allocates the buffers that are empty. */
iso_status iso_net_load_entries(iso_net *net, const iso_net_entry *entries, size_t count,
                                const iso_safetensors *file);

#endif
