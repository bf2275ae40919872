#include "routes.h"

#include <stdlib.h>
#include <string.h>

#include "http.h"
#include "writer.h"

static const char MODEL_PATH[] = "/v1/models/";

static const char *path_of(struct evhttp_request *request)
{
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    return path ? path : "";
}

static bool respond_json(struct evhttp_request *request, json_t *value, serve_error *error)
{
    if (!value)
        return serve_no_memory(error);
    serve_put_json(&(serve_writer){0}, evhttp_request_get_output_buffer(request), value);
    serve_respond(request, HTTP_OK, "application/json");
    return true;
}

static json_t *model_json(const serve_routes *routes)
{
    return json_pack("{ss ss sI ss si}", "id", routes->model->name, "object", "model", "created",
                     (json_int_t)routes->started, "owned_by", "isobit", "max_model_len",
                     routes->model->context);
}

static bool list_models(const serve_routes *routes, struct evhttp_request *request, serve_error *error)
{
    return respond_json(request, json_pack("{ss s[o]}", "object", "list", "data", model_json(routes)), error);
}

static bool show_model(const serve_routes *routes, struct evhttp_request *request, serve_error *error)
{
    char *name = evhttp_uridecode(path_of(request) + strlen(MODEL_PATH), false, NULL);
    const bool found = name && strcmp(name, routes->model->name) == 0;
    free(name);
    return found ? respond_json(request, model_json(routes), error)
                 : serve_no_such_model(routes->model, error);
}

static bool show_health(const serve_routes *routes, struct evhttp_request *request, serve_error *error)
{
    return serve_jobs_healthy(routes->jobs, error) &&
           respond_json(request, json_pack("{ss}", "status", "ok"), error);
}

static bool show_metrics(const serve_routes *routes, struct evhttp_request *request, serve_error *error)
{
    (void)error;
    serve_write_job_metrics(routes->jobs, evhttp_request_get_output_buffer(request));
    serve_respond(request, HTTP_OK, "text/plain; version=0.0.4; charset=utf-8");
    return true;
}

static bool complete(const serve_routes *routes, struct evhttp_request *request, serve_error *error)
{
    return serve_start_job(routes->jobs, request, false, error);
}

static bool complete_chat(const serve_routes *routes, struct evhttp_request *request, serve_error *error)
{
    return serve_start_job(routes->jobs, request, true, error);
}

typedef struct {
    const char *path; /* with a last slash, also every path below it */
    bool (*answer)(const serve_routes *, struct evhttp_request *, serve_error *);
    bool post, open_to_all;
} route;

static const route ROUTES[] = {
    {"/v1/completions", complete, .post = true},
    {"/v1/chat/completions", complete_chat, .post = true},
    {"/v1/models", list_models},
    {MODEL_PATH, show_model},
    {"/health", show_health, .open_to_all = true},
    {"/metrics", show_metrics},
};

static const route *find_route(const char *path)
{
    for (const route *r = ROUTES; r < ROUTES + sizeof ROUTES / sizeof *ROUTES; r++) {
        const size_t length = strlen(r->path);
        if (strncmp(path, r->path, length) == 0 && (!path[length] || path[length - 1] == '/'))
            return r;
    }
    return NULL;
}

static bool answer(const serve_routes *routes, struct evhttp_request *request, serve_error *error)
{
    const route *r = find_route(path_of(request));
    if (!(r && r->open_to_all) && !serve_allow(&routes->access, request, error))
        return false;
    if (!r)
        return serve_fail(error, 404, "unknown_url",
                          "there is no such path; try /v1/chat/completions, /v1/completions or /v1/models");
    if (evhttp_request_get_command(request) & (r->post ? EVHTTP_REQ_POST : EVHTTP_REQ_GET | EVHTTP_REQ_HEAD))
        return r->answer(routes, request, error);
    evhttp_add_header(evhttp_request_get_output_headers(request), "Allow", r->post ? "POST" : "GET, HEAD");
    return serve_fail(error, 405, NULL, "%s takes %s", r->path, r->post ? "POST" : "GET");
}

void serve_route(struct evhttp_request *request, void *routes)
{
    serve_error error;
    if (!answer(routes, request, &error))
        serve_respond_error(request, &error);
}
