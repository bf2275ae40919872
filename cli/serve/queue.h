/* Hands things from thread to thread, in order. */
#ifndef SERVE_QUEUE_H
#define SERVE_QUEUE_H

#include <pthread.h>
#include <stdbool.h>

/* The first member of whatever is queued. */
typedef struct serve_link {
    struct serve_link *next;
} serve_link;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    serve_link *first, *last;
    int count, capacity;
    int bell;
    bool closed;
} serve_queue;

/* A `capacity` of 0 sets no limit. `bell` is -1, or a pipe that never blocks, and gets a byte at each push.
 */
serve_queue serve_make_queue(int capacity, int bell);

void serve_ring(const serve_queue *queue);

/* Waits while the queue is full and open. */
void serve_push(serve_queue *queue, void *item);

/* Returns NULL if the queue is empty. */
void *serve_pop(serve_queue *queue);

/* Waits for an item. Returns NULL once the queue is closed, whatever it holds. */
void *serve_await(serve_queue *queue);

void serve_close_queue(serve_queue *queue);

#endif
