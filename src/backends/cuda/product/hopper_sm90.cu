/* The three products on Hopper. */
#include "backends/cuda/product/pipeline.cuh"

namespace iso
{
int iso_tune[4];
uint32_t *iso_trace;
namespace
{

extern __shared__ __align__(1024) char shared[];

/* The maps of a job's tail. */
enum { RESULT, ROWS, ADDEND, SCRATCH = ROWS };

template <typename Pipeline, int BOXES>
ISO_PRODUCT_KERNEL void weight_product(const __grid_constant__ product_job job)
{
    auto &memory = *(product_memory<Pipeline, BOXES> *)shared;
    const iso_call &call = job.call;
    Pipeline p(job, memory.stages, memory.state);
    outbox<BOXES> out = memory.outbox_of(p);
    p.run([&](const work &w) {
        const int top = p.warp_top(w);
        const bool adds = call.in[ISO_ADDEND].type && p.warp_has_rows(w);
        typename Pipeline::sums sum;
        p.multiply(w, sum, [&] {
            if (adds)
                out.fetch_floats(job.tail[ADDEND], top, w.left, p.plan.width / F32_BOX_COLS);
        });
        if (!p.warp_has_rows(w) || job.tune & 64)
            return;
#pragma unroll
        for (int wave = 0; wave < Pipeline::WAVES; wave++)
            if (p.has_wave(w, wave)) {
                if (Pipeline::KIND == ISO_OP_PRODUCT && call.in[2].type)
                    add_bias(sum[wave], p.place_of(w, wave), call.in[2]);
                p.mark(2);
                if (adds)
                    out.add_matrix(job.tail[ADDEND], sum[wave], top, p.wave_left(w, wave), wave == 0);
                p.mark(3);
            }
#pragma unroll
        for (int wave = 0; wave < Pipeline::WAVES; wave++) {
            if (p.has_wave(w, wave) && call.out[0].type)
                out.send_floats(job.tail[RESULT], sum[wave], top, p.wave_left(w, wave));
            p.mark(4);
            if constexpr (Pipeline::KIND == ISO_OP_PRODUCT && Pipeline::WAVE_COLS == ISO_BLOCK)
                if (p.has_wave(w, wave) && call.out[ISO_ROWS].type) {
                    clear_outside(sum[wave], p.place_of(w, wave));
                    out.send_row_pack(job.tail[ROWS], call.out[ISO_ROWS], sum[wave], top,
                                      p.wave_left(w, wave));
                }
        }
    });
    wait_for_stores();
}

template <iso_op_kind KIND> using two_waves = pipeline<KIND, 2, 128, 4>;
template <iso_op_kind KIND> using one_wave = pipeline<KIND, 1, 192, KIND == ISO_OP_PRODUCT_DW ? 3 : 4>;

#if VARIANT == 1
using wide_dw = pipeline<ISO_OP_PRODUCT_DW, 1, 192, 5>;
#else
using wide_dw = two_waves<ISO_OP_PRODUCT_DW>;
#endif

struct wide_dw_memory {
    wide_dw::stage stages[wide_dw::STAGES];
    wide_dw::state state;
};

/* Its stages leave no room for the total, which goes through the L2 cache after each group. */
ISO_PRODUCT_KERNEL void wide_token_product(const __grid_constant__ product_job job)
{
    auto &memory = *(wide_dw_memory *)shared;
    wide_dw p(job, memory.stages, memory.state);
    p.run([&](const work &w) {
        chains<wide_dw::WAVES, 1, wide_dw::WIDE> chain;
        chain.at = p.place_of(w, 0), chain.count = 1 + p.has_wave(w, 1);
        chain.for_each_group<true>(job.call, memory.state.found[w.slice], [&](const group &g) {
            p.multiply(w, chain.sum, 2 * (g.end - g.first), [] {});
            chain.end_group<true>(job.call, w.slice, g);
        });
    });
}

using dw = one_wave<ISO_OP_PRODUCT_DW>;
enum { DW_BOXES = dw::WAVE_COLS / F32_BOX_COLS };

/* The total stays in the outbox from one group to the next. */
ISO_PRODUCT_KERNEL void token_product(const __grid_constant__ product_job job)
{
    auto &memory = *(product_memory<dw, DW_BOXES> *)shared;
    dw p(job, memory.stages, memory.state);
    outbox<DW_BOXES> out = memory.outbox_of(p);
    p.run([&](const work &w) {
        const int top = p.warp_top(w);
        chains<1, 1, dw::WIDE> chain;
        chain.at = p.place_of(w, 0), chain.count = 1;
        chain.for_each_group<true>(job.call, memory.state.found[w.slice], [&](const group &g) {
            const bool fetches = g.adds && g.first == 0 && p.warp_has_rows(w);
            auto &sum = chain.sum[0];
            p.multiply(w, chain.sum, 2 * (g.end - g.first), [&] {
                if (fetches)
                    out.fetch_floats(job.tail[RESULT], top, w.left, DW_BOXES);
            });
            if (!p.warp_has_rows(w) || job.tune & 64)
                return;
            if (g.suspends)
                return store<true>(sum, chain.at, job.call.out[1].data);
            if (fetches)
                out.wait_for_fetch();
            /* With packs, no chain is -0, so adding it to +0 would change nothing. */
            if (g.adds)
                out.add_floats(sum);
            if (g.ends_total) {
                const int row = w.slice ? top + (w.slice - 1) * padded_rows(job.call.out[0]) : top;
                out.send_floats(job.tail[w.slice ? SCRATCH : RESULT], sum, row, w.left);
            } else {
                out.open();
                out.write_floats(sum);
            }
        });
    });
    wait_for_stores();
}

struct choice {
    bool two_waves;
    int most_slices;
};

/* Estimates the time of each choice, for a call whose rows are all live. */
choice choose(const device &gpu, const iso_call &call)
{
    /* In the units of a schedule's cost for one block of depth: what a tile takes beyond its blocks, and what
     * moving a value to scratch and adding it takes. */
    constexpr double TILE_BLOCKS = 1, WIDE_GROUP_BLOCKS = 4, SLICE_VALUE = 0.006;
    const product_size size = size_of(call);
    const int groups = call.kind == ISO_OP_PRODUCT_DW ? likely_groups(call) : 1;
    choice best = {true, 1};
    double least = INFINITY;
    for (const int slices : {1, groups})
        for (const bool two : {true, false}) {
            const tiling tiles = two ? two_waves<ISO_OP_PRODUCT>::tiles() : one_wave<ISO_OP_PRODUCT>::tiles();
            const schedule s = best_schedule(tiles, size.rows, size.cols, slices, product_blocks(gpu));
            const double cost =
                s.cost *
                    ((double)size.depth / ISO_BLOCK +
                     (two && call.kind == ISO_OP_PRODUCT_DW ? WIDE_GROUP_BLOCKS : TILE_BLOCKS) * groups) /
                    slices +
                SLICE_VALUE * size.rows * size.cols * (slices > 1 ? slices : 0);
            if (cost < least && (two || !call.out[ISO_ROWS].type))
                least = cost, best = {two, slices > 1 ? MOST_SLICES : 1};
        }
    if (iso_tune[1])
        best.two_waves = iso_tune[1] == 2;
    if (iso_tune[2])
        best.most_slices = iso_tune[2];
    return best;
}

template <typename Pipeline, int BOXES> void launch_weight_product(launcher &on, const iso_call &call)
{
    product_job job = job_for<Pipeline>(on, call);
    if (call.out[0].type)
        job.tail[RESULT] = f32_map(on, call.out[0], WARP_ROWS);
    if (call.out[ISO_ROWS].type)
        job.tail[ROWS] = pack_map(on, call.out[ISO_ROWS], WARP_ROWS, 2);
    if (call.in[ISO_ADDEND].type)
        job.tail[ADDEND] = f32_map(on, call.in[ISO_ADDEND], WARP_ROWS);
    launch_product(on, weight_product<Pipeline, BOXES>, sizeof(product_memory<Pipeline, BOXES>), job);
}

template <iso_op_kind KIND> void launch_weight_product(launcher &on, const iso_call &call, bool wide)
{
    if (wide)
        launch_weight_product<two_waves<KIND>, 2>(on, call);
    else
        launch_weight_product<one_wave<KIND>, 4>(on, call);
}

void launch_token_product(launcher &on, const iso_call &call, int most_slices)
{
    product_job job = job_for<dw>(on, call, most_slices);
    const iso_view &total = call.out[0];
    job.tail[RESULT] = f32_map(on, total, WARP_ROWS);
    if (most_slices > 1) {
        const iso_view chains = {slice_chain(call, 1), nullptr, ISO_F32,
                                 (most_slices - 1) * padded_rows(total), total.cols};
        job.tail[SCRATCH] = f32_map(on, chains, WARP_ROWS);
    }
    launch_product(on, token_product, sizeof(product_memory<dw, DW_BOXES>), job);
}

void launch(launcher &on, const iso_call &call)
{
    const auto [wide, most_slices] = choose(on.gpu, call);
    if (call.kind == ISO_OP_PRODUCT)
        launch_weight_product<ISO_OP_PRODUCT>(on, call, wide);
    else if (call.kind == ISO_OP_PRODUCT_DX)
        launch_weight_product<ISO_OP_PRODUCT_DX>(on, call, wide);
    else if (wide)
        launch_product(on, wide_token_product, sizeof(wide_dw_memory),
                       job_for<wide_dw>(on, call, most_slices));
    else
        launch_token_product(on, call, most_slices);
    add_slices(on, call, most_slices);
}

/* The copy engine needs rows that are a multiple of 16 bytes apart. */
bool accepts(const device &gpu, const iso_call &call)
{
    if (gpu.products != path::wgmma || !is_plain_product(call.kind) || !iso_is_packed(call.in[0].type))
        return false;
    const bool packs_fit = !call.out[ISO_ROWS].type || (call.kind == ISO_OP_PRODUCT && !call.attrs.dither);
    return size_of(call).cols % 4 == 0 && packs_fit && !call.out[ISO_COLUMNS].type;
}

size_t scratch_bytes(const device &gpu, const iso_call &call)
{
    return slice_scratch_bytes(call, choose(gpu, call).most_slices);
}

const registration products{{HOPPER, accepts, launch, scratch_bytes}};

} // namespace
} // namespace iso
