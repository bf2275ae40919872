/* What a device implements to run plans. C and CUDA both compile this. */
#ifndef ISO_GRAPH_BACKEND_H
#define ISO_GRAPH_BACKEND_H

#include "graph/call.h"
#include "isobit/status.h"

enum { ISO_ALIGNMENT = 1024 }; /* of allocations, and of every view in a plan's arena */

typedef struct iso_backend iso_backend;
typedef struct iso_program iso_program;
typedef struct iso_link iso_link;
typedef struct iso_peers iso_peers;

/* What is cheaper for a backward pass to compute again than to keep: the layers' norms, or their weight rows.
 */
typedef enum { ISO_REMAKES_NORMS, ISO_REMAKES_WEIGHTS } iso_remaking;

/* What suits a device. None of it changes a bit. */
typedef struct {
    int pass_rows, adapter_pass_rows; /* tokens in one pass, when all weights learn or an adapter does */
    int prompt_rows;                  /* the same in inference */
    int head_rows, frozen_head_rows;  /* rows of logits held at once; multiples of 128 */
    iso_remaking remakes;
    bool keeps_packs; /* of weights, from one training step to the next, where memory allows */
} iso_tuning;

/* A back end's own state follows this struct. Every function has finished its work when it returns. */
struct iso_backend {
    char description[128];
    bool host_memory; /* kernels can read any host pointer */
    iso_tuning tuning;

    /* These three see shapes alone: `data` and `axis` are NULL. */
    size_t (*view_bytes)(const iso_view *view);
    size_t (*scratch_bytes)(const iso_backend *backend, const iso_call *call);
    /* Asked about each fused pair, each twin, and each tail on an op other than ISO_OP_EMIT, one addition at
     * a time. A yes also covers the same call without out[0]. */
    bool (*fuses)(const iso_backend *backend, const iso_call *call);

    size_t (*free_bytes)(iso_backend *backend);
    iso_status (*allocate)(iso_backend *backend, size_t bytes, void **memory); /* zeroed */
    void (*release)(iso_backend *backend, void *memory, size_t bytes);
    iso_status (*upload)(iso_backend *backend, void *to, const void *from, size_t bytes);
    iso_status (*download)(iso_backend *backend, void *to, const void *from, size_t bytes);
    /* Copies a pack or a cache, all rows, into a host view with the reference's layout. */
    iso_status (*export_view)(iso_backend *backend, const iso_view *from, const iso_view *to);

    /* The calls outlive the program. Views that are not needed at the same time share memory. */
    iso_status (*compile)(iso_backend *backend, const iso_call *calls, int count, iso_program **program);
    /* `seconds`, unless NULL, receives the time that the device took. */
    iso_status (*run)(iso_backend *backend, iso_program *program, double *seconds);
    /* NULL, or a run that may return at once. The download that must follow waits for it. */
    iso_status (*start)(iso_backend *backend, iso_program *program);
    void (*destroy)(iso_backend *backend, iso_program *program);
    void (*close)(iso_backend *backend);

    /* NULL, or the device's own way to reach other ranks' memory (ranks/link.h). All ranks call it together.
     * It gives all of them a link, or all of them NULL and the reason. */
    iso_status (*open_link)(iso_backend *backend, iso_peers *peers, iso_link **link, const char **reason);
};

#endif
