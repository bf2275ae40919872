/* Attention of a few queries to each of many sequences in the cache. A block takes a task. In each round its
 * warps take a page each, and the block then joins their results in order. */
#include "backends/cuda/batch/pages.cuh"

namespace iso::batch
{
namespace
{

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
    const task t = find_task(job, blockIdx.x, blockIdx.y);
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
    const dim3 grid(party_count(job.heads), job.queries.rows);
    int warps = MOST_WARPS;
    while (warps > USUAL_WARPS && (int)(grid.x * grid.y) * warps > s.on.gpu.processors * MOST_WARPS)
        warps /= 2;
    warps = workspace<SIZE>::fitting_warps(s.on.gpu, warps);
    s.launch(attend<SIZE>, grid, warps * WARP, workspace<SIZE>::bytes(warps), job);
}

} // namespace

bool attention_packs(const iso_heads &h)
{
    return h.head_size == room_for(h.head_size) && h.heads / h.kv_heads * h.head_size % ISO_BLOCK == 0;
}

void launch_attention(sequence &s, const iso_call &call)
{
    const attention_job job = job_for(call);
    const int size = job.heads.head_size;
    (size == 64 ? launch<64> : size == 128 ? launch<128> : launch<OTHER_SIZE>)(s, job);
}

} // namespace iso::batch
