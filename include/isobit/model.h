/* A language model, loaded from a Hugging Face folder. */
#ifndef ISOBIT_MODEL_H
#define ISOBIT_MODEL_H

#include <stdbool.h>
#include <stdint.h>

#include "isobit/runtime.h"

typedef enum { ISO_MATH_X16, ISO_MATH_F32 } iso_math;

typedef enum { ISO_SAVE_F32, ISO_SAVE_BF16 } iso_save_dtype;

typedef struct {
    iso_math math;
    bool init; /* start from seeded random weights, whether or not the folder has any */
    uint64_t init_seed;
} iso_model_options;

typedef struct {
    int vocabulary, max_positions;
    int64_t parameters;
    const int32_t *end_tokens;
    int end_token_count;
} iso_model_info;

typedef struct iso_model iso_model;

/* Checks the files and maps them. Weights are read when a trainer or an engine first needs them. */
ISO_API iso_status iso_model_open(iso_runtime *runtime, const char *folder, const iso_model_options *options,
                                  iso_model **model);
ISO_API void iso_model_close(iso_model *model);

ISO_API iso_model_info iso_model_describe(const iso_model *model);

/* Writes model.safetensors, and the config and tokenizer files beside it, into an existing folder.
 * `sha256` receives the weights file's digest in hex. */
ISO_API iso_status iso_model_save(iso_model *model, const char *folder, iso_save_dtype dtype,
                                  char sha256[65]);

#endif
