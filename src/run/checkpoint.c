#include "run/checkpoint.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "run/files.h"
#include "run/team.h"

#define MANIFEST "checkpoint.json"
#define RETIRED_MANIFEST ".removing"
#define NAME_FORMAT "step-%06" PRId64

enum { FORMAT_VERSION = 1, STATE_FILES = 3 };

static const iso_state STATES[STATE_FILES] = {ISO_STATE_WEIGHTS, ISO_STATE_MOMENT1, ISO_STATE_MOMENT2};

static const char *state_file(const json_t *manifest, iso_state state)
{
    if (state == ISO_STATE_WEIGHTS)
        return iso_json_string(manifest, "weights", "");
    return state == ISO_STATE_MOMENT1 ? "moment1.safetensors" : "moment2.safetensors";
}

static iso_status checkpoint_path(char path[PATH_MAX], const char *run, int64_t step)
{
    return iso_path_format(path, "%s/" ISO_CHECKPOINTS "/" NAME_FORMAT, run, step);
}

/* 0 if this is no checkpoint's name. */
static int64_t step_named(const char *name)
{
    const int64_t step = strtoll(name + strcspn(name, "0123456789"), NULL, 10);
    char expected[32];
    snprintf(expected, sizeof expected, NAME_FORMAT, step);
    return strcmp(name, expected) == 0 ? step : 0;
}

static iso_status add_step(void *context, const char *folder, const char *name)
{
    iso_steps *steps = context;
    const int64_t step = step_named(name);
    char path[PATH_MAX];
    ISO_TRY(iso_path_join(path, folder, name));
    if (!step || !iso_folder_has(path, MANIFEST))
        return ISO_OK;
    ISO_TRY(iso_push(steps, step));
    /* Names are in order of step until they gain a digit. */
    size_t place = steps->count - 1;
    for (; place > 0 && steps->items[place - 1] > step; place--)
        steps->items[place] = steps->items[place - 1];
    steps->items[place] = step;
    return ISO_OK;
}

iso_status iso_checkpoint_steps(const char *run, iso_steps *steps)
{
    char folder[PATH_MAX];
    ISO_TRY(iso_path_join(folder, run, ISO_CHECKPOINTS));
    return iso_visit_folder(folder, add_step, steps);
}

/* Files that someone else has put in the folder stay, and the folder with them. */
static iso_status finish_removal(const char *folder)
{
    char path[PATH_MAX];
    json_t *manifest;
    ISO_TRY(iso_path_join(path, folder, RETIRED_MANIFEST));
    if (iso_json_load(path, &manifest) == ISO_OK) {
        const iso_status status = iso_remove_listed(json_object_get(manifest, "files"), folder);
        json_decref(manifest);
        ISO_TRY(status);
    }
    ISO_TRY(iso_remove_file(path));
    rmdir(folder);
    return ISO_OK;
}

/* The folder stops being a checkpoint in one step, so that a kill never leaves half of one. */
static iso_status remove_checkpoint(const char *folder)
{
    char path[PATH_MAX], retired[PATH_MAX];
    ISO_TRY(iso_path_join(path, folder, MANIFEST));
    ISO_TRY(iso_path_join(retired, folder, RETIRED_MANIFEST));
    if (rename(path, retired) != 0 && errno != ENOENT)
        return iso_system_failure("remove", path);
    return finish_removal(folder);
}

static iso_status sweep_entry(void *context, const char *folder, const char *name)
{
    char path[PATH_MAX];
    (void)context;
    ISO_TRY(iso_path_join(path, folder, name));
    return step_named(name) && iso_is_folder(path) ? finish_removal(path) : ISO_OK;
}

iso_status iso_checkpoint_sweep(const char *run)
{
    char folder[PATH_MAX];
    ISO_TRY(iso_path_join(folder, run, ISO_CHECKPOINTS));
    iso_stage_sweep(folder);
    return iso_visit_folder(folder, sweep_entry, NULL);
}

/* Fills the empty folder `stage`, and adds "weights" and "files" to the manifest. */
static iso_status write_state(iso_job *job, const char *stage, json_t *manifest)
{
    iso_train_result saved;
    ISO_TRY(iso_job_save_model(job, stage, ISO_SAVE_F32, &saved));
    if (json_object_update_new(manifest, json_pack("{ss s{ss}}", "weights", saved.weights_file, "files",
                                                   saved.weights_file, saved.sha256)))
        return iso_no_memory();
    json_t *files = json_object_get(manifest, "files");
    for (int i = 1; i < STATE_FILES; i++) {
        char path[PATH_MAX], sha256[ISO_SHA256_HEX];
        ISO_TRY(iso_path_join(path, stage, state_file(manifest, STATES[i])));
        ISO_TRY(iso_team_save(job, STATES[i], path, sha256));
        if (json_object_set_new(files, state_file(manifest, STATES[i]), json_string(sha256)))
            return iso_no_memory();
    }
    return iso_list_folder(files, stage);
}

static iso_status save_manifest(const char *folder, const json_t *manifest)
{
    char path[PATH_MAX];
    ISO_TRY(iso_path_join(path, folder, MANIFEST));
    return iso_json_save(path, manifest);
}

static iso_status write_checkpoint(iso_job *job, const char *stage, const char *folder, json_t *manifest)
{
    ISO_TRY(write_state(job, stage, manifest));
    ISO_TRY(save_manifest(stage, manifest));
    ISO_TRY(remove_checkpoint(folder));
    if (rename(stage, folder) == 0)
        return ISO_OK;
    if (errno != ENOTEMPTY && errno != EEXIST)
        return iso_system_failure("make the folder", folder);
    /* The folder is no checkpoint until its manifest is there. */
    ISO_TRY(iso_move_listed(json_object_get(manifest, "files"), stage, folder));
    return save_manifest(folder, manifest);
}

iso_status iso_checkpoint_save(iso_job *job, const char *run, const iso_run_step *row)
{
    char parent[PATH_MAX], stage[PATH_MAX], folder[PATH_MAX];
    ISO_TRY(iso_path_join(parent, run, ISO_CHECKPOINTS));
    ISO_TRY(checkpoint_path(folder, run, row->step));
    ISO_TRY(iso_stage_open(parent, stage));
    json_t *manifest = json_pack("{si sI ss}", "isobit_checkpoint", FORMAT_VERSION, "step",
                                 (json_int_t)row->step, "digest", row->digest);
    const iso_status status = manifest ? write_checkpoint(job, stage, folder, manifest) : iso_no_memory();
    json_decref(manifest);
    iso_stage_discard(stage);
    if (!status && job->callbacks.save)
        job->callbacks.save(job->callbacks.context, row->step, folder);
    return status;
}

/* Reads the manifest, which the caller frees on failure too, and checks the state's files against it. */
static iso_status open_checkpoint(const char *folder, json_t **manifest)
{
    ISO_TRY(iso_json_load_optional(folder, MANIFEST, manifest));
    if (json_integer_value(json_object_get(*manifest, "isobit_checkpoint")) != FORMAT_VERSION)
        return iso_fail(ISO_UNSUPPORTED, "%s/" MANIFEST " is not in a format that this isobit reads", folder);
    for (int i = 0; i < STATE_FILES; i++)
        ISO_TRY(
            iso_check_listed(json_object_get(*manifest, "files"), folder, state_file(*manifest, STATES[i])));
    return ISO_OK;
}

static iso_status check_step(const char *folder, const json_t *manifest, const iso_log *log, int64_t step)
{
    if (step > (int64_t)log->rows.count)
        return iso_fail(ISO_IO,
                        "%s can be read only up to step %zu; restore it, or remove %s to go on from there",
                        log->path, log->rows.count, folder);
    if (json_integer_value(json_object_get(manifest, "step")) != step ||
        strcmp(iso_json_string(manifest, "digest", ""), log->rows.items[step - 1].digest) != 0)
        return iso_fail(ISO_MISMATCH, "%s does not follow from the log's line for that step", folder);
    return ISO_OK;
}

static iso_status load_state(iso_job *job, const char *folder, const json_t *manifest)
{
    for (int i = 0; i < STATE_FILES; i++) {
        char path[PATH_MAX];
        ISO_TRY(iso_path_join(path, folder, state_file(manifest, STATES[i])));
        ISO_TRY(iso_team_load(job, STATES[i], path));
    }
    return ISO_OK;
}

/* Sets `restored` if the checkpoint is sound. Passing over a damaged one costs time but no bit. */
static iso_status try_checkpoint(iso_job *job, const char *run, const iso_log *log, int64_t step,
                                 int64_t *restored)
{
    char folder[PATH_MAX];
    json_t *manifest;
    ISO_TRY(checkpoint_path(folder, run, step));
    iso_status status = open_checkpoint(folder, &manifest);
    if (!status)
        status = check_step(folder, manifest, log, step);
    if (!status) {
        status = iso_team_keep_reference(job, step + 1);
        if (!status)
            status = load_state(job, folder, manifest);
        *restored = step;
    } else if (status == ISO_MISMATCH || status == ISO_INVALID) {
        iso_job_notice(job, "passing over the checkpoint of step %" PRId64 ": %s", step, iso_error_message());
        status = ISO_OK;
    }
    json_decref(manifest);
    return status;
}

iso_status iso_checkpoint_restore(iso_job *job, const char *run, const iso_log *log, int64_t latest,
                                  int64_t *step)
{
    iso_steps steps = {0};
    iso_status status = iso_checkpoint_steps(run, &steps);
    *step = 0;
    for (size_t i = steps.count; !status && !*step && i-- > 0;)
        if (steps.items[i] <= latest)
            status = try_checkpoint(job, run, log, steps.items[i], step);
    free(steps.items);
    return status;
}

static iso_status compare_state(iso_job *job, const char *folder, const json_t *stored, const char *stage,
                                json_t *replayed)
{
    ISO_TRY(write_state(job, stage, replayed));
    for (int i = 0; i < STATE_FILES; i++) {
        const char *name = state_file(replayed, STATES[i]);
        if (!json_equal(json_object_get(json_object_get(stored, "files"), name),
                        json_object_get(json_object_get(replayed, "files"), name)))
            return iso_fail(ISO_MISMATCH, "%s/%s is not what the replay gives at that step", folder, name);
    }
    return ISO_OK;
}

iso_status iso_checkpoint_compare(iso_job *job, const char *run, int64_t step, const char *scratch)
{
    char folder[PATH_MAX], stage[PATH_MAX];
    ISO_TRY(checkpoint_path(folder, run, step));
    ISO_TRY(iso_stage_open(scratch, stage));
    json_t *stored, *replayed = json_object();
    iso_status status = open_checkpoint(folder, &stored);
    if (!status)
        status = compare_state(job, folder, stored, stage, replayed);
    json_decref(stored);
    json_decref(replayed);
    iso_stage_discard(stage);
    return status;
}

iso_status iso_checkpoint_prune(const char *run, int64_t latest, int keep, int64_t best)
{
    iso_steps steps = {0};
    iso_status status = iso_checkpoint_steps(run, &steps);
    for (size_t i = steps.count; !status && i-- > 0;) {
        const int64_t step = steps.items[i];
        if (step > latest || keep-- > 0 || step == best)
            continue;
        char folder[PATH_MAX];
        status = checkpoint_path(folder, run, step);
        if (!status)
            status = remove_checkpoint(folder);
    }
    free(steps.items);
    return status;
}
