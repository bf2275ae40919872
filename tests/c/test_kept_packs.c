/* Keeping the packs of weights from step to step changes no bit, whoever else changes the weights. */
#include <limits.h>
#include <stdio.h>

#include "isobit/engine.h"
#include "isobit/trainer.h"
#include "runtime/runtime.h"
#include "support/backends.h"
#include "support/scratch.h"

enum { LENGTH = 20, RESULTS = 5 };

static const struct {
    const char *name;
    int lora_rank;
} cases[] = {{"all_weights", 0}, {"adapter", 4}};

static void train(iso_runtime *runtime, const test_variant *v, float log_probs[RESULTS][LENGTH])
{
    int32_t ids[LENGTH];
    for (int i = 0; i < LENGTH; i++)
        ids[i] = i * i % 50;
    const iso_document document = {ids, NULL, LENGTH};
    const iso_model_options options = {
        .math = v->math, .init = true, .lora.rank = cases[v->number].lora_rank};
    const iso_trainer_options training = {LENGTH, 1, .beta1 = 0.9, .beta2 = 0.99, .epsilon = 1e-8};
    iso_model *model;
    iso_trainer *trainer;
    iso_engine *engine;
    iso_step_result result;
    char path[PATH_MAX], sha256[65];
    snprintf(path, sizeof path, "%s/weights", scratch_folder());
    expect_ok(iso_model_open(runtime, scratch_folder(), &options, &model));
    expect_ok(iso_trainer_open(model, &training, &trainer));
    for (int step = 1; step <= 3; step++) {
        if (step == 2)
            expect_ok(iso_trainer_save(trainer, ISO_STATE_WEIGHTS, path, sha256));
        if (step == 3)
            expect_ok(iso_trainer_load(trainer, ISO_STATE_WEIGHTS, path));
        expect_ok(iso_trainer_step(trainer, &document, 1, step, 1e-2, &result));
        memcpy(*log_probs++, result.logprobs, result.targets * sizeof(float));
    }
    expect_ok(iso_engine_open(model, &(iso_engine_options){LENGTH, 1}, &engine));
    expect_ok(iso_score(engine, &(iso_scored){ids, LENGTH, *log_probs++}, 1));
    expect_ok(iso_trainer_load(trainer, ISO_STATE_WEIGHTS, path));
    expect_ok(iso_trainer_evaluate(trainer, &document, 1, &result));
    memcpy(*log_probs, result.logprobs, result.targets * sizeof(float));
    iso_engine_close(engine);
    iso_trainer_close(trainer);
    iso_model_close(model);
}

static void run_variant(void **state)
{
    const test_variant *v = *state;
    iso_runtime *runtime = open_or_skip(v);
    scratch_json("config.json", "{'model_type': 'llama', 'vocab_size': 50, 'hidden_size': 32, "
                                "'intermediate_size': 48, 'num_hidden_layers': 1, 'num_attention_heads': 2, "
                                "'tie_word_embeddings': true}");
    float log_probs[2][RESULTS][LENGTH] = {0};
    for (int keeps = 0; keeps < 2; keeps++) {
        runtime->backend->tuning.keeps_packs = keeps;
        train(runtime, v, log_probs[keeps]);
    }
    assert_memory_equal(log_probs[0], log_probs[1], sizeof log_probs[0]);
    assert_memory_not_equal(log_probs[1][0], log_probs[1][1], sizeof log_probs[1][0]);
    iso_runtime_close(runtime);
}

static const char *case_name(int number, bool *multiplies)
{
    *multiplies = false;
    return cases[number].name;
}

int main(int argc, char **argv)
{
    return run_variants(ISO_COUNT(cases), case_name, run_variant, argc > 1 ? argv[1] : NULL);
}
