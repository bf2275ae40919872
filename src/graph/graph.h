/* Tensors, and the list of ops that compute them, in the order in which they run.
 * An error sticks to the graph and later calls yield a dummy, so that builders need no checks. */
#ifndef ISO_GRAPH_GRAPH_H
#define ISO_GRAPH_GRAPH_H

#include "base/array.h"
#include "graph/call.h"
#include "isobit/model.h"

typedef struct iso_graph iso_graph;
typedef struct iso_node iso_node;
typedef struct iso_tensor iso_tensor;

typedef enum {
    ISO_TEMPORARY, /* in the arena, from its first use to its last */
    ISO_CARRIED,   /* the same, but it keeps its value from one pass to the next */
    ISO_KEPT,      /* the same, and it lasts until the plan runs again */
    ISO_INPUT,     /* written by the host before each run */
    ISO_OUTPUT,    /* read by the host after each run */
    ISO_EXTERNAL,  /* owned by someone else, such as a weight or a cache */
} iso_storage;

struct iso_tensor {
    iso_type type;
    int rows, cols, head_size;
    bool x8;
    iso_tensor *axis; /* the input that holds its iso_axis, or NULL */
    iso_storage storage;
    void *const *home; /* where an external tensor's address will be when the plan is loaded */
    const char *name;
    int index;
    iso_node *producer;

    /* A pack is a form of its origin, and gradients pass straight through to that. */
    iso_tensor *origin, *row_pack, *x8_pack, *grad_rows, *grad_columns, *column_pack;
    bool needs_grad;
    iso_tensor *grad;
    bool remade;       /* the backward pass computes it again instead of keeping it */
    iso_tensor *again; /* that second copy */

    /* The host sends or receives it from the end of one of the graph's stages to the end of another. */
    bool held;
    int held_from, held_to;
};

typedef struct {
    iso_op_kind kind;
    bool has_tail;
    iso_status (*reference)(const iso_call *call);
    /* Adds the nodes that take out[0]'s gradient back to the inputs. NULL if nothing flows back. */
    void (*gradient)(iso_graph *g, const iso_node *node, iso_tensor *dy);
} iso_op;

struct iso_node {
    const iso_op *op;
    iso_attrs attrs;
    iso_tensor *in[ISO_INPUTS], *out[ISO_OUTPUTS];
    iso_tensor *extra; /* for the gradient rule alone */
    uint32_t site;     /* numbers the uses of parameters from 1, in the model's order */
    bool differentiated;
};

/* The gradient of one use of a parameter, and its unfinished group. */
typedef struct {
    iso_tensor *parameter, *total, *chain;
    uint32_t site;
} iso_use;

struct iso_graph {
    iso_math math;
    iso_status status;
    ISO_ARRAY(iso_tensor *) tensors;
    ISO_ARRAY(iso_node *) nodes;
    ISO_ARRAY(iso_use) uses;
    ISO_ARRAY(iso_expression *) expressions;
    uint32_t sites;
    bool collects;    /* its builder adds what flows to a parameter to the gradients of its uses */
    bool remakes;     /* marks new tensors as remade */
    bool cuts_groups; /* a group may be suspended, so new uses need a chain */
    /* The nodes before this one may run several times, once for each micro-batch. 0 if nothing repeats. */
    size_t repeated;
    ISO_ARRAY(size_t) cuts; /* in rising order, the first nodes of the stages after the first */
    iso_tensor dummy;
};

void iso_graph_free(iso_graph *g);
__attribute__((format(printf, 2, 3))) iso_tensor *iso_graph_fail(iso_graph *g, const char *format, ...);

iso_tensor *iso_tensor_new(iso_graph *g, iso_type type, int rows, int cols);
/* With the rows and the axis of `like`. */
iso_tensor *iso_tensor_along(iso_graph *g, iso_type type, const iso_tensor *like, int cols);
iso_tensor *iso_tensor_like(iso_graph *g, const iso_tensor *like); /* in f32 */
iso_tensor *iso_external(iso_graph *g, const char *name, iso_type type, int rows, int cols,
                         void *const *home);

/* An input that holds the iso_axis of up to `rows` rows. */
iso_tensor *iso_axis_input(iso_graph *g, int rows);
/* `axis` may be NULL. */
iso_tensor *iso_input(iso_graph *g, iso_type type, iso_tensor *axis, int rows, int cols);

/* Appends a copy of `node` and returns its out[0]. */
iso_tensor *iso_append(iso_graph *g, iso_node node);

static inline iso_tensor *iso_origin(iso_tensor *t)
{
    return t->origin ? t->origin : t;
}

/* A view of the tensor's shape, with no memory. NULL gives an absent operand. */
iso_view iso_shape(const iso_tensor *t);
iso_call iso_call_shapes(iso_op_kind kind, const iso_node *node);

#endif
