#include "isobit/trainer.h"

#include <stdlib.h>

#include "arith/control.h"
#include "graph/view.h"
#include "models/rope.h"
#include "ops/ops.h"
#include "train/ahead.h"

enum { DEFAULT_GROUPS = 8, MAX_STEP_TOKENS = 1 << 30, MAX_PASS_ROWS = 1 << 20 };

typedef struct {
    const iso_parameter *parameter;
    iso_tensor *gradient;
    iso_buffer moments[2];
    /* Ones on the blocks of a B factor and zeros beside them, where its gradient must not count. */
    iso_buffer own_mask;
    const iso_buffer *mask; /* that, an equal one, or NULL if none is needed */
} trained;

struct iso_trainer {
    iso_model *model;
    iso_trainer_options options;
    iso_buffer rope;
    ISO_ARRAY(trained) trained;
    iso_pass training, evaluation, base_evaluation;
    iso_tensor *constants, *squares, *clip;
    iso_bins bins;
    ISO_ARRAY(float) digested; /* the log-probs, then the gradients' sums of squares */
};

static iso_type moment_type(const iso_trainer *t, int moment)
{
    return t->options.moments >= (moment ? ISO_MOMENTS_BF16 : ISO_MOMENTS_BF16_M) ? ISO_BF16 : ISO_F32;
}

static size_t moment_bytes(const iso_trainer *t, const iso_parameter *p, int moment)
{
    return (size_t)p->rows * p->cols * iso_value_bytes(moment_type(t, moment));
}

static size_t mask_bytes(const trained *entry)
{
    return entry->mask == &entry->own_mask ? sizeof(float) * entry->parameter->rows * entry->parameter->cols
                                           : 0;
}

static bool have_same_blocks(const iso_parameter *p, const iso_parameter *q)
{
    bool same = p->rows == q->rows && p->cols == q->cols && p->slice_count == q->slice_count;
    for (int s = 0; same && s < p->slice_count; s++)
        same = p->slices[s].offset == q->slices[s].offset && p->slices[s].shape[0] == q->slices[s].shape[0];
    return same;
}

/* Layers that are adapted alike share their masks. */
static void choose_masks(iso_trainer *t)
{
    for (trained *entry = t->trained.items; entry < t->trained.items + t->trained.count; entry++) {
        if (!(entry->parameter->roles & ISO_FACTOR_B) || iso_is_covered(entry->parameter))
            continue;
        entry->mask = &entry->own_mask;
        for (const trained *other = t->trained.items; other < entry; other++)
            if (other->mask && have_same_blocks(other->parameter, entry->parameter))
                entry->mask = other->mask;
    }
}

static iso_status load_mask(iso_runtime *runtime, trained *entry)
{
    const iso_parameter *p = entry->parameter;
    const size_t bytes = mask_bytes(entry);
    if (!bytes)
        return ISO_OK;
    ISO_TRY(iso_buffer_allocate(runtime, bytes, &entry->own_mask));
    float *mask = calloc(1, bytes);
    if (!mask)
        return iso_no_memory();
    for (const iso_slice *s = p->slices; s < p->slices + p->slice_count; s++)
        for (size_t i = 0; i < iso_slice_count(s); i++)
            mask[iso_slice_place(p, s, i)] = 1;
    const iso_status status = runtime->backend->upload(runtime->backend, entry->own_mask.data, mask, bytes);
    free(mask);
    return status;
}

static void add_update(iso_trainer *t, iso_tensor **gradients)
{
    iso_llama *llama = &t->training.llama;
    iso_graph *g = &llama->plan.graph;
    for (size_t i = 0; i < t->trained.count; i++) {
        trained *entry = &t->trained.items[i];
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
        const trained *entry = &t->trained.items[i];
        const iso_parameter *p = entry->parameter;
        iso_updated update = {llama->values[p - t->model->parameters], entry->gradient,
                              .site = (uint32_t)i + 1, .decays = !(p->roles & (ISO_NORM | ISO_BIAS))};
        update.m = iso_external(g, "m", moment_type(t, 0), p->rows, p->cols, &entry->moments[0].data);
        update.v = iso_external(g, "v", moment_type(t, 1), p->rows, p->cols, &entry->moments[1].data);
        iso_adamw_update(g, update, t->clip, t->constants);
    }
}

/* If one pass always holds the step, the update is in the same dispatch, and gradients take the place of
 * the activations that the backward pass has finished with. */
static bool repeats(const iso_trainer *t)
{
    return t->options.micro_batch < t->options.batch_size;
}

static iso_status plan_training(iso_trainer *t)
{
    iso_graph *g = &t->training.llama.plan.graph;
    iso_pass_free(&t->training);
    iso_pass_build(&t->training, t->model, &t->options, &t->rope, ISO_PASS_TRAINS);
    ISO_TRY(g->status);
    g->repeated = repeats(t) ? g->nodes.count : 0;
    iso_tensor **gradients = calloc(t->trained.count, sizeof(iso_tensor *));
    if (!gradients)
        return iso_no_memory();
    add_update(t, gradients);
    free(gradients);
    ISO_TRY(iso_plan_make(&t->training.llama.plan, t->model->runtime));

    size_t bytes = t->training.llama.plan.layout.bytes + iso_model_missing_bytes(t->model);
    for (const trained *entry = t->trained.items; entry < t->trained.items + t->trained.count; entry++)
        bytes +=
            moment_bytes(t, entry->parameter, 0) + moment_bytes(t, entry->parameter, 1) + mask_bytes(entry);
    return iso_require_memory(t->model->runtime, bytes,
                              t->model->adapter.rank
                                  ? "try a shorter --seq-len, a lower --lora-rank or a smaller model"
                                  : "try --lora-rank 16, --moments bf16 or a shorter --seq-len");
}

/* Halves the micro-batch until the run fits, and then recomputes. Neither changes a bit. */
static iso_status fit_memory(iso_trainer *t)
{
    iso_trainer_options *o = &t->options;
    const int bin_rows = ISO_ROUND_UP(o->seq_len, ISO_BLOCK);
    const iso_backend *backend = t->model->runtime->backend;
    /* Long passes spare the traffic of adding up gradients. An adapter's are small, so on a CPU, which needs
     * no more rows to be busy, passes of half the length are as fast in much less memory. */
    const int rows = backend->pass_rows / (t->model->adapter.rank && backend->host_memory ? 2 : 1);
    const int asked = o->micro_batch ? o->micro_batch : rows / bin_rows;
    o->micro_batch = ISO_MAX(1, ISO_MIN(asked, ISO_MIN(o->batch_size, MAX_PASS_ROWS / bin_rows)));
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
    if (!(o->beta1 >= 0 && o->beta1 < 1 && o->beta2 >= 0 && o->beta2 < 1 && (float)o->epsilon > 0 &&
          o->weight_decay >= 0 && o->max_grad_norm >= 0))
        return iso_fail(ISO_INVALID, "AdamW needs betas in [0, 1), a positive epsilon, and a weight decay "
                                     "and clipping norm of at least 0");
    return ISO_OK;
}

static iso_status prepare(iso_trainer *t)
{
    iso_model *model = t->model;
    ISO_TRY(check_options(&t->options));
    t->options.groups = t->options.groups ? t->options.groups : DEFAULT_GROUPS;
    t->options.weighed_together = ISO_MAX(1, t->options.weighed_together);
    ISO_TRY(iso_model_thaw(model));
    for (int i = 0; i < model->parameter_count; i++)
        if (model->parameters[i].trained)
            ISO_TRY(iso_push(&t->trained, (trained){&model->parameters[i]}));
    choose_masks(t);
    ISO_TRY(fit_memory(t));
    ISO_TRY(iso_model_load(model));
    ISO_TRY(iso_rope_table(model, t->options.seq_len, &t->rope));
    for (trained *entry = t->trained.items; entry < t->trained.items + t->trained.count; entry++) {
        ISO_TRY(load_mask(model->runtime, entry));
        for (int i = 0; i < 2; i++)
            ISO_TRY(iso_buffer_allocate(model->runtime, moment_bytes(t, entry->parameter, i),
                                        &entry->moments[i]));
    }
    return iso_plan_load(&t->training.llama.plan, NULL);
}

iso_status iso_trainer_open(iso_model *model, const iso_trainer_options *options, iso_trainer **trainer)
{
    ISO_DEFAULT_FLOATS;
    iso_trainer *t = calloc(1, sizeof *t);
    if (!t)
        return iso_no_memory();
    t->model = model;
    t->options = *options;
    const iso_status status = prepare(t);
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
    for (trained *entry = trainer->trained.items; entry < trainer->trained.items + trainer->trained.count;
         entry++) {
        iso_buffer_free(trainer->model->runtime, &entry->moments[0]);
        iso_buffer_free(trainer->model->runtime, &entry->moments[1]);
        iso_buffer_free(trainer->model->runtime, &entry->own_mask);
    }
    iso_buffer_free(trainer->model->runtime, &trainer->rope);
    iso_bins_free(&trainer->bins);
    free(trainer->trained.items);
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
    ISO_TRY(iso_fill_bins(&t->bins, documents, count, &t->options, step));
    const int64_t targets = t->bins.targets;
    if (!targets)
        return iso_fail(ISO_INVALID,
                        "no token of the batch carries loss, so there is nothing to learn from it");
    if (pass->llama.plan.pause)
        ISO_TRY(iso_score_ahead(t, pass, &t->bins, documents, step));
    ISO_TRY(iso_reserve(&t->digested, (size_t)targets + t->squares->cols));
    ISO_TRY(iso_pass_run(pass, part, &t->bins, documents, t->digested.items));
    *result = (iso_step_result){iso_weighted_loss(&t->bins, documents, t->digested.items),
                                0,
                                t->bins.tokens,
                                targets,
                                t->digested.items,
                                .entropies = pass->entropies.items};
    return ISO_OK;
}

iso_status iso_trainer_step(iso_trainer *trainer, const iso_document *documents, int count, int64_t step,
                            double learning_rate, iso_step_result *result)
{
    ISO_DEFAULT_FLOATS;
    iso_plan *plan = &trainer->training.llama.plan;
    if (step < 1 || !(learning_rate >= 0))
        return iso_fail(ISO_INVALID, "steps count from 1, and the learning rate cannot be negative");
    trainer->model->updates++;
    *(iso_adamw *)iso_plan_host(plan, trainer->constants) =
        iso_adamw_constants(&trainer->options, step, learning_rate);
    ISO_TRY(run_documents(trainer, &trainer->training, repeats(trainer) ? ISO_REPEATED_PART : ISO_LAST_PART,
                          documents, count, step, result));
    if (repeats(trainer))
        ISO_TRY(iso_plan_run(plan, ISO_LAST_PART));
    result->grad_norm = *(const float *)iso_plan_host(plan, trainer->clip);
    if (!isfinite(result->grad_norm))
        return iso_fail(ISO_DIVERGED,
                        "at step %lld the loss or its gradient is not finite; try a lower learning rate",
                        (long long)step);
    const size_t chunks = trainer->squares->cols;
    memcpy(trainer->digested.items + result->targets, iso_plan_host(plan, trainer->squares),
           chunks * sizeof(float));
    return iso_sha256(trainer->digested.items, (result->targets + chunks) * sizeof(float), result->digest);
}

static iso_status plan_evaluation(iso_trainer *t, iso_pass *pass, iso_pass_kind kind)
{
    iso_pass_build(pass, t->model, &t->options, &t->rope, kind);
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
        const trained *entry = &t->trained.items[i];
        const int moment = state == ISO_STATE_MOMENT2;
        iso_shadow shadow = {entry->parameter, entry->parameter->values.data, ISO_F32};
        if (state == ISO_STATE_GRADIENTS)
            shadow.data = iso_plan_view(&t->training.llama.plan, entry->gradient).data;
        else if (state != ISO_STATE_WEIGHTS)
            shadow.data = entry->moments[moment].data, shadow.type = moment_type(t, moment);
        (*shadows)[i] = shadow;
    }
    return ISO_OK;
}

iso_status iso_trainer_save(iso_trainer *trainer, iso_state state, const char *path, char sha256[65])
{
    iso_shadow *shadows;
    ISO_TRY(list_state(trainer, state, &shadows));
    const iso_stored_type type = shadows->type == ISO_F32 ? ISO_STORED_F32 : ISO_STORED_BF16;
    const iso_status status =
        iso_write_shadows(trainer->model, shadows, (int)trainer->trained.count, type, path, sha256);
    free(shadows);
    return status;
}

iso_status iso_trainer_load(iso_trainer *trainer, iso_state state, const char *path)
{
    iso_shadow *shadows;
    ISO_TRY(list_state(trainer, state, &shadows));
    trainer->model->updates++;
    const iso_status status = iso_read_shadows(trainer->model, shadows, (int)trainer->trained.count, path);
    free(shadows);
    return status;
}
