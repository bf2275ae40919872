/* A model's parameters: their shapes, their names in files, and their homes on the device. */
#ifndef ISO_MODELS_MODEL_H
#define ISO_MODELS_MODEL_H

#include "formats/adapter.h"
#include "formats/config.h"
#include "formats/safetensors.h"
#include "graph/graph.h"
#include "runtime/runtime.h"

/* One tensor of the file. Projections that share an input are slices of one parameter. */
typedef struct {
    char name[96];
    char adapter_name[112]; /* in the adapter's file; empty if it is no part of that */
    size_t offset;          /* of its first value */
    int rank;
    int64_t shape[2];
    const iso_stored_tensor *stored; /* NULL if it starts from the seed */
    uint32_t stream;                 /* of the seed's random numbers */
    bool transposed;                 /* its rows are the parameter's columns */
    bool targeted, saved_whole;      /* the adapter gives it factors, or trains all of it */
} iso_slice;

enum {
    ISO_MULTIPLIED = 1,
    ISO_LOOKED_UP = 2,
    ISO_NORM = 4,
    ISO_BIAS = 8,
    ISO_FACTOR_A = 16,
    ISO_FACTOR_B = 32
};

typedef struct iso_parameter {
    int roles;
    int rows, cols; /* a vector is one row; what no slice covers is zero, and stays so */
    iso_slice slices[3];
    int slice_count;
    struct iso_parameter *a, *b; /* the adapter's factors, or NULL */
    bool learns, trained;        /* training would change it; a trainer has been opened, and does */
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
    bool offered;             /* to the runtime's helper */
    iso_mapping cached_packs; /* what the packs without bytes of their own point into */
    int64_t loads;            /* each gives the parameters new addresses */
    int64_t updates;          /* whoever changes a trained value raises this */
    int64_t
        packed_updates; /* 1 + the updates that the trained matrices' packs reflect; 0 if there are none */

    iso_adapter_config adapter; /* its rank is 0 if there is none */
    char *adapter_folder;       /* NULL, like the file, if the adapter is new */
    iso_safetensors *adapter_file;
};

static inline size_t iso_slice_count(const iso_slice *slice)
{
    return (size_t)slice->shape[0] * (slice->rank == 2 ? slice->shape[1] : 1);
}

/* Not a factor, nor the head that an adapter unties from the embedding. */
static inline bool iso_is_in_base(const iso_model *model, const iso_parameter *p)
{
    return !(p->roles & (ISO_FACTOR_A | ISO_FACTOR_B)) &&
           (p == model->embedding || p != model->head || !model->config.tied);
}

/* Whether the slices leave no value of the parameter out. */
bool iso_is_covered(const iso_parameter *p);
bool iso_is_contiguous(const iso_parameter *p, const iso_slice *slice);
/* Where value number `index` of a matrix's slice lies in the parameter. */
size_t iso_slice_place(const iso_parameter *p, const iso_slice *slice, size_t index);

/* For opening: adds a parameter, finds whether any holds a file's tensor, and adds the options' adapter. */
iso_parameter *iso_declare(iso_model *model, int roles, int rows, int cols);
bool iso_model_uses(const iso_model *model, const iso_stored_tensor *t);
iso_status iso_attach_adapter(iso_model *model);

/* Fails if the adapter can be run but not trained. */
iso_status iso_check_trainable(const iso_model *model);
/* Fails unless leaving out the adapter's factors leaves the base model. */
iso_status iso_check_adapter_switch(const iso_model *model);
/* Marks what training changes. If that is loaded as frozen, the model must be loaded again. */
iso_status iso_model_thaw(iso_model *model);

/* The type of `values`; ISO_NONE if only the pack is held. */
iso_type iso_values_type(const iso_model *model, const iso_parameter *p);
/* Whether products take the parameter as a pack, and whether that pack is all they ever need. */
bool iso_has_pack(const iso_model *model, const iso_parameter *p);
bool iso_holds_pack(const iso_model *model, const iso_parameter *p);

iso_view iso_pack_view(const iso_model *model, const iso_parameter *p);
size_t iso_pack_bytes(const iso_model *model, const iso_parameter *p);
/* Fills the parameter's pack from values of that type on the device. */
iso_status iso_pack_from(iso_model *model, iso_parameter *p, iso_type type, void *const *source);
/* Adds the node that fills it from `values`. */
void iso_add_packing(iso_graph *g, const iso_parameter *p, iso_tensor *values);

/* The device memory that iso_model_load has yet to take. */
size_t iso_model_missing_bytes(const iso_model *model);
iso_status iso_model_load(iso_model *model);
void iso_model_unload(iso_model *model);
/* Lets the runtime's helper, if there is one, take shares of the layers' frozen packs; and takes them back.
 */
iso_status iso_offer_weights(iso_model *model);
void iso_withdraw_weights(iso_model *model);
/* Brings the packs of a loaded model's trained matrices up to date. */
iso_status iso_model_refresh_packs(iso_model *model);
/* Loads the model, offers its weights and refreshes its packs. */
iso_status iso_model_prepare_inference(iso_model *model);

/* Values `first` to `first + count` of a slice as the model was opened: from the file, or from the seed. */
void iso_initial_values(const iso_model *model, const iso_parameter *p, int slice, size_t first, size_t count,
                        float *values);

/* A tensor on the device, f32 or bf16, with a parameter's shape: its values, a moment or a gradient. */
typedef struct {
    const iso_parameter *parameter;
    void *data; /* NULL stands for the initial values */
    iso_type type;
} iso_shadow;

static inline iso_shadow iso_current_values(const iso_parameter *p)
{
    return (iso_shadow){p, p->trained ? p->values.data : NULL, ISO_F32};
}

/* Values `first` to `first + count` of a slice, in the file's order and the shadow's type. */
iso_status iso_upload_slice(const iso_model *model, const iso_shadow *shadow, int slice, size_t first,
                            size_t count, const void *from);
iso_status iso_download_slice(const iso_model *model, const iso_shadow *shadow, int slice, size_t first,
                              size_t count, void *to);

/* For shadows that take turns in the same memory: called with each one's index, around its turn. */
typedef struct {
    iso_status (*before)(void *context, int index);
    iso_status (*after)(void *context, int index); /* only when reading */
    void *context;
} iso_shadow_hooks;

/* With an adapter, these go by the names in its file. All shadows have one type. `hooks` may be NULL. */
iso_status iso_write_shadows(const iso_model *model, const iso_shadow *shadows, int count,
                             const iso_shadow_hooks *hooks, const char *path, char sha256[65]);
iso_status iso_read_shadows(const iso_model *model, const iso_shadow *shadows, int count,
                            const iso_shadow_hooks *hooks, const char *path);

#endif
