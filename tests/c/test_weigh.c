/* Weights that a step asks for between its forward and backward passes, against scoring first.
 * Documents that are weighed together also overlap. */
#include <string.h>

#include "base/array.h"
#include "isobit/trainer.h"
#include "support/backends.h"
#include "support/scratch.h"

enum { DOCUMENTS = 12, LONGEST = 128, VOCABULARY = 150, STEPS = 2 };

typedef struct {
    int32_t ids[DOCUMENTS][LONGEST];
    uint8_t targets[DOCUMENTS][LONGEST];
    float weights[DOCUMENTS][LONGEST];
    int target_counts[DOCUMENTS];
    iso_document documents[DOCUMENTS];
    int together, next;
    bool stops;
} batch;

static void make_batch(batch *b)
{
    static const int LENGTHS[DOCUMENTS] = {50, 60, 30, 128, 100, 1, 20, 90, 70, 9, 40, 127};
    for (int d = 0; d < DOCUMENTS; d++) {
        for (int i = 0; i < LENGTHS[d]; i++) {
            b->ids[d][i] = ((i < 5 ? 0 : i < 70 ? d / 4 : d) * 31 + i * i) % VOCABULARY;
            b->targets[d][i] = i > LENGTHS[d] * 2 / 3 && (i + d) % 5;
            b->target_counts[d] += b->targets[d][i];
        }
        b->documents[d] = (iso_document){b->ids[d], b->targets[d], LENGTHS[d], b->weights[d]};
    }
}

/* Each weight depends on every log-probability of the documents that are weighed together. */
static bool weigh(void *context, int first, int count, const float *logprobs)
{
    batch *b = context;
    assert_int_equal(first, b->next);
    assert_int_equal(count % b->together, 0);
    b->next = (first + count) % DOCUMENTS;
    for (int start = first; start < first + count; start += b->together) {
        float sum = 0;
        for (int d = start, n = 0; d < start + b->together; d++)
            for (int i = 0; i < b->target_counts[d]; i++)
                sum += logprobs[n++];
        for (int d = start; d < start + b->together; d++)
            for (int i = 0; i < b->target_counts[d]; i++)
                b->weights[d][i] = (*logprobs++ + 5) / sum;
    }
    return !(b->stops && !b->next);
}

static iso_step_result train(iso_runtime *runtime, iso_math math, int together, int micro_batch, bool in_step)
{
    batch b = {.together = together};
    make_batch(&b);
    iso_model *model;
    const iso_model_options model_options = {.math = math, .init = true, .lora.rank = together == 3 ? 4 : 0};
    expect_ok(iso_model_open(runtime, scratch_folder(), &model_options, &model));
    const iso_trainer_options options = {.seq_len = LONGEST,
                                         .batch_size = DOCUMENTS,
                                         .groups = 3,
                                         .epsilon = 1e-8,
                                         .overlap = together,
                                         .weigh = in_step ? weigh : NULL,
                                         .weigh_context = &b,
                                         .weighed_together = together,
                                         .micro_batch = micro_batch,
                                         .recompute = micro_batch == 3};
    iso_trainer *trainer;
    iso_step_result result;
    expect_ok(iso_trainer_open(model, &options, &trainer));
    for (int step = 1; step <= STEPS; step++) {
        if (in_step) {
            b.stops = true;
            assert_int_equal(iso_trainer_step(trainer, b.documents, DOCUMENTS, step, 0.01, &result),
                             ISO_STOPPED);
            b.stops = false;
            memset(b.weights, 0, sizeof b.weights);
        } else {
            expect_ok(iso_trainer_evaluate(trainer, b.documents, DOCUMENTS, &result));
            weigh(&b, 0, DOCUMENTS, result.logprobs);
        }
        expect_ok(iso_trainer_step(trainer, b.documents, DOCUMENTS, step, 0.01, &result));
    }
    iso_trainer_close(trainer);
    iso_model_close(model);
    return result;
}

static void run_case(void **state)
{
    test_variant variant = *(const test_variant *)*state;
    variant.options.dispatch = ISO_DISPATCH_SINGLE;
    iso_runtime *runtime = open_or_skip(&variant);
    scratch_json("config.json",
                 "{'model_type': 'llama', 'vocab_size': %d, 'hidden_size': 32, 'intermediate_size': 48, "
                 "'num_hidden_layers': 1, 'num_attention_heads': 2, 'tie_word_embeddings': true}",
                 VOCABULARY);
    const int together = variant.number + 1, micro_batches[] = {1, 3, DOCUMENTS};
    const iso_step_result expected = train(runtime, variant.math, together, 0, false);
    assert_true(expected.grad_norm > 0);
    for (size_t i = 0; i < ISO_COUNT(micro_batches); i++) {
        const iso_step_result result = train(runtime, variant.math, together, micro_batches[i], true);
        assert_string_equal(result.digest, expected.digest);
        assert_memory_equal(&result.loss, &expected.loss, sizeof result.loss);
    }
    iso_runtime_close(runtime);

    runtime = open_or_skip(*state); /* which compares each kernel with the reference */
    assert_string_equal(train(runtime, variant.math, together, 0, true).digest, expected.digest);
    iso_runtime_close(runtime);
}

static const char *case_name(int number, bool *multiplies)
{
    static const char *const NAMES[] = {"alone", "pairs", "triples_with_adapter"};
    *multiplies = false;
    return NAMES[number];
}

int main(int argc, char **argv)
{
    return run_variants(3, case_name, run_case, argc > 1 ? argv[1] : NULL);
}
