/* Weights, moments and gradients as safetensors files, under the names that transformers uses. */
#include <float.h>
#include <stdlib.h>

#include "arith/control.h"
#include "base/output.h"
#include "formats/side_files.h"
#include "graph/view.h"
#include "models/delta.h"

enum { PIECE = 1 << 18, BF16_EXPONENT = 0x7F80 };

/* A model must be finite, and a merged one has the adapter added into the base's tensors. */
typedef enum { TRAINER_STATE, MODEL, MERGED_MODEL } content;

typedef struct {
    const iso_model *model;
    iso_stored_type type;
    content holds;
    iso_safetensors_writer *writer;
    float wide[PIECE];
    uint16_t narrow[PIECE];
} output;

/* Empty for a slice that the file leaves out. */
static const char *name_in_file(const iso_model *model, const iso_slice *slice, content holds)
{
    return model->adapter.rank && holds != MERGED_MODEL ? slice->adapter_name : slice->name;
}

/* An update can overflow although its loss and gradients were finite, and so can rounding to bf16. */
static bool piece_is_finite(const output *o, size_t count)
{
    int finite = 1;
    for (size_t i = 0; o->type == ISO_STORED_F32 && i < count; i++)
        finite &= fabsf(o->wide[i]) <= FLT_MAX;
    for (size_t i = 0; o->type == ISO_STORED_BF16 && i < count; i++)
        finite &= (o->narrow[i] & BF16_EXPONENT) != BF16_EXPONENT;
    return finite;
}

static iso_status write_values(output *o, const iso_shadow *shadow, int s, const iso_delta *delta)
{
    const iso_slice *slice = &shadow->parameter->slices[s];
    const size_t count = iso_slice_count(slice);
    const bool wide = shadow->type == ISO_F32;
    for (size_t at = 0; at < count; at += PIECE) {
        const size_t n = ISO_MIN(PIECE, count - at);
        ISO_TRY(iso_download_slice(o->model, shadow, s, at, n, wide ? (void *)o->wide : o->narrow));
        iso_delta_add(delta, at, n, o->wide);
        for (size_t i = 0; wide && o->type == ISO_STORED_BF16 && i < n; i++)
            o->narrow[i] = iso_to_bf16(o->wide[i]);
        if (o->holds != TRAINER_STATE && !piece_is_finite(o, n))
            return iso_fail(ISO_DIVERGED, "%s is not finite", name_in_file(o->model, slice, o->holds));
        ISO_TRY(iso_safetensors_append(o->writer, o->type == ISO_STORED_F32 ? (void *)o->wide : o->narrow,
                                       n * iso_stored_size(o->type)));
    }
    if (!shadow->data && slice->stored)
        iso_stored_release(slice->stored, 0, count);
    return ISO_OK;
}

static iso_status write_slice(output *o, const iso_shadow *shadow, int s)
{
    iso_delta delta = {0};
    iso_status status =
        o->holds == MERGED_MODEL ? iso_delta_open(o->model, shadow->parameter, s, &delta) : ISO_OK;
    if (!status && *name_in_file(o->model, &shadow->parameter->slices[s], o->holds))
        status = write_values(o, shadow, s, &delta);
    iso_delta_close(&delta);
    return status;
}

static iso_status write_file(const iso_model *model, const iso_shadow *shadows, int count,
                             const iso_shadow_hooks *hooks, iso_stored_type type, content holds,
                             const char *path, char sha256[65])
{
    iso_stored_tensor *tensors = calloc(count * ISO_COUNT(shadows->parameter->slices) + 1, sizeof *tensors);
    output *o = calloc(1, sizeof *o);
    if (!tensors || !o) {
        free(tensors);
        free(o);
        return iso_no_memory();
    }
    o->model = model, o->type = type, o->holds = holds;
    size_t listed = 0;
    for (int i = 0; i < count; i++)
        for (int s = 0; s < shadows[i].parameter->slice_count; s++) {
            const iso_slice *slice = &shadows[i].parameter->slices[s];
            const char *name = name_in_file(model, slice, holds);
            if (*name)
                tensors[listed++] =
                    (iso_stored_tensor){name, type, slice->rank, {slice->shape[0], slice->shape[1]}};
        }
    iso_status status = iso_safetensors_create(path, tensors, listed, NULL, &o->writer);
    for (int i = 0; !status && i < count; i++) {
        status = hooks ? hooks->before(hooks->context, i) : ISO_OK;
        for (int s = 0; !status && s < shadows[i].parameter->slice_count; s++)
            status = write_slice(o, &shadows[i], s);
    }
    if (status)
        iso_safetensors_discard(o->writer);
    else
        status = iso_safetensors_finish(o->writer, sha256);
    free(tensors);
    free(o);
    return status;
}

static iso_stored_type type_in_file(const iso_shadow *shadow)
{
    return shadow->type == ISO_F32 ? ISO_STORED_F32 : ISO_STORED_BF16;
}

iso_status iso_write_shadows(const iso_model *model, const iso_shadow *shadows, int count,
                             const iso_shadow_hooks *hooks, const char *path, char sha256[65])
{
    return write_file(model, shadows, count, hooks, type_in_file(shadows), TRAINER_STATE, path, sha256);
}

/* Checks a slice's tensor, and with `upload` takes its values. */
static iso_status read_slice(const iso_model *model, const iso_safetensors *file, const iso_shadow *shadow,
                             int s, bool upload)
{
    const iso_slice *slice = &shadow->parameter->slices[s];
    const iso_stored_type type = type_in_file(shadow);
    const iso_stored_tensor *t;
    ISO_TRY(iso_safetensors_require(file, name_in_file(model, slice, TRAINER_STATE), slice->rank,
                                    slice->shape, &t));
    if (t->type != type)
        return iso_fail(ISO_INVALID, "%s: tensor \"%s\" is %s, but this run holds it as %s", t->path, t->name,
                        t->type_name, iso_stored_name(type));
    if (!upload)
        return ISO_OK;
    ISO_TRY(iso_upload_slice(model, shadow, s, 0, t->count, t->data));
    iso_stored_release(t, 0, t->count);
    return ISO_OK;
}

static iso_status read_shadow(const iso_model *model, const iso_safetensors *file, const iso_shadow *shadows,
                              int index, const iso_shadow_hooks *hooks, bool upload)
{
    if (hooks && upload)
        ISO_TRY(hooks->before(hooks->context, index));
    for (int s = 0; s < shadows[index].parameter->slice_count; s++)
        ISO_TRY(read_slice(model, file, &shadows[index], s, upload));
    return hooks && upload ? hooks->after(hooks->context, index) : ISO_OK;
}

iso_status iso_read_shadows(const iso_model *model, const iso_shadow *shadows, int count,
                            const iso_shadow_hooks *hooks, const char *path)
{
    iso_safetensors *file;
    ISO_TRY(iso_safetensors_open(path, &file));
    iso_status status = ISO_OK;
    for (int upload = 0; upload <= 1; upload++)
        for (int i = 0; !status && i < count; i++)
            status = read_shadow(model, file, shadows, i, hooks, upload);
    iso_safetensors_close(file);
    return status;
}

static iso_stored_type stored_type(iso_save_dtype dtype)
{
    return dtype == ISO_SAVE_BF16 ? ISO_STORED_BF16 : ISO_STORED_F32;
}

/* An adapter that changes the embedding or the head leaves two matrices where the base has one. */
static bool stays_tied(const iso_model *model)
{
    return model->config.tied && !model->embedding->a && !model->head->a &&
           !*model->embedding->slices->adapter_name && !*model->head->slices->adapter_name;
}

static iso_status write_weights(const iso_model *model, const char *folder, iso_save_dtype dtype, bool merges,
                                char sha256[65])
{
    ISO_DEFAULT_FLOATS;
    char path[PATH_MAX];
    ISO_TRY(
        iso_path_join(path, folder, model->adapter.rank && !merges ? ISO_ADAPTER_WEIGHTS : ISO_WEIGHTS_FILE));
    iso_shadow *shadows = calloc(model->parameter_count, sizeof *shadows);
    if (!shadows)
        return iso_no_memory();
    int count = 0;
    for (const iso_parameter *p = model->parameters; p < model->parameters + model->parameter_count; p++)
        if (!merges || iso_is_in_base(model, p) || (p == model->head && !stays_tied(model)))
            shadows[count++] = iso_current_values(p);
    const iso_status status = write_file(model, shadows, count, NULL, stored_type(dtype),
                                         merges ? MERGED_MODEL : MODEL, path, sha256);
    free(shadows);
    return status;
}

/* The adapter's tokenizer, if it has one, takes the place of the base's. How to generate stays the base's. */
static iso_status copy_text_files(const iso_model *model, const char *folder)
{
    char from[PATH_MAX], to[PATH_MAX];
    ISO_TRY(iso_copy_tokenizer_files(iso_text_folder(model->folder, model->adapter_folder), folder));
    ISO_TRY(iso_path_join(from, model->folder, "generation_config.json"));
    ISO_TRY(iso_path_join(to, folder, "generation_config.json"));
    return iso_is_file(from) ? iso_copy_file(from, to) : iso_remove_file(to);
}

iso_status iso_model_save(iso_model *model, const char *folder, iso_save_dtype dtype, char sha256[65])
{
    ISO_TRY(write_weights(model, folder, dtype, false, sha256));
    if (!model->adapter.rank)
        return iso_copy_side_files(model->folder, folder, stored_type(dtype), model->config.tied);
    char path[PATH_MAX];
    ISO_TRY(iso_path_join(path, folder, ISO_ADAPTER_CONFIG));
    ISO_TRY(iso_json_save(path, model->adapter.json));
    return copy_text_files(model, folder);
}

static iso_status refuse_entry(void *context, const char *folder, const char *name)
{
    (void)context, (void)name;
    return iso_fail(ISO_INVALID, "%s is not empty, and merging replaces no file; choose another --out",
                    folder);
}

iso_status iso_model_merge(iso_model *model, const char *folder, iso_save_dtype dtype, char sha256[65])
{
    if (!model->adapter.rank)
        return iso_fail(ISO_INVALID, "%s has no adapter to merge; name one with --adapter", model->folder);
    ISO_TRY(iso_make_folders(folder));
    ISO_TRY(iso_visit_folder(folder, refuse_entry, NULL));
    ISO_TRY(write_weights(model, folder, dtype, true, sha256));
    ISO_TRY(iso_copy_side_files(model->folder, folder, stored_type(dtype), stays_tied(model)));
    return copy_text_files(model, folder);
}
