/* A sample and its log-probability for each of a few rows, from one survey of the logits. */
#include "backends/cuda/batch/sequence.cuh"

namespace iso::batch
{
namespace
{

using namespace decode;

constexpr int CREWS_PER_PROCESSOR = 8;

struct choice_job {
    iso_view logits;
    const iso_sampling *sampling;
    block_summary *summaries;
    uint64_t *weights;
    int32_t *ids;
    float *tempered_log_probs, *log_probs;
    iso_softmax *softmaxes;

    __device__ logit_row row(int number) const
    {
        const int first = number * ISO_CEIL_DIV(logits.cols, ISO_BLOCK);
        return {iso_row(&logits, number), logits.cols, summaries + first, weights + first};
    }
};

template <bool WEIGHS>
__global__ void __launch_bounds__(CREW) visit_logits(const __grid_constant__ choice_job job)
{
    let_next_start();
    const int row = blockIdx.y;
    if (row >= iso_live(&job.logits) || (WEIGHS && !iso_needs_weights(job.sampling[row])))
        return leave();
    await_earlier();
    if (WEIGHS)
        job.row(row).weigh(job.sampling[row], blockIdx.x, gridDim.x);
    else
        job.row(row).survey(blockIdx.x, gridDim.x);
}

__global__ void __launch_bounds__(CREW) choose(const __grid_constant__ choice_job job)
{
    const int row = blockIdx.x;
    if (row >= iso_live(&job.logits))
        return leave();
    const iso_sampling sampling = job.sampling[row];
    const logit_row logits = job.row(row);
    await_earlier();
    float tempered;
    const int id = logits.sample(sampling, tempered);
    const float logit = logits.logits[id];
    const iso_softmax softmax = logits.softmax();
    if (threadIdx.x == 0) {
        job.ids[row] = id, job.tempered_log_probs[row] = tempered;
        job.softmaxes[row] = softmax, job.log_probs[row] = iso_log_prob_value(logit, softmax);
    }
}

} // namespace

/* Unless the sample's log-probability is needed later, the second call's results could lie where it does. */
bool fits_choice(const iso_call &sample, const iso_call &log_prob)
{
    return sample.kind == ISO_OP_SAMPLE && sample.needed_for[1] && log_prob.kind == ISO_OP_LOG_PROB &&
           log_prob.in[0].data == sample.in[0].data && log_prob.in[1].data == sample.out[0].data &&
           sample.in[0].cols <= ISO_BLOCK * ISO_BLOCK * ISO_BLOCK;
}

void launch_choice(sequence &s, const iso_call &sample, const iso_call &log_prob, const iso_call *head)
{
    const iso_view &logits = sample.in[0];
    const int blocks = ISO_CEIL_DIV(logits.cols, ISO_BLOCK);
    const choice_job job = {logits,
                            (const iso_sampling *)sample.in[1].data,
                            (block_summary *)s.on.keep(sizeof(block_summary) * logits.rows * blocks),
                            (uint64_t *)s.on.keep(sizeof(uint64_t) * logits.rows * blocks),
                            (int32_t *)sample.out[0].data,
                            (float *)sample.out[1].data,
                            (float *)log_prob.out[0].data,
                            (iso_softmax *)log_prob.out[1].data};
    const int crews = ISO_MAX(1, CREWS_PER_PROCESSOR * s.on.gpu.processors / logits.rows);
    const dim3 grid(ISO_MIN(crews, ISO_CEIL_DIV(blocks, HALVES)), logits.rows);
    if (head)
        launch_product(s, *head, {job.summaries, head->needed_for[0] == 2 ? job.sampling : nullptr});
    else
        s.launch(visit_logits<false>, grid, CREW, 0, job);
    s.launch(visit_logits<true>, grid, CREW, 0, job);
    s.launch(choose, logits.rows, CREW, 0, job);
}

} // namespace iso::batch
