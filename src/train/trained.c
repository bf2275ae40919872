#include "train/trained.h"

#include <stdlib.h>

#include "graph/view.h"

static size_t values_of(const iso_trained *entry)
{
    return (size_t)entry->parameter->rows * entry->parameter->cols;
}

/* Each parameter starts with another rank, so that small ones are spread evenly. */
iso_shard iso_shard_of_rank(const iso_trained *entry, int rank, int ranks)
{
    const size_t values = values_of(entry), chunks = ISO_CEIL_DIV(values, ISO_SQUARES_CHUNK);
    const size_t turn = (size_t)(rank + entry->first_chunk) % ranks;
    const size_t first = chunks * turn / ranks * ISO_SQUARES_CHUNK;
    const size_t end = chunks * (turn + 1) / ranks * ISO_SQUARES_CHUNK;
    return (iso_shard){first, ISO_MIN(end, values) - first};
}

static size_t moment_bytes(const iso_trained_list *list, const iso_trained *entry, int moment)
{
    return entry->own.count * iso_value_bytes(list->moment_types[moment]);
}

static size_t mask_bytes(const iso_trained *entry)
{
    return entry->mask == &entry->own_mask ? sizeof(float) * entry->parameter->rows * entry->parameter->cols
                                           : 0;
}

static bool have_same_blocks(const iso_parameter *p, const iso_parameter *q)
{
    bool same = p->rows == q->rows && p->cols == q->cols && p->slice_count == q->slice_count;
    for (int s = 0; same && s < p->slice_count; s++)
        same = p->slices[s].offset == q->slices[s].offset && p->slices[s].shape[0] == q->slices[s].shape[0];
    return same;
}

/* Layers that are adapted alike share their masks. */
static void choose_masks(iso_trained_list *list)
{
    for (iso_trained *entry = list->items; entry < list->items + list->count; entry++) {
        if (!(entry->parameter->roles & ISO_FACTOR_B) || iso_is_covered(entry->parameter))
            continue;
        entry->mask = &entry->own_mask;
        for (const iso_trained *other = list->items; other < entry; other++)
            if (other->mask && have_same_blocks(other->parameter, entry->parameter))
                entry->mask = other->mask;
    }
}

static iso_status load_mask(iso_runtime *runtime, iso_trained *entry)
{
    const iso_parameter *p = entry->parameter;
    const size_t bytes = mask_bytes(entry);
    if (!bytes)
        return ISO_OK;
    ISO_TRY(iso_buffer_allocate(runtime, bytes, &entry->own_mask));
    float *mask = calloc(1, bytes);
    if (!mask)
        return iso_no_memory();
    for (const iso_slice *s = p->slices; s < p->slices + p->slice_count; s++)
        for (size_t i = 0; i < iso_slice_count(s); i++)
            mask[iso_slice_place(p, s, i)] = 1;
    const iso_status status = runtime->backend->upload(runtime->backend, entry->own_mask.data, mask, bytes);
    free(mask);
    return status;
}

iso_status iso_list_trained(const iso_model *model, iso_moments moments, iso_trained_list *list)
{
    const iso_ranks *ranks = model->runtime->ranks;
    *list = (iso_trained_list){.moment_types = {moments >= ISO_MOMENTS_BF16_M ? ISO_BF16 : ISO_F32,
                                                moments >= ISO_MOMENTS_BF16 ? ISO_BF16 : ISO_F32},
                               .runtime = model->runtime};
    for (const iso_parameter *p = model->parameters; p < model->parameters + model->parameter_count; p++) {
        if (!p->trained)
            continue;
        iso_trained entry = {p, list->chunks};
        entry.own = iso_shard_of_rank(&entry, ranks ? ranks->rank : 0, ranks ? ranks->count : 1);
        list->chunks += (int)ISO_CEIL_DIV(values_of(&entry), ISO_SQUARES_CHUNK);
        ISO_TRY(iso_push(list, entry));
    }
    choose_masks(list);
    return ISO_OK;
}

size_t iso_trained_bytes(const iso_trained_list *list)
{
    size_t bytes = 0;
    for (const iso_trained *entry = list->items; entry < list->items + list->count; entry++)
        bytes += moment_bytes(list, entry, 0) + moment_bytes(list, entry, 1) + mask_bytes(entry);
    return bytes;
}

iso_status iso_load_trained(iso_trained_list *list)
{
    for (iso_trained *entry = list->items; entry < list->items + list->count; entry++) {
        ISO_TRY(load_mask(list->runtime, entry));
        for (int i = 0; i < 2 && entry->own.count; i++)
            ISO_TRY(iso_buffer_allocate(list->runtime, moment_bytes(list, entry, i), &entry->moments[i]));
    }
    return ISO_OK;
}

void iso_free_trained(iso_trained_list *list)
{
    for (size_t i = 0; i < list->count; i++) {
        iso_buffer_free(list->runtime, &list->items[i].moments[0]);
        iso_buffer_free(list->runtime, &list->items[i].moments[1]);
        iso_buffer_free(list->runtime, &list->items[i].own_mask);
    }
    free(list->items);
}

void iso_update_trained(iso_graph *g, const iso_trained_list *list, const iso_trained *entry,
                        iso_tensor *weight, iso_tensor *gradient, iso_tensor *clip, iso_tensor *constants)
{
    iso_updated update = {weight, gradient, .site = (uint32_t)(entry - list->items) + 1,
                          .decays = !(entry->parameter->roles & (ISO_NORM | ISO_BIAS)),
                          .first = entry->own.first};
    update.m =
        iso_external(g, "m", list->moment_types[0], weight->rows, weight->cols, &entry->moments[0].data);
    update.v =
        iso_external(g, "v", list->moment_types[1], weight->rows, weight->cols, &entry->moments[1].data);
    iso_adamw_update(g, update, clip, constants);
}
