/* Bringing a model's weights to the device, each in the one form that its uses need. */
#include <stdlib.h>

#include "graph/view.h"
#include "models/pack_cache.h"
#include "ops/ops.h"
#include "runtime/plan.h"

enum { PIECE = 1 << 18 }; /* values that pass through the host at a time */

void iso_model_unload(iso_model *model)
{
    iso_withdraw_weights(model);
    for (int i = 0; i < model->parameter_count; i++) {
        iso_buffer_free(model->runtime, &model->parameters[i].values);
        iso_buffer_free(model->runtime, &model->parameters[i].pack);
    }
    iso_unmap_file(&model->cached_packs);
    model->loaded = false;
    model->packed_updates = 0;
}

iso_status iso_model_thaw(iso_model *model)
{
    ISO_TRY(iso_check_trainable(model));
    for (iso_parameter *p = model->parameters; p < model->parameters + model->parameter_count; p++) {
        if (model->loaded && p->learns && !p->trained)
            iso_model_unload(model);
        p->trained = p->learns;
    }
    return ISO_OK;
}

/* The type in which the file's bytes can be used as they are; f32 if they must be converted. */
static iso_type source_type(const iso_parameter *p)
{
    const iso_stored_tensor *first = p->slices[0].stored;
    for (int s = 0; s < p->slice_count; s++)
        if (!first || p->slices[s].stored->type != first->type)
            return ISO_F32;
    return first && first->type == ISO_STORED_BF16  ? ISO_BF16
           : first && first->type == ISO_STORED_F16 ? ISO_F16
                                                    : ISO_F32;
}

bool iso_has_pack(const iso_model *model, const iso_parameter *p)
{
    return p->roles & ISO_MULTIPLIED && model->options.math != ISO_MATH_F32;
}

bool iso_holds_pack(const iso_model *model, const iso_parameter *p)
{
    return !p->trained && iso_has_pack(model, p);
}

static bool is_frozen_table(const iso_model *model, const iso_parameter *p)
{
    return !p->trained && p->roles & ISO_LOOKED_UP && (p->roles == ISO_LOOKED_UP || iso_holds_pack(model, p));
}

static bool is_mapped(const iso_model *model, const iso_parameter *p)
{
    return is_frozen_table(model, p) && model->runtime->backend->host_memory && p->slices[0].stored &&
           iso_is_contiguous(p, p->slices);
}

iso_type iso_values_type(const iso_model *model, const iso_parameter *p)
{
    return is_frozen_table(model, p) ? source_type(p) : iso_holds_pack(model, p) ? ISO_NONE : ISO_F32;
}

static size_t bytes_as(const iso_model *model, const iso_parameter *p, iso_type type)
{
    return model->runtime->backend->view_bytes(&(iso_view){.type = type, .rows = p->rows, .cols = p->cols});
}

iso_view iso_pack_view(const iso_model *model, const iso_parameter *p)
{
    return (iso_view){p->pack.data, NULL,    ISO_WEIGHT_ROWS,
                      p->rows,      p->cols, .x8 = model->options.math == ISO_MATH_X8};
}

size_t iso_pack_bytes(const iso_model *model, const iso_parameter *p)
{
    iso_view shape = iso_pack_view(model, p);
    shape.data = NULL;
    return model->runtime->backend->view_bytes(&shape);
}

size_t iso_model_missing_bytes(const iso_model *model)
{
    size_t bytes = 0;
    for (const iso_parameter *p = model->parameters;
         !model->loaded && p < model->parameters + model->parameter_count; p++) {
        if (iso_values_type(model, p) && !is_mapped(model, p))
            bytes += bytes_as(model, p, iso_values_type(model, p));
        if (iso_holds_pack(model, p))
            bytes += iso_pack_bytes(model, p);
    }
    return bytes;
}

typedef struct {
    iso_model *model;
    float *piece;
    iso_buffer staging; /* holds one matrix on its way to being packed */
} loader;

static iso_status upload_zeros(const loader *l, char *to, size_t bytes)
{
    iso_backend *backend = l->model->runtime->backend;
    const size_t most = ISO_MIN(bytes, PIECE * sizeof(float));
    memset(l->piece, 0, most);
    for (size_t at = 0; at < bytes; at += most)
        ISO_TRY(backend->upload(backend, to + at, l->piece, ISO_MIN(most, bytes - at)));
    return ISO_OK;
}

/* Fills all of `to`, what lies between slices included. */
static iso_status upload_values(const loader *l, const iso_parameter *p, iso_type type, char *to)
{
    const size_t unit = iso_value_bytes(type);
    if (!iso_is_covered(p))
        ISO_TRY(upload_zeros(l, to, (size_t)p->rows * p->cols * unit));
    for (int s = 0; s < p->slice_count; s++) {
        const iso_slice *slice = &p->slices[s];
        const size_t count = iso_slice_count(slice);
        for (size_t at = 0; at < count; at += PIECE) {
            const size_t n = ISO_MIN(PIECE, count - at);
            const void *from = l->piece;
            if (slice->stored && iso_stored_size(slice->stored->type) == unit)
                from = (const char *)slice->stored->data + at * unit;
            else
                iso_initial_values(l->model, p, s, at, n, l->piece);
            ISO_TRY(iso_upload_slice(l->model, &(iso_shadow){p, to, type}, s, at, n, from));
        }
        if (slice->stored)
            iso_stored_release(slice->stored, 0, count);
    }
    return ISO_OK;
}

void iso_add_packing(iso_graph *g, const iso_parameter *p, iso_tensor *values)
{
    iso_tensor *pack = iso_weight_pack(g, values);
    pack->storage = ISO_EXTERNAL;
    pack->home = &p->pack.data;
}

static void add_packing(iso_plan *plan, const iso_parameter *p, iso_type type, void *const *source)
{
    iso_add_packing(&plan->graph, p, iso_external(&plan->graph, "", type, p->rows, p->cols, source));
}

iso_status iso_pack_from(iso_model *model, iso_parameter *p, iso_type type, void *const *source)
{
    iso_plan plan = {.graph.math = model->options.math};
    add_packing(&plan, p, type, source);
    return iso_plan_run_once(&plan, model->runtime);
}

static iso_status allocate_parameter(iso_model *model, iso_parameter *p)
{
    const iso_type type = iso_values_type(model, p);
    if (is_mapped(model, p))
        p->values.data = (void *)p->slices[0].stored->data;
    else if (type)
        ISO_TRY(iso_buffer_allocate(model->runtime, bytes_as(model, p, type), &p->values));
    return iso_holds_pack(model, p) && !p->pack.data
               ? iso_buffer_allocate(model->runtime, iso_pack_bytes(model, p), &p->pack)
               : ISO_OK;
}

/* Reading a tensor maps some of its neighbours too, after they may have been released. */
static void release_file(const iso_model *model)
{
    for (size_t i = 0; model->file && i < iso_safetensors_count(model->file); i++)
        iso_release_pages(iso_safetensors_at(model->file, i)->data, iso_safetensors_at(model->file, i)->size);
}

static iso_status load_parameter(loader *l, iso_parameter *p)
{
    iso_model *model = l->model;
    const iso_type type = iso_values_type(model, p);
    if (type && !is_mapped(model, p))
        ISO_TRY(upload_values(l, p, type, p->values.data));
    if (!p->pack.bytes)
        return ISO_OK;
    if (type)
        return iso_pack_from(model, p, type, &p->values.data);
    const size_t bytes = bytes_as(model, p, source_type(p));
    if (l->staging.bytes < bytes || l->staging.bytes > 8 * bytes + (64 << 20)) {
        iso_buffer_free(model->runtime, &l->staging);
        ISO_TRY(iso_buffer_allocate(model->runtime, bytes, &l->staging));
    }
    ISO_TRY(upload_values(l, p, source_type(p), l->staging.data));
    return iso_pack_from(model, p, source_type(p), &l->staging.data);
}

iso_status iso_model_load(iso_model *model)
{
    if (model->loaded)
        return ISO_OK;
    loader l = {model, malloc(PIECE * sizeof(float))};
    iso_pack_cache cache = {0};
    iso_status status = l.piece ? iso_find_packs(model, &cache) : iso_no_memory();
    for (int i = 0; !status && i < model->parameter_count; i++)
        status = allocate_parameter(model, &model->parameters[i]);
    /* Backwards, so that the head, which needs the most staging, is done while memory is still empty. */
    for (int i = model->parameter_count; !status && i-- > 0;)
        status = load_parameter(&l, &model->parameters[i]);
    iso_buffer_free(model->runtime, &l.staging);
    release_file(model);
    free(l.piece);
    if (status)
        iso_model_unload(model);
    else
        iso_keep_packs(model, &cache);
    free(cache.parts.items);
    model->loaded = !status;
    model->loads++;
    return status;
}

iso_status iso_model_prepare_inference(iso_model *model)
{
    ISO_TRY(iso_model_load(model));
    ISO_TRY(iso_offer_weights(model));
    return iso_model_refresh_packs(model);
}

iso_status iso_model_refresh_packs(iso_model *model)
{
    if (model->packed_updates == model->updates + 1)
        return ISO_OK;
    iso_parameter *first = model->parameters, *end = first + model->parameter_count;
    for (iso_parameter *p = first; p < end; p++)
        if (iso_has_pack(model, p) && !p->pack.data)
            ISO_TRY(iso_buffer_allocate(model->runtime, iso_pack_bytes(model, p), &p->pack));
    iso_plan plan = {.graph.math = model->options.math};
    for (iso_parameter *p = first; p < end; p++)
        if (p->trained && iso_has_pack(model, p))
            add_packing(&plan, p, ISO_F32, &p->values.data);
    if (plan.graph.status || plan.graph.nodes.count)
        ISO_TRY(iso_plan_run_once(&plan, model->runtime));
    model->packed_updates = model->updates + 1;
    return ISO_OK;
}
