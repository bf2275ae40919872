#include "backends/cpu/cpu.h"

#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/features.h"
#include "backends/host.h"
#include "base/error.h"
#include "base/system.h"

typedef struct {
    iso_backend backend;
    iso_cpu cpu;
    const iso_kernel_table *kernels;
    iso_helper *helper;
} cpu_backend;

static size_t scratch_bytes(const iso_backend *backend, const iso_call *call)
{
    const cpu_backend *self = (const cpu_backend *)backend;
    const iso_kernel *kernel = &self->kernels->ops[call->kind];
    return kernel->scratch_bytes ? kernel->scratch_bytes(call, iso_pool_threads(self->cpu.pool)) : 0;
}

static bool fuses(const iso_backend *backend, const iso_call *call)
{
    return ((const cpu_backend *)backend)->kernels->ops[call->kind].run;
}

static iso_status export_view(iso_backend *backend, const iso_view *from, const iso_view *to)
{
    ((const cpu_backend *)backend)->kernels->export_view(from, to);
    return ISO_OK;
}

static iso_status run(iso_backend *backend, iso_program *program, double *seconds)
{
    const cpu_backend *self = (const cpu_backend *)backend;
    const double start = seconds ? iso_seconds() : 0;
    for (const iso_call *call = program->calls; call < program->calls + program->count; call++)
        if (!self->kernels->ops[call->kind].run)
            ISO_TRY(call->reference(call));
        else if (!self->helper || !iso_helper_run(self->helper, call))
            self->kernels->ops[call->kind].run(call, &self->cpu);
    if (seconds)
        *seconds = iso_seconds() - start;
    return ISO_OK;
}

static void close_backend(iso_backend *backend)
{
    iso_helper_close(((cpu_backend *)backend)->helper);
    iso_pool_close(((cpu_backend *)backend)->cpu.pool);
    free(backend);
}

iso_status iso_cpu_open(iso_isa isa, int threads, iso_backend **backend)
{
    iso_kernel_set set;
    ISO_TRY(iso_choose_kernels(isa, &set));
    cpu_backend *self = malloc(sizeof *self);
    if (!self)
        return iso_no_memory();
    *self = (cpu_backend){iso_reference_backend, {NULL, set.winograd}, set.kernels};
    if (set.kernels) {
        const iso_status status =
            iso_pool_open(threads, ISO_WORKER_TILES * sizeof(iso_tile_values), &self->cpu.pool);
        if (status) {
            free(self);
            return status;
        }
        snprintf(self->backend.description, sizeof self->backend.description, "cpu, %s, %d thread%s",
                 set.name, threads, threads > 1 ? "s" : "");
        self->backend.view_bytes = iso_cpu_view_bytes;
        self->backend.scratch_bytes = scratch_bytes;
        self->backend.fuses = fuses;
        self->backend.export_view = export_view;
        self->backend.run = run;
        self->backend.close = close_backend;
    }
    *backend = &self->backend;
    return ISO_OK;
}

iso_status iso_cpu_add_helper(iso_backend *backend, const iso_helper_settings *settings, iso_helper **helper)
{
    cpu_backend *self = (cpu_backend *)backend;
    if (!self->kernels)
        return iso_fail(ISO_UNSUPPORTED, "the reference kernels cannot work with a helper");
    ISO_TRY(iso_helper_open(settings, backend->description, self->kernels, &self->cpu, &self->helper));
    *helper = self->helper;
    return ISO_OK;
}
