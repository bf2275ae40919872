/* Replaying a run against its log, its checkpoints and its weights. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "arith/control.h"
#include "base/error.h"
#include "run/checkpoint.h"
#include "run/files.h"
#include "run/stored.h"
#include "runtime/runtime.h"

typedef struct {
    iso_stored_run stored;
    iso_verify_result *result;
    json_t *now; /* the record that the inputs give today */
    iso_steps checkpoints;
    iso_settings *settings;
    iso_job job;
    char scratch[PATH_MAX]; /* empty until it is made */
} replay;

static iso_status check_replayable(const iso_stored_run *run)
{
    const json_int_t arithmetic = json_integer_value(json_object_get(run->record, "arithmetic_version"));
    if (arithmetic != iso_arithmetic_version())
        return iso_fail(ISO_UNSUPPORTED,
                        "%s has arithmetic version %lld and this isobit has %d; use isobit %s", run->folder,
                        arithmetic, iso_arithmetic_version(),
                        iso_json_string(run->record, "isobit_version", "of that time"));
    if (run->finished ? run->logged_steps != run->steps : run->logged_steps > run->steps)
        return iso_fail(ISO_MISMATCH, "%s has %" PRId64 " steps, but the run has %" PRId64, run->log.path,
                        run->logged_steps, run->steps);
    if (!run->finished && !run->logged_steps)
        return iso_fail(ISO_INVALID, "%s has no steps to verify yet", run->folder);
    return ISO_OK;
}

static iso_status gather_settings(replay *run, const iso_settings *given)
{
    ISO_TRY(iso_settings_open(&run->settings));
    for (const iso_field *field = iso_fields; given && field < iso_fields + iso_field_count; field++) {
        const char *text = iso_settings_get(given, field);
        if (text && field->info.role != ISO_ROLE_INPUT && field->info.role != ISO_ROLE_MEMORY)
            return iso_fail(ISO_INVALID, "a replay takes %s from the run's record", field->info.name);
        if (text)
            ISO_TRY(iso_settings_set(run->settings, field->info.name, text));
    }
    char path[PATH_MAX];
    ISO_TRY(iso_path_join(path, run->stored.folder, ISO_RECORD_FILE));
    return iso_record_settings(run->stored.record, path, run->settings);
}

static iso_status check_inputs(replay *run, iso_runtime *runtime)
{
    ISO_TRY(iso_job_read_inputs(&run->job, runtime));
    ISO_TRY(iso_record_make(&run->job, run->stored.folder, &run->now));
    const iso_status status = iso_record_require_same(run->stored.record, run->now);
    return status
               ? iso_fail(status, "an input of %s has changed; %s", run->stored.folder, iso_error_message())
               : ISO_OK;
}

/* People edit a saved model's settings and move its weights away, so only changed weights are a failure. */
static iso_status check_outputs(const replay *run)
{
    json_t *outputs = json_object_get(run->stored.record, "outputs"), *digest;
    const char *weights = iso_json_string(run->stored.record, "weights", NULL), *name;
    json_object_foreach (weights ? outputs : NULL, name, digest) {
        const iso_status status = iso_check_listed(outputs, run->stored.folder, name);
        if (status && !strcmp(name, weights) && iso_folder_has(run->stored.folder, name))
            return status;
        if (status)
            iso_job_notice(&run->job, "%s", iso_error_message());
    }
    return ISO_OK;
}

static iso_status make_scratch(replay *run)
{
    if (*run->scratch)
        return ISO_OK;
    const char *parent = getenv("TMPDIR");
    char path[PATH_MAX];
    ISO_TRY(iso_path_join(path, parent && *parent ? parent : "/tmp", "isobit-verify-XXXXXX"));
    if (!mkdtemp(path))
        return iso_fail(ISO_IO, "%s: cannot make the folder: %s; set TMPDIR", path, strerror(errno));
    memcpy(run->scratch, path, sizeof path);
    return ISO_OK;
}

static iso_status replay_step(replay *run, int64_t step)
{
    iso_job *job = &run->job;
    const iso_run_step *logged = &run->stored.log.rows.items[step - 1];
    iso_run_step row;
    const iso_status status = iso_job_step(job, step, &row);
    if (status == ISO_DIVERGED)
        return iso_fail(ISO_MISMATCH, "step %" PRId64 " differs; in the replay, %s", step,
                        iso_error_message());
    ISO_TRY(status);
    /* An unfinished run may have been stopped in its last evaluation. */
    const bool cut_short = step == run->result->logged_steps && !run->stored.finished;
    if (logged->evaluated != iso_job_evaluates(job, step) && (logged->evaluated || !cut_short))
        return iso_fail(ISO_MISMATCH, "step %" PRId64 " differs: the log %s eval_loss, and the replay %s",
                        step, logged->evaluated ? "has" : "lacks", logged->evaluated ? "lacks it" : "has it");
    if (logged->evaluated)
        ISO_TRY(iso_job_evaluate(job, &row));
    char text[ISO_ROW_TEXT];
    if (iso_rows_differ(logged, &row, text))
        return iso_fail(ISO_MISMATCH, "step %" PRId64 " differs; the log against the replay: %s", step, text);
    if (job->callbacks.step)
        job->callbacks.step(job->callbacks.context, &row);
    return ISO_OK;
}

static iso_status replay_steps(replay *run, int64_t last)
{
    iso_verify_result *result = run->result;
    size_t next = 0;
    iso_job_announce(&run->job, result->first_step, last);
    for (int64_t step = result->first_step; step <= last; step++) {
        if (iso_job_should_stop(&run->job))
            return iso_fail(ISO_STOPPED, "stopped before step %" PRId64, step);
        ISO_TRY(replay_step(run, step));
        result->last_step = step;
        while (next < run->checkpoints.count && run->checkpoints.items[next] < step)
            next++;
        if (next < run->checkpoints.count && run->checkpoints.items[next] == step) {
            ISO_TRY(make_scratch(run));
            ISO_TRY(iso_checkpoint_compare(&run->job, run->stored.folder, step, run->scratch));
            result->checkpoints++;
        }
    }
    return ISO_OK;
}

static iso_status replay_weights(replay *run)
{
    const iso_train_result *stored = &run->stored.weights;
    iso_train_result replayed;
    if (run->result->last_step < run->result->steps || !run->stored.finished)
        return ISO_OK;
    ISO_TRY(make_scratch(run));
    ISO_TRY(iso_job_save_model(&run->job, run->scratch, run->job.recipe.save_dtype, &replayed));
    if (strcmp(stored->sha256, replayed.sha256) != 0)
        return iso_fail(ISO_MISMATCH, "the final weights differ: the run has %s, and the replay gives %s",
                        stored->sha256, replayed.sha256);
    run->result->weights = iso_folder_has(run->stored.folder, stored->weights_file);
    return ISO_OK;
}

static iso_status verify(replay *run, iso_runtime *runtime, const iso_verify_options *options,
                         const iso_run_callbacks *callbacks)
{
    if (runtime->ranks)
        return iso_fail(ISO_UNSUPPORTED, "a replay runs in one process; open its runtime without join_ranks");
    run->result->steps = run->stored.steps;
    run->result->logged_steps = run->stored.logged_steps;
    ISO_TRY(check_replayable(&run->stored));
    ISO_TRY(iso_checkpoint_steps(run->stored.folder, &run->checkpoints));
    const int64_t logged = run->result->logged_steps, last = options->to ? options->to : logged;
    if (options->from < 0 || options->from > last || last > logged)
        return iso_fail(ISO_INVALID,
                        "--from and --to must be in order, and within the log's %" PRId64 " steps", logged);
    ISO_TRY(gather_settings(run, options->settings));
    ISO_TRY(iso_job_open(&run->job, run->settings, callbacks));
    run->job.last_step = last;
    iso_record_pins(run->stored.record, run->job.pins);
    ISO_TRY(check_inputs(run, runtime));
    ISO_TRY(check_outputs(run));
    ISO_TRY(iso_job_open_trainer(&run->job));
    ISO_TRY(iso_checkpoint_restore(&run->job, run->stored.folder, &run->stored.log, options->from - 1,
                                   &run->result->last_step));
    run->result->first_step = run->result->last_step + 1;
    ISO_TRY(replay_steps(run, last));
    return replay_weights(run);
}

iso_status iso_verify(iso_runtime *runtime, const char *folder, const iso_verify_options *options,
                      const iso_run_callbacks *callbacks, iso_verify_result *result)
{
    ISO_DEFAULT_FLOATS;
    *result = (iso_verify_result){.first_step = 1};
    replay run = {.result = result};
    iso_status status = iso_stored_run_open(&run.stored, folder);
    if (!status)
        status = verify(&run, runtime, options, callbacks);
    if (*run.scratch)
        iso_stage_discard(run.scratch);
    iso_job_close(&run.job);
    iso_settings_close(run.settings);
    free(run.checkpoints.items);
    json_decref(run.now);
    iso_stored_run_close(&run.stored);
    return status;
}
