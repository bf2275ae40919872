/* Peers over MPI. This is a module of its own, so that the library runs where MPI is not installed. */
#include <mpi.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/array.h"
#include "ranks/link.h"

enum {
    PIECE = 1 << 30, /* MPI counts in int */
    NAP_NANOSECONDS = 500 * 1000,
    PATIENT_POLLS = 20000,
};

typedef struct {
    MPI_Request *requests;
    int count;
} exchange;

typedef struct {
    iso_peers peers;
    void (*set_error)(const char *, ...);
    MPI_Comm world;
    bool started_mpi, closing;
    exchange slots[ISO_EXCHANGES];
    int failure; /* MPI's code, if the mover has met one */
    pthread_t mover;
    pthread_mutex_t lock; /* around every call of MPI, and all that the mover reads */
    pthread_cond_t posted;
} mpi_peers;

static iso_status report(const mpi_peers *self, int code)
{
    char text[MPI_MAX_ERROR_STRING] = "";
    int length;
    if (code == MPI_SUCCESS)
        return ISO_OK;
    MPI_Error_string(code, text, &length);
    self->set_error("cannot reach the other ranks: %s", text);
    return ISO_IO;
}

static void nap(void)
{
    nanosleep(&(struct timespec){0, NAP_NANOSECONDS}, NULL);
}

/* Empties an exchange that has finished, or failed. */
static void advance(mpi_peers *self, exchange *e)
{
    int done = 0;
    if (e->count && !self->failure)
        self->failure = MPI_Testall(e->count, e->requests, &done, MPI_STATUSES_IGNORE);
    if (done || self->failure)
        e->count = 0;
}

/* MPI moves bytes only while some thread is inside it. This one naps between visits, which leaves its core to
 * the kernels. */
static void *keep_moving(void *argument)
{
    mpi_peers *self = argument;
    pthread_mutex_lock(&self->lock);
    while (!self->closing) {
        bool busy = false;
        for (exchange *e = self->slots; e < self->slots + ISO_EXCHANGES; e++) {
            advance(self, e);
            busy |= e->count > 0;
        }
        if (!busy) {
            pthread_cond_wait(&self->posted, &self->lock);
            continue;
        }
        pthread_mutex_unlock(&self->lock);
        nap();
        pthread_mutex_lock(&self->lock);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

static int start_parcel(mpi_peers *self, exchange *e, const iso_parcel *m)
{
    int code = MPI_SUCCESS;
    for (size_t at = 0; !code && at < m->bytes; at += PIECE) {
        char *data = (char *)m->data + at;
        const int bytes = (int)ISO_MIN(PIECE, m->bytes - at);
        MPI_Request *request = &e->requests[e->count++];
        code = m->sends ? MPI_Isend(data, bytes, MPI_BYTE, m->peer, 0, self->world, request)
                        : MPI_Irecv(data, bytes, MPI_BYTE, m->peer, 0, self->world, request);
    }
    return code;
}

static iso_status post(iso_link *link, int slot, const iso_parcel *parcels, int count)
{
    mpi_peers *self = (mpi_peers *)link;
    exchange *e = &self->slots[slot];
    size_t pieces = 1;
    for (int i = 0; i < count; i++)
        pieces += ISO_CEIL_DIV(parcels[i].bytes, PIECE);
    free(e->requests);
    if (!(e->requests = calloc(pieces, sizeof(MPI_Request)))) {
        self->set_error("out of memory");
        return ISO_NO_MEMORY;
    }
    pthread_mutex_lock(&self->lock);
    for (int i = 0; !self->failure && i < count; i++)
        self->failure = start_parcel(self, e, &parcels[i]);
    const iso_status status = report(self, self->failure);
    pthread_cond_signal(&self->posted);
    pthread_mutex_unlock(&self->lock);
    return status;
}

/* The caller holds the lock. After `patience` polls, each is followed by a nap; 0 never naps. */
static iso_status finish(mpi_peers *self, exchange *e, long patience)
{
    advance(self, e);
    for (long polls = 0; e->count; polls++) {
        if (patience && polls > patience)
            nap();
        else
            sched_yield();
        advance(self, e);
    }
    return report(self, self->failure);
}

static iso_status wait_for(iso_link *link, int slot)
{
    mpi_peers *self = (mpi_peers *)link;
    pthread_mutex_lock(&self->lock);
    const iso_status status = finish(self, &self->slots[slot], 0);
    pthread_mutex_unlock(&self->lock);
    return status;
}

/* Ranks wait here for minutes while one reads or writes files, so they do not spin for long. */
static iso_status merge(iso_peers *peers, void *data, size_t bytes)
{
    mpi_peers *self = (mpi_peers *)peers;
    iso_status status = ISO_OK;
    pthread_mutex_lock(&self->lock);
    for (size_t at = 0; !status && at < bytes; at += PIECE) {
        MPI_Request request;
        if (!self->failure)
            self->failure = MPI_Iallreduce(MPI_IN_PLACE, (char *)data + at, (int)ISO_MIN(PIECE, bytes - at),
                                           MPI_BYTE, MPI_BOR, self->world, &request);
        /* NOLINTNEXTLINE(clang-analyzer-optin.mpi.MPI-Checker): it knows MPI_Wait, but not MPI_Testall */
        status = finish(self, &(exchange){&request, 1}, PATIENT_POLLS);
    }
    pthread_mutex_unlock(&self->lock);
    return status;
}

/* A process that ends without MPI_Finalize makes its launcher end the others. */
static void close_peers(iso_link *link, bool orderly)
{
    mpi_peers *self = (mpi_peers *)link;
    pthread_mutex_lock(&self->lock);
    self->closing = true;
    pthread_cond_signal(&self->posted);
    pthread_mutex_unlock(&self->lock);
    pthread_join(self->mover, NULL);
    if (orderly)
        MPI_Comm_free(&self->world);
    if (orderly && self->started_mpi)
        MPI_Finalize();
    for (int i = 0; i < ISO_EXCHANGES; i++)
        free(self->slots[i].requests);
    free(self);
}

static iso_status join(mpi_peers *self)
{
    int started, ended, threading;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    if (ended) {
        self->set_error("MPI has been shut down in this process, and cannot start again");
        return ISO_INVALID;
    }
    self->started_mpi = !started;
    int code = started ? MPI_Query_thread(&threading)
                       : MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &threading);
    if (!code && threading < MPI_THREAD_SERIALIZED) {
        self->set_error("this MPI does not give MPI_THREAD_SERIALIZED, which isobit needs");
        return ISO_UNSUPPORTED;
    }
    if (!code)
        code = MPI_Comm_dup(MPI_COMM_WORLD, &self->world);
    if (code)
        return report(self, code);
    MPI_Comm_set_errhandler(self->world, MPI_ERRORS_RETURN);
    MPI_Comm_rank(self->world, &self->peers.rank);
    MPI_Comm_size(self->world, &self->peers.count);
    const int error = pthread_create(&self->mover, NULL, keep_moving, self);
    if (error)
        self->set_error("cannot start a thread: %s", strerror(error));
    return error ? ISO_NO_MEMORY : ISO_OK;
}

__attribute__((visibility("default"))) iso_mpi_open_function iso_mpi_open;

iso_status iso_mpi_open(const char *version, void (*set_error)(const char *, ...), iso_peers **peers)
{
    if (strcmp(version, ISOBIT_VERSION) != 0) {
        set_error("the MPI module is of isobit " ISOBIT_VERSION
                  ", but the library is of %s; build them together",
                  version);
        return ISO_UNSUPPORTED;
    }
    mpi_peers *self = malloc(sizeof *self);
    if (!self) {
        set_error("out of memory");
        return ISO_NO_MEMORY;
    }
    *self = (mpi_peers){{{"MPI", post, wait_for, close_peers}, .merge = merge},
                        set_error,
                        .lock = PTHREAD_MUTEX_INITIALIZER,
                        .posted = PTHREAD_COND_INITIALIZER};
    const iso_status status = join(self);
    if (status)
        free(self);
    *peers = status ? NULL : &self->peers;
    return status;
}
