/* The reader. A file is the length of a JSON header in 8 bytes, the header, and the tensors with no gaps. */
#include "formats/safetensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/error.h"
#include "formats/json.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "safetensors files are little-endian");

enum { MAX_HEADER_SIZE = 100000000 };

static const struct {
    const char *name;
    size_t size;
} types[] = {
    [ISO_STORED_F32] = {"F32", 4},
    [ISO_STORED_F16] = {"F16", 2},
    [ISO_STORED_BF16] = {"BF16", 2},
    {"F64", 8},
    {"I64", 8},
    {"U64", 8},
    {"I32", 4},
    {"U32", 4},
    {"I16", 2},
    {"U16", 2},
    {"I8", 1},
    {"U8", 1},
    {"BOOL", 1},
    {"F8_E4M3", 1},
    {"F8_E5M2", 1},
};

typedef struct {
    char *path;
    iso_mapping mapping;
    json_t *header;
} shard;

struct iso_safetensors {
    char path[PATH_MAX];
    ISO_ARRAY(shard) shards;
    ISO_ARRAY(iso_stored_tensor) tensors;
};

size_t iso_stored_size(iso_stored_type type)
{
    return types[type].size;
}

const char *iso_stored_name(iso_stored_type type)
{
    return types[type].name;
}

static bool is_count(const json_t *value)
{
    return json_is_integer(value) && json_integer_value(value) >= 0;
}

static bool read_shape(const json_t *shape, iso_stored_tensor *tensor)
{
    if (!json_is_array(shape) || json_array_size(shape) > ISO_STORED_MAX_RANK)
        return false;
    tensor->rank = (int)json_array_size(shape);
    tensor->count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) {
        const json_t *length = json_array_get(shape, axis);
        tensor->shape[axis] = json_integer_value(length);
        if (!is_count(length) || __builtin_mul_overflow(tensor->count, tensor->shape[axis], &tensor->count))
            return false;
    }
    return true;
}

static iso_status read_entry(const json_t *entry, const char *body, size_t body_size,
                             iso_stored_tensor *tensor)
{
    tensor->type_name = iso_json_string(entry, "dtype", "");
    size_t type = 0;
    while (type < ISO_COUNT(types) && strcmp(types[type].name, tensor->type_name) != 0)
        type++;
    if (type == ISO_COUNT(types))
        return iso_fail(ISO_UNSUPPORTED, "has the unknown type \"%s\"", tensor->type_name);
    tensor->type = (iso_stored_type)ISO_MIN(type, (size_t)ISO_STORED_OTHER);
    if (!read_shape(json_object_get(entry, "shape"), tensor) ||
        __builtin_mul_overflow(tensor->count, types[type].size, &tensor->size))
        return iso_fail(ISO_INVALID, "has an impossible shape; the file is damaged");
    json_int_t begin, end;
    if (json_unpack(json_object_get(entry, "data_offsets"), "[II!]", &begin, &end) || begin < 0 ||
        end < begin || (size_t)(end - begin) != tensor->size)
        return iso_fail(ISO_INVALID, "has offsets that do not match its shape; the file is damaged");
    if ((size_t)end > body_size)
        return iso_fail(ISO_INVALID, "ends past the end of the file, which is truncated; fetch it again");
    tensor->data = body + begin;
    return ISO_OK;
}

static int by_place(const void *left, const void *right)
{
    const iso_stored_tensor *a = left, *b = right;
    if (a->data != b->data)
        return a->data < b->data ? -1 : 1;
    return (a->size > b->size) - (a->size < b->size);
}

static int by_name(const void *left, const void *right)
{
    return strcmp(((const iso_stored_tensor *)left)->name, ((const iso_stored_tensor *)right)->name);
}

static iso_status check_layout(const shard *file, const char *body, iso_stored_tensor *tensors, size_t count)
{
    qsort(tensors, count, sizeof *tensors, by_place);
    for (size_t i = 0; i < count; i++) {
        if (tensors[i].data != body)
            return iso_fail(ISO_INVALID, "%s: tensor \"%s\" %s; the file is damaged", file->path,
                            tensors[i].name,
                            (const char *)tensors[i].data < body ? "overlaps another" : "follows a gap");
        body += tensors[i].size;
    }
    if (body != file->mapping.data + file->mapping.size)
        return iso_fail(ISO_INVALID, "%s: has bytes after its last tensor; the file is damaged", file->path);
    return ISO_OK;
}

static iso_status read_header(shard *file, const char **body)
{
    static const char lfs_pointer[] = "version https://git-lfs";
    const char *data = file->mapping.data;
    const size_t size = file->mapping.size;
    uint64_t length = 0;
    if (size >= sizeof lfs_pointer && memcmp(data, lfs_pointer, sizeof lfs_pointer - 1) == 0)
        return iso_fail(ISO_INVALID, "%s: is a Git LFS pointer, not the weights; run `git lfs pull`",
                        file->path);
    if (size >= sizeof length)
        memcpy(&length, data, sizeof length);
    if (size > sizeof length && data[sizeof length] != '{')
        return iso_fail(ISO_INVALID, "%s: is not a safetensors file", file->path);
    if (length > MAX_HEADER_SIZE)
        return iso_fail(ISO_INVALID, "%s: is not a safetensors file, or its header is over 100 MB",
                        file->path);
    if (size < sizeof length + ISO_MAX(length, 1))
        return iso_fail(ISO_INVALID, "%s: is truncated inside its header; fetch it again", file->path);
    *body = data + sizeof length + length;
    return iso_json_parse(data + sizeof length, length, file->path, 1, &file->header);
}

static iso_status add_file(iso_safetensors *set, const char *path)
{
    ISO_TRY(iso_push(&set->shards, (shard){0}));
    shard *file = &set->shards.items[set->shards.count - 1];
    file->path = strdup(path);
    if (!file->path)
        return iso_no_memory();
    const char *body, *name;
    ISO_TRY(iso_map_file(path, &file->mapping));
    ISO_TRY(read_header(file, &body));
    ISO_TRY(iso_reserve(&set->tensors, json_object_size(file->header) + 1));
    const size_t first = set->tensors.count, body_size = file->mapping.data + file->mapping.size - body;
    json_t *entry;
    json_object_foreach (file->header, name, entry) {
        if (strcmp(name, "__metadata__") == 0)
            continue;
        iso_stored_tensor *tensor = &set->tensors.items[set->tensors.count++];
        *tensor = (iso_stored_tensor){.name = name, .path = file->path, .stamp = file->mapping.stamp};
        const iso_status status = read_entry(entry, body, body_size, tensor);
        if (status)
            return iso_fail(status, "%s: tensor \"%s\" %s", path, name, iso_error_message());
    }
    return check_layout(file, body, set->tensors.items + first, set->tensors.count - first);
}

static iso_status sort_names(iso_safetensors *set)
{
    iso_stored_tensor *tensors = set->tensors.items;
    if (tensors)
        qsort(tensors, set->tensors.count, sizeof *tensors, by_name);
    for (size_t i = 1; tensors && i < set->tensors.count; i++)
        if (by_name(&tensors[i - 1], &tensors[i]) == 0)
            return iso_fail(ISO_INVALID,
                            "tensor \"%s\" is in both %s and %s; the shards are of different saves",
                            tensors[i].name, tensors[i - 1].path, tensors[i].path);
    return ISO_OK;
}

static int by_text(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

iso_status iso_shard_names(const json_t *index, const char *where, iso_names *names)
{
    json_t *map = json_object_get(index, "weight_map"), *value;
    const char *tensor;
    json_object_foreach (map, tensor, value) {
        const char *name = json_string_value(value);
        if (!name || !iso_is_plain_name(name))
            return iso_fail(ISO_INVALID, "%s: the shard of \"%s\" must be a file name, with no folder", where,
                            tensor);
        ISO_TRY(iso_push(names, name));
    }
    if (!names->count)
        return iso_fail(ISO_INVALID, "%s: \"weight_map\" names no shard", where);
    qsort(names->items, names->count, sizeof *names->items, by_text);
    size_t kept = 1;
    for (size_t i = 1; i < names->count; i++)
        if (strcmp(names->items[i], names->items[kept - 1]) != 0)
            names->items[kept++] = names->items[i];
    names->count = kept;
    return ISO_OK;
}

static iso_status add_shards(iso_safetensors *set, const char *where, const json_t *index,
                             const iso_names *names)
{
    char path[PATH_MAX];
    for (size_t i = 0; i < names->count; i++) {
        ISO_TRY(iso_path_join(path, set->path, names->items[i]));
        if (!iso_is_file(path))
            return iso_fail(ISO_INVALID, "%s: names the shard %s, which is missing; fetch it", where,
                            names->items[i]);
        ISO_TRY(add_file(set, path));
    }
    ISO_TRY(sort_names(set));
    const char *name;
    json_t *file;
    json_object_foreach (json_object_get(index, "weight_map"), name, file) {
        const iso_stored_tensor *tensor = iso_safetensors_find(set, name);
        ISO_TRY(iso_path_join(path, set->path, json_string_value(file)));
        if (!tensor || strcmp(tensor->path, path) != 0)
            return iso_fail(ISO_INVALID, "%s: says that \"%s\" is in %s, but it is not", where, name,
                            json_string_value(file));
    }
    return ISO_OK;
}

static iso_status add_path(iso_safetensors *set, const char *path)
{
    char file[PATH_MAX];
    ISO_TRY(iso_path_format(set->path, "%s", path));
    ISO_TRY(iso_path_join(file, path, ISO_WEIGHTS_FILE));
    if (!iso_is_folder(path) || iso_is_file(file)) {
        ISO_TRY(add_file(set, iso_is_folder(path) ? file : path));
        return sort_names(set);
    }
    if (!iso_has_weights(path))
        return iso_fail(ISO_INVALID, "%s: has no " ISO_WEIGHTS_FILE " or " ISO_WEIGHTS_INDEX "%s", path,
                        iso_folder_has(path, "pytorch_model.bin")
                            ? "; pytorch_model.bin is not read, so save it again with transformers"
                            : "");
    json_t *index;
    iso_names names = {0};
    ISO_TRY(iso_path_join(file, path, ISO_WEIGHTS_INDEX));
    ISO_TRY(iso_json_load(file, &index));
    iso_status status = iso_shard_names(index, file, &names);
    if (!status)
        status = add_shards(set, file, index, &names);
    free(names.items);
    json_decref(index);
    return status;
}

iso_status iso_safetensors_open(const char *path, iso_safetensors **set)
{
    *set = calloc(1, sizeof **set);
    if (!*set)
        return iso_no_memory();
    const iso_status status = add_path(*set, path);
    if (status) {
        iso_safetensors_close(*set);
        *set = NULL;
    }
    return status;
}

void iso_safetensors_close(iso_safetensors *set)
{
    if (!set)
        return;
    for (size_t i = 0; i < set->shards.count; i++) {
        free(set->shards.items[i].path);
        iso_unmap_file(&set->shards.items[i].mapping);
        json_decref(set->shards.items[i].header);
    }
    free(set->shards.items);
    free(set->tensors.items);
    free(set);
}

bool iso_has_weights(const char *folder)
{
    return iso_folder_has(folder, ISO_WEIGHTS_FILE) || iso_folder_has(folder, ISO_WEIGHTS_INDEX);
}

size_t iso_safetensors_count(const iso_safetensors *set)
{
    return set->tensors.count;
}

const iso_stored_tensor *iso_safetensors_at(const iso_safetensors *set, size_t index)
{
    return &set->tensors.items[index];
}

const iso_stored_tensor *iso_safetensors_find(const iso_safetensors *set, const char *name)
{
    const iso_stored_tensor key = {.name = name};
    return set->tensors.items ? bsearch(&key, set->tensors.items, set->tensors.count, sizeof key, by_name)
                              : NULL;
}

typedef struct {
    char text[ISO_STORED_MAX_RANK * 24];
} shape_text;

static shape_text describe(int rank, const int64_t *shape)
{
    shape_text result = {""};
    for (int axis = 0, used = 0; axis < rank; axis++)
        used += snprintf(result.text + used, sizeof result.text - used, "%s%" PRId64, axis ? ", " : "",
                         shape[axis]);
    return result;
}

iso_status iso_safetensors_require(const iso_safetensors *set, const char *name, int rank,
                                   const int64_t *shape, const iso_stored_tensor **tensor)
{
    const iso_stored_tensor *found = iso_safetensors_find(set, name);
    if (!found)
        return iso_fail(ISO_INVALID, "%s: has no tensor \"%s\"; the weights do not match the config",
                        set->path, name);
    if (found->type == ISO_STORED_OTHER)
        return iso_fail(ISO_UNSUPPORTED, "%s: tensor \"%s\" is %s; only F32, F16 and BF16 weights are read",
                        found->path, name, found->type_name);
    const shape_text has = describe(found->rank, found->shape), needs = describe(rank, shape);
    if (strcmp(has.text, needs.text) != 0)
        return iso_fail(ISO_INVALID, "%s: tensor \"%s\" is [%s] but the config needs [%s]", found->path, name,
                        has.text, needs.text);
    *tensor = found;
    return ISO_OK;
}

const char *iso_safetensors_metadata(const iso_safetensors *set, const char *key)
{
    return iso_json_string(json_object_get(set->shards.items[0].header, "__metadata__"), key, NULL);
}

const char *iso_safetensors_file(const iso_safetensors *set, size_t index)
{
    return index < set->shards.count ? set->shards.items[index].path : NULL;
}

/* Has no subnormal operand, so a host program that flushes them to zero still loads the same weights. */
static uint32_t widen_f16(uint16_t half)
{
    const uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7FFF;
    const float subnormal = (float)magnitude * 0x1p-24F;
    uint32_t small;
    memcpy(&small, &subnormal, sizeof small);
    const uint32_t rebias = (magnitude >= 0x7C00 ? 255 - 31 : 127 - 15) << 23;
    return sign | (magnitude < 0x400 ? small : (magnitude << 13) + rebias);
}

void iso_stored_read(const iso_stored_tensor *tensor, size_t first, size_t count, float *values)
{
    const iso_stored_type type = tensor->type;
    const char *source = (const char *)tensor->data + first * iso_stored_size(type);
    if (type == ISO_STORED_F32) {
        memcpy(values, source, count * sizeof *values);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        uint16_t narrow;
        memcpy(&narrow, source + i * sizeof narrow, sizeof narrow);
        const uint32_t wide = type == ISO_STORED_BF16 ? (uint32_t)narrow << 16 : widen_f16(narrow);
        memcpy(&values[i], &wide, sizeof wide);
    }
}

void iso_stored_release(const iso_stored_tensor *tensor, size_t first, size_t count)
{
    const size_t size = iso_stored_size(tensor->type);
    iso_release_pages((const char *)tensor->data + first * size, count * size);
}
