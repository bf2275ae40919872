/* The settings that transformers generates with. */
#include "formats/config.h"
#include "formats/config_reader.h"

#include "base/array.h"

/* Each changes what transformers generates, unless it is null, false, empty or has this value. */
static const struct {
    const char *key;
    double neutral;
    bool needs_sampling;
} unimplemented[] = {
    {"num_beams", 1},
    {"num_beam_groups", 1},
    {"num_return_sequences", 1},
    {"guidance_scale", 1},
    {"encoder_repetition_penalty", 1},
    {"penalty_alpha"},
    {"dola_layers"},
    {"constraints"},
    {"force_words_ids"},
    {"min_length"},
    {"min_new_tokens"},
    {"max_time"},
    {"stop_strings"},
    {"no_repeat_ngram_size"},
    {"encoder_no_repeat_ngram_size"},
    {"bad_words_ids"},
    {"sequence_bias"},
    {"suppress_tokens"},
    {"begin_suppress_tokens"},
    {"forced_bos_token_id", -1},
    {"forced_eos_token_id", -1},
    {"exponential_decay_length_penalty"},
    {"remove_invalid_values"},
    {"token_healing"},
    {"watermarking_config"},
    {"typical_p", 1, true},
    {"top_h", -1, true},
    {"epsilon_cutoff", 0, true},
    {"eta_cutoff", 0, true},
};

static bool has_effect(const json_t *value, double neutral)
{
    if (json_is_number(value))
        return json_number_value(value) != neutral;
    return json_is_array(value) ? json_array_size(value) > 0 : value && !json_is_false(value);
}

static float share(reader from, const char *key, double fallback)
{
    const double value = real(from, key, fallback);
    if (value > 1)
        REFUSE(from, ISO_INVALID, "\"%s\" must be from 0 to 1", key);
    return (float)value;
}

static iso_distribution read_distribution(reader from)
{
    enum { DEFAULT_TOP_K = 50 };
    iso_distribution d = {.temperature = (float)real(from, "temperature", 1)};
    d.top_k = whole(from, "top_k", DEFAULT_TOP_K, 0, INT_MAX);
    d.top_p = share(from, "top_p", 1);
    d.min_p = share(from, "min_p", 0);
    if (d.top_p == 0) /* which keeps one token there, and all here */
        d.top_k = 1;
    if (d.top_p == 1)
        d.top_p = 0;
    return d;
}

static void read_generation(reader from, void *result)
{
    iso_sampling_defaults *defaults = result;
    const bool samples = flag(from, "do_sample", false);
    for (size_t i = 0; i < ISO_COUNT(unimplemented); i++)
        if ((samples || !unimplemented[i].needs_sampling) &&
            has_effect(iso_json_get(from.object, unimplemented[i].key), unimplemented[i].neutral))
            REFUSE(from, ISO_UNSUPPORTED, "\"%s\" is not implemented; remove it to generate without",
                   unimplemented[i].key);
    if (samples)
        defaults->distribution = read_distribution(from);
    const float repetition = (float)positive(from, "repetition_penalty", 1);
    defaults->penalties.repetition = repetition == 1 ? 0 : repetition;
    defaults->max_tokens = whole(from, "max_new_tokens", 0, 1, INT_MAX);
    if (!defaults->max_tokens)
        defaults->max_length = whole(from, "max_length", 0, 1, INT_MAX);
}

iso_status iso_generation_read(const char *folder, iso_sampling_defaults *defaults)
{
    const char *name = "generation_config.json";
    *defaults = (iso_sampling_defaults){0};
    return read_file(folder, iso_folder_has(folder, name) ? name : "config.json", read_generation, defaults);
}
