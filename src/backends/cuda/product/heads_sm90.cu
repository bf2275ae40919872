/* Hopper's projection to queries, keys and values, which normalizes, rotates and packs each head while it is
 * in registers. A thread holds both channels of every pair that RoPE turns. */
#include "backends/cuda/attention/turn.cuh"
#include "backends/cuda/product/pipeline.cuh"

namespace iso
{
namespace
{

extern __shared__ __align__(1024) char shared[];

enum { BOXES = 2 };

/* The maps of a job's tail. */
enum { RESULT, PRODUCT };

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

/* Of a head that is one block. */
__device__ __forceinline__ void normalize(const iso_call &call, block_patch &x, int head, int row, int rows)
{
    const float *weight = iso_row(&call.in[2], 0) + (head < call.attrs.heads.heads ? 0 : ISO_BLOCK);
    float inverse[2];
#pragma unroll
    for (int h = 0; h < 2; h++) {
        inverse[h] = iso_inverse_rms(row_of(x, h).squares(), ISO_BLOCK, call.attrs.scalar);
        if (quad_lane() == 0 && row + 8 * h < rows)
            iso_row(&call.out[1], row + 8 * h)[head] = inverse[h];
    }
    for_each_pair(x, [&](float &a, float &b, int down, int across) {
        const float2 pair = __ldg((const float2 *)(weight + across) + quad_lane());
        a = a * inverse[down / 8] * pair.x, b = b * inverse[down / 8] * pair.y;
    });
}

template <int SIZE, bool NORMED>
ISO_PRODUCT_KERNEL void product_heads(const __grid_constant__ product_job job)
{
    auto &memory = *(heads_memory *)shared;
    const iso_call &call = job.call;
    const int first_value = call.attrs.heads.heads + call.attrs.heads.kv_heads;
    const bool packs = !NORMED || call.kind == ISO_OP_PRODUCT_NORMED_HEADS;
    heads_pipeline p(job, memory.stages, memory.state);
    outbox<BOXES> out = memory.outbox_of(p);
    p.run([&](const work &w) {
        const int top = p.warp_top(w), row = top + threadIdx.x % 32 / QUAD;
        const auto *positions = (const int32_t *)call.in[3].data;
        const auto position_of = [&](int row) { return packs ? positions[min(row, p.rows - 1)] : 0; };
        const int position[] = {position_of(row), position_of(row + 8)};
        heads_pipeline::sums sum;
        p.multiply(w, sum, [&] {
            if (packs && quad_lane() < SIZE / 32)
                for (const int at : position)
                    asm volatile(
                        "prefetch.global.L1 [%0];" ::"l"(iso_row(&call.in[4], at) + 32 * quad_lane()));
        });
        if (!p.warp_has_rows(w))
            return;
#pragma unroll
        for (int wave = 0; NORMED && wave < heads_pipeline::WAVES; wave++) {
            if (!p.has_wave(w, wave))
                break;
            const int left = p.wave_left(w, wave);
            if (call.out[2].type)
                out.send_floats(job.tail[PRODUCT], sum[wave], top, left);
            if (left / SIZE < first_value)
                normalize(call, sum[wave], left / SIZE, row, p.rows);
            if (!packs)
                out.send_floats(job.tail[RESULT], sum[wave], top, left);
        }
        if (!packs)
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
            if (!NORMED && call.in[2].type)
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
                     [&] { store_pack(job.tail[RESULT], top, left, out.boxes); });
        }
    });
    wait_for_stores();
}

void launch(launcher &on, const iso_call &call)
{
    product_job job = job_for<heads_pipeline>(on, call);
    job.tail[RESULT] = call.out[0].type == ISO_F32 ? f32_map(on, call.out[0], WARP_ROWS)
                                                   : pack_map(on, call.out[0], WARP_ROWS, BOXES);
    if (call.out[2].type)
        job.tail[PRODUCT] = f32_map(on, call.out[2], WARP_ROWS);
    const auto kernel = call.kind != ISO_OP_PRODUCT_HEADS  ? product_heads<128, true>
                        : call.attrs.heads.head_size == 64 ? product_heads<64, false>
                                                           : product_heads<128, false>;
    launch_product(on, kernel, sizeof(heads_memory), job);
}

/* Decoding has its own way to join these ops. */
bool accepts(const device &gpu, const iso_call &call)
{
    const int size = call.attrs.heads.head_size;
    return gpu.products == path::wgmma && call.kind == ISO_OP_PRODUCT_HEADS && (size == 64 || size == 128) &&
           call.out[0].rows >= ISO_BLOCK && !call.attrs.inverse && !iso_has_tail(&call);
}

template <iso_op_kind KIND> bool accepts_normed(const device &gpu, const iso_call &call)
{
    return fits_pipeline(gpu, call, KIND) && call.attrs.heads.head_size == ISO_BLOCK && has_many_rows(call) &&
           !call.attrs.inverse && !iso_has_tail(&call);
}

const registration kernels[] = {
    kernel{HOPPER, accepts, launch},
    kernel{HOPPER, accepts_normed<ISO_OP_PRODUCT_HEAD_NORM>, launch},
    kernel{HOPPER, accepts_normed<ISO_OP_PRODUCT_NORMED_HEADS>, launch},
};

} // namespace
} // namespace iso
