/* Sampling from any number of rows, with a block of threads for each. */
#include "backends/cuda/decode/logits.cuh"
#include "backends/cuda/kernel.cuh"

namespace iso::decode
{
namespace
{

ISO_INLINE size_t all_blocks(const iso_view &logits)
{
    return (size_t)logits.rows * ISO_CEIL_DIV(logits.cols, ISO_BLOCK);
}

__global__ void __launch_bounds__(CREW) sample(const __grid_constant__ iso_call call)
{
    const iso_view &logits = call.in[0];
    const int index = blockIdx.x;
    if (index >= iso_live(&logits))
        return;
    block_summary *summaries = (block_summary *)call.scratch;
    const size_t first = (size_t)index * ISO_CEIL_DIV(logits.cols, ISO_BLOCK);
    const logit_row row = {iso_row(&logits, index), logits.cols, summaries + first,
                           (uint64_t *)(summaries + all_blocks(logits)) + first};
    const iso_sampling sampling = ((const iso_sampling *)call.in[1].data)[index];
    if (sampling.given < 0)
        row.survey(0, 1);
    sync_crew();
    row.weigh(sampling, 0, 1);
    sync_crew();
    const int id = row.sample(sampling);
    if (threadIdx.x == 0)
        ((int32_t *)call.out[0].data)[index] = id;
}

void launch(launcher &on, const iso_call &call)
{
    on.launch(sample, call.in[0].rows, CREW, 0, call);
}

size_t scratch_bytes(const device &, const iso_call &call)
{
    return all_blocks(call.in[0]) * (sizeof(block_summary) + sizeof(uint64_t));
}

const registration entry = kernel{GENERAL, is_kind<ISO_OP_SAMPLE>, launch, scratch_bytes};

} // namespace
} // namespace iso::decode
