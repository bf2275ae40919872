#include "runtime/runtime.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>

#include "arith/control.h"
#include "backends/cpu/cpu.h"
#include "backends/cuda/module.h"
#include "backends/host.h"
#include "base/error.h"

enum { MAX_THREADS = 1024 };

#define MODULE_NAME "libisobit-cuda.so"

/* Beside the program or library that holds this code. The loader's $ORIGIN will not do: under a sanitizer or
 * a profiler that wraps dlopen, it is that tool's folder. */
static iso_status find_module(char *path, size_t size)
{
    Dl_info info;
    struct link_map *self;
    char file[PATH_MAX];
    if (!dladdr1((void *)find_module, &info, (void **)&self, RTLD_DL_LINKMAP) ||
        !realpath(*self->l_name ? self->l_name : "/proc/self/exe", file))
        return iso_fail(ISO_DEVICE, "cannot locate " MODULE_NAME "; set ISOBIT_CUDA_MODULE to its path");
    snprintf(path, size, "%s/" MODULE_NAME, dirname(file));
    return ISO_OK;
}

/* The module stays loaded, since the CUDA runtime cannot be unloaded safely. */
static iso_status open_cuda(int index, iso_backend **backend)
{
    char beside[PATH_MAX + sizeof MODULE_NAME];
    const char *named = getenv("ISOBIT_CUDA_MODULE");
    if (!named)
        ISO_TRY(find_module(beside, sizeof beside));
    void *module = dlopen(named ? named : beside, RTLD_NOW | RTLD_LOCAL);
    /* A program with the static library inside has it on its library path, as the installed command does. */
    if (!module && !named)
        module = dlopen("libisobit-cuda.so", RTLD_NOW | RTLD_LOCAL);
    iso_cuda_open_function *open = module ? (iso_cuda_open_function *)dlsym(module, "iso_cuda_open") : NULL;
    if (!open)
        return iso_fail(
            ISO_DEVICE,
            "this build has no CUDA module (%s); build with the CUDA toolkit installed, or use --device cpu",
            dlerror());
    return open(index, ISO_ARITHMETIC_VERSION, iso_set_error, backend);
}

static iso_status open_backend(const iso_runtime_options *options, iso_backend **backend)
{
    if (options->threads < 0 || options->threads > MAX_THREADS)
        return iso_fail(ISO_INVALID, "the thread count is %d, but must be from 1 to %d", options->threads,
                        MAX_THREADS);
    const iso_isa isa = options->dispatch == ISO_DISPATCH_REFERENCE ? ISO_ISA_REFERENCE : options->isa;
    if (options->device == ISO_DEVICE_CUDA && isa != ISO_ISA_AUTO)
        return iso_fail(ISO_INVALID,
                        "an instruction set or the reference dispatch runs on the CPU, not on a CUDA device");
    if (options->device == ISO_DEVICE_CUDA)
        return open_cuda(options->device_index, backend);
    if (options->device == ISO_DEVICE_AUTO && isa == ISO_ISA_AUTO && !open_cuda(0, backend))
        return ISO_OK;
    return iso_cpu_open(isa, options->threads ? options->threads : iso_host_cores(), backend);
}

iso_status iso_runtime_open(const iso_runtime_options *options, iso_runtime **runtime)
{
    ISO_DEFAULT_FLOATS; /* new threads inherit the register */
    iso_backend *backend;
    ISO_TRY(open_backend(options, &backend));
    if (!(*runtime = malloc(sizeof **runtime))) {
        backend->close(backend);
        return iso_no_memory();
    }
    **runtime = (iso_runtime){backend, options->dispatch, options->threads};
    return ISO_OK;
}

void iso_runtime_close(iso_runtime *runtime)
{
    if (!runtime)
        return;
    runtime->backend->close(runtime->backend);
    free(runtime->timings.items);
    free(runtime);
}

const char *iso_runtime_describe(const iso_runtime *runtime)
{
    return runtime->backend->description;
}

int iso_runtime_timings(const iso_runtime *runtime, const iso_timing **timings)
{
    *timings = runtime->timings.items;
    return (int)runtime->timings.count;
}

iso_status iso_add_timing(iso_runtime *runtime, const char *name, double seconds)
{
    size_t i = 0;
    while (i < runtime->timings.count && strcmp(runtime->timings.items[i].name, name) != 0)
        i++;
    if (i == runtime->timings.count)
        ISO_TRY(iso_push(&runtime->timings, (iso_timing){0}));
    iso_timing *timing = &runtime->timings.items[i];
    snprintf(timing->name, sizeof timing->name, "%s", name);
    timing->calls++;
    timing->seconds += seconds;
    return ISO_OK;
}

iso_status iso_buffer_allocate(iso_runtime *runtime, size_t bytes, iso_buffer *buffer)
{
    ISO_TRY(runtime->backend->allocate(runtime->backend, bytes, &buffer->data));
    buffer->bytes = bytes;
    return ISO_OK;
}

void iso_buffer_free(iso_runtime *runtime, iso_buffer *buffer)
{
    if (buffer->bytes)
        runtime->backend->release(runtime->backend, buffer->data, buffer->bytes);
    *buffer = (iso_buffer){0};
}

iso_status iso_require_memory(iso_runtime *runtime, size_t bytes, const char *advice)
{
    const size_t available = runtime->backend->free_bytes(runtime->backend);
    if (bytes <= available)
        return ISO_OK;
    return iso_fail(ISO_NO_MEMORY, "this needs %.2f GiB of memory and %.2f GiB are free (%s); %s",
                    (double)bytes / 0x1p30, (double)available / 0x1p30, runtime->backend->description,
                    advice);
}

const char *iso_version(void)
{
    return ISOBIT_VERSION;
}

int iso_arithmetic_version(void)
{
    return ISO_ARITHMETIC_VERSION;
}
