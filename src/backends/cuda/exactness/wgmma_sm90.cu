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

extern __shared__ box boxes[][BOXES];

template <bool DOWN> __device__ __half &value(int row, int k)
{
    const int down = (DOWN ? k : row) % BOX, across = (DOWN ? row : k) % BOX;
    return boxes[k / BOX][row / BOX].values[down][across ^ down % 8 * 8];
}

template <bool DOWN, typename Integer> __device__ void fill_boxes(int cols, Integer integer)
{
    for (int row = 0; row < TRIAL_ROWS + cols; row++)
        value<DOWN>(row, threadIdx.x) = integer(row, threadIdx.x);
    publish_shared();
    __syncthreads();
}

/* As products multiply. */
template <int WIDE, bool DOWN> __global__ __launch_bounds__(TRIAL_THREADS) void box_trials(trial_state *state)
{
    fill_boxes<DOWN>(8 * WIDE, [](int row, int k) { return trial_integer(row, k); });
    patch<1, WIDE> sums;
#pragma unroll
    for (int step = 0; step < STEPS; step++)
        start_products<DOWN, DOWN>(sums[0], &boxes[step][0], &boxes[step][1], step);
    wait_for_products<0>();
    pin(sums[0]);
    judge(sums, *state, [](int row, int k) { return (int)value<DOWN>(row, k); });
}

/* As attention does, with A in registers. Its softmax weights n are the subnormal fp16 n * 2^-24. */
template <bool SUBNORMAL> __global__ __launch_bounds__(TRIAL_THREADS) void register_trials(trial_state *state)
{
    fill_boxes<true>(BOX, [](int row, int k) {
        const int mixed = trial_integer(row, k, blockIdx.x % 2 ? FULL_MIX : RANDOM_MIX);
        return !SUBNORMAL ? trial_integer(row, k) : row < TRIAL_ROWS ? abs(mixed) : mixed;
    });
    const place at = place_in_warp(threadIdx.x / 32 * 16, 0, 0, 0);
    uint32_t a[ISO_BLOCK / INSTRUCTION_DEPTH][4] = {};
#pragma unroll
    for (int n = 0; n < ISO_BLOCK / 2; n++) {
        const __half x = value<true>(at.row + n / 2 % 2 * 8, at.col + n / 4 * 8 + n % 2);
        a[n / 8][n / 2 % 4] |= (SUBNORMAL ? (uint32_t)x : __half_as_ushort(x)) << n % 2 * 16;
    }
    patch<1, BOX / 8> sums;
    begin_products();
#pragma unroll
    for (int k = 0; k < ISO_BLOCK; k += INSTRUCTION_DEPTH)
        start_product<true>(sums[0], a[k / INSTRUCTION_DEPTH], describe<true>(&boxes[k / BOX][1], k % BOX),
                            k);
    commit_products();
    wait_for_products<0>();
    pin(sums[0]);
    if (SUBNORMAL)
        for_each_pair(sums, [](float &x, float &y, int, int) { x *= 0x1p24f, y *= 0x1p24f; });
    judge(sums, *state, [](int row, int k) { return (int)value<true>(row, k); });
}

} // namespace

void start_wgmma_trials(trial_state *state)
{
    for (const auto kernel :
         {box_trials<16, false>, box_trials<24, true>, register_trials<false>, register_trials<true>}) {
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES);
        kernel<<<TRIALS, TRIAL_THREADS, SHARED_BYTES>>>(state);
    }
}

} // namespace iso
