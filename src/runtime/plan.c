#include "runtime/plan.h"

#include <limits.h>
#include <stdlib.h>

#include "base/error.h"
#include "graph/view.h"

static bool runs_separately(const iso_plan *plan)
{
    return plan->runtime->dispatch == ISO_DISPATCH_SEPARATE ||
           plan->runtime->dispatch == ISO_DISPATCH_COMPARE;
}

static int part_count(const iso_plan *plan)
{
    return ISO_PARTS + (int)plan->graph.cuts.count;
}

static int program_count(const iso_plan *plan)
{
    return runs_separately(plan) ? (int)plan->steps.count : part_count(plan);
}

iso_status iso_plan_make(iso_plan *plan, iso_runtime *runtime)
{
    plan->runtime = runtime;
    ISO_TRY(plan->graph.status);
    ISO_TRY(iso_fuse(&plan->graph, runtime->backend, &plan->steps));
    if (!(plan->part_starts = calloc(part_count(plan) + 1, sizeof *plan->part_starts)))
        return iso_no_memory();
    for (int i = 0; i < (int)plan->steps.count; i++) {
        const iso_step *step = &plan->steps.items[i];
        if (plan->pause && step->node.out[0] == plan->pause)
            plan->part_starts[ISO_REPEATED_PART] = plan->part_starts[ISO_LAST_PART] = i + 1;
        if (step->repeated && !plan->graph.cuts.count)
            plan->part_starts[ISO_LAST_PART] = i + 1;
        for (int later = ISO_PARTS + step->stage; later <= part_count(plan); later++)
            plan->part_starts[later] = i + 1;
    }
    return iso_lay_out(&plan->graph, &plan->steps, runtime->backend, &plan->layout);
}

iso_view iso_plan_view(const iso_plan *plan, const iso_tensor *t)
{
    iso_view view = iso_shape(t);
    if (t)
        view.data = t->storage == ISO_EXTERNAL ? *t->home : plan->arena + plan->layout.offsets[t->index];
    if (t && t->axis)
        view.axis = iso_plan_view(plan, t->axis).data;
    return view;
}

void *iso_plan_host(const iso_plan *plan, const iso_tensor *t)
{
    return plan->mirror + plan->layout.offsets[t->index];
}

enum { WORTH_A_TRANSFER = 1 << 16 }; /* bytes */

void iso_plan_feed(iso_plan *plan, const iso_tensor *t, const void *values, size_t bytes)
{
    const iso_view view = iso_plan_view(plan, t);
    if (plan->list ? plan->list == t : plan->mirror != plan->arena && bytes >= WORTH_A_TRANSFER) {
        plan->list = t, plan->listed = values, plan->listed_bytes = bytes;
        return;
    }
    const bool in_place = plan->mirror == plan->arena && plan->runtime->dispatch != ISO_DISPATCH_COMPARE &&
                          bytes == iso_reference_bytes(&view);
    if (!in_place)
        memcpy(iso_plan_host(plan, t), values, bytes);
    for (size_t n = 0; n < plan->steps.count; n++)
        for (int i = 0; i < ISO_INPUTS; i++)
            if (plan->steps.items[n].node.in[i] == t)
                plan->calls[n].in[i].data = in_place ? (void *)values : view.data;
}

static iso_call bind_step(const iso_plan *plan, size_t index)
{
    const iso_step *step = &plan->steps.items[index];
    iso_call call = {step->kind, step->node.attrs};
    for (int i = 0; i < ISO_INPUTS; i++)
        call.in[i] = iso_plan_view(plan, step->node.in[i]);
    for (int i = 0; i < ISO_OUTPUTS; i++) {
        const iso_tensor *t = step->node.out[i];
        call.out[i] = iso_plan_view(plan, t);
        if (t)
            call.needed_for[i] =
                t->storage == ISO_TEMPORARY ? plan->layout.last_steps[t->index] - (int)index : INT_MAX;
    }
    call.scratch = plan->arena + plan->layout.offsets[plan->graph.tensors.count + index];
    call.reference = step->part_count == 1 ? step->node.op->reference : NULL;
    return call;
}

iso_status iso_plan_load(iso_plan *plan, const iso_plan *lender)
{
    iso_backend *backend = plan->runtime->backend;
    const bool borrows = lender && lender->own_arena.bytes >= plan->layout.bytes;
    if (!borrows)
        ISO_TRY(iso_buffer_allocate(plan->runtime, plan->layout.bytes + ISO_ALIGNMENT, &plan->own_arena));
    plan->arena = borrows ? lender->arena : plan->own_arena.data;
    plan->mirror = plan->skips_mirror && backend->host_memory
                       ? plan->arena
                       : calloc(plan->layout.input_bytes + plan->layout.output_bytes + 1, 1);
    plan->calls = calloc(plan->steps.count + 1, sizeof *plan->calls);
    plan->programs = calloc(program_count(plan) + 1, sizeof(iso_program *));
    if (!plan->mirror || !plan->calls || !plan->programs)
        return iso_no_memory();
    for (size_t i = 0; i < plan->steps.count; i++)
        plan->calls[i] = bind_step(plan, i);
    for (int i = 0; i < program_count(plan); i++) {
        const int first = runs_separately(plan) ? i : plan->part_starts[i];
        const int end = runs_separately(plan) ? i + 1 : plan->part_starts[i + 1];
        if (first < end)
            ISO_TRY(backend->compile(backend, plan->calls + first, end - first, &plan->programs[i]));
    }
    return ISO_OK;
}

void iso_plan_free(iso_plan *plan)
{
    for (int i = 0; plan->programs && i < program_count(plan); i++)
        if (plan->programs[i])
            plan->runtime->backend->destroy(plan->runtime->backend, plan->programs[i]);
    iso_buffer_free(plan->runtime, &plan->own_arena);
    free(plan->programs);
    free(plan->part_starts);
    free(plan->calls);
    if (plan->mirror != plan->arena)
        free(plan->mirror);
    free(plan->layout.offsets);
    free(plan->layout.last_steps);
    free(plan->steps.items);
    iso_graph_free(&plan->graph);
    *plan = (iso_plan){0};
}

static iso_status time_step(iso_plan *plan, int index)
{
    iso_timing timing;
    iso_describe_step(&plan->steps.items[index], timing.name, sizeof timing.name);
    ISO_TRY(plan->runtime->backend->run(plan->runtime->backend, plan->programs[index], &timing.seconds));
    return iso_add_timing(plan->runtime, timing.name, timing.seconds);
}

static iso_status send_mirror(const iso_plan *plan, size_t first, size_t end)
{
    iso_backend *backend = plan->runtime->backend;
    return first < end ? backend->upload(backend, plan->arena + first, plan->mirror + first, end - first)
                       : ISO_OK;
}

static iso_status send_inputs(const iso_plan *plan)
{
    if (!plan->list)
        return send_mirror(plan, 0, plan->layout.input_bytes);
    iso_backend *backend = plan->runtime->backend;
    const iso_view list = iso_plan_view(plan, plan->list);
    const size_t first = plan->layout.offsets[plan->list->index];
    if (plan->listed)
        ISO_TRY(backend->upload(backend, list.data, plan->listed, plan->listed_bytes));
    ISO_TRY(send_mirror(plan, 0, first + (plan->listed ? 0 : plan->listed_bytes)));
    return send_mirror(plan, first + ISO_ROUND_UP(iso_reference_bytes(&list), ISO_ALIGNMENT),
                       plan->layout.input_bytes);
}

static iso_status run_part(iso_plan *plan, int part, bool sends, bool fetches)
{
    iso_backend *backend = plan->runtime->backend;
    const size_t inputs = plan->layout.input_bytes, outputs = plan->layout.output_bytes;
    const bool mirrors = plan->mirror != plan->arena;
    const bool downloads = mirrors && fetches && outputs;
    if (mirrors && sends)
        ISO_TRY(send_inputs(plan));
    if (runs_separately(plan)) {
        for (int i = plan->part_starts[part]; i < plan->part_starts[part + 1]; i++)
            ISO_TRY(plan->runtime->dispatch == ISO_DISPATCH_COMPARE ? iso_compare_step(plan, i)
                                                                    : time_step(plan, i));
    } else if (plan->programs[part]) {
        ISO_TRY(downloads && backend->start ? backend->start(backend, plan->programs[part])
                                            : backend->run(backend, plan->programs[part], NULL));
    }
    return downloads ? backend->download(backend, plan->mirror + inputs, plan->arena + inputs, outputs)
                     : ISO_OK;
}

iso_status iso_plan_run(iso_plan *plan, iso_part part)
{
    return run_part(plan, (int)part, true, true);
}

iso_status iso_plan_run_once(iso_plan *plan, iso_runtime *runtime)
{
    iso_status status = iso_plan_make(plan, runtime);
    if (!status)
        status = iso_plan_load(plan, NULL);
    if (!status)
        status = iso_plan_run(plan, ISO_LAST_PART);
    iso_plan_free(plan);
    return status;
}

iso_status iso_plan_run_stage(iso_plan *plan, int stage)
{
    return run_part(plan, ISO_LAST_PART + stage, stage == 0, stage == (int)plan->graph.cuts.count);
}
