/* The sums that a device's tensor cores must get right before they are trusted. Each block of a kernel runs
 * one trial: it multiplies made-up packs by some instruction, and compares with integer arithmetic. */
#pragma once

#include "backends/cuda/product/patch.cuh"

namespace iso
{

enum { TRIALS = 192, TRIAL_THREADS = 128, TRIAL_ROWS = 64, TRIAL_COLS = 192 };

enum trial_kind {
    FULL_NORM,  /* both rows at the bound of the norm, and parallel: sums of either parity just below 2^24 */
    ONE_PEAK,   /* small terms beside a sum near 2^24 */
    TWO_PEAKS,  /* the same, but the large terms cancel */
    SMALL,      /* mixed signs, where a truncating adder goes wrong */
    FULL_MIX,   /* 64 terms of about 512 * 512, with one sign: sums up to 2^24 itself */
    RANDOM_MIX, /* the same with any signs and sizes */
    TRIAL_KINDS
};

/* Rows from TRIAL_ROWS on are those of B. */
__device__ inline int trial_integer(int row, int k, int kind = blockIdx.x % TRIAL_KINDS)
{
    const uint32_t trial = iso_hash(blockIdx.x + 1), of_row = iso_site_key(trial, row),
                   noise = iso_hash(of_row + k);
    const auto within = [&](int most) { return (int)(noise % (2 * most + 1)) - most; };
    const int sign = (iso_hash(trial + k) ^ of_row) & 1 ? -1 : 1;
    const int peak = trial % ISO_BLOCK, other_peak = (peak + 1 + (trial >> 8) % (ISO_BLOCK - 1)) % ISO_BLOCK;
    switch (kind) {
    case FULL_NORM:
        return sign * (361 + within(1));
    case ONE_PEAK:
        return k == peak ? sign * 4064 : within(40);
    case TWO_PEAKS:
        return k == peak         ? sign * 2860
               : k == other_peak ? sign * (row < TRIAL_ROWS ? 2860 : -2860)
                                 : within(40);
    case SMALL:
        return within(3);
    case FULL_MIX:
        return k >= ISO_RUN ? 0 : (of_row & 1 ? -1 : 1) * (row % 4 ? 512 - (int)(noise % 2) : 512);
    default:
        return k >= ISO_RUN ? 0 : within(512);
    }
}

struct trial_state {
    bool lossy; /* for tests: pretend that sums keep one bit too few */
    unsigned wrong;
};

/* `integer(row, k)` reads what was multiplied. */
template <int WIDE, typename Integer>
__device__ __forceinline__ void judge(patch<1, WIDE> &sums, trial_state &state, Integer integer)
{
    const place at = place_in_warp(threadIdx.x / 32 * 16, TRIAL_ROWS, 0, 0);
    float values[4 * WIDE];
    memcpy(values, sums, sizeof values);
    bool wrong = false;
#pragma unroll 1
    for (int n = 0; n < 4 * WIDE; n++) {
        int exact = 0;
        for (int k = 0; k < ISO_BLOCK; k++)
            exact += integer(at.row + n / 2 % 2 * 8, k) * integer(at.col + n / 4 * 8 + n % 2, k);
        wrong |= iso_float(iso_bits(values[n]) & ~(uint32_t)state.lossy) != (float)exact;
    }
    if (wrong)
        atomicAdd(&state.wrong, 1);
}

void start_wgmma_trials(trial_state *state);

} // namespace iso
