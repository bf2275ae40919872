#include "run/job.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/error.h"
#include "base/system.h"
#include "formats/adapter.h"
#include "formats/safetensors.h"
#include "run/dpo.h"
#include "run/schedule.h"
#include "runtime/runtime.h"

/* A new adapter's defaults go into the record, so that they hold whatever a later version prefers. */
static iso_status settle_lora(iso_recipe *recipe)
{
    iso_lora_options *lora = &recipe->model.lora;
    if (recipe->lora_dropout > 0)
        return iso_fail(ISO_UNSUPPORTED, "--lora-dropout above 0 is not implemented; leave it out");
    lora->without_dropout = recipe->lora_dropout == 0;
    const char *stray = lora->alpha != ISO_UNSET ? "lora-alpha"
                        : lora->rslora           ? "use-rslora"
                        : lora->targets          ? "lora-target-modules"
                        : lora->modules_to_save  ? "lora-modules-to-save"
                                                 : NULL;
    if (lora->rank != ISO_UNSET)
        *lora = iso_lora_defaults(*lora);
    else if (stray)
        return iso_fail(ISO_INVALID, "--%s describes a new adapter, which needs --lora-rank", stray);
    return ISO_OK;
}

iso_status iso_job_open(iso_job *job, const iso_settings *settings, const iso_run_callbacks *callbacks)
{
    *job = (iso_job){0};
    if (callbacks)
        job->callbacks = *callbacks;
    iso_recipe *recipe = &job->recipe;
    ISO_TRY(iso_settings_recipe(settings, recipe));
    if (!recipe->model_name || !recipe->data.path)
        return iso_fail(ISO_INVALID, "a run needs --%s", recipe->model_name ? "data" : "model");
    const int64_t batch_size = (int64_t)recipe->trainer.batch_size * recipe->accumulation;
    if ((double)batch_size > iso_find_field("batch-size")->max)
        return iso_fail(ISO_INVALID, "%" PRId64 " examples in an update are too many; lower --batch-size",
                        batch_size);
    recipe->trainer.batch_size = (int)batch_size;
    recipe->model.init_seed = recipe->trainer.seed;
    return settle_lora(recipe);
}

void iso_job_close(iso_job *job)
{
    free(job->documents);
    iso_dpo_close(job->dpo);
    iso_trainer_close(job->trainer);
    iso_order_close(&job->order);
    iso_data_close(job->eval_data);
    iso_data_close(job->data);
    iso_chat_close(job->chat);
    iso_tokenizer_close(job->tokenizer);
    iso_model_close(job->model);
}

static iso_status open_model(iso_job *job, iso_runtime *runtime)
{
    iso_recipe *recipe = &job->recipe;
    iso_model_source *source = &job->source;
    const iso_hub_options hub = {recipe->model.init, job->callbacks.download, job->callbacks.context,
                                 job->pins, ISO_PINS};
    ISO_TRY(iso_hub_resolve_model(recipe->model_name, recipe->adapter_name, &hub, source));
    recipe->model_name = source->base_name;
    recipe->adapter_name = source->adapter_name;
    recipe->model.adapter = source->adapter_name ? source->adapter.folder : NULL;
    recipe->model.hub_name = *source->hub_name ? source->hub_name : NULL;
    ISO_TRY(iso_model_open(runtime, source->base.folder, &recipe->model, &job->model));
    if (iso_folder_has(job->source.text_folder, "tokenizer.json"))
        ISO_TRY(iso_tokenizer_open(job->source.text_folder, &job->tokenizer));
    return iso_chat_open(job->source.text_folder, &recipe->data.chat, &job->chat);
}

static iso_status open_data(iso_job *job)
{
    const iso_recipe *recipe = &job->recipe;
    iso_data_options options = recipe->data;
    options.seq_len = recipe->trainer.seq_len;
    options.vocab_size = iso_model_describe(job->model).vocabulary;
    options.model_folder = job->source.text_folder;
    ISO_TRY(iso_data_open(&options, job->tokenizer, &job->data));
    if (recipe->eval_data)
        options.path = recipe->eval_data;
    if (iso_data_has_valid_split(options.path))
        options.split = ISO_SPLIT_VALID;
    if (recipe->eval_data || (options.split == ISO_SPLIT_VALID && recipe->eval_split == ISO_UNSET))
        ISO_TRY(iso_data_open(&options, job->tokenizer, &job->eval_data));
    return ISO_OK;
}

static int64_t count_examples(const iso_data *data)
{
    const int64_t pairs = iso_data_statistics(data)->pairs;
    return pairs ? pairs : iso_data_count(data);
}

iso_status iso_job_read_inputs(iso_job *job, iso_runtime *runtime)
{
    iso_recipe *recipe = &job->recipe;
    job->runtime = runtime;
    ISO_TRY(open_model(job, runtime));
    const iso_model_info model = iso_model_describe(job->model);
    if (recipe->trainer.seq_len == ISO_UNSET)
        recipe->trainer.seq_len = ISO_MIN(ISO_DEFAULT_SEQ_LEN, model.max_positions);
    recipe->data.threads = runtime->threads;
    ISO_TRY(open_data(job));
    ISO_TRY(iso_dpo_settle(job));
    ISO_TRY(iso_order_open(recipe, count_examples(job->data), &job->order));
    job->held_out = job->eval_data ? count_examples(job->eval_data) : job->order.held_count;
    return iso_settle_schedule(recipe, model.parameters, job->order.count, job->held_out);
}

iso_status iso_job_open_trainer(iso_job *job)
{
    iso_trainer_options options = job->recipe.trainer;
    if (iso_data_statistics(job->data)->pairs)
        ISO_TRY(iso_dpo_open(job, &options));
    job->documents = calloc(options.batch_size, sizeof *job->documents);
    if (!job->documents)
        return iso_no_memory();
    return iso_trainer_open(job->model, &options, &job->trainer);
}

void iso_job_announce(const iso_job *job, int64_t first_step, int64_t last_step)
{
    const iso_recipe *recipe = &job->recipe;
    const iso_run_plan plan = {
        .steps = recipe->steps,
        .first_step = first_step,
        .last_step = last_step,
        .parameters = iso_model_describe(job->model).parameters,
        .adapter_parameters = iso_model_describe(job->model).adapter_parameters,
        .examples = job->order.count,
        .held_out = job->held_out,
        .data = iso_data_statistics(job->data),
        .steps_per_epoch = ISO_CEIL_DIV(job->order.count, recipe->trainer.batch_size),
        .batch_size = recipe->trainer.batch_size,
        .seq_len = recipe->trainer.seq_len,
        .learning_rate = recipe->learning_rate,
    };
    if (job->callbacks.start)
        job->callbacks.start(job->callbacks.context, &plan);
}

void iso_job_notice(const iso_job *job, const char *format, ...)
{
    char text[2 * PATH_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (job->callbacks.notice)
        job->callbacks.notice(job->callbacks.context, text);
}

bool iso_job_should_stop(const iso_job *job)
{
    bool stop = job->stopping || (job->callbacks.stop && job->callbacks.stop(job->callbacks.context));
    /* Ranks that cannot be reached fail the next piece of work, with a message. */
    if (job->together && iso_ranks_merge(job->runtime->ranks, &stop, sizeof stop))
        return false;
    return stop;
}

static iso_document document_at(const iso_data *data, int64_t index)
{
    const iso_example example = iso_data_example(data, index);
    return (iso_document){example.ids, example.is_target, example.length};
}

static iso_status step_on_documents(iso_job *job, iso_run_step *row, iso_step_result *result)
{
    const int64_t *examples;
    const int count = iso_order_batch(&job->order, row->step, &examples);
    for (int i = 0; i < count; i++)
        job->documents[i] = document_at(job->data, examples[i]);
    ISO_TRY(iso_trainer_step(job->trainer, job->documents, count, row->step, row->learning_rate, result));
    row->loss = result->loss;
    return ISO_OK;
}

iso_status iso_job_step(iso_job *job, int64_t step, iso_run_step *row)
{
    ISO_TRY(iso_dpo_keep_reference(job, step));
    const double start = iso_seconds();
    *row = (iso_run_step){.step = step, .learning_rate = iso_learning_rate(&job->recipe, step)};
    iso_step_result result;
    ISO_TRY((job->dpo ? iso_dpo_step : step_on_documents)(job, row, &result));
    row->grad_norm = result.grad_norm;
    row->tokens = result.tokens;
    row->targets = result.targets;
    row->seconds = iso_seconds() - start;
    memcpy(row->digest, result.digest, sizeof row->digest);
    return ISO_OK;
}

bool iso_job_evaluates(const iso_job *job, int64_t step)
{
    const int every = job->recipe.eval_every;
    return job->held_out && (step == job->recipe.steps || (every && step % every == 0));
}

int64_t iso_job_held_out(const iso_job *job, int64_t index)
{
    return job->eval_data ? index : job->order.examples[job->order.count + index];
}

iso_status iso_job_may_evaluate(const iso_job *job, int64_t step)
{
    return iso_job_should_stop(job)
               ? iso_fail(ISO_STOPPED, "stopped in the evaluation after step %" PRId64, step)
               : ISO_OK;
}

static iso_status evaluate_documents(iso_job *job, iso_run_step *row)
{
    const iso_data *data = job->eval_data ? job->eval_data : job->data;
    double sum = 0;
    int64_t targets = 0;
    for (int64_t done = 0; done < job->held_out;) {
        ISO_TRY(iso_job_may_evaluate(job, row->step));
        int count = 0;
        while (count < job->recipe.trainer.batch_size && done < job->held_out)
            job->documents[count++] = document_at(data, iso_job_held_out(job, done++));
        iso_step_result result;
        ISO_TRY(iso_trainer_evaluate(job->trainer, job->documents, count, &result));
        for (int64_t i = 0; i < result.targets; i++)
            sum -= result.logprobs[i];
        targets += result.targets;
        if (job->callbacks.evaluate)
            job->callbacks.evaluate(job->callbacks.context, done, job->held_out);
    }
    row->eval_loss = sum / (double)targets;
    return ISO_OK;
}

iso_status iso_job_evaluate(iso_job *job, iso_run_step *row)
{
    ISO_TRY((job->dpo ? iso_dpo_evaluate : evaluate_documents)(job, row));
    if (!isfinite(row->eval_loss))
        return iso_fail(ISO_DIVERGED, "the held-out loss after step %" PRId64 " is not finite", row->step);
    row->evaluated = true;
    return ISO_OK;
}

iso_status iso_job_save_model(iso_job *job, const char *folder, iso_save_dtype dtype, iso_train_result *saved)
{
    ISO_TRY(iso_model_save(job->model, folder, dtype, saved->sha256));
    snprintf(saved->weights_file, sizeof saved->weights_file, "%s",
             iso_folder_has(folder, ISO_WEIGHTS_FILE) ? ISO_WEIGHTS_FILE : ISO_ADAPTER_WEIGHTS);
    return iso_chat_save(job->chat, folder);
}
