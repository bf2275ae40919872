/* Finding a model together with its adapter, either of which may lead to the other. */
#include "isobit/hub.h"

#include "formats/adapter.h"
#include "formats/safetensors.h"

/* Puts the name of the base that the adapter was trained on into `base_name`. */
static iso_status name_base(iso_model_source *source)
{
    json_t *config;
    ISO_TRY(iso_json_load_optional(source->adapter.folder, ISO_ADAPTER_CONFIG, &config));
    const char *name = iso_json_string(config, "base_model_name_or_path", "");
    const char *revision = *name == '/' || iso_is_folder(name) ? "" : iso_json_string(config, "revision", "");
    const iso_status status =
        *name ? iso_path_format(source->base_name, "%s%s%s", name, *revision ? "@" : "", revision)
              : iso_fail(ISO_INVALID, ISO_ADAPTER_CONFIG " does not name it");
    json_decref(config);
    return status;
}

static iso_status find_adapter(const char *name, const iso_hub_options *options, iso_model_source *source)
{
    iso_hub_options with_weights = options ? *options : (iso_hub_options){0};
    with_weights.skip_weights = false;
    ISO_TRY(iso_hub_resolve(name, &with_weights, &source->adapter));
    if (!iso_folder_has(source->adapter.folder, ISO_ADAPTER_CONFIG))
        return iso_fail(ISO_INVALID, "%s has no " ISO_ADAPTER_CONFIG ", so it is not an adapter", name);
    source->adapter_name = name;
    return ISO_OK;
}

static iso_status find_base(const char *name, const iso_hub_options *options, iso_model_source *source)
{
    iso_status status = name_base(source);
    if (!status)
        status = iso_hub_resolve(source->base_name, options, &source->base);
    if (status)
        return iso_fail(status,
                        "%s is an adapter, and its base is not found (%s); give --model BASE --adapter %s",
                        name, iso_error_message(), name);
    return ISO_OK;
}

static bool is_adapter_alone(const char *folder)
{
    return iso_folder_has(folder, ISO_ADAPTER_CONFIG) && !iso_has_weights(folder);
}

iso_status iso_hub_resolve_model(const char *model, const char *adapter, const iso_hub_options *options,
                                 iso_model_source *source)
{
    memset(source, 0, sizeof *source);
    ISO_TRY(iso_path_format(source->base_name, "%s", model));
    ISO_TRY(iso_hub_resolve(model, options, &source->base));
    if (adapter) {
        ISO_TRY(find_adapter(adapter, options, source));
    } else if (is_adapter_alone(source->base.folder)) {
        ISO_TRY(find_adapter(model, options, source));
        ISO_TRY(find_base(model, options, source));
    } else if (!*source->base.commit && iso_folder_has(model, ISO_ADAPTER_CONFIG)) {
        return iso_fail(
            ISO_INVALID,
            "%s holds a model and an adapter, which may be merged into it already; add --adapter %s "
            "to apply it, or move " ISO_ADAPTER_CONFIG " away",
            model, model);
    }
    if (is_adapter_alone(source->base.folder))
        return iso_fail(ISO_INVALID, "%s is an adapter itself; to put another on top, run isobit merge first",
                        source->base_name);
    if (*source->base.commit)
        snprintf(source->hub_name, sizeof source->hub_name, "%.*s@%s", (int)strcspn(source->base_name, "@"),
                 source->base_name, source->base.commit);
    source->text_folder =
        iso_text_folder(source->base.folder, source->adapter_name ? source->adapter.folder : NULL);
    return ISO_OK;
}
