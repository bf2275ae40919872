#include "stepper.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* How far the engine may run ahead of the thread that writes replies. */
enum { MOST_WAITING_PASSES = 16 };

typedef struct {
    serve_link link;
    serve_request *request; /* NULL cancels */
    uint64_t first_tag;
    int count;
} order;

struct serve_stepper {
    iso_engine *engine;
    pthread_t thread;
    serve_queue orders, passes;
    atomic_bool stopping;
    pthread_mutex_t lock; /* of `state` */
    serve_stepper_state state;
};

static void report_failure(serve_stepper *stepper, const char *message)
{
    pthread_mutex_lock(&stepper->lock);
    stepper->state.failures++;
    stepper->state.failing = true;
    snprintf(stepper->state.failure, sizeof stepper->state.failure, "%s", message);
    pthread_mutex_unlock(&stepper->lock);
    serve_ring(&stepper->passes);
}

static void free_order(order *o)
{
    serve_release_request(o->request);
    free(o);
}

static void obey(serve_stepper *stepper, order *o)
{
    for (int i = 0; i < o->count; i++) {
        if (!o->request) {
            iso_engine_cancel(stepper->engine, o->first_tag + i);
            continue;
        }
        iso_request request = serve_choice_request(o->request, i);
        request.tag = o->first_tag + i;
        if (iso_engine_submit(stepper->engine, &request))
            report_failure(stepper, iso_error_message());
    }
    free_order(o);
}

/* Returns whether the engine has work. */
static bool publish_stats(serve_stepper *stepper, bool passed)
{
    const iso_engine_stats stats = iso_engine_describe(stepper->engine);
    pthread_mutex_lock(&stepper->lock);
    stepper->state.engine = stats;
    stepper->state.failing &= !passed;
    pthread_mutex_unlock(&stepper->lock);
    return stats.running || stats.waiting;
}

static void step(serve_stepper *stepper)
{
    const iso_event *events;
    int count;
    if (iso_engine_step(stepper->engine, &events, &count)) {
        report_failure(stepper, iso_error_message());
        return;
    }
    /* First, so that a client that has its reply finds it counted. */
    publish_stats(stepper, true);
    if (!count)
        return;
    serve_pass *pass = malloc(sizeof *pass + count * sizeof *events);
    if (!pass) {
        report_failure(stepper, "out of memory");
        return;
    }
    pass->count = count;
    memcpy(pass->events, events, count * sizeof *events);
    serve_push(&stepper->passes, pass);
}

static void *run(void *context)
{
    serve_stepper *stepper = context;
    while (!stepper->stopping) {
        order *o;
        while ((o = serve_pop(&stepper->orders)))
            obey(stepper, o);
        if (publish_stats(stepper, false))
            step(stepper);
        else if ((o = serve_await(&stepper->orders)))
            obey(stepper, o);
    }
    return NULL;
}

serve_stepper *serve_start_stepper(iso_engine *engine, int bell)
{
    serve_stepper *stepper = malloc(sizeof *stepper);
    if (!stepper)
        return NULL;
    *stepper = (serve_stepper){.engine = engine,
                               .orders = serve_make_queue(0, -1),
                               .passes = serve_make_queue(MOST_WAITING_PASSES, bell),
                               .lock = PTHREAD_MUTEX_INITIALIZER,
                               .state.engine = iso_engine_describe(engine)};
    if (!pthread_create(&stepper->thread, NULL, run, stepper))
        return stepper;
    free(stepper);
    return NULL;
}

void serve_stop_stepper(serve_stepper *stepper)
{
    if (!stepper)
        return;
    stepper->stopping = true;
    serve_close_queue(&stepper->orders);
    serve_close_queue(&stepper->passes);
    pthread_join(stepper->thread, NULL);
    for (order *o; (o = serve_pop(&stepper->orders));)
        free_order(o);
    for (serve_pass *pass; (pass = serve_take_pass(stepper));)
        free(pass);
    free(stepper);
}

static bool send_order(serve_stepper *stepper, serve_request *request, uint64_t first_tag, int count)
{
    order *o = malloc(sizeof *o);
    if (!o)
        return false;
    *o = (order){.request = request, .first_tag = first_tag, .count = count};
    if (request)
        request->owners++;
    serve_push(&stepper->orders, o);
    return true;
}

bool serve_submit(serve_stepper *stepper, serve_request *request, uint64_t first_tag)
{
    return send_order(stepper, request, first_tag, serve_choice_count(request));
}

void serve_cancel(serve_stepper *stepper, uint64_t first_tag, int count)
{
    /* Without memory for the order the choices run to their ends, which costs only time. */
    send_order(stepper, NULL, first_tag, count);
}

serve_pass *serve_take_pass(serve_stepper *stepper)
{
    return serve_pop(&stepper->passes);
}

serve_stepper_state serve_describe_stepper(serve_stepper *stepper)
{
    pthread_mutex_lock(&stepper->lock);
    const serve_stepper_state state = stepper->state;
    pthread_mutex_unlock(&stepper->lock);
    return state;
}
