/* Finding a model or an adapter: in a folder, in the Hugging Face cache, or on the hub. */
#ifndef ISOBIT_HUB_H
#define ISOBIT_HUB_H

#include <stdbool.h>
#include <stdint.h>

#include "isobit/status.h"

/* Called while a file downloads, last with `done` equal to `total`. Returning false stops the download. */
typedef bool iso_download_progress(void *context, const char *file, uint64_t done, uint64_t total);

/* Holds a branch or a tag at a commit, wherever it has moved since. */
typedef struct {
    char name[512]; /* "owner/model@revision" */
    char commit[41];
} iso_hub_pin;

typedef struct {
    bool skip_weights; /* fetch only the config, tokenizer and templates */
    iso_download_progress *progress;
    void *context;
    const iso_hub_pin *pins;
    int pin_count;
} iso_hub_options;

typedef struct {
    char folder[4096];
    char commit[41]; /* empty for a local folder */
} iso_location;

/* `name` is a folder, or "owner/model" with an optional "@branch", "@tag" or "@commit". The hub is asked
 * where a branch or a tag is now; if it is unavailable, the cache's answer stands. `options` may be NULL. */
ISO_API iso_status iso_hub_resolve(const char *name, const iso_hub_options *options, iso_location *location);

typedef struct {
    iso_location base, adapter;
    char base_name[4096];     /* as it was given, or as the adapter has it */
    char hub_name[4096];      /* the base as "owner/model@commit"; empty for a local folder */
    const char *adapter_name; /* NULL without an adapter */
    const char *text_folder;  /* where the tokenizer and the chat template are: one of the two folders */
} iso_model_source;

/* Resolves a model and an adapter, which may be NULL. If `model` names an adapter, its base is found too. */
ISO_API iso_status iso_hub_resolve_model(const char *model, const char *adapter,
                                         const iso_hub_options *options, iso_model_source *source);

#endif
