/* Attention of a few queries to each of many sequences in the cache. A block takes the heads that share a key
 * head, of a few queries of one run. In each round its warps take a page each,
 * and the block then joins their results in order. */
#include <algorithm>

#include "backends/cuda/batch/sequence.cuh"
#include "backends/cuda/cache_layout.cuh"
#include "backends/cuda/decode/stage.cuh"
#include "backends/cuda/mma.cuh"
#include "backends/cuda/span.cuh"

namespace iso::batch
{
namespace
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

/* As start_copy, of bytes that are read once; or of zeros. */
__device__ void start_copy_if(bool exists, uint4 *to, const uint4 *from)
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

/* Has no queries if another block takes this one's row. */
__device__ task find_task(const attention_job &job)
{
    const iso_heads &h = job.heads;
    const iso_run run = find_run(job.runs, blockIdx.y);
    const int group = h.heads / h.kv_heads, most = max(1, LINES / group), skipped = blockIdx.y - run.row;
    const int kv_head = blockIdx.x % h.kv_heads, earlier = blockIdx.x / h.kv_heads * LINES;
    const int position = run.position + skipped, first_page = iso_first_key(&h, position) / ISO_RUN;
    return {(int)blockIdx.y,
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

template <int SIZE>
__device__ void store_channels(const attention_job &job, int row, int head, int first, float4 o)
{
    const int size = size_of<SIZE>(job.heads);
    float2 *to = (float2 *)(iso_row(&job.out, row) + head * size + first);
    if (first < size)
        to[0] = {o.x, o.y};
    if (first + 2 < size)
        to[1] = {o.z, o.w};
}

/* Joins the results of a round, whose first page is `first`. After the last round, w.o is the result. */
template <int SIZE>
__device__ void join_round(const attention_job &job, const task &t, workspace<SIZE> &w, int first)
{
    const int warps = blockDim.x / WARP, count = min(warps, t.end_page - first);
    for (int i = threadIdx.x; i < t.lines() * w.PIECES; i += blockDim.x) {
        const int line = i / w.PIECES, channel = i % w.PIECES * 4;
        float4 o = first > t.first_page ? w.o[i] : float4{};
        iso_softmax s = first > t.first_page ? w.softmaxes[i]
                        : count              ? iso_softmax{-INFINITY, 0}
                                             : iso_softmax{0, 1};
        const auto *page = w.of_warp;
#pragma unroll 4
        for (int n = 0; n < count; n++, page++) {
            const run_summary run = page->summaries[line];
            const float4 part = *(const float4 *)&page->mixes[line][channel];
            const float top = iso_max(run.top, s.top), before = iso_pow2(s.top - top);
            const float now = iso_pow2(run.top - top), scale = run.scale * now;
            s = {top, fmaf(run.sum, now, s.sum * before)};
            o = {fmaf(part.x, scale, o.x * before), fmaf(part.y, scale, o.y * before),
                 fmaf(part.z, scale, o.z * before), fmaf(part.w, scale, o.w * before)};
        }
        if (first + warps >= t.end_page) {
            const float inverse = 1 / s.sum;
            const int row = t.row + line / t.heads, head = t.first_head + line % t.heads;
            o = {fmaf(o.x, inverse, 0), fmaf(o.y, inverse, 0), fmaf(o.z, inverse, 0), fmaf(o.w, inverse, 0)};
            if (job.out.type)
                store_channels<SIZE>(job, row, head, channel, o);
            if (job.log_sums.type && channel == 0)
                iso_row(&job.log_sums, row)[head] = s.top + iso_log2(s.sum);
        }
        w.o[i] = o, w.softmaxes[i] = s;
    }
}

template <int SIZE>
__device__ void pack_result(const attention_job &job, const task &t, const workspace<SIZE> &w)
{
    const int of_query = t.heads * SIZE / ISO_BLOCK, blocks = t.queries * of_query;
    for (int pair = threadIdx.x / WARP * 2; pair < blocks; pair += blockDim.x / CHAINS) {
        const int block = min(pair + half_warp() % 2, blocks - 1);
        chain<CHAIN> x;
        x.load((const float *)w.o + block * ISO_BLOCK);
        store_block(job.pack, t.row + block / of_query, t.first_head * SIZE / ISO_BLOCK + block % of_query,
                    x);
    }
}

/* Small heads leave registers to the kernel before, so that their blocks start beside its. */
template <int SIZE>
__global__ void __launch_bounds__((MOST_WARPS + (SIZE == 64 ? USUAL_WARPS : 0)) * WARP)
    attend(const __grid_constant__ attention_job job)
{
    extern __shared__ __align__(128) char shared[];
    auto &w = *(workspace<SIZE> *)shared;
    let_next_start();
    if (blockIdx.y >= iso_live(&job.queries))
        return leave();
    const task t = find_task(job);
    if (!t.queries)
        return leave();
    const int warps = blockDim.x / WARP, own = threadIdx.x / WARP;
    page_reader<SIZE> reader = {
        job, t, w, *(w.of_warp + own), t.first_page + own, t.cache_start(t.first_page + own)};
    reader.prefetch();
    await_earlier();
    int first = t.first_page;
    do {
        const int next_start = t.cache_start(reader.page + warps);
        if (reader.start >= 0)
            reader.fetch_keys();
        if (first == t.first_page) {
            bring_queries(job, t, w);
            __syncthreads();
        }
        if (reader.start >= 0)
            reader.attend();
        reader.page += warps, reader.start = next_start;
        __syncthreads();
        join_round(job, t, w, first);
        __syncthreads();
    } while ((first += warps) < t.end_page);
    if constexpr (SIZE != OTHER_SIZE)
        if (job.pack.type)
            pack_result(job, t, w);
}

/* Takes as many warps as leave room for all blocks at once, when each row is a run of its own. */
template <int SIZE> void launch(sequence &s, const attention_job &job)
{
    const iso_heads &h = job.heads;
    const dim3 grid(h.kv_heads * ISO_CEIL_DIV(h.heads / h.kv_heads, LINES), job.queries.rows);
    const auto bytes = [](int warps) {
        return sizeof(workspace<SIZE>) + (warps - 1) * sizeof(page_memory<room_for(SIZE)>);
    };
    int warps = MOST_WARPS;
    while (warps > USUAL_WARPS && (int)(grid.x * grid.y) * warps > s.on.gpu.processors * MOST_WARPS)
        warps /= 2;
    while (bytes(warps) + STATIC_SHARED_BYTES > s.on.gpu.shared_bytes)
        warps /= 2;
    s.launch(attend<SIZE>, grid, warps * WARP, bytes(warps), job);
}

} // namespace

bool attention_packs(const iso_heads &h)
{
    return h.head_size == room_for(h.head_size) && h.heads / h.kv_heads * h.head_size % ISO_BLOCK == 0;
}

void launch_attention(sequence &s, const iso_call &call)
{
    const attention_job job = {call.attrs.heads,
                               call.attrs.scalar * ISO_LOG2_E,
                               call.in[0],
                               call.in[1],
                               call.in[3],
                               call.out[0],
                               call.out[1],
                               call.out[ISO_ROWS],
                               (const int32_t *)call.in[2].data,
                               early_pages(call.attrs.heads, call.in[0].rows)};
    const int size = job.heads.head_size;
    (size == 64 ? launch<64> : size == 128 ? launch<128> : launch<OTHER_SIZE>)(s, job);
}

} // namespace iso::batch
