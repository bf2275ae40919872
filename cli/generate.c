/* isobit generate: continues a prompt. */
#include <limits.h>
#include <stdlib.h>

#include "commands.h"
#include "data_options.h"
#include "generation.h"
#include "output.h"
#include "prompt.h"
#include "replies.h"

enum { USUAL_MAX_TOKENS = 256 };

typedef struct {
    cli_shared shared;
    cli_prompt prompt;
    cli_sampling sampling;
    cli_engine engine;
    cli_strings stops;
    int n;
    bool ignore_end, json;
} settings;

typedef struct {
    cli_inference inference;
    iso_ids prompt;
    cli_replies replies;
} generation;

static int print_json(const iso_ids *prompt, const cli_reply *reply)
{
    const iso_text *text = &reply->text;
    return cli_print_json(json_pack(
        "{so so so so ss}", "prompt_tokens", cli_json_ids(prompt->items, prompt->count), "tokens",
        cli_json_ids(reply->tokens, reply->count), "logprobs", cli_json_floats(reply->logprobs, reply->count),
        "text", reply->decoder ? json_stringn(text->count ? text->items : "", text->count) : json_null(),
        "finish_reason", reply->finish == ISO_FINISH_STOP ? "stop" : "length"));
}

static void print_speed(const generation *g)
{
    const cli_replies *replies = &g->replies;
    const iso_engine_stats stats = iso_engine_describe(g->inference.engine);
    const double prefill = replies->first_token - replies->started;
    int count = 0;
    for (int i = 0; i < replies->count; i++)
        count += replies->items[i].count;
    char decode[48] = "", guessed[48] = "";
    if (replies->last_token > replies->first_token)
        snprintf(decode, sizeof decode, " at %.1f tokens/s",
                 (count - replies->count) / (replies->last_token - replies->first_token));
    if (stats.accepted_tokens)
        snprintf(guessed, sizeof guessed, ", %lld of them guessed", (long long)stats.accepted_tokens);
    cli_note("prompt: %zu in %.1f ms (%.1f tokens/s); new: %d%s%s; %s", g->prompt.count, 1e3 * prefill,
             (double)g->prompt.count / prefill, count, decode, guessed,
             iso_runtime_describe(g->inference.runtime));
}

static int report(const settings *s, const generation *g, bool context_limits)
{
    bool cut_short = false;
    for (const cli_reply *reply = g->replies.items; reply < g->replies.items + s->n; reply++) {
        if (s->json)
            CLI_TRY(print_json(&g->prompt, reply));
        cut_short |= reply->finish == ISO_FINISH_LENGTH && context_limits;
    }
    if (cut_short)
        cli_note("stopped because the context of %d tokens is full", s->engine.context);
    print_speed(g);
    return 0;
}

static int generate(settings *s, generation *g)
{
    cli_inference *inference = &g->inference;
    iso_sampling_defaults sampling;
    CLI_TRY(cli_open_inference(&s->shared, !s->prompt.ids || s->stops.count, inference));
    CLI_TRY(cli_choose_sampling(&s->sampling, inference, 0, &sampling));
    CLI_TRY(cli_choose_context(&s->engine, inference, INT_MAX));
    CLI_TRY(cli_encode_prompt(&s->prompt, inference, &g->prompt));
    if (g->prompt.count >= (size_t)s->engine.context)
        return cli_error("the prompt has %zu tokens and the context holds %d, new ones included; "
                         "shorten the prompt",
                         g->prompt.count, s->engine.context);
    const int length = (int)g->prompt.count, room = s->engine.context - length;
    const int wanted = cli_token_limit(&sampling, length, USUAL_MAX_TOKENS);
    const int max_tokens = wanted < room ? wanted : room;

    cli_engine needed = s->engine;
    needed.context = length + max_tokens;
    needed.sequences = s->n < needed.sequences ? s->n : needed.sequences;
    CLI_TRY(cli_open_engine(&needed, &s->shared, inference));
    g->replies = (cli_replies){
        .inference = inference,
        .request = {g->prompt.items, length, max_tokens, sampling.distribution, sampling.penalties,
                    .seed = s->shared.seed, .ignore_end = s->ignore_end},
        .count = s->n,
        .stops = &s->stops,
        .is_answer = cli_is_chat(&s->prompt),
        .print = !s->json,
    };
    CLI_TRY(cli_run_replies(&g->replies));
    return report(s, g, room < wanted);
}

int cli_generate(int argc, const char **argv)
{
    settings s = {.sampling = CLI_SAMPLING_DEFAULTS, .engine = CLI_ENGINE_DEFAULTS, .n = 1};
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
        {"n", CLI_INT, &s.n, "N", "how many replies to draw (default 1)", 1, 1 << 16},
        CLI_STOP_OPTION(&s.stops),
        {"ignore-eos", CLI_FLAG, &s.ignore_end, NULL, "go on past the model's end tokens"},
        {"json", CLI_FLAG, &s.json, NULL, "print ids, log-probabilities and text as a line of JSON"},
        CLI_SEED_OPTIONS(&s.shared),
        CLI_MATH_OPTION(&s.shared),
        CLI_SAMPLING_OPTIONS(&s.sampling),
        CLI_ENGINE_OPTIONS(&s.engine),
        CLI_MACHINE_OPTIONS(&s.shared),
        CLI_HELPER_OPTIONS(&s.shared),
        {0},
    };
    CLI_TRY(cli_parse(argc, argv, "--model MODEL --prompt TEXT [OPTION...]", options));
    CLI_TRY(cli_check_prompt(prompt));

    generation g = {0};
    const int code = generate(&s, &g);
    cli_free_replies(&g.replies);
    cli_close_inference(&g.inference);
    free(g.prompt.items);
    return code;
}
