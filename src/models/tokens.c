/* Filling a plan's inputs with documents. */
#include "models/llama.h"

static int32_t *live_count(const iso_llama *llama, const iso_tensor *t)
{
    return &((iso_axis *)iso_plan_host(&llama->plan, t->axis))->live;
}

void iso_llama_start(iso_llama *llama)
{
    *live_count(llama, llama->ids) = *live_count(llama, llama->runs) = 0;
}

int iso_llama_rows(const iso_llama *llama)
{
    return *live_count(llama, llama->ids);
}

/* NULL ids are padding. */
void iso_llama_append(iso_llama *llama, const int32_t *ids, int count, int position, int pages)
{
    const int row = iso_llama_rows(llama);
    int32_t *row_ids = iso_plan_host(&llama->plan, llama->ids);
    int32_t *positions = iso_plan_host(&llama->plan, llama->positions);
    iso_run *runs = iso_plan_host(&llama->plan, llama->runs);
    for (int i = 0; i < count; i++) {
        row_ids[row + i] = ids ? ids[i] : -1;
        positions[row + i] = ids ? position + i : 0;
    }
    for (int done = 0, n; done < count; done += n) {
        n = ISO_MIN(count - done, ISO_RUN - (position + done) % ISO_RUN);
        runs[(*live_count(llama, llama->runs))++] =
            ids ? (iso_run){row + done, n, position + done, position + count, pages}
                : (iso_run){row + done, n};
    }
    *live_count(llama, llama->ids) += count;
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
