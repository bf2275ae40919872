/* The three products on Hopper. */
#include "backends/cuda/product/outbox.cuh"
#include "backends/cuda/product/pipeline.cuh"

namespace iso
{
int iso_tune[4];
namespace
{

extern __shared__ __align__(1024) char shared[];

template <typename Pipeline, int BOXES> struct weight_memory {
    typename Pipeline::stage stages[Pipeline::STAGES];
    warp_box boxes[PRODUCT_WARPS][BOXES];
    typename Pipeline::state state;
};

template <typename Pipeline, int BOXES>
ISO_PRODUCT_KERNEL void weight_product(const __grid_constant__ product_job job)
{
    auto &memory = *(weight_memory<Pipeline, BOXES> *)shared;
    const iso_call &call = job.call;
    Pipeline p(job, memory.stages, memory.state);
    outbox<BOXES> out = {memory.boxes[p.warp % PRODUCT_WARPS]};
    p.run([&](const work &w) {
        typename Pipeline::sums sum;
        p.multiply(w, sum);
        const int top = w.top + p.warp * WARP_ROWS;
        if (!w.wanted || top >= p.rows || job.tune & 64)
            return;
#pragma unroll
        for (int wave = 0; wave < Pipeline::WAVES; wave++) {
            if (!p.has_wave(w, wave))
                break;
            const place at = p.place_of(w, wave);
            finish<Pipeline::KIND, true>(sum[wave], at, call);
            if (job.tune & 32)
                store<true>(sum[wave], at, call.out[0].data);
            else if (call.out[0].type)
                out.send_floats(job.tail[0], sum[wave], top, p.wave_left(w, wave), p.cols);
            if constexpr (Pipeline::KIND == ISO_OP_PRODUCT && Pipeline::WAVE_COLS == ISO_BLOCK)
                if (call.out[ISO_ROWS].type) {
                    clear_outside(sum[wave], at);
                    out.send_row_pack(job.tail[1], call.out[ISO_ROWS], sum[wave], top, p.wave_left(w, wave));
                }
        }
    });
    wait_for_stores<0>();
}

template <typename Pipeline> struct token_memory {
    typename Pipeline::stage stages[Pipeline::STAGES];
    typename Pipeline::state state;
};

template <typename Pipeline> ISO_PRODUCT_KERNEL void token_product(const __grid_constant__ product_job job)
{
    auto &memory = *(token_memory<Pipeline> *)shared;
    Pipeline p(job, memory.stages, memory.state);
    p.run([&](const work &w) {
        typename Pipeline::sums chain;
        place at = p.place_of(w, 0);
        if (job.tune & 64)
            at.rows = 0;
        sum_slice<true>(job.call, memory.state.found[w.slice], chain, p.has_wave(w, 1) ? Pipeline::WAVES : 1,
                        at, [&](int first, int end) { p.multiply(w, chain, 2 * (end - first)); });
    });
}

template <iso_op_kind KIND> using two_waves = pipeline<KIND, 2, 128, 4>;
template <iso_op_kind KIND> using one_wave = pipeline<KIND, 1, 192, KIND == ISO_OP_PRODUCT_DW ? 5 : 4>;

struct choice {
    bool two_waves;
    int most_slices;
};

/* Estimates the time of each choice, for a call whose rows are all live. */
choice choose(const device &gpu, const iso_call &call)
{
    /* In the units of a schedule's cost for one block of depth: what a tile takes beyond its blocks, and what
     * moving a value to scratch and adding it takes. */
    constexpr double TILE_BLOCKS = 1, SLICE_VALUE = 0.006;
    const product_size size = size_of(call);
    const int groups = call.kind == ISO_OP_PRODUCT_DW ? likely_groups(call) : 1;
    choice best = {true, 1};
    double least = INFINITY;
    for (const int slices : {1, groups})
        for (const bool two : {true, false}) {
            const tiling tiles = two ? two_waves<ISO_OP_PRODUCT>::tiles() : one_wave<ISO_OP_PRODUCT>::tiles();
            const schedule s = best_schedule(tiles, size.rows, size.cols, slices, product_blocks(gpu));
            const double cost = s.cost * ((double)size.depth / ISO_BLOCK + TILE_BLOCKS * groups) / slices +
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
    product_job job = job_for(on, call);
    if (call.out[0].type)
        job.tail[0] = box_map(on, call.out[0], WARP_ROWS);
    if (call.out[ISO_ROWS].type)
        job.tail[1] = box_map(on, call.out[ISO_ROWS], WARP_ROWS);
    launch_product(on, weight_product<Pipeline, BOXES>, sizeof(weight_memory<Pipeline, BOXES>), job);
}

template <typename Pipeline> void launch_token_product(launcher &on, const iso_call &call, int most_slices)
{
    launch_product(on, token_product<Pipeline>, sizeof(token_memory<Pipeline>),
                   job_for(on, call, most_slices));
    add_slices(on, call, most_slices);
}

void launch(launcher &on, const iso_call &call)
{
    const auto [two, most_slices] = choose(on.gpu, call);
    if (call.kind == ISO_OP_PRODUCT && two)
        launch_weight_product<two_waves<ISO_OP_PRODUCT>, 2>(on, call);
    else if (call.kind == ISO_OP_PRODUCT)
        launch_weight_product<one_wave<ISO_OP_PRODUCT>, 4>(on, call);
    else if (call.kind == ISO_OP_PRODUCT_DX && two)
        launch_weight_product<two_waves<ISO_OP_PRODUCT_DX>, 2>(on, call);
    else if (call.kind == ISO_OP_PRODUCT_DX)
        launch_weight_product<one_wave<ISO_OP_PRODUCT_DX>, 4>(on, call);
    else if (two)
        launch_token_product<two_waves<ISO_OP_PRODUCT_DW>>(on, call, most_slices);
    else
        launch_token_product<one_wave<ISO_OP_PRODUCT_DW>>(on, call, most_slices);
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
