/* Failures as OpenAI's API reports them. */
#ifndef SERVE_ERROR_H
#define SERVE_ERROR_H

#include <event2/buffer.h>
#include <stdbool.h>

#include "isobit/status.h"

typedef struct {
    int status;       /* HTTP's */
    const char *code; /* may be NULL */
    char param[64];   /* may be empty */
    char message[512];
} serve_error;

__attribute__((format(printf, 5, 6))) void serve_set_error(serve_error *error, int status, const char *code,
                                                           const char *param, const char *format, ...);

/* These fill in the error and yield false. They are macros, so that static analysis sees the value. */
#define serve_fail(error, status, code, ...) (serve_set_error(error, status, code, "", __VA_ARGS__), false)
#define serve_refuse(error, param, ...) (serve_set_error(error, 400, NULL, param, __VA_ARGS__), false)
#define serve_no_memory(error) serve_fail(error, 500, NULL, "out of memory")

/* Passes on a library call's failure as the fault of `param`. */
static inline bool serve_check(serve_error *error, const char *param, iso_status status)
{
    if (status == ISO_NO_MEMORY)
        return serve_no_memory(error);
    return !status || serve_refuse(error, param, "%s", iso_error_message());
}

/* Appends {"error": {...}}. */
void serve_write_error(const serve_error *error, struct evbuffer *out);

#endif
