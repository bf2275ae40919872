/* The pairs of steps that the planner offers a back end as one call. */
#ifndef ISO_GRAPH_PAIRS_H
#define ISO_GRAPH_PAIRS_H

#include "graph/call.h"

/* Plus a slot, these name an operand of either step. 0 names none. */
enum { ISO_OF_FIRST = 1, ISO_OF_SECOND = ISO_OF_FIRST + ISO_INPUTS };

/* Two steps merge only if each of their operands has a place in the fused call. The first's result needs none
 * if the second is alone to read it. */
typedef struct {
    iso_op_kind first, second, fused;
    int slot; /* the second's input that the first makes */
    int in[ISO_INPUTS], out[ISO_OUTPUTS];
    bool second_attrs; /* the fused call has those, not the first's */
} iso_pair;

/* Ends with zeros. A fused op comes before the pairs in which it is the second. */
extern const iso_pair iso_pairs[];

#endif
