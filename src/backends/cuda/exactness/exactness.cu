/* The test that a device passes before first use, and its trials of mma.sync. */
#include <cstdlib>

#include "backends/cuda/exactness/trials.cuh"
#include "backends/cuda/mma.cuh"

namespace iso
{
namespace
{

enum { COLS = 64, WIDE = COLS / 8 };

template <bool DEPTH_8> __global__ __launch_bounds__(TRIAL_THREADS) void mma_trials(trial_state *state)
{
    __shared__ __align__(16) __half rows[TRIAL_ROWS + COLS][ISO_BLOCK + 8];
    for (int row = 0; row < TRIAL_ROWS + COLS; row++)
        rows[row][threadIdx.x] = trial_integer(row, threadIdx.x);
    __syncthreads();
    const int lane = threadIdx.x % 32;
    patch<1, WIDE> sums = {};
    for (int k = 0; k < ISO_BLOCK; k += 16) {
        uint32_t a[4], b[4];
        load_matrices<false>(a, &rows[threadIdx.x / 32 * 16 + lane % 16][k + lane / 16 * 8]);
#pragma unroll
        for (int j = 0; j < WIDE; j++) {
            if (j % 2 == 0)
                load_matrices<false>(b, &rows[TRIAL_ROWS + 8 * j + lane % 16][k + lane / 16 * 8]);
            if (DEPTH_8) {
                multiply_16x8x8(sums[0][j], a[0], a[1], b[j % 2]);
                multiply_16x8x8(sums[0][j], a[2], a[3], b[j % 2 + 2]);
            } else {
                multiply_16x8x16(sums[0][j], a, b[j % 2], b[j % 2 + 2]);
            }
        }
    }
    judge(sums, *state, [&](int row, int k) { return (int)rows[row][k]; });
}

void start_mma_trials(trial_state *state)
{
    mma_trials<false><<<TRIALS, TRIAL_THREADS>>>(state);
    mma_trials<true><<<TRIALS, TRIAL_THREADS>>>(state);
}

/* ISOBIT_CUDA_INEXACT names an instruction whose trials lose a bit, so that the fallback can be tested. */
bool passes(void (*start_trials)(trial_state *), const char *instruction)
{
    const char *inexact = getenv("ISOBIT_CUDA_INEXACT");
    trial_state state = {inexact && !strcmp(inexact, instruction)}, *on_device;
    if (cudaMalloc(&on_device, sizeof state))
        return false;
    bool ran = !cudaMemcpy(on_device, &state, sizeof state, cudaMemcpyHostToDevice);
    cudaGetLastError();
    start_trials(on_device);
    ran = ran && !cudaGetLastError() && !cudaMemcpy(&state, on_device, sizeof state, cudaMemcpyDeviceToHost);
    cudaFree(on_device);
    return ran && !state.wrong;
}

} // namespace

bool multiplies_exactly(const device &gpu)
{
    return passes(start_mma_trials, "mma") &&
           (gpu.products != path::wgmma || passes(start_wgmma_trials, "wgmma"));
}

} // namespace iso
