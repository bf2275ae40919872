#include "request.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "../options.h"
#include "prompts.h"

enum { COMPLETIONS = 1, CHAT = 2, BOTH = 3 };

typedef enum {
    FLAG,    /* bool */
    INTEGER, /* int */
    NUMBER,  /* float */
    SPECIAL, /* has a reader of its own */
    IGNORED, /* cannot change a result */
    FIXED,   /* is not implemented, except for the value that asks for nothing */
} field_kind;

typedef struct {
    const char *name;
    int endpoints;
    field_kind kind;
    size_t offset;
    double min, max;
    const char *neutral; /* as JSON */
} field;

#define AT(member) offsetof(serve_request, member)

/* Read in this order, so the newer of two names wins. */
static const field FIELDS[] = {
    {"stream", BOTH, FLAG, AT(stream)},
    {"n", BOTH, INTEGER, AT(n), 1, INT_MAX},
    {"max_tokens", BOTH, INTEGER, AT(settings.max_tokens), 0, INT_MAX},
    {"max_completion_tokens", BOTH, INTEGER, AT(settings.max_tokens), 0, INT_MAX},
    {"temperature", BOTH, NUMBER, AT(settings.distribution.temperature), 0, 1000},
    {"top_k", BOTH, INTEGER, AT(settings.distribution.top_k), -1, INT_MAX},
    {"top_p", BOTH, NUMBER, AT(settings.distribution.top_p), 0, 1},
    {"min_p", BOTH, NUMBER, AT(settings.distribution.min_p), 0, 1},
    {"repetition_penalty", BOTH, NUMBER, AT(settings.penalties.repetition), 0.01, 100},
    {"presence_penalty", BOTH, NUMBER, AT(settings.penalties.presence), -2, 2},
    {"frequency_penalty", BOTH, NUMBER, AT(settings.penalties.frequency), -2, 2},
    {"ignore_eos", BOTH, FLAG, AT(settings.ignore_end)},
    {"return_token_ids", BOTH, FLAG, AT(return_token_ids)},
    {"return_tokens_as_token_ids", BOTH, FLAG, AT(tokens_as_ids)},
    {"skip_special_tokens", BOTH, FLAG, AT(skip_special)},
    {"add_special_tokens", COMPLETIONS, FLAG, AT(add_special)},
    {"parse_special", COMPLETIONS, FLAG, AT(parse_special)},
    {"echo", COMPLETIONS, FLAG, AT(echo)},
    {"logprobs", COMPLETIONS, INTEGER, AT(settings.alternatives), 0, ISO_MAX_ALTERNATIVES},
    {"logprobs", CHAT, FLAG, AT(logprobs)},
    {"top_logprobs", CHAT, INTEGER, AT(settings.alternatives), 0, ISO_MAX_ALTERNATIVES},
    {"parallel_tool_calls", CHAT, FLAG, AT(parallel_calls)},
    {"model", BOTH, SPECIAL},
    {"seed", BOTH, SPECIAL},
    {"stop", BOTH, SPECIAL},
    {"logit_bias", BOTH, SPECIAL},
    {"stream_options", BOTH, SPECIAL},
    {"prompt", COMPLETIONS, SPECIAL},
    {"messages", CHAT, SPECIAL},
    {"tools", CHAT, SPECIAL},
    {"tool_choice", CHAT, SPECIAL},
    {"chat_template_kwargs", CHAT, SPECIAL},
    {"user", BOTH, IGNORED},
    {"metadata", BOTH, IGNORED},
    {"prediction", CHAT, IGNORED},
    {"prompt_cache_key", BOTH, IGNORED},
    {"prompt_cache_retention", BOTH, IGNORED},
    {"safety_identifier", BOTH, IGNORED},
    {"service_tier", BOTH, IGNORED},
    {"store", CHAT, IGNORED},
    {"best_of", COMPLETIONS, FIXED, .neutral = "1"},
    {"suffix", COMPLETIONS, FIXED, .neutral = "\"\""},
    {"response_format", BOTH, FIXED, .neutral = "{\"type\": \"text\"}"},
    {"modalities", CHAT, FIXED, .neutral = "[\"text\"]"},
};

enum { FIELD_COUNT = sizeof FIELDS / sizeof *FIELDS };

json_t *serve_member(const json_t *object, const char *name)
{
    json_t *value = json_object_get(object, name);
    return json_is_null(value) ? NULL : value;
}

bool serve_is_word(const json_t *value, const char *word)
{
    return json_is_string(value) && json_string_length(value) == strlen(word) &&
           strcmp(json_string_value(value), word) == 0;
}

static bool applies(const field *f, const serve_request *request)
{
    return f->endpoints & (request->chat ? CHAT : COMPLETIONS);
}

static bool check_names(const serve_request *request, json_t *body, serve_error *error)
{
    const char *name;
    const json_t *value;
    json_object_foreach (body, name, value) {
        bool known = json_is_null(value);
        for (const field *f = FIELDS; f < FIELDS + FIELD_COUNT && !known; f++)
            known = applies(f, request) && strcmp(f->name, name) == 0;
        if (!known)
            return serve_refuse(error, name, "\"%.60s\" is not a parameter that this endpoint supports",
                                name);
    }
    return true;
}

static bool is_in_range(const json_t *value, double min, double max)
{
    return json_is_number(value) && json_number_value(value) >= min && json_number_value(value) <= max;
}

static bool is_neutral(const field *f, const json_t *value)
{
    json_t *neutral = json_loads(f->neutral, JSON_DECODE_ANY, NULL);
    const bool equal = json_equal(value, neutral);
    json_decref(neutral);
    return equal;
}

static bool read_field(const field *f, const json_t *value, serve_request *request, serve_error *error)
{
    void *target = (char *)request + f->offset;
    const double number = json_number_value(value);
    switch (f->kind) {
    case FLAG:
        *(bool *)target = json_is_true(value);
        return json_is_boolean(value) ||
               serve_refuse(error, f->name, "\"%s\" must be true or false", f->name);
    case INTEGER:
        if (!is_in_range(value, f->min, f->max) || number != (int)number)
            return serve_refuse(error, f->name, "\"%s\" must be a whole number from %.10g to %.10g", f->name,
                                f->min, f->max);
        *(int *)target = (int)number;
        return true;
    case NUMBER:
        if (!is_in_range(value, f->min, f->max))
            return serve_refuse(error, f->name, "\"%s\" must be a number from %g to %g", f->name, f->min,
                                f->max);
        *(float *)target = (float)number;
        return true;
    case FIXED:
        return is_neutral(f, value) ||
               serve_refuse(error, f->name, "\"%s\" is not implemented, except as %s", f->name, f->neutral);
    default:
        return true;
    }
}

static bool read_fields(const json_t *body, serve_request *request, serve_error *error)
{
    for (const field *f = FIELDS; f < FIELDS + FIELD_COUNT; f++) {
        const json_t *value = serve_member(body, f->name);
        if (value && applies(f, request) && !read_field(f, value, request, error))
            return false;
    }
    iso_distribution *distribution = &request->settings.distribution;
    if (distribution->top_k < 0)
        distribution->top_k = 0;
    /* To clients a top_p of 0 keeps the likeliest token alone, and to the engine it keeps all. */
    if (serve_member(body, "top_p") && distribution->top_p == 0)
        distribution->top_k = 1;
    if (!request->chat)
        request->logprobs = serve_member(body, "logprobs");
    if (request->settings.alternatives && !request->logprobs)
        return serve_refuse(error, "top_logprobs", "\"top_logprobs\" needs \"logprobs\": true");
    return true;
}

bool serve_no_such_model(const serve_model *model, serve_error *error)
{
    serve_set_error(error, 404, "model_not_found", "model", "this server has only the model \"%s\"",
                    model->name);
    return false;
}

static bool read_seed(const json_t *seed, serve_request *request, serve_error *error)
{
    request->seeded = seed;
    request->settings.seed = (uint64_t)json_integer_value(seed);
    return !seed || json_is_integer(seed) || serve_refuse(error, "seed", "\"seed\" must be a whole number");
}

static bool read_stream_options(json_t *options, serve_request *request, serve_error *error)
{
    if (options && !json_is_object(options))
        return serve_refuse(error, "stream_options", "\"stream_options\" must be an object");
    const char *name;
    const json_t *value;
    json_object_foreach (options, name, value) {
        if (strcmp(name, "include_usage") == 0 && json_is_true(value))
            request->include_usage = true;
        else if (!json_is_false(value) && !json_is_null(value))
            return serve_refuse(
                error, "stream_options",
                "\"stream_options\" supports only \"include_usage\": true, not this \"%.60s\"", name);
    }
    return true;
}

/* The decoder checks the strings' number and lengths. */
static bool read_stops(const serve_model *model, json_t *stop, serve_request *request, serve_error *error)
{
    if (!stop || (json_is_array(stop) && !json_array_size(stop)))
        return true;
    request->stops = json_is_array(stop) ? json_incref(stop) : json_pack("[O]", stop);
    if (!request->stops)
        return serve_no_memory(error);
    for (size_t i = 0; i < json_array_size(request->stops); i++)
        if (!json_is_string(json_array_get(request->stops, i)))
            return serve_refuse(error, "stop", "\"stop\" must be a string or an array of strings");
    return serve_need_tokenizer(model, "stop", error);
}

static bool read_biases(const serve_model *model, json_t *biases, serve_request *request, serve_error *error)
{
    if (!biases)
        return true;
    if (!json_is_object(biases) || json_object_size(biases) > ISO_MAX_BIASES)
        return serve_refuse(error, "logit_bias", "\"logit_bias\" must be an object of at most %d token ids",
                            ISO_MAX_BIASES);
    iso_penalties *penalties = &request->settings.penalties;
    penalties->biases = request->biases = calloc(json_object_size(biases) + 1, sizeof *request->biases);
    if (!request->biases)
        return serve_no_memory(error);
    const char *name;
    const json_t *value;
    json_object_foreach (biases, name, value) {
        uint64_t id;
        if (!cli_parse_digits(name, &id) || id >= (uint64_t)model->vocabulary ||
            !is_in_range(value, -100, 100))
            return serve_refuse(
                error, "logit_bias",
                "\"logit_bias\" maps token ids below %d to numbers from -100 to 100; see \"%.24s\"",
                model->vocabulary, name);
        request->biases[penalties->bias_count++] =
            (iso_token_value){(int32_t)id, (float)json_number_value(value)};
    }
    return true;
}

static bool read_body(const serve_model *model, json_t *body, serve_request *request, serve_error *error)
{
    if (!json_is_object(body))
        return serve_refuse(error, "", "the body must be a JSON object");
    const json_t *name = serve_member(body, "model");
    if (name && !serve_is_word(name, model->name))
        return serve_no_such_model(model, error);
    return check_names(request, body, error) && read_fields(body, request, error) &&
           read_seed(serve_member(body, "seed"), request, error) &&
           read_stream_options(serve_member(body, "stream_options"), request, error) &&
           read_stops(model, serve_member(body, "stop"), request, error) &&
           read_biases(model, serve_member(body, "logit_bias"), request, error) &&
           serve_read_prompts(model, body, request, error);
}

static json_t *parse(const char *text, size_t length, serve_error *error)
{
    const size_t mark = length >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    json_error_t fault;
    json_t *body = json_loadb(text + mark, length - mark,
                              JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &fault);
    if (!body)
        serve_set_error(error, 400, NULL, "", "the body is not valid JSON in UTF-8: line %d, column %d: %s",
                        fault.line, fault.column, fault.text);
    return body;
}

serve_request *serve_read_request(const serve_model *model, bool chat, const char *body, size_t length,
                                  serve_error *error)
{
    serve_request *request = malloc(sizeof *request);
    if (!request) {
        (void)serve_no_memory(error);
        return NULL;
    }
    *request = (serve_request){
        .chat = chat,
        .skip_special = true,
        .add_special = true,
        .parse_special = true,
        .parallel_calls = true,
        .n = 1,
        .settings = {.max_tokens = -1,
                     .distribution = model->sampling.distribution,
                     .penalties = model->sampling.penalties},
        .owners = 1,
    };
    json_t *json = parse(body, length, error);
    const bool valid = json && read_body(model, json, request, error);
    json_decref(json);
    if (valid)
        return request;
    serve_release_request(request);
    return NULL;
}

void serve_release_request(serve_request *request)
{
    if (!request || atomic_fetch_sub(&request->owners, 1) > 1)
        return;
    for (int i = 0; i < request->prompt_count; i++) {
        free(request->prompts[i].ids.items);
        free(request->prompts[i].text.items);
        free(request->prompts[i].starts.items);
    }
    free(request->prompts);
    free(request->biases);
    json_decref(request->stops);
    json_decref(request->tools);
    free(request);
}

int serve_choice_count(const serve_request *request)
{
    return request->prompt_count * request->n;
}

iso_request serve_choice_request(const serve_request *request, int choice)
{
    const serve_prompt *prompt = &request->prompts[choice / request->n];
    iso_request one = request->settings;
    one.prompt = prompt->ids.items;
    one.prompt_length = (int)prompt->ids.count;
    one.max_tokens = prompt->max_tokens;
    one.seed = prompt->seed;
    one.choice = choice % request->n;
    one.score_from = request->echo && request->logprobs && one.prompt_length > 1;
    return one;
}
