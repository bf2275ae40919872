/* Hopper's product with gate and up, whose SwiGLU and packs are made while the results are in registers. */
#include "backends/cuda/product/pipeline.cuh"
#include "backends/cuda/tail.cuh"

namespace iso
{
namespace
{

extern __shared__ __align__(1024) char shared[];

enum { BOXES = 2 };

/* The maps of a job's tail. */
enum { GATE_AND_UP, ROWS };

using gated = pipeline<ISO_OP_PRODUCT_SWIGLU, 2, ISO_BLOCK, 4>;
using gated_memory = product_memory<gated, BOXES>;

ISO_PRODUCT_KERNEL void product_swiglu(const __grid_constant__ product_job job)
{
    auto &memory = *(gated_memory *)shared;
    const iso_call &call = job.call;
    gated p(job, memory.stages, memory.state);
    outbox<BOXES> out = memory.outbox_of(p);
    p.run([&](const work &w) {
        gated::sums sum;
        p.multiply(w, sum, [] {});
        p.add_twin(w, sum);
        if (!p.warp_has_rows(w))
            return;
        const int top = p.warp_top(w);
        /* Arithmetic lies between any two packs, so that each has left when the next is ready. */
        block_patch &gate = sum[0], &up = sum[1], &h = gate;
        if (call.out[1].type)
            out.send_row_pack(job.tail[GATE_AND_UP], call.out[1], gate, top, w.left);
#pragma unroll
        for (int n = 0; n < 64; n++) {
            if (n == 32 && call.out[1].type)
                out.send_row_pack(job.tail[GATE_AND_UP], call.out[1], up, top, p.wave_left(w, 1));
            const float x = gate[0][n / 4][n % 4];
            h[0][n / 4][n % 4] = x * sigmoid(x) * up[0][n / 4][n % 4];
        }
        const place at = place_in_warp(top, w.left, p.rows, result(call).cols);
        if (call.out[0].type)
            store<false>(h, at, call.out[0].data);
        if (call.out[ISO_ROWS].type)
            out.send_tail_pack(job.tail[ROWS], call.out[ISO_ROWS], h, at, top, w.left);
    });
    wait_for_stores();
}

void launch(launcher &on, const iso_call &call)
{
    product_job job = job_for<gated>(on, call);
    if (call.out[1].type)
        job.tail[GATE_AND_UP] = pack_map(on, call.out[1], WARP_ROWS, 2);
    if (call.out[ISO_ROWS].type)
        job.tail[ROWS] = pack_map(on, call.out[ISO_ROWS], WARP_ROWS, 2);
    launch_product(on, product_swiglu, sizeof(gated_memory), job);
}

bool accepts(const device &gpu, const iso_call &call)
{
    return fits_pipeline(gpu, call, ISO_OP_PRODUCT_SWIGLU) && !call.in[2].type && !call.in[ISO_ADDEND].type &&
           !call.out[ISO_COLUMNS].type && !call.attrs.dither && !call.out[1].x8;
}

const registration fused{{HOPPER, accepts, launch}};

} // namespace
} // namespace iso
