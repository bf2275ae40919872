/* The kernel that runs stages. Beside the crew, one warp keeps the barrier and another copies weights. */
#include <algorithm>

#include "backends/cuda/decode/attention.cuh"
#include "backends/cuda/decode/join.cuh"
#include "backends/cuda/decode/product.cuh"

namespace iso::decode
{
namespace
{

constexpr int THREADS = CREW + 2 * WARP, STATIC_SHARED_BYTES = 3328;

#if __CUDA_ARCH__ >= 900
constexpr bool COMPILED_WITH_COPY_ENGINE = true;
#else
constexpr bool COMPILED_WITH_COPY_ENGINE = false;
#endif

struct schedule {
    const stage *stages;
    int count;
    unsigned long long *arrivals; /* at barriers, in all launches so far */
    const dealt_weight *weights;
    int weight_count, workspace_bytes, slots;
    uint4 *polled;
    int polled_vectors;
};

__device__ void run_logits(step kind, const logit_stage &s)
{
    const bool live = !s.axis || s.axis->live;
    await_inputs();
    if (!live)
        return;
    if (kind == step::survey) {
        s.row.survey(blockIdx.x, gridDim.x);
    } else if (kind == step::weigh) {
        s.row.weigh(*s.sampling, blockIdx.x, gridDim.x);
    } else if (blockIdx.x == 0 && kind == step::sample) {
        float log_prob;
        *s.id = s.row.sample(*s.sampling, log_prob);
        *s.log_prob = log_prob;
    } else if (blockIdx.x == 0) {
        const int id = *s.id;
        const float logit = s.row.logits[max(id, 0)];
        const iso_softmax softmax = s.row.softmax();
        if (threadIdx.x == 0)
            *s.softmax = softmax, *s.log_prob = id < 0 ? 0 : iso_log_prob_value(logit, softmax);
    }
}

__device__ void finish_attention(const attention_stage &s, const task &t, char *workspace)
{
    run_join(s, t.runs, workspace);
    prefetch_next_attention(s, t);
}

__device__ void end_stage()
{
    asm volatile("barrier.sync %0, %1;" ::"n"(STAGE_END_BARRIER), "n"(CREW + WARP) : "memory");
}

template <typename Ring>
__device__ void work(int count, const stage (&current)[2], char *workspace, Ring weights)
{
    __shared__ task attention;
    team<Ring> own = {weights, 0, warp() / TEAM_WARPS};
    for (int n = 0; n < count; n++) {
        const stage &s = current[n % 2];
        if (s.kind == step::product)
            own.run_product(s.product, workspace);
        else if (s.kind == step::attend && s.attention.heads.head_size == 64)
            run_attend<64>(s.attention, attention, workspace);
        else if (s.kind == step::attend && s.attention.heads.head_size == 128)
            run_attend<128>(s.attention, attention, workspace);
        else if (s.kind == step::attend)
            run_attend<OTHER_SIZE>(s.attention, attention, workspace);
        else if (s.kind == step::join_runs)
            finish_attention(s.attention, attention, workspace);
        else if (s.kind == step::map)
            run_map(s.map);
        else if (s.kind == step::pack)
            run_pack(s.pack, workspace);
        else
            run_logits(s.kind, s.logits);
        end_stage();
    }
}

/* A lane's share of a stage. */
__device__ uint64_t word_of(const schedule &plan, int n)
{
    static_assert(sizeof(stage) == WARP * sizeof(uint64_t));
    return n < plan.count ? ((const uint64_t *)(plan.stages + n))[lane()] : 0;
}

/* Hands the crew its stages, and waits for the other blocks while the crew prepares the next one. */
__device__ void keep_barriers(const schedule &plan, stage (&current)[2])
{
    uint64_t next = word_of(plan, 1);
    /* No barrier of this launch is complete before this block arrives. */
    unsigned long long awaited = *(volatile unsigned long long *)plan.arrivals / gridDim.x * gridDim.x,
                       seen = 0;
    for (int n = 1; n <= plan.count; n++) {
        asm volatile("bar.arrive %0, %1;" ::"n"(INPUT_BARRIER), "n"(CREW + WARP) : "memory");
        ((uint64_t *)&current[n % 2])[lane()] = next;
        next = word_of(plan, n + 1);
        __syncwarp();
        const boundary before = n < plan.count ? current[n % 2].before : boundary::none;
        end_stage();
        if (before != boundary::none && lane() == 0) {
            if (before == boundary::fence)
                asm volatile("fence.acq_rel.gpu;" ::: "memory");
            asm volatile("red.relaxed.gpu.global.add.u64 [%0], 1;" ::"l"(plan.arrivals) : "memory");
            for (awaited += gridDim.x; seen < awaited;)
                asm volatile("ld.acquire.gpu.global.u64 %0, [%1];"
                             : "=l"(seen)
                             : "l"(plan.arrivals)
                             : "memory");
        }
        __syncwarp();
    }
}

/* A load from global memory takes as long as a chunk does, so the list of weights moves behind the ring. */
[[maybe_unused]] __device__ void stream_weights(const schedule &plan, const ring &start)
{
    dealt_weight *list = (dealt_weight *)(start.memory + start.slots * SLOT_BYTES);
    for (int i = lane(); i < plan.weight_count; i += WARP)
        list[i] = plan.weights[i];
    __syncwarp();
    if (elected())
        copy_weights(list, plan.weight_count, start);
}

template <bool STREAMS> __global__ void __launch_bounds__(THREADS, 1) run_stages(const schedule plan)
{
    extern __shared__ __align__(128) char shared[];
    __shared__ stage current[2];
    __shared__ ring_barriers barriers;
    constexpr bool RING = STREAMS && COMPILED_WITH_COPY_ENGINE;
    std::conditional_t<RING, ring, no_ring> weights = {};
    if constexpr (RING) {
        barriers.init();
        weights = {&barriers, shared + plan.workspace_bytes, plan.slots, warp() / TEAM_WARPS % TEAMS};
    }
    if (warp() == CREW_WARPS)
        ((uint64_t *)current)[lane()] = word_of(plan, 0);
    __syncthreads();
    if (warp() < CREW_WARPS) {
        for (int i = blockIdx.x * CREW + threadIdx.x; i < plan.polled_vectors; i += gridDim.x * CREW)
            plan.polled[i] = {UNWRITTEN, UNWRITTEN, UNWRITTEN, UNWRITTEN};
        work(plan.count, current, shared, weights);
    } else if (warp() == CREW_WARPS) {
        keep_barriers(plan, current);
    } else if constexpr (RING) {
        stream_weights(plan, weights);
    }
}

size_t workspace_of(const stage &s)
{
    switch (s.kind) {
    case step::product:
        return workspace_bytes(s.product.x.stored, s.product.batch);
    case step::pack:
        return workspace_bytes(s.pack.row.stored);
    case step::attend:
        return std::max(sizeof(attention_workspace<128>), sizeof(join_workspace));
    default:
        return 0;
    }
}

/* On Hopper, asking for the path `mma` also asks for what older devices run. */
bool has_copy_engine(const device &gpu)
{
    return gpu.capability > 90 || gpu.products == path::wgmma;
}

} // namespace

size_t workspace_bytes(const iso_view &x, int strips)
{
    const shared_row row(nullptr, x.cols, x.x8 && strips);
    return (size_t)(row.end() + (size_t)strips * STRIP_ROWS * sums_stride(row));
}

size_t most_workspace_bytes(const device &gpu)
{
    return gpu.shared_bytes - STATIC_SHARED_BYTES;
}

void launch_stages(launcher &on, const std::vector<stage> &stages, float *polled, size_t polled_count)
{
    size_t workspace = 0;
    std::vector<dealt_weight> weights;
    for (const stage &s : stages) {
        workspace = std::max(workspace, ISO_ROUND_UP(workspace_of(s), 128));
        if (s.kind == step::product)
            weights.push_back(s.product.weight);
    }

    const size_t list_bytes = weights.size() * sizeof weights[0];
    const int room = (int)(most_workspace_bytes(on.gpu) - workspace - list_bytes);
    const bool streams = weights.size() && has_copy_engine(on.gpu) && room >= FEWEST_SLOTS * SLOT_BYTES;
    const int slots = streams ? std::min(room / SLOT_BYTES, MOST_SLOTS) / TEAMS * TEAMS : 0;
    const schedule plan = {(const stage *)on.keep(stages.size() * sizeof(stage), stages.data()),
                           (int)stages.size(),
                           (unsigned long long *)on.keep(sizeof(unsigned long long)),
                           slots ? (const dealt_weight *)on.keep(list_bytes, weights.data()) : nullptr,
                           (int)weights.size(),
                           (int)workspace,
                           slots,
                           (uint4 *)polled,
                           (int)(polled_count / 4)};
    cudaLaunchAttribute together = {cudaLaunchAttributeCooperative};
    together.val.cooperative = true;
    on.launch_with({together}, slots ? run_stages<true> : run_stages<false>, on.gpu.processors, THREADS,
                   workspace + (slots ? (size_t)slots * SLOT_BYTES + list_bytes : 0), plan);
}

} // namespace iso::decode
