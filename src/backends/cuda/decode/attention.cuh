/* Attention of one token, in two stages. First each warp takes a run of keys, with the query heads that share
 * them as the rows of its products. Then the runs join in order. */
#pragma once

#include "backends/cuda/cache_layout.cuh"
#include "backends/cuda/decode/stage.cuh"
#include "backends/cuda/mma.cuh"
#include "backends/cuda/span.cuh"

namespace iso::decode
{

/* Query heads that a warp takes at once, and channels that it mixes at once. */
constexpr int QUERIES = 8, SLAB = 64;

/* The keys that the token sees. */
struct seen_keys {
    int first, last;     /* positions */
    int first_run, runs; /* none for padding */
    const int32_t *pages;

    __device__ explicit seen_keys(const attention_stage &s)
    {
        const iso_run run = *(const iso_run *)s.runs.data;
        first = iso_first_key(&s.heads, run.position), last = run.position;
        first_run = first / ISO_RUN;
        runs = iso_live(&s.runs) && run.length ? last / ISO_RUN + 1 - first_run : 0;
        pages = s.pages + run.pages + first_run;
    }
};

/* A block's task: some query heads of one key head, and every `step`th run from `first_run` on. */
struct task {
    int kv_head, first_head, heads, first_run, step;
    bool exists;

    __device__ task(const iso_heads &h, const seen_keys &keys, int index)
    {
        const int group = h.heads / h.kv_heads, parties = h.kv_heads * ISO_CEIL_DIV(group, QUERIES);
        const int party = index % parties, skipped = party / h.kv_heads * QUERIES;
        kv_head = party % h.kv_heads;
        first_head = kv_head * group + skipped, heads = min(QUERIES, group - skipped);
        first_run = index / parties, step = max(1, (int)gridDim.x / parties);
        exists = first_run < min(step, keys.runs);
    }
};

template <int SIZE> struct query_pack {
    __half integers[QUERIES][SIZE + 32];
    float scales[QUERIES];
};

template <int SIZE> __device__ void prefetch_run(const attention_stage &s, int kv_head, int first_row)
{
    for (const int head : {kv_head, s.heads.kv_heads + kv_head}) {
        for (int at = lane() * 64; at < ISO_RUN * SIZE; at += WARP * 64)
            prefetch(cache_row(s.cache, head, first_row) + at);
        if (lane() < ISO_RUN / WARP)
            prefetch(cache_scales(s.cache, head) + first_row + lane() * WARP);
    }
}

/* Half a warp takes each query head, and two more the key and the value, which go to `new_row` of the cache
 * unless that is negative. Blocks that share the row all write the same numbers. */
template <int SIZE>
__device__ void pack_heads(const attention_stage &s, const task &t, const chain<SIZE / CHAINS> &turn,
                           int new_row, query_pack<SIZE> &queries)
{
    constexpr int VALUES = SIZE / CHAINS, HALF = VALUES / 2;
    if (warp() > QUERIES / 2)
        return;
    const bool query = half_warp()<QUERIES, value = half_warp()> QUERIES;
    const int cache_head = t.kv_head + (value ? s.heads.kv_heads : 0);
    const int head = query ? t.first_head + min(half_warp(), t.heads - 1) : s.heads.heads + cache_head;
    chain<VALUES> x;
    x.load(s.qkv + head * SIZE);
    if (s.norm_weight) {
        chain<VALUES> weight;
        weight.load(s.norm_weight + (query ? 0 : SIZE));
        const float inverse = iso_inverse_rms(x.squares(), SIZE, s.epsilon);
#pragma unroll
        for (int i = 0; i < VALUES; i++)
            x.v[i] = value ? x.v[i] : x.v[i] * inverse * weight.v[i];
    }
    float peak = 0;
#pragma unroll
    for (int i = 0; i < HALF; i++) {
        const float a = x.v[i], b = x.v[HALF + i], cosine = turn.v[i], sine = turn.v[HALF + i];
        peak = iso_max_abs(a, iso_max_abs(b, peak));
        x.v[i] = value ? a : fmaf(a, cosine, -(b * sine));
        x.v[HALF + i] = value ? b : fmaf(b, cosine, a * sine);
    }
    peak = peak_in<CHAINS>(peak);
    const float squares = x.squares(),
                scale = value ? iso_value_scale(squares, peak) : iso_norm_scale(squares);
    if (query || new_row >= 0) {
        x.pack(query ? queries.integers[half_warp()] : cache_row(s.cache, cache_head, new_row), scale);
        *(query ? queries.scales + half_warp() : cache_scales(s.cache, cache_head) + new_row) = scale;
    }
}

template <int SIZE>
__device__ void copy_queries(const attention_stage &s, const task &t, query_pack<SIZE> &queries)
{
    const int head = t.first_head + min(warp(), t.heads - 1);
    for (int i = lane(); i < SIZE; i += WARP)
        queries.integers[warp()][i] = pack_row(s.pack, 0)[head * SIZE + i];
    queries.scales[warp()] = *row_scales(s.pack, head);
}

/* A quad holds one query's number for each key of a run, as the tensor cores give them. */
constexpr int LANE_KEYS = ISO_RUN / QUAD;
using key_numbers = float[LANE_KEYS];

__device__ inline int key_of(int i)
{
    return span<2>::col(i);
}

__device__ inline void load_scales(key_numbers &scales, const float *from)
{
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i += 2) {
        const float2 pair = __ldcg((const float2 *)(from + key_of(i)));
        scales[i] = pair.x, scales[i + 1] = pair.y;
    }
}

template <int SIZE>
__device__ void dot_keys(key_numbers &dots, const query_pack<SIZE> &queries, const __half *keys)
{
    float sums[ISO_RUN / 8][4] = {};
#pragma unroll 2
    for (int col = quad_lane() * 8; col < SIZE + quad_lane() * 8; col += 32) {
        const uint4 q = *(const uint4 *)&queries.integers[lane() / QUAD][col];
#pragma unroll
        for (int n = 0; n < ISO_RUN / 8; n++) {
            const uint4 k = __ldcg((const uint4 *)(keys + (8 * n + lane() / QUAD) * SIZE + col));
            multiply_16x8x16(sums[n], {q.x, 0, q.y, 0}, k.x, k.y);
            multiply_16x8x16(sums[n], {q.z, 0, q.w, 0}, k.z, k.w);
        }
    }
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++)
        dots[i] = sums[i / 2][i % 2];
}

/* 64 channels of a run's values. A lane has eight channels of each of its keys. */
template <int SIZE> struct value_slab {
    uint4 of_key[LANE_KEYS];

    __device__ void load(const __half *values, int first, int end)
    {
#pragma unroll
        for (int i = 0; i < LANE_KEYS; i++)
            of_key[i] = key_of(i) >= first && key_of(i) < end
                            ? __ldcg((const uint4 *)(values + key_of(i) * SIZE + lane() / QUAD * 8))
                            : uint4{};
    }

    /* Product n takes channel n of each lane's eight, so a lane ends up with 16 adjacent channels. */
    __device__ void mix(const uint32_t (&weights)[LANE_KEYS / 2], float *to) const
    {
        float sums[8][4] = {};
#pragma unroll
        for (int i = 0; i < LANE_KEYS; i += 4)
#pragma unroll
            for (int n = 0; n < 8; n++)
                multiply_16x8x16(sums[n], {weights[i / 2], 0, weights[i / 2 + 1], 0}, pair(i, n),
                                 pair(i + 2, n));
#pragma unroll
        for (int i = 0; i < 16; i += 4)
            if (const int n = i % 8, side = i / 8; to)
                *(float4 *)(to + 16 * quad_lane() + i) = {sums[n][side], sums[n + 1][side], sums[n + 2][side],
                                                          sums[n + 3][side]};
    }

    __device__ uint32_t pair(int i, int channel) const
    {
        const auto word = [&](const uint4 &v) {
            return channel < 4 ? channel < 2 ? v.x : v.y : channel < 6 ? v.z : v.w;
        };
        return __byte_perm(word(of_key[i]), word(of_key[i + 1]), channel % 2 ? 0x7632 : 0x5410);
    }
};

template <int SIZE>
__device__ void attend_run(const attention_stage &s, const seen_keys &keys, const task &t, int run,
                           int first_row, const query_pack<SIZE> &queries)
{
    const int query = lane() / QUAD, value_head = s.heads.kv_heads + t.kv_head;
    const int start = (keys.first_run + run) * ISO_RUN, first = keys.first - start,
              end = keys.last + 1 - start;
    const auto seen = [&](int i) { return key_of(i) >= first && key_of(i) < end; };
    const __half *values = cache_row(s.cache, value_head, first_row);
    key_numbers u, scales;
    load_scales(scales, cache_scales(s.cache, t.kv_head) + first_row);
    dot_keys(u, queries, cache_row(s.cache, t.kv_head, first_row));
    float most = -INFINITY;
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++) {
        u[i] *= scales[i];
        most = seen(i) ? iso_max(u[i], most) : most;
    }
    value_slab<SIZE> slab;
    load_scales(scales, cache_scales(s.cache, value_head) + first_row);
    slab.load(values, first, end);

    const float query_scale = queries.scales[query] * s.score_scale;
    const float top = ceilf(largest_in<QUAD>(most) * query_scale);
    float chains[4] = {}, peak = 0;
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i++) {
        const float term = iso_exp2_coarse(fmaf(u[i], query_scale, -top));
        chains[i % 4] += seen(i) ? term : 0;
        u[i] = seen(i) ? term * scales[i] : 0;
        peak = iso_max_abs(u[i], peak);
    }
    const run_summary summary = {top, span<2>::join_chains(chains), iso_peak_scale(peak_in<QUAD>(peak))};
    const float inverse = 1 / summary.scale;
    uint32_t weights[LANE_KEYS / 2];
#pragma unroll
    for (int i = 0; i < LANE_KEYS; i += 2) {
        const __half2 pair = __floats2half2_rn(iso_round(u[i], inverse), iso_round(u[i + 1], inverse));
        memcpy(&weights[i / 2], &pair, sizeof pair);
    }

    const size_t place = (size_t)(t.first_head + query) * s.most_runs + run;
    if (query < t.heads && quad_lane() == 0)
        s.summaries[place] = summary;
#pragma unroll
    for (int col = 0; col < SIZE; col += SLAB) {
        if (col)
            slab.load(values + col, first, end);
        slab.mix(weights, query < t.heads ? s.mixes + place * SIZE + col : nullptr);
    }
}

template <int SIZE> __device__ void run_attend(const attention_stage &s, char *workspace)
{
    query_pack<SIZE> &queries = *(query_pack<SIZE> *)workspace;
    const seen_keys keys(s);
    task t(s.heads, keys, blockIdx.x);
    if (!t.exists)
        return await_inputs();
    const auto start_run = [&](int run) {
        const int first_row = run < keys.runs ? keys.pages[run] * ISO_RUN : -1;
        if (first_row >= 0)
            prefetch_run<SIZE>(s, t.kv_head, first_row);
        return first_row;
    };
    const int new_row = keys.pages[keys.runs - 1] * ISO_RUN + keys.last % ISO_RUN;
    for (int index = blockIdx.x; t.exists; t = task(s.heads, keys, index += gridDim.x)) {
        chain<SIZE / CHAINS> turn = {};
        if (s.qkv)
            turn.load(s.turns + (size_t)*s.position * SIZE);
        int run = t.first_run + warp() * t.step, first_row = start_run(run);
        const bool has_last = (keys.runs - 1) % t.step == t.first_run;
        index == blockIdx.x ? await_inputs() : sync_crew();
        if (s.qkv)
            pack_heads(s, t, turn, has_last ? new_row : -1, queries);
        else
            copy_queries(s, t, queries);
        sync_crew();
        STAMP(2);
        for (; first_row >= 0; run += CREW_WARPS * t.step) {
            const int next_row = start_run(run + CREW_WARPS * t.step);
            attend_run(s, keys, t, run, first_row, queries);
            first_row = next_row;
        }
    }
}

struct join_workspace {
    struct alignas(16) {
        float before, now, sum, scale;
    } factors[WARP];
    float o[WARP];
    iso_softmax softmax;
};

/* Joins 32 channels of a head. Each warp loads 32 runs at once, and the warps then take turns. */
__device__ inline void join_channels(const attention_stage &s, int runs, int head, int channel,
                                     join_workspace &w)
{
    const int size = s.heads.head_size;
    const size_t place = (size_t)head * s.most_runs;
    float o = 0;
    iso_softmax softmax = {0, 1};
    for (int base = 0; base < runs; base += CREW) {
        const int first = base + warp() * WARP, count = runs - first;
        float mixes[WARP];
#pragma unroll
        for (int i = 0; i < WARP; i++)
            mixes[i] = i < count ? __ldcg(s.mixes + (place + first + i) * size + channel) : 0;
        const run_summary run = lane() < count ? s.summaries[place + first + lane()] : run_summary{-INFINITY};
        const float top = scan_warp(run.top, [](float a, float b) { return iso_max(a, b); });
        for (int turn = base; turn < min(runs, base + CREW); turn += WARP) {
            if (turn == first) {
                o = first ? w.o[lane()] : 0;
                softmax = first ? w.softmax : iso_softmax{-INFINITY, 0};
                const float joined = iso_max(top, softmax.top), earlier = __shfl_up_sync(~0u, joined, 1);
                const float now = iso_pow2(run.top - joined);
                w.factors[lane()] = {iso_pow2((lane() ? earlier : softmax.top) - joined), now, run.sum,
                                     run.scale * now};
                softmax.top = __shfl_sync(~0u, joined, WARP - 1);
                __syncwarp();
                /* A run past the end has the factors 1 and 0. */
#pragma unroll
                for (int i = 0; i < WARP; i++) {
                    if (i % 8 == 0 && i >= count)
                        break;
                    const auto f = w.factors[i];
                    softmax.sum = fmaf(f.sum, f.now, softmax.sum * f.before);
                    o = fmaf(mixes[i], f.scale, o * f.before);
                }
                w.o[lane()] = o, w.softmax = softmax;
            }
            sync_crew();
        }
    }
    if (warp() != max(runs - 1, 0) % CREW / WARP)
        return;
    s.out[head * size + channel] = fmaf(o, 1 / softmax.sum, 0);
    if (channel == 0)
        s.log_sums[head] = softmax.top + iso_log2(softmax.sum);
}

__device__ inline void run_join(const attention_stage &s, char *workspace)
{
    const seen_keys keys(s);
    const int size = s.heads.head_size;
    await_inputs();
    for (int col = blockIdx.x * WARP; col < s.heads.heads * size; col += gridDim.x * WARP)
        join_channels(s, keys.runs, col / size, col % size + lane(), *(join_workspace *)workspace);
}

} // namespace iso::decode
