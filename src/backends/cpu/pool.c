#include "backends/cpu/pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/error.h"

enum { LINE = 64, SPINS = 256, YIELDS = 2000 };

typedef struct {
    _Alignas(LINE) atomic_uint_least64_t stretch; /* the end in the high half, the next task in the low */
    iso_pool *pool;
    iso_worker worker;
    pthread_t thread;
} member;

struct iso_pool {
    _Alignas(LINE) atomic_uint round;
    iso_task *task;
    const void *context;
    _Alignas(LINE) atomic_int unfinished;
    _Alignas(LINE) atomic_int sleepers;
    atomic_bool closing;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    int threads, started;
    member members[];
};

static void relax(int waited)
{
    if (waited >= SPINS)
        sched_yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* "yield" does not wait at all on most cores */
#endif
}

/* A job cannot end while a task of it is held, so whoever takes one may read the job's fields. */
static void work(member *self)
{
    iso_pool *pool = self->pool;
    int finished = 0;
    for (int i = 0; i < pool->threads; i++) {
        atomic_uint_least64_t *stretch = &pool->members[(self->worker.index + i) % pool->threads].stretch;
        for (uint_least64_t seen = *stretch; (uint32_t)seen < seen >> 32;) {
            /* Helpers take from the far end, which leaves the owner's reads in order. */
            const uint_least64_t rest = i ? seen - (1ull << 32) : seen + 1;
            if (!atomic_compare_exchange_weak(stretch, &seen, rest))
                continue;
            pool->task(pool->context, (int)(i ? rest >> 32 : (uint32_t)seen), &self->worker);
            finished++;
            seen = rest;
        }
    }
    if (finished)
        pool->unfinished -= finished;
}

static void await_round(iso_pool *pool, unsigned last)
{
    for (int waited = 0; waited < SPINS + YIELDS; waited++) {
        if (pool->round != last)
            return;
        relax(waited);
    }
    pthread_mutex_lock(&pool->lock);
    pool->sleepers++;
    while (pool->round == last)
        pthread_cond_wait(&pool->wake, &pool->lock);
    pool->sleepers--;
    pthread_mutex_unlock(&pool->lock);
}

static void *serve(void *argument)
{
    member *self = argument;
    for (;;) {
        const unsigned round = self->pool->round;
        if (self->pool->closing)
            return NULL;
        work(self);
        await_round(self->pool, round);
    }
}

static void start_round(iso_pool *pool)
{
    pool->round++;
    if (pool->sleepers) {
        pthread_mutex_lock(&pool->lock);
        pthread_cond_broadcast(&pool->wake);
        pthread_mutex_unlock(&pool->lock);
    }
}

void iso_pool_run(iso_pool *pool, int count, size_t values, iso_task *task, const void *context)
{
    if (count < 2 || pool->threads == 1 || values < ISO_WORTH_SHARING) {
        for (int i = 0; i < count; i++)
            task(context, i, &pool->members[0].worker);
        return;
    }
    pool->task = task;
    pool->context = context;
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    for (int64_t i = 0; i < pool->threads; i++) {
        const uint64_t first = count * i / pool->threads, end = count * (i + 1) / pool->threads;
        atomic_store_explicit(&pool->members[i].stretch, end << 32 | first, memory_order_release);
    }
    start_round(pool);
    work(&pool->members[0]);
    for (int waited = 0; pool->unfinished; waited += waited < SPINS)
        relax(waited);
}

bool iso_pool_starts_at(const iso_pool *pool, int count, int task)
{
    return ISO_CEIL_DIV((int64_t)task * pool->threads, count) * count / pool->threads == task;
}

static iso_status start_members(iso_pool *pool, size_t scratch_bytes)
{
    for (int i = 0; i < pool->threads; i++) {
        member *m = &pool->members[i];
        m->pool = pool;
        m->worker = (iso_worker){i, aligned_alloc(LINE, ISO_ROUND_UP(scratch_bytes, LINE))};
        if (!m->worker.scratch)
            return iso_no_memory();
        memset(m->worker.scratch, 0, scratch_bytes);
    }
    for (; pool->started < pool->threads; pool->started++) {
        member *m = &pool->members[pool->started];
        const int error = pthread_create(&m->thread, NULL, serve, m);
        if (error)
            return iso_fail(ISO_NO_MEMORY, "cannot start %d threads: %s", pool->threads, strerror(error));
    }
    return ISO_OK;
}

iso_status iso_pool_open(int threads, size_t scratch_bytes, iso_pool **pool)
{
    const size_t bytes = sizeof(iso_pool) + threads * sizeof(member);
    iso_pool *opened = aligned_alloc(LINE, bytes);
    if (!opened)
        return iso_no_memory();
    memset(opened, 0, bytes);
    pthread_mutex_init(&opened->lock, NULL);
    pthread_cond_init(&opened->wake, NULL);
    opened->threads = threads;
    opened->started = 1;
    const iso_status status = start_members(opened, scratch_bytes);
    if (status)
        iso_pool_close(opened);
    *pool = status ? NULL : opened;
    return status;
}

void iso_pool_close(iso_pool *pool)
{
    pool->closing = true;
    start_round(pool);
    for (int i = 1; i < pool->started; i++)
        pthread_join(pool->members[i].thread, NULL);
    for (int i = 0; i < pool->threads; i++)
        free(pool->members[i].worker.scratch);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

int iso_pool_threads(const iso_pool *pool)
{
    return pool->threads;
}
