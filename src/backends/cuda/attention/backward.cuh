/* Attention's gradient on tensor cores. dQ joins in key order, and dK and dV in query order, so one kernel
 * streams keys past its queries and another streams queries past its keys. Each computes the scores anew. */
#pragma once

#include "backends/cuda/attention/prepare.cuh"

namespace iso::attention
{

/* Threads from `first_thread` on in a group copy the scales of a run's channels. */
template <int PANELS>
ISO_DEVICE void load_channel_scales(column_floats (&to)[PANELS], const column_floats *from, int first_thread)
{
    const unsigned n = threadIdx.x % GROUP - first_thread;
    if (n < sizeof to / sizeof(float4))
        copy_async((float4 *)to + n, (const float4 *)from + n);
}

template <typename Cores, typename Shape> struct query_gradient_memory {
    struct stage {
        panel keys[Shape::PANELS], values[Shape::PANELS], channels[Shape::PANELS];
        key_scales scales;
        column_floats channel_scales[Shape::PANELS];
    } stages[Cores::STAGES];
    panel queries[Shape::GROUPS][Shape::PANELS], d_out[Shape::GROUPS][Shape::PANELS];
};

template <typename Cores, typename Shape>
__global__ __launch_bounds__(Shape::THREADS, Shape::BLOCKS) void query_gradient(
    const __grid_constant__ iso_call call, const __grid_constant__ gradient_scratch scratch)
{
    constexpr int SIZE = Shape::SIZE;
    using memory = query_gradient_memory<Cores, Shape>;
    extern __shared__ panel block_memory[];
    memory &shared = *(memory *)block_memory;
    const iso_heads &h = call.attrs.heads;

    for_tasks(call, scratch.by_queries, [&](const assignment &a) {
        const int head = a.kv_head * scratch.by_queries.members + a.member, key_head = h.heads + a.kv_head;
        auto &queries = shared.queries[a.group];
        auto &d_out = shared.d_out[a.group];
        load_panels<GROUP>(queries, rows_in_pack(call.in[0], head), a.run.row, a.run.count);
        const key_source source(call.in[0], h, a.kv_head);
        const head_rows channels = scratch.rows_in<SIZE>(scratch.channels, key_head);
        const int first_run = a.run_index - a.run.position / ISO_RUN;
        ring stream(Cores{}, shared.stages, [&, step = a.all.begin](typename memory::stage &to) mutable {
            if (step < a.all.end) {
                const int row = step_row(a.run, step, nullptr), count = step_count(a.run, step);
                source.load<Shape>(to, row, count);
                if (Shape::loads_panels())
                    load_panels<Shape::LOADERS>(to.channels, channels, row, count);
                if (a.group == 0)
                    load_channel_scales(to.channel_scales,
                                        scratch.scales_of<SIZE>(first_run + step, key_head), 0);
            }
            step++;
        });

        const query_notes notes[2] = {pack_d_out(d_out, call, scratch, a.run, head, 0),
                                      pack_d_out(d_out, call, scratch, a.run, head, 1)};
        store_panels(scratch.rows_in<SIZE>(scratch.d_out, head), d_out, a.run);
        if (a.has_unit)
            pack_channels<SIZE>(call.in[0], scratch, a.run, a.run_index, head);
        steps quick = keys_seen_whole(h, a.run);
        if (!__all_sync(ALL_LANES, is_tame(notes[0].log_sum) && is_tame(notes[1].log_sum)))
            *scratch.wild = true, quick = {0, 0};
        stream.start();

        fragment dq[Shape::PANELS] = {};
        for (int step = a.all.begin; step < a.all.end; step++, stream.next()) {
            if (!a.own.holds(step)) {
                stream.refill();
                continue;
            }
            const auto &stage = stream.current();
            fragment scores, ds;
            Cores::dots(scores, queries, stage.keys);
            Cores::dots(ds, d_out, stage.values);
            if (Shape::refills(a.group, 0))
                stream.refill();
            Cores::finish(scores, ds);
            if (quick.holds(step))
                differentiate(scores, ds, notes, stage.scales, no_mask{}, tame_term{});
            else
                differentiate(scores, ds, notes, stage.scales, mask::of_queries(h, a.run, step),
                              any_term{true});
            rounded_weights weights;
            weights.round(ds);
#pragma unroll
            for (int n = 0; n < Shape::PANELS; n++) {
                fragment part;
                Cores::mix(part, weights.pairs, stage.channels[n]);
                if (n == 0 && Shape::refills(a.group, 1))
                    stream.refill();
                Cores::finish(part);
                weights.join(dq[n], part, stage.channel_scales[n]);
            }
        }
        store_gradient(call.out[0], a.run, head * SIZE, SIZE, dq, false, call.attrs.scalar);
    });
}

template <typename Cores, typename Shape> struct key_gradient_memory {
    struct stage {
        panel queries[Shape::PANELS], d_out[Shape::PANELS], channels[Shape::PANELS];
        query_notes notes[ISO_RUN];
        column_floats channel_scales[Shape::PANELS];
    } stages[Cores::STAGES];
    panel keys[Shape::GROUPS][Shape::PANELS], values[Shape::GROUPS][Shape::PANELS];
};

template <typename Cores, typename Shape>
__global__ __launch_bounds__(Shape::THREADS, Shape::BLOCKS) void key_gradient(
    const __grid_constant__ iso_call call, const __grid_constant__ gradient_scratch scratch)
{
    constexpr int SIZE = Shape::SIZE;
    using memory = key_gradient_memory<Cores, Shape>;
    extern __shared__ panel block_memory[];
    memory &shared = *(memory *)block_memory;
    const iso_heads &h = call.attrs.heads;
    const iso_view &pack = call.in[0];

    for_tasks(call, scratch.by_keys, [&](const assignment &a) {
        const int key_head = h.heads + a.kv_head, value_head = key_head + h.kv_heads;
        const int first_head = a.kv_head * scratch.by_queries.members;
        const int end_head = first_head + scratch.by_queries.members;
        auto &keys = shared.keys[a.group];
        auto &values = shared.values[a.group];
        load_panels<GROUP>(keys, rows_in_pack(pack, key_head), a.run.row, a.run.count);
        load_panels<GROUP>(values, rows_in_pack(pack, value_head), a.run.row, a.run.count);
        const float key_scale[2] = {scale_in_pack(pack, key_head, a.run, 0),
                                    scale_in_pack(pack, key_head, a.run, 1)};
        const float value_scale[2] = {scale_in_pack(pack, value_head, a.run, 0),
                                      scale_in_pack(pack, value_head, a.run, 1)};
        const int first_run = a.run_index - a.run.position / ISO_RUN;
        const auto load = [&, head = first_head, step = a.all.begin](typename memory::stage &to) mutable {
            if (head == end_head || step == a.all.end)
                return;
            const int row = step_row(a.run, step, nullptr), count = step_count(a.run, step);
            if (Shape::loads_panels()) {
                load_panels<Shape::LOADERS>(to.queries, rows_in_pack(pack, head), row, count);
                load_panels<Shape::LOADERS>(to.d_out, scratch.rows_in<SIZE>(scratch.d_out, head), row, count);
                load_panels<Shape::LOADERS>(to.channels, scratch.rows_in<SIZE>(scratch.channels, head), row,
                                            count);
            }
            if (Shape::loads_scales()) {
                const int token = threadIdx.x % GROUP;
                if (token < ISO_RUN)
                    copy_async(to.notes + token, scratch.notes + (size_t)head * scratch.rows + row + token,
                               token < count);
                load_channel_scales(to.channel_scales, scratch.scales_of<SIZE>(first_run + step, head),
                                    ISO_RUN);
            }
            if (++step == a.all.end)
                step = a.all.begin, head++;
        };
        ring stream(Cores{}, shared.stages, load);
        const steps quick = warp_uniform(*scratch.wild) ? steps{0, 0} : queries_seeing_whole(h, a.run);
        stream.start();

        for (int head = first_head; head < end_head; head++) {
            fragment dk[Shape::PANELS] = {}, dv[Shape::PANELS] = {};
            for (int step = a.all.begin; step < a.all.end; step++, stream.next()) {
                if (!a.own.holds(step)) {
                    stream.refill();
                    continue;
                }
                const auto &stage = stream.current();
                fragment p, ds;
                Cores::dots(p, keys, stage.queries);
                Cores::dots(ds, values, stage.d_out);
                if (Shape::refills(a.group, 0))
                    stream.refill();
                Cores::finish(p, ds);
                rounded_weights for_values, for_keys;
                if (quick.holds(step)) {
                    differentiate(p, ds, stage.notes, key_scale, value_scale, no_mask{}, tame_term{});
                    for_values.round_positive<Cores>(p);
                } else {
                    differentiate(p, ds, stage.notes, key_scale, value_scale, mask::of_keys(h, a.run, step),
                                  any_term{true});
                    for_values.round(p);
                }
#pragma unroll
                for (int n = 0; n < Shape::PANELS; n++) {
                    fragment value_part, key_part;
                    Cores::mix(value_part, for_values.pairs, stage.d_out[n]);
                    if (n == 0 && Shape::refills(a.group, 1))
                        stream.refill();
                    if (n == 0)
                        for_keys.round(ds);
                    Cores::finish(value_part);
                    Cores::mix(key_part, for_keys.pairs, stage.channels[n]);
                    for_values.join(dv[n], value_part);
                    Cores::finish(key_part);
                    for_keys.join(dk[n], key_part, stage.channel_scales[n]);
                }
            }
            store_gradient(call.out[0], a.run, key_head * SIZE, SIZE, dk, head > first_head,
                           head + 1 == end_head ? call.attrs.scalar : 1);
            store_gradient(call.out[0], a.run, value_head * SIZE, SIZE, dv, head > first_head, 1);
        }
    });
}

} // namespace iso::attention
