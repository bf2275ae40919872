/* Calls on one row run as stages of one kernel, with a block on every processor and a barrier across the grid
 * between stages. Weights do not wait for those barriers: see ring.cuh. */
#pragma once

#include "backends/cuda/decode/logits.cuh"
#include "backends/cuda/kernel.cuh"
#ifndef STAMP
#define STAMP(n)
#endif

namespace iso::decode
{

/* A gather, or an element-wise op. */
struct map_stage {
    iso_op_kind op;
    iso_map_function function;
    float scalar;
    iso_view a, out;
    const void *b;
    const float *addend;
};

constexpr int QUADS = CREW / 4, MOST_NORM_COLS = QUADS * ISO_BLOCK; /* a block for each quad */

/* A row pack. Unless it is stored, each block that needs it makes it from the values, after an optional norm
 * of at most MOST_NORM_COLS columns. */
struct packed_row {
    iso_view stored;
    const float *values, *norm_weight;
    float epsilon;
};

/* Stores whichever are present. */
struct pack_stage {
    packed_row row;
    float *normed, *inverse_rms;
    iso_view pack;
};

/* A tile is as many weight rows as the tensor cores have columns. */
enum { TILE_ROWS = 8 };

struct product_stage {
    packed_row x;
    iso_view weight;
    int outputs;
    int sides; /* 2 for SwiGLU, whose `up` rows are the weight's second half */
    int batch; /* tiles of outputs whose blocks' sums shared memory holds at once */
    const float *bias, *addend;
    float *out;
};

/* What joins a run of keys to those before it. */
struct alignas(16) run_summary {
    float top, sum, scale;
};

struct attention_stage {
    iso_heads heads;
    float score_scale;
    /* The queries come from `pack`. Or else from `qkv`, and its keys and values enter the cache. */
    iso_view pack, cache, runs;
    const float *qkv, *turns, *norm_weight;
    float epsilon;
    int most_runs;
    const int32_t *position, *pages;
    run_summary *summaries; /* [head][run] */
    float *mixes;           /* [head][run][channel] */
    float *out, *log_sums;
};

struct logit_stage {
    logit_row row;
    const iso_axis *axis;
    const iso_sampling *sampling;
    int32_t *id;
    float *log_prob;
    iso_softmax *softmax;
};

enum class step { map, pack, product, attend, join_runs, survey, weigh, sample, log_prob };

struct alignas(256) stage {
    step kind;
    union {
        map_stage map;
        pack_stage pack;
        product_stage product;
        attention_stage attention;
        logit_stage logits;
    };
};

ISO_INLINE int blocks_of(const iso_view &v)
{
    return ISO_CEIL_DIV(v.cols, ISO_BLOCK);
}

/* Of shared memory for a stage's own use; without `x` for any stage but a pack or a product. */
size_t workspace_bytes(const iso_view &x = {}, int tiles = 0);
size_t most_workspace_bytes(const device &gpu);

void launch_stages(launcher &on, const std::vector<stage> &stages);

/* Each stage calls this once. Before it, the stage reads nothing that an earlier one writes. */
__device__ inline void await_inputs()
{
    STAMP(5);
    asm volatile("bar.sync 2, %0;" ::"n"(CREW + WARP) : "memory");
    STAMP(1);
}

} // namespace iso::decode
