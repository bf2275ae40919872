/* Attention, layer by layer, and the copies of its operands. A block takes one run of one head's tokens past
 * runs of the other tokens, and each of its threads 4 x 4 values of their product. */
#include "backends/cuda/kernel.cuh"
#include "ops/attention_operands.h"
#include "ops/attention_stages.h"

namespace iso
{
namespace
{

constexpr int THREADS = 256, SIDE = ISO_RUN, EACH = 4, LANES = 16, KEY_SPAN = 8 * ISO_RUN;

using square = float[SIDE][SIDE + EACH]; /* [summed index][other index] */
using patch = float[EACH][EACH];

#define FOR_PATCH(i, j) \
    _Pragma("unroll") for (int i = 0; i < EACH; i++) _Pragma("unroll") for (int j = 0; j < EACH; j++)

__device__ int own_row(int i)
{
    return threadIdx.x / LANES * EACH + i;
}

__device__ int own_col(int j)
{
    return threadIdx.x % LANES * EACH + j;
}

/* Copies rows x cols values, or their transpose, with zeros around them. */
__device__ void load_square(square to, const float *from, size_t step, int rows, int cols, bool turns)
{
#pragma unroll
    for (int row = threadIdx.x / SIDE, col = threadIdx.x % SIDE, n = 0; n < SIDE * SIDE / THREADS;
         n++, row += THREADS / SIDE)
        (turns ? to[col][row] : to[row][col]) = row < rows && col < cols ? __ldg(from + row * step + col) : 0;
}

__device__ void continue_chains(patch sums, const square a, const square b, int depth)
{
#pragma unroll 8
    for (int k = 0; k < depth; k++) {
        const float4 down = *(const float4 *)&a[k][own_row(0)], across = *(const float4 *)&b[k][own_col(0)];
        FOR_PATCH (i, j)
            sums[i][j] = fmaf((&down.x)[i], (&across.x)[j], sums[i][j]);
    }
}

/* The scores, or the softmax's gradient. */
template <bool GRAD>
__global__ void __launch_bounds__(THREADS) multiply_cells(const __grid_constant__ iso_call call)
{
    __shared__ alignas(16) square a, b;
    __shared__ float deltas[SIDE];
    if (blockIdx.x >= iso_stage_runs(&call, iso_live(&call.out[0])))
        return;
    const iso_heads &h = call.attrs.heads;
    const iso_stage_run run = iso_stage_run_at(&call, blockIdx.x);
    const iso_view &own = call.in[GRAD ? 4 : 0], &other = call.in[GRAD ? 2 : 1];
    const int size = h.head_size, row = iso_first_dots_row(&h, run);
    const iso_dots_row at = iso_dots_row_at(&h, row);
    const float *queries = iso_cell(&own, at.query, at.head, size);
    if (GRAD && threadIdx.x < run.count)
        deltas[threadIdx.x] = iso_softmax_delta(&call, at.query + threadIdx.x, at.head);
    for (int first = blockIdx.y * KEY_SPAN; first < min(h.keys, (blockIdx.y + 1) * KEY_SPAN); first += SIDE) {
        const int count = min(SIDE, h.keys - first);
        const float *keys = iso_cell(&other, at.first_key + first, at.key_head, size);
        patch sums = {}, dots;
        bool seen = !GRAD;
        FOR_PATCH (i, j)
            if (GRAD) {
                const bool inside = own_row(i) < run.count && own_col(j) < count;
                dots[i][j] = inside ? iso_row(&call.in[0], row + own_row(i))[first + own_col(j)] : -INFINITY;
                seen |= dots[i][j] != -INFINITY;
            }
        for (int d = 0; __syncthreads_or(seen) && d < size; d += SIDE) {
            load_square(a, queries + d, own.cols, run.count, size - d, true);
            load_square(b, keys + d, other.cols, count, size - d, true);
            __syncthreads();
            continue_chains(sums, a, b, min(SIDE, size - d));
        }
        FOR_PATCH (i, j)
            if (own_row(i) < run.count && own_col(j) < count) {
                const float scale = __ldg(queries + (size_t)own_row(i) * own.cols + size);
                const float dot = sums[i][j] * __ldg(keys + (size_t)own_col(j) * other.cols + size);
                if (GRAD)
                    iso_write_softmax_grad(&call, row + own_row(i), first + own_col(j), dots[i][j], dot,
                                           scale, deltas[own_row(i)]);
                else
                    iso_row(&call.out[0], row + own_row(i))[first + own_col(j)] =
                        iso_score(&call, dot, scale);
            }
    }
}

struct mix_tiles {
    alignas(16) square weights, cells;
    float peaks[2][SIDE], scales[2][SIDE], inverses[2][SIDE]; /* of the own tokens, and of the channels */
};

/* iso_mix_cells for every own token. With `of_values`, the weights are yet to take the cells' scales. */
__device__ void mix(patch part, mix_tiles &t, const float *cell_scales, size_t step, int count, bool exact,
                    bool of_values, bool repacks)
{
    const int line = threadIdx.x % SIDE, side = threadIdx.x / SIDE;
    __syncthreads();
    for (int j = side; j < count; j += THREADS / SIDE)
        if (repacks)
            t.cells[j][line] *= __ldg(cell_scales + j * step);
        else if (of_values)
            t.weights[j][line] =
                t.weights[j][line] == 0 ? 0 : t.weights[j][line] * __ldg(cell_scales + j * step);
    __syncthreads();
    if (side < 2) {
        float peak = 0;
        for (int j = 0; j < count; j++)
            peak = iso_max_abs((side ? t.cells : t.weights)[j][line], peak);
        const float scale = (side ? repacks : exact) ? iso_peak_scale(peak) : 1;
        t.peaks[side][line] = peak, t.scales[side][line] = scale, t.inverses[side][line] = 1 / scale;
    }
    __syncthreads();
    for (int j = side; exact && j < count; j += THREADS / SIDE) {
        t.weights[j][line] = iso_round(t.weights[j][line], t.inverses[0][line]);
        if (repacks)
            t.cells[j][line] = iso_round(t.cells[j][line], t.inverses[1][line]);
    }
    __syncthreads();
    continue_chains(part, t.weights, t.cells, count);
}

__device__ void write_patch(const iso_call &call, iso_stage_run run, const patch total,
                            const float factors[EACH])
{
    const int size = call.attrs.heads.head_size, channel = blockIdx.y * SIDE;
    FOR_PATCH (i, j)
        if (own_row(i) < run.count && channel + own_col(j) < size)
            iso_row(&call.out[0], run.token + own_row(i))[run.head * size + channel + own_col(j)] =
                fmaf(total[i][j], factors[i], 0);
}

/* This kernel and the next take 64 channels in each block. */
__global__ void __launch_bounds__(THREADS, 2) mix_values(const __grid_constant__ iso_call call)
{
    __shared__ mix_tiles t;
    if (blockIdx.x >= iso_stage_runs(&call, iso_live(&call.out[0])))
        return;
    const iso_heads &h = call.attrs.heads;
    const iso_stage_run run = iso_stage_run_at(&call, blockIdx.x);
    const int size = h.head_size, channel = blockIdx.y * SIDE, row = iso_first_dots_row(&h, run);
    const iso_dots_row at = iso_dots_row_at(&h, row);
    float tops[EACH] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY}, sums[EACH] = {};
    patch o = {};
    for (int first = 0; first < h.keys; first += SIDE) {
        float run_tops[EACH], run_sums[EACH];
        bool seen = false;
        for (int i = 0; i < EACH; i++) {
            const float *partial =
                iso_row(&call.in[0], row + min(own_row(i), run.count - 1)) + h.keys + first / SIDE * 2;
            run_tops[i] = partial[0], run_sums[i] = partial[1], seen |= run_sums[i] != 0;
        }
        if (!__syncthreads_or(seen))
            continue;
        const int count = min(SIDE, h.keys - first);
        const float *values = iso_cell(&call.in[1], at.first_key + first, at.key_head, size);
        load_square(t.weights, iso_row(&call.in[0], row) + first, call.in[0].cols, run.count, count, true);
        load_square(t.cells, values + channel, call.in[1].cols, count, size - channel, false);
        patch part = {};
        mix(part, t, values + size, call.in[1].cols, count, call.attrs.stage.exact, true, false);
        for (int i = 0; i < EACH; i++) {
            if (run_sums[i] == 0)
                continue;
            const float top = iso_max(run_tops[i], tops[i]), before = iso_pow2(tops[i] - top),
                        now = iso_pow2(run_tops[i] - top);
            tops[i] = top, sums[i] = fmaf(run_sums[i], now, sums[i] * before);
            for (int j = 0; j < EACH; j++)
                o[i][j] = fmaf(part[i][j], t.scales[0][own_row(i)] * now, o[i][j] * before);
        }
    }
    for (int i = 0; i < EACH; i++) {
        if (channel + own_col(0) == 0 && own_row(i) < run.count)
            iso_write_notes(&call, row + own_row(i), tops[i], sums[i]);
        sums[i] = 1 / sums[i];
    }
    write_patch(call, run, o, sums);
}

__global__ void __launch_bounds__(THREADS) mix_gradients(const __grid_constant__ iso_call call)
{
    __shared__ mix_tiles t;
    if (blockIdx.x >= iso_stage_runs(&call, iso_live(&call.out[0])))
        return;
    const iso_heads &h = call.attrs.heads;
    const iso_stage_run run = iso_stage_run_at(&call, blockIdx.x);
    const bool by_keys = call.attrs.stage.by_keys, exact = call.attrs.stage.exact;
    const int size = h.head_size, channel = blockIdx.y * SIDE, group = h.heads / h.kv_heads;
    const int members = by_keys ? group : 1, others = by_keys ? h.queries : h.keys;
    patch total = {};
    for (int member = run.head * members; member < (run.head + 1) * members; member++) {
        patch sum = {};
        for (int first = 0; first < others; first += SIDE) {
            const int count = min(SIDE, others - first);
            const float *cells =
                iso_cell(&call.in[1], run.example * others + first, by_keys ? member : member / group, size);
            __syncthreads();
            load_square(t.weights, iso_weights_of(&call, run, member, first), h.keys,
                        by_keys ? count : run.count, by_keys ? run.count : count, !by_keys);
            __syncthreads();
            bool seen = false;
            FOR_PATCH (i, j)
                seen |= t.weights[own_row(i)][own_col(j)] != 0;
            if (!__syncthreads_or(seen))
                continue;
            load_square(t.cells, cells + channel, call.in[1].cols, count, size - channel, false);
            patch part = {};
            mix(part, t, cells + size, call.in[1].cols, count, exact, false,
                exact && !call.attrs.stage.of_values);
            FOR_PATCH (i, j)
                if (t.peaks[0][own_row(i)] != 0)
                    sum[i][j] =
                        fmaf(part[i][j], t.scales[1][own_col(j)] * t.scales[0][own_row(i)], sum[i][j]);
        }
        FOR_PATCH (i, j)
            total[i][j] += sum[i][j];
    }
    const float c = call.attrs.scalar, factors[EACH] = {c, c, c, c};
    write_patch(call, run, total, factors);
}

__device__ float plus(float a, float b)
{
    return a + b;
}

/* In the order of a block sum. */
__device__ __forceinline__ float over_lanes(float x, float join(float, float))
{
    for (int distance : {8, 1, 2, 4})
        x = join(__shfl_xor_sync(0xffffu << (threadIdx.x & LANES), x, distance), x);
    return x;
}

/* Sixteen lanes take a run of a row, one chain each. */
__global__ void __launch_bounds__(THREADS) make_partials(const __grid_constant__ iso_call call)
{
    const int keys = call.attrs.heads.keys, runs = ISO_CEIL_DIV(keys, ISO_RUN), lane = threadIdx.x % LANES;
    const int item = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES, row = item / runs,
              run = item % runs;
    if (row >= iso_live(&call.out[0]))
        return;
    const float factor = iso_dots_factor(&call, row);
    float *partials = iso_row(&call.out[0], row), dots[EACH], most = -INFINITY, sum = 0;
    for (int n = 0, key = run * ISO_RUN + lane; n < EACH; n++, key += LANES)
        dots[n] = key < keys ? iso_row(&call.in[0], row)[key] : -INFINITY, most = iso_max(dots[n], most);
    const float top = iso_run_top(over_lanes(most, iso_max), factor);
    for (int n = 0, key = run * ISO_RUN + lane; n < EACH; n++, key += LANES)
        if (key < keys)
            sum += partials[key] = iso_masked_term(&call, dots[n], factor, top);
    sum = over_lanes(sum, plus);
    if (lane < 2)
        partials[keys + 2 * run + lane] = lane ? sum : top;
    if (lane + run == 0)
        partials[call.out[0].cols - 1] = factor;
}

/* Likewise, for a cell. */
__global__ void __launch_bounds__(THREADS) make_cells(const __grid_constant__ iso_call call)
{
    const int item = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES, lane = threadIdx.x % LANES;
    const int size = call.attrs.heads.head_size, row = item / iso_stage_items(&call),
              index = item % iso_stage_items(&call);
    if (row >= iso_live(&call.out[0]))
        return;
    const int count = min(size, call.in[0].cols - index * size);
    const float *x = iso_row(&call.in[0], row) + index * size;
    float squares = 0, peak = 0;
    for (int block = 0; block < count; block += ISO_BLOCK) {
        float chain = ISO_ROW_FLOOR;
        for (int d = block + lane; d < min(count, block + ISO_BLOCK); d += LANES)
            chain = fmaf(x[d], x[d], chain), peak = iso_max_abs(x[d], peak);
        squares += over_lanes(chain, plus);
    }
    const float scale = iso_cell_scale(&call, squares, over_lanes(peak, iso_max_abs));
    float *cell = iso_cell(&call.out[0], row, index, size);
    for (int d = lane; d <= size; d += LANES)
        cell[d] = d == size ? scale : d < count ? iso_cell_value(&call, x[d], scale) : 0;
}

/* A block takes a row. Heads have even sizes, so it moves pairs. */
__global__ void __launch_bounds__(THREADS / 2) copy_columns(const __grid_constant__ iso_call call)
{
    if (blockIdx.x >= iso_live(&call.out[0]))
        return;
    const iso_row_copy copy = iso_row_copy_at(&call, blockIdx.x);
#pragma unroll 4
    for (int n = threadIdx.x; n < copy.count / 2; n += THREADS / 2)
        ((float2 *)copy.to)[n] = copy.from ? __ldg((const float2 *)copy.from + n) : float2{};
}

bool is_stage(const device &, const iso_call &call)
{
    return call.kind >= ISO_OP_CELLS && call.kind <= ISO_OP_COPY_COLUMNS;
}

void launch_stage(launcher &on, const iso_call &call)
{
    const iso_heads &h = call.attrs.heads;
    const int rows = call.out[0].rows;
    switch (call.kind) {
    case ISO_OP_COPY_COLUMNS:
        return on.launch(copy_columns, rows, THREADS / 2, 0, call);
    case ISO_OP_CELLS:
    case ISO_OP_PARTIAL_SOFTMAX:
        return on.launch(call.kind == ISO_OP_CELLS ? make_cells : make_partials,
                         ISO_CEIL_DIV(rows * iso_stage_items(&call), THREADS / LANES), THREADS, 0, call);
    case ISO_OP_MIX:
    case ISO_OP_MIX_GRAD:
        return on.launch(call.kind == ISO_OP_MIX ? mix_values : mix_gradients,
                         dim3(iso_stage_runs(&call, rows), ISO_CEIL_DIV(h.head_size, SIDE)), THREADS, 0,
                         call);
    default:
        return on.launch(call.kind == ISO_OP_SCORES ? multiply_cells<false> : multiply_cells<true>,
                         dim3(iso_stage_runs(&call, rows), ISO_CEIL_DIV(h.keys, KEY_SPAN)), THREADS, 0, call);
    }
}

const registration kernels[] = {kernel{GENERAL, is_stage, launch_stage}};

} // namespace
} // namespace iso
