/* A graph made ready to run: a flat list of kernel calls over one arena. */
#ifndef ISO_RUNTIME_PLAN_H
#define ISO_RUNTIME_PLAN_H

#include "graph/arena.h"
#include "runtime/runtime.h"

/* The graph up to its pause, the rest of its repeated nodes, and what is left. A graph that neither pauses
 * nor repeats has only a last part. In one that is cut into stages, stage s is part ISO_LAST_PART + s, and
 * the repeated part is empty. */
typedef enum { ISO_OPENING_PART, ISO_REPEATED_PART, ISO_LAST_PART, ISO_PARTS } iso_part;

typedef struct {
    iso_graph graph;         /* the caller builds this first */
    const iso_tensor *pause; /* NULL, or an output that the host reads before it writes the last inputs */
    const iso_tensor *list;  /* NULL, or an input of which only `listed_bytes` are sent */
    size_t listed_bytes;
    const void *listed; /* where those lie, if not in the mirror */
    bool skips_mirror;  /* where it can, the host uses the arena itself; such a plan neither lends nor borrows
                         */
    iso_runtime *runtime;
    iso_steps steps;
    iso_layout layout;
    iso_buffer own_arena;
    char *arena, *mirror; /* the mirror is the host's copy of the inputs and outputs */
    iso_call *calls;
    int *part_starts;       /* and the end of the last */
    iso_program **programs; /* one for each part, or for each call if they run separately */
} iso_plan;

/* Fuses and lays out the graph, after which layout.bytes is the device memory that it needs. */
iso_status iso_plan_make(iso_plan *plan, iso_runtime *runtime);
/* Gets that memory and compiles. External tensors must have their addresses by now. The plan runs in
 * `lender`'s arena if that is given and large enough, and then each run of one spoils the other's values. */
iso_status iso_plan_load(iso_plan *plan, const iso_plan *lender);
/* Accepts a zeroed plan, and leaves one. */
void iso_plan_free(iso_plan *plan);

/* Where the host writes an input, or reads an output. */
void *iso_plan_host(const iso_plan *plan, const iso_tensor *t);
/* Gives a dense input its first `bytes`. They must last until the run, which may read them where they lie. */
void iso_plan_feed(iso_plan *plan, const iso_tensor *t, const void *values, size_t bytes);
iso_view iso_plan_view(const iso_plan *plan, const iso_tensor *t);

/* Sends the inputs, runs one part and fetches the outputs. */
iso_status iso_plan_run(iso_plan *plan, iso_part part);
/* The same for a stage, but only the first sends and only the last fetches. */
iso_status iso_plan_run_stage(iso_plan *plan, int stage);
/* Makes, loads, runs and frees a plan that has no inputs. */
iso_status iso_plan_run_once(iso_plan *plan, iso_runtime *runtime);

/* Runs one call on the back end and its parts on the reference, and compares every bit that they write. */
iso_status iso_compare_step(iso_plan *plan, int index);

#endif
