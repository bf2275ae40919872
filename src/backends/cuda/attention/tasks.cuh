/* Shares attention out among blocks. A unit is one run of one head, and a group of warps works on it.
 * A task is a few consecutive units of one document and one key head, which can share what they stream. */
#pragma once

#include "backends/cuda/attention/scores.cuh"

namespace iso::attention
{

struct alignas(8) task {
    int32_t run;
    int16_t member; /* of the first unit: its head's place among those that share the key head */
    int16_t units;
};

/* The tasks of one key head, longest first, since documents' lengths are known only on the device. */
struct task_list {
    int *count;
    task *tasks;
    int members; /* units in a run */
    int groups;  /* the most units in a task */
    bool by_keys;

    static size_t capacity(const iso_view &runs, int members, int groups)
    {
        return (size_t)runs.rows * ISO_MIN(members, members / groups + 2);
    }

    ISO_DEVICE steps steps_of(const iso_heads &h, const iso_run &run) const
    {
        return by_keys ? queries_seeing(h, run) : keys_seen_by(h, run);
    }

    /* One block of THREADS threads sorts by counting. The order among equals changes no result. */
    template <int THREADS> __device__ void fill(const iso_view &run_view, const iso_heads &h) const
    {
        constexpr int BUCKETS = 512, SHARE = BUCKETS / 32;
        __shared__ int places[BUCKETS];
        for (int n = threadIdx.x; n < BUCKETS; n += THREADS)
            places[n] = 0;
        const auto for_tasks = [&](auto visit) {
            const iso_run *runs = (const iso_run *)run_view.data;
            const int live = iso_live(&run_view);
            __syncthreads();
            for (int r = threadIdx.x; r < live; r += THREADS) {
                const steps all = steps_of(h, runs[r]);
                const int before = runs[r].position / ISO_RUN * members;
                for (int member = continues(runs, r) ? (groups - before % groups) % groups : 0;
                     member < members; member += groups - (before + member) % groups)
                    visit(places[max(0, BUCKETS - 1 - (all.end - all.begin))], runs, live, r, member,
                          groups - (before + member) % groups);
            }
            __syncthreads();
        };
        for_tasks([](int &place, const iso_run *, int, int, int, int) { atomicAdd(&place, 1); });
        if (threadIdx.x < 32) {
            int *own = places + threadIdx.x * SHARE, end = 0;
            for (int n = 0; n < SHARE; n++)
                end += own[n];
            for (int distance = 1; distance < 32; distance *= 2) {
                const int earlier = __shfl_up_sync(ALL_LANES, end, distance);
                end += threadIdx.x >= distance ? earlier : 0;
            }
            if (threadIdx.x == 31)
                *count = end;
            for (int n = SHARE - 1; n >= 0; n--)
                own[n] = end -= own[n];
        }
        for_tasks([&](int &place, const iso_run *runs, int live, int r, int member, int room) {
            int units = members - member;
            for (int next = r + 1; units < room && next < live && continues(runs, next); next++)
                units += members;
            tasks[atomicAdd(&place, 1)] = {r, (int16_t)member, (int16_t)min(units, room)};
        });
    }

  private:
    static __device__ bool continues(const iso_run *runs, int r)
    {
        const iso_run &run = runs[r], &last = runs[max(r - 1, 0)];
        return run.length && run.length == last.length && run.pages == last.pages &&
               run.position % ISO_RUN == 0 && run.position == last.position + last.count;
    }
};

/* Lets the compiler keep a value that a whole warp shares in a uniform register. */
ISO_DEVICE int warp_uniform(int x)
{
    return __shfl_sync(ALL_LANES, x, 0);
}

/* What one group does in one task. A group that is left without a unit only helps to load. */
struct assignment {
    int group, kv_head;
    int run_index, member;
    bool has_unit;
    iso_run run;
    steps own, all; /* the unit's, and the task's */
};

/* Calls `work(assignment)` for each of this block's tasks. Blocks take them back and forth, for balance. */
template <typename Work> ISO_DEVICE void for_tasks(const iso_call &call, const task_list &list, Work work)
{
    const iso_heads &h = call.attrs.heads;
    const iso_run *runs = (const iso_run *)call.in[1].data;
    for (int round = 0;; round++) {
        const int item = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        if (item >= warp_uniform(*list.count) * h.kv_heads)
            return;
        const task t = list.tasks[item / h.kv_heads];
        assignment a;
        a.group = warp_uniform(threadIdx.x / GROUP);
        a.kv_head = item % h.kv_heads;
        a.has_unit = warp_uniform(a.group < t.units);
        const int unit = t.member + min(a.group, t.units - 1);
        a.run_index = warp_uniform(t.run + unit / list.members);
        a.member = warp_uniform(unit % list.members);
        const iso_run run = runs[a.run_index];
        a.run = {warp_uniform(run.row), a.has_unit ? warp_uniform(run.count) : 0, warp_uniform(run.position),
                 warp_uniform(run.length), warp_uniform(run.pages)};
        a.own = a.has_unit ? list.steps_of(h, a.run) : steps{0, 0};
        a.all = {warp_uniform(list.steps_of(h, runs[t.run]).begin),
                 warp_uniform(list.steps_of(h, runs[t.run + (t.member + t.units - 1) / list.members]).end)};
        __syncthreads();
        work(a);
    }
}

} // namespace iso::attention
