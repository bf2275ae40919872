/* The tables of kernels that kernels/ gives, once for each instruction set. */
#ifndef ISO_BACKENDS_CPU_KERNELS_H
#define ISO_BACKENDS_CPU_KERNELS_H

#include "backends/cpu/layout.h"
#include "backends/cpu/pool.h"

typedef struct {
    iso_pool *pool;
    /* The core has vector adders to spare beside its multipliers, so trading products for sums pays. */
    bool winograd;
} iso_cpu;

typedef struct {
    void (*run)(const iso_call *call,
                const iso_cpu *cpu); /* NULL leaves an op on dense views to the reference */
    size_t (*scratch_bytes)(const iso_call *call, int threads);
} iso_kernel;

typedef struct {
    void (*export_view)(const iso_view *from, const iso_view *to);
    iso_kernel ops[ISO_OP_COUNT];
} iso_kernel_table;

extern const iso_kernel_table iso_kernels_avx2, iso_kernels_avx512, iso_kernels_vnni;

/* Every worker has a few tiles of scratch. Their odd stride spreads a column over the cache's sets. */
enum { ISO_TILE_STRIDE = ISO_BLOCK + ISO_LANES, ISO_WORKER_TILES = 4 };
typedef float iso_tile_values[ISO_BLOCK][ISO_TILE_STRIDE];

#endif
