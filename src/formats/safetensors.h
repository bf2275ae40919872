/* Reading and writing safetensors files. */
#ifndef ISO_FORMATS_SAFETENSORS_H
#define ISO_FORMATS_SAFETENSORS_H

#include <stdint.h>

#include "base/array.h"
#include "base/digest.h"
#include "formats/json.h"

/* ISO_STORED_OTHER is any other type of the format. It can be listed, but its values cannot be read. */
typedef enum { ISO_STORED_F32, ISO_STORED_F16, ISO_STORED_BF16, ISO_STORED_OTHER } iso_stored_type;

enum { ISO_STORED_MAX_RANK = 8 };

typedef struct {
    const char *name;
    iso_stored_type type;
    int rank;
    int64_t shape[ISO_STORED_MAX_RANK];
    /* The reader sets the rest, and the writer ignores it. */
    const char *type_name; /* as the file spells it, such as "BF16" */
    const char *path;      /* of the file that holds the tensor */
    iso_stamp stamp;       /* of that file */
    const void *data;      /* mapped, and not always aligned */
    size_t count, size;    /* in values and in bytes */
} iso_stored_tensor;

/* The spelling, and the bytes in one value, of a type other than ISO_STORED_OTHER. */
const char *iso_stored_name(iso_stored_type type);
size_t iso_stored_size(iso_stored_type type);

/* ---- Reading. Everything that these calls return lasts until the set is closed. ---- */

typedef struct iso_safetensors iso_safetensors;

#define ISO_WEIGHTS_FILE "model.safetensors"
#define ISO_WEIGHTS_INDEX "model.safetensors.index.json"

/* `path` is one file or a model folder. In a folder, model.safetensors wins over an index of shards, as it
 * does in transformers, so one file saved over an older sharded model replaces it. */
iso_status iso_safetensors_open(const char *path, iso_safetensors **set);
void iso_safetensors_close(iso_safetensors *set);

/* Whether a model folder has weights, whole or sharded. */
bool iso_has_weights(const char *folder);

typedef ISO_ARRAY(const char *) iso_names;

/* Lists an index's shards into empty `names`, in order and once each. The strings belong to `index`. */
iso_status iso_shard_names(const json_t *index, const char *where, iso_names *names);

/* Tensors are in order of name. */
size_t iso_safetensors_count(const iso_safetensors *set);
const iso_stored_tensor *iso_safetensors_at(const iso_safetensors *set, size_t index);

/* NULL if there is no such tensor. */
const iso_stored_tensor *iso_safetensors_find(const iso_safetensors *set, const char *name);

/* Fails, with the file and both shapes, unless the tensor is there with this shape and a readable type. */
iso_status iso_safetensors_require(const iso_safetensors *set, const char *name, int rank,
                                   const int64_t *shape, const iso_stored_tensor **tensor);

/* A value from the first file's metadata, or NULL. */
const char *iso_safetensors_metadata(const iso_safetensors *set, const char *key);

/* The files that the set maps, in order of name; NULL past the last. */
const char *iso_safetensors_file(const iso_safetensors *set, size_t index);

/* Widens values `first` to `first + count` exactly. The tensor's type is not ISO_STORED_OTHER. */
void iso_stored_read(const iso_stored_tensor *tensor, size_t first, size_t count, float *values);

/* Lets go of the pages behind those values, so that loading a model does not hold it twice. */
void iso_stored_release(const iso_stored_tensor *tensor, size_t first, size_t count);

/* ---- Writing. The file's bytes depend on the arguments alone. ---- */

typedef struct iso_safetensors_writer iso_safetensors_writer;

/* `metadata` is NULL, or keys and values in turn with a NULL after them. "format": "pt" is always added. */
iso_status iso_safetensors_create(const char *path, const iso_stored_tensor *tensors, size_t count,
                                  const char *const *metadata, iso_safetensors_writer **writer);

/* Appends the tensors' bytes, in their declared order, in pieces of any size. */
iso_status iso_safetensors_append(iso_safetensors_writer *writer, const void *data, size_t size);

/* Puts the file in place if all of it was appended, and frees the writer either way. `sha256` may be NULL. */
iso_status iso_safetensors_finish(iso_safetensors_writer *writer, char sha256[ISO_SHA256_HEX]);

/* Frees `writer`, which may be NULL, and leaves what was at the path before. */
void iso_safetensors_discard(iso_safetensors_writer *writer);

#endif
