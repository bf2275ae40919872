/* The body of a request to the server, then after a form feed a reply that may call its tools. */
#include "fuzz.h"

#include <stdlib.h>
#include <string.h>

#include "serve/calls.h"
#include "serve/request.h"

static void find_calls(const json_t *names, fuzz_input reply)
{
    char *text = malloc(reply.size + 1);
    fuzz_expect(text, "memory");
    const size_t plain = serve_plain_length(&(serve_call_watch){0}, reply.bytes, reply.size);
    fuzz_expect(plain <= reply.size, "content within the reply");
    size_t length = reply.size - plain;
    memcpy(text, reply.bytes + plain, length);
    text[length] = '\0';
    json_decref(serve_take_calls(names, text, &length));
    free(text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const serve_model model = {.name = "m",
                               .tokenizer = fuzz_tokenizer(),
                               .chat = fuzz_chat(),
                               .shows_tools = true,
                               .vocabulary = iso_tokenizer_size(fuzz_tokenizer()),
                               .context = 600,
                               .most_choices = 16};
    fuzz_input input = {(const char *)data, size};
    const bool chat = fuzz_choose(&input, 2);
    const fuzz_input body = fuzz_part(&input);
    serve_error error = {0};
    serve_request *request = serve_read_request(&model, chat, body.bytes, body.size, &error);
    fuzz_expect(request || (error.status >= 400 && error.status < 500), "a request, or the client's fault");
    for (int i = 0; request && i < serve_choice_count(request); i++)
        fuzz_expect(serve_choice_request(request, i).prompt_length <= model.context, "a prompt that fits");
    if (request && request->tools)
        find_calls(request->tools, input);
    serve_release_request(request);
    return 0;
}
