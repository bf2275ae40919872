/* Which path does what. */
#ifndef SERVE_ROUTES_H
#define SERVE_ROUTES_H

#include <time.h>

#include "access.h"
#include "jobs.h"

typedef struct {
    const serve_model *model;
    serve_access access;
    serve_jobs *jobs;
    time_t started;
} serve_routes;

/* For evhttp_set_gencb, with a serve_routes. */
void serve_route(struct evhttp_request *request, void *routes);

#endif
