/* A device behind a thread of its own, so that the host can stop waiting for it. */
#ifndef ISO_HELPER_LINK_H
#define ISO_HELPER_LINK_H

#include "backends/cpu/helper/device.h"
#include "isobit/status.h"

typedef struct iso_link iso_link;

typedef struct {
    enum {
        ISO_LINK_OPEN,
        ISO_LINK_RESERVE,
        ISO_LINK_STORE,
        ISO_LINK_DROP,
        ISO_LINK_MULTIPLY,
        ISO_LINK_CLOSE
    } verb;
    void *weight; /* a store gives it */
    iso_helper_shape shape;
    size_t in_bytes, out_bytes;
    double seconds; /* that the device took */
} iso_order;

typedef enum { ISO_LINK_DONE, ISO_LINK_FAILED, ISO_LINK_HUNG } iso_link_result;

/* The first order is ISO_LINK_OPEN. */
iso_status iso_link_open(iso_helper_open_function *open, int index, iso_link **link);
/* The device is closed and the link freed within `patience` seconds, or else whenever it answers again. */
void iso_link_close(iso_link *link, double patience);

void iso_link_send(iso_link *link, iso_order order);
/* After ISO_LINK_HUNG, the link can only be closed. */
iso_link_result iso_link_wait(iso_link *link, double patience, iso_order *order);

/* Between orders: the device, or else why it did not open. */
const iso_helper_device *iso_link_device(const iso_link *link);
const char *iso_link_reason(const iso_link *link);

#endif
