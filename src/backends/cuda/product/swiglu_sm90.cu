/* Hopper's products with SwiGLU, and with its gradient, computed from the results while they are in
 * registers. */
#include "backends/cuda/product/pipeline.cuh"
#include "backends/cuda/tail.cuh"

namespace iso
{
namespace
{

extern __shared__ __align__(1024) char shared[];

enum { BOXES = 2, LAST_WARP_WAITS = ALL_PRODUCT_THREADS + 1 };

/* About as long as a tile of the gradient takes. */
enum { STAGGER = 20000 };

using forward_pipeline = pipeline<ISO_OP_PRODUCT_SWIGLU, 2, ISO_BLOCK, 4>;

using forward_memory = product_memory<forward_pipeline, BOXES>;

ISO_PRODUCT_KERNEL void product_swiglu(const __grid_constant__ product_job job)
{
    auto &memory = *(forward_memory *)shared;
    const iso_call &call = job.call;
    forward_pipeline p(job, memory.stages, memory.state);
    outbox<BOXES> out = memory.outbox_of(p);
    p.run([&](const work &w) {
        forward_pipeline::sums sum;
        p.multiply(w, sum, [] {});
        if (!p.warp_has_rows(w))
            return;
        const int top = p.warp_top(w);
        /* Arithmetic lies between any two packs, so that each has left when the next is ready. */
        block_patch &gate = sum[0], &up = sum[1], &h = gate;
        if (call.out[1].type)
            out.send_row_pack(job.tail[0], call.out[1], gate, top, w.left);
#pragma unroll
        for (int n = 0; n < 64; n++) {
            if (n == 32 && call.out[1].type)
                out.send_row_pack(job.tail[0], call.out[1], up, top, p.wave_left(w, 1));
            const float x = gate[0][n / 4][n % 4];
            h[0][n / 4][n % 4] = x * sigmoid(x) * up[0][n / 4][n % 4];
        }
        const place at = place_in_warp(top, w.left, p.rows, result(call).cols);
        if (call.out[0].type)
            store<false>(h, at, call.out[0].data);
        if (call.out[ISO_ROWS].type) {
            clear_outside(h, at);
            out.send_row_pack(job.tail[1], call.out[ISO_ROWS], h, top, w.left);
        }
    });
    wait_for_stores();
}

void launch_forward(launcher &on, const iso_call &call)
{
    product_job job = job_for<forward_pipeline>(on, call);
    if (call.out[1].type)
        job.tail[0] = pack_map(on, call.out[1], WARP_ROWS, 2);
    if (call.out[ISO_ROWS].type)
        job.tail[1] = pack_map(on, call.out[ISO_ROWS], WARP_ROWS, 2);
    launch_product(on, product_swiglu, sizeof(forward_memory), job);
}

bool accepts_forward(const device &gpu, const iso_call &call)
{
    return fits_pipeline(gpu, call, ISO_OP_PRODUCT_SWIGLU) && !call.in[2].type && !call.in[ISO_ADDEND].type &&
           !call.out[ISO_COLUMNS].type && !call.attrs.dither;
}

using backward_pipeline = pipeline<ISO_OP_DX_SWIGLU_GRAD, 1, ISO_BLOCK, 4>;

/* Of two neighbouring columns. */
struct alignas(16) column_pair {
    float inverse[2];
    uint32_t noise[2];
};

/* Once a warp has read its rows of gate and up, their place serves the column packs. */
union warp_memory {
    warp_box gate_and_up[2][2];
    struct {
        float column_squares[2 * ISO_BLOCK];
        column_pair columns[ISO_BLOCK]; /* only the last warp's */
    };
};

struct backward_memory {
    warp_memory of_warp[PRODUCT_WARPS];
    product_memory<backward_pipeline, BOXES> product;
};

__device__ void sync_product_threads()
{
    asm volatile("bar.sync %0, %1;" ::"n"(+ALL_PRODUCT_THREADS), "n"(+PRODUCT_THREADS) : "memory");
}

/* `d` is the gradients of gate and up. On entry, the first holds that of their SwiGLU. */
__device__ __forceinline__ void slopes(block_patch (&d)[2], warp_memory &mine, const float (&scales)[2][2])
{
#pragma unroll
    for (int first = 0; first < ISO_BLOCK / 8; first += 2) {
        uint32_t pairs[2][4];
#pragma unroll
        for (int part = 0; part < 2; part++)
            load_matrices<false>(pairs[part], mine.gate_and_up[part][first / 8].matrix_row(first % 8 / 2));
#pragma unroll
        for (int n = 0; n < 8; n++) {
            const auto value = [&](int part) {
                __half2 pair;
                memcpy(&pair, &pairs[part][n / 2], sizeof pair);
                return (n % 2 ? __high2float(pair) : __low2float(pair)) * scales[part][n / 2 % 2];
            };
            float &d_gate = d[0][0][first + n / 4][n % 4], &d_up = d[1][0][first + n / 4][n % 4];
            const float gate = value(0), dy = d_gate, s = sigmoid(gate);
            d_gate = dy * value(1) * iso_silu_slope(gate, s);
            d_up = dy * (gate * s);
        }
    }
}

/* The warp's share of iso_column_dot, for each column. */
__device__ __forceinline__ void share_column_squares(float *to, const block_patch &v)
{
    float sums[LANE_VALUES];
#pragma unroll
    for (int i = 0; i < LANE_VALUES; i++) {
        const float upper = v[0][i / 2][i % 2], lower = v[0][i / 2][2 + i % 2];
        sums[i] = fmaf(lower, lower, fmaf(upper, upper, ISO_COLUMN_FLOOR));
    }
    fold_columns<32, 4>(sums);
    fold_columns<16, 8>(sums);
    fold_columns<8, 16>(sums);
    const int first = (threadIdx.x & 4) * 4 + (threadIdx.x & 8) + (threadIdx.x & 16) / 4;
#pragma unroll
    for (int i = 0; i < 4; i++)
        to[first * QUAD + span<2>::col(i)] = sums[i];
}

ISO_PRODUCT_KERNEL void dx_swiglu_grad(const __grid_constant__ product_job job)
{
    auto &memory = *(backward_memory *)shared;
    const iso_call &call = job.call;
    const iso_view &gate_and_up = call.in[2], &rows = call.out[ISO_ROWS], &columns = call.out[ISO_COLUMNS];
    const int half = gate_and_up.cols / 2;
    backward_pipeline p(job, memory.product.stages, memory.product.state);
    const int warp = p.warp % PRODUCT_WARPS;
    outbox<BOXES> out = memory.product.outbox_of(p);
    warp_memory &mine = memory.of_warp[warp];
    const auto fetch = [&](const work &w) {
        if (w.wanted)
            out.fetch(sizeof mine.gate_and_up, [&] {
                for (int part = 0; part < 2; part++)
                    load_pack(mine.gate_and_up[part], job.tail[2], p.warp_top(w), part * half + w.left,
                              out.fetched);
            });
    };
    p.run([&](const work &w) {
        if (p.queue.is_first(p.plan))
            fetch(w);
        const int top = p.warp_top(w);
        const place at = p.place_of(w, 0);
        float scales[2][2];
#pragma unroll
        for (int n = 0; n < 4; n++)
            scales[n / 2][n % 2] =
                row_scales(gate_and_up, (n / 2 * half + w.left) / ISO_BLOCK)[at.row + n % 2 * 8];
        const uint32_t tile_key = rows.type ? rows.axis->tiles[w.top / ISO_BLOCK].key : 0;

        block_patch d[2];
        p.multiply(w, *(backward_pipeline::sums *)d, [] {});
        if (!w.wanted)
            return fetch(p.queue.peek(1));
        out.wait_for_fetch();
        slopes(d, mine, scales);
        __syncwarp();
#pragma unroll
        for (int part = 0; part < 2; part++) {
            clear_outside(d[part], at);
            if (call.out[0].type)
                store<true>(d[part], {at.row, at.col + part * half, at.rows, 2 * half}, call.out[0].data);
        }
        if (!rows.type)
            return fetch(p.queue.peek(1));

#pragma unroll
        for (int part = 0; part < 2; part++)
            share_column_squares(mine.column_squares + part * ISO_BLOCK, d[part]);
        const row_scale_pair of_rows[] = {d[0], d[1]};
        const uint32_t key = iso_site_key(tile_key, call.attrs.dither);
        const int col = w.left + threadIdx.x / ISO_BLOCK * half + threadIdx.x % ISO_BLOCK;
        sync_product_threads();
        const auto of_two = [&](int first) {
            return memory.of_warp[first].column_squares[threadIdx.x] +
                   memory.of_warp[first + 1].column_squares[threadIdx.x];
        };
        const float scale = norm_scale((of_two(0) + of_two(2)) + (of_two(4) + of_two(6)));
        column_pair *pairs = memory.of_warp[PRODUCT_WARPS - 1].columns;
        pairs[threadIdx.x / 2].inverse[threadIdx.x % 2] = reciprocal(scale);
        pairs[threadIdx.x / 2].noise[threadIdx.x % 2] = iso_column_noise(key, col);
        sync_product_threads();
        if (warp < PRODUCT_WARPS - 1)
            fetch(p.queue.peek(1));

        const uint32_t row_noise[] = {iso_row_noise(key, at.row - w.top),
                                      iso_row_noise(key, at.row + 8 - w.top)};
#pragma unroll
        for (int n = 0; n < 4; n++) {
            const int part = n / 2, first = n % 2 * 8;
            integer_box by_row, by_column;
#pragma unroll
            for (int j = 0; j < 8; j++) {
                const column_pair pair = pairs[part * 64 + (first + j) * QUAD + quad_lane()];
                const float(&v)[4] = d[part][0][first + j];
                const auto rounded = [&](int i, float inverse) {
                    return round_dithered(v[i], inverse, row_noise[i / 2] + pair.noise[i % 2]);
                };
                by_row.set(j, [&](int i) { return rounded(i, of_rows[part].inverse[i / 2]); });
                by_column.set(j, [&](int i) { return rounded(i, pair.inverse[i % 2]); });
            }
            const int left = w.left + part * half + 8 * first;
            out.send([&] { by_row.write(out.boxes[0]), by_column.write(out.boxes[1]); },
                     [&] {
                         store_pack(job.tail[0], top, left, &out.boxes[0]);
                         store_pack(job.tail[1], top, left, &out.boxes[1]);
                     });
        }
        column_scales(columns, w.top / ISO_BLOCK)[col] = scale;
#pragma unroll
        for (int part = 0; part < 2; part++)
            of_rows[part].store(rows, top, w.left + part * half);
        if (warp < PRODUCT_WARPS - 1) {
            asm volatile("bar.arrive %0, %1;" ::"n"(+LAST_WARP_WAITS), "n"(+PRODUCT_THREADS) : "memory");
        } else {
            asm volatile("bar.sync %0, %1;" ::"n"(+LAST_WARP_WAITS), "n"(+PRODUCT_THREADS) : "memory");
            fetch(p.queue.peek(1));
        }
    });
    wait_for_stores();
}

void launch_backward(launcher &on, const iso_call &call)
{
    product_job job = job_for<backward_pipeline>(on, call);
    if (call.out[ISO_ROWS].type) {
        job.tail[0] = pack_map(on, call.out[ISO_ROWS], WARP_ROWS);
        job.tail[1] = pack_map(on, call.out[ISO_COLUMNS], WARP_ROWS);
    }
    job.tail[2] = pack_map(on, call.in[2], WARP_ROWS, 2);
    job.stagger = STAGGER;
    launch_product(on, dx_swiglu_grad, sizeof(backward_memory), job);
}

/* A gradient has both of its packs, dithered, or neither. */
bool accepts_backward(const device &gpu, const iso_call &call)
{
    const bool rows = call.out[ISO_ROWS].type, columns = call.out[ISO_COLUMNS].type;
    return fits_pipeline(gpu, call, ISO_OP_DX_SWIGLU_GRAD) && !call.in[ISO_ADDEND].type && rows == columns &&
           (!rows || call.attrs.dither);
}

const registration forward{{HOPPER, accepts_forward, launch_forward}};
const registration backward{{HOPPER, accepts_backward, launch_backward}};

} // namespace
} // namespace iso
