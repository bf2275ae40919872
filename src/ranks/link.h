/* How ranks move bytes, and the one symbol that libisobit-mpi.so exports. Nothing here adds a number, so no
 * transport can change a bit. C and CUDA both compile this. */
#ifndef ISO_RANKS_LINK_H
#define ISO_RANKS_LINK_H

#include "graph/backend.h"

enum { ISO_EXCHANGES = 3 }; /* under way at once, each in a slot of its own */

/* The peer may be this rank. What one rank sends to another is received in the same order. */
typedef struct {
    void *data;
    size_t bytes;
    int peer;
    bool sends;
} iso_parcel;

/* All ranks post the same series of exchanges, and both ends of a parcel are in the same one. */
struct iso_link {
    const char *name;
    /* Starts the parcels, which go on while the caller computes. Their data is the link's until `wait`. */
    iso_status (*post)(iso_link *link, int slot, const iso_parcel *parcels, int count);
    iso_status (*wait)(iso_link *link, int slot);
    /* Unless it is `orderly`, this waits for no other rank. */
    void (*close)(iso_link *link, bool orderly);
};

/* The processes of a job. */
struct iso_peers {
    iso_link link; /* for the host's memory */
    int rank, count;
    /* Gives every rank the bitwise or of all ranks' bytes. Each writes its own part, and zeros elsewhere. */
    iso_status (*merge)(iso_peers *peers, void *data, size_t bytes);
};

/* Every failure of this call, or of the peers later, first hands its message to `set_error`. */
typedef iso_status iso_mpi_open_function(const char *version, void (*set_error)(const char *, ...),
                                         iso_peers **peers);

#endif
