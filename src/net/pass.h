/* The plan that computes one variable, and perhaps its gradients, for batches of up to some size. */
#ifndef ISO_NET_PASS_H
#define ISO_NET_PASS_H

#include "net/net.h"

/* What the host does with a tensor around each run. */
typedef enum {
    ISO_PORT_AXIS,      /* of `count` rows for each example */
    ISO_PORT_FLOATS,    /* an input's values */
    ISO_PORT_IDS,       /* the same, as integers below `count` */
    ISO_PORT_LABELS,    /* the same, or ignored */
    ISO_PORT_INDEX,     /* the rows that hold each id, for an embedding's gradient */
    ISO_PORT_RUNS,      /* of attention over `count` tokens */
    ISO_PORT_KEY,       /* of dropout number `count` */
    ISO_PORT_CONTINUES, /* whether a parameter has a gradient to add to */
    ISO_PORT_GRADIENT,  /* of an input, which the host reads */
} iso_port_kind;

typedef struct {
    iso_port_kind kind;
    iso_tensor *tensor;
    iso_var *var;
    int count;
} iso_port;

struct iso_net_pass {
    const iso_var *result;
    bool training, backward;
    bool accumulates; /* some parameter may have a gradient already */
    int examples;
    iso_plan plan;
    ISO_ARRAY(iso_port) ports;
    iso_tensor *output;
};

/* Fills in the rest of a pass whose first five members are set. */
iso_status iso_net_lower(iso_net *net, iso_net_pass *pass);

#endif
