/* Steps that ranks share, against those of a process that is alone. The ranks differ in device, micro-batch
 * and recomputation. Usage: [ISOBIT_TEST_BACKEND=avx2|avx512|cuda] test_ranks [part of a name] */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "isobit/trainer.h"
#include "runtime/runtime.h"
#include "support/backends.h"
#include "support/scratch.h"
#include "support/threads_as_ranks.h"

enum { DOCUMENTS = 14, LONGEST = 128, VOCABULARY = 700, STEPS = 3, STATES = 4 };

typedef struct {
    const char *name;
    bool tied, weighs;
    int groups;
    iso_moments moments;
    iso_lora_options lora;
} test_case;

static const test_case CASES[] = {
    {"tied", true, false, 5, ISO_MOMENTS_BF16},
    {"untied_weighed", false, true, 3, ISO_MOMENTS_F32},
    {"adapter", true, false, 8, ISO_MOMENTS_BF16_M, {.rank = 24}},
};

typedef struct {
    char steps[STEPS][65], states[STATES][65];
    double losses[STEPS], held_out;
} outcome;

typedef struct {
    const test_variant *variant;
    int first_step; /* the state before it is in files */
    bool mixed;     /* odd ranks are on the CPU */
    outcome outcomes[MOST_RANKS];
    char descriptions[MOST_RANKS][320];
} trial;

typedef struct {
    int32_t ids[DOCUMENTS][LONGEST];
    uint8_t targets[DOCUMENTS][LONGEST];
    float weights[DOCUMENTS][LONGEST];
    int target_counts[DOCUMENTS];
    iso_document documents[DOCUMENTS];
} batch;

/* The second step has fewer groups than most jobs have ranks. Some documents have no target, and the first
 * and the last of those fill a bin. */
static int make_batch(batch *b, int step, bool weighs)
{
    const int count = step == 2 ? 4 : DOCUMENTS;
    for (int d = 0; d < count; d++) {
        const int length = d % 13 ? 2 + (int)(iso_hash(step * 100 + d) % (LONGEST - 1)) : LONGEST;
        b->target_counts[d] = 0;
        for (int i = 0; i < length; i++) {
            b->ids[d][i] = (int32_t)(iso_hash((step * 100 + d) * LONGEST + i) % VOCABULARY);
            b->targets[d][i] = i > 0 && d % 13 && d != 5 && (i + d) % 5;
            b->target_counts[d] += b->targets[d][i];
        }
        b->documents[d] = (iso_document){b->ids[d], b->targets[d], length, weighs ? b->weights[d] : NULL};
    }
    return count;
}

/* A document's weights depend on its partner's log-probabilities. */
static bool weigh(void *context, int first, int count, const float *logprobs)
{
    batch *b = context;
    for (int d = first; d < first + count; d += 2) {
        float sum = -1;
        for (int i = 0; i < b->target_counts[d] + b->target_counts[d + 1]; i++)
            sum += *logprobs++;
        for (int i = 0; i < LONGEST; i++)
            b->weights[d][i] = -1 / sum, b->weights[d + 1][i] = 0.5f / sum;
    }
    return true;
}

static const char *state_path(char path[PATH_MAX], const char *moment, int state)
{
    snprintf(path, PATH_MAX, "%s/%s-%d.safetensors", scratch_folder(), moment, state);
    return path;
}

static void take_steps(const trial *t, iso_trainer *trainer, batch *b, outcome *o)
{
    char path[PATH_MAX], unused[65];
    iso_step_result result;
    for (int state = 0; t->first_step > 1 && state < ISO_STATE_GRADIENTS; state++)
        require_ok(iso_trainer_load(trainer, state, state_path(path, "first", state)));
    for (int step = t->first_step; step <= STEPS; step++) {
        const int count = make_batch(b, step, CASES[t->variant->number].weighs);
        require_ok(iso_trainer_step(trainer, b->documents, count, step, 0.01, &result));
        memcpy(o->steps[step - 1], result.digest, sizeof result.digest);
        o->losses[step - 1] = result.loss;
        for (int state = 0; step == 1 && state < ISO_STATE_GRADIENTS; state++)
            require_ok(iso_trainer_save(trainer, state, state_path(path, "first", state), unused));
    }
    require_ok(iso_trainer_evaluate(trainer, b->documents, make_batch(b, 0, false), &result));
    o->held_out = result.loss;
    for (int state = 0; state < STATES; state++)
        require_ok(iso_trainer_save(trainer, state, state_path(path, "last", state), o->states[state]));
}

static void train(iso_ranks *ranks, void *context)
{
    trial *t = context;
    const test_case *c = &CASES[t->variant->number];
    const int rank = ranks ? ranks->rank : 0;
    iso_runtime_options machine = t->variant->options;
    machine.device = t->mixed && rank % 2 ? ISO_DEVICE_CPU : machine.device;
    machine.dispatch = rank == 2 ? ISO_DISPATCH_SEPARATE : ISO_DISPATCH_SINGLE;
    batch b = {0};
    const iso_model_options model_options = {.math = t->variant->math, .init = true, .lora = c->lora};
    const iso_trainer_options options = {.seq_len = LONGEST,
                                         .batch_size = DOCUMENTS,
                                         .groups = c->groups,
                                         .beta1 = 0.9,
                                         .beta2 = 0.99,
                                         .epsilon = 1e-8,
                                         .weight_decay = 0.1,
                                         .max_grad_norm = 0.1,
                                         .moments = c->moments,
                                         .weigh = c->weighs ? weigh : NULL,
                                         .weigh_context = &b,
                                         .weighed_together = 2,
                                         .micro_batch = rank % 3,
                                         .recompute = rank == 3,
                                         .keep_gradients = true};
    iso_runtime *runtime;
    iso_model *model;
    iso_trainer *trainer;
    require_ok(iso_runtime_open_among(&machine, ranks, &runtime));
    snprintf(t->descriptions[rank], sizeof t->descriptions[rank], "%s", iso_runtime_describe(runtime));
    require_ok(iso_model_open(runtime, scratch_folder(), &model_options, &model));
    require_ok(iso_trainer_open(model, &options, &trainer));
    take_steps(t, trainer, &b, &t->outcomes[rank]);
    iso_trainer_close(trainer);
    iso_model_close(model);
    iso_runtime_close(runtime);
}

static void expect_same(const trial *t, int ranks, const outcome *expected)
{
    for (int rank = 0; rank < ranks; rank++) {
        const outcome *o = &t->outcomes[rank];
        for (int i = t->first_step - 1; i < STEPS; i++) {
            assert_string_equal(o->steps[i], expected->steps[i]);
            assert_memory_equal(&o->losses[i], &expected->losses[i], sizeof(double));
        }
        assert_memory_equal(&o->held_out, &expected->held_out, sizeof(double));
    }
    for (int state = 0; state < STATES; state++)
        assert_string_equal(t->outcomes[0].states[state], expected->states[state]);
}

static void run_case(void **state)
{
    const test_variant *variant = *state;
    iso_runtime_close(open_or_skip(variant));
    scratch_json("config.json",
                 "{'model_type': 'qwen2', 'vocab_size': %d, 'hidden_size': 72, 'intermediate_size': 200, "
                 "'num_hidden_layers': 1, 'num_attention_heads': 3, 'num_key_value_heads': 1, "
                 "'tie_word_embeddings': %s}",
                 VOCABULARY, CASES[variant->number].tied ? "true" : "false");
    trial alone = {variant, 1};
    train(NULL, &alone);
    /* Every other job goes on from the files of the one before it. On a GPU, a single rank uses NCCL. */
    const bool gpu = variant->options.device == ISO_DEVICE_CUDA;
    for (int ranks = gpu ? 1 : 3; ranks <= (variant->math == ISO_MATH_X16 ? 4 : 3); ranks++) {
        trial shared = {variant, ranks % 2 ? 1 : 2, ranks > 2};
        run_as_ranks(ranks, train, &shared);
        expect_same(&shared, ranks, alone.outcomes);
        if (gpu)
            print_message("%s\n", shared.descriptions[0]);
    }
}

static const char *case_name(int number, bool *multiplies)
{
    *multiplies = false;
    return CASES[number].name;
}

int main(int argc, char **argv)
{
    return run_variants(ISO_COUNT(CASES), case_name, run_case, argc > 1 ? argv[1] : NULL);
}
