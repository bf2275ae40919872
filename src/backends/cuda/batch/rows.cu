/* The kernels that go along a few rows. Latency is all that counts, so half a warp takes a block or a head.
 */
#include "backends/cuda/batch/sequence.cuh"
#include "backends/cuda/cache_layout.cuh"
#include "backends/cuda/decode/rows.cuh"

namespace iso::batch
{
namespace
{

using namespace decode;

struct rows_job {
    map_stage map; /* for a norm, `b` is its weight and `scalar` its epsilon */
    iso_view pack;
    float *inverse_rms;
};

__device__ void emit_block(const rows_job &job, const chain<CHAIN> &x, int row, int block)
{
    const iso_view &out = job.map.out;
#pragma unroll
    for (int i = 0; i < CHAIN; i++)
        if (const int col = block * ISO_BLOCK + x.col(i); out.data && col < out.cols)
            iso_row(&out, row)[col] = x.v[i];
    if (job.pack.type)
        store_block(job.pack, row, block, x);
}

/* COPIES spares a bare pack the choice of an op for each value. */
template <bool COPIES> __global__ void __launch_bounds__(CREW) map_rows(const __grid_constant__ rows_job job)
{
    let_next_start();
    const map_stage &s = job.map;
    const int row = blockIdx.x, block = blockIdx.y * HALVES + half_warp();
    if (row >= iso_live(&s.out))
        return leave();
    await_earlier();
    chain<CHAIN> x;
    if (COPIES)
        x.load(iso_row(&s.a, row) + block * ISO_BLOCK, s.out.cols - block * ISO_BLOCK);
#pragma unroll
    for (int i = 0; i < CHAIN && !COPIES; i++) {
        const int col = block * ISO_BLOCK + x.col(i);
        x.v[i] = col < s.out.cols ? map_value(s, row, col) : 0;
    }
    emit_block(job, x, row, block);
}

template <int HELD> __global__ void __launch_bounds__(CREW) norm_rows(const __grid_constant__ rows_job job)
{
    let_next_start();
    const map_stage &s = job.map;
    const int row = blockIdx.x, cols = s.out.cols;
    if (row >= iso_live(&s.out))
        return leave();
    if (thread() * WARP < cols)
        prefetch((const float *)s.b + thread() * WARP);
    await_earlier();
    chain<CHAIN> x[HELD], weight[HELD];
#pragma unroll
    for (int n = 0; n < HELD; n++) {
        const int first = (n * HALVES + half_warp()) * ISO_BLOCK;
        x[n].load(iso_row(&s.a, row) + first, cols - first);
        weight[n].load((const float *)s.b + first, cols - first);
    }
    const float inverse = normalize(x, weight, cols, s.scalar);
    if (thread() == 0)
        job.inverse_rms[row] = inverse;
#pragma unroll
    for (int n = 0; n < HELD; n++)
        emit_block(job, x[n], row, n * HALVES + half_warp());
}

struct heads_job {
    iso_heads heads;
    iso_view qkv, pack, cache, runs;
    const int32_t *positions, *pages;
    const float *turns, *norm_weight;
    float epsilon;
    int early_pages;
};

/* Memory is idle while the product before these heads runs, so the blocks of a run's first row ask for the
 * keys that its attention starts with. */
__device__ void prefetch_keys(const heads_job &job, const iso_run &run)
{
    const int heads = job.heads.kv_heads, first = iso_first_key(&job.heads, run.position) / ISO_RUN;
    const int pages = min(job.early_pages, ISO_CEIL_DIV(run.position, ISO_RUN) - first);
    for (int n = blockIdx.y * CREW_WARPS + warp(); n < pages * heads; n += gridDim.y * CREW_WARPS) {
        const int page = first + n / heads, tokens = min(ISO_RUN, run.position - page * ISO_RUN);
        prefetch_bytes(cache_row(job.cache, n % heads, job.pages[run.pages + page] * ISO_RUN),
                       tokens * job.heads.head_size * sizeof(__half));
    }
}

template <int SIZE> __global__ void __launch_bounds__(CREW) pack_heads(const __grid_constant__ heads_job job)
{
    let_next_start();
    const iso_heads &h = job.heads;
    const int row = blockIdx.x, head = min(blockIdx.y * HALVES + half_warp(), h.heads + 2 * h.kv_heads - 1);
    if (row >= iso_live(&job.pack))
        return leave();
    const int size = size_of<SIZE>(h), position = job.positions[row];
    prefetch(job.turns + (size_t)position * size + min(thread(), size - 1));
    int cache_at = -1;
    if (job.cache.type) {
        const iso_run run = find_run(job.runs, row);
        if (run.length && head >= h.heads)
            cache_at = job.pages[run.pages + run.position / ISO_RUN] * ISO_RUN + run.position % ISO_RUN +
                       row - run.row;
        if (run.length && row == run.row && lane() == 0)
            prefetch_keys(job, run);
    }
    await_earlier();
    __shared__ float unturned[SIZE ? 1 : HALVES][LARGEST_HEAD];
    typename head_turn<SIZE>::head x;
    x.load(iso_row(&job.qkv, row) + head * size, size);
    head_turn<SIZE> turn = {size};
    turn.load(job.turns, position);
    const float scale = turn.apply(x, job.norm_weight, job.epsilon, head < h.heads,
                                   head >= h.heads + h.kv_heads, unturned[SIZE ? 0 : half_warp()]);
    x.pack(scale, [&](int i, __half integer) {
        if (x.col(i) >= size)
            return;
        pack_row(job.pack, row)[head * size + x.col(i)] = integer;
        if (cache_at >= 0)
            cache_row(job.cache, head - h.heads, cache_at)[x.col(i)] = integer;
    });
    row_scales(job.pack, head)[row] = scale;
    if (cache_at >= 0)
        cache_scales(job.cache, head - h.heads)[cache_at] = scale;
}

} // namespace

bool fits_rows(const iso_call &call)
{
    if (call.kind == ISO_OP_RMS_NORM)
        return call.in[0].cols <= MOST_NORM_COLS && !call.in[ISO_ADDEND].type;
    return call.kind == ISO_OP_EMIT || call.kind == ISO_OP_GATHER || call.kind == ISO_OP_SWIGLU ||
           call.kind == ISO_OP_MAP;
}

void launch_rows(sequence &s, const iso_call &call)
{
    rows_job job = {{call.kind, call.attrs.function, call.attrs.scalar, call.in[0], *iso_result(&call),
                     call.in[1].data, (const float *)call.in[ISO_ADDEND].data},
                    call.out[ISO_ROWS],
                    (float *)call.out[1].data};
    job.map.out.data = call.out[0].data;
    const int rows = job.map.out.rows, parts = ISO_CEIL_DIV(blocks_of(job.map.out), HALVES);
    const bool copies = call.kind == ISO_OP_EMIT && !job.map.addend;
    if (call.kind == ISO_OP_RMS_NORM)
        s.launch(parts == 1 ? norm_rows<1> : norm_rows<MOST_HELD>, rows, CREW, 0, job);
    else
        s.launch(copies ? map_rows<true> : map_rows<false>, dim3(rows, parts), CREW, 0, job);
}

void launch_heads(sequence &s, const iso_call *norm, const iso_call &rope, const iso_call *store)
{
    const iso_heads &h = rope.attrs.heads;
    heads_job job = {h, norm ? norm->in[0] : rope.in[0], rope.out[0]};
    job.positions = (const int32_t *)rope.in[1].data, job.turns = (const float *)rope.in[2].data;
    job.early_pages = early_pages(h, job.pack.rows);
    if (norm)
        job.norm_weight = (const float *)norm->in[1].data, job.epsilon = norm->attrs.scalar;
    if (store)
        job.cache = store->out[0], job.runs = store->in[1], job.pages = (const int32_t *)store->in[2].data;
    s.launch(h.head_size == 64    ? pack_heads<64>
             : h.head_size == 128 ? pack_heads<128>
                                  : pack_heads<OTHER_SIZE>,
             dim3(job.pack.rows, ISO_CEIL_DIV(h.heads + 2 * h.kv_heads, HALVES)), CREW, 0, job);
}

} // namespace iso::batch
