#include "run/dpo.h"

#include <stdlib.h>

#include "base/array.h"
#include "base/error.h"
#include "run/preference.h"

#define DEFAULT_BETA 0.1

typedef struct {
    double log_probs[2]; /* of the chosen and the rejected answer */
    bool known;
} reference;

typedef struct {
    const iso_data *data;
    reference *references; /* one for each pair */
} pair_set;

typedef struct {
    double loss;
    iso_rewards rewards;
} totals;

struct iso_dpo {
    iso_pair_loss_type type;
    double beta;
    bool base_is_reference; /* all through the run, as only a new adapter learns */
    bool kept;
    pair_set training, evaluation; /* the second is the first unless it has its own files */

    /* The pairs whose documents are in job->documents. */
    reference **batch;
    int (*targets)[2];
    int count;
    int64_t *held_out; /* the pairs' places in `evaluation` */
    float *weights;    /* seq_len for each document */
    int seq_len;
    totals step;
};

static bool holds_pairs(const iso_data *data)
{
    return iso_data_statistics(data)->pairs > 0;
}

iso_status iso_dpo_settle(iso_job *job)
{
    iso_recipe *recipe = &job->recipe;
    const bool pairs = holds_pairs(job->data);
    if (job->eval_data && holds_pairs(job->eval_data) != pairs)
        return iso_fail(
            ISO_INVALID,
            "the %s data has \"chosen\" and \"rejected\" columns and the %s data has not; give both "
            "the same kind of rows",
            pairs ? "training" : "held-out", pairs ? "held-out" : "training");
    if (!pairs && (recipe->beta != ISO_UNSET || recipe->loss_type))
        return iso_fail(ISO_INVALID, "--%s is for DPO, which needs \"chosen\" and \"rejected\" columns",
                        recipe->loss_type ? "loss-type" : "beta");
    if (!pairs)
        return ISO_OK;
    recipe->beta = recipe->beta == ISO_UNSET ? DEFAULT_BETA : recipe->beta;
    recipe->loss_type = recipe->loss_type ? recipe->loss_type : "sigmoid";
    iso_pair_loss_type type;
    return iso_find_pair_loss(recipe->loss_type, &type);
}

/* Moves `logprobs` past the answer. */
static double sum_answer(const float **logprobs, int targets)
{
    double sum = 0;
    for (int i = 0; i < targets; i++)
        sum += *(*logprobs)++;
    return sum;
}

/* Adds pair `n` of the batch to `sums`, and moves `logprobs` past it. */
static void judge(const iso_dpo *dpo, int n, const float **logprobs, totals *sums, double weights[2])
{
    iso_pair pair;
    for (int side = 0; side < 2; side++) {
        pair.targets[side] = dpo->targets[n][side];
        pair.log_ratios[side] = sum_answer(logprobs, pair.targets[side]) - dpo->batch[n]->log_probs[side];
    }
    sums->loss += iso_pair_loss(dpo->type, dpo->beta, &pair, weights);
    sums->rewards.chosen += dpo->beta * pair.log_ratios[0];
    sums->rewards.rejected += dpo->beta * pair.log_ratios[1];
    sums->rewards.accuracy += pair.log_ratios[0] > pair.log_ratios[1];
}

static iso_rewards mean_rewards(iso_rewards sums, double count)
{
    return (iso_rewards){sums.chosen / count, sums.rejected / count, sums.accuracy / count};
}

static float *weights_of(const iso_dpo *dpo, int document)
{
    return dpo->weights + (size_t)document * dpo->seq_len;
}

static bool weigh(void *context, int first, int count, const float *logprobs)
{
    iso_dpo *dpo = context;
    for (int n = first / 2; n < (first + count) / 2; n++) {
        double weights[2];
        judge(dpo, n, &logprobs, &dpo->step, weights);
        for (int side = 0; side < 2; side++)
            for (int i = 0; i < dpo->targets[n][side]; i++)
                weights_of(dpo, 2 * n + side)[i] = (float)(weights[side] / dpo->count);
    }
    return true;
}

static pair_set open_set(const iso_data *data)
{
    return (pair_set){data, calloc(iso_data_statistics(data)->pairs, sizeof(reference))};
}

iso_status iso_dpo_open(iso_job *job, iso_trainer_options *options)
{
    iso_dpo *dpo = job->dpo = calloc(1, sizeof *dpo);
    if (!dpo)
        return iso_no_memory();
    const iso_lora_options *lora = &job->recipe.model.lora;
    const size_t pairs = options->batch_size;
    dpo->beta = job->recipe.beta;
    dpo->base_is_reference = lora->rank > 0 && !lora->modules_to_save;
    dpo->training = open_set(job->data);
    dpo->evaluation = job->eval_data ? open_set(job->eval_data) : dpo->training;
    dpo->batch = calloc(pairs, sizeof(reference *));
    dpo->targets = calloc(pairs, sizeof *dpo->targets);
    dpo->held_out = calloc(job->held_out + 1, sizeof *dpo->held_out);
    dpo->seq_len =
        ISO_MAX(iso_data_statistics(job->data)->longest, iso_data_statistics(dpo->evaluation.data)->longest);
    dpo->weights = calloc(2 * pairs, dpo->seq_len * sizeof(float));
    if (!dpo->training.references || !dpo->evaluation.references || !dpo->batch || !dpo->targets ||
        !dpo->held_out || !dpo->weights)
        return iso_no_memory();
    for (int64_t i = 0; i < job->held_out; i++)
        dpo->held_out[i] = iso_job_held_out(job, i);
    options->batch_size *= 2;
    options->overlap = 2;
    options->weigh = weigh;
    options->weigh_context = dpo;
    options->weighed_together = 2;
    return iso_find_pair_loss(job->recipe.loss_type, &dpo->type);
}

void iso_dpo_close(iso_dpo *dpo)
{
    if (!dpo)
        return;
    if (dpo->evaluation.references != dpo->training.references)
        free(dpo->evaluation.references);
    free(dpo->training.references);
    free(dpo->batch);
    free(dpo->targets);
    free(dpo->held_out);
    free(dpo->weights);
    free(dpo);
}

static void load_batch(iso_job *job, const pair_set *set, const int64_t *pairs, int count, bool only_unknown)
{
    iso_dpo *dpo = job->dpo;
    dpo->count = 0;
    for (const int64_t *pair = pairs; pair < pairs + count; pair++) {
        if (only_unknown && set->references[*pair].known)
            continue;
        const int n = dpo->count++;
        dpo->batch[n] = &set->references[*pair];
        for (int side = 0; side < 2; side++) {
            const iso_example example = iso_data_example(set->data, 2 * *pair + side);
            dpo->targets[n][side] = example.targets;
            job->documents[2 * n + side] =
                (iso_document){example.ids, example.is_target, example.length, weights_of(dpo, 2 * n + side)};
        }
    }
}

/* Each pair is scored once, however many epochs and evaluations use it. */
static iso_status score_reference(iso_job *job, const pair_set *set, const int64_t *pairs, int count)
{
    iso_dpo *dpo = job->dpo;
    load_batch(job, set, pairs, count, true);
    if (!dpo->count)
        return ISO_OK;
    iso_step_result result;
    ISO_TRY((dpo->base_is_reference ? iso_trainer_evaluate_base : iso_trainer_evaluate)(
        job->trainer, job->documents, 2 * dpo->count, &result));
    for (int n = 0; n < dpo->count; n++) {
        for (int side = 0; side < 2; side++)
            dpo->batch[n]->log_probs[side] = sum_answer(&result.logprobs, dpo->targets[n][side]);
        dpo->batch[n]->known = true;
    }
    return ISO_OK;
}

static int held_out_batch(const iso_job *job, int64_t done)
{
    return (int)ISO_MIN(job->recipe.trainer.batch_size, job->held_out - done);
}

static iso_status report_progress(const iso_job *job, int64_t done, int64_t total)
{
    if (job->callbacks.evaluate)
        job->callbacks.evaluate(job->callbacks.context, ISO_MIN(done, total), total);
    return iso_job_should_stop(job) ? iso_fail(ISO_STOPPED, "stopped while scoring the reference") : ISO_OK;
}

iso_status iso_dpo_keep_reference(iso_job *job, int64_t first_step)
{
    iso_dpo *dpo = job->dpo;
    if (!dpo || dpo->base_is_reference || dpo->kept)
        return ISO_OK;
    const int64_t last_step = job->last_step ? job->last_step : job->recipe.steps;
    const int64_t used = (last_step - first_step + 1) * job->recipe.trainer.batch_size;
    const int64_t total = ISO_MIN(used, job->order.count) + job->held_out;
    iso_job_notice(job, "scoring the pairs with the starting weights, which are DPO's reference");
    int64_t done = 0;
    for (int64_t step = first_step; step <= last_step && done < job->order.count; step++) {
        const int64_t *pairs;
        const int count = iso_order_batch(&job->order, step, &pairs);
        ISO_TRY(score_reference(job, &dpo->training, pairs, count));
        ISO_TRY(report_progress(job, done += dpo->count, total));
    }
    for (int64_t i = 0; i < job->held_out; i += held_out_batch(job, i)) {
        ISO_TRY(score_reference(job, &dpo->evaluation, dpo->held_out + i, held_out_batch(job, i)));
        ISO_TRY(report_progress(job, done += dpo->count, total));
    }
    dpo->kept = true;
    return ISO_OK;
}

iso_status iso_dpo_step(iso_job *job, iso_run_step *row, iso_step_result *result)
{
    iso_dpo *dpo = job->dpo;
    const int64_t *pairs;
    const int count = iso_order_batch(&job->order, row->step, &pairs);
    ISO_TRY(score_reference(job, &dpo->training, pairs, count));
    load_batch(job, &dpo->training, pairs, count, false);
    dpo->step = (totals){0};
    ISO_TRY(iso_trainer_step(job->trainer, job->documents, 2 * count, row->step, row->learning_rate, result));
    row->loss = dpo->step.loss / count;
    row->rewards = mean_rewards(dpo->step.rewards, count);
    row->paired = true;
    return ISO_OK;
}

iso_status iso_dpo_evaluate(iso_job *job, iso_run_step *row)
{
    iso_dpo *dpo = job->dpo;
    totals sums = {0};
    for (int64_t done = 0; done < job->held_out;) {
        ISO_TRY(iso_job_may_evaluate(job, row->step));
        const int count = held_out_batch(job, done);
        ISO_TRY(score_reference(job, &dpo->evaluation, dpo->held_out + done, count));
        load_batch(job, &dpo->evaluation, dpo->held_out + done, count, false);
        iso_step_result result;
        ISO_TRY(iso_trainer_evaluate(job->trainer, job->documents, 2 * count, &result));
        for (int n = 0; n < count; n++)
            judge(dpo, n, &result.logprobs, &sums, (double[2]){0});
        done += count;
        if (job->callbacks.evaluate)
            job->callbacks.evaluate(job->callbacks.context, done, job->held_out);
    }
    row->eval_loss = sums.loss / (double)job->held_out;
    row->eval_rewards = mean_rewards(sums.rewards, (double)job->held_out);
    return ISO_OK;
}
