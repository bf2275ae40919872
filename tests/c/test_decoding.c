/* A GPU decodes with the CPU's tokens and log-probabilities. Single dispatch merges the calls on one row or
 * a few, which `compare` never does.
 * Usage: [ISOBIT_TEST_BACKEND=cuda] test_decoding [pattern of names] */
#include <stdio.h>
#include <stdlib.h>

#include "arith/random.h"
#include "base/array.h"
#include "infer/runner.h"
#include "support/scratch.h"

enum { NEW_TOKENS = 12 };

typedef struct {
    const char *name, *family;
    int vocabulary, width, ffn_width, layers, heads, kv_heads, head_size;
    int longest_prompt;
    const char *more;
    iso_lora_options lora;
    iso_math math;
} shape;

static const shape shapes[] = {
    {"wide", "llama", 40000, 2048, 8192, 1, 32, 8, 64, 130, ", 'tie_word_embeddings': true"},
    {"half_blocks", "llama", 5000, 576, 1536, 3, 9, 3, 64, 2300, ""},
    {"wider_than_a_norm", "llama", 300, 8300, 100, 1, 2, 1, 64, 70, ""},
    {"deep", "llama", 300, 64, 19000, 1, 1, 1, 64, 70, ""},
    {"biases", "llama", 1031, 203, 333, 2, 4, 2, 128, 200, ", 'attention_bias': true, 'mlp_bias': true"},
    {"head_norm", "qwen3", 700, 256, 512, 2, 4, 2, 128, 200, ""},
    {"window", "mistral", 700, 128, 256, 2, 4, 4, 64, 500, ", 'sliding_window': 100"},
    {"large_groups", "qwen2", 700, 128, 256, 2, 22, 2, 64, 200, ""},
    {"more_heads_than_processors", "llama", 700, 64, 64, 1, 200, 200, 64, 600, ""},
    {"wide_heads_in_a_window", "mistral", 700, 64, 64, 2, 7, 1, 128, 1500, ", 'sliding_window': 1400"},
    {"other_heads", "llama", 131, 75, 53, 2, 6, 2, 10, 150, ""},
    {"heads_of_80", "qwen3", 700, 128, 256, 2, 14, 2, 80, 600, ""},
    {"heads_of_100", "mistral", 700, 128, 256, 2, 3, 3, 100, 300, ", 'sliding_window': 200"},
    {"heads_of_160", "llama", 700, 64, 64, 1, 2, 1, 160, 70, ""},
    {"adapter", "qwen3", 700, 256, 2200, 2, 4, 2, 64, 130, "", {16}},
    {"deep_adapter",
     "llama",
     700,
     200,
     300,
     2,
     4,
     2,
     64,
     70,
     ", 'attention_bias': true, 'mlp_bias': true",
     {72, 72}},
    {"adapted_ends",
     "llama",
     700,
     128,
     256,
     1,
     2,
     2,
     64,
     70,
     "",
     {3, .targets = "embed_tokens,up_proj,lm_head"}},
    {"long_context", "llama", 700, 64, 64, 1, 2, 1, 64, 17000, ""},
    {"long_wide_heads", "mistral", 700, 64, 64, 2, 20, 1, 128, 2600, ", 'sliding_window': 2100"},
    {"long_other_heads", "llama", 700, 64, 64, 2, 6, 2, 40, 2200, ""},
    {"many_runs_for_each_block", "llama", 700, 64, 64, 3, 32, 32, 128, 1700, ""},
};

typedef struct {
    int count;
    int32_t tokens[6 * NEW_TOKENS];
    float logprobs[6 * NEW_TOKENS];
} replies;

static bool keep(void *context, const iso_event *event)
{
    replies *r = context;
    r->tokens[r->count] = event->id;
    r->logprobs[r->count++] = event->logprob;
    return true;
}

/* A new adapter's second factors are zeros. */
static void fill_factors(iso_model *model)
{
    iso_backend *backend = model->runtime->backend;
    expect_ok(iso_model_load(model));
    for (iso_parameter *p = model->parameters; p < model->parameters + model->parameter_count; p++) {
        if (!(p->roles & ISO_FACTOR_B))
            continue;
        const int count = p->rows * p->cols;
        float *values = test_malloc(count * sizeof *values);
        for (int i = 0; i < count; i++)
            values[i] = (float)(int32_t)iso_hash(count + i) * 0x1p-33f;
        iso_buffer buffer;
        expect_ok(iso_buffer_allocate(model->runtime, count * sizeof *values, &buffer));
        expect_ok(backend->upload(backend, buffer.data, values, count * sizeof *values));
        expect_ok(iso_pack_from(model, p, ISO_F32, &buffer.data));
        iso_buffer_free(model->runtime, &buffer);
        test_free(values);
    }
}

static iso_model *open_model(const shape *s, iso_device device)
{
    iso_runtime *runtime;
    if (iso_runtime_open(&(iso_runtime_options){.device = device}, &runtime)) {
        if (getenv("ISOBIT_TEST_BACKEND"))
            fail_msg("%s", iso_error_message());
        skip();
    }
    scratch_json("config.json",
                 "{'model_type': '%s', 'vocab_size': %d, 'hidden_size': %d, 'intermediate_size': %d,"
                 " 'num_hidden_layers': %d, 'num_attention_heads': %d, 'num_key_value_heads': %d,"
                 " 'head_dim': %d, 'max_position_embeddings': 32768, 'initializer_range': 0.1%s}",
                 s->family, s->vocabulary, s->width, s->ffn_width, s->layers, s->heads, s->kv_heads,
                 s->head_size, s->more);
    iso_model *model;
    const iso_model_options options = {.math = s->math, .init = true, .lora = s->lora};
    expect_ok(iso_model_open(runtime, scratch_folder(), &options, &model));
    fill_factors(model);
    return model;
}

static void close_model(iso_model *model)
{
    iso_runtime *runtime = model->runtime;
    iso_model_close(model);
    iso_runtime_close(runtime);
}

static int32_t *make_ids(const shape *s, int count)
{
    int32_t *ids = test_malloc(count * sizeof *ids);
    for (int i = 0; i < count; i++)
        ids[i] = (int32_t)(iso_hash(i) % s->vocabulary);
    return ids;
}

/* Greedy and sampled replies: to the longest prompt, across the end of a run of keys, and to one token. */
static replies decode(const shape *s, iso_device device)
{
    iso_model *model = open_model(s, device);
    iso_engine *engine;
    expect_ok(iso_engine_open(model, &(iso_engine_options){s->longest_prompt + NEW_TOKENS}, &engine));
    int32_t *ids = make_ids(s, s->longest_prompt);
    replies r = {0};
    const int lengths[] = {s->longest_prompt, 60, 1};
    for (int i = 0; i < 6; i++) {
        const iso_request request = {ids,       lengths[i / 2],    NEW_TOKENS, {i % 2 ? 1.5f : 0},
                                     .seed = i, .ignore_end = true};
        expect_ok(iso_generate(engine, &request, 1, keep, &r));
    }
    test_free(ids);
    iso_engine_close(engine);
    close_model(model);
    return r;
}

/* Each pass takes the next `tokens` of the first `streams`. The first stream starts with the longest prompt.
 */
static const struct {
    int streams, tokens;
} passes[] = {{4, 61}, {2, 1},  {13, 1}, {3, 5}, {30, 1}, {64, 1},
              {70, 1}, {20, 6}, {70, 3}, {9, 7}, {1, 13}, {3, 50}};

enum { STREAMS = 70, STREAM_PAGES = 3, PROMPT_ROWS = 512 };

/* Rows that hold no token may hold anything, so they get NaNs. */
static void spoil_cache(const iso_runner *runner)
{
    iso_backend *backend = runner->model->runtime->backend;
    const size_t bytes = runner->caches[0].bytes;
    void *nans = memset(test_malloc(bytes), 0xff, bytes);
    for (int i = 0; i < runner->model->config.layers; i++)
        expect_ok(backend->upload(backend, runner->caches[i].data, nans, bytes));
    test_free(nans);
}

typedef struct {
    uint32_t of[ISO_COUNT(passes)];
} pass_hashes;

/* The likeliest, a drawn or a given token after each row, and its log-probability, for streams that lie on
 * shuffled pages. */
static pass_hashes decode_streams(const shape *s, iso_device device)
{
    const int first_pages = ISO_CEIL_DIV(s->longest_prompt, ISO_RUN) + STREAM_PAGES,
              context = first_pages * ISO_RUN;
    const int pages = first_pages + (STREAMS - 1) * STREAM_PAGES;
    iso_model *model = open_model(s, device);
    iso_runner runner;
    expect_ok(iso_runner_open(&runner, model, (iso_capacity){context, STREAMS, PROMPT_ROWS, pages, pages}));
    if (device == ISO_DEVICE_CUDA)
        spoil_cache(&runner);
    int32_t *ids = make_ids(s, context + STREAMS), *table = test_calloc(pages, sizeof *table);
    for (int i = 0; i < pages; i++) {
        const int other = (int)(iso_hash(i) % (i + 1));
        table[i] = table[other], table[other] = i;
    }
    const iso_request kinds[] = {{0}, {.distribution = {1.5f}}, {.prompt_length = context}};
    iso_piece pieces[STREAMS];
    for (int i = 0; i < STREAMS; i++)
        pieces[i] = (iso_piece){&kinds[i % ISO_COUNT(kinds)], ids + i,
                                table + (i ? first_pages + (i - 1) * STREAM_PAGES : 0)};
    for (; pieces->position < s->longest_prompt; pieces->position += pieces->count) {
        pieces->count = ISO_MIN(PROMPT_ROWS, s->longest_prompt - pieces->position);
        expect_ok(iso_runner_run(&runner, pieces, 1, false));
    }
    pass_hashes r = {0};
    for (size_t n = 0; n < ISO_COUNT(passes); n++) {
        for (int i = 0; i < passes[n].streams; i++)
            pieces[i].count = pieces[i].asked = passes[n].tokens;
        expect_ok(iso_runner_run(&runner, pieces, passes[n].streams, false));
        for (int i = 0; i < passes[n].streams * passes[n].tokens; i++) {
            iso_event event;
            iso_runner_answer(&runner, i, pieces[i / passes[n].tokens].request, &event);
            assert_true(isfinite(event.logprob));
            r.of[n] = iso_hash(iso_hash(r.of[n] + event.id) + iso_bits(event.logprob));
            r.of[n] = iso_hash(r.of[n] + iso_bits(event.shaped_logprob));
            pieces[i / passes[n].tokens].position++;
        }
    }
    test_free(table);
    test_free(ids);
    iso_runner_close(&runner);
    close_model(model);
    return r;
}

static void gpu_decodes_as_cpu(void **state)
{
    const shape *s = *state;
    const replies gpu = decode(s, ISO_DEVICE_CUDA), cpu = decode(s, ISO_DEVICE_CPU);
    assert_int_equal(gpu.count, ISO_COUNT(gpu.tokens));
    for (int i = 0; i < gpu.count; i++)
        if (gpu.tokens[i] != cpu.tokens[i] || iso_bits(gpu.logprobs[i]) != iso_bits(cpu.logprobs[i]))
            fail_msg("token %d of reply %d is %d with log-probability %.9g, not %d with %.9g", i % NEW_TOKENS,
                     i / NEW_TOKENS, gpu.tokens[i], gpu.logprobs[i], cpu.tokens[i], cpu.logprobs[i]);
}

static void gpu_decodes_streams_as_cpu(void **state)
{
    const pass_hashes gpu = decode_streams(*state, ISO_DEVICE_CUDA),
                      cpu = decode_streams(*state, ISO_DEVICE_CPU);
    for (size_t n = 0; n < ISO_COUNT(passes); n++)
        if (gpu.of[n] != cpu.of[n])
            fail_msg("pass %zu, over %d tokens of %d streams, differs", n, passes[n].tokens,
                     passes[n].streams);
}

int main(int argc, char **argv)
{
    struct CMUnitTest tests[4 * ISO_COUNT(shapes)];
    shape cases[ISO_COUNT(tests)];
    char names[ISO_COUNT(tests)][64];
    for (size_t i = 0; i < ISO_COUNT(tests); i++) {
        shape *s = &cases[i];
        *s = shapes[i / 4];
        s->math = i & 2 ? ISO_MATH_X8 : ISO_MATH_X16;
        snprintf(names[i], sizeof names[i], "%s/%s/%s", s->name, i & 2 ? "x8" : "x16",
                 i % 2 ? "streams" : "alone");
        tests[i] = (struct CMUnitTest){names[i], i % 2 ? gpu_decodes_streams_as_cpu : gpu_decodes_as_cpu,
                                       scratch_setup, scratch_teardown, s};
    }
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
