/* What the ops' gradient rules and reference kernels share. */
#ifndef ISO_OPS_RULES_H
#define ISO_OPS_RULES_H

#include "arith/sums.h"
#include "graph/view.h"
#include "ops/ops.h"

/* A forward tensor for the backward pass: itself if it is kept, or else computed again. */
iso_tensor *iso_recall(iso_graph *g, iso_tensor *t);
/* Adds `gradient` after what the origin of `t` has received so far. */
void iso_flow(iso_graph *g, iso_tensor *t, iso_tensor *gradient);
bool iso_wants_gradient(iso_tensor *t);
/* Appends `node` with the total and the chain of one use of `parameter` as its outputs. */
void iso_append_use(iso_graph *g, iso_node node, iso_tensor *parameter, uint32_t site);
/* Sends a vector's gradient, given as one row of sums for each tile of `axis`, to one use of it. */
void iso_flow_tiles(iso_graph *g, iso_tensor *sums, iso_tensor *axis, iso_tensor *parameter, uint32_t site);
/* The same, given a row for each token. */
void iso_flow_column_sums(iso_graph *g, iso_tensor *dy, iso_tensor *parameter, uint32_t site);
/* One row of column sums for each tile. */
iso_tensor *iso_sum_tiles(iso_graph *g, iso_tensor *x);
iso_tensor *iso_tile_sums_for(iso_graph *g, const iso_tensor *dy, int cols);

/* The softmaxes that iso_log_prob made beside its result. */
iso_tensor *iso_softmaxes(const iso_tensor *log_probs);
/* Sends the logits the gradient of -sum(weight * log-prob). `terms` holds softmaxes or slopes. */
void iso_flow_log_prob(iso_graph *g, iso_tensor *logits, iso_tensor *ids, iso_tensor *terms,
                       iso_tensor *weights);

/* Sets dy->grad_rows and dy->grad_columns. */
void iso_gradient_packs(iso_graph *g, iso_tensor *dy, uint32_t site);
/* The row pack that a gradient rule reads as values. It has the integers of x16 in x8 too. */
iso_tensor *iso_value_pack(iso_graph *g, iso_tensor *x);
iso_tensor *iso_head_pack(iso_graph *g, iso_tensor *qkv, iso_heads heads);
/* Fails the graph unless `qkv` is laid out as `heads` says. */
bool iso_check_heads(iso_graph *g, const char *op, const iso_tensor *qkv, iso_heads heads);

/* One column of a tile, with zeros for rows that are not live. */
void iso_read_column(const iso_view *x, int tile, int col, float column[ISO_BLOCK]);
/* As iso_packed, at one place of a call's result, with the call's dither if it has one. */
int16_t iso_packed_at(const iso_call *call, int row, int col, float x, float scale);
/* Makes any x8 pack from in[0], which is dense or an x8 pack of rows. */
iso_status iso_pack_x8(const iso_call *call, const iso_view *pack);

/* Walks a gradient's groups, as iso_axis describes. `add` continues every chain over one tile. */
typedef void iso_tile_adder(const iso_call *call, int tile, float *chains, void *context);
iso_status iso_join_groups(const iso_call *call, const iso_axis *axis, iso_tile_adder *add, void *context);

#endif
