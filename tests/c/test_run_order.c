/* The order of examples, the schedule's defaults, and the table of settings. */
#include "support/scratch.h"

#include <math.h>
#include <string.h>

#include "arith/random.h"
#include "run/number.h"
#include "run/order.h"
#include "run/schedule.h"

enum { MOST_EXAMPLES = 60 };

static iso_recipe default_recipe(void)
{
    iso_settings *settings;
    iso_recipe recipe;
    expect_ok(iso_settings_open(&settings));
    expect_ok(iso_settings_recipe(settings, &recipe));
    iso_settings_close(settings);
    return recipe;
}

static void check_epoch(iso_order *order, const iso_recipe *recipe, int examples, int epoch)
{
    int seen[MOST_EXAMPLES] = {0};
    for (int64_t i = 0; i < order->held_count; i++)
        seen[order->examples[order->count + i]]++;
    const int64_t steps = (order->count + order->batch_size - 1) / order->batch_size;
    for (int64_t step = epoch * steps + 1; step <= (epoch + 1) * steps; step++) {
        iso_order resumed;
        const int64_t *batch, *again;
        const int count = iso_order_batch(order, step, &batch);
        expect_ok(iso_order_open(recipe, examples, &resumed));
        assert_int_equal(iso_order_batch(&resumed, step, &again), count);
        assert_memory_equal(batch, again, count * sizeof *batch);
        iso_order_close(&resumed);
        for (int i = 0; i < count; i++)
            seen[batch[i]]++;
    }
    for (int i = 0; i < examples; i++)
        assert_int_equal(seen[i], 1);
}

static void each_example_is_held_out_or_taken_once_an_epoch_wherever_a_run_resumes(void **state)
{
    (void)state;
    iso_recipe recipe = default_recipe();
    for (uint64_t seed = 0; seed < 100; seed++) {
        const iso_draw draw = iso_random(seed, ISO_FOR_SAMPLE, 0, 0);
        const int examples = 1 + (int)(draw.word[0] % MOST_EXAMPLES);
        recipe.trainer.seed = seed;
        recipe.trainer.batch_size = 1 + (int)(draw.word[1] % 9);
        recipe.eval_split = draw.word[2] % examples;
        iso_order order;
        expect_ok(iso_order_open(&recipe, examples, &order));
        assert_int_equal(order.held_count, draw.word[2] % examples);
        for (int epoch = 0; epoch < 3; epoch++)
            check_epoch(&order, &recipe, examples, epoch);
        iso_order_close(&order);
    }
}

static void every_order_of_three_is_equally_likely(void **state)
{
    (void)state;
    const iso_recipe recipe = default_recipe();
    iso_order order;
    int counts[3][3] = {0};
    expect_ok(iso_order_open(&recipe, 3, &order));
    for (int step = 1; step <= 60000; step++) {
        const int64_t *batch;
        assert_int_equal(iso_order_batch(&order, step, &batch), 3);
        counts[batch[0]][batch[1]]++;
    }
    iso_order_close(&order);
    for (int first = 0; first < 3; first++)
        for (int offset = 1; offset < 3; offset++)
            assert_in_range(counts[first][(first + offset) % 3], 9600, 10400);
}

static void the_default_rate_falls_with_the_size_of_the_model(void **state)
{
    (void)state;
    static const struct {
        int64_t parameters;
        bool init;
        double rate;
    } CASES[] = {{135000000, false, 1e-4},   {1240000000, false, 3e-5}, {8030000000, false, 1e-5},
                 {70000000000, false, 1e-5}, {135000000, true, 1e-3},   {1000000, true, 3e-3}};
    for (size_t i = 0; i < sizeof CASES / sizeof *CASES; i++) {
        iso_recipe recipe = default_recipe();
        recipe.model.init = CASES[i].init;
        expect_ok(iso_settle_schedule(&recipe, CASES[i].parameters, 100, 0));
        assert_true(iso_learning_rate(&recipe, 1) == CASES[i].rate);
    }
}

static void every_name_leads_to_its_own_field(void **state)
{
    (void)state;
    for (const iso_field *field = iso_fields; field < iso_fields + iso_field_count; field++) {
        assert_ptr_equal(iso_find_field(field->info.name), field);
        for (const char *const *alias = field->info.aliases; *alias; alias++)
            assert_ptr_equal(iso_find_field(*alias), field);
        assert_int_equal(field->type == ISO_FIELD_FLAG, field->info.value == NULL);
        if (field->rival)
            assert_string_equal(iso_find_field(field->rival)->rival, field->info.name);
        for (const iso_field *other = iso_fields; other < field; other++)
            assert_int_not_equal(other->offset, field->offset);
    }
}

static void numbers_read_back_from_their_text(void **state)
{
    (void)state;
    char text[ISO_NUMBER_TEXT];
    assert_string_equal(iso_double_text(text, 9.5e-5), "9.5e-05");
    assert_string_equal(iso_float_text(text, 0.1F), "0.1");
    for (uint64_t i = 0; i < 5000; i++) {
        const iso_draw draw = iso_random(1, ISO_FOR_SAMPLE, 0, i);
        double wide, read;
        float narrow;
        memcpy(&wide, draw.word, sizeof wide);
        memcpy(&narrow, &draw.word[2], sizeof narrow);
        assert_int_equal(iso_parse_real(iso_double_text(text, wide), &read) && read == wide,
                         !!isfinite(wide));
        assert_int_equal(iso_parse_real(iso_float_text(text, narrow), &read) && (float)read == narrow,
                         !!isfinite(narrow));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_example_is_held_out_or_taken_once_an_epoch_wherever_a_run_resumes),
        cmocka_unit_test(every_order_of_three_is_equally_likely),
        cmocka_unit_test(the_default_rate_falls_with_the_size_of_the_model),
        cmocka_unit_test(every_name_leads_to_its_own_field),
        cmocka_unit_test(numbers_read_back_from_their_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
