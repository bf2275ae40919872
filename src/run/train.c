/* A run from start to finish. */
#include <inttypes.h>

#include "arith/control.h"
#include "base/error.h"
#include "base/system.h"
#include "run/checkpoint.h"
#include "run/files.h"
#include "run/folder.h"
#include "run/record.h"
#include "run/team.h"
#include "runtime/runtime.h"

typedef struct {
    iso_job job;
    iso_folder folder;
    json_t *earlier; /* the record that was in the folder, or NULL */
    json_t *record;
    iso_log log;
    int64_t saved_step; /* of the latest checkpoint, or 0 */
    double saved_time;
} training;

/* All that can be refused without reading the inputs, which may take minutes. */
static iso_status claim_folder(training *run)
{
    const iso_recipe *recipe = &run->job.recipe;
    if (!recipe->out)
        return iso_fail(ISO_INVALID, "a run needs --out");
    ISO_TRY(iso_folder_lock(&run->folder, recipe->out));
    ISO_TRY(iso_folder_check_inputs(recipe->out, &run->job));
    if (iso_folder_has(recipe->out, ISO_RECORD_FILE)) {
        ISO_TRY(iso_record_load(recipe->out, &run->earlier));
        if (!recipe->resume && !recipe->overwrite)
            return iso_fail(ISO_INVALID,
                            "%s holds a run already; go on with --resume, replace it with --overwrite, or "
                            "choose another --out",
                            recipe->out);
    }
    return iso_folder_check_strangers(recipe->out, run->earlier);
}

static iso_status save_checkpoint(training *run)
{
    const iso_recipe *recipe = &run->job.recipe;
    const iso_run_step *row = &run->log.rows.items[run->log.rows.count - 1];
    if (row->step != run->saved_step) {
        ISO_TRY(iso_log_sync(&run->log));
        ISO_TRY(iso_checkpoint_save(&run->job, recipe->out, row));
        run->saved_step = row->step;
        run->saved_time = iso_seconds();
    }
    return iso_checkpoint_prune(recipe->out, row->step, recipe->keep_checkpoints, iso_log_best(&run->log));
}

static bool checkpoint_is_due(const training *run, const iso_run_step *row)
{
    const iso_recipe *recipe = &run->job.recipe;
    if (row->step == recipe->steps)
        return false;
    if (recipe->save_minutes && iso_seconds() - run->saved_time >= 60 * recipe->save_minutes)
        return true;
    return recipe->save_every &&
           (row->step % recipe->save_every == 0 || (row->evaluated && iso_log_best(&run->log) == row->step));
}

/* A step is logged even if its evaluation is cut short, since its update has been applied. */
static iso_status take_step(training *run, int64_t step)
{
    iso_job *job = &run->job;
    iso_run_step row;
    ISO_TRY(iso_team_step(job, step, &row));
    const iso_status evaluation = iso_job_evaluates(job, step) ? iso_team_evaluate(job, &row) : ISO_OK;
    ISO_TRY(iso_log_append(&run->log, &row));
    if (job->callbacks.step)
        job->callbacks.step(job->callbacks.context, &row);
    ISO_TRY(evaluation);
    return checkpoint_is_due(run, &row) ? save_checkpoint(run) : ISO_OK;
}

static iso_status take_steps(training *run)
{
    iso_job *job = &run->job;
    const int64_t done = (int64_t)run->log.rows.count;
    iso_job_announce(job, done + 1, job->recipe.steps);
    if (done && iso_job_evaluates(job, done) && !run->log.rows.items[done - 1].evaluated) {
        ISO_TRY(iso_team_evaluate(job, &run->log.rows.items[done - 1]));
        ISO_TRY(iso_log_restart(&run->log, job->recipe.out, done));
    }
    for (int64_t step = done + 1; step <= job->recipe.steps; step++)
        ISO_TRY(iso_job_should_stop(job) ? ISO_STOPPED : take_step(run, step));
    return iso_log_sync(&run->log);
}

static iso_status explain_ending(training *run, iso_status status)
{
    const size_t done = run->log.rows.count;
    if (status == ISO_STOPPED) {
        if (done)
            ISO_TRY(save_checkpoint(run));
        return iso_fail(status, "stopped after step %zu of %d; run the same command with --resume to go on",
                        done, run->job.recipe.steps);
    }
    if (status != ISO_DIVERGED)
        return status;
    iso_set_error("%s; the run ends after step %zu, so try a lower --lr or a warm-up", iso_error_message(),
                  done);
    if (run->saved_step)
        iso_set_error("%s (the checkpoint of step %" PRId64 " is intact)", iso_error_message(),
                      run->saved_step);
    return status;
}

/* A power cut can leave rubbish after the latest checkpoint's line. Those steps are taken again anyway. */
static iso_status read_earlier_log(training *run)
{
    const iso_status status = iso_log_read(&run->log, run->job.recipe.out);
    if (status != ISO_INVALID)
        return status;
    iso_job_notice(&run->job, "%s", iso_error_message());
    return ISO_OK;
}

/* Sets `finished` if there is nothing left to do. */
static iso_status check_resumable(training *run, iso_train_result *result, bool *finished)
{
    const char *out = run->job.recipe.out;
    const iso_status status = iso_record_require_same(run->earlier, run->record);
    if (status)
        return iso_fail(status, "cannot resume %s, as it would become another run; %s", out,
                        iso_error_message());
    *finished = iso_record_weights(run->earlier, result) && iso_folder_has(out, result->weights_file);
    if (!*finished)
        return read_earlier_log(run);
    ISO_TRY(iso_check_listed(json_object_get(run->earlier, "outputs"), out, result->weights_file));
    iso_job_notice(&run->job, "%s is finished already", out);
    return ISO_OK;
}

/* A full disk would otherwise show only when the work is done. Replacing a run makes room of its own. */
static iso_status check_room(const training *run)
{
    const iso_recipe *recipe = &run->job.recipe;
    if (run->earlier && recipe->overwrite)
        return ISO_OK;
    const iso_model_info model = iso_model_describe(run->job.model);
    const int64_t values = model.adapter_parameters ? model.adapter_parameters : model.parameters;
    ISO_TRY(
        iso_folder_check_room(recipe->out, values, recipe->save_dtype == ISO_SAVE_F32 ? 4 : 2, "the result"));
    const int moment_bytes[] = {[ISO_MOMENTS_F32] = 8, [ISO_MOMENTS_BF16_M] = 6, [ISO_MOMENTS_BF16] = 4};
    if (iso_folder_check_room(recipe->out, values, 4 + moment_bytes[recipe->trainer.moments], "a checkpoint"))
        iso_job_notice(&run->job, "%s", iso_error_message());
    return ISO_OK;
}

/* The first change to the folder. An earlier run outlives every failure before this point. */
static iso_status prepare_folder(training *run, bool resuming)
{
    const char *out = run->job.recipe.out;
    ISO_TRY(iso_folder_sweep(out));
    if (resuming) {
        ISO_TRY(iso_checkpoint_restore(&run->job, out, &run->log, run->job.recipe.steps, &run->saved_step));
        if (!run->saved_step)
            iso_job_notice(&run->job, "%s has no checkpoint to go on from, so the run starts again", out);
        ISO_TRY(iso_remove_listed(json_object_get(run->earlier, "outputs"), out));
    } else if (run->earlier) {
        ISO_TRY(iso_folder_clear(out, run->earlier));
    }
    ISO_TRY(iso_record_save(out, run->record));
    run->saved_time = iso_seconds();
    return iso_log_restart(&run->log, out, run->saved_step);
}

static iso_status train(training *run, iso_train_result *result)
{
    iso_job *job = &run->job;
    ISO_TRY(claim_folder(run));
    const bool resuming = run->earlier && job->recipe.resume;
    if (resuming)
        iso_record_pins(run->earlier, job->pins);
    ISO_TRY(iso_team_read_inputs(job, &run->record));
    ISO_TRY(iso_folder_check_inputs(job->recipe.out, job)); /* an adapter may have led to its base */

    bool finished = false;
    if (resuming)
        ISO_TRY(check_resumable(run, result, &finished));
    if (finished)
        return iso_folder_sweep(job->recipe.out);
    ISO_TRY(iso_team_open_trainer(job));
    ISO_TRY(check_room(run));
    if (run->earlier && !resuming && iso_job_should_stop(job))
        return iso_fail(ISO_STOPPED, "stopped before the run in %s was replaced", job->recipe.out);
    ISO_TRY(prepare_folder(run, resuming));
    const iso_status status = take_steps(run);
    return explain_ending(run,
                          status ? status : iso_folder_finish(job->recipe.out, job, run->record, result));
}

iso_status iso_train(iso_runtime *runtime, const iso_settings *settings, const iso_run_callbacks *callbacks,
                     iso_train_result *result)
{
    ISO_DEFAULT_FLOATS;
    training run = {0};
    iso_status status = iso_ranks_agree(runtime->ranks, iso_job_open(&run.job, settings, callbacks));
    run.job.runtime = runtime;
    if (iso_runtime_rank(runtime)) {
        status = !status ? iso_team_follow(&run.job) : runtime->ranks->failed_together ? ISO_OK : status;
    } else if (!status) {
        status = train(&run, result);
        iso_team_dismiss(&run.job);
    }
    iso_log_close(&run.log);
    json_decref(run.record);
    json_decref(run.earlier);
    iso_job_close(&run.job);
    iso_folder_release(&run.folder);
    return status;
}
