/* Finds the tool calls in a reply's text. They are JSON, either between <tool_call> tags, as Qwen and Hermes
 * write them, or as the whole reply, as Llama 3 and Mistral do. */
#ifndef SERVE_CALLS_H
#define SERVE_CALLS_H

#include <jansson.h>
#include <stdbool.h>

/* Starts zeroed. */
typedef struct {
    bool has_prose; /* the reply began with something other than JSON */
    bool in_calls;  /* all further text waits for the reply's end */
    size_t spaces;  /* known to open the waiting text, which spares reading them again */
} serve_call_watch;

/* How many bytes at the start of the waiting text are content, whatever follows. The caller removes them. */
size_t serve_plain_length(serve_call_watch *watch, const char *text, size_t length);

/* Reads the text that still waits at the reply's end. If that holds calls, all well formed and to functions
 * in `names`, returns them as [{"name", "arguments"}] and leaves the words around them in `text`.
 * Otherwise returns NULL, and changes nothing. */
json_t *serve_take_calls(const json_t *names, char *text, size_t *length);

#endif
