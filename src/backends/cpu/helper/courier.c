#include "backends/cpu/helper/courier.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/error.h"
#include "base/system.h"

struct iso_courier {
    iso_helper_open_function *open;
    int index;
    iso_helper_device *device;
    char reason[256];
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    iso_order order;
    bool pending, succeeded;
    bool abandoned; /* the thread frees the courier */
};

static bool obey(iso_courier *courier, iso_order *order)
{
    iso_helper_device *device = courier->device;
    switch (order->verb) {
    case ISO_COURIER_OPEN:
        return (courier->device = courier->open(courier->index, courier->reason, sizeof courier->reason)) !=
               NULL;
    case ISO_COURIER_RESERVE:
        return device->reserve(device, order->in_bytes, order->out_bytes);
    case ISO_COURIER_STORE:
        return device->store(device, order->in_bytes, &order->weight);
    case ISO_COURIER_MULTIPLY:
        return device->multiply(device, order->weight, order->shape);
    case ISO_COURIER_DROP:
        device->drop(device, order->weight);
        break;
    case ISO_COURIER_CLOSE:
        courier->device = NULL;
        if (device)
            device->close(device);
    }
    return true;
}

static void free_courier(iso_courier *courier)
{
    pthread_cond_destroy(&courier->changed);
    pthread_mutex_destroy(&courier->lock);
    free(courier);
}

static void *serve(void *argument)
{
    iso_courier *courier = argument;
    pthread_mutex_lock(&courier->lock);
    for (bool open = true; open && !courier->abandoned;) {
        if (!courier->pending) {
            pthread_cond_wait(&courier->changed, &courier->lock);
            continue;
        }
        iso_order order = courier->order;
        pthread_mutex_unlock(&courier->lock);
        const double started = iso_seconds();
        const bool succeeded = obey(courier, &order);
        order.seconds = iso_seconds() - started;
        pthread_mutex_lock(&courier->lock);
        courier->order = order, courier->succeeded = succeeded, courier->pending = false;
        open = order.verb != ISO_COURIER_CLOSE;
        pthread_cond_broadcast(&courier->changed);
    }
    const bool abandoned = courier->abandoned;
    pthread_mutex_unlock(&courier->lock);
    if (abandoned) {
        obey(courier, &(iso_order){ISO_COURIER_CLOSE});
        free_courier(courier);
    }
    return NULL;
}

iso_status iso_courier_open(iso_helper_open_function *open, int index, iso_courier **courier)
{
    iso_courier *opened = calloc(1, sizeof *opened);
    if (!opened)
        return iso_no_memory();
    opened->open = open, opened->index = index;
    pthread_mutex_init(&opened->lock, NULL);
    pthread_cond_init(&opened->changed, NULL);
    const int error = pthread_create(&opened->thread, NULL, serve, opened);
    if (error) {
        free_courier(opened);
        return iso_fail(ISO_NO_MEMORY, "cannot start the helper's thread: %s", strerror(error));
    }
    *courier = opened;
    return ISO_OK;
}

void iso_courier_send(iso_courier *courier, iso_order order)
{
    pthread_mutex_lock(&courier->lock);
    courier->order = order, courier->pending = true;
    pthread_cond_broadcast(&courier->changed);
    pthread_mutex_unlock(&courier->lock);
}

/* With the lock held. Gives whether the order is still pending. */
static bool outlasts(iso_courier *courier, double patience)
{
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    const long long nanoseconds = deadline.tv_nsec + (long long)(patience * 1e9);
    deadline.tv_sec += nanoseconds / 1000000000;
    deadline.tv_nsec = nanoseconds % 1000000000;
    while (courier->pending && !pthread_cond_timedwait(&courier->changed, &courier->lock, &deadline))
        continue;
    return courier->pending;
}

iso_courier_result iso_courier_wait(iso_courier *courier, double patience, iso_order *order)
{
    pthread_mutex_lock(&courier->lock);
    const iso_courier_result result = outlasts(courier, patience) ? ISO_COURIER_HUNG
                                      : courier->succeeded        ? ISO_COURIER_DONE
                                                                  : ISO_COURIER_FAILED;
    *order = courier->order;
    pthread_mutex_unlock(&courier->lock);
    return result;
}

void iso_courier_close(iso_courier *courier, double patience)
{
    const pthread_t thread = courier->thread;
    pthread_mutex_lock(&courier->lock);
    if (!courier->pending) {
        courier->order = (iso_order){ISO_COURIER_CLOSE}, courier->pending = true;
        pthread_cond_broadcast(&courier->changed);
        outlasts(courier, patience);
    }
    const bool abandoned = courier->abandoned = courier->pending;
    pthread_mutex_unlock(&courier->lock);
    if (abandoned) {
        pthread_detach(thread);
    } else {
        pthread_join(thread, NULL);
        free_courier(courier);
    }
}

const iso_helper_device *iso_courier_device(const iso_courier *courier)
{
    return courier->device;
}

const char *iso_courier_reason(const iso_courier *courier)
{
    return courier->reason;
}
