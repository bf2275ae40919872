/* A LoRA adapter's settings, as PEFT's adapter_config.json holds them. */
#ifndef ISO_FORMATS_ADAPTER_H
#define ISO_FORMATS_ADAPTER_H

#include "formats/json.h"
#include "isobit/model.h"

#define ISO_ADAPTER_CONFIG "adapter_config.json"
#define ISO_ADAPTER_WEIGHTS "adapter_model.safetensors"

typedef struct {
    json_t *json;
    int rank;
    float scale; /* of B A */
    double dropout;
} iso_adapter_config;

/* The same options, with the default alpha and targets written out. */
iso_lora_options iso_lora_defaults(iso_lora_options options);

/* Both refuse, by name, every setting that is not implemented. The caller frees `json`, on failure too. */
iso_status iso_adapter_config_read(const char *folder, iso_adapter_config *config);
iso_status iso_adapter_config_make(const iso_lora_options *options, iso_adapter_config *config);

/* Names the base as `hub_name`, which is "owner/model@commit", or else as `folder`. Either may be NULL. */
iso_status iso_adapter_set_base(iso_adapter_config *config, const char *hub_name, const char *folder);

/* Where the tokenizer and the chat template are: with the adapter, which may be NULL, if it has a tokenizer.
 */
const char *iso_text_folder(const char *base, const char *adapter);

/* PEFT's rules for a module such as "model.layers.0.mlp.up_proj": whether it gets factors, and whether it is
 * trained whole. `layer` is -1 outside the layers. */
iso_status iso_adapter_targets(const iso_adapter_config *config, const char *module, int layer,
                               bool *targeted);
bool iso_adapter_saves(const iso_adapter_config *config, const char *module);

/* Whether `name` is whole dotted parts of `module`: its last ones, or with `inside` any. */
bool iso_names_module(const char *name, const char *module, bool inside);

#endif
