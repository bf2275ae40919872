/* The ops that only users' networks need: expressions, remaps and reductions. */
#include "backends/cuda/kernel.cuh"
#include "ops/expression.h"
#include "ops/remap.h"

namespace iso
{
namespace
{

enum { THREADS = 256, CHAINS = 16 };

__device__ int thread_index()
{
    return blockIdx.x * THREADS + threadIdx.x;
}

unsigned blocks_for(size_t threads)
{
    return ISO_CEIL_DIV(threads, THREADS);
}

__global__ void evaluate(const __grid_constant__ iso_call call, const __grid_constant__ iso_expression e)
{
    const iso_view &y = call.out[0];
    const int row = thread_index() / y.cols, col = thread_index() % y.cols;
    if (row < iso_live(&y))
        iso_row(&y, row)[col] = iso_expression_value(&e, &call, row, col);
}

__global__ void remap(const __grid_constant__ iso_call call)
{
    const int unit = thread_index() / call.attrs.run, units = call.in[1].rows;
    if (unit < iso_remapped_units(&call))
        iso_remap_value(&call, unit / units, unit % units, thread_index() % call.attrs.run);
}

/* Half a warp takes a row, one chain to a lane. */
__global__ void reduce(const __grid_constant__ iso_call call)
{
    const iso_view &x = call.in[0];
    const int row = thread_index() / CHAINS, chain = threadIdx.x % CHAINS;
    const bool live = row < iso_live(&x), largest = call.attrs.largest;
    const auto join = [=](float a, float b) { return largest ? iso_max(a, b) : a + b; };
    float value = largest ? -INFINITY : 0;
    for (int col = chain; live && col < x.cols; col += CHAINS)
        value = join(iso_row(&x, row)[col], value);
    const int distances[] = {8, 1, 2, 4};
#pragma unroll
    for (int distance : distances)
        value = join(__shfl_xor_sync(~0u, value, distance), value);
    if (live && !chain)
        *iso_row(&call.out[0], row) = value + 0;
}

bool is_bare_expression(const device &, const iso_call &call)
{
    return call.kind == ISO_OP_EXPRESSION && !has_tail(call);
}

void launch_expression(launcher &on, const iso_call &call)
{
    on.launch(evaluate, blocks_for((size_t)call.out[0].rows * call.out[0].cols), THREADS, 0, call,
              *call.attrs.expression);
}

void launch_remap(launcher &on, const iso_call &call)
{
    on.launch(remap, blocks_for((size_t)call.out[0].rows * call.out[0].cols), THREADS, 0, call);
}

void launch_reduce(launcher &on, const iso_call &call)
{
    on.launch(reduce, blocks_for((size_t)call.in[0].rows * CHAINS), THREADS, 0, call);
}

const registration kernels[] = {
    kernel{GENERAL, is_bare_expression, launch_expression},
    kernel{GENERAL, is_kind<ISO_OP_REMAP>, launch_remap},
    kernel{GENERAL, is_kind<ISO_OP_REDUCE>, launch_reduce},
};

} // namespace
} // namespace iso
