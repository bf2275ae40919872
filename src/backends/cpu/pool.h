/* A pool of threads that share numbered tasks. The caller works too, and never waits for a thread that has
 * not taken a task, so having more threads than cores costs little. */
#ifndef ISO_BACKENDS_CPU_POOL_H
#define ISO_BACKENDS_CPU_POOL_H

#include <stdbool.h>
#include <stddef.h>

#include "isobit/status.h"

enum { ISO_WORTH_SHARING = 1 << 14 }; /* a job of fewer values runs on the caller alone */

typedef struct iso_pool iso_pool;

typedef struct {
    int index;
    void *scratch;
} iso_worker;

typedef void iso_task(const void *context, int task, const iso_worker *worker);

iso_status iso_pool_open(int threads, size_t scratch_bytes, iso_pool **pool);
void iso_pool_close(iso_pool *pool);
int iso_pool_threads(const iso_pool *pool);

/* Runs tasks 0 to count - 1. Each thread starts on its own stretch of them and then helps the others.
 * `values` is about how many values the tasks touch in all: work too small to share stays on this thread. */
void iso_pool_run(iso_pool *pool, int count, size_t values, iso_task *task, const void *context);

/* Whether a thread starts on this one of `count` tasks, so that the thread before should leave its data
 * alone. */
bool iso_pool_starts_at(const iso_pool *pool, int count, int task);

#endif
