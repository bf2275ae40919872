#include "formats/safetensors.h"

#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/error.h"
#include "base/output.h"
#include "formats/json.h"

/* The header is padded with spaces so that the first tensor starts on a cache line. */
enum { DATA_ALIGNMENT = 64 };

struct iso_safetensors_writer {
    iso_output *output;
    size_t declared, appended;
};

static iso_status declare_tensor(json_t *header, const iso_stored_tensor *tensor, size_t *offset)
{
    if (json_object_get(header, tensor->name))
        return iso_fail(ISO_INVALID, "tensor \"%s\" is declared twice", tensor->name);
    json_t *shape = json_array();
    size_t size = iso_stored_size(tensor->type);
    bool failed = false;
    for (int axis = 0; axis < tensor->rank; axis++) {
        failed |= json_array_append_new(shape, json_integer(tensor->shape[axis])) != 0;
        size *= tensor->shape[axis];
    }
    json_t *entry = json_pack("{ss so s[II]}", "dtype", iso_stored_name(tensor->type), "shape", shape,
                              "data_offsets", (json_int_t)*offset, (json_int_t)*offset + (json_int_t)size);
    *offset += size;
    return json_object_set_new(header, tensor->name, entry) || failed ? iso_no_memory() : ISO_OK;
}

static iso_status declare_all(json_t *header, const iso_stored_tensor *tensors, size_t count,
                              const char *const *metadata, size_t *size)
{
    for (; metadata && *metadata; metadata += 2)
        if (json_object_set_new(json_object_get(header, "__metadata__"), metadata[0],
                                json_string(metadata[1])))
            return iso_fail(ISO_INVALID, "the metadata \"%s\" is not UTF-8 text", metadata[0]);
    for (size_t i = 0; i < count; i++)
        ISO_TRY(declare_tensor(header, &tensors[i], size));
    return ISO_OK;
}

static iso_status write_header(iso_output *output, const char *text)
{
    char spaces[DATA_ALIGNMENT];
    memset(spaces, ' ', sizeof spaces);
    const size_t length = strlen(text);
    const uint64_t padded = ISO_ROUND_UP(sizeof padded + length, DATA_ALIGNMENT) - sizeof padded;
    ISO_TRY(iso_output_write(output, &padded, sizeof padded));
    ISO_TRY(iso_output_write(output, text, length));
    return iso_output_write(output, spaces, padded - length);
}

iso_status iso_safetensors_create(const char *path, const iso_stored_tensor *tensors, size_t count,
                                  const char *const *metadata, iso_safetensors_writer **writer)
{
    iso_safetensors_writer *made = calloc(1, sizeof *made);
    json_t *header = json_pack("{s{ss}}", "__metadata__", "format", "pt");
    iso_status status =
        made && header ? declare_all(header, tensors, count, metadata, &made->declared) : iso_no_memory();
    char *text = iso_json_write(header, JSON_COMPACT);
    if (!status)
        status = text ? iso_output_open(path, &made->output) : iso_no_memory();
    if (!status)
        status = write_header(made->output, text);
    free(text);
    json_decref(header);
    if (status)
        iso_safetensors_discard(made);
    *writer = status ? NULL : made;
    return status;
}

iso_status iso_safetensors_append(iso_safetensors_writer *writer, const void *data, size_t size)
{
    writer->appended += size;
    return iso_output_write(writer->output, data, size);
}

iso_status iso_safetensors_finish(iso_safetensors_writer *writer, char sha256[ISO_SHA256_HEX])
{
    const iso_safetensors_writer last = *writer;
    free(writer);
    if (last.appended == last.declared)
        return iso_output_commit(last.output, sha256);
    iso_output_discard(last.output);
    return iso_fail(ISO_INVALID, "safetensors: %zu bytes were declared but %zu were appended", last.declared,
                    last.appended);
}

void iso_safetensors_discard(iso_safetensors_writer *writer)
{
    if (writer)
        iso_output_discard(writer->output);
    free(writer);
}
