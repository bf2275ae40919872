#include "inference.h"

#include <float.h>
#include <math.h>
#include <stdio.h>

#include "output.h"

int cli_open_inference(const cli_shared *shared, bool needs_tokenizer, cli_inference *inference)
{
    CLI_TRY(cli_open_runtime(shared, &inference->runtime));
    CLI_TRY(cli_resolve(shared, shared->init, &inference->source));
    CLI_TRY(cli_open_model(shared, inference->runtime, &inference->source, &inference->model));
    inference->info = iso_model_describe(inference->model);
    return cli_open_tokenizer(inference->source.text_folder, needs_tokenizer, &inference->tokenizer);
}

void cli_close_inference(cli_inference *inference)
{
    iso_engine_close(inference->engine);
    iso_tokenizer_close(inference->tokenizer);
    iso_model_close(inference->draft);
    iso_model_close(inference->model);
    cli_close_runtime(inference->runtime);
}

int cli_check_logprobs(const float *logprobs, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!isfinite(logprobs[i]))
            return cli_error(
                "the model gave a log-probability that is not finite; its weights may be damaged");
    return 0;
}

static json_t *appended(json_t *array, json_t *item)
{
    if (json_array_append_new(array, item) == 0)
        return array;
    json_decref(array);
    return NULL;
}

json_t *cli_json_ids(const int32_t *ids, size_t count)
{
    json_t *array = json_array();
    for (size_t i = 0; i < count && array; i++)
        array = appended(array, json_integer(ids[i]));
    return array;
}

json_t *cli_json_floats(const float *values, size_t count)
{
    json_t *array = json_array();
    for (size_t i = 0; i < count && array; i++)
        array = appended(array, json_real(values[i]));
    return array;
}

int cli_print_json(json_t *value)
{
    if (!value)
        return cli_no_memory();
    cli_progress_clear();
    const bool failed =
        json_dumpf(value, stdout, JSON_REAL_PRECISION(FLT_DECIMAL_DIG)) || putchar('\n') == EOF;
    json_decref(value);
    return failed ? cli_error("cannot write to standard output") : 0;
}
