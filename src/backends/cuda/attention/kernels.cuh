/* Launches the tensor-core kernels. `Cores` is one way to multiply, with these members:
 *   PATH, RANK    when the module uses it
 *   matrix        what loads read: `describe` makes one from integer_heads
 *   SIZE_STEP     what divides the head sizes that it can load
 *   ROW_RUN       how many channels a thread reads at once; it divides SIZE_STEP
 *   ring          streams each step's operands through shared memory: `open` starts a task's loads, those
 *                 of each group's own panels included, and every thread acquires and releases every step
 *   SUBNORMALS    whether it multiplies subnormal fp16 exactly
 *   dots, mix     start products of pairs of sets of panels, or of rounded weights and a panel
 *   finish        waits for the products that were started, but for those of the last LEFT calls
 *   publish       makes this thread's writes to shared memory visible to products after the next barrier */
#pragma once

#include <algorithm>

#include "backends/cuda/attention/backward.cuh"
#include "backends/cuda/kernel.cuh"

namespace iso::attention
{

/* The padded size of a head, a block's groups, the blocks that share a processor, and the stages of a ring.
 */
template <int HEAD_SIZE, int GROUP_COUNT, int BLOCK_COUNT, int STAGE_COUNT = 1> struct shape {
    static constexpr int SIZE = HEAD_SIZE, PANELS = SIZE / ISO_RUN;
    static constexpr int GROUPS = GROUP_COUNT, THREADS = GROUPS * GROUP;
    static constexpr int BLOCKS = BLOCK_COUNT, STAGES = STAGE_COUNT;
};

/* Hands out consecutive parts of a call's scratch. */
struct carver {
    char *base;
    size_t used = 0;

    template <typename T> T *take(size_t count)
    {
        const size_t first = used;
        used += ISO_ROUND_UP(count * sizeof(T), 256);
        return (T *)((uintptr_t)base + first);
    }

    /* A small batch fills the device only with smaller tasks, and the longest of them ends sooner. */
    template <typename Shape> task_list take_list(const device &gpu, const iso_call &call, bool by_keys)
    {
        const iso_heads &h = call.attrs.heads;
        const int members = by_keys ? 1 : h.heads / h.kv_heads;
        const int units = call.in[0].rows / ISO_RUN * h.kv_heads * members;
        const int groups = std::clamp((2 * units + gpu.processors) / (3 * gpu.processors), 1, Shape::GROUPS);
        return {take<task_list::progress>(1), take<task>(task_list::capacity(call.in[1], members, groups)),
                members, groups, by_keys};
    }
};

template <typename Cores>
__global__ __launch_bounds__(PREPARE_THREADS) void list_tasks(iso_view runs, iso_heads heads, task_list list)
{
    list.fill<PREPARE_THREADS>(runs, heads);
}

template <typename Shape> int blocks_for(const device &gpu, const iso_call &call, const task_list &list)
{
    const size_t items =
        task_list::capacity(call.in[1], list.members, list.groups) * call.attrs.heads.kv_heads;
    return (int)ISO_MIN(items, (size_t)gpu.processors * Shape::BLOCKS);
}

template <typename Cores, int SIZE> bool suits(const device &gpu, const iso_call &call, size_t shared_bytes)
{
    const int size = call.attrs.heads.head_size;
    return gpu.products >= Cores::PATH && size % Cores::SIZE_STEP == 0 &&
           ISO_ROUND_UP(size, ISO_RUN) == SIZE && shared_bytes <= gpu.shared_bytes && !iso_has_tail(&call);
}

template <typename Cores, typename Shape> struct forward_kernel {
    static constexpr size_t SHARED = sizeof(forward_memory<Cores, Shape>);
    const registration entry{{Cores::RANK, accepts, launch, scratch_bytes}};

    static bool accepts(const device &gpu, const iso_call &call)
    {
        const bool takes = call.kind == ISO_OP_PACK_ATTENTION
                               ? call.attrs.heads.head_size % 8 == 0
                               : call.kind == ISO_OP_ATTENTION && call.in[0].type == ISO_HEAD_PACK;
        return takes && suits<Cores, Shape::SIZE>(gpu, call, SHARED);
    }

    /* The head pack is in scratch if it is neither an operand nor a result. */
    static iso_view take_pack(carver &parts, const iso_call &call)
    {
        if (call.kind == ISO_OP_ATTENTION || call.out[2].type)
            return call.kind == ISO_OP_ATTENTION ? call.in[0] : call.out[2];
        const iso_heads &h = call.attrs.heads;
        iso_view pack = {nullptr,
                         call.out[0].axis,
                         ISO_HEAD_PACK,
                         call.out[0].rows,
                         (h.heads + 2 * h.kv_heads) * h.head_size,
                         h.head_size};
        pack.data = parts.take<char>(pack_bytes(pack));
        return pack;
    }

    static void launch(launcher &on, const iso_call &call)
    {
        carver parts{(char *)call.scratch};
        const iso_heads &h = call.attrs.heads;
        const task_list list = parts.take_list<Shape>(on.gpu, call, false);
        const iso_view pack = take_pack(parts, call);
        const auto packed = Cores::describe(on, integer_heads::of_pack(pack));
        forward_operands<Cores> in = {packed, packed, key_layout::of_pack(pack, h), list};
        if (const iso_view &cache = call.in[3]; cache.type == ISO_PACKED_CACHE) {
            in.keys = Cores::describe(
                on, integer_heads::apart(cache_row(cache, 0, 0), cache.rows, 2 * h.kv_heads, h.head_size));
            in.layout = key_layout::of_cache(cache, call.in[2]);
        }
        if (call.kind == ISO_OP_PACK_ATTENTION) {
            in.queries = call.in[0], in.keeps_queries = call.out[2].type;
            const int warps = ISO_CEIL_DIV(pack.rows, 8) * 2 * h.kv_heads;
            on.launch(pack_keys<Cores, Shape::PANELS>, 1 + ISO_CEIL_DIV(warps, PREPARE_THREADS / 32),
                      PREPARE_THREADS, 0, call, pack, list);
        } else {
            on.launch(list_tasks<Cores>, 1, PREPARE_THREADS, 0, call.in[1], h, list);
        }
        iso_call from_pack = call;
        from_pack.in[0] = pack;
        on.launch(attend<Cores, Shape>, blocks_for<Shape>(on.gpu, call, list), Shape::THREADS, SHARED,
                  from_pack, in);
    }

    static size_t scratch_bytes(const device &gpu, const iso_call &call)
    {
        carver parts{};
        parts.take_list<Shape>(gpu, call, false);
        take_pack(parts, call);
        return parts.used;
    }
};

template <typename Cores, typename QueryShape, typename KeyShape> struct backward_kernel {
    static constexpr int SIZE = QueryShape::SIZE;
    static constexpr size_t QUERY_SHARED = sizeof(query_gradient_memory<Cores, QueryShape>);
    static constexpr size_t KEY_SHARED = sizeof(key_gradient_memory<Cores, KeyShape>);
    const registration entry{{Cores::RANK, accepts, launch, scratch_bytes}};

    static bool accepts(const device &gpu, const iso_call &call)
    {
        return call.kind == ISO_OP_ATTENTION_GRAD && call.in[0].type == ISO_HEAD_PACK &&
               suits<Cores, SIZE>(gpu, call, ISO_MAX(QUERY_SHARED, KEY_SHARED));
    }

    static gradient_scratch lay_out(carver &parts, const device &gpu, const iso_call &call)
    {
        const iso_heads &h = call.attrs.heads;
        const size_t rows = call.in[0].rows, packed_heads = h.heads + h.kv_heads;
        return {parts.take_list<QueryShape>(gpu, call, false),
                parts.take_list<KeyShape>(gpu, call, true),
                integer_heads::of_pack(call.in[0]),
                parts.take<__half>((packed_heads + h.heads) * rows * SIZE),
                parts.take<column_floats>(call.in[1].rows * packed_heads * QueryShape::PANELS),
                parts.take<query_notes>(h.heads * rows),
                (int)packed_heads};
    }

    static void launch(launcher &on, const iso_call &call)
    {
        carver parts{(char *)call.scratch};
        const gradient_scratch scratch = lay_out(parts, on.gpu, call);
        const iso_heads &h = call.attrs.heads;
        const gradient_operands<Cores> in = {
            Cores::describe(on, scratch.pack),
            Cores::describe(on, integer_heads::apart(scratch.packs, scratch.pack.rows,
                                                     scratch.packed_heads + h.heads, SIZE)),
            key_layout::of_pack(call.in[0], h), scratch};
        const int units = call.in[1].rows * call.attrs.heads.kv_heads;
        const int packers = ISO_MIN(ISO_CEIL_DIV(units, PREPARE_THREADS / GROUP), on.gpu.processors * 4);
        on.launch(prepare_keys<Cores, SIZE>, 2 + packers, PREPARE_THREADS, 0, call, scratch);
        on.launch(query_gradient<Cores, QueryShape>, blocks_for<QueryShape>(on.gpu, call, scratch.by_queries),
                  QueryShape::THREADS, QUERY_SHARED, call, in);
        on.launch(key_gradient<Cores, KeyShape>, blocks_for<KeyShape>(on.gpu, call, scratch.by_keys),
                  KeyShape::THREADS, KEY_SHARED, call, in);
    }

    static size_t scratch_bytes(const device &gpu, const iso_call &call)
    {
        carver parts{};
        lay_out(parts, gpu, call);
        return parts.used;
    }
};

} // namespace iso::attention
