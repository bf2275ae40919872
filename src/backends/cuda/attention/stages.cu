/* Attention, layer by layer, with a thread for each item; and the copies of its operands. */
#include "backends/cuda/kernel.cuh"
#include "ops/attention_operands.h"
#include "ops/attention_stages.h"

namespace iso
{
namespace
{

constexpr int THREADS = 128;

__global__ void __launch_bounds__(THREADS) make_items(const __grid_constant__ iso_call call)
{
    const int item = blockIdx.x * THREADS + threadIdx.x, each = iso_stage_items(&call);
    if (item / each < iso_live(&call.out[0]))
        iso_make_stage_item(&call, item / each, item % each);
}

/* A block takes a row. Heads have even sizes, so it moves pairs. */
__global__ void __launch_bounds__(THREADS) copy_columns(const __grid_constant__ iso_call call)
{
    if (blockIdx.x >= iso_live(&call.out[0]))
        return;
    const iso_row_copy copy = iso_row_copy_at(&call, blockIdx.x);
#pragma unroll 4
    for (int n = threadIdx.x; n < copy.count / 2; n += THREADS)
        ((float2 *)copy.to)[n] = copy.from ? __ldg((const float2 *)copy.from + n) : float2{};
}

bool is_stage(const device &, const iso_call &call)
{
    return call.kind >= ISO_OP_CELLS && call.kind <= ISO_OP_MIX_GRAD;
}

void launch_items(launcher &on, const iso_call &call)
{
    on.launch(make_items, ISO_CEIL_DIV(call.out[0].rows * iso_stage_items(&call), THREADS), THREADS, 0, call);
}

void launch_copy(launcher &on, const iso_call &call)
{
    on.launch(copy_columns, call.out[0].rows, THREADS, 0, call);
}

const registration kernels[] = {
    kernel{GENERAL, is_stage, launch_items},
    kernel{GENERAL, is_kind<ISO_OP_COPY_COLUMNS>, launch_copy},
};

} // namespace
} // namespace iso
