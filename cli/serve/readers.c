#include "readers.h"

#include <openssl/rand.h>

/* Fresh seeds have this many bits, so that clients whose numbers are doubles can send them back. */
enum { SEED_BITS = 53 };

static bool draw(uint64_t *value, serve_error *error)
{
    return RAND_bytes((unsigned char *)value, sizeof *value) == 1 ||
           serve_fail(error, 500, NULL, "the system gives no random numbers");
}

static bool give_seeds(const serve_readers *readers, serve_request *request, serve_error *error)
{
    for (int i = 0; i < request->prompt_count && !request->seeded; i++) {
        uint64_t fresh;
        if (!draw(&fresh, error))
            return false;
        request->prompts[i].seed = readers->seed ? *readers->seed : fresh >> (64 - SEED_BITS);
    }
    return true;
}

static bool check_with_engine(const iso_engine *engine, const serve_request *request, serve_error *error)
{
    for (int i = 0; i < request->prompt_count; i++) {
        const iso_request first = serve_choice_request(request, i * request->n);
        if (!serve_check(error, "", iso_engine_check(engine, &first)))
            return false;
    }
    return true;
}

static void read_one(const serve_readers *readers, serve_reading *r)
{
    const size_t length = evbuffer_get_length(r->body);
    const char *body = length ? (const char *)evbuffer_pullup(r->body, -1) : "";
    if (body || serve_no_memory(&r->error))
        r->request = serve_read_request(readers->model, r->chat, body, length, &r->error);
    evbuffer_drain(r->body, length);
    uint64_t nonce;
    if (r->request && give_seeds(readers, r->request, &r->error) &&
        check_with_engine(readers->engine, r->request, &r->error) && draw(&nonce, &r->error))
        r->reply = serve_open_reply(readers->model, r->request, nonce, &r->error);
}

static void *run(void *context)
{
    serve_readers *readers = context;
    for (serve_reading *reading; (reading = serve_await(&readers->waiting));) {
        read_one(readers, reading);
        serve_push(&readers->done, reading);
    }
    return NULL;
}

bool serve_start_readers(serve_readers *readers, int bell)
{
    readers->waiting = serve_make_queue(0, -1);
    readers->done = serve_make_queue(0, bell);
    while (readers->thread_count < SERVE_READERS &&
           !pthread_create(&readers->threads[readers->thread_count], NULL, run, readers))
        readers->thread_count++;
    return readers->thread_count == SERVE_READERS;
}

void serve_stop_readers(serve_readers *readers)
{
    if (readers->thread_count)
        serve_close_queue(&readers->waiting);
    while (readers->thread_count)
        pthread_join(readers->threads[--readers->thread_count], NULL);
}
