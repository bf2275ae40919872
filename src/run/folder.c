#include "run/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/error.h"
#include "formats/side_files.h"
#include "run/checkpoint.h"
#include "run/files.h"
#include "run/record.h"
#include "run/report.h"

#define LOCK_FILE ".lock"

/* A holder removes the file as it leaves, so a lock counts only while the name still leads to it. */
static bool is_current(int descriptor, const char *path)
{
    struct stat held, named;
    return fstat(descriptor, &held) == 0 && lstat(path, &named) == 0 && held.st_ino == named.st_ino;
}

iso_status iso_folder_lock(iso_folder *folder, const char *path)
{
    char lock[PATH_MAX];
    *folder = (iso_folder){.path = path, .made = !iso_is_folder(path)};
    ISO_TRY(iso_path_join(lock, path, LOCK_FILE));
    ISO_TRY(iso_make_folders(path));
    while (!folder->locked) {
        folder->lock = open(lock, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
        if (folder->lock < 0)
            return iso_fail(ISO_IO, "%s: cannot write there: %s; choose another --out", path,
                            strerror(errno));
        const int error = flock(folder->lock, LOCK_EX | LOCK_NB) ? errno : 0;
        folder->locked = !error && is_current(folder->lock, lock);
        if (!folder->locked)
            close(folder->lock);
        if (error == EWOULDBLOCK)
            return iso_fail(ISO_INVALID,
                            "%s: another run is writing there; wait for it, or choose another --out", path);
        if (error)
            return iso_fail(ISO_IO, "%s: cannot lock: %s; choose another --out", lock, strerror(error));
    }
    return ISO_OK;
}

void iso_folder_release(iso_folder *folder)
{
    char lock[PATH_MAX];
    if (!folder->locked)
        return;
    if (iso_path_join(lock, folder->path, LOCK_FILE) == ISO_OK)
        unlink(lock);
    close(folder->lock);
    if (folder->made)
        rmdir(folder->path);
}

static bool matches(const char *name, const char *const *patterns)
{
    while (*patterns && fnmatch(*patterns, name, 0) != 0)
        patterns++;
    return *patterns != NULL;
}

/* Whether saving a model could write this file, or the file could change how that model loads. */
static bool is_model_file(const char *name)
{
    static const char *const PATTERNS[] = {"model.safetensors*", "model-*.safetensors", "adapter_config.json",
                                           "adapter_model.safetensors", NULL};
    return matches(name, PATTERNS) || matches(name, iso_side_files);
}

static iso_status refuse_stranger(const char *folder, const char *name)
{
    return iso_fail(ISO_INVALID, "%s holds %s, which no isobit run wrote; move it, or choose another --out",
                    folder, name);
}

static iso_status check_stranger(void *record, const char *folder, const char *name)
{
    if (!strcmp(name, ISO_EXTRA_TEMPLATES) && iso_folder_has(folder, ISO_TOOL_TEMPLATE))
        name = ISO_TOOL_TEMPLATE;
    if (is_model_file(name) ? !json_object_get(json_object_get(record, "outputs"), name)
                            : !record && !strcmp(name, ISO_LOG_FILE))
        return refuse_stranger(folder, name);
    return ISO_OK;
}

iso_status iso_folder_check_strangers(const char *folder, const json_t *record)
{
    ISO_TRY(iso_visit_folder(folder, check_stranger, (void *)record));
    iso_steps steps = {0};
    const iso_status status = iso_checkpoint_steps(folder, &steps);
    free(steps.items);
    return !status && !record && steps.count ? refuse_stranger(folder, ISO_CHECKPOINTS) : status;
}

/* `out` is a real path. An input that is not there is left to whatever reads it. */
static iso_status check_input(const char *out, const char *input)
{
    static const char *const PATTERNS[] = {ISO_RECORD_FILE, ISO_LOG_FILE, ISO_CHECKPOINTS "/step-*", NULL};
    char real[PATH_MAX];
    const size_t length = strlen(out);
    if (!input || !realpath(input, real) || strncmp(real, out, length) != 0 || real[length] != '/')
        return ISO_OK;
    const char *inside = real + length + 1;
    if (matches(inside, PATTERNS) || is_model_file(inside))
        return iso_fail(ISO_INVALID, "%s is an input, and a run in %s would replace it; choose another --out",
                        input, out);
    return ISO_OK;
}

static iso_status check_model_entry(void *out, const char *folder, const char *name)
{
    char path[PATH_MAX];
    ISO_TRY(iso_path_join(path, folder, name));
    return check_input(out, path);
}

iso_status iso_folder_check_inputs(const char *folder, const iso_job *job)
{
    char out[PATH_MAX], model[PATH_MAX];
    if (!realpath(folder, out))
        return iso_system_failure("open", folder);
    for (const iso_field *field = iso_fields; field < iso_fields + iso_field_count; field++) {
        if (field->info.role != ISO_ROLE_INPUT)
            continue;
        const char *input = *(const char *const *)((const char *)&job->recipe + field->offset);
        if (input && (input == job->recipe.model_name || input == job->recipe.adapter_name) &&
            realpath(input, model) && !strcmp(model, out))
            return iso_fail(ISO_INVALID,
                            "%s is the input %s, which a run never replaces; choose another --out", folder,
                            field->info.name);
        ISO_TRY(check_input(out, input));
        /* A folder elsewhere may be made of links to the files here. */
        if (input && iso_is_folder(input) && realpath(input, model) && strcmp(model, out) != 0)
            ISO_TRY(iso_visit_folder(input, check_model_entry, out));
    }
    return ISO_OK;
}

iso_status iso_folder_check_room(const char *folder, int64_t values, int size, const char *what)
{
    struct statvfs disk;
    /* Some network file systems give no size. */
    if (statvfs(folder, &disk) != 0 || !disk.f_blocks)
        return ISO_OK;
    const double needed = (double)values * size, room = (double)disk.f_bavail * (double)disk.f_frsize;
    if (needed > room)
        return iso_fail(
            ISO_IO, "%s: %s needs %.0f MB and the disk has %.0f MB free; make room, or choose another --out",
            folder, what, needed / 1e6, room / 1e6);
    return ISO_OK;
}

static iso_status remove_if_incomplete(void *context, const char *folder, const char *name)
{
    static const char *const PATTERNS[] = {ISO_RECORD_FILE ".*.incomplete", ISO_LOG_FILE ".*.incomplete",
                                           NULL};
    char path[PATH_MAX];
    (void)context;
    ISO_TRY(iso_path_join(path, folder, name));
    return matches(name, PATTERNS) ? iso_remove_file(path) : ISO_OK;
}

iso_status iso_folder_sweep(const char *folder)
{
    ISO_TRY(iso_checkpoint_sweep(folder));
    iso_stage_sweep(folder);
    return iso_visit_folder(folder, remove_if_incomplete, NULL);
}

iso_status iso_folder_clear(const char *folder, const json_t *record)
{
    char checkpoints[PATH_MAX], report[PATH_MAX];
    ISO_TRY(iso_remove_listed(json_object_get(record, "outputs"), folder));
    ISO_TRY(iso_checkpoint_prune(folder, INT64_MAX, 0, 0));
    ISO_TRY(iso_path_join(checkpoints, folder, ISO_CHECKPOINTS));
    rmdir(checkpoints);
    ISO_TRY(iso_path_join(report, folder, ISO_REPORT_FILE));
    return iso_is_report(report) ? iso_remove_file(report) : ISO_OK;
}

/* The record lists the files before they arrive and calls the run finished after, so that a kill at any point
 * leaves a folder that --resume and --overwrite understand. */
static iso_status publish(const char *folder, const char *stage, json_t *record,
                          const iso_train_result *result)
{
    json_t *outputs = json_pack("{ss}", result->weights_file, result->sha256);
    json_object_del(record, "weights");
    if (json_object_set_new(record, "outputs", outputs))
        return iso_no_memory();
    ISO_TRY(iso_list_folder(outputs, stage));
    ISO_TRY(iso_record_save(folder, record));
    ISO_TRY(iso_move_listed(outputs, stage, folder));
    if (json_object_set_new(record, "weights", json_string(result->weights_file)))
        return iso_no_memory();
    return iso_record_save(folder, record);
}

iso_status iso_folder_finish(const char *folder, iso_job *job, json_t *record, iso_train_result *result)
{
    char stage[PATH_MAX];
    ISO_TRY(iso_stage_open(folder, stage));
    const iso_status status = iso_job_save_model(job, stage, job->recipe.save_dtype, result);
    if (status) {
        iso_stage_discard(stage);
        return status;
    }
    ISO_TRY(publish(folder, stage, record, result));
    iso_stage_discard(stage);
    return ISO_OK;
}
