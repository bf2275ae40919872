#include "formats/data/store.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/array.h"
#include "base/digest.h"
#include "base/error.h"
#include "base/file.h"

/* A file that is first appended to, then mapped. */
typedef struct {
    FILE *file;
    char *data;
    size_t size;
} spill;

typedef struct {
    int64_t first_token, line;
    const char *file;
    int length, targets;
} entry;

enum { IDS, FLAGS, ENTRIES, SPILLS };

struct iso_store {
    spill spills[SPILLS];
    iso_digest *digest;
    ISO_ARRAY(int64_t) with_length; /* how many examples have each length */
    int64_t examples, tokens, targets;
};

/* /var/tmp is on disk, where /tmp is often held in memory. */
static const char *spill_folder(void)
{
    const char *folder = getenv("TMPDIR");
    return folder && *folder ? folder : "/var/tmp";
}

static iso_status spill_failure(void)
{
    return iso_fail(ISO_IO, "cannot keep the data set's tokens in %s: %s; set TMPDIR to a folder with room",
                    spill_folder(), strerror(errno));
}

static iso_status spill_open(spill *s)
{
    char path[PATH_MAX];
    ISO_TRY(iso_path_join(path, spill_folder(), "isobit-XXXXXX"));
    const int descriptor = mkostemp(path, O_CLOEXEC);
    if (descriptor < 0)
        return spill_failure();
    unlink(path);
    s->file = fdopen(descriptor, "w+");
    if (s->file)
        return ISO_OK;
    close(descriptor);
    return iso_no_memory();
}

static iso_status spill_append(spill *s, const void *data, size_t size)
{
    s->size += size;
    return fwrite(data, 1, size, s->file) == size ? ISO_OK : spill_failure();
}

static iso_status spill_map(spill *s)
{
    if (fflush(s->file))
        return spill_failure();
    void *data = mmap(NULL, s->size, PROT_READ, MAP_SHARED, fileno(s->file), 0);
    if (data == MAP_FAILED)
        return spill_failure();
    s->data = data;
    return ISO_OK;
}

iso_status iso_store_open(iso_store **store)
{
    iso_store *s = *store = calloc(1, sizeof *s);
    if (!s)
        return iso_no_memory();
    iso_status status = iso_digest_open(&s->digest);
    for (int i = 0; i < SPILLS && !status; i++)
        status = spill_open(&s->spills[i]);
    if (status) {
        iso_store_close(s);
        *store = NULL;
    }
    return status;
}

void iso_store_close(iso_store *store)
{
    if (!store)
        return;
    for (spill *s = store->spills; s < store->spills + SPILLS; s++) {
        if (s->data)
            munmap(s->data, s->size);
        if (s->file)
            fclose(s->file);
    }
    iso_digest_close(store->digest);
    free(store->with_length.items);
    free(store);
}

iso_status iso_store_add(iso_store *store, const iso_example *example)
{
    const size_t length = example->length;
    const entry added = {store->tokens, example->line, example->file, example->length, example->targets};
    ISO_TRY(spill_append(&store->spills[IDS], example->ids, length * sizeof(int32_t)));
    ISO_TRY(spill_append(&store->spills[FLAGS], example->is_target, length));
    ISO_TRY(spill_append(&store->spills[ENTRIES], &added, sizeof added));
    ISO_TRY(iso_digest_add(store->digest, &example->length, sizeof example->length));
    ISO_TRY(iso_digest_add(store->digest, example->ids, length * sizeof(int32_t)));
    ISO_TRY(iso_digest_add(store->digest, example->is_target, length));
    while (store->with_length.count <= length)
        ISO_TRY(iso_push(&store->with_length, 0));
    store->with_length.items[length]++;
    store->examples++;
    store->tokens += example->length;
    store->targets += example->targets;
    return ISO_OK;
}

/* The least length that `percent` of the examples do not exceed. */
static int percentile(const iso_store *store, int percent)
{
    int length = 0;
    for (int64_t seen = 0; seen * 100 < store->examples * percent;)
        seen += store->with_length.items[++length];
    return length;
}

iso_status iso_store_finish(iso_store *store, iso_data_stats *stats)
{
    for (int i = 0; i < SPILLS; i++)
        ISO_TRY(spill_map(&store->spills[i]));
    stats->examples = store->examples;
    stats->tokens = store->tokens;
    stats->targets = store->targets;
    stats->median = percentile(store, 50);
    stats->p90 = percentile(store, 90);
    stats->p99 = percentile(store, 99);
    stats->longest = percentile(store, 100);
    return iso_digest_finish(store->digest, stats->examples_sha256);
}

iso_example iso_store_get(const iso_store *store, int64_t index)
{
    const entry *found = (const entry *)store->spills[ENTRIES].data + index;
    return (iso_example){
        .ids = (const int32_t *)store->spills[IDS].data + found->first_token,
        .is_target = (const uint8_t *)store->spills[FLAGS].data + found->first_token,
        .length = found->length,
        .targets = found->targets,
        .file = found->file,
        .line = found->line,
    };
}
