/* A model's folder: safetensors, its index, and the configs. */
#include "fuzz.h"

#include "formats/safetensors.h"
#include "isobit/model.h"
#include "isobit/sampling.h"

static void read_tensors(const char *path)
{
    iso_safetensors *set;
    if (iso_safetensors_open(path, &set))
        return;
    for (size_t i = 0; i < iso_safetensors_count(set); i++) {
        const iso_stored_tensor *t = iso_safetensors_at(set, i);
        float last;
        fuzz_expect(iso_safetensors_find(set, t->name) == t, "each tensor under its name");
        if (t->type != ISO_STORED_OTHER && t->count)
            iso_stored_read(t, t->count - 1, 1, &last);
    }
    iso_safetensors_metadata(set, "format");
    iso_safetensors_close(set);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const char *const names[] = {"run/model.safetensors", "shards/model.safetensors.index.json",
                                        "run/config.json", "run/generation_config.json",
                                        "adapter/adapter_config.json"};
    static iso_runtime *runtime;
    fuzz_expect(runtime || !iso_runtime_open(&(iso_runtime_options){.isa = ISO_ISA_REFERENCE}, &runtime),
                "a runtime");
    fuzz_input input = {(const char *)data, size};
    const size_t choice = fuzz_choose(&input, ISO_COUNT(names));
    fuzz_replace(names[choice], input);
    char adapter[PATH_MAX];
    snprintf(adapter, sizeof adapter, "%s", fuzz_path("adapter"));
    const char *folder = fuzz_path(choice == 1 ? "shards" : "run");
    read_tensors(folder);
    iso_model *model;
    const iso_model_options options = {.init = choice == 2, .adapter = choice == 4 ? adapter : NULL};
    if (!iso_model_open(runtime, folder, &options, &model)) {
        iso_model_architecture(model, &(iso_architecture){0});
        iso_model_sampling(model, &(iso_sampling_defaults){0});
        iso_model_close(model);
    }
    fuzz_restore();
    return 0;
}
