/* Shares attention out among blocks. A unit is one run of one head, and a group of warps works on it.
 * A task is a few consecutive units of one document and one key head, which can share what they stream. */
#pragma once

#include "backends/cuda/attention/panel.cuh"
#include "backends/cuda/attention/steps.cuh"

namespace iso::attention
{

constexpr int PREPARE_THREADS = 512; /* in a block of the kernels that list tasks */

struct alignas(16) task {
    iso_run span; /* the runs of its units, as one */
    int32_t first_run;
    int32_t member; /* of the first unit: its head's place among those that share the key head */
    int32_t units;
};

/* The tasks of one key head, longest first, since documents' lengths are known only on the device. */
struct task_list {
    struct progress {
        unsigned count;   /* of tasks */
        unsigned claimed; /* tasks of any key head, beyond those that are dealt out */
    } * state;
    task *tasks;
    int members; /* units in a run */
    int groups;  /* the most units in a task */
    bool by_keys;

    static size_t capacity(const iso_view &runs, int members, int groups)
    {
        return (size_t)runs.rows * ISO_MIN(members, members / groups + 2);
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
                const steps all = by_keys ? queries_seeing(h, runs[r]) : keys_seen_by(h, runs[r]);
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
                *state = {(unsigned)end, 0};
            for (int n = SHARE - 1; n >= 0; n--)
                own[n] = end -= own[n];
        }
        for_tasks([&](int &place, const iso_run *runs, int live, int r, int member, int room) {
            task t = {runs[r], r, member, members - member};
            for (r++; t.units < room && r < live && continues(runs, r); r++)
                t.units += members, t.span.count += runs[r].count;
            t.units = min(t.units, room);
            tasks[atomicAdd(&place, 1)] = t;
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

/* What one group does in one task. A group that is left without a unit has a run of no tokens. */
struct assignment {
    int kv_head, head; /* the first is negative once the tasks have run out */
    int run_index;
    iso_run run;
    steps own, all; /* the unit's, and the task's */
    steps whole;    /* those of the unit that need no mask */

    /* Without a cache, a document's runs are all listed. */
    ISO_DEVICE int run_at(int step) const
    {
        return run_index - run.position / ISO_RUN + step;
    }
};

/* Hands a block its tasks. The first rounds are dealt out back and forth, and the rest go to whichever block
 * asks first. Blocks that share a processor differ in speed, so they are dealt only two. */
template <bool BY_KEYS, typename Shape> struct task_queue {
    using memory = assignment[2][Shape::GROUPS];

    const iso_heads &h;
    const task_list &list;
    memory &shared;
    unsigned round = 0; /* of the next task */
    unsigned item;      /* the same task, in the block's first thread */

    ISO_DEVICE task_queue(const iso_heads &h, const task_list &list, memory &shared)
        : h(h), list(list), shared(shared)
    {
        claim();
    }

    /* Comes once in each task, as it stores its results, which hides the wait for the answer. */
    ISO_DEVICE void claim()
    {
        item = 0;
        if (threadIdx.x)
            return;
        const unsigned dealt =
            Shape::BLOCKS > 1 ? 2 : max(__ldg(&list.state->count) * h.kv_heads / (2 * gridDim.x), 1) * 2;
        item = round < dealt ? round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x)
                             : dealt * gridDim.x + atomicInc(&list.state->claimed, ~0u);
    }

    /* Is a barrier of the block. Returns false at the end. */
    ISO_DEVICE bool next(assignment &a, int group)
    {
        const unsigned taken = warp_uniform(item);
        if (threadIdx.x < Shape::GROUPS) {
            const unsigned index = taken / h.kv_heads;
            shared[round % 2][threadIdx.x] =
                index < __ldg(&list.state->count)
                    ? unit_of(list.tasks[index], taken - index * h.kv_heads, threadIdx.x)
                    : assignment{-1};
        }
        __syncthreads();
        a = read_uniform(shared[round++ % 2][group]);
        return a.kv_head >= 0;
    }

  private:
    ISO_DEVICE steps steps_of(const iso_run &run) const
    {
        return BY_KEYS ? queries_seeing(h, run) : keys_seen_by(h, run);
    }

    ISO_DEVICE assignment unit_of(const task t, int kv_head, int group) const
    {
        assignment a = {kv_head, 0, t.first_run, t.span};
        int member = t.member + min(group, t.units - 1);
        for (; member >= list.members; member -= list.members, a.run_index++) {
            const int passed = ISO_RUN - a.run.position % ISO_RUN;
            a.run.row += passed, a.run.position += passed, a.run.count -= passed;
        }
        a.head = kv_head * list.members + member;
        a.run.count = group < t.units ? min(a.run.count, ISO_RUN - a.run.position % ISO_RUN) : 0;
        a.own = group < t.units ? steps_of(a.run) : steps{0, 0};
        a.all = steps_of(t.span);
        a.whole = BY_KEYS ? queries_seeing_whole(h, a.run) : keys_seen_whole(h, a.run);
        return a;
    }
};

} // namespace iso::attention
