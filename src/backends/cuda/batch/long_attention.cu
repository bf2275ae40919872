/* Attention of so few queries to so many keys that a block for each task would leave the device idle. All
 * warps take pages and store what those give, and a second kernel joins that in order. */
#include "backends/cuda/batch/pages.cuh"
#include "backends/cuda/decode/join.cuh"

namespace iso::batch
{
namespace
{

constexpr int MOST_ROWS = 64, LONGEST_SHORT_CONTEXT = 2048;

struct long_job : attention_job {
    run_parts parts;
};

/* The rows at which tasks start, as bits. A whole block calls it, once. */
__device__ uint64_t find_first_rows(const attention_job &job)
{
    __shared__ unsigned long long rows;
    if (threadIdx.x == 0)
        rows = 0;
    __syncthreads();
    for (int n = threadIdx.x; n < iso_live(&job.runs); n += blockDim.x) {
        const iso_run run = ((const iso_run *)job.runs.data)[n];
        for (int i = 0; i < run.count; i += queries_in_task(job.heads))
            atomicOr(&rows, 1ull << (run.row + i));
    }
    __syncthreads();
    return rows;
}

template <int SIZE> __device__ void store_page(const long_job &job, const page_reader<SIZE> &reader)
{
    constexpr int ROOM = room_for(SIZE), PIECES = ROOM / 4;
    const task &t = reader.t;
    __syncwarp();
    for (int own = reader.lane / PIECES; own < t.lines(); own += WARP / PIECES) {
        const int line = (t.row + own / t.heads) * job.heads.heads + t.first_head + own % t.heads;
        const int channel = reader.lane % PIECES * 4;
        *(float4 *)job.parts.mix(line * ROOM + channel, reader.page) =
            *(const float4 *)&reader.own.mixes[own][channel];
        if (channel == 0)
            *job.parts.summary(line, reader.page) = reader.own.summaries[own];
    }
}

/* The blocks are dealt evenly to the tasks, which are never more. */
template <int SIZE>
__global__ void __launch_bounds__(USUAL_WARPS *WARP) read_pages(const __grid_constant__ long_job job)
{
    extern __shared__ __align__(128) char shared[];
    auto &w = *(workspace<SIZE> *)shared;
    let_next_start();
    uint64_t rows = find_first_rows(job);
    const int parties = party_count(job.heads), tasks = __popcll(rows) * parties;
    if (!tasks)
        return leave();
    const int number = blockIdx.x % tasks, warps = blockDim.x / WARP, own = threadIdx.x / WARP;
    const int step = (gridDim.x - number + tasks - 1) / tasks * warps;
    for (int n = 0; n < number / parties; n++)
        rows &= rows - 1;
    const task t = find_task(job, number % parties, __ffsll(rows) - 1);
    const int first = t.first_page + blockIdx.x / tasks * warps + own;
    page_reader<SIZE> reader = {job, t, w, *(w.of_warp + own), first, t.cache_start(first)};
    reader.prefetch();
    await_earlier();
    bring_queries(job, t, w);
    __syncthreads();
    while (reader.start >= 0) {
        const int next_start = t.cache_start(reader.page + step);
        reader.fetch_keys();
        reader.attend();
        store_page(job, reader);
        reader.page += step, reader.start = next_start;
        __syncwarp();
    }
}

__global__ void __launch_bounds__(CREW) join_pages(const __grid_constant__ long_job job)
{
    __shared__ join_workspace w;
    let_next_start();
    const int row = blockIdx.y;
    if (row >= iso_live(&job.queries))
        return leave();
    const iso_run run = find_run(job.runs, row);
    const int position = run.position + row - run.row, first = iso_first_key(&job.heads, position) / ISO_RUN;
    await_earlier();
    join_channels(job.parts, job.heads.head_size, (row * gridDim.x + blockIdx.x) * WARP, first,
                  run.length ? position / ISO_RUN + 1 - first : 0, (float *)job.out.data,
                  (float *)job.log_sums.data, w);
}

template <int SIZE> void launch(sequence &s, const long_job &job)
{
    constexpr int BLOCKS_PER_PROCESSOR = SIZE == 64 ? 4 : 2; /* as many as shared memory holds */
    const int warps = workspace<SIZE>::fitting_warps(s.on.gpu, USUAL_WARPS);
    s.launch(read_pages<SIZE>, BLOCKS_PER_PROCESSOR * s.on.gpu.processors, warps * WARP,
             workspace<SIZE>::bytes(warps), job);
    s.launch(join_pages, dim3(job.heads.heads * room_for(SIZE) / WARP, job.queries.rows), CREW, 0, job);
}

} // namespace

size_t long_attention_bytes(const device &gpu, const iso_call &call, int context)
{
    const iso_heads &h = call.attrs.heads;
    const int rows = call.in[0].rows, seen = h.window ? ISO_MIN(h.window, context) : context;
    if (seen <= LONGEST_SHORT_CONTEXT || rows > MOST_ROWS || rows * party_count(h) > gpu.processors)
        return 0;
    return run_parts::bytes(rows * h.heads, room_for(h.head_size), ISO_CEIL_DIV(context, ISO_RUN));
}

void launch_long_attention(sequence &s, const iso_call &call, int context, void *memory)
{
    const int lines = call.in[0].rows * call.attrs.heads.heads, size = call.attrs.heads.head_size;
    const long_job job = {job_for(call), run_parts::in(memory, lines, ISO_CEIL_DIV(context, ISO_RUN))};
    (size == 64 ? launch<64> : size == 128 ? launch<128> : launch<OTHER_SIZE>)(s, job);
}

} // namespace iso::batch
