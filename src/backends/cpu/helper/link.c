#include "backends/cpu/helper/link.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/error.h"
#include "base/system.h"

struct iso_link {
    iso_helper_open_function *open;
    int index;
    iso_helper_device *device;
    char reason[256];
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    iso_order order;
    bool pending, succeeded;
    bool abandoned; /* the thread frees the link */
};

static bool obey(iso_link *link, iso_order *order)
{
    iso_helper_device *device = link->device;
    switch (order->verb) {
    case ISO_LINK_OPEN:
        return (link->device = link->open(link->index, link->reason, sizeof link->reason)) != NULL;
    case ISO_LINK_RESERVE:
        return device->reserve(device, order->in_bytes, order->out_bytes);
    case ISO_LINK_STORE:
        return device->store(device, order->in_bytes, &order->weight);
    case ISO_LINK_MULTIPLY:
        return device->multiply(device, order->weight, order->shape);
    case ISO_LINK_DROP:
        device->drop(device, order->weight);
        break;
    case ISO_LINK_CLOSE:
        link->device = NULL;
        if (device)
            device->close(device);
    }
    return true;
}

static void free_link(iso_link *link)
{
    pthread_cond_destroy(&link->changed);
    pthread_mutex_destroy(&link->lock);
    free(link);
}

static void *serve(void *argument)
{
    iso_link *link = argument;
    pthread_mutex_lock(&link->lock);
    for (bool open = true; open && !link->abandoned;) {
        if (!link->pending) {
            pthread_cond_wait(&link->changed, &link->lock);
            continue;
        }
        iso_order order = link->order;
        pthread_mutex_unlock(&link->lock);
        const double started = iso_seconds();
        const bool succeeded = obey(link, &order);
        order.seconds = iso_seconds() - started;
        pthread_mutex_lock(&link->lock);
        link->order = order, link->succeeded = succeeded, link->pending = false;
        open = order.verb != ISO_LINK_CLOSE;
        pthread_cond_broadcast(&link->changed);
    }
    const bool abandoned = link->abandoned;
    pthread_mutex_unlock(&link->lock);
    if (abandoned) {
        obey(link, &(iso_order){ISO_LINK_CLOSE});
        free_link(link);
    }
    return NULL;
}

iso_status iso_link_open(iso_helper_open_function *open, int index, iso_link **link)
{
    iso_link *opened = calloc(1, sizeof *opened);
    if (!opened)
        return iso_no_memory();
    opened->open = open, opened->index = index;
    pthread_mutex_init(&opened->lock, NULL);
    pthread_cond_init(&opened->changed, NULL);
    const int error = pthread_create(&opened->thread, NULL, serve, opened);
    if (error) {
        free_link(opened);
        return iso_fail(ISO_NO_MEMORY, "cannot start the helper's thread: %s", strerror(error));
    }
    *link = opened;
    return ISO_OK;
}

void iso_link_send(iso_link *link, iso_order order)
{
    pthread_mutex_lock(&link->lock);
    link->order = order, link->pending = true;
    pthread_cond_broadcast(&link->changed);
    pthread_mutex_unlock(&link->lock);
}

/* With the lock held. Gives whether the order is still pending. */
static bool outlasts(iso_link *link, double patience)
{
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    const long long nanoseconds = deadline.tv_nsec + (long long)(patience * 1e9);
    deadline.tv_sec += nanoseconds / 1000000000;
    deadline.tv_nsec = nanoseconds % 1000000000;
    while (link->pending && !pthread_cond_timedwait(&link->changed, &link->lock, &deadline))
        continue;
    return link->pending;
}

iso_link_result iso_link_wait(iso_link *link, double patience, iso_order *order)
{
    pthread_mutex_lock(&link->lock);
    const iso_link_result result = outlasts(link, patience) ? ISO_LINK_HUNG
                                   : link->succeeded        ? ISO_LINK_DONE
                                                            : ISO_LINK_FAILED;
    *order = link->order;
    pthread_mutex_unlock(&link->lock);
    return result;
}

void iso_link_close(iso_link *link, double patience)
{
    const pthread_t thread = link->thread;
    pthread_mutex_lock(&link->lock);
    if (!link->pending) {
        link->order = (iso_order){ISO_LINK_CLOSE}, link->pending = true;
        pthread_cond_broadcast(&link->changed);
        outlasts(link, patience);
    }
    const bool abandoned = link->abandoned = link->pending;
    pthread_mutex_unlock(&link->lock);
    if (abandoned) {
        pthread_detach(thread);
    } else {
        pthread_join(thread, NULL);
        free_link(link);
    }
}

const iso_helper_device *iso_link_device(const iso_link *link)
{
    return link->device;
}

const char *iso_link_reason(const iso_link *link)
{
    return link->reason;
}
