#include "run/record.h"

#include <errno.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "formats/adapter.h"
#include "formats/side_files.h"
#include "formats/template/conversation.h"
#include "run/files.h"

enum { FORMAT_VERSION = 1 };

/* A link's own name stays, since a data file's format goes by it. */
static iso_status absolute_path(const char *path, char absolute[PATH_MAX])
{
    char copy[PATH_MAX], parent[PATH_MAX];
    ISO_TRY(iso_path_format(copy, "%s", path));
    const bool folder = iso_is_folder(path);
    if (!realpath(folder ? path : dirname(copy), folder ? absolute : parent))
        return iso_system_failure("open", path);
    const char *slash = strrchr(path, '/');
    return folder ? ISO_OK : iso_path_join(absolute, parent, slash ? slash + 1 : path);
}

/* The way from the folder `from` to `to`. Both are absolute. */
static iso_status relative_path(const char *from, const char *to, char relative[PATH_MAX])
{
    char start[PATH_MAX], longer[PATH_MAX];
    ISO_TRY(iso_path_join(start, from, ""));
    size_t shared = 0;
    for (size_t i = 0; start[i] && start[i] == to[i]; i++)
        if (start[i] == '/')
            shared = i + 1;
    ISO_TRY(iso_path_format(relative, "%s", to + shared));
    for (const char *slash = start + shared; (slash = strchr(slash, '/')); slash++) {
        ISO_TRY(iso_path_join(longer, "..", relative));
        memcpy(relative, longer, PATH_MAX);
    }
    return ISO_OK;
}

/* Adds `members`, which it takes over, to inputs[name]. */
static iso_status describe(json_t *inputs, const char *name, json_t *members)
{
    json_t *addition = json_pack("{so}", name, members);
    const bool failed = json_object_update_recursive(inputs, addition) != 0;
    json_decref(addition);
    return failed ? iso_no_memory() : ISO_OK;
}

/* JSON cannot hold a path that is not UTF-8. A replay then has to be told where the input is. */
static iso_status describe_path(json_t *inputs, const char *name, const char *key, const char *path)
{
    json_t *string;
    ISO_TRY(iso_json_text(path, &string));
    return describe(inputs, name, json_pack("{so*}", key, string));
}

static iso_status describe_place(json_t *inputs, const char *name, const char *path, const char *folder)
{
    if (!path)
        return ISO_OK;
    char run[PATH_MAX], absolute[PATH_MAX], relative[PATH_MAX];
    ISO_TRY(absolute_path(folder, run));
    ISO_TRY(absolute_path(path, absolute));
    ISO_TRY(relative_path(run, absolute, relative));
    ISO_TRY(describe_path(inputs, name, "path", absolute));
    return describe_path(inputs, name, "path_from_run", relative);
}

static iso_status list_weights(json_t *files, const char *folder)
{
    iso_safetensors *weights;
    ISO_TRY(iso_safetensors_open(folder, &weights));
    iso_status status = ISO_OK;
    const char *path;
    for (size_t i = 0; !status && (path = iso_safetensors_file(weights, i)); i++)
        status = iso_list_file(files, folder, strrchr(path, '/') + 1);
    iso_safetensors_close(weights);
    return status;
}

static json_t *files_of(const json_t *inputs, const char *name)
{
    return json_object_get(json_object_get(inputs, name), "files");
}

static iso_status describe_hub_name(json_t *inputs, const char *key, const char *name, const char *commit)
{
    const char *at = strchr(name, '@');
    ISO_TRY(describe(inputs, key, json_pack("{ss% ss}", "hub", name, strcspn(name, "@"), "commit", commit)));
    return at && strcmp(at + 1, commit) != 0 ? describe(inputs, key, json_pack("{ss}", "revision", at + 1))
                                             : ISO_OK;
}

/* Where a model or an adapter is, and the digest of the file that holds its settings. */
static iso_status describe_location(json_t *inputs, const char *key, const char *name, const iso_location *at,
                                    const char *settings, const char *folder)
{
    if (*at->commit)
        ISO_TRY(describe_hub_name(inputs, key, name, at->commit));
    else
        ISO_TRY(describe_place(inputs, key, at->folder, folder));
    ISO_TRY(describe(inputs, key, json_pack("{s{}}", "files")));
    return iso_list_file(files_of(inputs, key), at->folder, settings);
}

static iso_status describe_model(json_t *inputs, const iso_job *job, const char *folder)
{
    const iso_model_source *source = &job->source;
    ISO_TRY(describe_location(inputs, "model", source->base_name, &source->base, "config.json", folder));
    if (!job->recipe.model.init)
        ISO_TRY(list_weights(files_of(inputs, "model"), source->base.folder));
    if (source->adapter_name) {
        ISO_TRY(describe_location(inputs, "adapter", source->adapter_name, &source->adapter,
                                  ISO_ADAPTER_CONFIG, folder));
        ISO_TRY(iso_list_file(files_of(inputs, "adapter"), source->adapter.folder, ISO_ADAPTER_WEIGHTS));
    }
    ISO_TRY(describe(inputs, "tokenizer", json_pack("{s{}}", "files")));
    for (int i = ISO_FIRST_TEXT_FILE; i < ISO_SIDE_FILES_READ; i++)
        if (iso_folder_has(source->text_folder, iso_side_files[i]))
            ISO_TRY(iso_list_file(files_of(inputs, "tokenizer"), source->text_folder, iso_side_files[i]));
    return ISO_OK;
}

static iso_status describe_data(json_t *inputs, const char *name, const iso_data *data)
{
    if (!data)
        return ISO_OK;
    const iso_data_stats *stats = iso_data_statistics(data);
    return describe(inputs, name,
                    json_pack("{ss sI sI ss}", "sha256", stats->files_sha256, "examples",
                              (json_int_t)stats->examples, "tokens", (json_int_t)stats->tokens,
                              "examples_sha256", stats->examples_sha256));
}

static iso_status describe_inputs(json_t *inputs, const iso_job *job, const char *folder)
{
    const iso_recipe *recipe = &job->recipe;
    ISO_TRY(describe_model(inputs, job, folder));
    ISO_TRY(describe_place(inputs, "data", recipe->data.path, folder));
    ISO_TRY(describe_data(inputs, "data", job->data));
    ISO_TRY(describe_place(inputs, "eval_data", recipe->eval_data, folder));
    ISO_TRY(describe_data(inputs, "eval_data", job->eval_data));
    if (iso_chat_has_template(job->chat))
        ISO_TRY(describe(inputs, "chat_template", iso_chat_settings(job->chat)));
    if (!recipe->data.chat.template_file)
        return ISO_OK;
    char sha256[ISO_SHA256_HEX];
    ISO_TRY(describe_place(inputs, "chat_template", recipe->data.chat.template_file, folder));
    ISO_TRY(iso_sha256_file(recipe->data.chat.template_file, sha256));
    return describe(inputs, "chat_template", json_pack("{ss}", "sha256", sha256));
}

static iso_status keep_unless_failed(json_t **record, iso_status status)
{
    if (status) {
        json_decref(*record);
        *record = NULL;
    }
    return status;
}

iso_status iso_record_make(const iso_job *job, const char *folder, json_t **record)
{
    json_t *recipe;
    *record = NULL;
    ISO_TRY(iso_recipe_to_json(&job->recipe, &recipe));
    *record = json_pack("{si ss si so s{}}", "isobit_run", FORMAT_VERSION, "isobit_version", iso_version(),
                        "arithmetic_version", iso_arithmetic_version(), "recipe", recipe, "inputs");
    if (!*record)
        return iso_no_memory();
    return keep_unless_failed(record, describe_inputs(json_object_get(*record, "inputs"), job, folder));
}

iso_status iso_record_save(const char *folder, const json_t *record)
{
    char path[PATH_MAX];
    ISO_TRY(iso_path_join(path, folder, ISO_RECORD_FILE));
    return iso_json_save(path, record);
}

bool iso_is_record(const json_t *object)
{
    return json_object_get(object, "isobit_run") != NULL;
}

static iso_status check_format(const json_t *record, const char *path)
{
    const json_int_t version = json_integer_value(json_object_get(record, "isobit_run"));
    if (version > FORMAT_VERSION)
        return iso_fail(ISO_UNSUPPORTED, "%s: is in format %lld, and this isobit reads up to %d; upgrade it",
                        path, version, FORMAT_VERSION);
    if (version < 1 || !json_is_object(json_object_get(record, "inputs")) ||
        !json_is_integer(json_object_get(json_object_get(record, "recipe"), "steps")))
        return iso_fail(ISO_INVALID, "%s: is not the record of an isobit run", path);
    return ISO_OK;
}

static iso_status rewrite_recipe(json_t *record, const char *path, iso_settings *settings)
{
    iso_recipe recipe;
    json_t *object;
    ISO_TRY(check_format(record, path));
    ISO_TRY(iso_settings_fill(settings, json_object_get(record, "recipe"), path));
    ISO_TRY(iso_settings_recipe(settings, &recipe));
    ISO_TRY(iso_recipe_to_json(&recipe, &object));
    return json_object_set_new(record, "recipe", object) ? iso_no_memory() : ISO_OK;
}

iso_status iso_record_load(const char *folder, json_t **record)
{
    char path[PATH_MAX];
    *record = NULL;
    ISO_TRY(iso_path_join(path, folder, ISO_RECORD_FILE));
    if (!iso_is_file(path))
        return iso_fail(ISO_INVALID, "%s: has no " ISO_RECORD_FILE "; name the --out folder of a run",
                        folder);
    ISO_TRY(iso_json_load(path, record));
    iso_settings *settings;
    iso_status status = iso_settings_open(&settings);
    if (!status)
        status = rewrite_recipe(*record, path, settings);
    iso_settings_close(settings);
    return keep_unless_failed(record, status);
}

static bool exists(const char *path)
{
    return iso_is_file(path) || iso_is_folder(path);
}

/* An input is where it was, or else it has moved with the run. */
static iso_status find_input(const iso_field *field, const json_t *input, const char *folder,
                             iso_settings *settings)
{
    const char *name = field->info.name, *hub = iso_json_string(input, "hub", NULL);
    const char *path = iso_json_string(input, "path", NULL);
    char place[PATH_MAX];
    if (hub) {
        ISO_TRY(iso_path_format(place, "%s@%s", hub, iso_json_string(input, "commit", "")));
        return iso_settings_set(settings, name, place);
    }
    if (!path)
        return ISO_OK;
    ISO_TRY(iso_path_join(place, folder, iso_json_string(input, "path_from_run", "")));
    if (!exists(path) && !exists(place))
        return iso_fail(ISO_INVALID, "the run's %s was %s, which is not there; say where it is now with --%s",
                        name, path, name);
    return iso_settings_set(settings, name, exists(path) ? path : place);
}

iso_status iso_record_settings(const json_t *record, const char *path, iso_settings *settings)
{
    char copy[PATH_MAX];
    ISO_TRY(check_format(record, path));
    ISO_TRY(iso_path_format(copy, "%s", path));
    const char *folder = dirname(copy), *name;
    json_t *input;
    json_object_foreach (json_object_get(record, "inputs"), name, input) {
        const iso_field *field = iso_find_field(name);
        if (field && field->info.role == ISO_ROLE_INPUT && !iso_settings_get(settings, field))
            ISO_TRY(find_input(field, input, folder, settings));
    }
    return iso_settings_fill(settings, json_object_get(record, "recipe"), path);
}

void iso_record_pins(const json_t *record, iso_hub_pin pins[ISO_PINS])
{
    for (int i = 0; i < ISO_PINS; i++) {
        const json_t *input = json_object_get(json_object_get(record, "inputs"), i ? "adapter" : "model");
        snprintf(pins[i].name, sizeof pins[i].name, "%s@%s", iso_json_string(input, "hub", ""),
                 iso_json_string(input, "revision", "main"));
        snprintf(pins[i].commit, sizeof pins[i].commit, "%s", iso_json_string(input, "commit", ""));
    }
}

bool iso_record_weights(const json_t *record, iso_train_result *weights)
{
    const char *name = iso_json_string(record, "weights", "");
    snprintf(weights->weights_file, sizeof weights->weights_file, "%s", name);
    snprintf(weights->sha256, sizeof weights->sha256, "%s",
             iso_json_string(json_object_get(record, "outputs"), name, ""));
    return *weights->sha256;
}
