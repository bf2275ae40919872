/* The ops that models are built from. Each checks its shapes and appends its nodes to the graph. */
#ifndef ISO_OPS_OPS_H
#define ISO_OPS_OPS_H

#include "graph/graph.h"
#include "isobit/trainer.h"

iso_tensor *iso_add(iso_graph *g, iso_tensor *a, iso_tensor *b);
iso_tensor *iso_multiply(iso_graph *g, iso_tensor *a, iso_tensor *b);
iso_tensor *iso_times(iso_graph *g, iso_tensor *x, float factor);
iso_tensor *iso_silu(iso_graph *g, iso_tensor *x);
/* silu(gate) * up, where x is gate and then up, each padded with zeros from `width` to whole blocks. */
iso_tensor *iso_swiglu(iso_graph *g, iso_tensor *x, int width);

/* These fill `y`, which may be an operand. Only the first four operands get gradients, and only if there is
 * no fifth. A `text` and its `numbers` are as iso_parse_expression takes them. */
iso_tensor *iso_evaluate(iso_graph *g, const iso_expression *e, iso_tensor *const *operands, iso_tensor *y);
iso_tensor *iso_evaluate_text(iso_graph *g, const char *text, const float *numbers,
                              iso_tensor *const *operands, iso_tensor *y);
/* A copy that lasts as long as the graph. */
const iso_expression *iso_keep_expression(iso_graph *g, const iso_expression *e);
/* For a finished graph, in which no operand of an expression changes later. */
void iso_merge_expressions(iso_graph *g);
/* Fills `y` as remap.h describes, with the `run`, `largest` and `turned` of `how`. Row u of `inverse` lists
 * the rows of `table` that hold u. */
iso_tensor *iso_remap(iso_graph *g, iso_tensor *x, iso_tensor *table, iso_tensor *inverse, iso_attrs how,
                      iso_tensor *y);
/* Each `rows` rows of `a` times the next a->cols rows of `b`. */
iso_tensor *iso_matmul(iso_graph *g, iso_tensor *a, iso_tensor *b, int rows);
/* Fills `y`. The filters are one row, and so are the `turned` ones, [row][column][output][channel], which
 * only the input's gradient reads. `bias` may be NULL. */
iso_tensor *iso_convolve(iso_graph *g, const iso_convolution *c, iso_tensor *x, iso_tensor *filters,
                         iso_tensor *turned, iso_tensor *bias, iso_tensor *y);
/* No gradient flows through the largest. */
iso_tensor *iso_reduce_rows(iso_graph *g, iso_tensor *x, bool largest);

/* x * weight^T + bias. `weight` is f32, or weight rows if it is frozen. `bias` may be NULL. */
iso_tensor *iso_linear(iso_graph *g, iso_tensor *x, iso_tensor *weight, iso_tensor *bias);
iso_tensor *iso_rms_norm(iso_graph *g, iso_tensor *x, iso_tensor *weight, float epsilon);

/* Rows of a parameter. Its gradient needs `index`, an input filled by iso_index_ids; otherwise pass NULL. */
iso_tensor *iso_embedding(iso_graph *g, iso_tensor *table, iso_tensor *ids, iso_tensor *index);
/* Rows of an activation. All picks from one tensor take distinct rows. */
iso_tensor *iso_pick(iso_graph *g, iso_tensor *x, iso_tensor *rows);
/* The same where a row may be taken often. Row r of `copies` lists the result's rows that take it, and -1s.
 */
iso_tensor *iso_spread(iso_graph *g, iso_tensor *x, iso_tensor *rows, iso_tensor *copies);
/* Lists, for each id, the rows that hold it: vocabulary + 1 offsets, then up to `count` rows. */
void iso_index_ids(const int32_t *ids, int count, int vocabulary, int32_t *index);

/* A row of `qkv` is the query heads, the key heads and the value heads.
 * A row of `table` is one position's cosines, then its sines. */
iso_tensor *iso_rope(iso_graph *g, iso_tensor *qkv, iso_heads heads, iso_tensor *positions,
                     iso_tensor *table);
/* The RMS norm of each query and key head. `weight` is one row: the query heads' and then the key heads'. */
iso_tensor *iso_head_norm(iso_graph *g, iso_tensor *qkv, iso_heads heads, iso_tensor *weight, float epsilon);
/* With a `cache` and its `pages`, keys and values are stored there and read from there. */
iso_tensor *iso_attention(iso_graph *g, iso_tensor *qkv, iso_heads heads, iso_tensor *runs, iso_tensor *pages,
                          iso_tensor *cache);
/* Fills the columns of `qkv` from `col` on with `x`, and with zeros where an example has fewer tokens in `x`.
 */
void iso_place_columns(iso_graph *g, iso_tensor *x, int examples, iso_tensor *qkv, int col);
/* What iso_attention takes in place of a `qkv` so filled. It spares the copies where it can. */
iso_tensor *iso_head_pack_of_parts(iso_graph *g, iso_tensor *qkv, iso_tensor *const parts[3],
                                   iso_heads heads);

/* Attention, layer by layer, in the terms of attention_stages.h. The last two fill `y`. */
iso_tensor *iso_cells(iso_graph *g, iso_tensor *x, int size, bool of_values);
/* Of two tensors of cells. A `scale` of 0 gives the dots, which take no gradient. */
iso_tensor *iso_scores(iso_graph *g, iso_tensor *queries, iso_tensor *keys, iso_heads heads, float scale,
                       iso_tensor *y);
/* Reads `dots` and `factors`, which may be NULL, and sends its gradient to the `scores` that they stand for.
 */
iso_tensor *iso_softmax_mix(iso_graph *g, iso_tensor *scores, iso_tensor *dots, iso_tensor *factors,
                            iso_tensor *values, iso_heads heads, iso_tensor *y);

/* log softmax(logits)[id] for each row; 0 where the id is -1.
 * With `weights`, -sum(weight * log-prob) joins the loss that iso_backward differentiates. */
iso_tensor *iso_log_prob(iso_graph *g, iso_tensor *logits, iso_tensor *ids, iso_tensor *weights);
/* Minus those log-probs, with an ordinary gradient, which must be 0 where the id is -1. */
iso_tensor *iso_cross_entropy(iso_graph *g, iso_tensor *logits, iso_tensor *ids);

/* Differentiates the nodes from number `first` on, last to first. Calling it on the tail of a graph, before
 * more is built, lets a large tensor such as one chunk's logits die early. */
void iso_backward(iso_graph *g, size_t first);
/* The sum of the gradients of a parameter's uses, in the model's order; NULL if it has none. */
iso_tensor *iso_parameter_gradient(iso_graph *g, const iso_tensor *parameter);

/* Adds ranks' shards of a gradient to `total`, in order of rank, as the iso_shard_sum in `sum` says. `own` is
 * that of `rank`, and each row of `others`, which may be NULL, is that of another. */
void iso_add_shards(iso_graph *g, iso_tensor *others, iso_tensor *own, int rank, iso_tensor *sum,
                    iso_tensor *total);

/* The sums of squares of all `gradients`, chunk by chunk. */
iso_tensor *iso_squares(iso_graph *g, iso_tensor *const *gradients, int count);
/* Those of one gradient, as `sums` from number `first` on. */
void iso_squares_into(iso_graph *g, iso_tensor *gradient, iso_tensor *sums, int first);
/* Two values: the global norm, and the factor that brings it to `limit` (0 for none), NaN if it is not
 * finite. */
iso_tensor *iso_clip(iso_graph *g, iso_tensor *sums, float limit);

typedef struct {
    iso_tensor *weight, *gradient, *m, *v; /* the moments are f32 or bf16; without v, the rule is SGD's */
    uint32_t site;
    bool decays;
    size_t first; /* the place of their first value in the parameter, if they are a shard of it */
} iso_updated;

/* The constants of update `step`, counted from 1. */
iso_adamw iso_adamw_constants(const iso_trainer_options *options, int64_t step, double rate);
/* `constants` holds an iso_adamw. Nothing changes if the clipping factor is NaN. */
void iso_adamw_update(iso_graph *g, iso_updated t, iso_tensor *factor, iso_tensor *constants);

/* The forms that products read, made once for each tensor. In f32 arithmetic they are the tensor itself. */
iso_tensor *iso_row_pack(iso_graph *g, iso_tensor *x);
iso_tensor *iso_weight_pack(iso_graph *g, iso_tensor *weight);
/* The column pack made from a row pack. */
iso_tensor *iso_column_pack(iso_graph *g, iso_tensor *rows);

#endif
