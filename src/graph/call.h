/* What a back end sees of a plan: kernel calls over views of its memory. C and CUDA both compile this. */
#ifndef ISO_GRAPH_CALL_H
#define ISO_GRAPH_CALL_H

#include <stddef.h>

#include "arith/formulas.h"
#include "arith/terms.h"
#include "isobit/status.h"

/* Every tensor is a matrix. The first four types are dense and row-major on every back end.
 * The layout of the others is each back end's own; see view.h for the reference's. */
typedef enum {
    ISO_NONE, /* an operand that is left out */
    ISO_F32,
    ISO_F16,
    ISO_BF16,
    ISO_I32,
    ISO_ROW_PACK,       /* integers, with a scale for each 128 columns of a row */
    ISO_COLUMN_PACK,    /* ... for each 128 rows of a column */
    ISO_WEIGHT_ROWS,    /* ... for each whole row */
    ISO_WEIGHT_COLUMNS, /* ... for each whole column */
    ISO_HEAD_PACK,      /* ... for each head of a row */
    ISO_PACKED_CACHE,   /* the key heads, then the value heads, of a head pack, in pages of 64 rows */
    ISO_F32_CACHE,      /* the same in f32 */
} iso_type;

typedef struct {
    int32_t group; /* never falls from one tile to the next */
    uint32_t key;  /* of the dither */
} iso_tile;

/* A parameter's gradient is the in-order sum of its groups, each one chain over its tiles. A call sees any
 * run of tiles. It writes the total only if a group ends in it, and the chain only if it suspends. */
enum {
    ISO_RESUMES = 1,  /* the first group began earlier: its chain starts from the stored one, not from +0 */
    ISO_SUSPENDS = 2, /* the last group goes on later: its chain is stored, not added to the total */
    ISO_ADDS = 4,     /* the total holds earlier groups; otherwise it starts from +0 */
};

/* The run-time length of a tensor, so that one plan serves every batch that fits it. Kernels may write
 * anything to the rows past `live`; column packs and column sums count them as zeros. */
typedef struct {
    int32_t live;
    uint32_t flags;
    iso_tile tiles[];
} iso_axis;

typedef struct {
    void *data;
    const iso_axis *axis; /* in the back end's memory; NULL if all rows are live */
    iso_type type;
    int rows, cols;
    int head_size : 24; /* of a head pack or a cache; narrow, so that a view stays at 32 bytes */
    bool x8;            /* a pack of rows or columns whose integers fit a byte; see ops/pack_x8.c */
} iso_view;

/* Up to 64 queries of one document, whose positions cross no multiple of 64. Runs are listed in the order
 * of their rows, and cover all live rows. Without a cache, a document is whole and its rows are adjacent. */
typedef struct {
    int32_t row, count;
    int32_t position; /* of the first query in its document */
    int32_t length;   /* of the document so far; 0 marks padding, whose results are zeros */
    int32_t pages;    /* where the document's pages start in the page table */
} iso_run;

/* Operands are in[0], in[1], ... -> out[0], ...; those in brackets may be left out. Each op's file in
 * src/ops defines its bits. In f32 arithmetic every pack is an F32 view instead.
 *
 * The ops marked T take a tail: their result, plus in[ISO_ADDEND] if present, goes to whichever of out[0],
 * out[ISO_ROWS] and out[ISO_COLUMNS] are present, as ISO_OP_EMIT defines. */
typedef enum {
    ISO_OP_EMIT,          /* T  x -> x */
    ISO_OP_PACK_WEIGHT,   /*    f32, f16 or bf16 -> weight rows */
    ISO_OP_REPACK,        /*    row pack -> column pack, or weight rows -> weight columns */
    ISO_OP_PRODUCT,       /* T  x rows, weight rows, [bias] -> y */
    ISO_OP_PRODUCT_DX,    /* T  dy rows, weight columns -> dx */
    ISO_OP_PRODUCT_DW,    /*    dy columns, x columns -> total, [chain] */
    ISO_OP_COLUMN_SUMS,   /*    dy -> one row of sums for each tile */
    ISO_OP_JOIN_TILES,    /*    tile sums, their axis -> total, [chain] */
    ISO_OP_GATHER,        /* T  f32, f16 or bf16 table (aligned or not), indices -> rows; zeros for -1 */
    ISO_OP_GATHER_GRAD,   /*    dy, index of the rows by id -> total, [chain] */
    ISO_OP_ZERO,          /*    -> zeros */
    ISO_OP_SCATTER,       /*    x, distinct indices -> those rows of out[0]; -1 goes nowhere */
    ISO_OP_RMS_NORM,      /* T  x, weight -> y, inverse rms */
    ISO_OP_RMS_NORM_GRAD, /* T  x, weight, inverse rms, dy -> dx, tile sums of the weight's gradient */
    ISO_OP_HEAD_NORM,     /* T  qkv, query weight|key weight -> qkv, inverse rms of each query and key head */
    ISO_OP_HEAD_NORM_GRAD, /* T  qkv, weight, inverse rms, dy -> dqkv, tile sums of each head's columns */
    ISO_OP_HEAD_SUMS,      /*    those tile sums, their axis -> tile sums of the weight's gradient */
    ISO_OP_ROPE,           /* T  qkv, positions, table -> qkv */
    ISO_OP_PACK_HEADS,     /*    qkv, or q with k and v as in[3] and in[4] -> head pack */
    ISO_OP_CACHE_STORE,    /*    head pack, runs, page table -> those rows of the cache */
    ISO_OP_ATTENTION,      /*    head pack, runs, [page table, cache] -> o, log2 of the softmax sums */
    ISO_OP_ATTENTION_GRAD, /*    head pack, runs, o rows, log2 sums, do -> dqkv */
    ISO_OP_SWIGLU,         /* T  gate|up -> h; each half of the input is padded to whole blocks */
    ISO_OP_SWIGLU_GRAD,    /* T  gate|up rows, dh -> dgate|dup */
    ISO_OP_MAP,            /* T  a, [b] -> iso_map_value */
    ISO_OP_LOG_PROB,       /*    logits, ids -> log-probs, an iso_softmax for each row */
    ISO_OP_LOG_PROB_GRAD,  /* T  logits, ids, softmaxes or slopes, weights -> d(-sum(weight * log-prob)) */
    ISO_OP_SAMPLE,         /*    logits, an iso_sampling for each row -> ids, tempered log-probs */
    ISO_OP_SQUARES,        /*    gradient -> a sum of squares for each chunk, from out[0][offset] on */
    ISO_OP_CLIP,           /*    chunk sums -> norm and factor */
    ISO_OP_ADAMW,          /*    gradient, norm and factor, iso_adamw -> weight, m, [v], in place */
    ISO_OP_ADD_SHARDS,     /*    [other ranks' rows], own row, iso_shard_sum -> total, in place */
    ISO_OP_EXPRESSION,     /* T  up to five operands, each whole or one row or column -> its values */
    ISO_OP_REMAP,          /* T  x, table, [choices] -> y, [choices]; a tail only if it copies */
    ISO_OP_REDUCE,         /*    x -> the sum or the largest of each row */
    ISO_OP_MATMUL,         /*    two stacks of matrices -> the stack of their products */
    ISO_OP_CONVOLVE,       /*    images, filters, [bias] -> images */
    ISO_OP_CONVOLVE_DW,    /*    images, dy -> parts of the filters' gradient, and of the bias's */

    /* Attention, layer by layer. ops/attention_stages.h has the layouts. */
    ISO_OP_CELLS,           /*    x -> cells */
    ISO_OP_SCORES,          /*    query cells, key cells -> dots or scores */
    ISO_OP_PARTIAL_SOFTMAX, /*    dots, [factors] -> partials */
    ISO_OP_MIX,             /*    partials, value cells -> o, notes */
    ISO_OP_SOFTMAX_GRAD,    /*    dots, notes, cells of v, of o and of do -> ds, weights of do */
    ISO_OP_MIX_GRAD,        /*    weights, cells -> dq, dk or dv */
    ISO_OP_COPY_COLUMNS,    /*    q, k or v -> its columns of qkv; or the way back */

    ISO_OP_PENALIZE,        /* logits, an iso_penalty for each row, list -> those rows, penalized */
    ISO_OP_SHAPED_SAMPLE,   /* logits, iso_shapings, penalized logits -> ids, log-probs, entropies */
    ISO_OP_SHAPED_LOG_PROB, /* logits, iso_shapings, ids, LOG_PROB's two -> log-probs, slopes, [entropies] */
    ISO_OP_ALTERNATIVES,    /* logits, counts, softmaxes -> iso_token_values */

    /* Fused pairs, which a back end may decline. Their bits are those of their parts. */
    ISO_OP_PRODUCT_SWIGLU,       /* T  x rows, weight rows -> h, [gate|up rows] */
    ISO_OP_DX_SWIGLU_GRAD,       /* T  dy rows, weight columns, gate|up rows -> dgate|dup */
    ISO_OP_ROPE_PACK_HEADS,      /*    qkv, positions, table -> head pack */
    ISO_OP_PRODUCT_HEADS,        /*    x rows, weight rows, [bias], positions, table -> head pack */
    ISO_OP_PACK_ATTENTION,       /*    PACK_HEADS's inputs, with runs as in[1] -> o, log2 sums, [head pack] */
    ISO_OP_PRODUCT_HEAD_NORM,    /* x rows, weight rows, norm's weight -> qkv, inverse rms, [product] */
    ISO_OP_PRODUCT_NORMED_HEADS, /* the same three, positions, table -> head pack, inverse rms, [product] */
    ISO_OP_ROPE_HEAD_NORM_GRAD,  /* T  those of ISO_OP_HEAD_NORM_GRAD, positions, table -> the same two */
    ISO_OP_PRODUCT_LOG_PROB,     /* x rows, weight rows, ids -> log-probs, iso_softmaxes, [logits] */
    ISO_OP_GATHER_GRAD_ADD, /* dy, index of the rows by id, addend -> all groups' total plus the addend */
    ISO_OP_ADAMW_PACK,      /* as ISO_OP_ADAMW -> the same, and the new weight rows as out[ISO_ROWS] */
    ISO_OP_COUNT
} iso_op_kind;

enum { ISO_ADDEND = 6, ISO_INPUTS, ISO_ROWS = 3, ISO_COLUMNS, ISO_OUTPUTS };

/* A product or dX, fused with SwiGLU or not, may have a twin, if the back end `fuses` that: a second product,
 * of these two inputs and without bias, which is added to its result before anything else happens to that. */
enum { ISO_TWIN_ROWS = 3, ISO_TWIN_WEIGHT };

enum { ISO_SQUARES_CHUNK = ISO_BLOCK * ISO_BLOCK };

typedef struct {
    int32_t count; /* of the shards to add, at least 1: those of the first ranks */
    int32_t adds;  /* to the total as it is; otherwise to +0 */
} iso_shard_sum;

typedef struct {
    int heads, kv_heads, head_size;
    int window; /* a query sees this many keys, its own included; 0 for all */
    /* Both 0 if it is causal. Otherwise a document's first `queries` tokens each see its first `keys`, and
     * the results of later tokens are zeros. There is no window and no cache then. */
    int queries, keys;
} iso_heads;

/* Of each result. `form` is the product whose operands lie the same way: a b^T, a b (dX) or a^T b (dW). */
typedef struct {
    iso_op_kind form;
    int rows, cols, depth;
} iso_matmul_shape;

/* How a window moves along one dimension of an image, whose `size` pixels lie `spread` apart among zeros. */
typedef struct {
    int size, places, taps, stride, dilation, padding, spread;
} iso_slide;

/* Images have their channels last, and filters are [row][column][channel][output]. */
typedef struct {
    iso_slide down, across;
    int channels, outputs;
} iso_convolution;

typedef struct {
    iso_heads heads;
    iso_map_function function;
    float scalar;    /* a norm's epsilon, a map's scalar, the clipping norm, or attention's score scale */
    uint32_t dither; /* the site whose noise dithers the tail's packs; 0 rounds to nearest */
    uint32_t site;   /* the site whose noise rounds bf16 moments */
    int offset;      /* the first chunk sum, AdamW's first value in its parameter, or the own shard's rank */
    bool inverse;    /* RoPE turns the other way */
    bool decays;
    bool largest;   /* a remap or a reduction takes that instead of the sum */
    int run, units; /* a remap's values in a unit, and units in an example of its input */
    int turned[2];  /* if a remap only transposes matrices, their rows and columns in its input */
    iso_matmul_shape matmul;
    struct {
        bool exact, of_values, by_keys;
    } stage; /* of attention, layer by layer */
    iso_convolution convolution;
    const iso_expression *expression; /* in the host's memory */
} iso_attrs;

typedef struct iso_call {
    iso_op_kind kind;
    iso_attrs attrs;
    iso_view in[ISO_INPUTS], out[ISO_OUTPUTS];
    /* For how many calls after this one each output is needed; INT_MAX if it is not a temporary. */
    int needed_for[ISO_OUTPUTS];
    void *scratch; /* as many bytes as the back end asked for, holding anything */
    /* Runs the call on the reference layouts. NULL if it is fused. */
    iso_status (*reference)(const struct iso_call *call);
} iso_call;

ISO_INLINE int iso_live(const iso_view *view)
{
    return view->axis ? view->axis->live : view->rows;
}

ISO_INLINE bool iso_has_twin(const iso_call *call)
{
    const iso_type type = call->in[ISO_TWIN_WEIGHT].type;
    return type == ISO_WEIGHT_ROWS || type == ISO_WEIGHT_COLUMNS;
}

ISO_INLINE bool iso_has_tail(const iso_call *call)
{
    return call->in[ISO_ADDEND].type || call->out[ISO_ROWS].type || call->out[ISO_COLUMNS].type;
}

/* Whichever of a tail's outputs is present. They have one shape and one axis. */
ISO_INLINE const iso_view *iso_result(const iso_call *call)
{
    return &call->out[call->out[0].type ? 0 : call->out[ISO_ROWS].type ? ISO_ROWS : ISO_COLUMNS];
}

/* The key for iso_row_noise and iso_column_noise. A dithered tail always has an axis. */
ISO_INLINE uint32_t iso_dither_key(const iso_call *call, int tile)
{
    return iso_site_key(iso_result(call)->axis->tiles[tile].key, call->attrs.dither);
}

ISO_INLINE int iso_live_tiles(const iso_axis *axis)
{
    return (axis->live + ISO_BLOCK - 1) / ISO_BLOCK;
}

ISO_INLINE bool iso_ends_group(const iso_axis *axis, int tile)
{
    return tile + 1 == iso_live_tiles(axis) ? !(axis->flags & ISO_SUSPENDS)
                                            : axis->tiles[tile].group != axis->tiles[tile + 1].group;
}

ISO_INLINE const float *iso_shard_of(const iso_call *call, int rank)
{
    const int own = call->attrs.offset;
    return rank == own ? (const float *)call->in[1].data
                       : (const float *)call->in[0].data + (size_t)(rank - (rank > own)) * call->in[0].cols;
}

/* The first position that the query at `position` sees. */
ISO_INLINE int iso_first_key(const iso_heads *heads, int position)
{
    return heads->window && position >= heads->window ? position - heads->window + 1 : 0;
}

/* One past the last, in a document of `length` tokens. */
ISO_INLINE int iso_key_end(const iso_heads *heads, int length, int position)
{
    if (!heads->keys)
        return position + 1;
    return position >= heads->queries ? 0 : heads->keys < length ? heads->keys : length;
}

#endif
