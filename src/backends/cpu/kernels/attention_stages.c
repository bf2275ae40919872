/* Attention, layer by layer, and the copies of its operands: the reference's loops, on every thread. */
#include "ops/attention_stages.h"

#include "ops/attention_operands.h"
#include "shared.h"

static void stage_rows(const iso_call *call, int first, int end, const iso_worker *worker)
{
    (void)worker;
    if (call->kind == ISO_OP_COPY_COLUMNS)
        iso_copy_columns(call, first, end);
    else
        iso_make_stage_rows(call, first, end);
}

void iso_attention_stage(const iso_call *call, const iso_cpu *cpu)
{
    iso_for_rows(call, cpu, &call->out[0], stage_rows);
}
