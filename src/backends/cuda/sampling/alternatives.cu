/* The likeliest tokens of each row: those above a threshold, and then the first of those at it. */
#include "backends/cuda/sampling/select.cuh"

namespace iso::sampling
{
namespace
{

__device__ int wanted_in(const iso_call &call, int row)
{
    return row < iso_live(&call.in[0]) ? ((const int32_t *)call.in[1].data)[row] : 0;
}

__global__ void __launch_bounds__(WIDE_WARPS *WARP) survey_rows(const __grid_constant__ iso_call call)
{
    const place at(call);
    if (wanted_in(call, at.row))
        survey(call, at, iso_row(&call.in[0], at.row));
}

__global__ void __launch_bounds__(SELECT_THREADS) list_likeliest(const __grid_constant__ iso_call call)
{
    __shared__ int ids[ISO_MAX_ALTERNATIVES], above;
    const int wanted = wanted_in(call, blockIdx.x);
    if (!wanted)
        return;
    const selector row(iso_row(&call.in[0], blockIdx.x), row_notes(call, blockIdx.x));
    const float least = row.threshold(-INFINITY, wanted);
    if (threadIdx.x < wanted)
        ids[threadIdx.x] = INT_MAX, above = 0;
    __syncthreads();
    row.visit(least, [&](float logit, int id) {
        if (logit > least)
            ids[atomicAdd(&above, 1)] = id;
    });
    __syncthreads();
    for (int next = above; next < wanted; next++) {
        const int last = next > above ? ids[next - 1] : -1;
        int first = INT_MAX;
        row.visit(least, [&](float logit, int id) {
            if (iso_ranked(logit) == least && id > last && id < row.count)
                first = min(id, first);
        });
        if (first < INT_MAX)
            atomicMin(&ids[next], first);
        __syncthreads();
    }
    if (warp())
        return;
    const int id = ids[min(lane(), wanted - 1)];
    const float own = iso_ranked(row.logits[id]);
    int place = 0;
    for (int i = 0; i < wanted; i++) {
        const float other = __shfl_sync(~0u, own, i);
        place += other > own || (other == own && ids[i] < id);
    }
    if (lane() < wanted)
        iso_finish_alternative(&call, blockIdx.x, place, id);
}

void launch(launcher &on, const iso_call &call)
{
    static_assert(ISO_MAX_ALTERNATIVES <= WARP);
    launch_wide(on, survey_rows, call);
    on.launch(list_likeliest, call.in[0].rows, SELECT_THREADS, 0, call);
}

const registration entry = kernel{GENERAL, is_kind<ISO_OP_ALTERNATIVES>, launch, scratch_bytes};

} // namespace
} // namespace iso::sampling
