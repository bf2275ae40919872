#include "formats/config.h"

#include <string.h>

#include "base/array.h"
#include "formats/config_reader.h"

/* Keeps every product of a size with a head size inside an int. */
enum { MAX_SIZE = 1 << 22, DEFAULT_WINDOW = 4096 };

typedef enum { NO_WINDOW, ONE_WINDOW, LAYER_WINDOWS } window_style;

/* What transformers assumes for each family where config.json is silent. A 0 is derived from other sizes. */
typedef struct {
    const char *name, *architecture;
    int vocab, ffn_width, kv_heads, head_size, max_positions;
    window_style windows;
    bool numbers_bos_and_eos, reads_attention_bias, reads_mlp_bias, qkv_bias, qk_norm;
} family;

static const family families[] = {
    {"llama", "LlamaForCausalLM", 32000, 11008, 0, 0, 2048, NO_WINDOW, .numbers_bos_and_eos = true,
     .reads_attention_bias = true, .reads_mlp_bias = true},
    {"mistral", "MistralForCausalLM", 32000, 14336, 8, 0, 131072, ONE_WINDOW, .numbers_bos_and_eos = true},
    {"qwen2", "Qwen2ForCausalLM", 151936, 22016, 32, 0, 32768, LAYER_WINDOWS, .qkv_bias = true},
    {"qwen3", "Qwen3ForCausalLM", 151936, 22016, 32, 128, 32768, LAYER_WINDOWS, .reads_attention_bias = true,
     .qk_norm = true},
};

static const char *word(reader from, const char *key, const char *fallback)
{
    const json_t *value = iso_json_get(from.object, key);
    if (value && !json_is_string(value))
        REFUSE(from, ISO_INVALID, "\"%s\" must be a string", key);
    return iso_json_string(from.object, key, fallback);
}

/* Some settings have one default when they are absent and mean "none" when they are null. */
static int unless_null(reader from, const char *key, int fallback)
{
    return json_is_null(json_object_get(from.object, key)) ? 0 : fallback;
}

static void refuse_other_maths(reader from, const family *kind)
{
    const char *activation = word(from, "hidden_act", "silu");
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        REFUSE(from, ISO_UNSUPPORTED, "\"hidden_act\" is \"%s\", but only \"silu\" is implemented",
               activation);
    if (real(from, "attention_dropout", 0) != 0)
        REFUSE(from, ISO_UNSUPPORTED, "\"attention_dropout\" is not implemented; set it to 0 to go without");
    if (iso_json_get(from.object, "quantization_config"))
        REFUSE(from, ISO_UNSUPPORTED,
               "\"quantization_config\" is not implemented; use the unquantized model");
    if (flag(from, "rope_interleaved", false))
        REFUSE(from, ISO_UNSUPPORTED, "\"rope_interleaved\" is not implemented");
    if (!flag(from, "is_causal", true))
        REFUSE(from, ISO_UNSUPPORTED, "\"is_causal\" is false, but only causal attention is implemented");
    if (json_object_size(json_object_get(from.object, "per_layer_config")))
        REFUSE(from, ISO_UNSUPPORTED, "\"per_layer_config\" is not implemented");
    if (iso_json_get(json_object_get(from.object, "auto_map"), "AutoModelForCausalLM"))
        REFUSE(from, ISO_UNSUPPORTED,
               "\"auto_map\" names model code of its own; remove it if this is plain %s", kind->name);
    const char *architecture =
        json_string_value(json_array_get(json_object_get(from.object, "architectures"), 0));
    /* Early conversions spell it LLaMAForCausalLM. */
    if (architecture && strcasecmp(architecture, kind->architecture) != 0)
        REFUSE(from, ISO_UNSUPPORTED, "the architecture is %s, but of this family only %s is implemented",
               architecture, kind->architecture);
}

static void read_sizes(reader from, const family *kind, iso_model_config *config)
{
    config->vocab = whole(from, "vocab_size", kind->vocab, 1, MAX_SIZE);
    config->width = whole(from, "hidden_size", 4096, 1, MAX_SIZE);
    config->ffn_width = whole(from, "intermediate_size", kind->ffn_width, 1, MAX_SIZE);
    config->layers = whole(from, "num_hidden_layers", 32, 1, ISO_MAX_LAYERS);
    config->heads = whole(from, "num_attention_heads", 32, 1, MAX_SIZE / ISO_MAX_HEAD_SIZE);
    config->max_positions = whole(from, "max_position_embeddings", kind->max_positions, 1, INT_MAX);
    const int kv_heads = unless_null(from, "num_key_value_heads", kind->kv_heads);
    config->kv_heads = whole(from, "num_key_value_heads", kv_heads ? kv_heads : config->heads, 1, MAX_SIZE);
    config->head_size = whole(from, "head_dim",
                              kind->head_size ? kind->head_size : config->width / config->heads, 1, MAX_SIZE);
    if (config->heads % config->kv_heads)
        REFUSE(from, ISO_INVALID,
               "\"num_attention_heads\" (%d) is not a multiple of \"num_key_value_heads\" (%d)",
               config->heads, config->kv_heads);
    if (!config->head_size || config->head_size % 2 || config->head_size > ISO_MAX_HEAD_SIZE)
        REFUSE(from, ISO_UNSUPPORTED, "the head size (\"head_dim\") is %d, but must be even and from 2 to %d",
               config->head_size, ISO_MAX_HEAD_SIZE);
}

static void read_layer_types(reader from, const json_t *types, int window, iso_model_config *config)
{
    if (json_array_size(types) != (size_t)config->layers)
        REFUSE(from, ISO_INVALID, "\"layer_types\" must list all %d layers", config->layers);
    for (int layer = 0; layer < config->layers; layer++) {
        const char *type = json_string_value(json_array_get(types, layer));
        const bool slides = type && strcmp(type, "sliding_attention") == 0;
        if (!slides && (!type || strcmp(type, "full_attention") != 0))
            REFUSE(from, ISO_UNSUPPORTED, "\"layer_types\" has \"%s\", which is not implemented",
                   type ? type : "");
        if (slides && !window)
            REFUSE(from, ISO_INVALID, "\"layer_types\" has \"sliding_attention\", but no window is in use");
        config->window[layer] = slides ? window : 0;
    }
}

static void read_windows(reader from, const family *kind, iso_model_config *config)
{
    const bool by_layer = kind->windows == LAYER_WINDOWS;
    int window = 0;
    if (by_layer ? flag(from, "use_sliding_window", false) : kind->windows == ONE_WINDOW)
        window =
            whole(from, "sliding_window", unless_null(from, "sliding_window", DEFAULT_WINDOW), 1, INT_MAX);
    const json_t *types = iso_json_get(from.object, "layer_types");
    if (types) {
        read_layer_types(from, types, window, config);
        return;
    }
    for (int layer = by_layer ? whole(from, "max_window_layers", 28, 0, INT_MAX) : 0; layer < config->layers;
         layer++)
        config->window[layer] = window;
}

static void read_yarn(reader from, int max_positions, iso_rope_config *rope)
{
    rope->factor = positive(from, "factor", (double)max_positions / rope->original_positions);
    rope->beta_fast = positive(from, "beta_fast", 32);
    rope->beta_slow = positive(from, "beta_slow", 1);
    rope->truncate = flag(from, "truncate", true);
    if (iso_json_get(from.object, "attention_factor"))
        rope->attention_factor = positive(from, "attention_factor", 0);
    else if (rope->factor <= 1)
        rope->attention_factor = 1;
    const double mscale = real(from, "mscale", 0), all_dim = real(from, "mscale_all_dim", 0);
    const bool both = mscale != 0 && all_dim != 0;
    rope->mscale = both ? mscale : 1;
    rope->mscale_all_dim = both ? all_dim : 0;
}

/* The old spelling is "rope_theta" beside "rope_scaling"; the new one holds both in "rope_parameters". */
static reader rope_settings(reader top)
{
    const json_t *old = iso_json_get(top.object, "rope_scaling");
    const char *key =
        old && (!json_is_object(old) || json_object_size(old)) ? "rope_scaling" : "rope_parameters";
    const reader settings = {iso_json_get(top.object, key), top.status};
    if (settings.object && !json_is_object(settings.object))
        REFUSE(top, ISO_INVALID, "\"%s\" must be an object", key);
    const char *name;
    json_t *value;
    json_object_foreach (settings.object, name, value) {
        if (json_is_object(value))
            REFUSE(top, ISO_UNSUPPORTED, "\"%s\" differs by layer type (\"%s\"), which is not implemented",
                   key, name);
    }
    return settings;
}

static void read_rope(reader top, int max_positions, iso_rope_config *rope)
{
    static const char *const kinds[] = {[ISO_ROPE_DEFAULT] = "default",
                                        [ISO_ROPE_LINEAR] = "linear",
                                        [ISO_ROPE_LLAMA3] = "llama3",
                                        [ISO_ROPE_YARN] = "yarn"};
    const reader from = rope_settings(top);
    const char *name = word(from, "rope_type", word(from, "type", "default"));
    size_t kind = 0;
    while (kind < ISO_COUNT(kinds) && strcmp(kinds[kind], name) != 0)
        kind++;
    if (kind == ISO_COUNT(kinds)) {
        REFUSE(from, ISO_UNSUPPORTED, "RoPE scaling \"%s\" is not implemented; linear, llama3 and yarn are",
               name);
        return;
    }
    if (real(from, "partial_rotary_factor", real(top, "partial_rotary_factor", 1)) != 1)
        REFUSE(from, ISO_UNSUPPORTED, "a \"partial_rotary_factor\" other than 1 is not implemented");
    /* transformers takes theta from one place only, and falls back to 10000 if it is in the other. */
    const reader newer = {iso_json_get(top.object, "rope_parameters"), top.status};
    const double theta = real(from, "rope_theta", real(top, "rope_theta", 10000));
    if (real(newer, "rope_theta", theta) != theta)
        REFUSE(from, ISO_INVALID,
               "\"rope_scaling\" hides the \"rope_theta\" of \"rope_parameters\"; keep one of them");
    if (theta <= 1)
        REFUSE(from, ISO_INVALID, "\"rope_theta\" must be above 1");
    const char *const original = "original_max_position_embeddings";
    *rope = (iso_rope_config){
        .kind = (iso_rope_kind)kind,
        .theta = theta,
        .factor = kind == ISO_ROPE_LINEAR || kind == ISO_ROPE_LLAMA3 ? positive(from, "factor", 0) : 1,
        .original_positions =
            whole(top, original, whole(from, original, max_positions, 1, INT_MAX), 1, INT_MAX),
    };
    if (kind == ISO_ROPE_YARN)
        read_yarn(from, max_positions, rope);
    if (kind == ISO_ROPE_LLAMA3) {
        rope->low_freq_factor = positive(from, "low_freq_factor", 0);
        rope->high_freq_factor = positive(from, "high_freq_factor", 0);
        if (rope->high_freq_factor <= rope->low_freq_factor)
            REFUSE(from, ISO_INVALID, "\"high_freq_factor\" must be above \"low_freq_factor\"");
    }
}

static void add_end_token(reader from, json_int_t id, iso_model_config *config)
{
    /* Small test models keep a family's ids, which they can never produce. */
    bool needed = id >= 0 && id < config->vocab;
    for (int i = 0; i < config->eos_count; i++)
        needed &= config->eos[i] != id;
    if (needed && config->eos_count == ISO_MAX_END_TOKENS)
        REFUSE(from, ISO_UNSUPPORTED, "\"eos_token_id\" has more than %d ids", ISO_MAX_END_TOKENS);
    else if (needed)
        config->eos[config->eos_count++] = (int32_t)id;
}

static void read_end_tokens(reader from, void *config)
{
    const json_t *ids = iso_json_get(from.object, "eos_token_id");
    const size_t count = json_is_array(ids) ? json_array_size(ids) : ids != NULL;
    for (size_t i = 0; i < count; i++) {
        const json_t *id = json_is_array(ids) ? json_array_get(ids, i) : ids;
        if (!json_is_integer(id))
            REFUSE(from, ISO_INVALID, "\"eos_token_id\" must be an id or a list of ids");
        add_end_token(from, json_integer_value(id), config);
    }
}

static int32_t token(reader from, const char *key, int fallback, int vocab)
{
    const int id = whole(from, key, json_object_get(from.object, key) ? -1 : fallback, -1, INT_MAX);
    return id < vocab ? id : -1;
}

static void read_model(reader from, void *result)
{
    iso_model_config *config = result;
    const char *type = word(from, "model_type", "");
    const family *kind = NULL;
    for (size_t i = 0; i < ISO_COUNT(families); i++)
        if (strcmp(families[i].name, type) == 0)
            kind = &families[i];
    if (!kind) {
        REFUSE(from, ISO_UNSUPPORTED,
               "unknown architecture: \"model_type\" is \"%s\", not llama, mistral, qwen2 or qwen3", type);
        return;
    }
    config->family = kind->name;
    refuse_other_maths(from, kind);
    read_sizes(from, kind, config);
    read_windows(from, kind, config);
    read_rope(from, config->max_positions, &config->rope);
    config->norm_eps = real(from, "rms_norm_eps", 1e-6);
    config->initializer_range = real(from, "initializer_range", 0.02);
    config->tied = flag(from, "tie_word_embeddings", false);
    config->out_bias = kind->reads_attention_bias && flag(from, "attention_bias", false);
    config->qkv_bias = kind->qkv_bias || config->out_bias;
    config->mlp_bias = kind->reads_mlp_bias && flag(from, "mlp_bias", false);
    config->qk_norm = kind->qk_norm;
    config->bos = token(from, "bos_token_id", kind->numbers_bos_and_eos ? 1 : -1, config->vocab);
    config->pad = token(from, "pad_token_id", -1, config->vocab);
    if (kind->numbers_bos_and_eos && !json_object_get(from.object, "eos_token_id"))
        add_end_token(from, 2, config);
    read_end_tokens(from, config);
}

iso_status iso_config_read(const char *folder, iso_model_config *config)
{
    memset(config, 0, sizeof *config);
    if (!iso_folder_has(folder, "config.json"))
        return iso_fail(ISO_INVALID, "%s: has no config.json, so it is %s", folder,
                        iso_folder_has(folder, "adapter_config.json") ? "an adapter; give its base model too"
                                                                      : "not a model's folder");
    ISO_TRY(read_file(folder, "config.json", read_model, config));
    return read_file(folder, "generation_config.json", read_end_tokens, config);
}
