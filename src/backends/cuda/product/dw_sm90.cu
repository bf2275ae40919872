/* dW on Hopper. The copy engine adds each group's chain to the total. */
#include "backends/cuda/product/pipeline.cuh"

namespace iso
{
namespace
{

extern __shared__ __align__(1024) char shared[];

using two_waves = pipeline<ISO_OP_PRODUCT_DW, 2, 128, 4>;
using one_wave = pipeline<ISO_OP_PRODUCT_DW, 1, 192, 5>;

/* The maps of a job's tail. The slices' chains lie one below the other. */
enum { TOTAL, CHAIN, SLICES };

enum { STAGGER = 16000 }; /* about as long as a chain takes to leave */

/* Whether the copy engine adds box `n` of a chain as IEEE 754 does, even if it drops subnormals. Beside a
 * value from 2^-100 up, a subnormal term is lost in any case, and no sum is subnormal. */
template <int WIDE> __device__ __forceinline__ bool engine_can_add(const patch<1, WIDE> &chain, int n)
{
    float least = INFINITY;
#pragma unroll
    for (int i = 0; i < 16; i++)
        least = fminf(fabsf(chain[0][4 * n + i / 4][i % 4]), least);
    return __all_sync(~0u, least >= 0x1p-100f);
}

/* The stages leave room for only one box for each warp. So a chain goes out in batches of this many, through
 * the operands of the last two stages that only its warpgroup has read. */
template <typename Pipeline> constexpr int BATCH = Pipeline::STACKED ? 4 : 2;

template <typename Pipeline> __device__ warp_box &borrowed_box(const Pipeline &p, int n)
{
    typename Pipeline::stage &kept = p.stage_of(p.turn - 2 + n % 2);
    return ((warp_box *)(Pipeline::STACKED ? kept.b : kept.a))[p.warp * (BATCH<Pipeline> / 2) + n / 2];
}

/* Stores a chain in a matrix, or `adds` it to that, up to `cols` columns from its left. */
template <typename Pipeline, int WIDE>
__device__ __forceinline__ void send_chain(const Pipeline &p, outbox<1> &out, const CUtensorMap &map,
                                           patch<1, WIDE> &chain, int top, int left, int cols, bool adds)
{
#pragma unroll
    for (int first = 0; first < WIDE / 4; first += BATCH<Pipeline>) {
        const auto each_box = [&](auto visit) {
#pragma unroll
            for (int n = first; n < first + BATCH<Pipeline>; n++)
                if (n * F32_BOX_COLS < cols)
                    visit(n, borrowed_box(p, n - first), left + n * F32_BOX_COLS);
        };
        unsigned engine_adds = 0;
        each_box([&](int n, warp_box &, int col) {
            if (adds && engine_can_add(chain, n)) {
                engine_adds |= 1 << n;
            } else if (adds) {
                out.fetch_floats(map, top, col, 1);
                out.wait_for_fetch();
                out.boxes[0].add_floats(chain, n);
            }
        });
        out.send([&] { each_box([&](int n, warp_box &box, int) { box.write_floats(chain, n); }); },
                 [&] {
                     each_box([&](int n, warp_box &box, int col) {
                         engine_adds >> n & 1 ? add_f32(map, top, col, &box) : store_f32(map, top, col, &box);
                     });
                 });
    }
}

template <typename Pipeline> ISO_PRODUCT_KERNEL void token_product(const __grid_constant__ product_job job)
{
    auto &memory = *(product_memory<Pipeline, 1> *)shared;
    const iso_call &call = job.call;
    Pipeline p(job, memory.stages, memory.state);
    outbox<1> out = memory.outbox_of(p);
    bool borrows = false;
    const auto return_stages = [&] {
        wait_for_stores();
        if (borrows)
            p.release(p.turn - 2);
    };
    p.run([&](const work &w) {
        chains<Pipeline::WAVES, 1, Pipeline::WIDE> chain;
        chain.at = p.place_of(w, 0);
        chain.template for_each_group<true>(call, memory.state.found[w.slice], [&](const group &g) {
            return_stages();
            p.multiply(w, chain.sum, 2 * (g.end - g.first), [] {});
            borrows = g.first < g.end;
            const CUtensorMap &map = job.tail[w.slice ? SLICES : g.suspends ? CHAIN : TOTAL];
            const int slice_top = w.slice ? (w.slice - 1) * padded_rows(call.out[0]) : 0;
            if (g.adds) /* the groups add up in order */
                finish_stores();
            sync_warpgroup(p.warp / 4);
            /* With packs, no chain is -0, so adding the first to +0 would change nothing. */
#pragma unroll
            for (int wave = 0; wave < Pipeline::WAVES; wave++)
                if (const int top = p.wave_top(w, wave), left = p.wave_left(w, wave);
                    w.wanted && top < p.rows)
                    send_chain(p, out, map, chain.sum[wave], slice_top + top, left, p.cols - left, g.adds);
        });
    });
    return_stages();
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
    product_job job = job_for<Pipeline>(on, call, most_slices);
    const iso_view &total = call.out[0];
    job.tail[TOTAL] = f32_map(on, total, WARP_ROWS);
    if (call.out[1].type)
        job.tail[CHAIN] = f32_map(on, call.out[1], WARP_ROWS);
    if (most_slices > 1) {
        const iso_view chains = {slice_chain(call, 1), nullptr, ISO_F32,
                                 (most_slices - 1) * padded_rows(total), total.cols};
        job.tail[SLICES] = f32_map(on, chains, WARP_ROWS);
    }
    job.stagger = STAGGER;
    launch_product(on, token_product<Pipeline>, sizeof(product_memory<Pipeline, 1>), job);
    add_slices(on, call, most_slices);
}

void launch(launcher &on, const iso_call &call)
{
    const auto [wide, most_slices] = choose(on.gpu, call);
    (wide ? launch_with<two_waves> : launch_with<one_wave>)(on, call, most_slices);
}

bool accepts(const device &gpu, const iso_call &call)
{
    return fits_pipeline(gpu, call, ISO_OP_PRODUCT_DW) && size_of(call).cols % 4 == 0;
}

size_t scratch_bytes(const device &gpu, const iso_call &call)
{
    return slice_scratch_bytes(call, choose(gpu, call).most_slices);
}

const registration dw{{HOPPER, accepts, launch, scratch_bytes}};

} // namespace
} // namespace iso
