#include "writer.h"

#include <float.h>
#include <stdarg.h>

void serve_put(serve_writer *writer, struct evbuffer *out, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    const int length = evbuffer_add_vprintf(out, format, arguments);
    va_end(arguments);
    writer->failed |= length < 0;
    writer->bytes += length < 0 ? 0 : length;
}

static int append(const char *bytes, size_t length, void *out)
{
    return evbuffer_add(out, bytes, length);
}

void serve_put_json(serve_writer *writer, struct evbuffer *out, json_t *value)
{
    const size_t before = evbuffer_get_length(out);
    const size_t flags = JSON_COMPACT | JSON_ENCODE_ANY | JSON_REAL_PRECISION(FLT_DECIMAL_DIG);
    writer->failed |= !value || json_dump_callback(value, append, out, flags);
    writer->bytes += evbuffer_get_length(out) - before;
    json_decref(value);
}

void serve_put_item(serve_writer *writer, struct evbuffer *list, json_t *value)
{
    if (evbuffer_get_length(list))
        serve_put(writer, list, ",");
    serve_put_json(writer, list, value);
}

void serve_put_list(serve_writer *writer, struct evbuffer *out, const char *name, struct evbuffer *list)
{
    serve_put(writer, out, "\"%s\":[", name);
    writer->failed |= evbuffer_add_buffer(out, list) != 0;
    serve_put(writer, out, "]");
}
