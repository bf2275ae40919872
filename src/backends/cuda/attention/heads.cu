/* What happens to each head between the projection and attention: rotation, packing and caching.
 * SIZE is the head size, or 0 for any. */
#include "backends/cuda/attention/turn.cuh"
#include "backends/cuda/cache_layout.cuh"
#include "backends/cuda/kernel.cuh"
#include "backends/cuda/tail.cuh"
#include "ops/attention_operands.h"

namespace iso
{
namespace
{

constexpr int THREADS = 256;

/* Rotates `count` values of `row`, from column `first` on, which with a SIZE starts a head. */
template <int SIZE> __device__ void rotate(span<> &s, const iso_call &call, int row, int first, int count)
{
    const iso_heads &h = call.attrs.heads;
    count = min(count, (h.heads + h.kv_heads) * h.head_size - first);
    if (count <= 0)
        return;
    const float *turn = iso_row(&call.in[2], ((const int32_t *)call.in[1].data)[row]);
    const float sign = call.attrs.inverse ? -1 : 1;
    if constexpr (SIZE) {
        constexpr int HALF = SIZE / 2 / QUAD; /* a lane holds both channels of each pair */
        span<> table;
        table.load((const float *)__builtin_assume_aligned(turn, 16), SIZE);
#pragma unroll
        for (int head = 0; head < ISO_BLOCK / SIZE; head++) {
            if (head * SIZE >= count)
                break;
#pragma unroll
            for (int i = 0; i < HALF; i++) {
                float *pair = s.v + head * 2 * HALF + i;
                turn_pair(pair[0], pair[HALF], table.v[i], table.v[HALF + i] * sign);
            }
        }
    } else {
        const int half = h.head_size / 2;
#pragma unroll
        for (int i = 0; i < LANE_VALUES; i++) {
            const int col = first + s.col(i), pair = col % half;
            const bool low = col / half % 2 == 0;
            if (s.col(i) < count)
                s.v[i] = turned(s.v[i], iso_row(&call.in[0], row)[low ? col + half : col - half], turn[pair],
                                turn[half + pair] * (low ? -sign : sign));
        }
    }
}

template <int SIZE>
__global__ void __launch_bounds__(TILE_THREADS, 2) rope(const __grid_constant__ iso_call call)
{
    tile t(result(call));
    if (!t.is_live())
        return;
    t.load(call.in[0]);
#pragma unroll
    for (int h = 0; h < 2; h++)
        rotate<SIZE>(t.half[h], call, t.row(h), t.first_col, min(t.count(h), ISO_BLOCK));
    emit_tail(call, t);
}

/* A quad takes one head of one row, and a warp takes that head of eight rows. */
template <int SIZE>
__global__ void __launch_bounds__(THREADS) pack_heads(const __grid_constant__ iso_call call)
{
    constexpr int SPANS = SIZE ? 1 : ISO_MAX_HEAD / ISO_BLOCK, RUN = SIZE ? 4 : 2;
    const iso_heads &h = call.attrs.heads;
    const iso_view &pack = call.out[0];
    const int size = SIZE ? SIZE : h.head_size, heads = h.heads + 2 * h.kv_heads;
    const unsigned warp = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
    const int head = warp % heads, first_row = warp / heads * 8, live = iso_live(&pack);
    if (first_row >= live)
        return;
    const int row = min(first_row + (int)threadIdx.x % 32 / QUAD, live - 1);

    span<> x[SPANS];
    float squares = 0, peak = 0;
#pragma unroll
    for (int n = 0; n < SPANS && n * ISO_BLOCK < size; n++) {
        const int first = head * size + n * ISO_BLOCK, count = min(size - n * ISO_BLOCK, ISO_BLOCK);
        int own_col = first;
        const iso_view *source = iso_head_source(&call, &own_col);
        const float *from = iso_row(source, row) + own_col;
        x[n].load((const float *)__builtin_assume_aligned(from, sizeof(float) * RUN), count);
        if (call.kind == ISO_OP_ROPE_PACK_HEADS)
            rotate<SIZE>(x[n], call, row, first, count);
        squares += x[n].squares();
#pragma unroll
        for (const float value : x[n].v)
            peak = iso_max_abs(value, peak);
    }
    peak = iso_max_abs(quad_partner(peak, 1), peak);
    peak = iso_max_abs(quad_partner(peak, 2), peak);
    const float scale =
        head < h.heads + h.kv_heads ? iso_norm_scale(squares) : iso_value_scale(squares, peak);
    if (quad_lane() == 0)
        row_scales(pack, head)[row] = scale;

    /* A masked token's weight is zero, so it must hold finite numbers even under a NaN scale. */
    const float inverse = 1 / scale;
#pragma unroll
    for (int n = 0; n < SPANS; n++)
#pragma unroll
        for (int i = 0; i < (SIZE ? SIZE / QUAD : LANE_VALUES); i += RUN) {
            const auto rounded = [&](int k) {
                return scale != scale ? 0 : iso_round(x[n].v[i + k], inverse);
            };
            vector<__half2, RUN / 2> run;
#pragma unroll
            for (int k = 0; k < RUN; k += 2)
                run.at[k / 2] = __floats2half2_rn(rounded(k), rounded(k + 1));
            const int channel = n * ISO_BLOCK + span<>::col(i);
            if (channel < size)
                *(decltype(run) *)(pack_row(pack, row) + head * size + channel) = run;
        }
}

/* A block takes one head of one run at a time, and copies it in words. */
template <typename Word>
__global__ void __launch_bounds__(THREADS) cache_store(const __grid_constant__ iso_call call)
{
    const iso_view &qkv = call.in[0], &cache = call.out[0];
    const bool packed = iso_is_packed(qkv.type);
    const int size = call.attrs.heads.head_size, heads = cache.cols / size, skipped = call.attrs.heads.heads;
    const int words = size * iso_value_bytes(qkv.type) / sizeof(Word);
    for (int item = blockIdx.x; item < iso_live(&call.in[1]) * heads; item += gridDim.x) {
        const iso_run run = ((const iso_run *)call.in[1].data)[item / heads];
        if (!run.length)
            continue;
        const int head = item % heads, col = (skipped + head) * size;
        const int page = ((const int32_t *)call.in[2].data)[run.pages + run.position / ISO_RUN];
        const int first = page * ISO_RUN + run.position % ISO_RUN;
        if (packed && threadIdx.x < run.count)
            cache_scales(cache, head)[first + threadIdx.x] =
                row_scales(qkv, skipped + head)[run.row + threadIdx.x];
        for (int n = threadIdx.x; n < run.count * words; n += THREADS) {
            const int i = n / words;
            const Word *from = packed ? (Word *)(pack_row(qkv, run.row + i) + col)
                                      : (Word *)(iso_row(&qkv, run.row + i) + col);
            Word *to = packed ? (Word *)cache_row(cache, head, first + i)
                              : (Word *)(iso_row(&cache, first + i) + head * size);
            to[n % words] = from[n % words];
        }
    }
}

const registration rope_kernel{{
    GENERAL,
    [](const device &, const iso_call &call) { return call.kind == ISO_OP_ROPE; },
    [](launcher &on, const iso_call &call) {
        const int size = call.attrs.heads.head_size;
        const auto function = size == 64 ? rope<64> : size == 128 ? rope<128> : rope<0>;
        on.launch(function, tile_grid(result(call)), TILE_THREADS, 0, call);
    },
}};

const registration pack_heads_kernel{{
    GENERAL,
    [](const device &, const iso_call &call) {
        return (call.kind == ISO_OP_PACK_HEADS || call.kind == ISO_OP_ROPE_PACK_HEADS) &&
               !iso_has_tail(&call);
    },
    [](launcher &on, const iso_call &call) {
        const int size = call.attrs.heads.head_size;
        const auto function = size == 64 ? pack_heads<64> : size == 128 ? pack_heads<128> : pack_heads<0>;
        const int warps = ISO_CEIL_DIV(call.out[0].rows, 8) * (call.out[0].cols / size);
        on.launch(function, ISO_CEIL_DIV(warps, THREADS / 32), THREADS, 0, call);
    },
}};

const registration cache_store_kernel{{
    GENERAL,
    [](const device &, const iso_call &call) { return call.kind == ISO_OP_CACHE_STORE; },
    [](launcher &on, const iso_call &call) {
        const iso_heads &h = call.attrs.heads;
        const int blocks = ISO_MIN(call.in[1].rows * 2 * h.kv_heads, on.gpu.processors * 8);
        on.launch(h.head_size % 8 ? cache_store<uint32_t> : cache_store<uint4>, blocks, THREADS, 0, call);
    },
}};

} // namespace
} // namespace iso
