/* The first stage of one token's attention. A block takes query heads that share their keys, as the rows of
 * its products, and each squad of its warps takes a run of keys at a time. join.cuh then joins the runs. */
#pragma once

#include "backends/cuda/cache_layout.cuh"
#include "backends/cuda/decode/head.cuh"
#include "backends/cuda/decode/stage.cuh"
#include "backends/cuda/mma.cuh"

namespace iso::decode
{

/* A squad has a warp for each 32 channels. */
constexpr int MOST_SQUADS = CREW / 64;
constexpr int NEW_KEY = QUERIES, NEW_VALUE = QUERIES + 1; /* where the token's own follow its queries */

/* A block's task: some query heads of one key head, and every `step`th run of the keys that the token sees.
 * Finding it takes two loads in a row and several divisions, so it is kept from one attention to the next. */
struct task {
    int first_key, position, turn;
    int skipped, runs; /* runs before the first seen one, and seen ones: none for padding */
    int kv_head, first_head, heads, first_run, step;
    const int32_t *pages;
    int first_pages[MOST_SQUADS];

    __device__ void find(const attention_stage &s, int index)
    {
        const iso_heads &h = s.heads;
        const iso_run run = *(const iso_run *)s.runs.data;
        first_key = iso_first_key(&h, run.position), position = run.position,
        turn = s.qkv.values ? *s.position : 0;
        skipped = first_key / ISO_RUN;
        runs = iso_live(&s.runs) && run.length ? position / ISO_RUN + 1 - skipped : 0;
        pages = s.pages + run.pages + skipped;
        const int group = h.heads / h.kv_heads, parties = h.kv_heads * ISO_CEIL_DIV(group, QUERIES);
        const int party = index % parties, earlier = party / h.kv_heads * QUERIES;
        kv_head = party % h.kv_heads;
        first_head = kv_head * group + earlier, heads = min(QUERIES, group - earlier);
        step = max(1, (int)gridDim.x / parties);
        first_run = index < parties * step ? index / parties : runs;
#pragma unroll
        for (int squad = 0; squad < MOST_SQUADS; squad++)
            first_pages[squad] = page(first_run + squad * step);
    }

    __device__ int page(int run) const
    {
        return run < runs ? pages[run] : -1;
    }
};

/* A squad asks the L2 cache for the keys and values of a page: a line for each thread and head. */
__device__ inline void prefetch_page(const attention_stage &s, const iso_view &cache, const task &t, int page)
{
    const int line = thread() & (room_for(cache.head_size) - 1);
    for (const int head : {t.kv_head, s.heads.kv_heads + t.kv_head}) {
        if (line < cache.head_size)
            prefetch(cache_row(cache, head, page * ISO_RUN) + line * 64);
        if (line < ISO_RUN / WARP)
            prefetch(cache_scales(cache, head) + page * ISO_RUN + line * WARP);
    }
}

/* Between attentions the memory bus has time to spare. */
__device__ inline void prefetch_next_attention(const attention_stage &s, const task &t)
{
    iso_view cache = s.cache;
    const int page = t.first_pages[cache.head_size == 64 ? thread() / 64 : thread() / 128];
    if ((cache.data = s.next_cache) && page >= 0)
        prefetch_page(s, cache, t, page);
}

/* Rows are padded to spread them over the banks. */
template <int SIZE> struct attention_workspace {
    __half heads[QUERIES + 2][room_for(SIZE) + 32];
    union {
        float unturned[QUERIES + 2][LARGEST_HEAD];
        float dots[MOST_SQUADS][QUERIES][ISO_RUN + 8];
    };
    __half weights[MOST_SQUADS][QUERIES][ISO_RUN + 8];
    float scales[QUERIES + 2];
};

/* Half a warp rotates and packs each head. */
template <int SIZE>
__device__ void pack_heads(const attention_stage &s, const task &t, const head_turn<SIZE> &turn,
                           attention_workspace<SIZE> &w)
{
    const int place = half_warp(), size = size_of<SIZE>(s.heads);
    if (place > NEW_VALUE)
        return;
    const bool query = place < QUERIES, value = place == NEW_VALUE;
    const int head = query ? t.first_head + min(place, t.heads - 1)
                           : s.heads.heads + t.kv_head + (value ? s.heads.kv_heads : 0);
    typename head_turn<SIZE>::head heads[1], &x = heads[0];
    s.qkv.read(heads, head * size, 0, (head + 1) * size);
    x.pack(w.scales[place] = turn.apply(x, s.norm_weight, s.epsilon, query, value, w.unturned[place]),
           [&](int i, __half integer) { w.heads[place][x.col(i)] = integer; });
}

template <int SIZE>
__device__ void copy_queries(const attention_stage &s, const task &t, attention_workspace<SIZE> &w)
{
    const int head = t.first_head + min(warp(), t.heads - 1), size = size_of<SIZE>(s.heads);
    for (int i = lane(); i < room_for(SIZE); i += WARP)
        w.heads[warp()][i] = i < size ? pack_row(s.pack, 0)[head * size + i] : __half(0);
    w.scales[warp()] = *row_scales(s.pack, head);
}

/* A run in the registers of a squad, which loads it before it needs it. Each warp has some of the
 * keys, and 32 channels of all values. */
template <int SIZE> struct held_run {
    static constexpr int ROOM = room_for(SIZE), WARPS = ROOM / 32, WARP_KEYS = ISO_RUN / WARPS,
                         KEY_TILES = WARP_KEYS / 8, KEY_STEPS = ROOM / 32;
    static constexpr int TOKENS = ISO_RUN / 4, CHANNELS = 4; /* of a lane's values */

    const attention_stage &s;
    const task &t;
    attention_workspace<SIZE> &w;
    const int squad = warp() / WARPS, side = warp() % WARPS, quad = lane() / 4, place = lane() % 4;
    const int first_channel = side * 32 + quad * CHANNELS;

    int first_row, first, end; /* in the cache; and the seen keys, counted from the run's start */
    uint4 keys[KEY_TILES][KEY_STEPS];
    uint2 values[TOKENS];
    chain<ISO_RUN / CHAINS> key_scales, value_scales;

    __device__ void load_keys(int page)
    {
        const int size = size_of<SIZE>(s.heads);
        const __half *from = cache_row(s.cache, t.kv_head, page * ISO_RUN + side * WARP_KEYS + quad);
#pragma unroll
        for (int i = 0; i < KEY_TILES * KEY_STEPS; i++)
            keys[i / KEY_STEPS][i % KEY_STEPS] = load_channels<SIZE, uint4>(
                s.heads, from + i / KEY_STEPS * 8 * size, i % KEY_STEPS * 32 + place * 8);
    }

    __device__ void load_rest(int run, int page)
    {
        const int start = (t.skipped + run) * ISO_RUN, value_head = s.heads.kv_heads + t.kv_head;
        const int size = size_of<SIZE>(s.heads);
        first_row = page * ISO_RUN, first = t.first_key - start, end = t.position + 1 - start;
        key_scales.load(cache_scales(s.cache, t.kv_head) + first_row);
        value_scales.load(cache_scales(s.cache, value_head) + first_row);
        const __half *from = cache_row(s.cache, value_head, first_row + place * TOKENS);
#pragma unroll
        for (int i = 0; i < TOKENS; i++)
            values[i] = sees(place * TOKENS + i)
                            ? load_channels<SIZE, uint2>(s.heads, from + i * size, first_channel)
                            : uint2{};
    }

    __device__ bool sees(int key) const
    {
        return key >= first && key < end;
    }

    /* Puts the token's own key and value here and in the cache. Blocks that share them write equal numbers.
     */
    __device__ void add_token()
    {
        const int key = end - 1, head = t.kv_head + side % 2 * s.heads.kv_heads;
#pragma unroll
        for (int i = 0; i < KEY_TILES * KEY_STEPS; i++)
            if (key - side * WARP_KEYS - quad == i / KEY_STEPS * 8)
                keys[i / KEY_STEPS][i % KEY_STEPS] =
                    *(const uint4 *)&w.heads[NEW_KEY][i % KEY_STEPS * 32 + place * 8];
#pragma unroll
        for (int i = 0; i < TOKENS; i++)
            if (key - place * TOKENS == i)
                values[i] = *(const uint2 *)&w.heads[NEW_VALUE][first_channel];
#pragma unroll
        for (int i = 0; i < ISO_RUN / CHAINS; i++)
            if (key == key_scales.col(i))
                key_scales.v[i] = w.scales[NEW_KEY], value_scales.v[i] = w.scales[NEW_VALUE];
        if (const int pair = side / 2 * WARP + lane(); pair < size_of<SIZE>(s.heads) / 2)
            ((uint32_t *)cache_row(s.cache, head, first_row + key))[pair] =
                ((const uint32_t *)w.heads[NEW_KEY + side % 2])[pair];
        cache_scales(s.cache, head)[first_row + key] = w.scales[NEW_KEY + side % 2];
    }

    __device__ void dot_keys() const
    {
        float sums[KEY_TILES][4] = {};
#pragma unroll
        for (int step = 0; step < KEY_STEPS; step++) {
            const uint4 q = *(const uint4 *)&w.heads[quad][step * 32 + place * 8];
#pragma unroll
            for (int n = 0; n < KEY_TILES; n++) {
                multiply_16x8x16(sums[n], {q.x, 0, q.y, 0}, keys[n][step].x, keys[n][step].y);
                multiply_16x8x16(sums[n], {q.z, 0, q.w, 0}, keys[n][step].z, keys[n][step].w);
            }
        }
#pragma unroll
        for (int n = 0; n < KEY_TILES; n++)
            *(float2 *)&w.dots[squad][quad][side * WARP_KEYS + 8 * n + 2 * place] = {sums[n][0], sums[n][1]};
    }

    /* Half a warp turns a query's dots into rounded weights. */
    __device__ run_summary weigh(int query) const
    {
        chain<ISO_RUN / CHAINS> u;
        u.load(w.dots[squad][query]);
        float most = -INFINITY, sum = 0, peak = 0;
#pragma unroll
        for (int i = 0; i < ISO_RUN / CHAINS; i++) {
            u.v[i] *= key_scales.v[i];
            most = sees(u.col(i)) ? iso_max(u.v[i], most) : most;
        }
        const float query_scale = w.scales[query] * s.score_scale;
        const float top = ceilf(largest_in<CHAINS>(most) * query_scale);
#pragma unroll
        for (int i = 0; i < ISO_RUN / CHAINS; i++) {
            const float term = iso_exp2_coarse(fmaf(u.v[i], query_scale, -top));
            sum += sees(u.col(i)) ? term : 0;
            u.v[i] = sees(u.col(i)) ? term * value_scales.v[i] : 0;
            peak = iso_max_abs(u.v[i], peak);
        }
        const run_summary summary = {top, join_chains(sum), iso_peak_scale(peak_in<CHAINS>(peak))};
        u.pack(summary.scale, [&](int i, __half integer) { w.weights[squad][query][u.col(i)] = integer; });
        return summary;
    }

    /* One channel of tokens i and i + 1. */
    __device__ uint32_t value_pair(int i, int channel) const
    {
        uint32_t words[2][CHANNELS / 2];
        memcpy(words, values + i, sizeof words);
        return __byte_perm(words[0][channel / 2], words[1][channel / 2], channel % 2 ? 0x7632 : 0x5410);
    }

    /* Product n takes channel n of each lane's, so that a lane ends up with adjacent channels of a query. */
    __device__ void mix(int run) const
    {
        float sums[CHANNELS][4] = {};
#pragma unroll
        for (int i = 0; i < TOKENS; i += 4) {
            const uint2 p = *(const uint2 *)&w.weights[squad][quad][place * TOKENS + i];
#pragma unroll
            for (int n = 0; n < CHANNELS; n++)
                multiply_16x8x16(sums[n], {p.x, 0, p.y, 0}, value_pair(i, n), value_pair(i + 2, n));
        }
        float *to = s.parts.mix((t.first_head + quad) * ROOM + side * 32 + place * 2 * CHANNELS, run);
#pragma unroll
        for (int i = 0; i < 2 * CHANNELS; i += 4)
            if (const int n = i % CHANNELS, k = i / CHANNELS; quad < t.heads)
                *(float4 *)(to + i) = {sums[n][k], sums[n + 1][k], sums[n + 2][k], sums[n + 3][k]};
    }

    __device__ void sync_squad() const
    {
        asm volatile("bar.sync %0, %1;" ::"r"(FIRST_SQUAD_BARRIER + squad), "n"(WARPS * WARP) : "memory");
    }

    __device__ void attend(int run, int next_page)
    {
        if (s.qkv.values && end <= ISO_RUN)
            add_token();
        dot_keys();
        if (next_page >= 0)
            load_keys(next_page);
        sync_squad();
#pragma unroll 1
        for (int query = half_warp() % (2 * WARPS); query / 2 * 2 < t.heads; query += 2 * WARPS)
            if (const run_summary summary = weigh(query); query < t.heads && half_lane() == 0)
                *s.parts.summary(t.first_head + query, run) = summary;
        sync_squad();
        mix(run);
    }
};

template <int SIZE>
__device__ void run_task(const attention_stage &s, const task &t, attention_workspace<SIZE> &w, bool awaits)
{
    held_run<SIZE> held = {s, t, w};
    const int stride = CREW / room_for(SIZE) * t.step;
    int run = t.first_run + held.squad * t.step, page = t.first_pages[held.squad],
        next_page = t.page(run + stride);
    head_turn<SIZE> turn = {size_of<SIZE>(s.heads)};
    if (s.qkv.values)
        turn.load(s.turns, t.turn);
    if (page >= 0)
        held.load_keys(page);
    for (bool has_queries = false;; has_queries = true, run += stride) {
        if (page >= 0)
            held.load_rest(run, page);
        if (next_page >= 0)
            prefetch_page(s, s.cache, t, next_page);
        if (!has_queries) {
            if (awaits)
                await_inputs();
            s.qkv.values ? pack_heads(s, t, turn, w) : copy_queries(s, t, w);
            sync_crew();
        }
        if (page < 0)
            return;
        page = next_page, next_page = t.page(run + 2 * stride);
        held.attend(run, page);
    }
}

template <int SIZE> __device__ void run_attend(const attention_stage &s, task &t, char *workspace)
{
    for (int index = blockIdx.x;; index += gridDim.x) {
        if (!s.repeats) {
            sync_crew();
            if (thread() == 0)
                t.find(s, index);
            sync_crew();
        }
        if (t.first_run >= t.runs)
            return index == blockIdx.x ? await_inputs() : void();
        run_task(s, t, *(attention_workspace<SIZE> *)workspace, index == blockIdx.x);
        if (s.repeats || t.step > 1)
            return;
    }
}

} // namespace iso::decode
