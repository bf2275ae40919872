/* This process among the others of a job. Unless it says otherwise, all ranks call each function together. */
#ifndef ISO_RANKS_RANKS_H
#define ISO_RANKS_RANKS_H

#include "base/array.h"
#include "ranks/link.h"

typedef struct iso_ranks {
    int rank, count;
    int place;          /* among the ranks of this machine */
    int core_sharers;   /* the ranks that may run on the same cores, this one included */
    int memory_sharers; /* those whose tensors are in the same memory, as far as that is known */
    iso_peers *peers;   /* NULL once they are abandoned */
    iso_link *link;     /* for the back end's memory */
    const char *detour; /* why GPUs talk through the host, or NULL */
    bool failed_together;
    ISO_ARRAY(iso_parcel) queue;
} iso_ranks;

/* Joins the processes that mpirun or srun has started with this one. `ranks` is NULL if there are none. */
iso_status iso_ranks_join(iso_ranks **ranks);
/* The same for given peers, which it takes over even on failure. */
iso_status iso_ranks_open(iso_peers *peers, iso_ranks **ranks);
/* Chooses the way between the ranks' back ends. Close the ranks before the back end. */
iso_status iso_ranks_connect(iso_ranks *ranks, iso_backend *backend);

/* For a rank that has failed alone, and so cannot tell the others, which are waiting for its data. It stops
 * all transfers. The launcher ends the job when this process ends. These two accept NULL. */
void iso_ranks_abandon(iso_ranks *ranks);
void iso_ranks_close(iso_ranks *ranks);

/* Gives all ranks the status and the message of the first that has failed. Without `ranks`, returns `status`.
 */
iso_status iso_ranks_agree(iso_ranks *ranks, iso_status status);
/* As iso_peers describes. */
iso_status iso_ranks_merge(iso_ranks *ranks, void *data, size_t bytes);
/* Gives all ranks the first one's bytes. */
iso_status iso_ranks_tell(iso_ranks *ranks, void *data, size_t bytes);

/* Each rank on its own lists what its next exchange holds. Empty parcels are left out. */
iso_status iso_ranks_send(iso_ranks *ranks, int peer, void *data, size_t bytes);
iso_status iso_ranks_receive(iso_ranks *ranks, int peer, void *data, size_t bytes);
/* Exchanges are numbered as the caller likes. Those under way differ modulo ISO_EXCHANGES. */
iso_status iso_ranks_post(iso_ranks *ranks, int exchange);
iso_status iso_ranks_wait(iso_ranks *ranks, int exchange);

#endif
