/* A link for a device's memory that goes through the host's. */
#ifndef ISO_RANKS_STAGED_H
#define ISO_RANKS_STAGED_H

#include "ranks/link.h"

/* Closing it leaves `host` open. */
iso_status iso_staged_link_open(iso_backend *backend, iso_link *host, iso_link **link);

#endif
