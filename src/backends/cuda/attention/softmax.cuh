/* What every forward kernel does to the scores of one run of queries and one run of keys.
 * src/ops/attention.c defines the bits. */
#pragma once

#include "backends/cuda/attention/steps.cuh"
#include "backends/cuda/attention/term.cuh"

namespace iso::attention
{

ISO_DEVICE float larger_or_nan(float a, float b)
{
#if __CUDA_ARCH__ < 800
    if (b != b)
        return b;
#endif
    return iso_at_least(a, b);
}

/* Stores one head of the call's first result, times a factor for each row. */
template <int PANELS>
ISO_DEVICE void store_head(const iso_call &call, const iso_run &run, int head, const fragment (&x)[PANELS],
                           float upper_factor, float lower_factor)
{
    const int size = call.attrs.heads.head_size;
#pragma unroll
    for (int n = 0; n < PANELS; n++)
        fragment_place(call.out[0], run, head * size + n * ISO_RUN, size - n * ISO_RUN)
            .store(x[n], upper_factor, lower_factor);
}

/* The softmax of a thread's two queries, over the runs joined so far. */
struct online_softmax {
    float query_scale[2];
    iso_softmax joined[2] = {{-INFINITY, 0}, {-INFINITY, 0}};
    iso_softmax run[2];

    /* `u` holds dot products times their keys' scales, or minus infinity if masked. A NaN among them becomes
     * the top. */
    ISO_DEVICE void find_tops(const fragment &u)
    {
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const float most = across_row(u, side, [](float a, float b) { return larger_or_nan(a, b); });
            run[side].top = ceilf(most * query_scale[side]);
        }
    }

    /* The same, mostly in half the instructions. As signed integers, floats are in order unless all are
     * negative, and a product's NaN is the largest. */
    ISO_DEVICE void find_tops_by_bits(const fragment &u)
    {
        int most[2];
#pragma unroll
        for (int side = 0; side < 2; side++)
            most[side] = across_row_bits<int>(u, side, [](int a, int b) { return max(a, b); });
        if (__any_sync(ALL_LANES, (most[0] | most[1]) < 0))
#pragma unroll
            for (int side = 0; side < 2; side++) {
                const int least = across_row_bits<int>(u, side, [](int a, int b) { return min(a, b); });
                most[side] = most[side] < 0 ? least : most[side];
            }
#pragma unroll
        for (int side = 0; side < 2; side++)
            run[side].top = ceilf(iso_float(most[side]) * query_scale[side]);
    }

    /* Turns those into exponents, times SHRINK. */
    ISO_DEVICE void make_exponents(fragment &u) const
    {
#pragma unroll
        for (int i = 0; i < HELD; i++)
            u[i] = fmaf(u[i], query_scale[side_of(i)] * SHRINK, -run[side_of(i)].top * SHRINK);
    }

    /* Turns exponents into the weights of the values. */
    template <typename Mask, typename Term>
    ISO_DEVICE void weigh(fragment &u, const held_floats &value_scales, const Mask &seen, Term term)
    {
        row_chains sums[2];
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            const int side = side_of(i);
            const float value = term(u[i]);
            const float shown = seen.shows(i) ? value : 0, weight = value * value_scales.of_value(i);
            sums[side].of_value(i) = i < 8 ? shown : sums[side].of_value(i) + shown;
            u[i] = seen.shows(i) ? weight : 0;
        }
        run[0].sum = sums[0].total(), run[1].sum = sums[1].total();
    }

    ISO_DEVICE bool tops_within(float limit) const
    {
        return fabsf(run[0].top) < limit & fabsf(run[1].top) < limit;
    }

    ISO_DEVICE bool top_rises() const
    {
        return run[0].top > joined[0].top || run[1].top > joined[1].top;
    }

    /* Rescales what the rows have gathered, which changes nothing unless a top rises. */
    template <int PANELS> ISO_DEVICE void raise_tops(fragment (&o)[PANELS])
    {
        float before[2];
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const float top = iso_max(run[side].top, joined[side].top);
            before[side] = iso_pow2(joined[side].top - top);
            joined[side] = {top, joined[side].sum * before[side]};
        }
#pragma unroll
        for (int n = 0; n < PANELS; n++)
#pragma unroll
            for (int i = 0; i < HELD; i++)
                o[n][i] *= before[side_of(i)];
    }

    /* Returns the factor for the run's mix. */
    ISO_DEVICE float join(int side)
    {
        const float now = iso_pow2(run[side].top - joined[side].top);
        joined[side].sum = fmaf(run[side].sum, now, joined[side].sum);
        return now;
    }

    /* Writes the log-sums and the results, of which `o` has a fragment for each 64 channels. */
    template <int PANELS>
    ISO_DEVICE void finish(const iso_call &call, const iso_run &queries, int head,
                           const fragment (&o)[PANELS])
    {
        float inverse[2];
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const iso_softmax s =
                iso_attends(&call.attrs.heads, &queries, held_row(side)) ? joined[side] : iso_softmax{0, 1};
            inverse[side] = 1 / s.sum;
            if (held_row(side) < queries.count && threadIdx.x % 4 == 0)
                iso_row(&call.out[1], queries.row + held_row(side))[head] = s.top + iso_log2(s.sum);
        }
        store_head(call, queries, head, o, inverse[0], inverse[1]);
    }
};

/* The scales of one run's keys and values. */
struct key_scales {
    column_floats keys, values;
};

} // namespace iso::attention
