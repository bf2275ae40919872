#include "error.h"

#include <stdarg.h>
#include <stdio.h>

#include "writer.h"

/* A client's text may have been cut in the middle of a character, or be no text at all. */
static void keep_ascii(char *text)
{
    for (; *text; text++)
        if (*text & 0x80)
            *text = '?';
}

void serve_set_error(serve_error *error, int status, const char *code, const char *param, const char *format,
                     ...)
{
    *error = (serve_error){status, code};
    snprintf(error->param, sizeof error->param, "%s", param);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    keep_ascii(error->param);
    keep_ascii(error->message);
}

static const char *error_type(int status)
{
    if (status == 401)
        return "authentication_error";
    if (status == 429)
        return "rate_limit_error";
    return status >= 500 ? "server_error" : "invalid_request_error";
}

void serve_write_error(const serve_error *error, struct evbuffer *out)
{
    serve_put_json(&(serve_writer){0}, out,
                   json_pack("{s{ss ss ss? ss?}}", "error", "message", error->message, "type",
                             error_type(error->status), "param", *error->param ? error->param : NULL, "code",
                             error->code));
}
