#include "backends/host.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/error.h"
#include "base/system.h"
#include "graph/view.h"

static size_t free_bytes(iso_backend *backend)
{
    (void)backend;
    return iso_host_free_bytes();
}

/* Pages cost nothing until they are touched. Huge ones spare the kernels most of their faults and TLB
 * misses, and neighbouring allocations that are made before either is touched can share them. */
static iso_status allocate(iso_backend *backend, size_t bytes, void **memory)
{
    (void)backend;
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return iso_fail(ISO_NO_MEMORY, "out of memory: cannot get another %zu MiB",
                        ISO_CEIL_DIV(bytes, 1 << 20));
    iso_prefer_huge_pages(start, bytes);
    *memory = start;
    return ISO_OK;
}

static void release(iso_backend *backend, void *memory, size_t bytes)
{
    (void)backend;
    munmap(memory, bytes);
}

static iso_status copy(iso_backend *backend, void *to, const void *from, size_t bytes)
{
    (void)backend;
    memcpy(to, from, bytes);
    return ISO_OK;
}

static iso_status export_view(iso_backend *backend, const iso_view *from, const iso_view *to)
{
    return copy(backend, to->data, from->data, iso_reference_bytes(from));
}

static size_t no_scratch(const iso_backend *backend, const iso_call *call)
{
    (void)backend, (void)call;
    return 0;
}

static bool never_fuses(const iso_backend *backend, const iso_call *call)
{
    (void)backend, (void)call;
    return false;
}

static iso_status compile(iso_backend *backend, const iso_call *calls, int count, iso_program **program)
{
    (void)backend;
    if (!(*program = malloc(sizeof **program)))
        return iso_no_memory();
    **program = (iso_program){calls, count};
    return ISO_OK;
}

static iso_status run(iso_backend *backend, iso_program *program, double *seconds)
{
    (void)backend;
    const double start = iso_seconds();
    for (int i = 0; i < program->count; i++)
        ISO_TRY(program->calls[i].reference(&program->calls[i]));
    if (seconds)
        *seconds = iso_seconds() - start;
    return ISO_OK;
}

static void destroy(iso_backend *backend, iso_program *program)
{
    (void)backend;
    free(program);
}

static void close_backend(iso_backend *backend)
{
    free(backend);
}

const iso_backend iso_reference_backend = {
    .description = "cpu, reference, 1 thread",
    .host_memory = true,
    /* Long passes and long chunks of logits spare the traffic of adding up gradients. An adapter's are small
     * and a frozen head has none, so those are as fast in much less memory. */
    .tuning = {.pass_rows = 2048,
               .adapter_pass_rows = 1024,
               .prompt_rows = 512, /* as fast as more, and they stay in the caches */
               .head_rows = 512,
               .frozen_head_rows = ISO_BLOCK,
               .remakes = ISO_REMAKES_NORMS},
    .view_bytes = iso_reference_bytes,
    .scratch_bytes = no_scratch,
    .fuses = never_fuses,
    .free_bytes = free_bytes,
    .allocate = allocate,
    .release = release,
    .upload = copy,
    .download = copy,
    .export_view = export_view,
    .compile = compile,
    .run = run,
    .destroy = destroy,
    .close = close_backend,
};
