#include "formats/adapter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <math.h>
#include <pcre2.h>
#include <stdlib.h>

#include "base/array.h"
#include "base/file.h"
#include "formats/json.h"

#define ALL_LINEAR "all-linear"

static const char *const LAYER_PROJECTIONS[] = {"q_proj",    "k_proj",  "v_proj",   "o_proj",
                                                "gate_proj", "up_proj", "down_proj"};

static bool is_text(const json_t *value, const char *text)
{
    return json_is_string(value) && !strcmp(json_string_value(value), text);
}

static bool is_off(const json_t *value)
{
    return json_is_null(value) || json_is_false(value) || (json_is_array(value) && !json_array_size(value)) ||
           (json_is_object(value) && !json_object_size(value));
}

static bool is_list_of(const json_t *value, json_type type)
{
    for (size_t i = 0; i < json_array_size(value); i++)
        if (json_typeof(json_array_get(value, i)) != type)
            return false;
    return json_is_array(value);
}

static bool is_one_of(const char *key, const char *const *keys)
{
    while (*keys && strcmp(key, *keys) != 0)
        keys++;
    return *keys != NULL;
}

static bool is_implemented(const char *key, const json_t *value)
{
    /* These change no result, or only beside a setting that is refused. */
    static const char *const INERT[] = {"peft_version",
                                        "auto_mapping",
                                        "inference_mode",
                                        "runtime_config",
                                        "megatron_core",
                                        "qalora_group_size",
                                        NULL};
    if (is_off(value) || is_one_of(key, INERT))
        return true;
    if (is_one_of(key, (const char *[]){"r", "lora_alpha", "lora_dropout", NULL}))
        return json_is_number(value);
    if (is_one_of(key, (const char *[]){"base_model_name_or_path", "revision", NULL}))
        return json_is_string(value);
    if (is_one_of(key, (const char *[]){"target_modules", "exclude_modules", NULL}))
        return json_is_string(value) || is_list_of(value, JSON_STRING);
    if (!strcmp(key, "modules_to_save"))
        return is_list_of(value, JSON_STRING);
    if (!strcmp(key, "layers_to_transform"))
        return json_is_integer(value) || is_list_of(value, JSON_INTEGER);
    if (!strcmp(key, "layers_pattern"))
        return is_text(json_array_size(value) == 1 ? json_array_get(value, 0) : value, "layers");
    /* PiSSA, OLoRA and their like start by changing the base's weights. */
    if (!strcmp(key, "init_lora_weights"))
        return json_is_true(value) || is_text(value, "gaussian") || is_text(value, "eva") ||
               is_text(value, "orthogonal");
    return !strcmp(key, "use_rslora")   ? json_is_true(value)
           : !strcmp(key, "eva_config") ? json_is_object(value)
           : !strcmp(key, "task_type")  ? is_text(value, "CAUSAL_LM")
           : !strcmp(key, "peft_type")  ? is_text(value, "LORA")
                                        : !strcmp(key, "bias") && is_text(value, "none");
}

static iso_status refuse_setting(const char *where, const char *key, const json_t *value)
{
    char *text = iso_json_write(value, JSON_ENCODE_ANY);
    iso_set_error("%s: \"%.80s\": %.200s is not implemented; merge this adapter with PEFT and use that model",
                  where, key, text ? text : "null");
    free(text);
    return ISO_UNSUPPORTED;
}

/* Absent settings have PEFT's defaults. */
static double number(const json_t *object, const char *key, double fallback)
{
    const json_t *value = json_object_get(object, key);
    return !value ? fallback : json_is_number(value) ? json_number_value(value) : NAN;
}

static iso_status interpret(iso_adapter_config *config, const char *where)
{
    const char *key;
    json_t *value = json_object_get(config->json, "peft_type");
    if (!is_text(value, "LORA"))
        return refuse_setting(where, "peft_type", value);
    json_object_foreach (config->json, key, value)
        if (!is_implemented(key, value))
            return refuse_setting(where, key, value);
    const double rank = number(config->json, "r", 8), alpha = number(config->json, "lora_alpha", 8);
    if (!(rank >= 1 && rank <= ISO_MAX_LORA_RANK) || rank != (int)rank)
        return iso_fail(ISO_INVALID, "%s: \"r\" must be a whole number from 1 to %d", where,
                        ISO_MAX_LORA_RANK);
    config->rank = (int)rank;
    config->scale = (float)(alpha / (iso_json_flag(config->json, "use_rslora", false) ? sqrt(rank) : rank));
    if (!isfinite(config->scale))
        return iso_fail(ISO_INVALID, "%s: \"lora_alpha\" must be a finite number", where);
    config->dropout = json_number_value(json_object_get(config->json, "lora_dropout"));
    if (!iso_json_get(config->json, "target_modules") &&
        json_object_set_new(config->json, "target_modules", json_pack("[ss]", "q_proj", "v_proj")))
        return iso_no_memory();
    return ISO_OK;
}

iso_status iso_adapter_config_read(const char *folder, iso_adapter_config *config)
{
    char path[PATH_MAX];
    *config = (iso_adapter_config){0};
    ISO_TRY(iso_path_join(path, folder, ISO_ADAPTER_CONFIG));
    ISO_TRY(iso_json_load(path, &config->json));
    return interpret(config, path);
}

/* Names are separated by commas or spaces. NULL if one is not UTF-8, or memory runs out. */
static json_t *split_names(const char *text)
{
    json_t *names = json_array();
    int failed = 0;
    for (size_t length; (length = strcspn(text += strspn(text, ", "), ", ")); text += length) {
        const bool all = length == strlen(ALL_LINEAR) && !strncasecmp(text, ALL_LINEAR, length);
        for (size_t i = 0; i < (all ? ISO_COUNT(LAYER_PROJECTIONS) : 1); i++)
            failed |= json_array_append_new(names, all ? json_string(LAYER_PROJECTIONS[i])
                                                       : json_stringn(text, length));
    }
    if (failed)
        json_decref(names);
    return failed ? NULL : names;
}

iso_lora_options iso_lora_defaults(iso_lora_options options)
{
    options.alpha = options.alpha > 0 ? options.alpha : 2.0 * options.rank;
    options.targets = options.targets ? options.targets : ALL_LINEAR;
    return options;
}

iso_status iso_adapter_config_make(const iso_lora_options *options, iso_adapter_config *config)
{
    const double alpha = iso_lora_defaults(*options).alpha;
    *config = (iso_adapter_config){json_pack(
        "{ss ss si so sb sf ss so so sb}", "peft_type", "LORA", "task_type", "CAUSAL_LM", "r", options->rank,
        "lora_alpha", alpha <= INT32_MAX && alpha == (int)alpha ? json_integer((int)alpha) : json_real(alpha),
        "use_rslora", options->rslora, "lora_dropout", 0.0, "bias", "none", "target_modules",
        split_names(iso_lora_defaults(*options).targets), "modules_to_save",
        options->modules_to_save ? split_names(options->modules_to_save) : json_null(), "inference_mode",
        true)};
    if (!config->json)
        return iso_fail(ISO_INVALID, "a new adapter needs a finite alpha, and modules named in UTF-8");
    return interpret(config, "the new adapter");
}

iso_status iso_adapter_set_base(iso_adapter_config *config, const char *hub_name, const char *folder)
{
    char path[PATH_MAX];
    if (!hub_name && folder && !realpath(folder, path))
        return iso_system_failure("open", folder);
    const char *at = hub_name ? strchr(hub_name, '@') : NULL;
    /* A path that is not UTF-8 becomes null, and the base then has to be given with the adapter. */
    json_t *name;
    if (hub_name)
        ISO_TRY(iso_path_format(path, "%.*s", (int)strcspn(hub_name, "@"), hub_name));
    ISO_TRY(iso_json_text(hub_name || folder ? path : NULL, &name));
    json_t *members = json_pack("{so? so}", "base_model_name_or_path", name, "revision",
                                at ? json_string(at + 1) : json_null());
    return json_object_update_new(config->json, members) ? iso_no_memory() : ISO_OK;
}

const char *iso_text_folder(const char *base, const char *adapter)
{
    return adapter && iso_folder_has(adapter, "tokenizer.json") ? adapter : base;
}

bool iso_names_module(const char *name, const char *module, bool inside)
{
    const size_t length = strlen(name);
    for (const char *part = module; part; part = strchr(part, '.'), part += part != NULL)
        if (!strncmp(part, name, length) && (!part[length] || (inside && part[length] == '.')))
            return true;
    return false;
}

static bool lists_module(const json_t *names, const char *module, bool inside)
{
    for (size_t i = 0; i < json_array_size(names); i++)
        if (iso_names_module(json_string_value(json_array_get(names, i)), module, inside))
            return true;
    return false;
}

/* A list holds the ends of names, and a string is a regular expression for whole names. */
static iso_status selects(const json_t *config, const char *key, const char *module, bool *selected)
{
    const json_t *value = json_object_get(config, key);
    *selected = lists_module(value, module, false);
    if (!json_is_string(value))
        return ISO_OK;
    int result;
    PCRE2_SIZE offset;
    pcre2_code *pattern = pcre2_compile((PCRE2_SPTR)json_string_value(value), json_string_length(value),
                                        PCRE2_ANCHORED | PCRE2_ENDANCHORED, &result, &offset, NULL);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    if (pattern)
        result = pcre2_match(pattern, (PCRE2_SPTR)module, PCRE2_ZERO_TERMINATED, 0, 0, match, NULL);
    const bool failed = !pattern || result < PCRE2_ERROR_NOMATCH;
    pcre2_match_data_free(match);
    pcre2_code_free(pattern);
    *selected = result >= 0;
    if (!failed)
        return ISO_OK;
    PCRE2_UCHAR message[128];
    pcre2_get_error_message(result, message, sizeof message);
    return iso_fail(ISO_INVALID, ISO_ADAPTER_CONFIG ": \"%s\" fails as a regular expression: %s", key,
                    (const char *)message);
}

static bool includes_layer(const json_t *layers, int layer)
{
    for (size_t i = 0; i < json_array_size(layers); i++)
        if (includes_layer(json_array_get(layers, i), layer))
            return true;
    return !layers || is_off(layers) || (json_is_integer(layers) && json_integer_value(layers) == layer);
}

iso_status iso_adapter_targets(const iso_adapter_config *config, const char *module, int layer,
                               bool *targeted)
{
    const json_t *targets = json_object_get(config->json, "target_modules");
    bool excluded, whole_name = json_is_string(targets);
    ISO_TRY(selects(config->json, "exclude_modules", module, &excluded));
    ISO_TRY(selects(config->json, "target_modules", module, targeted));
    for (size_t i = 0; is_text(targets, ALL_LINEAR) && i < ISO_COUNT(LAYER_PROJECTIONS); i++)
        *targeted |= iso_names_module(LAYER_PROJECTIONS[i], module, false);
    for (size_t i = 0; i < json_array_size(targets); i++)
        whole_name |= is_text(json_array_get(targets, i), module);
    *targeted &= !excluded && !iso_adapter_saves(config, module) &&
                 (whole_name || includes_layer(json_object_get(config->json, "layers_to_transform"), layer));
    return ISO_OK;
}

bool iso_adapter_saves(const iso_adapter_config *config, const char *module)
{
    return lists_module(json_object_get(config->json, "modules_to_save"), module, true);
}
