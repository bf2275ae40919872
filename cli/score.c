/* isobit score: the model's log-probability of each token of a data set. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "commands.h"
#include "data_options.h"
#include "inference.h"
#include "output.h"

/* Short examples share the engine's passes, so it gets them in batches. The sizes change no bit. */
enum { SEQUENCES_AT_ONCE = 64, BATCH_EXAMPLES = 512, BATCH_TOKENS = 4096, LONGEST_BY_DEFAULT = 8192 };

typedef struct {
    cli_shared shared;
    iso_data_options data;
    bool json;
} settings;

typedef struct {
    cli_inference inference;
    iso_data *data;
    float *logprobs; /* of one batch */
    int64_t examples, tokens;
    double loss_sum;
} scoring;

static double sum_loss(const iso_example *example, const float *logprobs)
{
    double sum = 0;
    for (int i = 1; i < example->length; i++)
        if (example->is_target[i])
            sum -= logprobs[i - 1];
    return sum;
}

static int print_example(const iso_example *example, const float *logprobs, double loss_sum)
{
    json_t *values = cli_json_floats(logprobs, example->length - 1);
    if (json_array_insert_new(values, 0, json_null())) {
        json_decref(values);
        return cli_no_memory();
    }
    json_t *loss = example->targets ? json_real(loss_sum / example->targets) : json_null();
    return cli_print_json(json_pack("{so so si so}", "tokens", cli_json_ids(example->ids, example->length),
                                    "logprobs", values, "targets", example->targets, "loss", loss));
}

static int score_batch(const settings *s, scoring *run)
{
    iso_scored batch[BATCH_EXAMPLES];
    const int64_t left = iso_data_count(run->data) - run->examples;
    int count = 0;
    size_t tokens = 0;
    for (; count < BATCH_EXAMPLES && count < left && tokens < BATCH_TOKENS; count++) {
        const iso_example example = iso_data_example(run->data, run->examples + count);
        batch[count] = (iso_scored){example.ids, example.length, run->logprobs + tokens};
        tokens += example.length;
    }
    CLI_TRY(cli_check(iso_score(run->inference.engine, batch, count)));
    for (int i = 0; i < count; i++) {
        const iso_example example = iso_data_example(run->data, run->examples++);
        CLI_TRY(cli_check_logprobs(batch[i].logprobs, example.length - 1));
        const double loss_sum = sum_loss(&example, batch[i].logprobs);
        if (s->json)
            CLI_TRY(print_example(&example, batch[i].logprobs, loss_sum));
        run->loss_sum += loss_sum;
        run->tokens += example.length;
    }
    return 0;
}

static int open_data(const settings *s, scoring *run)
{
    const cli_inference *inference = &run->inference;
    const int context = inference->info.max_positions;
    iso_data_options options = s->data;
    if (options.seq_len > context)
        return cli_error("--seq-len is %d, but the model's context holds %d tokens", options.seq_len,
                         context);
    if (!options.seq_len)
        options.seq_len = context < LONGEST_BY_DEFAULT ? context : LONGEST_BY_DEFAULT;
    options.vocab_size = inference->info.vocabulary;
    options.model_folder = inference->source.text_folder;
    options.whole_rows = true;
    options.threads = s->shared.runtime.threads;
    return cli_check(iso_data_open(&options, inference->tokenizer, &run->data));
}

static int score(const settings *s, scoring *run)
{
    cli_inference *inference = &run->inference;
    CLI_TRY(cli_open_inference(&s->shared, false, inference));
    CLI_TRY(open_data(s, run));
    const iso_data_stats *stats = iso_data_statistics(run->data);
    cli_data_notes(stats, stats->longest);
    if (!stats->targets && !s->json)
        return cli_error("%s: no token carries loss, so there is no mean; --json shows each row",
                         s->data.path);
    const iso_engine_options options = {stats->longest, SEQUENCES_AT_ONCE};
    CLI_TRY(cli_check(iso_engine_open(inference->model, &options, &inference->engine)));
    if (!(run->logprobs = malloc(((size_t)BATCH_TOKENS + stats->longest) * sizeof *run->logprobs)))
        return cli_no_memory();

    const double started = cli_now();
    while (run->examples < iso_data_count(run->data)) {
        CLI_TRY(score_batch(s, run));
        const double speed = (double)run->tokens / (cli_now() - started);
        char left[16];
        cli_progress("scored %" PRId64 " of %" PRId64 " tokens, %.0f tokens/s, %s left", run->tokens,
                     stats->tokens, speed, cli_duration(left, (double)(stats->tokens - run->tokens) / speed));
    }
    cli_progress_done();
    if (!s->json) {
        const double loss = run->loss_sum / (double)stats->targets;
        printf("loss %.6f  perplexity %.4f  targets %" PRId64 "  sequences %" PRId64 "\n", loss, exp(loss),
               stats->targets, run->examples);
    }
    return 0;
}

int cli_score(int argc, const char **argv)
{
    settings s = {0};
    const cli_option options[] = {
        CLI_MODEL_OPTION(&s.shared),
        CLI_ADAPTER_OPTION(&s.shared),
        {"data", CLI_STRING, &s.data.path, "FILE", "plain text, or rows of text, chats or input_ids",
         .required = true},
        {"seq-len", CLI_INT, &s.data.seq_len, "N",
         "the longest row, and the length of plain text's pieces (default: the context, up to 8192)", 2},
        {"json", CLI_FLAG, &s.json, NULL,
         "print each sequence's ids and log-probabilities as a line of JSON"},
        CLI_SEED_OPTIONS(&s.shared),
        CLI_MATH_OPTION(&s.shared),
        CLI_DATA_OPTIONS(&s.data),
        CLI_MACHINE_OPTIONS(&s.shared),
        CLI_HELPER_OPTIONS(&s.shared),
        {0},
    };
    CLI_TRY(cli_parse(argc, argv, "--model MODEL --data FILE [OPTION...]", options));

    scoring run = {0};
    const int code = score(&s, &run);
    free(run.logprobs);
    iso_data_close(run.data);
    cli_close_inference(&run.inference);
    return code;
}
