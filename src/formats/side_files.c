#include "formats/side_files.h"

#include "base/error.h"
#include "base/output.h"
#include "formats/json.h"

const char *const iso_side_files[] = {
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_settings.json",
    ISO_TOOL_TEMPLATE,
    "added_tokens.json",
    "chat_template.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    NULL,
};

static iso_status copy_side_file(const char *from, const char *to, const char *name)
{
    char source[PATH_MAX], target[PATH_MAX];
    ISO_TRY(iso_path_join(source, from, name));
    ISO_TRY(iso_path_join(target, to, name));
    ISO_TRY(iso_make_parents(target));
    return iso_copy_file(source, target);
}

iso_status iso_copy_tokenizer_files(const char *from, const char *to)
{
    ISO_TRY(iso_make_folders(to));
    for (const char *const *name = iso_side_files + 1; *name; name++)
        ISO_TRY(iso_folder_has(from, *name) ? copy_side_file(from, to, *name) : iso_remove_inside(to, *name));
    return ISO_OK;
}

static iso_status save_config(json_t *config, const char *to, iso_stored_type saved, bool tied)
{
    static const char *const names[] = {
        [ISO_STORED_F32] = "float32", [ISO_STORED_F16] = "float16", [ISO_STORED_BF16] = "bfloat16"};
    json_object_del(config, "quantization_config");
    json_object_del(config, "_name_or_path");
    /* transformers 5 reads "dtype", and earlier versions "torch_dtype". */
    if (json_object_update_new(config, json_pack("{ss ss sb}", "dtype", names[saved], "torch_dtype",
                                                 names[saved], "tie_word_embeddings", tied)))
        return iso_no_memory();
    char path[PATH_MAX];
    ISO_TRY(iso_path_join(path, to, "config.json"));
    return iso_json_save(path, config);
}

iso_status iso_copy_side_files(const char *from, const char *to, iso_stored_type saved, bool tied)
{
    char path[PATH_MAX];
    json_t *config;
    ISO_TRY(iso_path_join(path, from, "config.json"));
    ISO_TRY(iso_json_load(path, &config));
    iso_status status = iso_copy_tokenizer_files(from, to);
    if (!status)
        status = save_config(config, to, saved, tied);
    json_decref(config);
    return status;
}
