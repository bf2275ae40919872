/* The exactness test's trials of wgmma. */
#include "backends/cuda/exactness/trials.cuh"
#include "backends/cuda/product/wgmma.cuh"

namespace iso
{
namespace
{

enum {
    STEPS = ISO_BLOCK / BOX,
    BOXES = (TRIAL_ROWS + TRIAL_COLS) / BOX,
    SHARED_BYTES = STEPS * BOXES * BOX_BYTES
};

template <int WIDE, bool DOWN>
__global__ __launch_bounds__(TRIAL_THREADS) void wgmma_trials(trial_state *state)
{
    extern __shared__ box boxes[][BOXES];
    const auto value = [&](int row, int k) -> __half & {
        const int down = (DOWN ? k : row) % BOX, across = (DOWN ? row : k) % BOX;
        return boxes[k / BOX][row / BOX].values[down][across ^ down % 8 * 8];
    };
    for (int row = 0; row < TRIAL_ROWS + 8 * WIDE; row++)
        value(row, threadIdx.x) = trial_integer(row, threadIdx.x);
    publish_shared();
    __syncthreads();
    patch<1, WIDE> sums;
#pragma unroll
    for (int step = 0; step < STEPS; step++)
        start_products<DOWN, DOWN>(sums[0], &boxes[step][0], &boxes[step][1], step);
    wait_for_products<0>();
    pin(sums[0]);
    judge(sums, *state, [&](int row, int k) { return (int)value(row, k); });
}

} // namespace

void start_wgmma_trials(trial_state *state)
{
    for (const auto kernel : {wgmma_trials<16, false>, wgmma_trials<24, true>}) {
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES);
        kernel<<<TRIALS, TRIAL_THREADS, SHARED_BYTES>>>(state);
    }
}

} // namespace iso
