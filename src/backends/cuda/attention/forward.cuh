/* Attention on tensor cores. `Cores` multiplies, and `Shape` sizes a block: see kernels.cuh. */
#pragma once

#include "backends/cuda/attention/mix.cuh"
#include "backends/cuda/attention/tasks.cuh"
#include "backends/cuda/cache_layout.cuh"

namespace iso::attention
{

ISO_DEVICE head_rows rows_in_pack(const iso_view &pack, int head)
{
    return {pack_row(pack, 0) + head * pack.head_size, pack_stride(pack)};
}

ISO_DEVICE float scale_in_pack(const iso_view &pack, int head, const iso_run &run, int side)
{
    return held_row(side) < run.count ? row_scales(pack, head)[run.row + held_row(side)] : 1;
}

/* One key head and its value head, in a head pack or a cache. */
struct key_source {
    head_rows keys, values;
    const float *scales; /* the one that this thread copies, for row 0 */

    ISO_DEVICE key_source(const iso_view &from, const iso_heads &h, int kv_head)
    {
        const int scaled_head = kv_head + threadIdx.x / ISO_RUN % 2 * h.kv_heads;
        if (from.type == ISO_PACKED_CACHE) {
            keys = {cache_row(from, kv_head, 0), h.head_size};
            values = {cache_row(from, h.kv_heads + kv_head, 0), h.head_size};
            scales = cache_scales(from, scaled_head);
        } else {
            keys = rows_in_pack(from, h.heads + kv_head);
            values = rows_in_pack(from, h.heads + h.kv_heads + kv_head);
            scales = row_scales(from, h.heads + scaled_head);
        }
        values.stride = keys.stride;
        scales += threadIdx.x % ISO_RUN;
    }

    template <typename Shape, typename Stage> ISO_DEVICE void load(Stage &to, int row, int count) const
    {
        if (Shape::loads_panels()) {
            load_panels<Shape::LOADERS>(to.keys, keys, row, count);
            load_panels<Shape::LOADERS>(to.values, values, row, count);
        }
        const int token = threadIdx.x % ISO_RUN, slot = column_floats::slot(token);
        if (Shape::loads_scales())
            copy_async((threadIdx.x & ISO_RUN ? to.scales.values : to.scales.keys).slots + slot, scales + row,
                       token < count);
    }
};

template <typename Cores, typename Shape> struct forward_memory {
    struct stage {
        panel keys[Shape::PANELS], values[Shape::PANELS];
        key_scales scales;
    } stages[Cores::STAGES];
    panel queries[Shape::GROUPS][Shape::PANELS];
};

template <typename Cores, typename Shape>
__global__ __launch_bounds__(Shape::THREADS,
                             Shape::BLOCKS) void attend(const __grid_constant__ iso_call call,
                                                        const __grid_constant__ task_list list)
{
    using memory = forward_memory<Cores, Shape>;
    extern __shared__ panel block_memory[];
    memory &shared = *(memory *)block_memory;
    const iso_heads &h = call.attrs.heads;
    const bool cached = call.in[3].type;
    const auto *pages = cached ? (const int32_t *)call.in[2].data : nullptr;

    for_tasks(call, list, [&](const assignment &a) {
        const int head = a.kv_head * list.members + a.member;
        auto &queries = shared.queries[a.group];
        load_panels<GROUP>(queries, rows_in_pack(call.in[0], head), a.run.row, a.run.count);
        const float unit = call.attrs.scalar * ISO_LOG2_E;
        online_softmax softmax{{scale_in_pack(call.in[0], head, a.run, 0) * unit,
                                scale_in_pack(call.in[0], head, a.run, 1) * unit}};
        const key_source source(call.in[cached ? 3 : 0], h, a.kv_head);
        ring stream(Cores{}, shared.stages, [&, step = a.all.begin](typename memory::stage &to) mutable {
            if (step < a.all.end)
                source.load<Shape>(to, step_row(a.run, step, pages), step_count(a.run, step));
            step++;
        });
        stream.start();

        const steps whole = keys_seen_whole(h, a.run);
        fragment o[Shape::PANELS] = {};
        for (int step = a.all.begin; step < a.all.end; step++, stream.next()) {
            if (!a.own.holds(step)) {
                stream.refill();
                continue;
            }
            const auto &stage = stream.current();
            fragment u;
            Cores::dots(u, queries, stage.keys);
            if (Shape::refills(a.group, 0))
                stream.refill();
            Cores::finish(u);

            scale_columns(u, stage.scales.keys);
            softmax.find_tops(u, no_mask{});
            rounded_weights weights;
            if (whole.holds(step) &&
                __all_sync(ALL_LANES, is_tame(softmax.run[0].top) && is_tame(softmax.run[1].top))) {
                softmax.weigh(u, stage.scales.values, no_mask{}, tame_term{});
                weights.round_positive<Cores>(u);
            } else {
                const mask seen = mask::of_queries(h, a.run, step);
                softmax.find_tops(u, seen);
                softmax.weigh(u, stage.scales.values, seen, any_term{true});
                weights.round(u);
            }

            float now[2];
#pragma unroll
            for (int n = 0; n < Shape::PANELS; n++) {
                fragment part;
                Cores::mix(part, weights.pairs, stage.values[n]);
                if (n == 0) {
                    if (Shape::refills(a.group, 1))
                        stream.refill();
                    if (__any_sync(ALL_LANES, softmax.top_rises()))
                        softmax.raise_tops(o, Shape::SIZE);
                    now[0] = softmax.join(0), now[1] = softmax.join(1);
                }
                Cores::finish(part);
                weights.join(o[n], part, now[0], now[1]);
            }
        }
        softmax.finish(call, a.run, head, Shape::SIZE, o);
    });
}

} // namespace iso::attention
