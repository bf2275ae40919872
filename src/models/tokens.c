/* Filling a plan's inputs with documents. */
#include "models/llama.h"

int32_t *iso_llama_live(const iso_llama *llama, const iso_tensor *t)
{
    return &((iso_axis *)iso_plan_host(&llama->plan, t->axis))->live;
}

void iso_llama_start(iso_llama *llama)
{
    *iso_llama_live(llama, llama->ids) = *iso_llama_live(llama, llama->runs) = 0;
    if (llama->overlap.sources)
        *iso_llama_live(llama, llama->overlap.sources) = 0;
}

int iso_llama_rows(const iso_llama *llama)
{
    return *iso_llama_live(llama, llama->ids);
}

void iso_llama_add_rows(iso_llama *llama, const int32_t *ids, int count, int position)
{
    const int row = iso_llama_rows(llama);
    int32_t *row_ids = iso_plan_host(&llama->plan, llama->ids);
    int32_t *positions = iso_plan_host(&llama->plan, llama->positions);
    for (int i = 0; i < count; i++) {
        row_ids[row + i] = ids ? ids[i] : -1;
        positions[row + i] = ids ? position + i : 0;
    }
    *iso_llama_live(llama, llama->ids) += count;
}

void iso_llama_add_runs(iso_llama *llama, iso_run whole)
{
    iso_run *runs = iso_plan_host(&llama->plan, llama->runs);
    for (int done = 0, n; done < whole.count; done += n) {
        n = ISO_MIN(whole.count - done, ISO_RUN - (whole.position + done) % ISO_RUN);
        runs[(*iso_llama_live(llama, llama->runs))++] = (iso_run){
            whole.row + done, n, whole.length ? whole.position + done : 0, whole.length, whole.pages};
    }
}

/* NULL ids are padding. */
void iso_llama_append(iso_llama *llama, const int32_t *ids, int count, int position, int pages)
{
    iso_llama_add_runs(llama,
                       (iso_run){iso_llama_rows(llama), count, position, ids ? position + count : 0, pages});
    iso_llama_add_rows(llama, ids, count, position);
}

void iso_llama_pad_tile(iso_llama *llama)
{
    const int rows = iso_llama_rows(llama);
    iso_llama_append(llama, NULL, ISO_ROUND_UP(rows, ISO_BLOCK) - rows, 0, 0);
}

iso_status iso_check_ids(const iso_model *model, const int32_t *ids, int count)
{
    for (int i = 0; i < count; i++)
        if (ids[i] < 0 || ids[i] >= model->config.vocab)
            return iso_fail(ISO_INVALID, "token %d has id %d, but the model's vocabulary has %d entries", i,
                            ids[i], model->config.vocab);
    return ISO_OK;
}

iso_status iso_model_sampling(const iso_model *model, iso_sampling_defaults *defaults)
{
    return iso_generation_read(model->folder, defaults);
}
