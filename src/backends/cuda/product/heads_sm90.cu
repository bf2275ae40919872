/* Hopper's projection to queries, keys and values, which rotates and packs each head while it is in
 * registers. A thread holds both channels of every pair that RoPE turns. */
#include "backends/cuda/attention/turn.cuh"
#include "backends/cuda/product/pipeline.cuh"

namespace iso
{
namespace
{

extern __shared__ __align__(1024) char shared[];

enum { BOXES = 2 };

using heads_pipeline = pipeline<ISO_OP_PRODUCT, 2, ISO_BLOCK, 4>;
using heads_memory = product_memory<heads_pipeline, BOXES>;

/* The part of a patch that is one head, or its row of the table. */
template <int SIZE> using head_patch = float[SIZE / 8][4];

template <int SIZE> __device__ __forceinline__ void rotate(head_patch<SIZE> &x, const head_patch<SIZE> &table)
{
    constexpr int HALF = SIZE / 16;
#pragma unroll
    for (int j = 0; j < HALF; j++)
#pragma unroll
        for (int i = 0; i < 4; i++)
            turn_pair(x[j][i], x[HALF + j][i], table[j][i], table[HALF + j][i]);
}

/* Of the thread's upper or lower row. */
template <int SIZE>
__device__ __forceinline__ float scale_of(const head_patch<SIZE> &x, int lower, bool is_value)
{
    float chains[4] = {ISO_ROW_FLOOR, ISO_ROW_FLOOR, ISO_ROW_FLOOR, ISO_ROW_FLOOR}, peak = 0;
#pragma unroll
    for (int i = 0; i < SIZE / QUAD; i++) {
        const float value = x[i / 2][2 * lower + i % 2];
        chains[i % 4] = fmaf(value, value, chains[i % 4]);
        peak = iso_max_abs(value, peak);
    }
    const float scale = norm_scale(span<2>::join_chains(chains));
    if (!is_value)
        return scale;
    peak = iso_max_abs(quad_partner(peak, 1), peak);
    return iso_max_abs(scale, iso_peak_scale(iso_max_abs(quad_partner(peak, 2), peak)));
}

/* Under a NaN scale it gives zeros, which a masked token needs. */
template <int SIZE>
__device__ __forceinline__ void round_head(integer_box *to, const head_patch<SIZE> &x,
                                           const float (&scale)[2])
{
    const float inverse[] = {reciprocal(scale[0]), reciprocal(scale[1])};
#pragma unroll
    for (int j = 0; j < SIZE / 8; j++) {
        to[j / 8].set(j % 8, [&](int i) { return iso_round(x[j][i], inverse[i / 2]); });
#pragma unroll
        for (int lower = 0; lower < 2; lower++)
            if (scale[lower] != scale[lower])
                to[j / 8].pairs[j % 8][lower] = 0;
    }
}

template <int SIZE> ISO_PRODUCT_KERNEL void product_heads(const __grid_constant__ product_job job)
{
    auto &memory = *(heads_memory *)shared;
    const iso_call &call = job.call;
    const int first_value = call.attrs.heads.heads + call.attrs.heads.kv_heads;
    heads_pipeline p(job, memory.stages, memory.state);
    outbox<BOXES> out = memory.outbox_of(p);
    p.run([&](const work &w) {
        const int top = p.warp_top(w), row = top + threadIdx.x % 32 / QUAD;
        const auto *positions = (const int32_t *)call.in[3].data;
        const int position[] = {positions[min(row, p.rows - 1)], positions[min(row + 8, p.rows - 1)]};
        heads_pipeline::sums sum;
        p.multiply(w, sum, [&] {
            if (quad_lane() < SIZE / 32)
                for (const int at : position)
                    asm volatile(
                        "prefetch.global.L1 [%0];" ::"l"(iso_row(&call.in[4], at) + 32 * quad_lane()));
        });
        if (!p.warp_has_rows(w))
            return;
        head_patch<SIZE> table;
#pragma unroll
        for (int n = 0; n < SIZE / QUAD; n++)
            *(float2 *)&table[n / 2][n % 2 * 2] =
                __ldg((const float2 *)iso_row(&call.in[4], position[n % 2]) + n / 2 * QUAD + quad_lane());
#pragma unroll
        for (int wave = 0; wave < heads_pipeline::WAVES; wave++) {
            if (!p.has_wave(w, wave))
                break;
            const int left = p.wave_left(w, wave);
            if (call.in[2].type)
                add_bias(sum[wave], p.place_of(w, wave), call.in[2]);
            integer_box integers[BOXES];
#pragma unroll
            for (int first = 0; first < ISO_BLOCK; first += SIZE) {
                auto &x = *(head_patch<SIZE> *)sum[wave][0][first / 8];
                const int head = (left + first) / SIZE;
                if (head < first_value)
                    rotate<SIZE>(x, table);
                const float scale[] = {scale_of<SIZE>(x, 0, head >= first_value),
                                       scale_of<SIZE>(x, 1, head >= first_value)};
                round_head<SIZE>(integers + first / BOX, x, scale);
                if (left + first < p.cols)
                    row_scales(call.out[0], head)[row + threadIdx.x % 2 * 8] =
                        threadIdx.x % 2 ? scale[1] : scale[0];
            }
            out.send([&] { integers[0].write(out.boxes[0]), integers[1].write(out.boxes[1]); },
                     [&] { store_pack(job.tail[0], top, left, out.boxes); });
        }
    });
    wait_for_stores();
}

void launch(launcher &on, const iso_call &call)
{
    product_job job = job_for<heads_pipeline>(on, call);
    job.tail[0] = pack_map(on, call.out[0], WARP_ROWS, BOXES);
    launch_product(on, call.attrs.heads.head_size == 64 ? product_heads<64> : product_heads<128>,
                   sizeof(heads_memory), job);
}

/* Decoding has its own way to join these ops. */
bool accepts(const device &gpu, const iso_call &call)
{
    const int size = call.attrs.heads.head_size;
    return gpu.products == path::wgmma && call.kind == ISO_OP_PRODUCT_HEADS && (size == 64 || size == 128) &&
           call.out[0].rows >= ISO_BLOCK && !call.attrs.inverse && !has_tail(call);
}

const registration entry{{HOPPER, accepts, launch}};

} // namespace
} // namespace iso
