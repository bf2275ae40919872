/* From a graph's nodes to the steps that a back end runs: dead nodes go, and neighbours merge. */
#ifndef ISO_GRAPH_FUSE_H
#define ISO_GRAPH_FUSE_H

#include "graph/backend.h"
#include "graph/graph.h"

enum { ISO_MAX_PARTS = 6 };

typedef struct {
    iso_op_kind kind;
    iso_node node;                        /* the merged operands */
    const iso_node *parts[ISO_MAX_PARTS]; /* the graph's nodes that define its bits, in order */
    int part_count;
    bool repeated;
    int stage;
} iso_step;

typedef ISO_ARRAY(iso_step) iso_steps;

iso_status iso_fuse(const iso_graph *g, const iso_backend *backend, iso_steps *steps);

/* Such as "product+add [1024, 1536] -> [1024, 576]". */
void iso_describe_step(const iso_step *step, char *text, size_t size);

#endif
