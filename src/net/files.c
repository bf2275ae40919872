/* A net's buffers as safetensors. */
#include <stdlib.h>

#include "base/error.h"
#include "net/net.h"

static iso_stored_tensor stored_shape(const iso_net_entry *entry)
{
    iso_stored_tensor tensor = {entry->name, entry->type, entry->dims.rank};
    for (int i = 0; i < tensor.rank; i++)
        tensor.shape[i] = entry->dims.sizes[i];
    return tensor;
}

static size_t bytes_of(const iso_net_entry *entry)
{
    return iso_size_from(entry->dims, 0) * iso_stored_size(entry->type);
}

static iso_status append_entry(iso_backend *backend, const iso_net_entry *entry,
                               iso_safetensors_writer *writer)
{
    void *data = malloc(bytes_of(entry));
    iso_status status =
        data ? backend->download(backend, data, entry->buffer->data, bytes_of(entry)) : iso_no_memory();
    if (!status)
        status = iso_safetensors_append(writer, data, bytes_of(entry));
    free(data);
    return status;
}

iso_status iso_net_save_entries(iso_net *net, const iso_net_entry *entries, size_t count,
                                const char *const *metadata, const char *path)
{
    iso_stored_tensor *tensors = calloc(count + 1, sizeof *tensors);
    if (!tensors)
        return iso_no_memory();
    for (size_t i = 0; i < count; i++)
        tensors[i] = stored_shape(&entries[i]);
    iso_safetensors_writer *writer = NULL;
    iso_status status = iso_safetensors_create(path, tensors, count, metadata, &writer);
    free(tensors);
    for (size_t i = 0; !status && i < count; i++)
        status = append_entry(net->runtime->backend, &entries[i], writer);
    if (!status)
        return iso_safetensors_finish(writer, NULL);
    iso_safetensors_discard(writer);
    return status;
}

static iso_status check_file(const iso_net_entry *entries, size_t count, const iso_safetensors *file)
{
    for (size_t i = 0; i < count; i++) {
        const iso_stored_tensor shape = stored_shape(&entries[i]), *found;
        ISO_TRY(iso_safetensors_require(file, shape.name, shape.rank, shape.shape, &found));
        if (shape.type != ISO_STORED_F32 && found->type != shape.type)
            return iso_fail(ISO_INVALID, "%s: \"%s\" is %s, but must be %s", found->path, shape.name,
                            found->type_name, iso_stored_name(shape.type));
    }
    for (size_t n = 0; iso_safetensors_count(file) > count && n < iso_safetensors_count(file); n++) {
        const iso_stored_tensor *tensor = iso_safetensors_at(file, n);
        size_t i = 0;
        while (i < count && strcmp(entries[i].name, tensor->name) != 0)
            i++;
        if (i == count)
            return iso_fail(ISO_INVALID,
                            "%s: nothing here is named \"%s\"; build the whole net before loading",
                            tensor->path, tensor->name);
    }
    return ISO_OK;
}

static iso_status load_entry(iso_net *net, const iso_net_entry *entry, const iso_stored_tensor *tensor)
{
    if (tensor->type == entry->type)
        return iso_net_upload(net, entry->buffer, tensor->data, tensor->size);
    float *values = malloc(bytes_of(entry));
    if (!values)
        return iso_no_memory();
    iso_stored_read(tensor, 0, tensor->count, values);
    const iso_status status = iso_net_upload(net, entry->buffer, values, bytes_of(entry));
    free(values);
    return status;
}

iso_status iso_net_load_entries(iso_net *net, const iso_net_entry *entries, size_t count,
                                const iso_safetensors *file)
{
    ISO_TRY(check_file(entries, count, file));
    for (size_t i = 0; i < count; i++)
        ISO_TRY(load_entry(net, &entries[i], iso_safetensors_find(file, entries[i].name)));
    return ISO_OK;
}

/* The caller frees `entries`. */
static iso_status list_parameters(iso_net *net, iso_net_entry **entries)
{
    ISO_TRY(iso_net_status(net));
    if (!(*entries = calloc(net->parameters.count + 1, sizeof **entries)))
        return iso_no_memory();
    for (size_t i = 0; i < net->parameters.count; i++) {
        iso_var *p = net->parameters.items[i];
        (*entries)[i] = (iso_net_entry){p->name, p->dims, &p->values, ISO_STORED_F32};
    }
    return ISO_OK;
}

iso_status iso_net_save(iso_net *net, const char *path)
{
    iso_net_entry *entries;
    ISO_TRY(list_parameters(net, &entries));
    const iso_status status = iso_net_save_entries(net, entries, net->parameters.count, NULL, path);
    free(entries);
    return status;
}

iso_status iso_net_load(iso_net *net, const char *path)
{
    iso_net_entry *entries;
    ISO_TRY(list_parameters(net, &entries));
    iso_safetensors *file;
    iso_status status = iso_safetensors_open(path, &file);
    if (!status) {
        status = iso_net_load_entries(net, entries, net->parameters.count, file);
        iso_safetensors_close(file);
    }
    free(entries);
    return status;
}
