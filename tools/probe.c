/* isobit-probe: reaches what the command does not show (gradients, all logits, a step's log-probabilities and
 * time), for the tests and benchmarks. Reads one JSON request a line and answers each with one line:
 *
 *   {}                                         {"runtime", "helper": what it did, "kernels": their seconds}
 *   {"step": [[ids], ...]}                     {"loss", "grad_norm", "logprobs", "seconds"}
 *   {"gradients": FILE}                        the last step's, as safetensors
 *   {"save": FOLDER}                           {"sha256"}
 *   {"logits": [ids], "out": FILE}             raw f32, [length][vocabulary]
 *   {"prompt": [ids], "max_tokens": N}         {"seconds", "decode_seconds", "decode_tokens", "passes",
 *                                               "logprob": the last token's}
 *   {"prompts": [[ids], ...], "max_tokens": N} the same, for streams that run at once
 *   {"prompts": [[ids], ...], "passes": N}     {"decode_seconds", "decode_tokens"} of N passes with all
 * streams
 *   {"context": N, "sequences": M}             {}; opens an engine smaller than --seq-len and --batch-size
 *   {"score": [[ids], ...]}                    {"seconds"}
 *   {"temperature": T, "top_k": K, "top_p": P, "repetition": R}   {}; later streams sample so, not greedily
 *
 * Decoding is counted from the moment when every stream has its first token. No prefix is reused.
 */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "inference.h"
#include "isobit/trainer.h"
#include "output.h"

typedef struct {
    cli_inference inference;
    iso_trainer_options options;
    iso_trainer *trainer;
    double learning_rate;
    int64_t steps;
    int draft_tokens;
    iso_request settings; /* of every stream */
    int32_t *ids;         /* [batch_size][seq_len] */
    iso_document *documents;
} probe;

/* Fills document number `index`. */
static int read_document(probe *p, const json_t *array, size_t index)
{
    const size_t length = json_array_size(array);
    if (!length || length > (size_t)p->options.seq_len || index >= (size_t)p->options.batch_size)
        return cli_error("a request takes up to --batch-size arrays of 1 to --seq-len ids");
    int32_t *ids = p->ids + index * p->options.seq_len;
    for (size_t i = 0; i < length; i++)
        ids[i] = (int32_t)json_integer_value(json_array_get(array, i));
    p->documents[index] = (iso_document){.ids = ids, .length = (int)length};
    return 0;
}

static int step(probe *p, const json_t *documents)
{
    const int count = (int)json_array_size(documents);
    for (int i = 0; i < count; i++)
        CLI_TRY(read_document(p, json_array_get(documents, i), i));
    if (!p->trainer)
        CLI_TRY(cli_check(iso_trainer_open(p->inference.model, &p->options, &p->trainer)));
    iso_step_result result;
    const double started = cli_now();
    CLI_TRY(
        cli_check(iso_trainer_step(p->trainer, p->documents, count, ++p->steps, p->learning_rate, &result)));
    const double seconds = cli_now() - started;
    return cli_print_json(json_pack("{sf sf so sf}", "loss", result.loss, "grad_norm",
                                    (double)result.grad_norm, "logprobs",
                                    cli_json_floats(result.logprobs, result.targets), "seconds", seconds));
}

static int print_digest(iso_status status, const char *sha256)
{
    CLI_TRY(cli_check(status));
    return cli_print_json(json_pack("{ss}", "sha256", sha256));
}

static int open_engine(probe *p, int context, int sequences)
{
    cli_inference *inference = &p->inference;
    const iso_engine_options options = {context, sequences, .no_prefix_reuse = true,
                                        .draft_tokens = p->draft_tokens};
    iso_engine_close(inference->engine);
    inference->engine = NULL;
    return cli_check(iso_engine_open(inference->model, &options, &inference->engine));
}

static int prepare_engine(probe *p)
{
    return p->inference.engine ? 0 : open_engine(p, p->options.seq_len, p->options.batch_size);
}

static int write_floats(const char *path, const float *values, size_t count)
{
    FILE *file = fopen(path, "wb");
    const bool written = file && fwrite(values, sizeof *values, count, file) == count;
    if ((file && fclose(file)) || !written)
        return cli_error("%s: %s", path, strerror(errno));
    return 0;
}

static int write_logits(probe *p, const json_t *ids, const char *path)
{
    CLI_TRY(read_document(p, ids, 0));
    CLI_TRY(prepare_engine(p));
    const size_t count = (size_t)p->documents->length * p->inference.info.vocabulary;
    float *logits = malloc(count * sizeof *logits);
    if (!logits)
        return cli_no_memory();
    int code = cli_check(iso_logits(p->inference.engine, p->ids, p->documents->length, logits));
    if (!code)
        code = write_floats(path, logits, count);
    free(logits);
    return code ? code : cli_print_json(json_object());
}

typedef struct {
    const iso_document *prompts;
    int unstarted, tokens;
    double since, logprob;
} decoding;

static bool count_token(void *context, const iso_event *event)
{
    decoding *d = context;
    d->logprob = event->logprob;
    if (!d->unstarted)
        d->tokens++;
    else if (event->position == d->prompts[event->tag].length && !--d->unstarted)
        d->since = cli_now();
    return true;
}

static iso_request request_for(const probe *p, int index, int max_tokens)
{
    iso_request request = p->settings;
    request.prompt = p->documents[index].ids, request.prompt_length = p->documents[index].length;
    request.max_tokens = max_tokens, request.ignore_end = true, request.tag = index;
    return request;
}

/* Takes several prompts, or else one. */
static int time_generation(probe *p, const json_t *prompts, const json_t *prompt, int max_tokens)
{
    const int count = prompts ? (int)json_array_size(prompts) : 1;
    for (int i = 0; i < count; i++)
        CLI_TRY(read_document(p, prompts ? json_array_get(prompts, i) : prompt, i));
    CLI_TRY(prepare_engine(p));
    iso_request *requests = calloc(count + 1, sizeof *requests);
    if (!requests)
        return cli_no_memory();
    for (int i = 0; i < count; i++)
        requests[i] = request_for(p, i, max_tokens);
    iso_engine *engine = p->inference.engine;
    const int64_t passes = iso_engine_describe(engine).passes;
    const double started = cli_now();
    decoding d = {p->documents, count, 0, started};
    const iso_status status = iso_generate(engine, requests, count, count_token, &d);
    const double ended = cli_now();
    free(requests);
    CLI_TRY(cli_check(status));
    return cli_print_json(json_pack("{sf sf sf si sI}", "logprob", d.logprob, "seconds", ended - started,
                                    "decode_seconds", ended - d.since, "decode_tokens", d.tokens, "passes",
                                    (json_int_t)(iso_engine_describe(engine).passes - passes)));
}

static int time_scoring(probe *p, const json_t *documents)
{
    const int count = (int)json_array_size(documents), length = p->options.seq_len;
    for (int i = 0; i < count; i++)
        CLI_TRY(read_document(p, json_array_get(documents, i), i));
    CLI_TRY(prepare_engine(p));
    iso_scored *scored = calloc(count + 1, sizeof *scored);
    float *logprobs = calloc(count + 1, length * sizeof *logprobs);
    int code = scored && logprobs ? 0 : cli_no_memory();
    for (int i = 0; scored && logprobs && i < count; i++)
        scored[i] = (iso_scored){p->documents[i].ids, p->documents[i].length, logprobs + (size_t)i * length};
    const double started = cli_now();
    if (!code)
        code = cli_check(iso_score(p->inference.engine, scored, count));
    const double seconds = cli_now() - started;
    free(scored);
    free(logprobs);
    return code ? code : cli_print_json(json_pack("{sf}", "seconds", seconds));
}

static int describe(const iso_runtime *runtime)
{
    const iso_helper_report helper = iso_runtime_helper(runtime);
    const iso_timing *timings;
    json_t *kernels = json_object();
    for (int i = iso_runtime_timings(runtime, &timings); i-- > 0;)
        json_object_set_new(kernels, timings[i].name, json_real(timings[i].seconds));
    return cli_print_json(json_pack("{ss so s{sI sf sf}}", "runtime", iso_runtime_describe(runtime),
                                    "kernels", kernels, "helper", "bytes", (json_int_t)helper.bytes,
                                    "multiply_adds", helper.multiply_adds, "seconds", helper.seconds));
}

/* Long prompts start their replies many passes apart, so the streams get no end and are dropped together. */
static int time_passes(probe *p, const json_t *prompts, int passes)
{
    const int count = (int)json_array_size(prompts);
    CLI_TRY(prepare_engine(p));
    iso_engine *engine = p->inference.engine;
    for (int i = 0; i < count; i++) {
        CLI_TRY(read_document(p, json_array_get(prompts, i), i));
        const iso_request request = request_for(p, i, p->options.seq_len);
        CLI_TRY(cli_check(iso_engine_submit(engine, &request)));
    }
    decoding d = {p->documents, count, 0, cli_now()};
    while (passes > 0) {
        const iso_event *events;
        int made;
        passes -= !d.unstarted;
        CLI_TRY(cli_check(iso_engine_step(engine, &events, &made)));
        for (int i = 0; i < made; i++) {
            if (events[i].finish)
                return cli_error("a stream has ended; raise --seq-len");
            count_token(&d, &events[i]);
        }
    }
    const double seconds = cli_now() - d.since;
    for (int i = 0; i < count; i++)
        iso_engine_cancel(engine, i);
    return cli_print_json(json_pack("{sf si}", "decode_seconds", seconds, "decode_tokens", d.tokens));
}

static int answer(probe *p, json_t *request)
{
    json_t *ids;
    const char *path;
    int max_tokens, passes;
    char sha256[65];
    int top_k, context, sequences;
    double temperature, top_p, repetition;
    if (json_unpack(request, "{!}") == 0)
        return describe(p->inference.runtime);
    if (json_unpack(request, "{so!}", "step", &ids) == 0)
        return step(p, ids);
    if (json_unpack(request, "{ss!}", "gradients", &path) == 0 && p->trainer)
        return print_digest(iso_trainer_save(p->trainer, ISO_STATE_GRADIENTS, path, sha256), sha256);
    if (json_unpack(request, "{ss!}", "save", &path) == 0)
        return print_digest(iso_model_save(p->inference.model, path, ISO_SAVE_F32, sha256), sha256);
    if (json_unpack(request, "{so ss!}", "logits", &ids, "out", &path) == 0)
        return write_logits(p, ids, path);
    if (json_unpack(request, "{so si!}", "prompt", &ids, "max_tokens", &max_tokens) == 0)
        return time_generation(p, NULL, ids, max_tokens);
    if (json_unpack(request, "{so si!}", "prompts", &ids, "max_tokens", &max_tokens) == 0)
        return time_generation(p, ids, NULL, max_tokens);
    if (json_unpack(request, "{so si!}", "prompts", &ids, "passes", &passes) == 0)
        return time_passes(p, ids, passes);
    if (json_unpack(request, "{si si!}", "context", &context, "sequences", &sequences) == 0) {
        CLI_TRY(open_engine(p, context, sequences));
        return cli_print_json(json_object());
    }
    if (json_unpack(request, "{so!}", "score", &ids) == 0)
        return time_scoring(p, ids);
    if (json_unpack(request, "{sF si sF sF!}", "temperature", &temperature, "top_k", &top_k, "top_p", &top_p,
                    "repetition", &repetition) == 0) {
        p->settings.distribution = (iso_distribution){(float)temperature, top_k, (float)top_p};
        p->settings.penalties.repetition = (float)repetition;
        return cli_print_json(json_object());
    }
    return cli_error("not a request; tools/probe.c lists them");
}

static int answer_all(probe *p)
{
    p->ids = malloc((size_t)p->options.batch_size * p->options.seq_len * sizeof *p->ids);
    p->documents = malloc(p->options.batch_size * sizeof *p->documents);
    int code = p->ids && p->documents ? 0 : cli_no_memory();
    char *line = NULL;
    size_t capacity = 0;
    while (!code && getline(&line, &capacity, stdin) > 0) {
        json_t *request = json_loads(line, 0, NULL);
        code = cli_finish_output(answer(p, request));
        json_decref(request);
    }
    free(line);
    free(p->ids);
    free(p->documents);
    return code;
}

int main(int argc, const char **argv)
{
    cli_shared shared = {0};
    probe p = {.options = {.seq_len = 512, .batch_size = 1, .beta1 = 0.9, .beta2 = 0.999, .epsilon = 1e-8}};
    const cli_option options[] = {
        CLI_MODEL_OPTION(&shared),
        CLI_ADAPTER_OPTION(&shared),
        {"seq-len", CLI_INT, &p.options.seq_len, "N", "the longest sequence", 1},
        {"batch-size", CLI_INT, &p.options.batch_size, "N", "the most documents in a step, or streams", 1},
        {"lr", CLI_DOUBLE, &p.learning_rate, "RATE", "the constant learning rate (default 0)"},
        {"weight-decay", CLI_DOUBLE, &p.options.weight_decay, "RATE", "AdamW's decay (default 0)"},
        {"max-grad-norm", CLI_DOUBLE, &p.options.max_grad_norm, "NORM", "clip to this (default 0: never)"},
        {"lora-rank", CLI_INT, &shared.lora_rank, "N", "train a new adapter on all projections", 1},
        {"keep-gradients", CLI_FLAG, &p.options.keep_gradients, NULL, "allow requests for gradients"},
        {"draft-tokens", CLI_INT, &p.draft_tokens, "N", "guess this far ahead from the text (default 0)"},
        CLI_SEED_OPTIONS(&shared),
        CLI_MATH_OPTION(&shared),
        CLI_MACHINE_OPTIONS(&shared),
        CLI_HELPER_OPTIONS(&shared),
        {0},
    };
    argv[0] = "probe";
    CLI_TRY(cli_parse(argc, argv, "--model MODEL [OPTION...] < REQUESTS", options));
    p.options.seed = shared.seed;
    int code = cli_open_inference(&shared, false, &p.inference);
    if (!code)
        code = answer_all(&p);
    iso_trainer_close(p.trainer);
    cli_close_inference(&p.inference);
    return code;
}
