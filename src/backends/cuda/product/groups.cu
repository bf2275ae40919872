#include "backends/cuda/product/groups.cuh"

namespace iso
{
namespace
{

enum { THREADS = 256, VALUES = 4, USUAL_GROUP_ROWS = 2048 };

__global__ __launch_bounds__(THREADS) void add_slices_kernel(const __grid_constant__ iso_call call)
{
    const int count = *(const int *)call.scratch;
    if (count == 1)
        return;
    const bool suspends = call.in[0].axis->flags & ISO_SUSPENDS;
    const size_t values = (size_t)call.out[0].rows * call.out[0].cols;
    const size_t first = (size_t)blockIdx.x * THREADS * VALUES + threadIdx.x;
    float *total = (float *)call.out[0].data, terms[VALUES][MOST_SLICES];
#pragma unroll
    for (int slice = 0; slice < MOST_SLICES; slice++)
#pragma unroll
        for (int n = 0; n < VALUES; n++)
            if (slice < count && first + n * THREADS < values)
                terms[n][slice] = (slice ? slice_chain(call, slice) : total)[first + n * THREADS];
#pragma unroll
    for (int n = 0; n < VALUES; n++) {
        const size_t at = first + n * THREADS;
        if (at >= values)
            return;
        float sum = terms[n][0];
#pragma unroll
        for (int slice = 1; slice < MOST_SLICES; slice++)
            if (slice < count - suspends)
                sum += terms[n][slice];
            else if (slice < count)
                ((float *)call.out[1].data)[at] = terms[n][slice];
        total[at] = sum;
    }
}

} // namespace

size_t slice_scratch_bytes(const iso_call &call, int most)
{
    return most > 1 ? slice_offset(call, most) * sizeof(float) : 0;
}

int likely_groups(const iso_call &call)
{
    return ISO_MIN(ISO_CEIL_DIV(call.in[0].rows, USUAL_GROUP_ROWS), MOST_SLICES);
}

void add_slices(launcher &on, const iso_call &call, int most)
{
    const size_t values = (size_t)call.out[0].rows * call.out[0].cols;
    if (most > 1)
        on.launch(add_slices_kernel, ISO_CEIL_DIV(values, THREADS * VALUES), THREADS, 0, call);
}

} // namespace iso
