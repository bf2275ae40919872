/* Layers and losses, with gradients. Shapes and results are those of torch.nn.functional. A negative `dim`
 * counts from the end, and no layer moves, cuts or sums over the batch dimension. */
#ifndef ISOBIT_LAYERS_H
#define ISOBIT_LAYERS_H

#include "isobit/graph.h"

/* ---- Element by element. Operands broadcast as in NumPy. ---- */

enum { ISO_FORMULA_OPERANDS = 4 };

/* An op of your own, such as "a * sigmoid(1.702 * a)". Its derivatives follow from the text, which holds:
 *   the operands a, b, c and d, and numbers, inf among them
 *   + - * / and brackets; and < <= > >= ==, which give 1 or 0
 *   sqrt, exp, exp2, log, log2, sigmoid, tanh, erf, abs, min, max, fma and where(condition, then, otherwise)
 */
ISO_API iso_var *iso_nn_formula(iso_net *net, const char *text, iso_var *const *operands, int count);

ISO_API iso_var *iso_nn_add(iso_net *net, iso_var *a, iso_var *b);
ISO_API iso_var *iso_nn_multiply(iso_net *net, iso_var *a, iso_var *b);
/* scale * x + y, and scale * x + shift. */
ISO_API iso_var *iso_nn_axpy(iso_net *net, float scale, iso_var *x, iso_var *y);
ISO_API iso_var *iso_nn_affine(iso_net *net, iso_var *x, float scale, float shift);

ISO_API iso_var *iso_nn_relu(iso_net *net, iso_var *x);
ISO_API iso_var *iso_nn_silu(iso_net *net, iso_var *x);
ISO_API iso_var *iso_nn_gelu(iso_net *net, iso_var *x);
ISO_API iso_var *iso_nn_sigmoid(iso_net *net, iso_var *x);
ISO_API iso_var *iso_nn_tanh(iso_net *net, iso_var *x);

/* In a batch that is `training`, zeroes each value with this probability and scales up the rest. */
ISO_API iso_var *iso_nn_dropout(iso_net *net, iso_var *x, float probability);
/* In the last two dimensions, puts `value` wherever column - row > diagonal. */
ISO_API iso_var *iso_nn_fill_triangle(iso_net *net, iso_var *x, int diagonal, float value);

/* ---- Shapes. ---- */

/* `dims` starts with ISO_BATCH if `x` does. */
ISO_API iso_var *iso_nn_reshape(iso_net *net, iso_var *x, iso_dims dims);
/* To [batch, everything else]. */
ISO_API iso_var *iso_nn_flatten(iso_net *net, iso_var *x);
ISO_API iso_var *iso_nn_transpose(iso_net *net, iso_var *x, int dim, int other_dim);
ISO_API iso_var *iso_nn_concatenate(iso_net *net, iso_var *const *parts, int count, int dim);
ISO_API iso_var *iso_nn_narrow(iso_net *net, iso_var *x, int dim, int start, int length);

/* ---- Along one dimension. ---- */

/* The dimension stays, with a size of 1. */
ISO_API iso_var *iso_nn_sum(iso_net *net, iso_var *x, int dim);
ISO_API iso_var *iso_nn_softmax(iso_net *net, iso_var *x, int dim);
ISO_API iso_var *iso_nn_log_softmax(iso_net *net, iso_var *x, int dim);

/* [batch, ..., rows, depth] times [batch, ..., depth, columns], in f32 whatever the net's arithmetic. */
ISO_API iso_var *iso_nn_matmul(iso_net *net, iso_var *a, iso_var *b);

/* ---- Layers with weights, which have no batch dimension. Any bias, and a norm's weight, may be NULL. ----
 */

/* `weight` is [out, in]. */
ISO_API iso_var *iso_nn_linear(iso_net *net, iso_var *x, iso_var *weight, iso_var *bias);
/* `ids` is an input of integers, and `table` is [entries, width]. */
ISO_API iso_var *iso_nn_embedding(iso_net *net, iso_var *ids, iso_var *table);

/* Over the last dimension. */
ISO_API iso_var *iso_nn_rms_norm(iso_net *net, iso_var *x, iso_var *weight, float epsilon);
ISO_API iso_var *iso_nn_layer_norm(iso_net *net, iso_var *x, iso_var *weight, iso_var *bias, float epsilon);
/* `x` is [batch, channels, ...]. */
ISO_API iso_var *iso_nn_group_norm(iso_net *net, iso_var *x, int groups, iso_var *weight, iso_var *bias,
                                   float epsilon);

/* Each pair is down, then across. A dilation of 0 is 1; a stride of 0 is 1, or in pooling the kernel. */
typedef struct {
    int kernel[2], stride[2], padding[2], dilation[2];
} iso_window;

/* `x` is [batch, channels, height, width]. `weight` is [out, channels, down, across], and sets the kernel. */
ISO_API iso_var *iso_nn_conv2d(iso_net *net, iso_var *x, iso_var *weight, iso_var *bias, iso_window window);
ISO_API iso_var *iso_nn_max_pool2d(iso_net *net, iso_var *x, iso_window window);
/* Padding counts as zeros. */
ISO_API iso_var *iso_nn_avg_pool2d(iso_net *net, iso_var *x, iso_window window);

/* Linear and Conv2d with the parameters "<name>.weight" and "<name>.bias", drawn as PyTorch draws them. */
ISO_API iso_var *iso_nn_dense(iso_net *net, const char *name, iso_var *x, int outputs);
ISO_API iso_var *iso_nn_conv(iso_net *net, const char *name, iso_var *x, int outputs, iso_window window);

/* ---- Attention. Operands and results are [batch, tokens, heads, head size]. ---- */

/* Turns channel i with channel i + head size / 2, as Llama does. Positions start at 0. */
ISO_API iso_var *iso_nn_rope(iso_net *net, iso_var *x, double theta);
/* Scores are scaled by 1 / sqrt(head size). Keys and values may have fewer heads than queries. */
ISO_API iso_var *iso_nn_causal_attention(iso_net *net, iso_var *queries, iso_var *keys, iso_var *values);
/* Every query sees every key, and there may be more or fewer of them. */
ISO_API iso_var *iso_nn_attention(iso_net *net, iso_var *queries, iso_var *keys, iso_var *values);
/* The bits of those two, gradients included, from separate layers whose memory is quadratic in the length:
 * scores, affine with 1 / sqrtf(head size), fill_triangle with -inf if `causal`, partial_softmax and mix. */
ISO_API iso_var *iso_nn_layered_attention(iso_net *net, iso_var *queries, iso_var *keys, iso_var *values,
                                          bool causal);
/* The products of queries and keys, as [batch, heads, queries, keys]. */
ISO_API iso_var *iso_nn_scores(iso_net *net, iso_var *queries, iso_var *keys);
/* The softmax of each row of scores. A mix takes it in parts of 64 keys, and leaves out scores of -inf. */
ISO_API iso_var *iso_nn_partial_softmax(iso_net *net, iso_var *scores);
/* Each query's weighted sum of the values. `weights` is the result of iso_nn_partial_softmax. */
ISO_API iso_var *iso_nn_mix(iso_net *net, iso_var *weights, iso_var *values);

typedef struct {
    int heads;
    int kv_heads;      /* 0: as many as `heads` */
    double rope_theta; /* 0: no RoPE */
    bool causal, layered, bias;
} iso_attention_options;

/* Attention on [batch, tokens, width], between the linear layers "<name>.q_proj", k_proj, v_proj and o_proj.
 */
ISO_API iso_var *iso_nn_self_attention(iso_net *net, const char *name, iso_var *x,
                                       iso_attention_options options);

/* ---- Losses give one value for each target; iso_net_backward takes their mean. ---- */

enum { ISO_IGNORED_LABEL = -100 };

ISO_API iso_var *iso_nn_mse(iso_net *net, iso_var *x, iso_var *target);
/* The classes are the last dimension. `labels` is an input of integers with the other dimensions. */
ISO_API iso_var *iso_nn_cross_entropy(iso_net *net, iso_var *logits, iso_var *labels);
ISO_API iso_var *iso_nn_nll(iso_net *net, iso_var *log_probs, iso_var *labels);

#endif
