/* The two products with a weight, on Hopper. */
#include "backends/cuda/product/pipeline.cuh"

namespace iso
{
namespace
{

extern __shared__ __align__(1024) char shared[];

/* The maps of a job's tail. */
enum { RESULT, ROWS, ADDEND };

/* About as long as memory takes to move a tile's addend and result for every block. */
enum { STAGGER = 12000 };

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
#pragma unroll
        for (int wave = 0; wave < Pipeline::WAVES; wave++)
            if (Pipeline::KIND == ISO_OP_PRODUCT && call.in[2].type && p.has_wave(w, wave))
                add_bias(sum[wave], p.place_of(w, wave), call.in[2]);
        p.add_twin(w, sum);
        if (!p.warp_has_rows(w))
            return;
#pragma unroll
        for (int wave = 0; wave < Pipeline::WAVES; wave++)
            if (adds && p.has_wave(w, wave))
                out.add_matrix(job.tail[ADDEND], sum[wave], top, p.wave_left(w, wave), wave == 0);
#pragma unroll
        for (int wave = 0; wave < Pipeline::WAVES; wave++) {
            if (p.has_wave(w, wave) && call.out[0].type)
                out.send_floats(job.tail[RESULT], sum[wave], top, p.wave_left(w, wave));
            if constexpr (Pipeline::KIND == ISO_OP_PRODUCT && Pipeline::WAVE_COLS == ISO_BLOCK)
                if (p.has_wave(w, wave) && call.out[ISO_ROWS].type)
                    out.send_tail_pack(job.tail[ROWS], call.out[ISO_ROWS], sum[wave], p.place_of(w, wave),
                                       top, p.wave_left(w, wave));
        }
    });
    wait_for_stores();
}

template <iso_op_kind KIND> using two_waves = pipeline<KIND, 2, 128, 4>;
template <iso_op_kind KIND> using one_wave = pipeline<KIND, 1, 192, 4>;

template <typename Pipeline, int BOXES> void launch_with(launcher &on, const iso_call &call)
{
    product_job job = job_for<Pipeline>(on, call);
    if (call.out[0].type)
        job.tail[RESULT] = f32_map(on, call.out[0], WARP_ROWS);
    if (call.out[ISO_ROWS].type)
        job.tail[ROWS] = pack_map(on, call.out[ISO_ROWS], WARP_ROWS, 2);
    if (call.in[ISO_ADDEND].type) {
        job.tail[ADDEND] = f32_map(on, call.in[ISO_ADDEND], WARP_ROWS);
        job.stagger = STAGGER;
    }
    launch_product(on, weight_product<Pipeline, BOXES>, sizeof(product_memory<Pipeline, BOXES>), job);
}

/* The choice assumes that all rows are live. Only waves of a whole block can pack. */
template <iso_op_kind KIND> void launch(launcher &on, const iso_call &call)
{
    const product_size size = size_of(call);
    const auto cost = [&](tiling tiles) {
        return best_schedule(tiles, size.rows, size.cols, 1, product_blocks(on.gpu)).cost;
    };
    if (call.out[ISO_ROWS].type || cost(two_waves<KIND>::tiles()) <= cost(one_wave<KIND>::tiles()))
        launch_with<two_waves<KIND>, 2>(on, call);
    else
        launch_with<one_wave<KIND>, 4>(on, call);
}

/* The copy engine needs rows that are a multiple of 16 bytes apart. */
template <iso_op_kind KIND> bool accepts(const device &gpu, const iso_call &call)
{
    const bool packs_fit = !call.out[ISO_ROWS].type || (KIND == ISO_OP_PRODUCT && !call.attrs.dither);
    return fits_pipeline(gpu, call, KIND) && size_of(call).cols % 4 == 0 && packs_fit &&
           !call.out[ISO_COLUMNS].type;
}

const registration forward{{HOPPER, accepts<ISO_OP_PRODUCT>, launch<ISO_OP_PRODUCT>}};
const registration backward{{HOPPER, accepts<ISO_OP_PRODUCT_DX>, launch<ISO_OP_PRODUCT_DX>}};

} // namespace
} // namespace iso
