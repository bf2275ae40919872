/* A GPU decodes with the CPU's tokens and log-probabilities. Single dispatch merges a token's calls into one
 * kernel, which `compare` never runs. Usage: [ISOBIT_TEST_BACKEND=cuda] test_decoding [pattern of names] */
#include <stdlib.h>

#include "arith/random.h"
#include "base/array.h"
#include "isobit/engine.h"
#include "support/scratch.h"

enum { NEW_TOKENS = 12 };

typedef struct {
    const char *name, *family;
    int vocabulary, width, ffn_width, layers, heads, kv_heads, head_size;
    int longest_prompt;
    const char *more;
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
    {"long_context", "llama", 700, 64, 64, 1, 2, 1, 64, 17000, ""},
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

/* Greedy and sampled replies: to the longest prompt, across the end of a run of keys, and to one token. */
static replies decode(const shape *s, iso_device device)
{
    iso_runtime *runtime;
    if (iso_runtime_open(&(iso_runtime_options){.device = device}, &runtime)) {
        if (getenv("ISOBIT_TEST_BACKEND"))
            fail_msg("%s", iso_error_message());
        skip();
    }
    iso_model *model;
    iso_engine *engine;
    expect_ok(iso_model_open(runtime, scratch_folder(), &(iso_model_options){.init = true}, &model));
    expect_ok(iso_engine_open(model, &(iso_engine_options){s->longest_prompt + NEW_TOKENS}, &engine));
    int32_t *ids = test_malloc(s->longest_prompt * sizeof *ids);
    for (int i = 0; i < s->longest_prompt; i++)
        ids[i] = (int32_t)(iso_hash(i) % s->vocabulary);
    replies r = {0};
    const int lengths[] = {s->longest_prompt, 60, 1};
    for (int i = 0; i < 6; i++) {
        const iso_request request = {ids,       lengths[i / 2],    NEW_TOKENS, {i % 2 ? 1.5f : 0},
                                     .seed = i, .ignore_end = true};
        expect_ok(iso_generate(engine, &request, 1, keep, &r));
    }
    test_free(ids);
    iso_engine_close(engine);
    iso_model_close(model);
    iso_runtime_close(runtime);
    return r;
}

static void gpu_decodes_as_cpu(void **state)
{
    const shape *s = *state;
    scratch_json("config.json",
                 "{'model_type': '%s', 'vocab_size': %d, 'hidden_size': %d, 'intermediate_size': %d,"
                 " 'num_hidden_layers': %d, 'num_attention_heads': %d, 'num_key_value_heads': %d,"
                 " 'head_dim': %d, 'max_position_embeddings': 32768, 'initializer_range': 0.1%s}",
                 s->family, s->vocabulary, s->width, s->ffn_width, s->layers, s->heads, s->kv_heads,
                 s->head_size, s->more);
    const replies gpu = decode(s, ISO_DEVICE_CUDA), cpu = decode(s, ISO_DEVICE_CPU);
    assert_int_equal(gpu.count, ISO_COUNT(gpu.tokens));
    for (int i = 0; i < gpu.count; i++)
        if (gpu.tokens[i] != cpu.tokens[i] || iso_bits(gpu.logprobs[i]) != iso_bits(cpu.logprobs[i]))
            fail_msg("token %d of reply %d is %d with log-probability %.9g, not %d with %.9g", i % NEW_TOKENS,
                     i / NEW_TOKENS, gpu.tokens[i], gpu.logprobs[i], cpu.tokens[i], cpu.logprobs[i]);
}

int main(int argc, char **argv)
{
    struct CMUnitTest tests[ISO_COUNT(shapes)];
    for (size_t i = 0; i < ISO_COUNT(shapes); i++)
        tests[i] = (struct CMUnitTest){shapes[i].name, gpu_decodes_as_cpu, scratch_setup, scratch_teardown,
                                       (void *)&shapes[i]};
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
