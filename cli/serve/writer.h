/* Writes JSON piece by piece, so that a long reply never costs one long pause. */
#ifndef SERVE_WRITER_H
#define SERVE_WRITER_H

#include <event2/buffer.h>
#include <jansson.h>
#include <stdbool.h>

/* Starts zeroed. A failure sticks, so that callers check once. */
typedef struct {
    size_t bytes; /* written so far */
    bool failed;
} serve_writer;

/* For syntax and numbers. Text goes through serve_put_json. */
__attribute__((format(printf, 3, 4))) void serve_put(serve_writer *writer, struct evbuffer *out,
                                                     const char *format, ...);

/* Takes over `value`, which may be NULL. Numbers get digits enough to give back every f32. */
void serve_put_json(serve_writer *writer, struct evbuffer *out, json_t *value);

/* Appends to a list of values that are separated by commas. */
void serve_put_item(serve_writer *writer, struct evbuffer *list, json_t *value);

/* Moves such a list into `out`, as "name":[...]. */
void serve_put_list(serve_writer *writer, struct evbuffer *out, const char *name, struct evbuffer *list);

#endif
