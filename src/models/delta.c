#include "models/delta.h"

#include <stdlib.h>

#include "arith/sums.h"

static iso_status read_factor(const iso_model *model, const iso_parameter *factor, int slice, bool transpose,
                              float **values)
{
    const iso_slice *s = &factor->slices[slice];
    const size_t count = iso_slice_count(s);
    const iso_shadow shadow = iso_current_values(factor);
    float *read = malloc(count * sizeof *read);
    *values = malloc(count * sizeof **values);
    const iso_status status =
        read && *values ? iso_download_slice(model, &shadow, slice, 0, count, read) : iso_no_memory();
    for (size_t i = 0; !status && i < count; i++)
        (*values)[transpose ? i % s->shape[1] * s->shape[0] + i / s->shape[1] : i] = read[i];
    free(read);
    return status;
}

/* A projection gains B A, and the embedding its transpose. */
iso_status iso_delta_open(const iso_model *model, const iso_parameter *p, int slice, iso_delta *delta)
{
    *delta = (iso_delta){.rank = model->adapter.rank, .cols = p->cols, .scale = model->adapter.scale};
    if (!p->a || !p->slices[slice].targeted)
        return ISO_OK;
    int factor_slice = 0;
    for (int s = 0; s < slice; s++)
        factor_slice += p->slices[s].targeted;
    const bool table = p == model->embedding;
    ISO_TRY(read_factor(model, table ? p->a : p->b, factor_slice, table, &delta->left));
    ISO_TRY(read_factor(model, table ? p->b : p->a, factor_slice, table, &delta->right));
    return (delta->sums = malloc(p->cols * sizeof *delta->sums)) ? ISO_OK : iso_no_memory();
}

void iso_delta_close(iso_delta *delta)
{
    free(delta->left);
    free(delta->right);
    free(delta->sums);
}

void iso_delta_add(const iso_delta *delta, size_t first, size_t count, float *values)
{
    for (size_t done = 0, n; delta->sums && done < count; done += n) {
        const size_t row = (first + done) / delta->cols, col = (first + done) % delta->cols;
        n = ISO_MIN(count - done, delta->cols - col);
        memset(delta->sums, 0, n * sizeof *delta->sums);
        for (size_t k = 0; k < (size_t)delta->rank; k++)
            iso_add_scaled(delta->sums, delta->left[row * delta->rank + k],
                           delta->right + k * delta->cols + col, (int)n);
        iso_add_scaled(values + done, delta->scale, delta->sums, (int)n);
    }
}
