/* Packs heads from f32 inside attention's own kernels. */
#pragma once

#include "backends/cuda/attention/panel.cuh"
#include "backends/cuda/roots.cuh"
#include "backends/cuda/span.cuh"

namespace iso::attention
{

/* One head of one token, padded with zeros, which a quad holds as it does a span. RUN divides its size. */
template <int PANELS, int RUN> struct head_row {
    static constexpr int VALUES = PANELS * ISO_RUN / QUAD, RUNS = VALUES / RUN;
    using integer_run = vector<__half2, RUN / 2>;
    vector<float, RUN> runs[RUNS];

    template <typename T> static ISO_DEVICE void read(vector<T, RUN> (&to)[RUNS], const T *from, int size)
    {
#pragma unroll
        for (int n = 0; n < RUNS; n++) {
            to[n] = {};
            if (span<RUN>::col(n * RUN) < size)
                to[n] = *(const vector<T, RUN> *)(from + span<RUN>::col(n * RUN));
        }
    }

    ISO_DEVICE float value(int i) const
    {
        return runs[i / RUN].at[i % RUN];
    }

    ISO_DEVICE float norm_scale() const
    {
        float chains[4] = {ISO_ROW_FLOOR, ISO_ROW_FLOOR, ISO_ROW_FLOOR, ISO_ROW_FLOOR};
#pragma unroll
        for (int i = 0; i < VALUES; i++)
            chains[i % 4] = fmaf(value(i), value(i), chains[i % 4]);
        return iso::norm_scale(span<RUN>::join_chains(chains));
    }

    /* For V and dO. */
    ISO_DEVICE float value_scale() const
    {
        float peak = 0;
#pragma unroll
        for (int i = 0; i < VALUES; i++)
            peak = iso_max_abs(value(i), peak);
        return iso_max_abs(norm_scale(), iso_peak_scale(quad_peak(peak)));
    }

    /* Calls `take(n, first channel, integers)` for each run n. */
    template <typename Take> ISO_DEVICE void round(float scale, Take take) const
    {
        const float inverse = reciprocal(scale);
#pragma unroll
        for (int n = 0; n < RUNS; n++) {
            integer_run integers;
#pragma unroll
            for (int k = 0; k < RUN; k += 2) {
                const __half2 pair = __floats2half2_rn(iso_round(runs[n].at[k], inverse),
                                                       iso_round(runs[n].at[k + 1], inverse));
                integers.at[k / 2] = scale == scale ? pair : __half2{};
            }
            take(n, span<RUN>::col(n * RUN), integers);
        }
    }

    static ISO_DEVICE integer_run &place(panel (&panels)[PANELS], int token, int n)
    {
        return panels[n * PANELS / RUNS].template at<integer_run>(token, span<RUN>::col(n * RUN) % ISO_RUN);
    }
};

/* The row of one of a thread's two tokens. The run's first stands in for a missing one. */
ISO_DEVICE int row_to_read(const iso_run &run, int side)
{
    return run.row + (held_row(side) < run.count ? held_row(side) : 0);
}

/* Each warp of a group copies out the tokens that it has just packed. `size` is a multiple of 8. */
template <int PANELS>
ISO_DEVICE void store_panels(__half *to, int stride, const panel (&panels)[PANELS], int count, int size)
{
    __syncwarp();
    const int first_token = threadIdx.x % GROUP / 32 * 16 + threadIdx.x % 32 / 8, chunk = threadIdx.x % 8;
#pragma unroll
    for (int skip = 0; skip < 16; skip += 4)
#pragma unroll
        for (int n = 0; n < PANELS; n++)
            if (const int token = first_token + skip, channel = n * ISO_RUN + chunk * 8;
                token < count && channel < size)
                *(uint4 *)(to + (token * stride + channel)) = panels[n].chunks[panel::place(token, chunk)];
}

} // namespace iso::attention
