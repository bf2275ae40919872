/* The two halves of a log-probability, for kernels that make logits. */
#pragma once

#include "backends/cuda/kernel.cuh"
#include "backends/cuda/span.cuh"

namespace iso::sampling
{

/* A block's missing logits are minus infinity. */
template <int RUN> __device__ __forceinline__ iso_softmax block_softmax(const span<RUN> &logits)
{
    float most = -INFINITY;
#pragma unroll
    for (const float x : logits.v)
        most = iso_max(x, most);
    most = iso_max(quad_partner(most, 1), most);
    const float top = ceilf(iso_max(quad_partner(most, 2), most) * ISO_LOG2_E);
    return {top, span<RUN>::sum(0, [&](int i, float chain) {
                return chain + iso_exp2(fmaf(logits.v[i], ISO_LOG2_E, -top));
            })};
}

bool takes_log_probs(const device &gpu, const iso_call &call);

/* Finishes an ISO_OP_LOG_PROB whose scratch holds the softmaxes of each row's blocks. If its logits have no
 * memory, each row's result holds the logit of its id. */
void join_softmaxes(launcher &on, const iso_call &call);

} // namespace iso::sampling
