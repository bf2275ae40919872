#include "isobit/trainer.h"

#include <stdlib.h>

#include "arith/control.h"
#include "graph/view.h"
#include "models/rope.h"
#include "ops/ops.h"
#include "ops/shaping.h"
#include "train/ahead.h"
#include "train/kept_packs.h"
#include "train/sharing.h"

enum { DEFAULT_GROUPS = 8, MAX_STEP_TOKENS = 1 << 30, MAX_PASS_ROWS = 1 << 20 };

struct iso_trainer {
    iso_model *model;
    iso_trainer_options options;
    iso_buffer rope;
    iso_trained_list trained;
    iso_kept_packs kept;
    iso_sharing sharing; /* unused in a process that is alone */
    iso_pass training, evaluation, base_evaluation;
    iso_tensor *constants, *squares, *clip;
    iso_bins bins;
    ISO_ARRAY(float) digested; /* the log-probs, then the gradients' sums of squares */
};

static void add_update(iso_trainer *t, iso_tensor **gradients)
{
    iso_llama *llama = &t->training.llama;
    iso_graph *g = &llama->plan.graph;
    for (size_t i = 0; i < t->trained.count; i++) {
        iso_trained *entry = &t->trained.items[i];
        const iso_parameter *p = entry->parameter;
        gradients[i] = iso_parameter_gradient(g, llama->values[p - t->model->parameters]);
        if (entry->mask)
            gradients[i] = iso_multiply(
                g, gradients[i], iso_external(g, "mask", ISO_F32, p->rows, p->cols, &entry->mask->data));
        entry->gradient = gradients[i];
        if (t->options.keep_gradients)
            gradients[i]->storage = ISO_KEPT;
    }
    t->constants = iso_input(g, ISO_I32, NULL, 1, sizeof(iso_adamw) / sizeof(int32_t));
    t->squares = iso_squares(g, gradients, (int)t->trained.count);
    t->clip = iso_clip(g, t->squares, (float)t->options.max_grad_norm);
    t->squares->storage = t->clip->storage = ISO_OUTPUT;
    for (size_t i = 0; i < t->trained.count; i++) {
        const iso_trained *entry = &t->trained.items[i];
        iso_tensor *weight = llama->values[entry->parameter - t->model->parameters];
        iso_update_trained(g, &t->trained, entry, weight, entry->gradient, t->clip, t->constants);
        if (t->kept.columns && iso_has_pack(t->model, entry->parameter))
            iso_add_packing(g, entry->parameter, weight);
    }
}

static iso_ranks *ranks_of(const iso_trainer *t)
{
    return t->model->runtime->ranks;
}

/* A rank's passes hold one group at a time, since the groups' gradients travel apart. */
static int most_bins(const iso_trainer *t)
{
    return ranks_of(t) ? ISO_CEIL_DIV(t->options.batch_size, t->options.groups) : t->options.batch_size;
}

/* If one pass always holds the step, the update is in the same dispatch, and gradients take the place of
 * the activations that the backward pass has finished with. */
static bool repeats(const iso_trainer *t)
{
    return t->options.micro_batch < most_bins(t);
}

static iso_status plan_alone(iso_trainer *t)
{
    iso_tensor **gradients = calloc(t->trained.count, sizeof(iso_tensor *));
    if (!gradients)
        return iso_no_memory();
    add_update(t, gradients);
    free(gradients);
    return iso_plan_make(&t->training.llama.plan, t->model->runtime);
}

static iso_status plan_training(iso_trainer *t)
{
    iso_graph *g = &t->training.llama.plan.graph;
    iso_sharing_free(&t->sharing);
    iso_pass_free(&t->training);
    iso_pass_build(&t->training, t->model, &t->options, &t->rope, t->kept.columns, ISO_PASS_TRAINS);
    ISO_TRY(g->status);
    g->repeated = repeats(t) ? g->nodes.count : 0;
    ISO_TRY(ranks_of(t) ? iso_sharing_plan(&t->sharing, &t->training, &t->trained) : plan_alone(t));
    const size_t bytes = t->training.llama.plan.layout.bytes + iso_model_missing_bytes(t->model) +
                         iso_trained_bytes(&t->trained) + iso_kept_pack_bytes(&t->kept) +
                         iso_sharing_bytes(&t->sharing);
    return iso_require_memory(t->model->runtime, bytes,
                              t->model->adapter.rank
                                  ? "try a shorter --seq-len, a lower --lora-rank or a smaller model"
                                  : "try --lora-rank 16, --moments bf16 or a shorter --seq-len");
}

/* Until the run fits, it gives up the kept packs, halves the micro-batch, and then recomputes. None of that
 * changes a bit. */
static iso_status fit_memory(iso_trainer *t)
{
    iso_trainer_options *o = &t->options;
    const int bin_rows = ISO_ROUND_UP(o->seq_len, ISO_BLOCK);
    const iso_tuning *tuning = &t->model->runtime->backend->tuning;
    const int rows = t->model->adapter.rank ? tuning->adapter_pass_rows : tuning->pass_rows;
    const int asked = o->micro_batch ? o->micro_batch : rows / bin_rows;
    o->micro_batch = ISO_MAX(1, ISO_MIN(asked, ISO_MIN(most_bins(t), MAX_PASS_ROWS / bin_rows)));
    /* A rank updates parts of rows, from which it cannot make a pack. */
    if (tuning->keeps_packs && !o->recompute && !ranks_of(t)) {
        ISO_TRY(iso_keep_weight_packs(t->model, &t->kept));
        const iso_status status = plan_training(t);
        if (status != ISO_NO_MEMORY)
            return status;
        iso_free_kept_packs(&t->kept);
    }
    for (;;) {
        const iso_status status = plan_training(t);
        if (status != ISO_NO_MEMORY || (o->micro_batch == 1 && o->recompute))
            return status;
        o->recompute |= o->micro_batch == 1;
        o->micro_batch = ISO_CEIL_DIV(o->micro_batch, 2);
    }
}

static iso_status check_options(const iso_trainer_options *o)
{
    if (o->seq_len < 2 || o->seq_len > MAX_PASS_ROWS || o->batch_size < 1 ||
        (int64_t)o->batch_size * ISO_ROUND_UP(o->seq_len, ISO_BLOCK) > MAX_STEP_TOKENS)
        return iso_fail(
            ISO_INVALID,
            "a batch of %d x %d tokens is out of range: a document has 2 to %d tokens, and a step at most %d",
            o->batch_size, o->seq_len, MAX_PASS_ROWS, MAX_STEP_TOKENS);
    if (o->groups < 0 || o->micro_batch < 0)
        return iso_fail(ISO_INVALID, "the number of groups and the micro-batch cannot be negative");
    if (o->overlap < 0 || o->overlap > ISO_MOST_COPIES)
        return iso_fail(ISO_INVALID, "the overlap is %d, but must be from 0 to %d", o->overlap,
                        ISO_MOST_COPIES);
    if (!(o->beta1 >= 0 && o->beta1 < 1 && o->beta2 >= 0 && o->beta2 < 1 && (float)o->epsilon > 0 &&
          o->weight_decay >= 0 && o->max_grad_norm >= 0))
        return iso_fail(ISO_INVALID, "AdamW needs betas in [0, 1), a positive epsilon, and a weight decay "
                                     "and clipping norm of at least 0");
    return iso_check_distribution(&o->distribution);
}

static iso_status prepare(iso_trainer *t)
{
    iso_model *model = t->model;
    ISO_TRY(check_options(&t->options));
    t->options.groups = t->options.groups ? t->options.groups : DEFAULT_GROUPS;
    t->options.weighed_together = ISO_MAX(1, t->options.weighed_together);
    ISO_TRY(iso_model_thaw(model));
    ISO_TRY(iso_list_trained(model, t->options.moments, &t->trained));
    ISO_TRY(fit_memory(t));
    ISO_TRY(iso_model_load(model));
    ISO_TRY(iso_rope_table(model, t->options.seq_len, &t->rope));
    ISO_TRY(iso_load_trained(&t->trained));
    ISO_TRY(iso_load_kept_packs(&t->kept));
    ISO_TRY(iso_plan_load(&t->training.llama.plan, NULL));
    t->bins.groups_apart = ranks_of(t);
    return ranks_of(t) ? iso_sharing_load(&t->sharing) : ISO_OK;
}

iso_status iso_trainer_open(iso_model *model, const iso_trainer_options *options, iso_trainer **trainer)
{
    ISO_DEFAULT_FLOATS;
    iso_trainer *t = calloc(1, sizeof *t);
    if (!t)
        return iso_no_memory();
    t->model = model;
    t->options = *options;
    const iso_status status = iso_ranks_agree(ranks_of(t), prepare(t));
    if (status)
        iso_trainer_close(t);
    *trainer = status ? NULL : t;
    return status;
}

void iso_trainer_close(iso_trainer *trainer)
{
    if (!trainer)
        return;
    iso_pass_free(&trainer->base_evaluation);
    iso_pass_free(&trainer->evaluation);
    iso_pass_free(&trainer->training);
    iso_sharing_free(&trainer->sharing);
    iso_free_kept_packs(&trainer->kept);
    iso_free_trained(&trainer->trained);
    iso_buffer_free(trainer->model->runtime, &trainer->rope);
    iso_bins_free(&trainer->bins);
    free(trainer->digested.items);
    free(trainer);
}

static iso_status run_documents(iso_trainer *t, iso_pass *pass, iso_part part, const iso_document *documents,
                                int count, int64_t step, iso_step_result *result)
{
    if (count < 1 || count > t->options.batch_size)
        return iso_fail(ISO_INVALID, "a batch has %d documents, but must have 1 to %d", count,
                        t->options.batch_size);
    for (int i = 0; i < count; i++) {
        if (documents[i].length < 1 || documents[i].length > t->options.seq_len)
            return iso_fail(ISO_INVALID, "document %d has %d tokens, but must have 1 to %d", i,
                            documents[i].length, t->options.seq_len);
        ISO_TRY(iso_check_ids(t->model, documents[i].ids, documents[i].length));
    }
    ISO_TRY(iso_refresh_kept_packs(&t->kept));
    ISO_TRY(iso_fill_bins(&t->bins, documents, count, &t->options, step));
    const int64_t targets = t->bins.targets;
    if (!targets)
        return iso_fail(ISO_INVALID,
                        "no token of the batch carries loss, so there is nothing to learn from it");
    if (pass->llama.plan.pause)
        ISO_TRY(iso_score_ahead(t, pass, &t->bins, documents, step));
    ISO_TRY(iso_reserve(&t->digested, (size_t)targets + t->trained.chunks));
    ISO_TRY(ranks_of(t) ? iso_sharing_run(&t->sharing, pass, &t->bins, documents, t->digested.items)
                        : iso_pass_run(pass, part, &t->bins, documents, t->digested.items));
    *result = (iso_step_result){iso_weighted_loss(&t->bins, documents, t->digested.items),
                                0,
                                t->bins.tokens,
                                targets,
                                t->digested.items,
                                .entropies = pass->entropies.items};
    return ISO_OK;
}

/* These two put the gradients' sums of squares after the log-probs. */
static iso_status step_alone(iso_trainer *t, const iso_document *documents, int count, int64_t step,
                             iso_adamw constants, iso_step_result *result)
{
    iso_plan *plan = &t->training.llama.plan;
    *(iso_adamw *)iso_plan_host(plan, t->constants) = constants;
    ISO_TRY(run_documents(t, &t->training, repeats(t) ? ISO_REPEATED_PART : ISO_LAST_PART, documents, count,
                          step, result));
    if (repeats(t))
        ISO_TRY(iso_plan_run(plan, ISO_LAST_PART));
    result->grad_norm = *(const float *)iso_plan_host(plan, t->clip);
    memcpy(t->digested.items + result->targets, iso_plan_host(plan, t->squares),
           t->trained.chunks * sizeof(float));
    return ISO_OK;
}

static iso_status step_with_ranks(iso_trainer *t, const iso_document *documents, int count, int64_t step,
                                  iso_adamw constants, iso_step_result *result)
{
    if (t->options.weigh)
        ISO_TRY(iso_weigh_ahead(t, &t->options, documents, count));
    ISO_TRY(run_documents(t, &t->training, ISO_LAST_PART, documents, count, step, result));
    return iso_sharing_update(&t->sharing, constants, t->digested.items + result->targets,
                              &result->grad_norm);
}

iso_status iso_trainer_step(iso_trainer *trainer, const iso_document *documents, int count, int64_t step,
                            double learning_rate, iso_step_result *result)
{
    ISO_DEFAULT_FLOATS;
    if (step < 1 || !(learning_rate >= 0))
        return iso_fail(ISO_INVALID, "steps count from 1, and the learning rate cannot be negative");
    trainer->model->updates++;
    /* The update packs what it changes, so packs that were up to date stay so. */
    if (trainer->kept.columns)
        trainer->model->packed_updates++;
    const iso_adamw constants = iso_adamw_constants(&trainer->options, step, learning_rate);
    ISO_TRY((ranks_of(trainer) ? step_with_ranks : step_alone)(trainer, documents, count, step, constants,
                                                               result));
    if (!isfinite(result->grad_norm))
        return iso_fail(ISO_DIVERGED,
                        "at step %lld the loss or its gradient is not finite; try a lower learning rate",
                        (long long)step);
    const size_t chunks = trainer->trained.chunks;
    return iso_sha256(trainer->digested.items, (result->targets + chunks) * sizeof(float), result->digest);
}

static iso_status plan_evaluation(iso_trainer *t, iso_pass *pass, iso_pass_kind kind)
{
    iso_pass_build(pass, t->model, &t->options, &t->rope, t->kept.columns, kind);
    iso_status status = iso_plan_make(&pass->llama.plan, t->model->runtime);
    if (!status)
        status = iso_plan_load(&pass->llama.plan, t->options.keep_gradients ? NULL : &t->training.llama.plan);
    if (status)
        iso_pass_free(pass);
    return status;
}

iso_status iso_trainer_evaluate(iso_trainer *trainer, const iso_document *documents, int count,
                                iso_step_result *result)
{
    ISO_DEFAULT_FLOATS;
    if (!trainer->evaluation.bins)
        ISO_TRY(plan_evaluation(trainer, &trainer->evaluation, ISO_PASS_SCORES));
    return run_documents(trainer, &trainer->evaluation, ISO_LAST_PART, documents, count, 0, result);
}

iso_status iso_trainer_evaluate_base(iso_trainer *trainer, const iso_document *documents, int count,
                                     iso_step_result *result)
{
    ISO_DEFAULT_FLOATS;
    ISO_TRY(iso_check_adapter_switch(trainer->model));
    if (!trainer->base_evaluation.bins)
        ISO_TRY(plan_evaluation(trainer, &trainer->base_evaluation, ISO_PASS_SCORES_BASE));
    return run_documents(trainer, &trainer->base_evaluation, ISO_LAST_PART, documents, count, 0, result);
}

/* The caller frees `shadows`. */
static iso_status list_state(const iso_trainer *t, iso_state state, iso_shadow **shadows)
{
    if (state == ISO_STATE_GRADIENTS && !t->options.keep_gradients)
        return iso_fail(ISO_INVALID,
                        "gradients are gone after a step unless the trainer is opened with keep_gradients");
    if (!(*shadows = calloc(t->trained.count, sizeof **shadows)))
        return iso_no_memory();
    for (size_t i = 0; i < t->trained.count; i++) {
        const iso_trained *entry = &t->trained.items[i];
        const int moment = state == ISO_STATE_MOMENT2;
        iso_shadow shadow = {entry->parameter, entry->parameter->values.data, ISO_F32};
        if (state == ISO_STATE_GRADIENTS)
            shadow.data = iso_plan_view(&t->training.llama.plan, entry->gradient).data;
        else if (state != ISO_STATE_WEIGHTS)
            shadow.data = entry->moments[moment].data, shadow.type = t->trained.moment_types[moment];
        (*shadows)[i] = shadow;
    }
    return ISO_OK;
}

iso_status iso_trainer_save(iso_trainer *trainer, iso_state state, const char *path, char sha256[65])
{
    iso_shadow *shadows;
    if (ranks_of(trainer) && ranks_of(trainer)->rank && state == ISO_STATE_WEIGHTS)
        return ISO_OK;
    ISO_TRY(list_state(trainer, state, &shadows));
    const iso_status status =
        ranks_of(trainer) && state != ISO_STATE_WEIGHTS
            ? iso_sharing_write(&trainer->sharing, shadows, path, sha256)
            : iso_write_shadows(trainer->model, shadows, (int)trainer->trained.count, NULL, path, sha256);
    free(shadows);
    return status;
}

iso_status iso_trainer_load(iso_trainer *trainer, iso_state state, const char *path)
{
    iso_shadow *shadows;
    ISO_TRY(list_state(trainer, state, &shadows));
    trainer->model->updates++;
    const iso_status status = ranks_of(trainer) ? iso_sharing_read(&trainer->sharing, shadows, path)
                                                : iso_read_shadows(trainer->model, shadows,
                                                                   (int)trainer->trained.count, NULL, path);
    free(shadows);
    return status;
}
