/* From the gradient of rotated heads of 128, back through RoPE and their norm, to its packs: in one pass over
 * memory, with a head in each tile. */
#include "backends/cuda/attention/turn.cuh"
#include "backends/cuda/kernel.cuh"
#include "backends/cuda/tail.cuh"

namespace iso
{
namespace
{

enum { QKV, WEIGHT, INVERSE, DY, POSITIONS, TABLE };

/* The normalized values stay in shared memory, so that two blocks fit on a processor and one loads while the
 * other computes. Turing has too little of that. */
extern __shared__ vector<float, 4> normed_runs[][TILE_THREADS];
constexpr size_t NORMED_BYTES = sizeof(float) * ISO_BLOCK * ISO_BLOCK;

/* What belongs with half[h].v[i] of the tile. */
__device__ float normed(int h, int i)
{
    const vector<float, 4> run = normed_runs[(h * LANE_VALUES + i) / 4][threadIdx.x];
    return run.at[i % 4];
}

__device__ void normalize(const tile &t, const iso_view &x, const float (&inverse)[2])
{
    const span<> halves[] = {t.read(x, 0), t.read(x, 1)};
#pragma unroll
    for (int n = 0; n < 2 * LANE_VALUES; n += 4) {
        const float *v = halves[n / LANE_VALUES].v + n % LANE_VALUES, r = inverse[n / LANE_VALUES];
        normed_runs[n / 4][threadIdx.x] = {v[0] * r, v[1] * r, v[2] * r, v[3] * r};
    }
}

/* A lane holds both channels of each pair. */
__device__ void turn_back(const iso_call &call, tile &dy, int h)
{
    constexpr int HALF = LANE_VALUES / 2;
    const int position = ((const int32_t *)call.in[POSITIONS].data)[min(dy.row(h), dy.live - 1)];
    span<> table;
    table.load((const float *)__builtin_assume_aligned(iso_row(&call.in[TABLE], position), 16), ISO_BLOCK);
#pragma unroll
    for (int i = 0; i < HALF && dy.count(h); i++)
        turn_pair(dy.half[h].v[i], dy.half[h].v[HALF + i], table.v[i], -table.v[HALF + i]);
}

/* Makes `t` the gradient of a query or key head. Each __syncwarp keeps the compiler from reading so far ahead
 * that it runs out of registers. */
__device__ void pass_norm(const iso_call &call, tile &t, bool is_key)
{
    __shared__ __align__(16) float weights[ISO_BLOCK];
    t.prefetch(call.in[DY]);
    if (threadIdx.x < ISO_BLOCK)
        weights[threadIdx.x] = iso_row(&call.in[WEIGHT], 0)[is_key * ISO_BLOCK + threadIdx.x];
    const auto inverse_of = [&](int h) {
        return t.count(h) ? iso_row(&call.in[INVERSE], t.row(h))[blockIdx.x] : 0;
    };
    const float inverse[] = {inverse_of(0), inverse_of(1)};
    normalize(t, call.in[QKV], inverse);
    __syncthreads();
    t.load(call.in[DY]);
    turn_back(call, t, 0);
    __syncwarp();
    turn_back(call, t, 1);
    __syncwarp();
    const float of_weight = sum_columns<4>(
        0, [&](int h, int i, float chain) { return fmaf(t.half[h].v[i], normed(h, i), chain); });
    t.store_columns(call.out[1], of_weight);
#pragma unroll
    for (int h = 0; h < 2; h++) {
        float(&v)[LANE_VALUES] = t.half[h].v;
#pragma unroll
        for (int i = 0; i < LANE_VALUES; i++)
            v[i] *= of_column(weights, i);
        __syncwarp();
        const float sum = span<>::sum(0, [&](int i, float chain) { return fmaf(v[i], normed(h, i), chain); });
        const float mean = sum * (1 / (float)ISO_BLOCK);
#pragma unroll
        for (int i = 0; i < LANE_VALUES; i++)
            v[i] = fmaf(normed(h, i), -mean, v[i]) * inverse[h];
        __syncwarp();
    }
    __syncthreads();
}

__global__ void __launch_bounds__(TILE_THREADS, 2) normed_heads_grad(const __grid_constant__ iso_call call)
{
    const int head = blockIdx.x, queries = call.attrs.heads.heads,
              first_value = queries + call.attrs.heads.kv_heads;
    tile t(call.in[QKV]);
    if (!t.is_live())
        return;
    if (head < first_value)
        pass_norm(call, t, head >= queries);
    else
        t.load(call.in[DY]);
    emit_tail(call, t);
}

bool accepts(const device &gpu, const iso_call &call)
{
    return call.kind == ISO_OP_ROPE_HEAD_NORM_GRAD && call.attrs.heads.head_size == ISO_BLOCK &&
           call.attrs.inverse && gpu.capability >= 80;
}

void launch(launcher &on, const iso_call &call)
{
    on.launch(normed_heads_grad, tile_grid(call.in[QKV]), TILE_THREADS, NORMED_BYTES, call);
}

const registration fused{{GENERAL, accepts, launch}};

} // namespace
} // namespace iso
