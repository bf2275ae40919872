/* A device behind a thread of its own, so that the host can stop waiting for it. */
#ifndef ISO_HELPER_COURIER_H
#define ISO_HELPER_COURIER_H

#include "backends/cpu/helper/device.h"
#include "isobit/status.h"

typedef struct iso_courier iso_courier;

typedef struct {
    enum {
        ISO_COURIER_OPEN,
        ISO_COURIER_RESERVE,
        ISO_COURIER_STORE,
        ISO_COURIER_DROP,
        ISO_COURIER_MULTIPLY,
        ISO_COURIER_CLOSE
    } verb;
    void *weight; /* a store gives it */
    iso_helper_shape shape;
    size_t in_bytes, out_bytes;
    double seconds; /* that the device took */
} iso_order;

typedef enum { ISO_COURIER_DONE, ISO_COURIER_FAILED, ISO_COURIER_HUNG } iso_courier_result;

/* The first order is ISO_COURIER_OPEN. */
iso_status iso_courier_open(iso_helper_open_function *open, int index, iso_courier **courier);
/* The device is closed and the courier freed within `patience` seconds, or else whenever it answers again. */
void iso_courier_close(iso_courier *courier, double patience);

void iso_courier_send(iso_courier *courier, iso_order order);
/* After ISO_COURIER_HUNG, the courier can only be closed. */
iso_courier_result iso_courier_wait(iso_courier *courier, double patience, iso_order *order);

/* Between orders: the device, or else why it did not open. */
const iso_helper_device *iso_courier_device(const iso_courier *courier);
const char *iso_courier_reason(const iso_courier *courier);

#endif
