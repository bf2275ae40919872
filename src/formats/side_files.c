/* The files that go with a model's weights. */
#include "formats/config.h"

#include "base/error.h"
#include "formats/json.h"

const char *const iso_side_files[] = {
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "chat_settings.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    NULL,
};

iso_status iso_copy_tokenizer_files(const char *from, const char *to)
{
    ISO_TRY(iso_make_folders(to));
    for (const char *const *name = iso_side_files + 1; *name; name++) {
        char source[PATH_MAX], target[PATH_MAX];
        ISO_TRY(iso_path_join(source, from, *name));
        ISO_TRY(iso_path_join(target, to, *name));
        ISO_TRY(iso_is_file(source) ? iso_copy_file(source, target) : iso_remove_file(target));
    }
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
