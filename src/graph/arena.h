/* Lays out a plan's memory: tensors that are never needed at the same step share it. */
#ifndef ISO_GRAPH_ARENA_H
#define ISO_GRAPH_ARENA_H

#include "graph/fuse.h"

typedef struct {
    size_t *offsets; /* of each tensor, and then of each step's scratch; the owner frees it */
    int *last_steps; /* that need each temporary tensor; the owner frees it */
    size_t input_bytes, output_bytes, bytes; /* the inputs come first, then the outputs, then the rest */
} iso_layout;

iso_status iso_lay_out(const iso_graph *g, const iso_steps *steps, const iso_backend *backend,
                       iso_layout *layout);

#endif
