/* A chat template, rendered with a conversation and with the variables that the tests' templates use. */
#include "fuzz.h"

#include "formats/template/jinja.h"

static const char VARIABLES[] = "{\"messages\": [{\"role\": \"system\", \"content\": \"Be brief.\"}, "
                                "{\"role\": \"user\", \"content\": \" é \"},"
                                " {\"role\": \"assistant\", \"content\": \"<think>x</think>b\", "
                                "\"tool_calls\": [{\"function\": {\"name\": \"f\","
                                " \"arguments\": {\"a\": [1, 2.5, null]}}}]}], \"tools\": [{\"type\": "
                                "\"function\"}], \"eos_token\": \"</s>\","
                                " \"bos_token\": \"<s>\", \"word\": \"café\", \"numbers\": [3, 1, 2], "
                                "\"table\": {\"z\": true, \"a\": \"\"}}";

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static json_t *variables;
    fuzz_expect(variables || (variables = json_loads(VARIABLES, 0, NULL)), "JSON");
    iso_template *parsed;
    if (iso_template_parse("fuzz", (const char *)data, size, &parsed))
        return 0;
    const iso_template_input input = {.arguments = variables,
                                      .tools = json_object_get(variables, "tools"),
                                      .messages = json_object_get(variables, "messages"),
                                      .add_generation_prompt = size % 2,
                                      .date = {.tm_mday = 26, .tm_mon = 6, .tm_year = 124}};
    iso_rendering rendering;
    if (!iso_template_render(parsed, &input, &rendering))
        for (size_t i = 0; i < rendering.text.length; i++)
            fuzz_expect((rendering.text.marks[i] & JINJA_TURN) <= json_array_size(input.messages),
                        "a known turn");
    iso_rendering_free(&rendering);
    iso_template_free(parsed);
    return 0;
}
