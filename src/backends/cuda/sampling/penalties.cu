/* Biases and penalties. A block of threads takes a slice of a row, and finds its own ids in the row's lists.
 */
#include "backends/cuda/kernel.cuh"
#include "ops/shaping.h"

namespace iso::sampling
{
namespace
{

constexpr int THREADS = 512, OWN = 8, SLICE = THREADS * OWN;

__global__ void __launch_bounds__(THREADS) penalize(const __grid_constant__ iso_call call)
{
    __shared__ float values[SLICE];
    __shared__ int uses[SLICE]; /* twice the times generated, plus 1 if in the prompt */
    const int row = blockIdx.x, first = blockIdx.y * SLICE;
    const unsigned count = min(SLICE, call.in[0].cols - first);
    if (row >= iso_live(&call.in[0]))
        return;
    const iso_penalty p = ((const iso_penalty *)call.in[1].data)[row];
    if (!iso_penalizes(p))
        return;
    const int32_t *list = (const int32_t *)call.in[2].data;
#pragma unroll
    for (int n = 0; n < OWN; n++) {
        const unsigned i = n * THREADS + threadIdx.x;
        values[i] = i < count ? iso_row(&call.in[0], row)[first + i] : 0, uses[i] = 0;
    }
    __syncthreads();
    for (int n = threadIdx.x; n < p.bias_count; n += THREADS)
        if (const unsigned i = list[p.biases + 2 * n] - first; i < count)
            values[i] += iso_float(list[p.biases + 2 * n + 1]);
#pragma unroll 4
    for (int n = threadIdx.x; n < p.length; n += THREADS)
        if (const unsigned i = list[p.history + n] - first; i < count)
            n < p.prompt ? atomicOr(&uses[i], 1) : atomicAdd(&uses[i], 2);
    __syncthreads();
    for (unsigned i = threadIdx.x; i < count; i += THREADS)
        iso_row(&call.out[0], row)[first + i] =
            uses[i] ? iso_penalized(p, values[i], uses[i] / 2) : values[i];
}

void launch(launcher &on, const iso_call &call)
{
    on.launch(penalize, dim3(call.in[0].rows, ISO_CEIL_DIV(call.in[0].cols, SLICE)), THREADS, 0, call);
}

const registration entry = kernel{GENERAL, is_kind<ISO_OP_PENALIZE>, launch};

} // namespace
} // namespace iso::sampling
