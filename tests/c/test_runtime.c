/* The pool, the arena, the `compare` dispatch and the float control register. */
#include <fenv.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "backends/cpu/pool.h"
#include "isobit/trainer.h"
#include "ops/ops.h"
#include "runtime/plan.h"
#include "support/scratch.h"

static void count_task(const void *context, int task, const iso_worker *worker)
{
    (void)worker;
    ((atomic_int *)context)[task]++;
}

static void every_task_runs_once(void **state)
{
    (void)state;
    iso_pool *pool;
    expect_ok(iso_pool_open(5, 64, &pool));
    for (uint32_t round = 0; round < 3000; round++) {
        atomic_int runs[40] = {0};
        const int count = (int)(iso_hash(round) % ISO_COUNT(runs));
        iso_pool_run(pool, count, SIZE_MAX, count_task, runs);
        for (int i = 0; i < (int)ISO_COUNT(runs); i++)
            assert_int_equal(runs[i], i < count);
    }
    iso_pool_close(pool);
}

static iso_status (*honest_run)(iso_backend *backend, iso_program *program, double *seconds);
static float *victim;

static iso_status run_and_flip_a_bit(iso_backend *backend, iso_program *program, double *seconds)
{
    const iso_status status = honest_run(backend, program, seconds);
    *victim = iso_float(iso_bits(*victim) ^ 1);
    return status;
}

static void compare_names_a_single_wrong_bit(void **state)
{
    (void)state;
    iso_runtime *runtime;
    expect_ok(
        iso_runtime_open(&(iso_runtime_options){ISO_DEVICE_CPU, .dispatch = ISO_DISPATCH_COMPARE}, &runtime));
    iso_plan plan = {0};
    iso_tensor *y = iso_silu(&plan.graph, iso_input(&plan.graph, ISO_F32, NULL, 3, 5));
    y->storage = ISO_OUTPUT;
    expect_ok(iso_plan_make(&plan, runtime));
    expect_ok(iso_plan_load(&plan, NULL));
    expect_ok(iso_plan_run(&plan, ISO_LAST_PART));
    victim = (float *)iso_plan_view(&plan, y).data + 7;
    honest_run = runtime->backend->run;
    runtime->backend->run = run_and_flip_a_bit;
    expect_refusal(iso_plan_run(&plan, ISO_LAST_PART), "op 0, map [3, 5] -> [3, 5], differs");
    assert_non_null(strstr(iso_error_message(), "[1, 2] is"));
    iso_plan_free(&plan);
    iso_runtime_close(runtime);
}

static void a_long_chain_needs_two_buffers(void **state)
{
    (void)state;
    iso_runtime *runtime;
    expect_ok(iso_runtime_open(&(iso_runtime_options){.isa = ISO_ISA_REFERENCE}, &runtime));
    iso_plan plan = {0};
    iso_tensor *x = iso_input(&plan.graph, ISO_F32, NULL, 16, 16);
    for (int i = 0; i < 50; i++)
        x = iso_silu(&plan.graph, x);
    x->storage = ISO_OUTPUT;
    expect_ok(iso_plan_make(&plan, runtime));
    assert_int_equal(plan.layout.bytes - plan.layout.input_bytes - plan.layout.output_bytes, 2 * 1024);
    iso_plan_free(&plan);
    iso_runtime_close(runtime);
}

static void wrong_shapes_name_the_op(void **state)
{
    (void)state;
    iso_graph g = {0};
    iso_tensor *x = iso_input(&g, ISO_F32, NULL, 8, 576), *up = iso_external(&g, "up", ISO_F32, 4, 768, NULL);
    iso_add(&g, iso_silu(&g, iso_linear(&g, x, up, NULL)), x);
    expect_refusal(g.status, "linear: input is [8, 576] but weight \"up\" expects [*, 768]");
    iso_graph_free(&g);
}

static iso_step_result two_steps(void)
{
    scratch_json("config.json",
                 "{'model_type': 'llama', 'vocab_size': 50, 'hidden_size': 32, 'intermediate_size': 48, "
                 "'num_hidden_layers': 1, 'num_attention_heads': 2}");
    int32_t ids[200];
    for (uint32_t i = 0; i < ISO_COUNT(ids); i++)
        ids[i] = (int32_t)(iso_hash(i) % 50);
    const iso_trainer_options options = {200, 1, .beta1 = 0.9, .beta2 = 0.99, .epsilon = 1e-8};
    iso_runtime *runtime;
    iso_model *model;
    iso_trainer *trainer;
    iso_step_result result;
    expect_ok(iso_runtime_open(&(iso_runtime_options){ISO_DEVICE_CPU, .threads = 3}, &runtime));
    expect_ok(iso_model_open(runtime, scratch_folder(), &(iso_model_options){.init = true}, &model));
    expect_ok(iso_trainer_open(model, &options, &trainer));
    for (int step = 1; step <= 2; step++)
        expect_ok(iso_trainer_step(trainer, &(iso_document){ids, NULL, 200}, 1, step, 0.01, &result));
    iso_trainer_close(trainer);
    iso_model_close(model);
    iso_runtime_close(runtime);
    return result;
}

static void the_callers_rounding_mode_changes_no_bit(void **state)
{
    (void)state;
    const iso_step_result plain = two_steps();
    fesetround(FE_UPWARD);
    const iso_step_result upward = two_steps();
    const int left = fegetround();
    fesetround(FE_TONEAREST);
    assert_int_equal(left, FE_UPWARD);
    assert_string_equal(plain.digest, upward.digest);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once),
        cmocka_unit_test(compare_names_a_single_wrong_bit),
        cmocka_unit_test(a_long_chain_needs_two_buffers),
        cmocka_unit_test(wrong_shapes_name_the_op),
        scratch_test(the_callers_rounding_mode_changes_no_bit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
