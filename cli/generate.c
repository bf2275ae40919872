/* isobit generate: continues a prompt. */
#include <stdlib.h>
#include <string.h>

#include "commands.h"
#include "data_options.h"
#include "output.h"
#include "prompt.h"

typedef struct {
    cli_shared shared;
    cli_prompt prompt;
    int max_tokens;
    double temperature;
    bool ignore_end, json;
} settings;

typedef struct {
    const settings *settings;
    cli_inference inference;
    iso_ids prompt;
    iso_decoder *decoder; /* NULL without a tokenizer */
    iso_text text;
    size_t printed; /* bytes of `text` */
    int32_t *tokens;
    float *logprobs;
    int count;
    double started, first_token, last_token;
    iso_finish finish;
    int failure; /* the exit code that stopped the callback */
} generation;

static bool ends_reply(const generation *g, int32_t token)
{
    const iso_model_info *info = &g->inference.info;
    for (int i = 0; i < info->end_token_count; i++)
        if (info->end_tokens[i] == token)
            return !g->settings->ignore_end;
    return false;
}

static int stream_text(generation *g)
{
    if (g->text.count > g->printed)
        fwrite(g->text.items + g->printed, 1, g->text.count - g->printed, stdout);
    g->printed = g->text.count;
    return cli_finish_output(0);
}

static int add_token(generation *g, int32_t token, float logprob)
{
    g->last_token = cli_now();
    if (!g->count)
        g->first_token = g->last_token;
    CLI_TRY(cli_check_logprobs(&logprob, 1));
    g->tokens[g->count] = token;
    g->logprobs[g->count++] = logprob;
    if (ends_reply(g, token))
        return 0;
    if (g->decoder)
        CLI_TRY(cli_check(iso_decoder_push(g->decoder, token, &g->text)));
    if (g->settings->json)
        return 0;
    if (!g->decoder)
        printf("%s%d", g->count > 1 ? " " : "", token);
    return stream_text(g);
}

static bool on_token(void *context, const iso_event *event)
{
    generation *g = context;
    g->finish = event->finish;
    g->failure = add_token(g, event->id, event->logprob);
    return !g->failure;
}

static int print_result(generation *g, iso_finish finish)
{
    if (g->decoder)
        CLI_TRY(cli_check(iso_decoder_flush(g->decoder, &g->text)));
    if (!g->settings->json) {
        CLI_TRY(stream_text(g));
        putchar('\n');
        return 0;
    }
    json_t *text = g->decoder ? json_stringn(g->text.count ? g->text.items : "", g->text.count) : json_null();
    return cli_print_json(json_pack(
        "{so so so so ss}", "prompt_tokens", cli_json_ids(g->prompt.items, g->prompt.count), "tokens",
        cli_json_ids(g->tokens, g->count), "logprobs", cli_json_floats(g->logprobs, g->count), "text", text,
        "finish_reason", finish == ISO_FINISH_STOP ? "stop" : "length"));
}

static void print_speed(const generation *g)
{
    const double prefill = g->first_token - g->started;
    char decode[48] = "";
    if (g->count > 1)
        snprintf(decode, sizeof decode, " at %.1f tokens/s",
                 (g->count - 1) / (g->last_token - g->first_token));
    cli_note("prompt: %zu in %.1f ms (%.1f tokens/s); new: %d%s; %s", g->prompt.count, 1e3 * prefill,
             (double)g->prompt.count / prefill, g->count, decode, iso_runtime_describe(g->inference.runtime));
}

static int generate(const settings *s, generation *g)
{
    cli_inference *inference = &g->inference;
    CLI_TRY(cli_open_inference(&s->shared, !s->prompt.ids, inference));
    CLI_TRY(cli_encode_prompt(&s->prompt, inference, &g->prompt));
    const int context = inference->info.max_positions;
    if (g->prompt.count >= (size_t)context)
        return cli_error("the prompt has %zu tokens and the model's context holds %d, new ones included; "
                         "shorten the prompt",
                         g->prompt.count, context);
    const int room = context - (int)g->prompt.count;
    const iso_request request = {
        .prompt = g->prompt.items,
        .prompt_length = (int)g->prompt.count,
        .max_tokens = s->max_tokens < room ? s->max_tokens : room,
        .distribution.temperature = (float)s->temperature,
        .seed = s->shared.seed,
        .ignore_end = s->ignore_end,
    };
    g->tokens = malloc(request.max_tokens * sizeof *g->tokens);
    g->logprobs = malloc(request.max_tokens * sizeof *g->logprobs);
    if (!g->tokens || !g->logprobs)
        return cli_no_memory();
    if (inference->tokenizer)
        CLI_TRY(cli_check(
            iso_decoder_open(inference->tokenizer, g->prompt.items, g->prompt.count, true, &g->decoder)));
    const iso_engine_options options = {request.prompt_length + request.max_tokens};
    CLI_TRY(cli_check(iso_engine_open(inference->model, &options, &inference->engine)));

    g->started = cli_now();
    const iso_status status = iso_generate(inference->engine, &request, 1, on_token, g);
    CLI_TRY(g->failure);
    CLI_TRY(cli_check(status));
    CLI_TRY(print_result(g, g->finish));
    if (g->finish == ISO_FINISH_LENGTH && room < s->max_tokens)
        cli_note("stopped because the model's context of %d tokens is full", context);
    print_speed(g);
    return 0;
}

int cli_generate(int argc, const char **argv)
{
    settings s = {.max_tokens = 256};
    cli_prompt *prompt = &s.prompt;
    const cli_option options[] = {
        CLI_MODEL_OPTION(&s.shared),
        CLI_ADAPTER_OPTION(&s.shared),
        {"prompt", CLI_STRING, &prompt->text, "TEXT", "the text to continue"},
        {"prompt-file", CLI_STRING, &prompt->file, "FILE",
         "read the prompt from a file, or - for standard input"},
        {"prompt-ids", CLI_STRING, &prompt->ids, "IDS", "give the prompt as token ids, such as 1,504,88"},
        {"raw", CLI_FLAG, &prompt->raw, NULL,
         "read spellings of special tokens as those tokens, and add none"},
        {"chat", CLI_FLAG, &prompt->chat, NULL,
         "send the prompt as a user's turn, through the chat template"},
        {"system", CLI_STRING, &prompt->system, "TEXT", "a system message; implies --chat"},
        CLI_CHAT_OPTIONS(&prompt->template),
        {"max-tokens", CLI_INT, &s.max_tokens, "N", "the most new tokens (default 256)", 1},
        {"max-new-tokens", CLI_INT, &s.max_tokens, .min = 1},
        {"temperature", CLI_DOUBLE, &s.temperature, "T", "above 0, sample (default 0: the likeliest token)",
         0, 1000},
        {"ignore-eos", CLI_FLAG, &s.ignore_end, NULL, "go on past the model's end tokens"},
        {"json", CLI_FLAG, &s.json, NULL, "print ids, log-probabilities and text as one JSON object"},
        CLI_SEED_OPTIONS(&s.shared),
        CLI_MATH_OPTION(&s.shared),
        CLI_MACHINE_OPTIONS(&s.shared),
        {0},
    };
    CLI_TRY(cli_parse(argc, argv, "--model MODEL --prompt TEXT [OPTION...]", options));
    CLI_TRY(cli_check_prompt(prompt));

    generation g = {.settings = &s};
    const int code = generate(&s, &g);
    iso_decoder_close(g.decoder);
    cli_close_inference(&g.inference);
    free(g.prompt.items);
    free(g.text.items);
    free(g.tokens);
    free(g.logprobs);
    return code;
}
