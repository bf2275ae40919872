/* A model's parameters: their shapes, their names in files, and their homes on the device. */
#ifndef ISO_MODELS_MODEL_H
#define ISO_MODELS_MODEL_H

#include "formats/config.h"
#include "graph/graph.h"
#include "runtime/runtime.h"

/* One tensor of the file. Projections that share an input are slices of one parameter. */
typedef struct {
    char name[96];
    size_t offset; /* in values */
    int rank;
    int64_t shape[2];
    const iso_stored_tensor *stored; /* NULL if it starts from the seed */
} iso_slice;

enum { ISO_MULTIPLIED = 1, ISO_LOOKED_UP = 2, ISO_NORM = 4, ISO_BIAS = 8 };

typedef struct {
    int roles;
    int rows, cols; /* a vector is one row; what no slice covers is zero, and stays so */
    iso_slice slices[3];
    int slice_count;
    bool trained;
    /* A trained parameter is held in f32. A frozen matrix is held as its pack alone, and a frozen table in
     * the file's type: in the mapped file itself, if the device can read that. */
    iso_buffer values, pack;
} iso_parameter;

/* Optional parameters are NULL. */
typedef struct {
    iso_parameter *weight, *bias;
} iso_projection;

typedef struct {
    iso_parameter *attention_norm, *head_norm, *ffn_norm;
    iso_projection qkv, out, gate_up, down;
} iso_layer;

struct iso_model {
    iso_runtime *runtime;
    iso_model_options options;
    char *folder;
    iso_model_config config;
    iso_safetensors *file;
    iso_parameter *parameters; /* in the order of the gradient norm's sum, and of saved files */
    int parameter_count;
    iso_parameter *embedding, *final_norm, *head;
    iso_layer *layers;
    bool loaded;
};

static inline size_t iso_slice_count(const iso_slice *slice)
{
    return (size_t)slice->shape[0] * (slice->rank == 2 ? slice->shape[1] : 1);
}

/* Marks what training changes. Fails if the weights are already loaded as frozen. */
iso_status iso_model_thaw(iso_model *model);

/* The type of `values`; ISO_NONE if only the pack is held. */
iso_type iso_values_type(const iso_model *model, const iso_parameter *p);
bool iso_holds_pack(const iso_model *model, const iso_parameter *p);

/* The device memory that iso_model_load has yet to take. */
size_t iso_model_missing_bytes(const iso_model *model);
iso_status iso_model_load(iso_model *model);

/* Values `first` to `first + count` of a slice as the model was opened: from the file, or from the seed. */
void iso_initial_values(const iso_model *model, const iso_parameter *p, int slice, size_t first, size_t count,
                        float *values);

/* A tensor on the device, f32 or bf16, with a parameter's shape: its values, a moment or a gradient. */
typedef struct {
    const iso_parameter *parameter;
    void *data; /* NULL stands for the initial values */
    iso_type type;
} iso_shadow;

iso_status iso_write_shadows(const iso_model *model, const iso_shadow *shadows, int count,
                             iso_stored_type type, const char *path, char sha256[65]);
iso_status iso_read_shadows(const iso_model *model, const iso_shadow *shadows, int count, const char *path);

#endif
