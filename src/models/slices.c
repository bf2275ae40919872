/* Moving a file's tensors between the host and their places inside parameters on the device. */
#include <stdlib.h>

#include "graph/view.h"
#include "models/model.h"

bool iso_is_covered(const iso_parameter *p)
{
    size_t count = 0;
    for (int s = 0; s < p->slice_count; s++)
        count += iso_slice_count(&p->slices[s]);
    return count == (size_t)p->rows * p->cols;
}

bool iso_is_contiguous(const iso_parameter *p, const iso_slice *slice)
{
    return slice->rank == 1 || (!slice->transposed && slice->shape[1] == p->cols);
}

size_t iso_slice_place(const iso_parameter *p, const iso_slice *slice, size_t index)
{
    const size_t row = index / slice->shape[1], col = index % slice->shape[1];
    return slice->offset + (slice->transposed ? col * p->cols + row : row * p->cols + col);
}

/* One of `from` and `to` is NULL. Only an adapter's factors are scattered, and they are small enough to pass
 * through the host whole. */
static iso_status transfer(const iso_model *model, const iso_shadow *shadow, const iso_slice *slice,
                           size_t first, size_t count, const char *from, char *to)
{
    iso_backend *backend = model->runtime->backend;
    const iso_parameter *p = shadow->parameter;
    const size_t unit = iso_value_bytes(shadow->type), bytes = (size_t)p->rows * p->cols * unit;
    if (iso_is_contiguous(p, slice)) {
        char *at = (char *)shadow->data + (slice->offset + first) * unit;
        return from ? backend->upload(backend, at, from, count * unit)
                    : backend->download(backend, to, at, count * unit);
    }
    char *whole = malloc(bytes);
    iso_status status = whole ? backend->download(backend, whole, shadow->data, bytes) : iso_no_memory();
    for (size_t i = 0; !status && i < count; i++) {
        char *at = whole + iso_slice_place(p, slice, first + i) * unit;
        memcpy(from ? at : to + i * unit, from ? from + i * unit : at, unit);
    }
    if (!status && from)
        status = backend->upload(backend, shadow->data, whole, bytes);
    free(whole);
    return status;
}

iso_status iso_upload_slice(const iso_model *model, const iso_shadow *shadow, int slice, size_t first,
                            size_t count, const void *from)
{
    return transfer(model, shadow, &shadow->parameter->slices[slice], first, count, from, NULL);
}

iso_status iso_download_slice(const iso_model *model, const iso_shadow *shadow, int slice, size_t first,
                              size_t count, void *to)
{
    if (shadow->data)
        return transfer(model, shadow, &shadow->parameter->slices[slice], first, count, NULL, to);
    iso_initial_values(model, shadow->parameter, slice, first, count, to);
    return ISO_OK;
}
