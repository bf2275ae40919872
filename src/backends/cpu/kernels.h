/* The tables of kernels that kernels/ gives, once for each instruction set. */
#ifndef ISO_BACKENDS_CPU_KERNELS_H
#define ISO_BACKENDS_CPU_KERNELS_H

#include "backends/cpu/layout.h"
#include "backends/cpu/pool.h"

/* How a product is shared with a helper, which takes the weight's rows from `split` on in each `period`. The
 * kernel runs twice: for the host's columns, and then for the helper's. */
typedef struct {
    const void *weight;
    int period, split, cols;
    bool helpers_turn;
    const float *joined; /* the helper's answer, `cols` wide; NULL if the host must stand in */
    float *spots;        /* the host's own results at the spots that it checks */
} iso_share;

static inline size_t iso_spot_values(const iso_share *s, int rows)
{
    return (size_t)s->cols + (size_t)(2 * rows + ISO_PANEL) * ISO_PANEL;
}

/* From a column of the answer to the weight's row, and back. */
static inline int iso_shared_row(const iso_share *s, int col)
{
    return col + (col / (s->period - s->split) + 1) * s->split;
}

static inline int iso_shared_col(const iso_share *s, int row)
{
    return row - (row / s->period + 1) * s->split;
}

typedef struct {
    iso_pool *pool;
    /* The core has vector adders to spare beside its multipliers, so trading products for sums pays. */
    bool winograd;
    const iso_share *share; /* NULL without a helper */
} iso_cpu;

typedef struct {
    void (*run)(const iso_call *call,
                const iso_cpu *cpu); /* NULL leaves an op on dense views to the reference */
    size_t (*scratch_bytes)(const iso_call *call, int threads);
} iso_kernel;

typedef struct {
    void (*export_view)(const iso_view *from, const iso_view *to);
    const iso_word *(*read_block)(const iso_panels *p, int panel, int block, int first, int end,
                                  iso_word *wide);
    /* Before cpu->share has its answer, computes a spot in each row and each column of it; after, gives
     * whether the answer is right at those. `turn` moves the spots. */
    bool (*spot_check)(const iso_call *call, const iso_cpu *cpu, uint32_t turn);
    iso_kernel ops[ISO_OP_COUNT];
} iso_kernel_table;

extern const iso_kernel_table iso_kernels_avx2, iso_kernels_avxvnni, iso_kernels_avx512, iso_kernels_vnni;
extern const iso_kernel_table iso_kernels_neon, iso_kernels_dotprod, iso_kernels_i8mm;

/* Every worker has a few tiles of scratch. Their odd stride spreads a column over the cache's sets. */
enum { ISO_TILE_STRIDE = ISO_BLOCK + ISO_LANES, ISO_WORKER_TILES = 4 };
typedef float iso_tile_values[ISO_BLOCK][ISO_TILE_STRIDE];

#endif
