/* Drawing and scoring tokens under a temperature and a truncation. Each kernel skips the rows that do not
 * need it. */
#include "backends/cuda/sampling/select.cuh"

namespace iso::sampling
{
namespace
{

__device__ bool selects(iso_shaping s)
{
    return s.top_k || s.top_p != 0;
}

__device__ float least_kept(iso_shaping s, const row_notes &notes, float most)
{
    return iso_max(iso_min_p_floor(s, most), selects(s) ? *notes.least : -INFINITY);
}

__global__ void __launch_bounds__(WIDE_WARPS *WARP) survey_rows(const __grid_constant__ iso_call call)
{
    const place at(call);
    if (at.row >= iso_live(&call.in[0]))
        return;
    const iso_shaped_row row = iso_shaped_row_of(&call, at.row);
    if (!iso_is_idle(row.shaping))
        survey(call, at, row.logits);
}

/* Weighs what is kept; or before the selection, the whole of a row in which top-p comes first. */
__global__ void __launch_bounds__(WIDE_WARPS *WARP)
    weigh(const __grid_constant__ iso_call call, bool selected)
{
    const place at(call);
    if (at.row >= iso_live(&call.in[0]))
        return;
    const auto [logits, s] = iso_shaped_row_of(&call, at.row);
    if (selected ? !iso_is_weighed(s) : s.top_k || s.top_p == 0)
        return;
    const row_notes notes(call, at.row);
    const float own_most = notes.group_maxima[at.group], most = notes.largest(), sharpness = iso_sharpness(s);
    const float least = selected ? least_kept(s, notes, most) : -INFINITY;
    uint64_t weight = 0, surprise = 0;
    if (own_most >= least && !iso_is_negligible(own_most, most, sharpness)) {
        span<> x = at.load(logits, notes.count);
#pragma unroll
        for (int i = 0; i < LANE_VALUES; i++) {
            x.v[i] = x.v[i] >= least ? x.v[i] : -INFINITY;
            weight += iso_sample_weight(x.v[i], most, sharpness);
        }
        weight = sum_warp(weight);
        if (selected && s.flags & ISO_WANTS_ENTROPY) {
#pragma unroll
            for (int i = 0; i < LANE_VALUES; i++)
                surprise += iso_surprise_weight(x.v[i], most, sharpness);
            surprise = sum_warp(surprise);
        }
    }
    if (lane() == 0)
        notes.weights[at.group] = weight, notes.surprises[at.group] = surprise;
}

__device__ uint64_t sum_groups(const uint64_t *values, int groups)
{
    uint64_t sum = 0;
#pragma unroll 5
    for (int group = lane(); group < groups; group += WARP)
        sum += values[group];
    return sum_warp(sum);
}

__global__ void __launch_bounds__(SELECT_THREADS) truncate(const __grid_constant__ iso_call call)
{
    if (blockIdx.x >= iso_live(&call.in[0]))
        return;
    const auto [logits, s] = iso_shaped_row_of(&call, blockIdx.x);
    if (!selects(s))
        return;
    const row_notes notes(call, blockIdx.x);
    selector row(logits, notes);
    float least = -INFINITY;
    if (isfinite(row.most) && s.top_k)
        least = row.threshold(least, s.top_k);
    if (isfinite(row.most) && s.top_p != 0) {
        row.sharpness = iso_sharpness(s);
        uint64_t total = 0;
        if (s.top_k)
            row.visit(least, [&](float logit, int) { total += logit >= least ? row.weight_of(logit) : 0; });
        total = s.top_k ? scan_threads(total).total : sum_groups(notes.weights, notes.groups);
        const uint64_t needed = iso_top_p_weight(s.top_p, total);
        const float bound = iso_top_p_bound(total - needed, row.count, row.most, row.sharpness);
        least = row.threshold(iso_max(bound, least), needed);
    }
    if (threadIdx.x == 0)
        *notes.least = least;
}

/* The first of `count` values that equals `wanted`, or `count`. */
__device__ int first_equal(const float *values, int count, float wanted)
{
    int first = count;
#pragma unroll 8
    for (int i = lane(); i < count; i += WARP)
        first = values[i] == wanted ? min(i, first) : first;
    return combine_lanes<WARP>(first, [](int a, int b) { return min(a, b); });
}

__device__ int first_likeliest(const float *logits, const row_notes &notes, float most)
{
    /* A group of NaNs has the maximum -inf too, but holds no such logit. */
    const int first = most == -INFINITY ? 0 : GROUP * first_equal(notes.group_maxima, notes.groups, most);
    const int count = most == -INFINITY ? notes.count : min(GROUP, notes.count - first);
    const int found = first_equal(logits + first, count, most);
    return found < count ? first + found : 0;
}

__device__ int draw_token(const float *logits, const row_notes &notes, iso_kept kept, iso_sampling sampling)
{
    if (!kept.weight)
        return 0;
    uint64_t draw = iso_below(sampling.low, sampling.high, kept.weight);
    const int first = GROUP * decode::first_past(draw, notes.groups, [&](int n) { return notes.weights[n]; });
    /* Lanes add up neighbours, which are read across the warp. A gap after each 32 spreads them over the
     * banks. */
    __shared__ uint32_t weights[GROUP + GROUP / WARP];
#pragma unroll 16
    for (int i = lane(); i < GROUP; i += WARP) {
        const float logit = first + i < notes.count ? logits[first + i] : NAN;
        weights[i + i / WARP] =
            logit >= kept.least ? iso_sample_weight(logit, kept.most, sampling.sharpness) : 0;
    }
    __syncwarp();
    return first + decode::first_past(draw, GROUP, [&](int i) { return weights[i + i / WARP]; });
}

__global__ void __launch_bounds__(WARP) finish(const __grid_constant__ iso_call call)
{
    if (blockIdx.x >= iso_live(&call.in[0]))
        return;
    const auto [logits, s] = iso_shaped_row_of(&call, blockIdx.x);
    const row_notes notes(call, blockIdx.x);
    iso_kept kept = {iso_is_idle(s) ? 0 : notes.largest()};
    if (iso_is_weighed(s))
        kept = {kept.most, least_kept(s, notes, kept.most), sum_groups(notes.weights, notes.groups),
                sum_groups(notes.surprises, notes.groups)};
    const int id = s.sampling.given >= 0       ? s.sampling.given
                   : s.sampling.sharpness == 0 ? first_likeliest(logits, notes, kept.most)
                                               : draw_token(logits, notes, kept, s.sampling);
    if (lane() == 0)
        iso_finish_shaped_row(&call, blockIdx.x, id, kept);
}

void launch(launcher &on, const iso_call &call)
{
    launch_wide(on, survey_rows, call);
    if (call.kind != ISO_OP_SAMPLE) {
        launch_wide(on, weigh, call, false);
        on.launch(truncate, call.in[0].rows, SELECT_THREADS, 0, call);
    }
    launch_wide(on, weigh, call, true);
    on.launch(finish, call.in[0].rows, WARP, 0, call);
}

const registration kernels[] = {
    kernel{GENERAL, is_kind<ISO_OP_SAMPLE>, launch, scratch_bytes},
    kernel{GENERAL, is_kind<ISO_OP_SHAPED_SAMPLE>, launch, scratch_bytes},
    kernel{GENERAL, is_kind<ISO_OP_SHAPED_LOG_PROB>, launch, scratch_bytes},
};

} // namespace
} // namespace iso::sampling
