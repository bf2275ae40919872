#include "generation.h"

#include "output.h"

static void override(float *value, double given)
{
    if (!isnan(given))
        *value = (float)given;
}

int cli_choose_sampling(const cli_sampling *given, const cli_inference *inference, float temperature,
                        iso_sampling_defaults *sampling)
{
    *sampling = (iso_sampling_defaults){0};
    if (!given->no_generation_config && iso_model_sampling(inference->model, sampling))
        return cli_error("%s, or pass --no-generation-config", iso_error_message());
    iso_distribution *distribution = &sampling->distribution;
    if (distribution->temperature == 0)
        distribution->temperature = temperature;
    override(&distribution->temperature, given->temperature);
    override(&distribution->top_p, given->top_p);
    override(&distribution->min_p, given->min_p);
    override(&sampling->penalties.repetition, given->repetition);
    override(&sampling->penalties.presence, given->presence);
    override(&sampling->penalties.frequency, given->frequency);
    if (given->top_k >= 0)
        distribution->top_k = given->top_k;
    if (given->max_tokens >= 0)
        sampling->max_tokens = given->max_tokens;
    const bool truncates = given->top_k > 1 || given->top_p < 1 || given->min_p > 0;
    if (truncates && distribution->temperature == 0 && isnan(given->temperature))
        cli_note(
            "this model takes the likeliest token, so --top-k, --top-p and --min-p need a --temperature");
    return 0;
}

int cli_token_limit(const iso_sampling_defaults *sampling, size_t prompt_length, int otherwise)
{
    if (sampling->max_tokens)
        return sampling->max_tokens;
    return prompt_length < (size_t)sampling->max_length ? sampling->max_length - (int)prompt_length
                                                        : otherwise;
}

int cli_choose_context(cli_engine *settings, const cli_inference *inference, int usual)
{
    const int most = inference->info.max_positions;
    if (settings->context > most)
        return cli_usage_error("--context is %d, but the model's context holds %d tokens", settings->context,
                               most);
    if (settings->cache_tokens && settings->cache_tokens < usual)
        usual = settings->cache_tokens;
    if (!settings->context)
        settings->context = most < usual ? most : usual;
    return 0;
}

static int open_draft(const char *name, const cli_shared *shared, cli_inference *inference)
{
    const cli_shared draft = {
        .model = name, .init = shared->init, .seed = shared->seed, .math = shared->math};
    iso_model_source source;
    CLI_TRY(cli_resolve(&draft, draft.init, &source));
    return cli_open_model(&draft, inference->runtime, &source, &inference->draft);
}

int cli_open_engine(const cli_engine *settings, const cli_shared *shared, cli_inference *inference)
{
    if (settings->draft_model && settings->draft_tokens)
        CLI_TRY(open_draft(settings->draft_model, shared, inference));
    const iso_engine_options options = {.context = settings->context,
                                        .sequences = settings->sequences,
                                        .cache_tokens = settings->cache_tokens,
                                        .no_prefix_reuse = settings->no_prefix_reuse,
                                        .draft_tokens = settings->draft_tokens,
                                        .draft = inference->draft};
    return cli_check(iso_engine_open(inference->model, &options, &inference->engine));
}
