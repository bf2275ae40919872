/* A language model, loaded from a Hugging Face folder. */
#ifndef ISOBIT_MODEL_H
#define ISOBIT_MODEL_H

#include <stdbool.h>
#include <stdint.h>

#include "isobit/runtime.h"

typedef enum { ISO_MATH_X16, ISO_MATH_F32, ISO_MATH_X8 } iso_math;

typedef enum { ISO_SAVE_F32, ISO_SAVE_BF16 } iso_save_dtype;

enum { ISO_MAX_LORA_RANK = 4096 };

/* A new LoRA adapter. Lists of modules are separated by commas, such as "q_proj,v_proj". */
typedef struct {
    int rank;                    /* 0: no new adapter */
    double alpha;                /* 0: twice the rank */
    bool rslora;                 /* scale by alpha / sqrt(rank), not alpha / rank */
    const char *targets;         /* NULL or "all-linear": every projection in the layers */
    const char *modules_to_save; /* trained whole; may be NULL */
    bool without_dropout;        /* lets an existing adapter that asks for dropout be trained without */
} iso_lora_options;

typedef struct {
    iso_math math;
    bool init;          /* start from seeded random weights, whether or not the folder has any */
    uint64_t init_seed; /* of those, and of a new adapter */
    /* With an adapter, existing or new, training changes and saving writes the adapter alone. */
    const char *adapter; /* a folder in PEFT's format, or NULL */
    iso_lora_options lora;
    const char
        *hub_name; /* "owner/model@commit", by which a saved adapter names its base; NULL for the folder */
} iso_model_options;

typedef struct {
    int vocabulary, max_positions;
    int64_t parameters;
    const int32_t *end_tokens;
    int end_token_count;
    int64_t adapter_parameters; /* what training an adapter changes; 0 without one */
} iso_model_info;

typedef struct iso_model iso_model;

/* Checks the files and maps them. Weights are read when a trainer or an engine first needs them. */
ISO_API iso_status iso_model_open(iso_runtime *runtime, const char *folder, const iso_model_options *options,
                                  iso_model **model);
ISO_API void iso_model_close(iso_model *model);

ISO_API iso_model_info iso_model_describe(const iso_model *model);

/* What another program needs to know to run the model, with its family's defaults filled in. */
typedef struct {
    const char *family; /* "llama", "mistral", "qwen2" or "qwen3" */
    int width, ffn_width, layers, heads, kv_heads, head_size;
    int window; /* the fewest keys that any layer limits a query to; 0 if none does */
    double norm_eps, rope_theta;
    double rope_magnitude;    /* multiplies cosines and sines */
    float rope_divisors[128]; /* of the frequency of each pair of channels; 1 without RoPE scaling */
} iso_architecture;

ISO_API void iso_model_architecture(const iso_model *model, iso_architecture *architecture);

/* Writes model.safetensors, and the config and tokenizer files beside it, into an existing folder; or
 * with an adapter, adapter_model.safetensors, adapter_config.json and the tokenizer files.
 * `sha256` receives the weights file's digest in hex. A weight that is not finite gives ISO_DIVERGED. */
ISO_API iso_status iso_model_save(iso_model *model, const char *folder, iso_save_dtype dtype,
                                  char sha256[65]);

/* Writes a whole model with the adapter added into its weights. The folder must be new or empty. */
ISO_API iso_status iso_model_merge(iso_model *model, const char *folder, iso_save_dtype dtype,
                                   char sha256[65]);

#endif
