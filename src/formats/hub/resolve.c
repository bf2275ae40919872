/* From a name to a folder: which files a model or an adapter needs, and where each comes from. */
#include "formats/hub/internal.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "formats/adapter.h"
#include "formats/side_files.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"

typedef struct {
    char repository[PATH_MAX];
    const char *revision;
    iso_hub_cache cache;
    iso_hub_client client;
    bool answered;          /* the hub has replied at least once */
    iso_status unavailable; /* why the cache is all there is, with `why` */
    char why[512];
} resolver;

/* The number of parts between slashes, or 0 if one of them could not be in a hub name. */
static int count_parts(const char *text)
{
    for (int parts = 1;; parts++) {
        const size_t length = strspn(text, NAME_CHARACTERS);
        if (!length || *text == '.' || (text[length] && text[length] != '/'))
            return 0;
        if (!text[length])
            return parts;
        text += length + 1;
    }
}

static void go_without_hub(resolver *self, iso_status status, const char *why)
{
    self->unavailable = status;
    snprintf(self->why, sizeof self->why, "%s", why);
}

static bool has(const resolver *self, const char *name)
{
    return iso_hub_cache_has(&self->cache, name);
}

/* A hub that fails the first request counts as unavailable. */
static iso_status ask(resolver *self, const char *revision, const char *name, iso_remote_file *file)
{
    const iso_status status = iso_hub_describe(&self->client, revision, name, file);
    if (status && !self->answered) {
        go_without_hub(self, status, iso_error_message());
        return ISO_OK;
    }
    self->answered = true;
    return status;
}

/* Brings a file that the hub has described into the snapshot. */
static iso_status take(resolver *self, const iso_remote_file *file)
{
    if (self->unavailable || has(self, file->name))
        return ISO_OK;
    if (file->exists)
        return iso_hub_cache_fetch(&self->cache, &self->client, file);
    /* The mark only saves asking again, so a read-only cache does without it. */
    if (*self->cache.commit)
        iso_hub_cache_note_absent(&self->cache, file->name);
    return ISO_OK;
}

/* Moves a branch or a tag to the commit that it has on the hub, which names that along with any file. */
static iso_status follow_revision(resolver *self)
{
    iso_remote_file file;
    if (self->unavailable || iso_is_hex(self->revision, ISO_COMMIT_DIGITS))
        return ISO_OK;
    ISO_TRY(ask(self, self->revision, "config.json", &file));
    if (!self->unavailable && *file.commit)
        memcpy(self->cache.commit, file.commit, sizeof file.commit);
    return take(self, &file);
}

/* Brings a file into the snapshot if the repository has it and the hub is available. */
static iso_status want(resolver *self, const char *name)
{
    iso_hub_cache *cache = &self->cache;
    if (self->unavailable || has(self, name) || iso_hub_cache_rules_out(cache, name))
        return ISO_OK;

    /* Asking for the commit, once it is known, keeps all files of one version. */
    iso_remote_file file;
    ISO_TRY(ask(self, *cache->commit ? cache->commit : self->revision, name, &file));
    if (!self->unavailable && !*cache->commit)
        memcpy(cache->commit, file.commit, sizeof cache->commit);
    return take(self, &file);
}

static iso_status lacks(const resolver *self, const char *name)
{
    if (self->unavailable)
        return iso_fail(self->unavailable, "%s is not in the cache, and %s", name, self->why);
    return iso_fail(ISO_INVALID, "it is not a folder here, and the hub has no %s under that name", name);
}

static iso_status need(resolver *self, const char *name)
{
    ISO_TRY(want(self, name));
    return has(self, name) ? ISO_OK : lacks(self, name);
}

static iso_status need_shards(resolver *self)
{
    char folder[PATH_MAX];
    json_t *index;
    iso_names names = {0};
    ISO_TRY(iso_hub_cache_snapshot(&self->cache, folder));
    ISO_TRY(iso_json_load_optional(folder, ISO_WEIGHTS_INDEX, &index));
    iso_status status = iso_shard_names(index, ISO_WEIGHTS_INDEX, &names);
    for (size_t i = 0; !status && i < names.count; i++)
        status = need(self, names.items[i]);
    free(names.items);
    json_decref(index);
    return status;
}

static iso_status want_weights(resolver *self)
{
    if (!has(self, ISO_WEIGHTS_INDEX))
        ISO_TRY(want(self, ISO_WEIGHTS_FILE));
    if (has(self, ISO_WEIGHTS_FILE))
        return ISO_OK;
    ISO_TRY(want(self, ISO_WEIGHTS_INDEX));
    if (has(self, ISO_WEIGHTS_INDEX))
        return need_shards(self);
    ISO_TRY(want(self, ISO_ADAPTER_CONFIG));
    if (has(self, ISO_ADAPTER_CONFIG))
        return need(self, ISO_ADAPTER_WEIGHTS);
    return self->unavailable ? lacks(self, ISO_WEIGHTS_FILE)
                             : iso_fail(ISO_UNSUPPORTED, "it has no " ISO_WEIGHTS_FILE
                                                         ", and other formats of weights are not read");
}

static iso_status gather(resolver *self)
{
    ISO_TRY(follow_revision(self));
    ISO_TRY(want(self, "config.json"));
    if (!has(self, "config.json"))
        ISO_TRY(want(self, ISO_ADAPTER_CONFIG));
    if (!has(self, "config.json") && !has(self, ISO_ADAPTER_CONFIG) && !self->client.options.skip_weights)
        return lacks(self, "config.json");
    for (int i = 1; i < ISO_SIDE_FILES_READ; i++)
        ISO_TRY(want(self, iso_side_files[i]));
    if (!self->client.options.skip_weights)
        return want_weights(self);
    const bool any = has(self, "config.json") || has(self, ISO_ADAPTER_CONFIG) || has(self, "tokenizer.json");
    return any ? ISO_OK : lacks(self, "config.json");
}

static const char *pinned(const iso_hub_options *options, const char *repository, const char *revision)
{
    char name[sizeof options->pins->name];
    const bool fits = snprintf(name, sizeof name, "%s@%s", repository, revision) < (int)sizeof name;
    for (int i = 0; fits && i < options->pin_count; i++)
        if (!strcmp(options->pins[i].name, name))
            return options->pins[i].commit;
    return revision;
}

static iso_status resolve_name(resolver *self, const char *name, iso_location *location)
{
    const char *at = strchr(name, '@');
    char owner[PATH_MAX];
    ISO_TRY(iso_path_format(self->repository, "%.*s", (int)strcspn(name, "@"), name));
    self->revision = pinned(&self->client.options, self->repository, at ? at + 1 : "main");
    if (count_parts(self->repository) != 2 || !count_parts(self->revision))
        return iso_fail(
            ISO_INVALID,
            "there is no such folder, and a hub name looks like owner/model or owner/model@revision");
    ISO_TRY(iso_hub_cache_open(&self->cache, self->repository, self->revision));
    const iso_hub_cache before = self->cache;
    /* A slip in a local path must not fetch a stranger's model of that name. */
    ISO_TRY(iso_path_format(owner, "%.*s", (int)strcspn(name, "/"), name));
    if (!at && !*before.commit && iso_is_folder(owner))
        return iso_fail(ISO_INVALID, "there is no such folder in %s; for the hub's model, write %s@main",
                        owner, name);
    if (iso_hub_offline())
        go_without_hub(self, ISO_IO, "HF_HUB_OFFLINE forbids downloads");
    const iso_status status = gather(self);
    const bool moved = strcmp(before.commit, self->cache.commit) != 0;
    if (status && moved && *before.commit)
        return iso_fail(status, "%s; the cache has an older version, which is %s@%s", iso_error_message(),
                        self->repository, before.commit);
    ISO_TRY(status);
    if (moved)
        ISO_TRY(iso_hub_cache_set_revision(&self->cache, self->revision));
    memcpy(location->commit, self->cache.commit, sizeof location->commit);
    return iso_hub_cache_snapshot(&self->cache, location->folder);
}

iso_status iso_hub_resolve(const char *name, const iso_hub_options *options, iso_location *location)
{
    _Static_assert(sizeof location->folder >= PATH_MAX, "a location holds any path");
    memset(location, 0, sizeof *location);
    if (iso_is_folder(name))
        return iso_path_format(location->folder, "%s", name);
    if (iso_is_file(name))
        return iso_fail(ISO_INVALID, "%s: is a file; give the folder that holds config.json and the weights",
                        name);
    resolver self = {0};
    self.client.repository = self.repository;
    if (options)
        self.client.options = *options;
    const iso_status status = resolve_name(&self, name, location);
    iso_hub_disconnect(&self.client);
    return status ? iso_fail(status, "%s: %s", name, iso_error_message()) : ISO_OK;
}
