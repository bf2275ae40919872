/* Every op on every back end, against the reference, bit for bit: each case runs under the `compare`
 * dispatch. Usage: [ISOBIT_TEST_BACKEND=avx2|avx512|cuda] test_ops [part of a name] */
#include <stdio.h>
#include <stdlib.h>

#include "isobit/engine.h"
#include "isobit/trainer.h"
#include "ops/ops.h"
#include "runtime/plan.h"
#include "support/backends.h"
#include "support/scratch.h"

typedef struct {
    iso_plan plan;
    iso_graph *g;
    iso_tensor *axis;
    iso_tensor *positions, *runs; /* for attention */
    bool normed;                  /* its heads are */
    int rows, live;
} trial;

typedef struct test_case {
    const char *name;
    void (*run)(iso_runtime *runtime, iso_math math, const struct test_case *c);
    /* A graph of a few ops, on up to `rows` rows of which `live` are. */
    iso_tensor *(*build)(trial *t, int in, int out);
    int rows, live, in, out;
    bool non_finite;
    /* A whole model. */
    const char *config;
    iso_trainer_options training;
    iso_lora_options lora;
} test_case;

static uint32_t draws;

static uint32_t draw(uint32_t bound)
{
    return iso_hash(++draws) % bound;
}

/* ---- Graphs of a few ops, on values that a model seldom makes. ---- */

static iso_tensor *activation(trial *t, int cols)
{
    iso_tensor *x = iso_input(t->g, ISO_F32, t->axis, t->rows, cols);
    x->needs_grad = true;
    return x;
}

static iso_tensor *parameter(trial *t, int rows, int cols)
{
    iso_tensor *w = iso_input(t->g, ISO_F32, NULL, rows, cols);
    w->needs_grad = true;
    return w;
}

static iso_tensor *linear(trial *t, int in, int out)
{
    iso_tensor *x = activation(t, in);
    return iso_linear(t->g, x, parameter(t, out, in), NULL);
}

static iso_tensor *linear_bias_add(trial *t, int in, int out)
{
    iso_tensor *x = activation(t, in), *weight = parameter(t, out, in);
    iso_tensor *y = iso_linear(t->g, x, weight, parameter(t, 1, out));
    return iso_add(t->g, activation(t, out), y);
}

/* The weight's gradient adds up from subnormals and values just above them. */
static iso_tensor *tiny_linear(trial *t, int in, int out)
{
    iso_tensor *x = iso_times(t->g, activation(t, in), 0x1p-63f);
    return iso_times(t->g, iso_linear(t->g, x, parameter(t, out, in), NULL), 0x1p-63f);
}

static iso_tensor *norm_linear(trial *t, int in, int out)
{
    iso_tensor *x = linear(t, out, in), *y = iso_rms_norm(t->g, x, parameter(t, 1, in), 1e-5f);
    return iso_add(t->g, x, iso_linear(t->g, y, parameter(t, in, in), NULL));
}

/* `out` is the head size. */
static iso_tensor *head_norm(trial *t, int in, int out)
{
    const iso_heads heads = {4, 2, out};
    iso_tensor *qkv = linear(t, in, (heads.heads + 2 * heads.kv_heads) * out);
    return iso_head_norm(t->g, qkv, heads, parameter(t, 1, 2 * out), 1e-6f);
}

static iso_tensor *attend(trial *t, int in, iso_heads heads)
{
    iso_tensor *x = activation(t, in);
    const int width = (heads.heads + 2 * heads.kv_heads) * heads.head_size;
    iso_tensor *qkv = iso_linear(t->g, x, parameter(t, width, in), NULL);
    if (t->normed)
        qkv = iso_head_norm(t->g, qkv, heads, parameter(t, 1, 2 * heads.head_size), 1e-6f);
    t->positions = iso_input(t->g, ISO_I32, t->axis, t->rows, 1);
    t->runs =
        iso_input(t->g, ISO_I32, iso_axis_input(t->g, t->rows), t->rows, sizeof(iso_run) / sizeof(int32_t));
    qkv = iso_rope(t->g, qkv, heads, t->positions, iso_input(t->g, ISO_F32, NULL, t->rows, heads.head_size));
    return iso_attention(t->g, qkv, heads, t->runs, NULL, NULL);
}

/* `out` is the head size. Outliers make some scores far larger than 2^24. */
static iso_tensor *attention(trial *t, int in, int out)
{
    return attend(t, in, (iso_heads){3, 1, out});
}

static iso_tensor *windowed_attention(trial *t, int in, int out)
{
    return attend(t, in, (iso_heads){2, 2, out, 130});
}

/* The longest document has more tokens than queries or keys. */
static iso_tensor *unmasked_attention(trial *t, int in, int out)
{
    return attend(t, in, (iso_heads){4, 2, out, .queries = out == 64 ? 140 : 60, .keys = 129});
}

static iso_tensor *normed_attention(trial *t, int in, int out)
{
    t->normed = true;
    return attend(t, in, (iso_heads){2, 1, out});
}

static iso_tensor *bare_norm(trial *t, int in, int out)
{
    (void)out;
    iso_tensor *x = activation(t, in);
    return iso_rms_norm(t->g, x, parameter(t, 1, in), 1e-5f);
}

static iso_tensor *feed_forward(trial *t, int in, int out)
{
    iso_tensor *h = iso_swiglu(t->g, linear(t, in, 2 * ISO_ROUND_UP(out, ISO_BLOCK)), out);
    return iso_linear(t->g, h, parameter(t, in, out), NULL);
}

static iso_tensor *bare_swiglu(trial *t, int in, int out)
{
    (void)in;
    return iso_swiglu(t->g, activation(t, 2 * ISO_ROUND_UP(out, ISO_BLOCK)), out);
}

static iso_tensor *maps(trial *t, int in, int out)
{
    iso_tensor *gate = iso_silu(t->g, linear(t, in, out));
    iso_tensor *h = iso_times(t->g, iso_multiply(t->g, gate, activation(t, out)), 0.3f);
    return iso_linear(t->g, h, parameter(t, in, out), NULL);
}

/* Rows are plain, or hold an outlier, zeros, one value, tiny values or subnormals. */
static void fill_floats(float *x, int rows, int cols, bool non_finite)
{
    for (int row = 0; row < rows; row++, x += cols) {
        const uint32_t kind = rows > 1 ? draw(24) : 23;
        for (int col = 0; col < cols; col++) {
            const float value = (float)((int)draw(2001) + (int)draw(2001) - 2000) / 777;
            x[col] = kind == 0   ? 0
                     : kind == 1 ? -1.5f
                     : kind == 2 ? value * 1e-20f
                     : kind == 3 ? value * 1e-40f
                                 : value;
        }
        if (kind == 4)
            x[draw(cols)] *= 4e4f;
        if (kind == 5 && non_finite)
            x[draw(cols)] = draw(2) ? NAN : -INFINITY;
    }
}

/* Documents that end at, before and after the edge of a run, then one that takes all but a row of padding. */
static void fill_documents(trial *t, int live)
{
    const int lengths[] = {1, 64, 7, 65, live - 138};
    int32_t *positions = iso_plan_host(&t->plan, t->positions);
    iso_run *runs = iso_plan_host(&t->plan, t->runs);
    int row = 0, count = 0;
    for (size_t n = 0; n < ISO_COUNT(lengths); n++)
        for (int at = 0; at < lengths[n]; at++, row++) {
            positions[row] = at;
            if (at % ISO_RUN == 0)
                runs[count++] = (iso_run){row, ISO_MIN(ISO_RUN, lengths[n] - at), at, lengths[n]};
        }
    positions[row] = 0;
    runs[count++] = (iso_run){row, 1};
    ((iso_axis *)iso_plan_host(&t->plan, t->runs->axis))->live = count;
}

static void run_graph(iso_runtime *runtime, iso_math math, const test_case *c)
{
    trial t = {.plan.graph.math = math, .g = &t.plan.graph, .rows = c->rows, .live = c->live};
    t.axis = iso_axis_input(t.g, t.rows);
    iso_tensor *y = c->build(&t, c->in, c->out);
    y->storage = ISO_KEPT;
    y->grad = iso_input(t.g, ISO_F32, t.axis, t.rows, y->cols);
    t.g->cuts_groups = true;
    iso_backward(t.g, 0);
    for (size_t i = 0; i < t.g->tensors.count; i++)
        if (t.g->tensors.items[i]->storage == ISO_INPUT && t.g->tensors.items[i]->grad)
            t.g->tensors.items[i]->grad->storage = ISO_MAX(ISO_KEPT, t.g->tensors.items[i]->grad->storage);
    for (size_t i = 0; i < t.g->uses.count; i++)
        t.g->uses.items[i].total->storage = ISO_KEPT;
    t.g->repeated = t.g->nodes.count;
    expect_ok(iso_plan_make(&t.plan, runtime));
    expect_ok(iso_plan_load(&t.plan, NULL));

    iso_axis *axis = iso_plan_host(&t.plan, t.axis);
    /* In f32, how far back a NaN value reaches through the zero weights of its run is left to the kernel. */
    const bool non_finite = c->non_finite && !(t.runs && math == ISO_MATH_F32);
    const uint32_t passes[] = {ISO_SUSPENDS, ISO_RESUMES, ISO_ADDS};
    for (size_t pass = 0; pass < ISO_COUNT(passes); pass++) {
        for (size_t i = 0; i < t.g->tensors.count; i++) {
            const iso_tensor *input = t.g->tensors.items[i];
            if (input->storage == ISO_INPUT && input->type == ISO_F32)
                fill_floats(iso_plan_host(&t.plan, input), input->rows, input->cols,
                            non_finite && input->axis);
        }
        axis->live = pass == 2 ? t.rows : t.live;
        if (t.runs)
            fill_documents(&t, axis->live);
        axis->flags = passes[pass] | (pass == 1 && t.live > 2 * ISO_BLOCK ? ISO_ADDS : 0);
        for (int tile = 0; tile < iso_live_tiles(axis); tile++)
            axis->tiles[tile] = (iso_tile){tile / 2, draw(UINT32_MAX)};
        expect_ok(iso_plan_run(&t.plan, ISO_REPEATED_PART));
    }
    iso_plan_free(&t.plan);
}

/* ---- Whole models, on ragged documents. ---- */

enum { MOST_DOCUMENTS = 8, MOST_TOKENS = 1024 };

static bool take_token(void *context, const iso_event *event)
{
    (void)event;
    return ++*(int *)context > 0;
}

static void run_model(iso_runtime *runtime, iso_math math, const test_case *c)
{
    iso_trainer_options options = c->training;
    options.beta1 = 0.9, options.beta2 = 0.99, options.epsilon = 1e-8;
    options.weight_decay = 0.1, options.max_grad_norm = 1;
    scratch_json("config.json", "{'initializer_range': 0.15, %s}", c->config);
    iso_model *model;
    const iso_model_options model_options = {.math = math, .init = true, .lora = c->lora};
    expect_ok(iso_model_open(runtime, scratch_folder(), &model_options, &model));

    static int32_t ids[MOST_DOCUMENTS][MOST_TOKENS];
    static uint8_t targets[MOST_DOCUMENTS][MOST_TOKENS];
    static float logprobs[MOST_DOCUMENTS][MOST_TOKENS];
    iso_document documents[MOST_DOCUMENTS];
    iso_scored scored[MOST_DOCUMENTS];
    const int vocabulary = iso_model_describe(model).vocabulary;
    for (int d = 0; d < options.batch_size; d++) {
        const int length = d == 1 ? options.seq_len : 2 + (int)draw(d % 2 ? options.seq_len - 1 : 70);
        for (int i = 0; i < length; i++)
            ids[d][i] = (int32_t)draw(draw(2) ? vocabulary : 5), targets[d][i] = draw(8) != 0;
        documents[d] = (iso_document){ids[d], targets[d], length};
        scored[d] = (iso_scored){ids[d], length, logprobs[d]};
    }

    if (strstr(c->name, "train")) {
        iso_trainer *trainer;
        iso_step_result result;
        expect_ok(iso_trainer_open(model, &options, &trainer));
        expect_ok(iso_trainer_step(trainer, documents, options.batch_size, 1, 1e-2, &result));
        expect_ok(iso_trainer_step(trainer, documents, 1, 2, 1e-2, &result));
        iso_trainer_close(trainer);
    } else {
        iso_engine *engine;
        expect_ok(iso_engine_open(model, &(iso_engine_options){options.seq_len, MOST_DOCUMENTS}, &engine));
        expect_ok(iso_score(engine, scored, options.batch_size));
        int made = 0;
        const int prompts[] = {options.seq_len - 3, 62, 1, 5};
        for (size_t i = 0; i < ISO_COUNT(prompts); i++) {
            const iso_request request = {.prompt = ids[1],
                                         .prompt_length = prompts[i],
                                         .max_tokens = 4,
                                         .distribution.temperature = i % 2 ? 0 : 0.8f,
                                         .ignore_end = true};
            expect_ok(iso_generate(engine, &request, 1, take_token, &made));
        }
        assert_int_equal(made, 15);
        iso_engine_close(engine);
    }
    iso_model_close(model);
}

#define MODEL(family, vocab, width, ffn, layers, heads, kv_heads, head_size, more)                      \
    "'model_type': '" family "', 'vocab_size': " #vocab ", 'hidden_size': " #width                      \
    ", 'intermediate_size': " #ffn ", 'num_hidden_layers': " #layers ", 'num_attention_heads': " #heads \
    ", 'num_key_value_heads': " #kv_heads ", 'head_dim': " #head_size more
#define HEADS_64 MODEL("llama", 1024, 192, 256, 1, 3, 1, 64, ", 'tie_word_embeddings': true")
#define HEADS_128 MODEL("qwen2", 300, 128, 128, 1, 4, 2, 128, "")
#define WINDOW MODEL("mistral", 17000, 64, 96, 1, 2, 2, 64, ", 'sliding_window': 100")
#define HEADS_32 MODEL("llama", 256, 128, 344, 2, 4, 4, 32, "")
#define ODD MODEL("llama", 131, 75, 53, 2, 6, 2, 10, ", 'attention_bias': true, 'mlp_bias': true")
#define NORMED MODEL("qwen3", 200, 64, 64, 1, 2, 1, 128, "")
#define HEADS_160 MODEL("mistral", 64, 48, 16, 1, 2, 1, 160, ", 'sliding_window': 7")

static const test_case cases[] = {
    {"linear/tiles", run_graph, linear, 512, 384, 256, 384},
    {"linear/half_blocks", run_graph, linear, 256, 128, 576, 320},
    {"linear/wide_tiles", run_graph, linear_bias_add, 640, 530, 256, 512},
    {"linear/three_halves", run_graph, linear_bias_add, 640, 600, 192, 380},
    {"linear/odd", run_graph, linear_bias_add, 300, 277, 131, 67},
    {"linear/narrow", run_graph, linear_bias_add, 130, 13, 3, 1},
    {"linear/one_row", run_graph, linear_bias_add, 1, 1, 1100, 530},
    {"linear/few_rows", run_graph, linear, 7, 3, 320, 200},
    {"linear/some_rows", run_graph, linear, 26, 19, 320, 70},
    {"linear/few_rows_wide", run_graph, linear_bias_add, 100, 70, 130, 2201},
    {"linear/tall", run_graph, linear, 20, 12, 96, 1300},
    {"linear/tiny_gradient", run_graph, tiny_linear, 640, 640, 64, 32},
    {"linear/non_finite", run_graph, linear_bias_add, 256, 200, 192, 130, true},
    {"rms_norm/tiles", run_graph, norm_linear, 256, 256, 320, 64},
    {"rms_norm/odd", run_graph, norm_linear, 300, 261, 147, 9},
    {"head_norm/heads_128", run_graph, head_norm, 256, 256, 16, 128},
    {"head_norm/heads_64", run_graph, head_norm, 384, 261, 16, 64},
    {"head_norm/heads_160", run_graph, head_norm, 130, 13, 16, 160},
    {"head_norm/odd", run_graph, head_norm, 300, 277, 9, 10},
    {"head_norm/one_row", run_graph, head_norm, 1, 1, 16, 128},
    {"rms_norm/one_block", run_graph, bare_norm, 200, 150, 100, 0, true},
    {"rms_norm/wide", run_graph, bare_norm, 130, 129, 16600},
    {"linear/deep", run_graph, linear, 20, 9, 8452, 24},
    {"attention/heads_64", run_graph, attention, 384, 345, 16, 64},
    {"attention/heads_128", run_graph, attention, 280, 270, 16, 128},
    {"attention/heads_80", run_graph, attention, 210, 205, 16, 80},
    {"attention/heads_100", run_graph, attention, 210, 140, 16, 100, true},
    {"attention/heads_256", run_graph, attention, 210, 140, 16, 256},
    {"attention/window", run_graph, windowed_attention, 420, 400, 16, 64},
    {"attention/unmasked_64", run_graph, unmasked_attention, 384, 345, 16, 64},
    {"attention/unmasked_128", run_graph, unmasked_attention, 280, 270, 16, 128},
    {"attention/normed", run_graph, normed_attention, 280, 270, 16, 128},
    {"attention/non_finite", run_graph, attention, 280, 270, 16, 64, true},
    {"swiglu/tiles", run_graph, feed_forward, 384, 256, 192, 256},
    {"swiglu/odd", run_graph, feed_forward, 200, 131, 70, 150},
    {"swiglu/one_row", run_graph, feed_forward, 1, 1, 192, 384},
    {"swiglu/bare", run_graph, bare_swiglu, 150, 131, 0, 150},
    {"map/odd", run_graph, maps, 200, 131, 40, 141},
    {"train/heads_64", run_model, .config = HEADS_64, .training = {330, 4}},
    {"train/heads_128", run_model, .config = HEADS_128, .training = {200, 3, .moments = ISO_MOMENTS_BF16}},
    {"train/window", run_model, .config = WINDOW, .training = {300, 2, .recompute = true}},
    {"train/heads_32", run_model, .config = HEADS_32, .training = {128, 4, .moments = ISO_MOMENTS_BF16_M}},
    {"train/odd", run_model, .config = ODD, .training = {150, 8, .groups = 2, .micro_batch = 1}},
    {"train/heads_160", run_model, .config = HEADS_160, .training = {100, 3}},
    {"train/head_norm", run_model, .config = NORMED, .training = {200, 2}},
    {"train/lora", run_model, .config = HEADS_64, .training = {200, 3}, .lora = {16}},
    {"train/lora_odd", run_model, .config = ODD, .training = {150, 4, .micro_batch = 1},
     .lora = {3, .targets = "all-linear,embed_tokens,lm_head"}},
    {"train/lora_deep", run_model, .config = NORMED, .training = {150, 2}, .lora = {40}},
    {"infer/lora", run_model, .config = HEADS_64, .training = {100, 2}, .lora = {16}},
    {"infer/head_norm", run_model, .config = NORMED, .training = {200, 2}},
    {"infer/heads_64", run_model, .config = HEADS_64, .training = {700, 3}},
    {"infer/heads_128", run_model, .config = HEADS_128, .training = {200, 3}},
    {"infer/window", run_model, .config = WINDOW, .training = {300, 2}},
    {"infer/heads_32", run_model, .config = HEADS_32, .training = {128, 2}},
    {"infer/odd", run_model, .config = ODD, .training = {150, 5}},
    {"infer/heads_160", run_model, .config = HEADS_160, .training = {100, 2}},
};

static void run_variant(void **state)
{
    const test_variant *v = *state;
    iso_runtime *runtime = open_or_skip(v);
    draws = 0;
    cases[v->number].run(runtime, v->math, &cases[v->number]);
    iso_runtime_close(runtime);
}

static const char *case_name(int number, bool *multiplies)
{
    *multiplies = !strstr(cases[number].name, "infer");
    return cases[number].name;
}

int main(int argc, char **argv)
{
    return run_variants(ISO_COUNT(cases), case_name, run_variant, argc > 1 ? argv[1] : NULL);
}
