/* A row times a weight. Warps sum blocks on the tensor cores, in any order; a thread for each output then
 * joins them in order. */
#pragma once

#include "backends/cuda/decode/ring.cuh"
#include "backends/cuda/decode/rows.cuh"

namespace iso::decode
{

/* A step is the 32 columns of which each lane of a quad loads 16 bytes. */
constexpr int STEP_COLS = 32, BLOCK_STEPS = ISO_BLOCK / STEP_COLS;
constexpr int WARP_COLS = CHUNK_COLS / TEAM_WARPS, WARP_STEPS = WARP_COLS / STEP_COLS;
static_assert(WARP_COLS == 2 * ISO_BLOCK);

/* Of the sums of a weight row's blocks. The padding spreads rows over the banks. */
ISO_INLINE int sums_stride(const shared_row &x)
{
    return x.blocks + 4;
}

/* A lane's share of x, and of the weights, in two steps. */
struct two_steps {
    uint4 row, a, b;
};

__device__ inline two_steps load_steps(const __half *w, const __half *x, int first, bool exist)
{
    return {*(const uint4 *)(x + first * STEP_COLS),
            exist ? *(const uint4 *)(w + first * STEP_COLS) : uint4{},
            exist ? *(const uint4 *)(w + (first + 1) * STEP_COLS) : uint4{}};
}

/* Sums two blocks of a strip, of which `cols` columns exist. Quad n has row n, and its lane 0 gets the first
 * block's sum and the others the second's. `w` and `x` point to this lane's first values.
 *
 * A lane's 16 bytes of weights are the first operand as they come, so its even words fall in the upper rows
 * and its odd words in the lower. Even and odd columns of the second operand hold x's words to match. Each
 * further pair of columns has room for another x. */
template <bool WHOLE> __device__ float sum_blocks(const __half *w, const __half *x, int cols)
{
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < WARP_STEPS; i += 2) {
        const auto [row, a, b] = load_steps(w, x, i, WHOLE || i * STEP_COLS < cols);
        multiply_16x8x16(sums[i / BLOCK_STEPS], {a.x, a.y, a.z, a.w}, row.x, row.y);
        multiply_16x8x16(sums[i / BLOCK_STEPS], {b.x, b.y, b.z, b.w}, row.z, row.w);
    }
    return threadIdx.x % 4 ? sums[1][0] + sums[1][3] : sums[0][0] + sums[0][3];
}

/* The same of bytes, of which there are four blocks: lane n of a quad gets the sum of block n. */
template <bool WHOLE> __device__ float sum_byte_blocks(const __half *w, const __half *x, int cols)
{
    int own = 0;
#pragma unroll
    for (int i = 0; i < WARP_STEPS; i += 2) {
        const auto [row, a, b] = load_steps(w, x, i, WHOLE || i * STEP_COLS < cols);
        int sums[4] = {};
        multiply_bytes(sums, {a.x, a.y, a.z, a.w}, row.x, row.y);
        multiply_bytes(sums, {b.x, b.y, b.z, b.w}, row.z, row.w);
        own = threadIdx.x % 4 == i / 2 ? sums[0] + sums[3] : own;
    }
    return (float)own;
}

__device__ inline float join_blocks(const float *sums, const shared_row &x)
{
    float sum = 0;
#pragma unroll 2
    for (int first = 0; first < x.blocks; first += CHUNK_BLOCKS)
#pragma unroll
        for (int block = first; block < first + CHUNK_BLOCKS; block += 4) {
            const float4 part = *(const float4 *)(sums + block), scale = *(const float4 *)(x.scales + block);
            sum = fmaf(part.w, scale.w,
                       fmaf(part.z, scale.z, fmaf(part.y, scale.y, fmaf(part.x, scale.x, sum))));
        }
    return sum;
}

__device__ inline shared_row shallow_row(const shallow_product &p)
{
    __shared__ __align__(16) __half integers[MOST_SHALLOW_COLS];
    __shared__ float scales[MOST_SHALLOW_COLS / ISO_BLOCK];
    return {integers, scales, blocks_of(p.x.stored)};
}

/* One output before its scale, once shallow_row holds the pack. */
__device__ inline float sum_shallow(const shallow_product &p, int row)
{
    constexpr int PIECES = STRIDE_STEP / 8;
    const shared_row x = shallow_row(p);
    const uint4 *weights = (const uint4 *)(p.weight + (size_t)row * pack_stride(p.x.stored));
    float sum = 0, parts[2] = {};
    for (int first = 0; first < p.x.stored.cols; first += STRIDE_STEP) {
        uint4 pieces[PIECES];
#pragma unroll
        for (int i = 0; i < PIECES; i++)
            pieces[i] = first + 8 * i < p.x.stored.cols ? __ldcg(weights + first / 8 + i) : uint4{};
        __half2 pairs[STRIDE_STEP / 2];
        memcpy(pairs, pieces, sizeof pairs);
#pragma unroll
        for (int col = 0; col < STRIDE_STEP; col += 2) {
            const float2 a = __half22float2(*(const __half2 *)(x.integers + first + x.place(col))),
                         b = __half22float2(pairs[col / 2]);
            parts[0] = fmaf(a.x, b.x, parts[0]), parts[1] = fmaf(a.y, b.y, parts[1]);
        }
        if (first % ISO_BLOCK || first + STRIDE_STEP >= p.x.stored.cols)
            sum = fmaf(parts[0] + parts[1], x.scales[first / ISO_BLOCK], sum), parts[0] = parts[1] = 0;
    }
    return sum;
}

/* What an output adds of a row that an earlier stage may still be writing. Adding -0 changes no number. */
struct awaited_term {
    const input_row &source;
    int col;
    float value;

    __device__ awaited_term(const input_row &source, int col, bool wanted)
        : source(source), col(col), value(wanted && source.values ? source.peek(col) : -0.0f)
    {
    }

    __device__ float get() const
    {
        return iso_bits(value) == UNWRITTEN ? source.read(col) : value;
    }
};

/* A team's way through the chunks of all products. */
template <typename Ring> struct team {
    Ring weights;
    int strip, chunk; /* its next one; between products, `strip` is 0 and `chunk` may be past the strip */

    __device__ void settle(int chunks)
    {
#pragma unroll
        for (int i = 0; i < TEAMS; i++)
            if (chunk >= chunks)
                chunk -= chunks, strip++;
    }

    /* Fills sums[row][block] for the strips from `first` to `end`. */
    template <bool BYTES>
    __device__ void sum_strips(const dealt_weight w, const shared_row &x, int first, int end)
    {
        const int skipped = warp() % TEAM_WARPS * WARP_COLS, row = lane() / 4, place = lane() % 4;
        const __half *operands = x.integers + skipped + (2 * place + row % 2) * 8;
        float *sums = x.end() + (row - first * STRIP_ROWS) * sums_stride(x) + (skipped / ISO_BLOCK << BYTES) +
                      (BYTES ? place : !!place);
        for (; strip < end; chunk += TEAMS, settle(x.chunks)) {
            const int col = chunk * CHUNK_COLS, cols = w.stride - skipped - col;
            const __half *from = weights.take(w, strip, row, col + skipped + place * 8);
            float &sum = sums[strip * STRIP_ROWS * sums_stride(x) + (chunk * CHUNK_BLOCKS << BYTES)];
            if (cols >= WARP_COLS)
                sum = (BYTES ? sum_byte_blocks<true> : sum_blocks<true>)(from, operands + col, cols);
            else
                sum = (BYTES ? sum_byte_blocks<false> : sum_blocks<false>)(from, operands + col, cols);
            weights.give_back();
        }
    }

    __device__ void run_product(const product_stage &s, char *workspace)
    {
        const dealt_weight w = s.weight;
        const int strips = w.strips(), own_strip = thread() / STRIP_ROWS, own_row = thread() % STRIP_ROWS;
        await_inputs();
        if (!strips)
            return;
        const shared_row x(workspace, s.x.stored.cols, s.x.stored.x8);
        settle(x.chunks);
        for (int first = 0; first < strips; first += s.batch) {
            const int end = min(first + s.batch, strips), row = w.first_row(first + own_strip) + own_row;
            const bool joins = first + own_strip < end, stores = joins && row < s.outputs;
            const bool counts = w.up_rows ? joins : stores, shares = counts && s.share.weight;
            const float scale = joins ? __ldcg(s.scales + row) : 0;
            const float share_scale = shares ? __ldcg(s.share.scales + row) : 0;
            const float bias = counts && s.bias ? __ldcg(s.bias + row) : -0.0f;
            const awaited_term addend(s.addend, row, stores), share_addend(s.share.addend, row, shares);
            if (shares)
                prefetch(s.share.weight + (size_t)row * pack_stride(s.share.x.stored));
            first ? sync_crew() : bring_row(s.x, x);
            x.bytes ? sum_strips<true>(w, x, first, end) : sum_strips<false>(w, x, first, end);
            if (s.share.weight && !first)
                pack_blocks<1>(s.share.x, 0, shallow_row(s.share), nullptr);
            sync_crew();
            float y = joins ? join_blocks(x.end() + thread() * sums_stride(x), x) * scale + bias : 0;
            if (shares)
                y += sum_shallow(s.share, row) * share_scale + share_addend.get();
            if (w.up_rows)
                y = iso_swiglu_value(y, __shfl_down_sync(~0u, y, STRIP_ROWS));
            if (stores)
                publish(s.out + row, y + addend.get());
        }
        chunk += (strip - strips) * x.chunks, strip = 0;
    }
};

} // namespace iso::decode
