/* What a product does with a tile of 128 columns in place of storing it, which spares a kernel. A thread has
 * its share of the row `upper_row` and of the one 8 below. */
#pragma once

#include "backends/cuda/batch/mailbox.cuh"
#include "backends/cuda/batch/sequence.cuh"
#include "backends/cuda/span.cuh"

namespace iso::batch
{

constexpr int WIDE_TILE = ISO_BLOCK / 8;
using wide_patch = float[WIDE_TILE][4];

/* A pair's tiles are the halves of one block. Each thread trades one of its two rows for the rest of the
 * other. */
__device__ __forceinline__ void pack_gated(const iso_view &out, mailbox &mail, const wide_patch &sum,
                                           int upper_row, int block, int live)
{
    const bool second = blockIdx.x % 2;
    float traded[WIDE_TILE / 4][4];
#pragma unroll
    for (int i = 0; i < WIDE_TILE; i++)
        traded[i / 4][i % 4] = second ? sum[i / 2][i % 2] : sum[i / 2][2 + i % 2];
    mail.send(traded);
    mail.receive(traded);
    span<2> s;
#pragma unroll
    for (int i = 0; i < WIDE_TILE; i++) {
        s.v[i] = second ? traded[i / 4][i % 4] : sum[i / 2][i % 2];
        s.v[WIDE_TILE + i] = second ? sum[i / 2][2 + i % 2] : traded[i / 4][i % 4];
    }
    const int row = upper_row + 8 * second;
    const float inverse = store_row_scale(out, row, row < live ? block : -1, s);
    __half *to = pack_row(out, row) + block * ISO_BLOCK + s.col(0);
#pragma unroll
    for (int i = 0; i < LANE_VALUES; i += 2)
        if (row < live)
            *(__half2 *)(to + QUAD * i) =
                __floats2half2_rn(iso_round(s.v[i], inverse), iso_round(s.v[i + 1], inverse));
}

/* Stores a tile of logits that is one block wide, and its part of logit_row::survey. */
__device__ __forceinline__ void store_logits(const iso_view &out, logit_survey survey, const wide_patch &sum,
                                             int upper_row, int left, int live)
{
    const int count = out.cols - left;
#pragma unroll
    for (int lower = 0; lower < 2; lower++) {
        const int row = upper_row + 8 * lower;
        const iso_sampling *sampling = survey.sampling + row;
        const bool greedy =
            survey.sampling && row < live && sampling->given < 0 && !iso_needs_weights(*sampling);
        span<2> x;
        float most = -INFINITY;
#pragma unroll
        for (int i = 0; i < LANE_VALUES; i++) {
            x.v[i] = x.col(i) < count ? sum[i / 2][2 * lower + i % 2] : -INFINITY;
            most = iso_max(x.v[i], most);
        }
        most = decode::largest_in<QUAD>(most);
        const float top = ceilf(most * ISO_LOG2_E), total = x.sum(0, [&](int i, float chain) {
            return chain + iso_exp2(fmaf(x.v[i], ISO_LOG2_E, -top));
        });
        int own = ISO_BLOCK;
        float own_value = 0; /* which has the right sign if it is zero */
#pragma unroll
        for (int i = LANE_VALUES - 1; i >= 0; i--)
            if (x.v[i] == most)
                own = x.col(i), own_value = x.v[i];
        const int likeliest = decode::combine_lanes<QUAD>(own, [](int a, int b) { return min(a, b); });
        if (row >= live)
            continue;
        float *to = iso_row(&out, row) + left;
        const bool found = likeliest < min(count, ISO_BLOCK);
        if (!greedy || !found)
            x.store(to, count);
        else if (own == likeliest)
            to[own] = own_value;
        if (quad_lane() == 0)
            survey.summaries[row * ISO_CEIL_DIV(out.cols, ISO_BLOCK) + left / ISO_BLOCK] = {
                most, total, found ? left + likeliest : INT_MAX};
    }
}

} // namespace iso::batch
