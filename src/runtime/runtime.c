#include "runtime/runtime.h"

#include <stdio.h>
#include <stdlib.h>

#include "arith/control.h"
#include "backends/cpu/cpu.h"
#include "backends/cuda/module.h"
#include "base/error.h"
#include "base/module.h"
#include "base/system.h"

enum { MAX_THREADS = 1024, HELPER_PATIENCE = 5 /* seconds */ };

static iso_status find_in_module(const char *name, void **function)
{
    if (!(*function = iso_module_symbol("libisobit-cuda.so", "ISOBIT_CUDA_MODULE", name)))
        return iso_fail(
            ISO_DEVICE,
            "this build has no CUDA module (%s); build with the CUDA toolkit installed, or use --device cpu",
            iso_error_message());
    return ISO_OK;
}

static iso_status open_cuda(int index, iso_backend **backend)
{
    void *open;
    ISO_TRY(find_in_module("iso_cuda_open", &open));
    return ((iso_cuda_open_function *)open)(index, ISO_ARITHMETIC_VERSION, iso_set_error, backend);
}

static iso_status open_helper(const iso_runtime_options *options, iso_helper_kind kind, iso_runtime *runtime)
{
    void *open = (void *)iso_opencl_helper;
    if (kind == ISO_HELPER_CUDA)
        ISO_TRY(find_in_module("iso_cuda_helper", &open));
    const iso_helper_settings settings = {
        (iso_helper_open_function *)open, kind == options->helper ? options->helper_index : ISO_ANY_HELPER,
        options->helper_share, (size_t)options->helper_mib << 20, HELPER_PATIENCE};
    return iso_cpu_add_helper(runtime->backend, &settings, &runtime->helper);
}

static iso_status add_helper(const iso_runtime_options *options, iso_runtime *runtime)
{
    if (!(options->helper_share >= 0 && options->helper_share <= 1) || options->helper_mib < 0 ||
        options->helper_index < 0)
        return iso_fail(ISO_INVALID,
                        "a helper's share is from 0 to 1, and its number and memory are at least 0");
    if (!options->helper)
        return options->helper_share || options->helper_mib
                   ? iso_fail(ISO_INVALID, "a helper's share or memory is given, but no helper")
                   : ISO_OK;
    if (options->device == ISO_DEVICE_CUDA)
        return iso_fail(ISO_INVALID, "a helper works beside the CPU, not beside a CUDA device");
    if (options->helper != ISO_HELPER_AUTO)
        return open_helper(options, options->helper, runtime);
    if (open_helper(options, ISO_HELPER_CUDA, runtime))
        open_helper(options, ISO_HELPER_OPENCL, runtime);
    return ISO_OK;
}

static iso_status open_backend(const iso_runtime_options *options, const iso_ranks *ranks,
                               iso_backend **backend)
{
    const int own_gpu = ISO_CUDA_IN_TURN(ranks ? ranks->place : 0);
    if (options->threads < 0 || options->threads > MAX_THREADS)
        return iso_fail(ISO_INVALID, "the thread count is %d, but must be from 1 to %d", options->threads,
                        MAX_THREADS);
    const iso_isa isa = options->dispatch == ISO_DISPATCH_REFERENCE ? ISO_ISA_REFERENCE : options->isa;
    if (options->device == ISO_DEVICE_CUDA && isa != ISO_ISA_AUTO)
        return iso_fail(ISO_INVALID,
                        "an instruction set or the reference dispatch runs on the CPU, not on a CUDA device");
    if (options->device == ISO_DEVICE_CUDA)
        return open_cuda(options->device_index < 0 ? own_gpu : options->device_index, backend);
    if (options->device == ISO_DEVICE_AUTO && isa == ISO_ISA_AUTO && !options->helper &&
        !open_cuda(own_gpu, backend))
        return ISO_OK;
    const int cores = iso_host_cores() / (ranks ? ranks->core_sharers : 1);
    return iso_cpu_open(isa, options->threads ? options->threads : ISO_MAX(1, cores), backend);
}

static void describe(iso_runtime *runtime)
{
    const iso_ranks *ranks = runtime->ranks;
    const char *device = runtime->backend->description;
    char *text = runtime->description;
    if (!ranks)
        snprintf(text, sizeof runtime->description, "%s", device);
    else if (!ranks->detour)
        snprintf(text, sizeof runtime->description, "%s (rank %d of %d, over %s)", device, ranks->rank,
                 ranks->count, ranks->link->name);
    else
        snprintf(text, sizeof runtime->description,
                 "%s (rank %d of %d, over %s; not between GPUs directly, as %s)", device, ranks->rank,
                 ranks->count, ranks->link->name, ranks->detour);
}

static iso_status open_parts(const iso_runtime_options *options, iso_runtime *runtime)
{
    ISO_TRY(iso_ranks_agree(runtime->ranks, open_backend(options, runtime->ranks, &runtime->backend)));
    if (runtime->ranks)
        ISO_TRY(iso_ranks_connect(runtime->ranks, runtime->backend));
    describe(runtime);
    return iso_ranks_agree(runtime->ranks, add_helper(options, runtime));
}

iso_status iso_runtime_open_among(const iso_runtime_options *options, iso_ranks *ranks, iso_runtime **runtime)
{
    ISO_DEFAULT_FLOATS; /* new threads inherit the register */
    iso_runtime *opened = malloc(sizeof *opened);
    if (!opened) {
        iso_ranks_abandon(ranks);
        iso_ranks_close(ranks);
        return iso_no_memory();
    }
    *opened = (iso_runtime){.dispatch = options->dispatch, .threads = options->threads, .ranks = ranks};
    const iso_status status = open_parts(options, opened);
    if (status)
        iso_runtime_close(opened);
    else
        *runtime = opened;
    return status;
}

iso_status iso_runtime_open(const iso_runtime_options *options, iso_runtime **runtime)
{
    iso_ranks *ranks = NULL;
    if (options->join_ranks)
        ISO_TRY(iso_ranks_join(&ranks));
    return iso_runtime_open_among(options, ranks, runtime);
}

void iso_runtime_close(iso_runtime *runtime)
{
    if (!runtime)
        return;
    iso_ranks_close(runtime->ranks);
    if (runtime->backend)
        runtime->backend->close(runtime->backend);
    free(runtime->timings.items);
    free(runtime);
}

const char *iso_runtime_describe(const iso_runtime *runtime)
{
    return runtime->description;
}

int iso_runtime_rank(const iso_runtime *runtime)
{
    return runtime->ranks ? runtime->ranks->rank : 0;
}

iso_helper_report iso_runtime_helper(const iso_runtime *runtime)
{
    return runtime->helper ? iso_helper_describe(runtime->helper) : (iso_helper_report){0};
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
    const size_t available = runtime->backend->free_bytes(runtime->backend) /
                             (runtime->ranks ? runtime->ranks->memory_sharers : 1);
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
