/* The thread that steps the engine. Nothing here makes its caller wait for a pass. */
#ifndef SERVE_STEPPER_H
#define SERVE_STEPPER_H

#include "queue.h"
#include "request.h"

typedef struct serve_stepper serve_stepper;

/* The events of one pass. */
typedef struct {
    serve_link link;
    int count;
    iso_event events[];
} serve_pass;

typedef struct {
    iso_engine_stats engine;
    int64_t failures; /* each loses the requests that the engine had */
    bool failing;     /* no pass has succeeded since the last failure */
    char failure[256];
} serve_stepper_state;

/* Rings the bell after each pass or failure. Returns NULL on failure. */
serve_stepper *serve_start_stepper(iso_engine *engine, int bell);
void serve_stop_stepper(serve_stepper *stepper);

/* The request's choices get the tags from `first_tag` on. Returns false if memory runs out. */
bool serve_submit(serve_stepper *stepper, serve_request *request, uint64_t first_tag);

/* Events that are already on their way still arrive. */
void serve_cancel(serve_stepper *stepper, uint64_t first_tag, int count);

/* The oldest pass not yet taken, which the caller frees, or NULL. */
serve_pass *serve_take_pass(serve_stepper *stepper);

serve_stepper_state serve_describe_stepper(serve_stepper *stepper);

#endif
