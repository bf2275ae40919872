/* The `compare` dispatch. The reference starts each step from a copy of the back end's own operands, so the
 * first difference is in the kernel at fault. */
#include <stdlib.h>

#include "base/error.h"
#include "graph/view.h"
#include "runtime/plan.h"

typedef struct {
    iso_plan *plan;
    int count;
    struct {
        const iso_tensor *tensor;
        iso_view view;
    } copies[ISO_MAX_PARTS * (ISO_INPUTS + ISO_OUTPUTS)];
} comparison;

/* A host view in the reference layout: the device's present values if `fetch`, or else zeros. */
static iso_status host_view(iso_plan *plan, const iso_tensor *t, bool fetch, iso_view *view)
{
    iso_backend *backend = plan->runtime->backend;
    const iso_view device = iso_plan_view(plan, t);
    *view = iso_shape(t);
    view->axis = t->axis ? iso_plan_host(plan, t->axis) : NULL;
    if (!(view->data = calloc(iso_reference_bytes(view), 1)))
        return iso_no_memory();
    if (!fetch)
        return ISO_OK;
    return iso_is_dense(t->type)
               ? backend->download(backend, view->data, device.data, iso_reference_bytes(view))
               : backend->export_view(backend, &device, view);
}

static iso_status copy_of(comparison *c, const iso_tensor *t, bool fetch, iso_view *view)
{
    *view = (iso_view){0};
    if (!t)
        return ISO_OK;
    int i = 0;
    while (i < c->count && c->copies[i].tensor != t)
        i++;
    if (i == c->count) {
        c->copies[c->count++].tensor = t;
        ISO_TRY(host_view(c->plan, t, fetch, &c->copies[i].view));
    }
    *view = c->copies[i].view;
    return ISO_OK;
}

static iso_status run_reference(comparison *c, const iso_step *step)
{
    iso_view view;
    /* Outputs too, as some are updated in place or written in part. */
    for (int i = 0; i < ISO_OUTPUTS; i++)
        ISO_TRY(copy_of(c, step->node.out[i], true, &view));
    for (int part = 0; part < step->part_count; part++) {
        const iso_node *node = step->parts[part];
        iso_call call = {node->op->kind, node->attrs};
        for (int i = 0; i < ISO_INPUTS; i++)
            ISO_TRY(copy_of(c, node->in[i], true, &call.in[i]));
        for (int i = 0; i < ISO_OUTPUTS; i++)
            ISO_TRY(copy_of(c, node->out[i], false, &call.out[i]));
        ISO_TRY(node->op->reference(&call));
    }
    return ISO_OK;
}

static bool same(float a, float b)
{
    return iso_bits(a) == iso_bits(b) || (isnan(a) && isnan(b));
}

static iso_status compare_views(const iso_view *got, const iso_view *expected)
{
    if (!memcmp(got->data, expected->data, iso_reference_bytes(got)))
        return ISO_OK;
    for (int row = 0; row < iso_live(got); row++)
        for (int col = 0; col < got->cols; col++) {
            const float a = iso_stored(got, row, col), b = iso_stored(expected, row, col);
            if (got->type == ISO_I32 && iso_bits(a) != iso_bits(b))
                return iso_fail(ISO_MISMATCH, "[%d, %d] is %d, not %d", row, col, (int)iso_bits(a),
                                (int)iso_bits(b));
            if (!same(iso_scale(got, row, col), iso_scale(expected, row, col)))
                return iso_fail(ISO_MISMATCH, "the scale of [%d, %d] is %.9g, not %.9g", row, col,
                                iso_scale(got, row, col), iso_scale(expected, row, col));
            if (!same(a, b))
                return iso_fail(ISO_MISMATCH, "[%d, %d] is %.9g, not %.9g", row, col, a, b);
        }
    return ISO_OK;
}

static iso_status check_output(comparison *c, int index, int slot)
{
    const iso_step *step = &c->plan->steps.items[index];
    iso_view expected, got;
    ISO_TRY(copy_of(c, step->node.out[slot], false, &expected));
    iso_status status = host_view(c->plan, step->node.out[slot], true, &got);
    if (!status)
        status = compare_views(&got, &expected);
    free(got.data);
    if (status != ISO_MISMATCH)
        return status;
    char name[96];
    iso_describe_step(step, name, sizeof name);
    return iso_fail(ISO_MISMATCH, "op %d, %s, differs from the reference on %s: in output %d, %s", index,
                    name, c->plan->runtime->backend->description, slot, iso_error_message());
}

iso_status iso_compare_step(iso_plan *plan, int index)
{
    const iso_step *step = &plan->steps.items[index];
    comparison c = {plan};
    iso_status status = run_reference(&c, step);
    if (!status)
        status = plan->runtime->backend->run(plan->runtime->backend, plan->programs[index], NULL);
    for (int slot = 0; !status && slot < ISO_OUTPUTS; slot++)
        if (step->node.out[slot])
            status = check_output(&c, index, slot);
    for (int i = 0; i < c.count; i++)
        free(c.copies[i].view.data);
    return status;
}
