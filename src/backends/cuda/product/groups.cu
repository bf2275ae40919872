/* What follows a dW that was cut into slices. */
#include "backends/cuda/product/groups.cuh"

#include "backends/cuda/span.cuh"

namespace iso
{
namespace
{

enum { THREADS = 256, LONG_BIN_ROWS = 2048, USUAL_BATCH = 4 };

template <int RUN>
__global__ __launch_bounds__(THREADS) void add_slices_kernel(const __grid_constant__ iso_call call)
{
    using run = vector<float, RUN>;
    const int count = *(const int *)call.scratch;
    const size_t at = (size_t)blockIdx.x * THREADS + threadIdx.x;
    if (count == 1 || at * RUN >= (size_t)call.out[0].rows * call.out[0].cols)
        return;
    const bool suspends = call.in[0].axis->flags & ISO_SUSPENDS;
    run *total = (run *)call.out[0].data + at, sum = *total, chains[MOST_SLICES];
    /* Reading the last chain again needs no branch, so that all loads are under way at once. */
#pragma unroll
    for (int slice = 1; slice < MOST_SLICES; slice++)
        chains[slice] = ((const run *)slice_chain(call, min(slice, count - 1)))[at];
#pragma unroll
    for (int slice = 1; slice < MOST_SLICES; slice++)
#pragma unroll
        for (int n = 0; n < RUN; n++)
            sum.at[n] += slice < count - suspends ? chains[slice].at[n] : -0.0f;
    *total = sum;
    if (suspends)
        ((run *)call.out[1].data)[at] = chains[MOST_SLICES - 1];
}

} // namespace

size_t slice_scratch_bytes(const iso_call &call, int most)
{
    return most > 1 ? slice_offset(call, most) * sizeof(float) : 0;
}

int likely_groups(const iso_call &call)
{
    const int rows = call.in[0].rows, of_short_bins = ISO_MIN(ISO_CEIL_DIV(rows, ISO_BLOCK), USUAL_BATCH);
    return ISO_MIN(ISO_MAX(rows / LONG_BIN_ROWS, of_short_bins), MOST_SLICES);
}

void add_slices(launcher &on, const iso_call &call, int most)
{
    const size_t values = (size_t)call.out[0].rows * call.out[0].cols;
    const int run = values % 4 ? 1 : 4;
    if (most > 1)
        on.launch(run == 4 ? add_slices_kernel<4> : add_slices_kernel<1>, ISO_CEIL_DIV(values, THREADS * run),
                  THREADS, 0, call);
}

} // namespace iso
