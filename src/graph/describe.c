/* The names under which steps are timed and compared. */
#include <stdio.h>

#include "graph/fuse.h"

static const char *const names[ISO_OP_COUNT] = {
    [ISO_OP_EMIT] = "emit",
    [ISO_OP_PACK_WEIGHT] = "pack_weight",
    [ISO_OP_REPACK] = "repack",
    [ISO_OP_PRODUCT] = "product",
    [ISO_OP_PRODUCT_DX] = "product_dx",
    [ISO_OP_PRODUCT_DW] = "product_dw",
    [ISO_OP_COLUMN_SUMS] = "column_sums",
    [ISO_OP_JOIN_TILES] = "join_tiles",
    [ISO_OP_GATHER] = "gather",
    [ISO_OP_GATHER_GRAD] = "gather_grad",
    [ISO_OP_ZERO] = "zero",
    [ISO_OP_SCATTER] = "scatter",
    [ISO_OP_RMS_NORM] = "rms_norm",
    [ISO_OP_RMS_NORM_GRAD] = "rms_norm_grad",
    [ISO_OP_HEAD_NORM] = "head_norm",
    [ISO_OP_HEAD_NORM_GRAD] = "head_norm_grad",
    [ISO_OP_HEAD_SUMS] = "head_sums",
    [ISO_OP_ROPE] = "rope",
    [ISO_OP_PACK_HEADS] = "pack_heads",
    [ISO_OP_CACHE_STORE] = "cache_store",
    [ISO_OP_ATTENTION] = "attention",
    [ISO_OP_ATTENTION_GRAD] = "attention_grad",
    [ISO_OP_SWIGLU] = "swiglu",
    [ISO_OP_SWIGLU_GRAD] = "swiglu_grad",
    [ISO_OP_MAP] = "map",
    [ISO_OP_LOG_PROB] = "log_prob",
    [ISO_OP_LOG_PROB_GRAD] = "log_prob_grad",
    [ISO_OP_SAMPLE] = "sample",
    [ISO_OP_PENALIZE] = "penalize",
    [ISO_OP_SHAPED_SAMPLE] = "shaped_sample",
    [ISO_OP_SHAPED_LOG_PROB] = "shaped_log_prob",
    [ISO_OP_ALTERNATIVES] = "alternatives",
    [ISO_OP_SQUARES] = "squares",
    [ISO_OP_CLIP] = "clip",
    [ISO_OP_ADAMW] = "adamw",
    [ISO_OP_ADD_SHARDS] = "add_shards",
    [ISO_OP_EXPRESSION] = "expression",
    [ISO_OP_REMAP] = "remap",
    [ISO_OP_REDUCE] = "reduce",
    [ISO_OP_MATMUL] = "matmul",
    [ISO_OP_CELLS] = "cells",
    [ISO_OP_SCORES] = "scores",
    [ISO_OP_PARTIAL_SOFTMAX] = "partial_softmax",
    [ISO_OP_MIX] = "mix",
    [ISO_OP_SOFTMAX_GRAD] = "softmax_grad",
    [ISO_OP_MIX_GRAD] = "mix_grad",
    [ISO_OP_COPY_COLUMNS] = "copy_columns",
    [ISO_OP_CONVOLVE] = "convolve",
    [ISO_OP_CONVOLVE_DW] = "convolve_dw",
    [ISO_OP_PRODUCT_SWIGLU] = "product_swiglu",
    [ISO_OP_DX_SWIGLU_GRAD] = "dx_swiglu_grad",
    [ISO_OP_ROPE_PACK_HEADS] = "rope_pack_heads",
    [ISO_OP_PRODUCT_HEADS] = "product_heads",
    [ISO_OP_PACK_ATTENTION] = "pack_attention",
    [ISO_OP_PRODUCT_HEAD_NORM] = "product_head_norm",
    [ISO_OP_PRODUCT_NORMED_HEADS] = "product_normed_heads",
    [ISO_OP_ROPE_HEAD_NORM_GRAD] = "rope_head_norm_grad",
    [ISO_OP_PRODUCT_LOG_PROB] = "product_log_prob",
    [ISO_OP_GATHER_GRAD_ADD] = "gather_grad",
    [ISO_OP_ADAMW_PACK] = "adamw",
};

void iso_describe_step(const iso_step *step, char *text, size_t size)
{
    const iso_node *node = &step->node;
    const iso_call shapes = iso_call_shapes(step->kind, node);
    const iso_view *from = &shapes.in[0], *to = iso_result(&shapes);
    snprintf(text, size, "%s%s%s%s%s [%d, %d] -> [%d, %d]", names[step->kind],
             iso_has_twin(&shapes) ? "+twin" : "", node->in[ISO_ADDEND] ? "+add" : "",
             node->out[ISO_ROWS] ? "+rows" : "", node->out[ISO_COLUMNS] ? "+columns" : "", from->rows,
             from->cols, to->rows, to->cols);
}
