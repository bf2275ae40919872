/* What a page of keys gives a task: the heads that share a key head, of a few queries of one run. */
#pragma once

#include "backends/cuda/batch/sequence.cuh"
#include "backends/cuda/cache_layout.cuh"
#include "backends/cuda/decode/stage.cuh"
#include "backends/cuda/mma.cuh"
#include "backends/cuda/span.cuh"

namespace iso::batch
{

using namespace decode;

/* A line is one head of one query: a row of the tensor cores' products. */
constexpr int LINES = 16, USUAL_WARPS = 4, MOST_WARPS = 16, KEY_TILES = ISO_RUN / 8;
constexpr int STATIC_SHARED_BYTES = 1024;

struct attention_job {
    iso_heads heads;
    float score_scale;
    iso_view queries, runs, cache, out, log_sums, pack;
    const int32_t *pages;
    int early_pages;
};

inline attention_job job_for(const iso_call &call)
{
    return {call.attrs.heads,
            call.attrs.scalar * ISO_LOG2_E,
            call.in[0],
            call.in[1],
            call.in[3],
            call.out[0],
            call.out[1],
            call.out[ISO_ROWS],
            (const int32_t *)call.in[2].data,
            early_pages(call.attrs.heads, call.in[0].rows)};
}

/* A party is as many of the heads that share a key head as one task takes. */
ISO_INLINE int party_count(const iso_heads &h)
{
    return h.kv_heads * ISO_CEIL_DIV(h.heads / h.kv_heads, LINES);
}

/* Of one run. */
ISO_INLINE int queries_in_task(const iso_heads &h)
{
    return ISO_MAX(1, LINES / (h.heads / h.kv_heads));
}

/* As start_copy, of bytes that are read once; or of zeros. */
__device__ inline void start_copy_if(bool exists, uint4 *to, const uint4 *from)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global.L2::cache_hint [%0], [%1], "
                 "16, p, %3;}" ::"r"(shared_address(to)),
                 "l"(from), "r"((int)exists), "l"(cache_policy(true))
                 : "memory");
#else
    if (exists)
        start_copy(to, from);
    else
        *to = {};
#endif
}

/* A warp's memory holds in turn a page's keys, its values and its result. Piece p (of 16 bytes) of a token
 * lies at place p ^ (token % 8), and other rows are padded, to spread them over the banks. */
template <int ROOM> struct page_memory {
    union {
        uint4 tokens[ISO_RUN][ROOM / 8];
        float mixes[LINES][ROOM + 8];
    };
    float scales[2][ISO_RUN]; /* of the keys and of the values */
    run_summary summaries[LINES];
};

template <int SIZE> struct workspace {
    static constexpr int ROOM = room_for(SIZE);
    static constexpr int PIECES = ROOM / 4; /* of a line, each of which one thread joins */
    __half queries[LINES][ROOM + 8];
    float scales[LINES];
    float4 o[LINES * PIECES];
    iso_softmax softmaxes[LINES * PIECES];
    alignas(128) page_memory<ROOM> of_warp[1]; /* as many as there are */

    static size_t bytes(int warps)
    {
        return sizeof(workspace) + (warps - 1) * sizeof(page_memory<ROOM>);
    }

    static int fitting_warps(const device &gpu, int warps)
    {
        while (bytes(warps) + STATIC_SHARED_BYTES > gpu.shared_bytes)
            warps /= 2;
        return warps;
    }
};

struct task {
    int row, position, queries; /* the first two are of the first query */
    int kv_head, first_head, heads;
    int first_page, end_page;
    const int32_t *pages;

    __device__ int lines() const
    {
        return queries * heads;
    }

    /* The keys of a page that exist; the rest of it may hold anything. */
    __device__ int present(int page) const
    {
        return min(ISO_RUN, position + queries - page * ISO_RUN);
    }

    __device__ int cache_start(int page) const
    {
        return page < end_page ? pages[page] * ISO_RUN : -1;
    }
};

/* Has no queries if the row belongs to the task of an earlier one. */
__device__ inline task find_task(const attention_job &job, int party, int row)
{
    const iso_heads &h = job.heads;
    const iso_run run = find_run(job.runs, row);
    const int group = h.heads / h.kv_heads, most = queries_in_task(h), skipped = row - run.row;
    const int kv_head = party % h.kv_heads, earlier = party / h.kv_heads * LINES;
    const int position = run.position + skipped, first_page = iso_first_key(&h, position) / ISO_RUN;
    return {row,
            position,
            skipped % most ? 0 : min(most, run.count - skipped),
            kv_head,
            kv_head * group + earlier,
            min(LINES, group - earlier),
            first_page,
            run.length ? position / ISO_RUN + 1 : first_page,
            job.pages + run.pages};
}

/* One warp's work on one page. A lane has lines `quad` and `quad` + 8, and of each tile of 8 keys the two
 * from 2 * `place` on. */
template <int SIZE> struct page_reader {
    static constexpr int ROOM = room_for(SIZE);

    const attention_job &job;
    const task &t;
    const workspace<SIZE> &w;
    page_memory<ROOM> &own;
    int page, start;
    const int lane = threadIdx.x % WARP, quad = lane / QUAD, place = lane % QUAD;
    const int size = size_of<SIZE>(job.heads);

    __device__ void prefetch() const
    {
        if (start >= 0 && lane < 2 && (lane || page - t.first_page >= job.early_pages))
            prefetch_bytes(cache_row(job.cache, t.kv_head + lane * job.heads.kv_heads, start),
                           t.present(page) * size * sizeof(__half));
    }

    __device__ uint4 *piece(unsigned token, int number) const
    {
        return &own.tokens[token][number ^ token % 8];
    }

    /* Tokens and channels that do not exist become zeros. */
    __device__ void fetch(int head) const
    {
        constexpr int PIECES = ROOM / 8;
        const __half *tokens = cache_row(job.cache, head, start);
        const int channel = lane % PIECES * 8, present = SIZE || channel < size ? t.present(page) : 0;
        __syncwarp();
        if (!SIZE && size % 8) {
#pragma unroll 8
            for (int token = lane / PIECES; token < ISO_RUN; token += WARP / PIECES)
                *piece(token, lane % PIECES) =
                    token < present ? load_channels<SIZE, uint4>(job.heads, tokens + token * size, channel)
                                    : uint4{};
        } else {
            const __half *from = tokens + lane / PIECES * size + (present ? channel : 0);
            /* Eight tokens on, a piece has the same place, which spares the registers of its address. */
#pragma unroll
            for (int i = 0; i < 8; i += WARP / PIECES) {
                const int token = i + lane / PIECES;
                uint4 *to = piece(token, lane % PIECES);
#pragma unroll
                for (int n = 0; n < ISO_RUN; n += 8)
                    start_copy_if(n < present - token, to + n * PIECES,
                                  (const uint4 *)(from + (i + n) * size));
            }
        }
        end_copy_group();
    }

    __device__ void fetch_keys() const
    {
        const int head = t.kv_head + lane / 16 * job.heads.kv_heads;
        start_copy(&own.scales[lane / 16][lane % 16 * 4],
                   cache_scales(job.cache, head) + start + lane % 16 * 4);
        fetch(t.kv_head);
    }

    __device__ void await_fetch() const
    {
        wait_for_copies<0>();
        __syncwarp();
    }

    __device__ void dot_keys(float (&dots)[KEY_TILES][4]) const
    {
#pragma unroll
        for (int k = 0; k < ROOM / 8; k += 2) {
            if (8 * k >= size)
                break;
            uint32_t queries[4], keys[4];
            load_matrices<false>(queries, &w.queries[lane % 16][(k + lane / 16) * 8]);
#pragma unroll
            for (int n = 0; n < KEY_TILES; n += 2) {
                load_matrices<false>(keys, piece((n + lane / 16) * 8 + lane % 8, k + lane / 8 % 2));
                multiply_16x8x16(dots[n], queries, keys[0], keys[1]);
                multiply_16x8x16(dots[n + 1], queries, keys[2], keys[3]);
            }
        }
    }

    __device__ float scale_of(int kind, int i) const
    {
        const float2 pair = ((const float2 *)own.scales[kind])[i / 2 * QUAD + place];
        return i % 2 ? pair.y : pair.x;
    }

    /* Turns the dots of the upper or the lower line into rounded weights. */
    __device__ void weigh(int lower, const float (&dots)[KEY_TILES][4],
                          uint32_t (&weights)[KEY_TILES][2]) const
    {
        const int line = quad + 8 * lower, position = t.position + min(line / t.heads, t.queries - 1);
        const int first = iso_first_key(&job.heads, position), key = page * ISO_RUN + 2 * place - first;
        const auto sees = [&](int i) {
            return unsigned(key + i / 2 * 8 + i % 2) <= unsigned(position - first);
        };
        float u[2 * KEY_TILES], most = -INFINITY, peak = 0, chains[4] = {};
#pragma unroll
        for (int i = 0; i < 2 * KEY_TILES; i++) {
            u[i] = dots[i / 2][2 * lower + i % 2] * scale_of(0, i);
            most = sees(i) ? iso_max(u[i], most) : most;
        }
        const float query_scale = w.scales[line], top = ceilf(largest_in<QUAD>(most) * query_scale);
#pragma unroll
        for (int i = 0; i < 2 * KEY_TILES; i++) {
            const float term = iso_exp2_coarse(fmaf(u[i], query_scale, -top));
            chains[i % 4] += sees(i) ? term : 0;
            const float weight = term * scale_of(1, i);
            u[i] = sees(i) ? weight : 0;
            peak = iso_max_abs(u[i], peak);
        }
        const float scale = iso_peak_scale(peak_in<QUAD>(peak)), inverse = 1 / scale;
        own.summaries[line] = {top, span<2>::join_chains(chains), scale};
#pragma unroll
        for (int n = 0; n < KEY_TILES; n++) {
            const __half2 pair =
                __floats2half2_rn(iso_round(u[2 * n], inverse), iso_round(u[2 * n + 1], inverse));
            memcpy(&weights[n][lower], &pair, sizeof pair);
        }
    }

    __device__ void mix(const uint32_t (&weights)[KEY_TILES][2]) const
    {
        float sums[ROOM / 8][4] = {};
#pragma unroll
        for (int k = 0; k < KEY_TILES; k += 2) {
            const uint32_t a[] = {weights[k][0], weights[k][1], weights[k + 1][0], weights[k + 1][1]};
#pragma unroll
            for (int n = 0; n < ROOM / 8; n += 2) {
                if (8 * n >= size)
                    break;
                uint32_t values[4];
                load_matrices<true>(values, piece(k * 8 + lane % 16, n + lane / 16));
                multiply_16x8x16(sums[n], a, values[0], values[1]);
                multiply_16x8x16(sums[n + 1], a, values[2], values[3]);
            }
        }
        __syncwarp();
#pragma unroll
        for (int lower = 0; lower < 2; lower++)
#pragma unroll
            for (int n = 0; n < ROOM / 8; n++)
                if (const int line = quad + 8 * lower; line < t.lines())
                    *(float2 *)&own.mixes[line][8 * n + 2 * place] = {sums[n][2 * lower],
                                                                      sums[n][2 * lower + 1]};
    }

    /* Follows fetch_keys. */
    __device__ void attend() const
    {
        float dots[KEY_TILES][4] = {};
        await_fetch();
        dot_keys(dots);
        fetch(job.heads.kv_heads + t.kv_head);
        uint32_t weights[KEY_TILES][2] = {};
        weigh(0, dots, weights);
        if (t.lines() > 8)
            weigh(1, dots, weights);
        await_fetch();
        mix(weights);
    }
};

template <int SIZE> __device__ void bring_queries(const attention_job &job, const task &t, workspace<SIZE> &w)
{
    constexpr int PIECES = room_for(SIZE) / 8;
    for (int i = threadIdx.x; i < LINES * PIECES; i += blockDim.x) {
        const int line = i / PIECES, channel = i % PIECES * 8, source = min(line, t.lines() - 1);
        const int row = t.row + source / t.heads, head = t.first_head + source % t.heads;
        const uint4 integers = load_channels<SIZE, uint4>(
            job.heads, pack_row(job.queries, row) + head * size_of<SIZE>(job.heads), channel);
        w.scales[line] = __ldcg(row_scales(job.queries, head) + row) * job.score_scale;
        *(uint4 *)&w.queries[line][channel] = integers;
    }
}

} // namespace iso::batch
