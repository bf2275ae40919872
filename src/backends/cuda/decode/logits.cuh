/* From one row of logits to a sample and a log-probability. Any number of crews survey and weigh the row's
 * blocks; one crew then finishes from their summaries. */
#pragma once

#include <climits>

#include "backends/cuda/decode/crew.cuh"

namespace iso::decode
{

struct alignas(16) block_summary {
    float most, sum; /* the largest logit, and the sum of the block's own softmax */
    int likeliest;   /* the first id that has the largest logit; INT_MAX if all are NaN */
};

/* The first of `terms` whose running weight passes `draw`, which then loses the weights before it.
 * Each round leaves one lane's share of the terms. */
template <typename Weight> __device__ int first_past(uint64_t &draw, int terms, Weight weight)
{
    int first = 0;
    while (terms > 1) {
        const int share = ISO_CEIL_DIV(terms, WARP);
        uint64_t own = 0;
#pragma unroll 4
        for (int i = lane() * share; i < min(terms, (lane() + 1) * share); i++)
            own += weight(first + i);
        const uint64_t running = scan_warp(own, [](uint64_t a, uint64_t b) { return a + b; });
        const int found = __ffs(__ballot_sync(~0u, running > draw)) - 1;
        draw -= __shfl_sync(~0u, running - own, found);
        first += found * share;
        terms = min(share, terms - found * share);
    }
    return first;
}

struct logit_row {
    const float *logits;
    int count;
    block_summary *summaries;
    uint64_t *weights; /* the sum of each block's iso_sample_weight */

    __host__ __device__ int blocks() const
    {
        return ISO_CEIL_DIV(count, ISO_BLOCK);
    }

    /* Calls work(logits, block) in whole warps, so a half may get a block past the end. */
    template <typename Work> __device__ void visit(int crew, int crews, Work work) const
    {
        for (int pair = crew + warp() * crews; 2 * pair < blocks(); pair += CREW_WARPS * crews) {
            const int block = 2 * pair + half_warp() % 2;
            chain<CHAIN> x;
            x.load(logits + block * ISO_BLOCK, count - block * ISO_BLOCK, -INFINITY);
            work(x, block);
        }
    }

    __device__ void survey(int crew, int crews) const
    {
        visit(crew, crews, [&](const chain<CHAIN> &x, int block) {
            float most = -INFINITY, sum = 0;
            for (float logit : x.v)
                most = iso_max(logit, most);
            most = largest_in<CHAINS>(most);
            const float top = ceilf(most * ISO_LOG2_E);
            int likeliest = INT_MAX;
#pragma unroll
            for (int i = 0; i < CHAIN; i++) {
                const int id = block * ISO_BLOCK + x.col(i);
                sum += iso_exp2(fmaf(x.v[i], ISO_LOG2_E, -top));
                likeliest = x.v[i] == most && id < count ? min(id, likeliest) : likeliest;
            }
            const block_summary summary = {
                most, join_chains(sum),
                combine_lanes<CHAINS>(likeliest, [](int a, int b) { return min(a, b); })};
            if (block < blocks() && half_lane() == 0)
                summaries[block] = summary;
        });
    }

    /* The rest follow the survey. */
    __device__ float largest() const
    {
        float most = -INFINITY;
#pragma unroll 4
        for (int block = thread(); block < blocks(); block += CREW)
            most = iso_max(summaries[block].most, most);
        return combine_crew(most, [](float a, float b) { return iso_max(a, b); });
    }

    __device__ void weigh(iso_sampling sampling, int crew, int crews) const
    {
        if (!iso_needs_weights(sampling))
            return;
        const float most = largest();
        visit(crew, crews, [&](const chain<CHAIN> &x, int block) {
            uint64_t sum = 0;
            for (float logit : x.v)
                sum += iso_sample_weight(logit, most, sampling.sharpness);
            sum = combine_lanes<CHAINS>(sum, [](uint64_t a, uint64_t b) { return a + b; });
            if (block < blocks() && half_lane() == 0)
                weights[block] = sum;
        });
    }

    /* Follows the weighing. */
    __device__ int sample(iso_sampling sampling, float &tempered_log_prob) const
    {
        tempered_log_prob = 0;
        if (!iso_needs_weights(sampling))
            return sampling.given >= 0 ? sampling.given : first_with(largest());
        const float most = largest();
        uint64_t total = 0;
#pragma unroll 4
        for (int block = thread(); block < blocks(); block += CREW)
            total += weights[block];
        total = combine_crew(total, [](uint64_t a, uint64_t b) { return a + b; });
        const int id = sampling.given >= 0 ? sampling.given : draw_token(sampling, most, total);
        if (iso_is_tempered(sampling))
            tempered_log_prob = iso_weighed_log_prob(logits[id], most, sampling.sharpness, total);
        return id;
    }

    /* For at most 128 * 128 blocks. */
    __device__ iso_softmax softmax() const
    {
        __shared__ float sums[ISO_BLOCK];
        const float top = ceilf(largest() * ISO_LOG2_E) + 0; /* one sign for zero */
        const int groups = ISO_CEIL_DIV(blocks(), ISO_BLOCK);
        for (int first = 0; first < groups; first += HALVES) {
            float sum = 0;
#pragma unroll
            for (int i = 0; i < CHAIN; i++)
                if (const int block = (first + half_warp()) * ISO_BLOCK + chain<CHAIN>::col(i);
                    block < blocks()) {
                    const block_summary part = summaries[block];
                    sum = fmaf(part.sum, iso_pow2(ceilf(part.most * ISO_LOG2_E) - top), sum);
                }
            sums[first + half_warp()] = join_chains(sum);
        }
        sync_crew();
        return {top, sum_block(sums, groups)};
    }

  private:
    __device__ int draw_token(iso_sampling sampling, float most, uint64_t total) const
    {
        if (!total)
            return 0;
        uint64_t draw = iso_below(sampling.low, sampling.high, total);
        const int first = ISO_BLOCK * first_past(draw, blocks(), [&](int block) { return weights[block]; });
        return first + first_past(draw, min(ISO_BLOCK, count - first), [&](int i) {
                   return iso_sample_weight(logits[first + i], most, sampling.sharpness);
               });
    }

    __device__ int first_with(float most) const
    {
        int id = INT_MAX;
#pragma unroll 4
        for (int block = thread(); block < blocks(); block += CREW)
            if (const block_summary part = summaries[block]; part.most == most)
                id = min(part.likeliest, id);
        id = combine_crew(id, [](int a, int b) { return min(a, b); });
        return id == INT_MAX ? 0 : id;
    }
};

} // namespace iso::decode
