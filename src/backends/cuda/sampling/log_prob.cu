/* Log-probabilities: a block of threads for each row, and a quad for each block of logits. If that would
 * leave much of the device idle, a wide kernel takes the blocks first. */
#include "backends/cuda/sampling/log_prob.cuh"

#include "backends/cuda/sampling/survey.cuh"

namespace iso::sampling
{
namespace
{

enum { THREADS = 256, WARPS = THREADS / 32 };

__global__ void __launch_bounds__(WIDE_WARPS *WARP) sum_blocks(const __grid_constant__ iso_call call)
{
    const iso_view &logits = call.in[0];
    const place at(call);
    if (at.row >= iso_live(&logits))
        return;
    const int blocks = padded_cols(logits) / ISO_BLOCK;
    const iso_softmax part = block_softmax(at.load(iso_row(&logits, at.row), logits.cols));
    if (at.block < blocks && quad_lane() == 0)
        ((iso_softmax *)call.scratch)[(size_t)at.row * blocks + at.block] = part;
}

__global__ void __launch_bounds__(THREADS, 4) log_prob(const __grid_constant__ iso_call call, bool summed)
{
    extern __shared__ iso_softmax of_block[];
    __shared__ float top_of_warp[WARPS];
    const iso_view &logits = call.in[0];
    const int row = blockIdx.x, blocks = padded_cols(logits) / ISO_BLOCK;
    if (row >= iso_live(&logits))
        return;
    float top = -INFINITY;
#pragma unroll 4
    for (int block = threadIdx.x; summed && block < blocks; block += THREADS) {
        of_block[block] = ((const iso_softmax *)call.scratch)[(size_t)row * blocks + block];
        top = iso_max(of_block[block].top, top);
    }
    for (int first = threadIdx.x / 32 * 8; !summed && first < blocks; first += THREADS / QUAD) {
        const int block = first + threadIdx.x % 32 / QUAD;
        span<> s;
        s.load(iso_row(&logits, row) + block * ISO_BLOCK, logits.cols - block * ISO_BLOCK, -INFINITY);
        const iso_softmax part = block_softmax(s);
        if (block < blocks && quad_lane() == 0)
            of_block[block] = part;
        top = iso_max(part.top, top);
    }
    top = largest_in<WARP>(top);
    if (threadIdx.x % 32 == 0)
        top_of_warp[threadIdx.x / 32] = top;
    __syncthreads();
    if (threadIdx.x >= 32)
        return;
    for (float other : top_of_warp)
        top = iso_max(other, top);
    top += 0; /* one sign for zero */
    const iso_softmax softmax = {top, quad_sum(blocks, [&](int n, float chain) {
                                     return fmaf(of_block[n].sum, iso_pow2(of_block[n].top - top), chain);
                                 })};
    if (threadIdx.x == 0) {
        const int id = ((const int32_t *)call.in[1].data)[row];
        ((iso_softmax *)call.out[1].data)[row] = softmax;
        float *result = iso_row(&call.out[0], row);
        *result = id < 0 ? 0 : iso_log_prob_value(logits.data ? iso_row(&logits, row)[id] : *result, softmax);
    }
}

size_t shared_bytes(const iso_call &call)
{
    return sizeof(iso_softmax) * (padded_cols(call.in[0]) / ISO_BLOCK);
}

bool spreads(const device &gpu, const iso_call &call)
{
    return call.in[0].rows < 4 * gpu.processors && call.in[0].cols > WARPS * GROUP;
}

size_t sum_bytes(const device &gpu, const iso_call &call)
{
    return spreads(gpu, call) ? call.in[0].rows * shared_bytes(call) : 0;
}

void launch(launcher &on, const iso_call &call)
{
    if (spreads(on.gpu, call))
        launch_wide(on, sum_blocks, call);
    on.launch(log_prob, call.in[0].rows, THREADS, shared_bytes(call), call, spreads(on.gpu, call));
}

const registration entry = kernel{GENERAL, takes_log_probs, launch, sum_bytes};

} // namespace

bool takes_log_probs(const device &gpu, const iso_call &call)
{
    return call.kind == ISO_OP_LOG_PROB && shared_bytes(call) + WARPS * sizeof(float) <= gpu.shared_bytes &&
           call.in[0].cols <= MOST_QUAD_TERMS * ISO_BLOCK;
}

void join_softmaxes(launcher &on, const iso_call &call)
{
    on.launch(log_prob, call.in[0].rows, THREADS, shared_bytes(call), call, true);
}

} // namespace iso::sampling
