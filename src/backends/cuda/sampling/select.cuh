/* Finding where a row's likeliest tokens reach some number or some weight, by a radix select. A block of
 * threads takes a row, and reads only the blocks of logits whose largest can matter. */
#pragma once

#include <cfloat>

#include "backends/cuda/sampling/survey.cuh"

namespace iso::sampling
{

constexpr int DIGIT_BITS = 10, SELECT_THREADS = 1 << DIGIT_BITS, SELECT_WARPS = SELECT_THREADS / WARP;

/* Keys are ordered as the logits are. */
__device__ inline uint32_t key_of(float logit)
{
    const uint32_t bits = iso_bits(iso_ranked(logit));
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

__device__ inline float logit_of(uint32_t key)
{
    return iso_float(key >> 31 ? key << 1 >> 1 : ~key);
}

/* The sum of the values of this thread and all before it, and that of all. */
struct running_sum {
    uint64_t own, total;
};

__device__ inline running_sum scan_threads(uint64_t x)
{
    __shared__ uint64_t of_warp[SELECT_WARPS];
    const auto add = [](uint64_t a, uint64_t b) { return a + b; };
    x = decode::scan_warp(x, add);
    if (lane() == WARP - 1)
        of_warp[warp()] = x;
    __syncthreads();
    const uint64_t part = of_warp[lane()], warps = decode::scan_warp(part, add);
    __syncthreads();
    return {x + __shfl_sync(~0u, warps - part, warp()), __shfl_sync(~0u, warps, WARP - 1)};
}

struct selector {
    const float *logits, *maxima;
    int count, blocks;
    float most, sharpness; /* at a sharpness of 0, tokens are counted instead of weighed */

    __device__ selector(const float *row, const row_notes &notes)
        : logits(row), maxima(notes.maxima), count(notes.count), blocks(notes.blocks), most(notes.largest()),
          sharpness(0)
    {
    }

    /* Calls work(logit, id) on the blocks that reach `least`, a few at a time so that their loads overlap.
     * Past the row's end, logits are NaN. */
    template <typename Work> __device__ void visit(float least, Work work) const
    {
        constexpr int AHEAD = 4, OWN = ISO_BLOCK / WARP;
        for (int first = warp(); first < blocks; first += SELECT_THREADS) {
            const int candidate = first + lane() * SELECT_WARPS;
            for (unsigned left = __ballot_sync(~0u, candidate < blocks && maxima[candidate] >= least);
                 left;) {
                int ids[AHEAD];
                float x[AHEAD][OWN];
#pragma unroll
                for (int n = 0; n < AHEAD; n++, left &= left - 1) {
                    ids[n] = left ? (first + (__ffs(left) - 1) * SELECT_WARPS) * ISO_BLOCK + lane() : count;
#pragma unroll
                    for (int i = 0; i < OWN; i++)
                        x[n][i] = ids[n] + i * WARP < count ? logits[ids[n] + i * WARP] : NAN;
                }
#pragma unroll
                for (int n = 0; n < AHEAD; n++)
                    if (ids[n] < count)
#pragma unroll
                        for (int i = 0; i < OWN; i++)
                            work(x[n][i], ids[n] + i * WARP);
            }
        }
    }

    __device__ uint32_t weight_of(float logit) const
    {
        return sharpness == 0 ? 1 : iso_sample_weight(logit, most, sharpness);
    }

    /* The highest logit from which on those that reach `least` have the `needed` weight; -inf if the finite
     * ones have less. The blocks' maxima are some of those, so their own crossing is no higher. */
    __device__ float threshold(float least, uint64_t needed) const
    {
        const range all = {key_of(iso_max(least, -FLT_MAX)), key_of(most), needed};
        if (all.low > all.high)
            return -INFINITY;
        range r = all;
        for (int round = 0; round < 2 && r.low < r.high && narrow(r, true); round++)
            ;
        r = {r.low, all.high, needed};
        do
            if (!narrow(r, false))
                return -INFINITY;
        while (r.low < r.high);
        return logit_of(r.low);
    }

  private:
    /* The keys that the crossing can have, and the weight that it needs from them. */
    struct range {
        uint32_t low, high;
        uint64_t needed;
    };

    /* Deals the range to one bin for each thread, highest first, and keeps the bin that has the crossing. */
    __device__ bool narrow(range &r, bool of_maxima) const
    {
        __shared__ uint32_t sums[SELECT_THREADS], carries[SELECT_THREADS];
        __shared__ range found;
        const int shift = max(0, 32 - DIGIT_BITS - __clz(r.high - r.low));
        const float low = logit_of(r.low), high = logit_of(r.high);
        const auto add = [&](float logit, int) {
            if (!(logit >= low && logit <= high))
                return;
            const uint32_t depth = r.high - key_of(logit);
            if (depth > r.high - r.low) /* a zero, at a bound of the other sign */
                return;
            const uint32_t weight = weight_of(logit);
            if (atomicAdd(&sums[depth >> shift], weight) > ~weight)
                atomicAdd(&carries[depth >> shift], 1);
        };
        sums[threadIdx.x] = carries[threadIdx.x] = 0;
        __syncthreads();
        if (of_maxima)
            for (int block = threadIdx.x; block < blocks; block += SELECT_THREADS)
                add(maxima[block], block);
        else
            visit(low, add);
        __syncthreads();
        const uint64_t own = (uint64_t)carries[threadIdx.x] << 32 | sums[threadIdx.x];
        const running_sum sum = scan_threads(own);
        if (sum.total < r.needed)
            return false;
        if (sum.own >= r.needed && sum.own - own < r.needed) {
            const uint32_t high = r.high - (threadIdx.x << shift);
            found = {high - min(high - r.low, (1u << shift) - 1), high, r.needed - (sum.own - own)};
        }
        __syncthreads();
        r = found;
        return true;
    }
};

} // namespace iso::sampling
