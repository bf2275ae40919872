/* A row times a weight. Warps sum blocks on the tensor cores, in any order; a thread for each output then
 * joins them in order. The row is all rows of the first operand, which so has room for eight different ones.
 */
#pragma once

#include "backends/cuda/decode/ring.cuh"
#include "backends/cuda/decode/rows.cuh"

namespace iso::decode
{

/* A step is the 32 columns of which each lane of a quad loads 16 bytes. */
constexpr int STEP_COLS = 32, BLOCK_STEPS = ISO_BLOCK / STEP_COLS;
constexpr int WARP_COLS = CHUNK_COLS / TEAM_WARPS, WARP_STEPS = WARP_COLS / STEP_COLS;

/* The sums of `cols` columns of a tile, block by block. `w` and `x` point to this lane's first values. */
template <bool WHOLE>
__device__ void sum_blocks(const __half *w, const __half *x, int cols, float *sums, int sums_stride)
{
    uint4 weights[WARP_STEPS];
#pragma unroll
    for (int i = 0; i < WARP_STEPS; i++)
        weights[i] = WHOLE || i * STEP_COLS < cols ? *(const uint4 *)(w + i * STEP_COLS) : uint4{};
    /* The operand's upper rows hold two of a lane's four words, and its lower rows the other two. */
    float upper[WARP_COLS / ISO_BLOCK][4] = {}, lower[WARP_COLS / ISO_BLOCK][4] = {};
#pragma unroll
    for (int i = 0; i < WARP_STEPS; i++) {
        const __half *from = x + i / BLOCK_STEPS * shared_row::STRIDE + i % BLOCK_STEPS * STEP_COLS;
        const uint4 row = WHOLE || i * STEP_COLS < cols ? *(const uint4 *)from : uint4{};
        const uint32_t operand[4] = {row.x, row.y, row.z, row.w};
        multiply_16x8x16(upper[i / BLOCK_STEPS], operand, weights[i].x, weights[i].z);
        multiply_16x8x16(lower[i / BLOCK_STEPS], operand, weights[i].y, weights[i].w);
    }
#pragma unroll
    for (int block = 0; block < WARP_COLS / ISO_BLOCK; block++)
        if (lane() < TILE_ROWS / 2 && (WHOLE || block * ISO_BLOCK < cols))
            *(float2 *)(sums + block * sums_stride + 2 * lane()) = {upper[block][0] + lower[block][2],
                                                                    upper[block][1] + lower[block][3]};
}

/* Fills sums[block][side][output] for the tiles from `first` to `end`. */
template <typename Ring>
__device__ void sum_tiles(const product_stage &s, const share &own, int first, int end, const shared_row &x,
                          Ring &weights)
{
    const int stride = pack_stride(s.weight), sides = s.sides, outputs = s.batch * TILE_ROWS;
    const int skipped = warp() % TEAM_WARPS * WARP_COLS, lane_col = skipped + lane() % 4 * 8;
    for (int tile = first; tile < end; tile++)
        for (int side = 0; side < sides; side++)
            for (int col = 0; col < stride; col += CHUNK_COLS, weights.advance()) {
                if (weights.slot % TEAMS != warp() / TEAM_WARPS)
                    continue;
                const int cols = stride - col - skipped, block = (col + skipped) / ISO_BLOCK;
                float *sums = (float *)x.end + (block * sides + side) * outputs + (tile - first) * TILE_ROWS;
                const __half *w = weights.take(pack_row(s.weight, own.first_row(tile, side)) + col) +
                                  lane() / 4 * weights.stride(stride) + lane_col;
                if (cols >= WARP_COLS)
                    sum_blocks<true>(w, x.at(col + lane_col), cols, sums, sides * outputs);
                else if (cols > 0)
                    sum_blocks<false>(w, x.at(col + lane_col), cols, sums, sides * outputs);
                weights.give_back();
            }
}

__device__ inline float join_blocks(const float *sums, int sums_stride, const float *scales, int blocks)
{
    float sum = 0;
#pragma unroll 8
    for (int block = 0; block < blocks; block++)
        sum = fmaf(sums[block * sums_stride], scales[block], sum);
    return sum;
}

template <typename Ring> __device__ void run_product(const product_stage &s, char *workspace, Ring &weights)
{
    const share own(s);
    if (!own.tiles)
        return await_inputs();
    const int blocks = blocks_of(s.weight), outputs = s.batch * TILE_ROWS;
    const shared_row x(workspace, blocks);
    const float *weight_scales = row_scales(s.weight, 0);
    if (thread() < own.tiles * s.sides)
        prefetch(weight_scales + own.first_row(thread() >> (s.sides - 1), thread() & (s.sides - 1)));
    bring_row(s.x, x);
    STAMP(2);
    for (int first = 0; first < own.tiles; first += s.batch) {
        const int end = min(first + s.batch, own.tiles), tile = first + thread() / TILE_ROWS;
        const int row = own.first_row(tile) + thread() % TILE_ROWS;
        const bool joins = tile < end && row < s.outputs, gated = s.sides == 2;
        /* Adding -0 changes no number. */
        const float scale = joins ? weight_scales[row] : 0;
        const float up_scale = joins && gated ? weight_scales[row + own.side_rows] : 0;
        const float bias = joins && s.bias ? s.bias[row] : -0.0f;
        const float addend = joins && s.addend ? s.addend[row] : -0.0f;
        if (first)
            sync_crew();
        sum_tiles(s, own, first, end, x, weights);
        sync_crew();
        STAMP(3);
        if (!joins)
            continue;
        const float *sums = (const float *)x.end + thread();
        float y = join_blocks(sums, s.sides * outputs, x.scales, blocks) * scale + bias;
        if (gated)
            y = iso_swiglu_value(y, join_blocks(sums + outputs, 2 * outputs, x.scales, blocks) * up_scale);
        s.out[row] = y + addend;
    }
}

} // namespace iso::decode
