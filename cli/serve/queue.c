#include "queue.h"

#include <errno.h>
#include <unistd.h>

serve_queue serve_make_queue(int capacity, int bell)
{
    return (serve_queue){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, .capacity = capacity,
                         .bell = bell};
}

void serve_ring(const serve_queue *queue)
{
    /* A full pipe already holds more rings than there is news. */
    while (queue->bell >= 0 && write(queue->bell, "", 1) < 0 && errno == EINTR)
        continue;
}

void serve_push(serve_queue *queue, void *item)
{
    serve_link *link = item;
    link->next = NULL;
    pthread_mutex_lock(&queue->lock);
    while (queue->capacity && queue->count >= queue->capacity && !queue->closed)
        pthread_cond_wait(&queue->changed, &queue->lock);
    *(queue->first ? &queue->last->next : &queue->first) = link;
    queue->last = link;
    queue->count++;
    pthread_cond_signal(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
    serve_ring(queue);
}

static void *take(serve_queue *queue, bool wait)
{
    pthread_mutex_lock(&queue->lock);
    while (wait && !queue->first && !queue->closed)
        pthread_cond_wait(&queue->changed, &queue->lock);
    serve_link *link = wait && queue->closed ? NULL : queue->first;
    if (link) {
        queue->first = link->next;
        if (queue->count-- == queue->capacity)
            pthread_cond_broadcast(&queue->changed);
    }
    pthread_mutex_unlock(&queue->lock);
    return link;
}

void *serve_pop(serve_queue *queue)
{
    return take(queue, false);
}

void *serve_await(serve_queue *queue)
{
    return take(queue, true);
}

void serve_close_queue(serve_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->closed = true;
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
}
