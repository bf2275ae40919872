/* The kernel that runs stages. Beside the crew, one warp keeps the barrier and another copies weights. */
#ifdef TRACE
#include "/tmp/wt/gdec/build/trace.cuh"
#endif
#include <algorithm>

#include "backends/cuda/decode/attention.cuh"
#include "backends/cuda/decode/product.cuh"

namespace iso::decode
{
namespace
{

constexpr int THREADS = CREW + 2 * WARP, STATIC_SHARED_BYTES = 2048, CHUNKS_IN_FLIGHT = 3;

struct schedule {
    const stage *stages;
    int count;
    unsigned long long *arrivals; /* at barriers, in all launches so far */
    int workspace_bytes, slots, in_flight;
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
        *s.id = s.row.sample(*s.sampling);
    } else if (blockIdx.x == 0) {
        const int id = *s.id;
        const float logit = s.row.logits[max(id, 0)];
        const iso_softmax softmax = s.row.softmax();
        if (threadIdx.x == 0)
            *s.softmax = softmax, *s.log_prob = id < 0 ? 0 : iso_log_prob_value(logit, softmax);
    }
}

__device__ void end_stage()
{
    asm volatile("bar.sync 3, %0;" ::"n"(CREW + WARP) : "memory");
}

template <typename Ring>
__device__ void work(int count, const stage (&current)[2], char *workspace, Ring weights)
{
    for (int n = 0; n < count; n++) {
        const stage &s = current[n % 2];
#ifdef TRACE
        if (threadIdx.x == 0)
            trace_stage = n;
#endif
        STAMP(0);
        if (s.kind == step::product)
            run_product(s.product, workspace, weights);
        else if (s.kind == step::attend && s.attention.heads.head_size == 64)
            run_attend<64>(s.attention, workspace);
        else if (s.kind == step::attend)
            run_attend<128>(s.attention, workspace);
        else if (s.kind == step::join_runs)
            run_join(s.attention, workspace);
        else if (s.kind == step::map)
            run_map(s.map);
        else if (s.kind == step::pack)
            run_pack(s.pack, workspace);
        else
            run_logits(s.kind, s.logits);
        end_stage();
        STAMP(4);
    }
}

__device__ bool is_for_first_block(const stage &s)
{
    return s.kind == step::pack || s.kind == step::sample || s.kind == step::log_prob;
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
    unsigned long long awaited = *(volatile unsigned long long *)plan.arrivals / gridDim.x * gridDim.x, seen;
    for (int n = 1; n <= plan.count; n++) {
        asm volatile("bar.arrive 2, %0;" ::"n"(CREW + WARP) : "memory");
        ((uint64_t *)&current[n % 2])[lane()] = next;
        next = word_of(plan, n + 1);
        __syncwarp();
        const bool waits =
            n < plan.count && !(is_for_first_block(current[0]) && is_for_first_block(current[1]));
        end_stage();
        if (waits && lane() == 0) {
            awaited += gridDim.x;
            asm volatile("red.release.gpu.global.add.u64 [%0], 1;" ::"l"(plan.arrivals) : "memory");
            do
                asm volatile("ld.acquire.gpu.global.u64 %0, [%1];"
                             : "=l"(seen)
                             : "l"(plan.arrivals)
                             : "memory");
            while (seen < awaited);
        }
        __syncwarp();
    }
}

template <bool RING> __global__ void __launch_bounds__(THREADS, 1) run_stages(const schedule plan)
{
    extern __shared__ __align__(128) char shared[];
    __shared__ stage current[2];
    if (warp() == CREW_WARPS)
        ((uint64_t *)current)[lane()] = word_of(plan, 0);
#if __CUDA_ARCH__ >= 900
    __shared__ ring_barriers barriers;
    const std::conditional_t<RING, ring, no_ring> weights = [&] {
        if constexpr (RING)
            return barriers.init(), ring{&barriers, shared + plan.workspace_bytes, plan.slots};
        else
            return no_ring();
    }();
#else
    const no_ring weights;
#endif
    __syncthreads();
    if (warp() < CREW_WARPS)
        work(plan.count, current, shared, weights);
    else if (warp() == CREW_WARPS)
        keep_barriers(plan, current);
#if __CUDA_ARCH__ >= 900
    else if constexpr (RING)
        if (elected())
            copy_weights(plan.stages, plan.count, weights, plan.in_flight);
#endif
}

size_t workspace_of(const stage &s)
{
    if (s.kind == step::product)
        return workspace_bytes(s.product.weight, s.product.batch * s.product.sides);
    return s.kind == step::pack ? workspace_bytes(s.pack.row.stored) : workspace_bytes();
}

/* On Hopper, asking for the path `mma` also asks for what older devices run. */
bool has_copy_engine(const device &gpu)
{
    return gpu.capability > 90 || gpu.products == path::wgmma;
}

} // namespace

size_t workspace_bytes(const iso_view &x, int tiles)
{
    const size_t row = (size_t)shared_row(nullptr, blocks_of(x)).end;
    const size_t sums = (size_t)tiles * TILE_ROWS * blocks_of(x) * sizeof(float);
    return ISO_ROUND_UP(std::max({row + sums, sizeof(query_pack<128>), sizeof(join_workspace)}), 128);
}

size_t most_workspace_bytes(const device &gpu)
{
    return gpu.shared_bytes - STATIC_SHARED_BYTES;
}

void launch_stages(launcher &on, const std::vector<stage> &stages)
{
    size_t workspace = 0;
    bool multiplies = false;
    for (const stage &s : stages) {
        workspace = std::max(workspace, workspace_of(s));
        multiplies |= s.kind == step::product;
    }
    const size_t room = multiplies && has_copy_engine(on.gpu) ? most_workspace_bytes(on.gpu) - workspace : 0;
    int slots = std::min<int>(MOST_SLOTS, room / SLOT_BYTES) / TEAMS * TEAMS;
    if (getenv("GD_SLOTS"))
        slots = std::min(slots, atoi(getenv("GD_SLOTS")));
    const schedule plan = {
        (const stage *)on.keep(stages.size() * sizeof(stage), stages.data()),
        (int)stages.size(),
        (unsigned long long *)on.keep(sizeof(unsigned long long)),
        (int)workspace,
        slots,
        std::min(slots, getenv("GD_FLIGHT") ? atoi(getenv("GD_FLIGHT")) : CHUNKS_IN_FLIGHT)};
    cudaLaunchAttribute together = {cudaLaunchAttributeCooperative};
    together.val.cooperative = !getenv("GD_NOCOOP");
    on.launch_with({together}, slots ? run_stages<true> : run_stages<false>, on.gpu.processors, THREADS,
                   workspace + (size_t)slots * SLOT_BYTES, plan);
}

} // namespace iso::decode
