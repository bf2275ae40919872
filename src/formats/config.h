/* A model's shape and settings, from config.json and generation_config.json. */
#ifndef ISO_FORMATS_CONFIG_H
#define ISO_FORMATS_CONFIG_H

#include <stdbool.h>
#include <stdint.h>

#include "isobit/sampling.h"

enum { ISO_MAX_LAYERS = 512, ISO_MAX_HEAD_SIZE = 256, ISO_MAX_END_TOKENS = 32 };

typedef enum { ISO_ROPE_DEFAULT, ISO_ROPE_LINEAR, ISO_ROPE_LLAMA3, ISO_ROPE_YARN } iso_rope_kind;

typedef struct {
    iso_rope_kind kind;
    double theta;
    double factor;          /* 1 for the default kind */
    int original_positions; /* llama3 and yarn */

    double low_freq_factor, high_freq_factor; /* llama3 */

    double beta_fast, beta_slow; /* yarn, like all that follows */
    bool truncate;
    /* What multiplies cos and sin. If it is 0, it is m(mscale) / m(mscale_all_dim), where m(s) is
     * 0.1 * s * ln(factor) + 1. The two are 1 and 0 unless the file gives both. */
    double attention_factor, mscale, mscale_all_dim;
} iso_rope_config;

/* Plain data: nothing to free. */
typedef struct {
    const char *family; /* "llama", "mistral", "qwen2" or "qwen3" */
    int vocab, width, ffn_width, layers, heads, kv_heads, head_size, max_positions;
    double norm_eps, initializer_range;
    bool tied, qkv_bias, out_bias, mlp_bias, qk_norm;
    /* How many keys a query sees in each layer, its own included; 0 for all. */
    int window[ISO_MAX_LAYERS];
    iso_rope_config rope;
    int32_t bos, pad;                /* -1 if there is none */
    int32_t eos[ISO_MAX_END_TOKENS]; /* those of config.json, then the others of generation_config.json */
    int eos_count;
} iso_model_config;

/* Refuses, by name, every setting that would change the maths in a way that the struct cannot hold. */
iso_status iso_config_read(const char *folder, iso_model_config *config);

/* As iso_model_sampling. */
iso_status iso_generation_read(const char *folder, iso_sampling_defaults *defaults);

#endif
