#include "run/schedule.h"

#include <limits.h>
#include <math.h>

#include "arith/control.h"
#include "arith/wide.h"
#include "base/array.h"
#include "base/error.h"

/* Larger models want smaller rates, and 1 / sqrt(parameters) follows the published recipes: 1e-4 at 135
 * million, 3e-5 at a billion, 1e-5 at 8 billion. Weights that start random take ten times as much, and so do
 * adapters. DPO takes a twentieth. */
static double default_rate(const iso_recipe *recipe, int64_t parameters)
{
    static const double ROUND_RATES[] = {3e-3, 2e-3, 1e-3, 5e-4, 3e-4, 2e-4, 1e-4, 5e-5, 3e-5, 2e-5, 1e-5};
    const bool adapts = recipe->adapter_name || recipe->model.lora.rank > 0;
    const double ideal = (recipe->model.init || adapts ? 10 : 1) / sqrt((double)parameters);
    size_t i = 0;
    while (i + 1 < ISO_COUNT(ROUND_RATES) && ideal * ideal < ROUND_RATES[i] * ROUND_RATES[i + 1])
        i++;
    return ROUND_RATES[i] / (recipe->beta == ISO_UNSET ? 1 : 20);
}

static iso_status settle_length(iso_recipe *recipe, int64_t examples)
{
    if (recipe->steps != ISO_UNSET)
        return ISO_OK;
    const int64_t steps_per_epoch = ISO_CEIL_DIV(examples, recipe->trainer.batch_size);
    const double steps = ceil((recipe->epochs == ISO_UNSET ? 1 : recipe->epochs) * (double)steps_per_epoch);
    if (steps > INT_MAX)
        return iso_fail(ISO_INVALID, "the run would take %.0f steps, and %d is the most; lower --epochs",
                        steps, INT_MAX);
    recipe->steps = (int)steps;
    return ISO_OK;
}

static iso_status settle_warmup(iso_recipe *recipe)
{
    /* transformers 5 reads a warm-up of less than one step as a ratio. */
    const double share = ISO_MAX(ISO_MAX(recipe->warmup_ratio, recipe->warmup_steps), 0);
    if (recipe->warmup_steps < 1)
        recipe->warmup_steps = ceil(recipe->steps * share);
    if (recipe->warmup_steps != floor(recipe->warmup_steps))
        return iso_fail(ISO_INVALID, "warmup-steps takes a whole number, or a share below 1");
    return ISO_OK;
}

iso_status iso_settle_schedule(iso_recipe *recipe, int64_t parameters, int64_t examples, int64_t held_out)
{
    ISO_TRY(settle_length(recipe, examples));
    ISO_TRY(settle_warmup(recipe));
    if (recipe->learning_rate == ISO_UNSET)
        recipe->learning_rate = default_rate(recipe, parameters);
    if (!held_out && recipe->eval_every > 0)
        return iso_fail(ISO_INVALID, "--eval-every needs held-out data; add --eval-data or --eval-split");
    if (!held_out) {
        recipe->eval_every = 0;
    } else if (recipe->eval_every == ISO_UNSET) {
        /* A forward pass costs a third of an update, so this spacing keeps evaluation near a tenth of the
         * run. */
        const int64_t affordable = ISO_CEIL_DIV(3 * held_out, recipe->trainer.batch_size);
        const int64_t spacing = ISO_MAX(affordable, ISO_CEIL_DIV((int64_t)recipe->steps, 10));
        recipe->eval_every = (int)ISO_MIN(spacing, recipe->steps);
    }
    return ISO_OK;
}

double iso_schedule_factor(iso_schedule schedule, int64_t step, int64_t warmup_steps, int64_t steps)
{
    ISO_DEFAULT_FLOATS;
    const double done = (double)step - 1, warmup = (double)warmup_steps;
    const double decay_steps = ISO_MAX(1, (double)steps - warmup);
    if (done < warmup)
        return done > 0 ? done / warmup : 0;
    if (schedule == ISO_SCHEDULE_CONSTANT)
        return 1;
    if (step > steps)
        return 0;
    if (schedule == ISO_SCHEDULE_LINEAR)
        return ((double)steps - done) / decay_steps;
    return 0.5 * (1 + iso_wide_cos(ISO_PI * ((done - warmup) / decay_steps)));
}

double iso_learning_rate(const iso_recipe *recipe, int64_t step)
{
    return recipe->learning_rate *
           iso_schedule_factor(recipe->schedule, step, (int64_t)recipe->warmup_steps, recipe->steps);
}
