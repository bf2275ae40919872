/* Hopper's dX, followed by the gradient of SwiGLU and its two packs while the results are in registers. */
#include "backends/cuda/product/pipeline.cuh"
#include "backends/cuda/tail.cuh"

namespace iso
{
namespace
{

extern __shared__ __align__(1024) char shared[];

enum { BOXES = 2 };

/* The maps of a job's tail. */
enum { ROWS, COLUMNS, GATE_AND_UP };

/* In cycles, most of what a tile takes. */
enum { STAGGER = 48000 };

using gated = pipeline<ISO_OP_DX_SWIGLU_GRAD, 2, ISO_BLOCK, 4>;
using gated_memory = product_memory<gated, BOXES>;

/* Of two neighbouring columns. */
struct alignas(16) column_pair {
    float inverse[2];
    uint32_t noise[2];
};

/* After a tile's operands, each wave has two more steps, which bring its block of gate and of up in place of
 * B. Once a warp has read its rows of the gate, their place serves the column packs. */
struct packed_block {
    warp_box boxes[2][PRODUCT_WARPS];

    __device__ float *column_sizes(int warp)
    {
        return (float *)&boxes[0][warp];
    }

    __device__ column_pair *columns()
    {
        return (column_pair *)&boxes[1][0];
    }
};

__device__ packed_block &block_of(const gated &p, uint32_t step)
{
    return *(packed_block *)p.stage_of(step).b;
}

__device__ __forceinline__ void load_gate_and_up(gated &p, const work &w)
{
    const int half = p.job.call.in[2].cols / 2, steps = p.has_wave(w, 1) ? 4 : 2;
    const auto col = [&](int step) { return step % 2 * half + p.wave_left(w, step / 2); };
#pragma unroll 1
    for (int step = 0; step < steps; step++, p.turn++)
        load_pack(&block_of(p, p.turn), p.job.tail[GATE_AND_UP], w.top, col(step),
                  p.claim_stage(sizeof(packed_block)));
}

/* One block of results becomes two of gradients, which is all that the registers hold. So the second wave's
 * results wait where those four steps have no A. */
__device__ float4 &waiting_place(const gated &p, int j)
{
    return ((float4 *)p.stages[j / 4].a)[j % 4 * PRODUCT_THREADS + threadIdx.x];
}

/* `d` is the gradients of gate and up. On entry, the first holds that of their SwiGLU. */
__device__ __forceinline__ void slopes(block_patch (&d)[2], const gated &p, const float (&scales)[2][2])
{
#pragma unroll
    for (int first = 0; first < ISO_BLOCK / 8; first += 2) {
        uint32_t pairs[2][4];
#pragma unroll
        for (int part = 0; part < 2; part++)
            load_matrices<false>(
                pairs[part], block_of(p, p.turn + part).boxes[first / 8][p.warp].matrix_row(first % 8 / 2));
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

/* Thread n gets the scale of column n of the tile's 256. */
template <bool X8>
__device__ __forceinline__ float column_scale(const block_patch (&d)[2], packed_block &spare, int warp)
{
#pragma unroll
    for (int part = 0; part < 2; part++)
        sum_warp_columns<2, X8>(spare.column_sizes(warp) + part * ISO_BLOCK, X8 ? 0 : ISO_COLUMN_FLOOR,
                                [&](int h, int i, float chain) {
                                    const float x = d[part][0][i / 2][2 * h + i % 2];
                                    return X8 ? iso_max_abs(x, chain) : fmaf(x, x, chain);
                                });
    wait_at(ALL_PRODUCT_THREADS);
    const float size = join_warps<X8>([&](int n) { return spare.column_sizes(n)[threadIdx.x]; });
    return X8 ? iso_byte_scale(size) : norm_scale(size);
}

/* The dithered integers of one half of a block, from v[0][first] on. inverse(i, pair) is that of v[0][j][i].
 */
template <typename Inverse>
__device__ __forceinline__ integer_box dithered(const block_patch &v, int first, const column_pair *pairs,
                                                const uint32_t (&row_noise)[2], Inverse inverse)
{
    integer_box box;
#pragma unroll
    for (int j = first; j < first + 8; j++) {
        const column_pair pair = pairs[j * QUAD + quad_lane()];
        box.set(j - first, [&](int i) {
            return round_dithered(v[0][j][i], inverse(i, pair), row_noise[i / 2] + pair.noise[i % 2]);
        });
    }
    return box;
}

/* All threads that multiply call this. */
template <bool X8>
__device__ __forceinline__ void send_packs(const product_job &job, block_patch (&d)[2], const work &w,
                                           int warp, uint32_t key, packed_block &spare, outbox<BOXES> &out)
{
    const iso_view &rows = job.call.out[ISO_ROWS], &columns = job.call.out[ISO_COLUMNS];
    const int half = rows.cols / 2, top = w.top + warp * WARP_ROWS,
              row = warp * WARP_ROWS + threadIdx.x % 32 / QUAD;
    const int col = w.left + threadIdx.x / ISO_BLOCK * half + threadIdx.x % ISO_BLOCK;
    row_scale_pair of_rows[2];
    if (!X8)
        of_rows[0] = {d[0]}, of_rows[1] = {d[1]};
    const float scale = column_scale<X8>(d, spare, warp);
    column_pair *pairs = spare.columns();
    pairs[threadIdx.x / 2].inverse[threadIdx.x % 2] = reciprocal(scale);
    pairs[threadIdx.x / 2].noise[threadIdx.x % 2] = iso_column_noise(key, col);
    wait_at(ALL_PRODUCT_THREADS);

    const uint32_t row_noise[] = {iso_row_noise(key, row), iso_row_noise(key, row + 8)};
#pragma unroll
    for (int part = 0; part < 2; part++) {
        /* Two boxes, each of the pack of one map and from one place in the block on. */
        const auto send = [&](int map_a, int first_a, int map_b, int first_b) {
            const auto box = [&](int map, int first) {
                return dithered(d[part], first, pairs + part * 64, row_noise, [&](int i, column_pair pair) {
                    return map == ROWS ? of_rows[part].inverse[i / 2] : pair.inverse[i % 2];
                });
            };
            const integer_box a = box(map_a, first_a), b = box(map_b, first_b);
            const int left = w.left + part * half;
            out.send([&] { a.write(out.boxes[0]), b.write(out.boxes[1]); },
                     [&] {
                         store_pack(job.tail[map_a], top, left + 8 * first_a, &out.boxes[0]);
                         store_pack(job.tail[map_b], top, left + 8 * first_b, &out.boxes[1]);
                     });
        };
        if (X8) {
            send(COLUMNS, 0, COLUMNS, 8);
            rotate_rows(d[part], ISO_BLOCK);
            of_rows[part] = {d[part], X8};
            send(ROWS, 0, ROWS, 8);
        } else {
            send(ROWS, 0, COLUMNS, 0);
            send(ROWS, 8, COLUMNS, 8);
        }
    }
    column_scales(columns, w.top / ISO_BLOCK)[col] = scale;
#pragma unroll
    for (int part = 0; part < 2; part++)
        of_rows[part].store(rows, top, w.left + part * half);
}

/* Takes the two steps of the block `w`, whose dX is d[0]. */
template <bool X8>
__device__ __forceinline__ void finish_block(const gated &p, outbox<BOXES> &out, const work &w,
                                             block_patch (&d)[2], const float (&scales)[2][2], uint32_t key)
{
    const iso_call &call = p.job.call;
    const int half = call.in[2].cols / 2;
    const place at = p.place_of(w, 0);
    slopes(d, p, scales);
    __syncwarp();
#pragma unroll
    for (int part = 0; part < 2; part++) {
        clear_outside(d[part], at);
        if (call.out[0].type)
            store<true>(d[part], {at.row, at.col + part * half, at.rows, 2 * half}, call.out[0].data);
    }
    if (call.out[ISO_ROWS].type)
        send_packs<X8>(p.job, d, w, p.warp, key, block_of(p, p.turn), out);
}

template <bool X8> ISO_PRODUCT_KERNEL void dx_swiglu_grad(const __grid_constant__ product_job job)
{
    auto &memory = *(gated_memory *)shared;
    const iso_call &call = job.call;
    const iso_view &gate_and_up = call.in[2], &rows = call.out[ISO_ROWS];
    gated p(job, memory.stages, memory.state);
    outbox<BOXES> out = memory.outbox_of(p);
    const auto make = [&](work w) {
        const uint32_t tile_key = rows.type ? rows.axis->tiles[w.top / ISO_BLOCK].key : 0;
        float scales[2][2];
        const auto load_scales = [&](int left) {
#pragma unroll
            for (int n = 0; n < 4; n++)
                scales[n / 2][n % 2] =
                    row_scales(gate_and_up, (n / 2 * gate_and_up.cols / 2 + left) /
                                                ISO_BLOCK)[p.place_of(w, 0).row + n % 2 * 8];
        };
        load_scales(w.left);
        block_patch d[2];
        p.multiply(w, d, [] {});
        p.add_twin(w, d);
        bool waits = p.has_wave(w, 1);
        if (waits) {
            wait_at(ALL_PRODUCT_THREADS);
#pragma unroll
            for (int j = 0; j < gated::WIDE; j++)
                waiting_place(p, j) = {d[1][0][j][0], d[1][0][j][1], d[1][0][j][2], d[1][0][j][3]};
        }
#pragma unroll 1
        for (bool more = true; more; more = waits, waits = false, w.left += ISO_BLOCK, p.turn += 2) {
            p.wait_until_full(p.turn), p.wait_until_full(p.turn + 1);
            const float block_scales[2][2] = {{scales[0][0], scales[0][1]}, {scales[1][0], scales[1][1]}};
            if (waits)
                load_scales(w.left + ISO_BLOCK);
            if (w.wanted)
                finish_block<X8>(p, out, w, d, block_scales, iso_site_key(tile_key, call.attrs.dither));
#pragma unroll
            for (int j = 0; j < gated::WIDE; j++) {
                const float4 next = waits ? waiting_place(p, j) : float4{};
                memcpy(d[0][0][j], &next, sizeof next);
            }
            publish_shared();
            p.release(p.turn);
        }
    };
    p.run(make, [&](const work &w) { load_gate_and_up(p, w); });
    wait_for_stores();
}

void launch(launcher &on, const iso_call &call)
{
    product_job job = job_for<gated>(on, call);
    if (call.out[ISO_ROWS].type) {
        job.tail[ROWS] = pack_map(on, call.out[ISO_ROWS], WARP_ROWS);
        job.tail[COLUMNS] = pack_map(on, call.out[ISO_COLUMNS], WARP_ROWS);
    }
    job.tail[GATE_AND_UP] = pack_map(on, call.in[2], ISO_BLOCK, 2);
    job.stagger = STAGGER;
    launch_product(on, call.out[ISO_ROWS].x8 ? dx_swiglu_grad<true> : dx_swiglu_grad<false>,
                   sizeof(gated_memory), job);
}

/* A gradient has both of its packs, dithered, or neither. */
bool accepts(const device &gpu, const iso_call &call)
{
    const bool rows = call.out[ISO_ROWS].type, columns = call.out[ISO_COLUMNS].type;
    return fits_pipeline(gpu, call, ISO_OP_DX_SWIGLU_GRAD) && !call.in[ISO_ADDEND].type && rows == columns &&
           (!rows || call.attrs.dither);
}

const registration fused{{HOPPER, accepts, launch}};

} // namespace
} // namespace iso
