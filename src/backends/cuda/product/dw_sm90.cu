/* dW on Hopper. */
#include "backends/cuda/product/pipeline.cuh"

namespace iso
{
namespace
{

extern __shared__ __align__(1024) char shared[];

using two_waves = pipeline<ISO_OP_PRODUCT_DW, 2, 128, 4>;
using one_wave = pipeline<ISO_OP_PRODUCT_DW, 1, 192, 5>;

/* Between groups, a tile's total is parked in the order of the threads' registers, which moves
 * faster than the result's own: in what shared memory is left, and the rest in scratch. */
enum { PARKED_NEAR = 5, MOST_PARKED = 32 };

template <typename Pipeline> struct memory_of {
    typename Pipeline::stage stages[Pipeline::STAGES];
    float4 parked[PARKED_NEAR][PRODUCT_THREADS];
    typename Pipeline::state state;
};

template <typename Pipeline>
__device__ __forceinline__ void exchange_parked(typename Pipeline::sums &sum, float4 (*near)[PRODUCT_THREADS],
                                                float4 (*far)[PRODUCT_THREADS], bool adds, bool parks)
{
    constexpr int COUNT = Pipeline::WAVES * Pipeline::WIDE, AHEAD = 12;
    float4 terms[COUNT];
#pragma unroll
    for (int n = -AHEAD; n < COUNT; n++) {
        if (const int later = n + AHEAD; later < COUNT)
            terms[later] = !adds                 ? float4{}
                           : later < PARKED_NEAR ? near[later][threadIdx.x]
                                                 : __ldcg(&far[later][threadIdx.x]);
        if (n < 0)
            continue;
        float(&v)[4] = sum[n / Pipeline::WIDE][0][n % Pipeline::WIDE];
        v[0] += terms[n].x, v[1] += terms[n].y, v[2] += terms[n].z, v[3] += terms[n].w;
        if (parks && n < PARKED_NEAR)
            near[n][threadIdx.x] = {v[0], v[1], v[2], v[3]};
        else if (parks)
            __stcg(&far[n][threadIdx.x], {v[0], v[1], v[2], v[3]});
    }
}

ISO_INLINE size_t parking_offset(const iso_call &call, int most_slices, int block)
{
    return slice_offset(call, most_slices) + (size_t)block * MOST_PARKED * PRODUCT_THREADS * 4;
}

template <typename Pipeline> ISO_PRODUCT_KERNEL void token_product(const __grid_constant__ product_job job)
{
    auto &memory = *(memory_of<Pipeline> *)shared;
    const iso_call &call = job.call;
    Pipeline p(job, memory.stages, memory.state);
    p.run([&](const work &w) {
        chains<Pipeline::WAVES, 1, Pipeline::WIDE> chain;
        chain.at = p.place_of(w, 0);
        chain.template for_each_group<true>(call, memory.state.found[w.slice], [&](const group &g) {
            p.multiply(w, chain.sum, 2 * (g.end - g.first), [] {});
            /* With packs, no chain is -0, so adding the first to +0 would change nothing. */
            const bool parked = g.totals && g.first, parks = g.totals && !g.ends_total;
            if (g.adds && !parked)
                chain.template add_total<true>(call, true);
            if (parked || parks) {
                const auto far = (float4(*)[PRODUCT_THREADS])(
                    (float *)call.scratch + parking_offset(call, job.most_slices, blockIdx.x));
                exchange_parked<Pipeline>(chain.sum, memory.parked, far, parked, parks);
            }
            if (!parks)
                chain.template store_group<true>(call, w.slice, g);
        });
    });
}

struct choice {
    bool wide;
    int most_slices;
};

/* Estimates the time of each choice, for a call whose rows are all live. */
choice choose(const device &gpu, const iso_call &call)
{
    /* What ending a group takes, in blocks, and what a value in a slice's chain does, as a schedule's cost.
     */
    constexpr double GROUP_BLOCKS = 2, SLICE_VALUE = 0.01;
    const product_size size = size_of(call);
    const int groups = likely_groups(call);
    const double blocks = (double)size.depth / ISO_BLOCK + GROUP_BLOCKS * groups;
    choice best = {};
    double least = INFINITY;
    for (const int slices : {1, groups})
        for (const bool wide : {true, false}) {
            const tiling tiles = wide ? two_waves::tiles() : one_wave::tiles();
            const schedule s = best_schedule(tiles, size.rows, size.cols, slices, product_blocks(gpu));
            const double cost = s.cost * blocks / slices + SLICE_VALUE * size.rows * size.cols * (slices - 1);
            if (cost < least)
                least = cost, best = {wide, slices > 1 ? MOST_SLICES : 1};
        }
    return best;
}

template <typename Pipeline> void launch_with(launcher &on, const iso_call &call, int most_slices)
{
    launch_product(on, token_product<Pipeline>, sizeof(memory_of<Pipeline>),
                   job_for<Pipeline>(on, call, most_slices));
    add_slices(on, call, most_slices);
}

void launch(launcher &on, const iso_call &call)
{
    const auto [wide, most_slices] = choose(on.gpu, call);
    (wide ? launch_with<two_waves> : launch_with<one_wave>)(on, call, most_slices);
}

bool accepts(const device &gpu, const iso_call &call)
{
    return fits_pipeline(gpu, call, ISO_OP_PRODUCT_DW) && size_of(call).cols % 2 == 0;
}

size_t scratch_bytes(const device &gpu, const iso_call &call)
{
    /* Only slice 0 parks, and its tiles come first. */
    const product_size size = size_of(call);
    const int tiles = 2 * schedule_with(one_wave::tiles().width, 2, size.rows, size.cols, 1, 1).count();
    return parking_offset(call, choose(gpu, call).most_slices, ISO_MIN(tiles, product_blocks(gpu))) *
           sizeof(float);
}

const registration dw{{HOPPER, accepts, launch, scratch_bytes}};

} // namespace
} // namespace iso
