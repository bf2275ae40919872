/* Weights, moments and gradients as safetensors files, under the names that transformers uses. */
#include <stdlib.h>

#include "arith/control.h"
#include "graph/view.h"
#include "models/model.h"

enum { PIECE = 1 << 18 };

typedef struct {
    float wide[PIECE];
    uint16_t narrow[PIECE];
} piece;

static iso_status write_slice(const iso_model *model, const iso_shadow *shadow, int s, iso_stored_type type,
                              piece *buffer, iso_safetensors_writer *writer)
{
    iso_backend *backend = model->runtime->backend;
    const iso_slice *slice = &shadow->parameter->slices[s];
    const size_t count = iso_slice_count(slice), unit = iso_value_bytes(shadow->type);
    const bool wide = !shadow->data || shadow->type == ISO_F32;
    for (size_t at = 0; at < count; at += PIECE) {
        const size_t n = ISO_MIN(PIECE, count - at);
        if (shadow->data)
            ISO_TRY(backend->download(backend, wide ? (void *)buffer->wide : buffer->narrow,
                                      (char *)shadow->data + (slice->offset + at) * unit, n * unit));
        else
            iso_initial_values(model, shadow->parameter, s, at, n, buffer->wide);
        for (size_t i = 0; wide && type == ISO_STORED_BF16 && i < n; i++)
            buffer->narrow[i] = iso_to_bf16(buffer->wide[i]);
        ISO_TRY(iso_safetensors_append(writer, type == ISO_STORED_F32 ? (void *)buffer->wide : buffer->narrow,
                                       n * iso_stored_size(type)));
    }
    return ISO_OK;
}

iso_status iso_write_shadows(const iso_model *model, const iso_shadow *shadows, int count,
                             iso_stored_type type, const char *path, char sha256[65])
{
    iso_stored_tensor *tensors = calloc(count * ISO_COUNT(shadows->parameter->slices), sizeof *tensors);
    piece *buffer = malloc(sizeof *buffer);
    size_t listed = 0;
    for (int i = 0; tensors && i < count; i++)
        for (int s = 0; s < shadows[i].parameter->slice_count; s++) {
            const iso_slice *slice = &shadows[i].parameter->slices[s];
            tensors[listed++] =
                (iso_stored_tensor){slice->name, type, slice->rank, {slice->shape[0], slice->shape[1]}};
        }
    iso_safetensors_writer *writer = NULL;
    iso_status status =
        tensors && buffer ? iso_safetensors_create(path, tensors, listed, NULL, &writer) : iso_no_memory();
    for (int i = 0; !status && i < count; i++)
        for (int s = 0; !status && s < shadows[i].parameter->slice_count; s++)
            status = write_slice(model, &shadows[i], s, type, buffer, writer);
    if (status)
        iso_safetensors_discard(writer);
    else
        status = iso_safetensors_finish(writer, sha256);
    free(tensors);
    free(buffer);
    return status;
}

/* Checks a slice's tensor, and with `upload` takes its values. */
static iso_status read_slice(const iso_model *model, const iso_safetensors *file, const iso_shadow *shadow,
                             const iso_slice *slice, bool upload)
{
    const iso_stored_type type = shadow->type == ISO_F32 ? ISO_STORED_F32 : ISO_STORED_BF16;
    const iso_stored_tensor *t;
    ISO_TRY(iso_safetensors_require(file, slice->name, slice->rank, slice->shape, &t));
    if (t->type != type)
        return iso_fail(ISO_INVALID, "%s: tensor \"%s\" is %s, but this run holds it as %s", t->path, t->name,
                        t->type_name, iso_stored_name(type));
    if (!upload)
        return ISO_OK;
    iso_backend *backend = model->runtime->backend;
    ISO_TRY(backend->upload(backend, (char *)shadow->data + slice->offset * iso_stored_size(type), t->data,
                            t->size));
    iso_stored_release(t, 0, t->count);
    return ISO_OK;
}

iso_status iso_read_shadows(const iso_model *model, const iso_shadow *shadows, int count, const char *path)
{
    iso_safetensors *file;
    ISO_TRY(iso_safetensors_open(path, &file));
    iso_status status = ISO_OK;
    for (int upload = 0; upload <= 1; upload++)
        for (int i = 0; !status && i < count; i++)
            for (int s = 0; !status && s < shadows[i].parameter->slice_count; s++)
                status = read_slice(model, file, &shadows[i], &shadows[i].parameter->slices[s], upload);
    iso_safetensors_close(file);
    return status;
}

iso_status iso_model_save(iso_model *model, const char *folder, iso_save_dtype dtype, char sha256[65])
{
    ISO_DEFAULT_FLOATS;
    const iso_stored_type type = dtype == ISO_SAVE_BF16 ? ISO_STORED_BF16 : ISO_STORED_F32;
    char path[PATH_MAX];
    ISO_TRY(iso_path_join(path, folder, ISO_WEIGHTS_FILE));
    iso_shadow *shadows = calloc(model->parameter_count, sizeof *shadows);
    if (!shadows)
        return iso_no_memory();
    for (int i = 0; i < model->parameter_count; i++) {
        const iso_parameter *p = &model->parameters[i];
        shadows[i] = (iso_shadow){p, p->trained ? p->values.data : NULL, ISO_F32};
    }
    const iso_status status = iso_write_shadows(model, shadows, model->parameter_count, type, path, sha256);
    free(shadows);
    return status ? status : iso_copy_side_files(model->folder, folder, type, model->config.tied);
}
