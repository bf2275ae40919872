#include "models/pack_cache.h"

#include <stdlib.h>

#include "arith/random.h"
#include "base/digest.h"

enum { WORTH_CACHING = 32 << 20, SAMPLE_ROWS = 70, SAMPLE_COLS = 330 };

/* An adapter's own tensors stay out, so that one entry serves the base under every adapter. */
static bool is_cached(const iso_model *model, const iso_parameter *p)
{
    bool cached = iso_holds_pack(model, p) && !(p->roles & (ISO_FACTOR_A | ISO_FACTOR_B));
    for (int s = 0; cached && s < p->slice_count; s++)
        cached = p->slices[s].stored && !p->slices[s].saved_whole;
    return cached;
}

static bool choose_folder(size_t bytes, char folder[PATH_MAX])
{
    const char *chosen = getenv("ISOBIT_PACK_CACHE");
    if (chosen && *chosen)
        return strcasecmp(chosen, "off") != 0 && !iso_path_format(folder, "%s", chosen);
    return bytes >= WORTH_CACHING && iso_disk_cache_folder("packs", folder);
}

/* The pack of a fixed matrix stands for the layout, so no build can read another's differently. */
static iso_status add_layout(iso_model *model, iso_digest *digest)
{
    iso_parameter sample = {.rows = SAMPLE_ROWS, .cols = SAMPLE_COLS};
    ISO_TRY(iso_buffer_allocate(model->runtime, sizeof(float) * SAMPLE_ROWS * SAMPLE_COLS, &sample.values));
    for (int i = 0; i < SAMPLE_ROWS * SAMPLE_COLS; i++)
        ((float *)sample.values.data)[i] = (float)((int)(iso_hash(i) % 201) - 100) * (i % 23 ? 1.f : 30.f);
    iso_status status = iso_buffer_allocate(model->runtime, iso_pack_bytes(model, &sample), &sample.pack);
    if (!status)
        status = iso_pack_from(model, &sample, ISO_F32, &sample.values.data);
    if (!status)
        status = iso_digest_add(digest, sample.pack.data, sample.pack.bytes);
    iso_buffer_free(model->runtime, &sample.values);
    iso_buffer_free(model->runtime, &sample.pack);
    return status;
}

static iso_status add_slices(const iso_parameter *p, iso_digest *digest, bool *settled)
{
    for (const iso_slice *s = p->slices; s < p->slices + p->slice_count; s++) {
        const int64_t place[] = {p->rows, p->cols, (int64_t)s->offset};
        *settled &= s->stored->stamp.settled;
        ISO_TRY(iso_digest_add(digest, place, sizeof place));
        ISO_TRY(iso_digest_add(digest, s->stored->stamp.numbers, sizeof s->stored->stamp.numbers));
        ISO_TRY(iso_digest_add(digest, s->stored->name, strlen(s->stored->name) + 1));
    }
    return ISO_OK;
}

static iso_status make_key(iso_model *model, iso_digest *digest, char key[ISO_SHA256_HEX])
{
    const int arithmetic[] = {iso_arithmetic_version(), model->options.math};
    bool settled = true;
    ISO_TRY(iso_digest_add(digest, arithmetic, sizeof arithmetic));
    ISO_TRY(add_layout(model, digest));
    for (const iso_parameter *p = model->parameters; p < model->parameters + model->parameter_count; p++)
        if (is_cached(model, p))
            ISO_TRY(add_slices(p, digest, &settled));
    return settled ? iso_digest_finish(digest, key) : ISO_OK;
}

iso_status iso_find_packs(iso_model *model, iso_pack_cache *cache)
{
    iso_parameter *first = model->parameters, *end = first + model->parameter_count;
    size_t bytes = 0;
    for (const iso_parameter *p = first; p < end; p++)
        if (is_cached(model, p)) {
            ISO_TRY(iso_push(&cache->parts, (iso_cached_part){.size = iso_pack_bytes(model, p)}));
            bytes += iso_pack_bytes(model, p);
        }
    /* A GPU packs faster than it could be sent the packs. */
    if (!bytes || !model->runtime->backend->host_memory || !choose_folder(bytes, cache->folder))
        return ISO_OK;
    iso_digest *digest;
    iso_status status = iso_digest_open(&digest);
    if (!status)
        status = make_key(model, digest, cache->key);
    iso_digest_close(digest);
    if (status || !*cache->key ||
        !iso_disk_cache_map(cache->folder, cache->key, cache->parts.items, cache->parts.count,
                            &model->cached_packs))
        return status;
    const iso_cached_part *part = cache->parts.items;
    for (iso_parameter *p = first; p < end; p++)
        if (is_cached(model, p))
            p->pack.data = (void *)part++->data;
    *cache->key = '\0';
    return ISO_OK;
}

void iso_keep_packs(const iso_model *model, iso_pack_cache *cache)
{
    if (!*cache->key)
        return;
    iso_cached_part *part = cache->parts.items;
    for (const iso_parameter *p = model->parameters; p < model->parameters + model->parameter_count; p++)
        if (is_cached(model, p))
            part++->data = p->pack.data;
    iso_disk_cache_store(cache->folder, cache->key, cache->parts.items, cache->parts.count);
}
