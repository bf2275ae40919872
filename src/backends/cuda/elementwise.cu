/* The ops in which each result has inputs of its own: a tile of them is computed, and goes to the tail. */
#include "backends/cuda/kernel.cuh"
#include "backends/cuda/tail.cuh"
#include "ops/shaping.h"

namespace iso
{
namespace
{

/* Each of these gives the span of results that belongs in t.half[h]. */
using producer = span<> (*)(const iso_call &call, const tile &t, int h);

__device__ span<> copy(const iso_call &call, const tile &t, int h)
{
    return t.read(call.in[0], h);
}

__device__ span<> gather(const iso_call &call, const tile &t, int h)
{
    const int id = t.count(h) ? ((const int32_t *)call.in[1].data)[t.row(h)] : -1;
    span<> y;
    load_dense(y, call.in[0], max(id, 0), t.first_col, id < 0 ? 0 : t.count(h));
    return y;
}

__device__ span<> map(const iso_call &call, const tile &t, int h)
{
    span<> a = t.read(call.in[0], h);
    const span<> b = call.in[1].type ? t.read(call.in[1], h) : a;
#pragma unroll
    for (int i = 0; i < LANE_VALUES; i++)
        a.v[i] = iso_map_value(call.attrs.function, a.v[i], b.v[i], call.attrs.scalar);
    return a;
}

__device__ span<> swiglu(const iso_call &call, const tile &t, int h)
{
    span<> gate = t.read(call.in[0], h);
    const span<> up = t.read(call.in[0], h, call.in[0].cols / 2);
#pragma unroll
    for (int i = 0; i < LANE_VALUES; i++)
        gate.v[i] = iso_swiglu_value(gate.v[i], up.v[i]);
    return gate;
}

__device__ span<> log_prob_grad(const iso_call &call, const tile &t, int h)
{
    const int row = min(t.row(h), t.live - 1), id = ((const int32_t *)call.in[1].data)[row];
    const iso_slope slope = iso_slope_of(&call, row);
    const float weight = iso_slope_weight(slope, ((const float *)call.in[3].data)[row]);
    span<> x = t.read(call.in[0], h);
    const float factor = weight / slope.softmax.sum;
    if (iso_has_slopes(&call))
#pragma unroll
        for (int i = 0; i < LANE_VALUES; i++)
            x.v[i] = iso_slope_logit(slope, x.v[i]);
#pragma unroll
    for (int i = 0; i < LANE_VALUES; i++)
        x.v[i] = iso_exp2(fmaf(x.v[i], slope.sharpness, -slope.softmax.top)) * factor;
    if ((unsigned)(id - t.first_col) < ISO_BLOCK)
#pragma unroll
        for (int i = 0; i < LANE_VALUES; i++)
            x.v[i] = t.col(i) == id ? x.v[i] - weight : x.v[i];
    return x;
}

template <producer PRODUCE>
__global__ void __launch_bounds__(TILE_THREADS, 2)
    produce_tiles(const __grid_constant__ iso_call call, int ahead)
{
    tile t(result(call));
    if (!t.is_live())
        return;
    t.prefetch(call.in[ISO_ADDEND]);
#pragma unroll
    for (int h = 0; h < 2; h++)
        t.half[h] = PRODUCE(call, t, h);
    if (ahead)
        t.ahead(call.in[0], ahead).prefetch(call.in[0]);
    emit_tail(call, t);
}

/* Neighbouring blocks make a tile of the gate's gradient and the same tile of up's, so that the second finds
 * their inputs in the cache. */
__global__ void __launch_bounds__(TILE_THREADS, 2) swiglu_grad(const __grid_constant__ iso_call call)
{
    const iso_view &x = call.in[0], &dh = call.in[1];
    const bool of_up = blockIdx.x % 2;
    const tile from(dh, blockIdx.y, blockIdx.x / 2);
    tile t(result(call), blockIdx.y, blockIdx.x / 2 + of_up * gridDim.x / 2);
    if (!t.is_live())
        return;
#pragma unroll
    for (int h = 0; h < 2; h++) {
        const auto read = [&](int shift) {
            return x.type == ISO_F32 ? from.read(x, h, shift) : from.read_packed(x, h, shift);
        };
        const span<> gate = read(0), up = read(x.cols / 2), dy = from.read(dh, h);
#pragma unroll
        for (int i = 0; i < LANE_VALUES; i++) {
            float d_gate, d_up;
            iso_swiglu_slopes(gate.v[i], up.v[i], dy.v[i], &d_gate, &d_up);
            t.half[h].v[i] = of_up ? d_up : d_gate;
        }
        if (from.count(h) < ISO_BLOCK)
            t.half[h].clear_from(from.count(h));
    }
    emit_tail(call, t);
}

/* Only a tail that packs columns keeps a block from loading for long enough to need a prefetch. */
template <producer PRODUCE> void launch_tiles(launcher &on, const iso_call &call)
{
    const bool prefetches = call.out[ISO_COLUMNS].type && call.kind != ISO_OP_GATHER;
    on.launch(produce_tiles<PRODUCE>, tile_grid(result(call)), TILE_THREADS, 0, call,
              prefetches ? on.gpu.processors : 0);
}

void launch_swiglu_grad(launcher &on, const iso_call &call)
{
    on.launch(swiglu_grad, tile_grid(result(call)), TILE_THREADS, 0, call);
}

const registration kernels[] = {
    kernel{GENERAL, is_kind<ISO_OP_EMIT>, launch_tiles<copy>},
    kernel{GENERAL, is_kind<ISO_OP_GATHER>, launch_tiles<gather>},
    kernel{GENERAL, is_kind<ISO_OP_MAP>, launch_tiles<map>},
    kernel{GENERAL, is_kind<ISO_OP_SWIGLU>, launch_tiles<swiglu>},
    kernel{GENERAL, is_kind<ISO_OP_SWIGLU_GRAD>, launch_swiglu_grad},
    kernel{GENERAL, is_kind<ISO_OP_LOG_PROB_GRAD>, launch_tiles<log_prob_grad>},
};

} // namespace
} // namespace iso
