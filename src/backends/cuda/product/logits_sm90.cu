/* Hopper's product with the head, which takes each block's softmax while the logits are in registers. */
#include "backends/cuda/product/pipeline.cuh"
#include "backends/cuda/sampling/log_prob.cuh"

namespace iso
{
namespace
{

extern __shared__ __align__(1024) char shared[];

enum { BOXES = 2 };

using logits_pipeline = pipeline<ISO_OP_PRODUCT, 2, ISO_BLOCK, 4>;
using logits_memory = product_memory<logits_pipeline, BOXES>;

ISO_INLINE int blocks_of_row(const iso_call &call)
{
    return padded_rows(call.in[1]) / ISO_BLOCK;
}

/* The copy engine needs rows that are a multiple of 16 bytes apart. */
ISO_INLINE bool sends_logits(const iso_call &call)
{
    return call.out[2].type && call.out[2].cols % 4 == 0;
}

/* Leaves what join_softmaxes needs of one row of a block. */
__device__ __forceinline__ void note_row(const iso_call &call, const span<2> &logits, int row, int left,
                                         int id, bool live)
{
    const iso_softmax softmax = sampling::block_softmax(logits);
    if (live && quad_lane() == 0)
        ((iso_softmax *)call.scratch)[(size_t)row * blocks_of_row(call) + left / ISO_BLOCK] = softmax;
    if (live && (unsigned)(id - left) < ISO_BLOCK)
#pragma unroll
        for (int i = 0; i < LANE_VALUES; i++)
            if (left + logits.col(i) == id)
                *iso_row(&call.out[0], row) = logits.v[i];
}

ISO_PRODUCT_KERNEL void product_logits(const __grid_constant__ product_job job)
{
    auto &memory = *(logits_memory *)shared;
    const iso_call &call = job.call;
    logits_pipeline p(job, memory.stages, memory.state);
    outbox<BOXES> out = memory.outbox_of(p);
    p.run([&](const work &w) {
        const int top = p.warp_top(w), row = top + threadIdx.x % 32 / QUAD;
        const auto *all_ids = (const int32_t *)call.in[2].data;
        const int ids[] = {all_ids[min(row, p.rows - 1)], all_ids[min(row + 8, p.rows - 1)]};
        logits_pipeline::sums sum;
        p.multiply(w, sum, [] {});
        if (!p.warp_has_rows(w))
            return;
#pragma unroll
        for (int wave = 0; wave < logits_pipeline::WAVES; wave++) {
            if (!p.has_wave(w, wave))
                break;
            const place at = p.place_of(w, wave);
            const int left = p.wave_left(w, wave);
            if (left + ISO_BLOCK > p.cols)
                for_each_pair(sum[wave], [&](float &x, float &y, int, int across) {
                    x = at.col + across < at.cols ? x : -INFINITY;
                    y = at.col + across + 1 < at.cols ? y : -INFINITY;
                });
                /* Half of the logits leave during each row's arithmetic. */
#pragma unroll
            for (int h = 0; h < 2; h++) {
                if (sends_logits(call))
                    out.send_boxes(job.tail[0], sum[wave], top, left, BOXES * h, BOXES * (h + 1));
                else if (call.out[2].type)
                    out.store_boxes(call.out[2], sum[wave], top, left, BOXES * h, BOXES * (h + 1));
                note_row(call, row_of(sum[wave], h), row + 8 * h, left, ids[h], row + 8 * h < p.rows);
            }
        }
    });
    wait_for_stores();
}

/* The second of the pair. */
iso_call log_prob_of(const iso_call &call)
{
    const iso_view logits = {nullptr, call.in[0].axis, ISO_F32, call.in[0].rows, call.in[1].rows};
    iso_call second = {ISO_OP_LOG_PROB, {}, {logits, call.in[2]}, {call.out[0], call.out[1]}};
    second.scratch = call.scratch;
    return second;
}

void launch(launcher &on, const iso_call &call)
{
    product_job job = job_for<logits_pipeline>(on, call);
    if (sends_logits(call))
        job.tail[0] = f32_map(on, call.out[2], WARP_ROWS);
    launch_product(on, product_logits, sizeof(logits_memory), job);
    sampling::join_softmaxes(on, log_prob_of(call));
}

bool accepts(const device &gpu, const iso_call &call)
{
    return fits_pipeline(gpu, call, ISO_OP_PRODUCT_LOG_PROB) && has_many_rows(call) &&
           sampling::takes_log_probs(gpu, log_prob_of(call));
}

size_t scratch_bytes(const device &, const iso_call &call)
{
    return sizeof(iso_softmax) * call.in[0].rows * blocks_of_row(call);
}

const registration fused{{HOPPER, accepts, launch, scratch_bytes}};

} // namespace
} // namespace iso
