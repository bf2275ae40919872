/* Attention's gradient on tensor cores. dQ joins in key order, and dK and dV in query order, so one kernel
 * streams keys past its queries and another streams queries past its keys. Each computes the scores anew. */
#pragma once

#include "backends/cuda/attention/prepare.cuh"

namespace iso::attention
{

template <typename Cores> struct gradient_operands {
    typename Cores::matrix pack, packs;
    key_layout layout;
    gradient_scratch scratch;

    /* One run of a query or key head, packed by channel. */
    template <int SIZE, typename Loader, typename Stage>
    ISO_DEVICE void load_channels(Loader &loader, Stage &to, int head, int run_index, int row,
                                  int count) const
    {
        loader.panels(to.channels, packs, head, row, count);
        share_out<Loader::THREADS, SIZE / 4>([&](int n) {
            copy_or_clear((float4 *)to.channel_scales + n,
                          (const float4 *)scratch.scales_of<SIZE>(run_index, head) + n);
        });
    }
};

template <typename Cores, typename Shape> struct query_gradient_memory {
    struct stage {
        panel keys[Shape::PANELS], values[Shape::PANELS], channels[Shape::PANELS];
        key_scales scales;
        column_floats channel_scales[Shape::PANELS];
    };
    panel queries[Shape::GROUPS][Shape::PANELS], d_out[Shape::GROUPS][Shape::PANELS];
    typename Cores::ring<stage, Shape>::memory ring;
    unsigned next_task[2];
};

template <typename Cores, typename Shape>
ISO_KERNEL_OF(Shape)
query_gradient(const __grid_constant__ iso_call call, const __grid_constant__ gradient_operands<Cores> in)
{
    constexpr int SIZE = Shape::SIZE;
    using memory = query_gradient_memory<Cores, Shape>;
    extern __shared__ panel block_memory[];
    memory &shared = *(memory *)block_memory;
    typename Cores::ring<typename memory::stage, Shape> ring(shared.ring);
    const iso_heads &h = call.attrs.heads;
    const gradient_scratch &scratch = in.scratch;
    const int group = warp_uniform(threadIdx.x / GROUP);
    auto &queries = shared.queries[group];
    auto &d_out = shared.d_out[group];

    for_tasks<false, Shape>(h, scratch.by_queries, group, shared.next_task, [&](const assignment &a) {
        const int head = a.kv_head * scratch.by_queries.members + a.member;
        const auto load = [&](auto &loader, typename memory::stage &to, int index) {
            const int step = a.all.begin + index, row = step_row(a.run, step, nullptr),
                      count = step_count(a.run, step);
            in.layout.load(loader, to, in.pack, a.kv_head, h.kv_heads + a.kv_head, row, count);
            in.template load_channels<SIZE>(loader, to, h.heads + a.kv_head, a.run_at(step), row, count);
        };
        ring.open(a.all.end - a.all.begin, load,
                  [&](auto &loader) { loader.panels(queries, in.pack, head, a.run.row, a.run.count); });

        query_notes notes[2];
        pack_d_out(d_out, notes, call, scratch, a.run, head);
        Cores::publish();
        __syncthreads();
        if (a.run.count)
            pack_channels<SIZE>(call.in[0], scratch, a.run, a.run_index, head);
        steps quick = keys_seen_whole(h, a.run);
        if (!__all_sync(ALL_LANES, is_tame(notes[0].log_sum) && is_tame(notes[1].log_sum)))
            *scratch.wild = true, quick = {0, 0};
        ring.wait_for_own();

        fragment dq[Shape::PANELS] = {};
        for (int step = a.all.begin; step < a.all.end; step++, ring.release(load)) {
            const auto &stage = ring.acquire();
            if (!a.own.holds(step))
                continue;
            fragment scores, ds;
            Cores::dots(scores, queries, stage.keys, ds, d_out, stage.values);
            Cores::finish(scores, ds);
            rounded_weights weights;
            if (quick.holds(step)) {
                differentiate(scores, ds, notes, stage.scales.keys, stage.scales.values, no_mask{},
                              tame_term{});
                weights.round(ds);
            } else {
                differentiate(scores, ds, notes, stage.scales.keys, stage.scales.values,
                              mask::of_queries(h, a.run, step), any_term{true});
                weights.round(ds);
            }
#pragma unroll
            for (int n = 0; n < Shape::PANELS; n++) {
                fragment part;
                Cores::mix(part, weights.pairs, stage.channels[n]);
                const held_floats channel_scales = stage.channel_scales[n];
                Cores::finish(part);
                weights.join(dq[n], part, channel_scales);
            }
        }
        store_head(call, a.run, head, dq, call.attrs.scalar, call.attrs.scalar);
    });
}

template <typename Cores, typename Shape> struct key_gradient_memory {
    struct stage {
        panel queries[Shape::PANELS], d_out[Shape::PANELS], channels[Shape::PANELS];
        query_notes notes[ISO_RUN];
        column_floats channel_scales[Shape::PANELS];
    };
    panel keys[Shape::GROUPS][Shape::PANELS], values[Shape::GROUPS][Shape::PANELS];
    typename Cores::ring<stage, Shape>::memory ring;
    unsigned next_task[2];
};

template <typename Cores, typename Shape>
ISO_KERNEL_OF(Shape)
key_gradient(const __grid_constant__ iso_call call, const __grid_constant__ gradient_operands<Cores> in)
{
    constexpr int SIZE = Shape::SIZE;
    using memory = key_gradient_memory<Cores, Shape>;
    extern __shared__ panel block_memory[];
    memory &shared = *(memory *)block_memory;
    typename Cores::ring<typename memory::stage, Shape> ring(shared.ring);
    const iso_heads &h = call.attrs.heads;
    const iso_view &pack = call.in[0];
    const gradient_scratch &scratch = in.scratch;
    const int group = warp_uniform(threadIdx.x / GROUP), members = scratch.by_queries.members;
    auto &keys = shared.keys[group];
    auto &values = shared.values[group];

    for_tasks<true, Shape>(h, scratch.by_keys, group, shared.next_task, [&](const assignment &a) {
        const int key_head = h.heads + a.kv_head, value_head = key_head + h.kv_heads;
        const auto load = [&](auto &loader, typename memory::stage &to, unsigned index) {
            const unsigned each = a.all.end - a.all.begin;
            const int head = a.kv_head * members + index / each, step = a.all.begin + index % each;
            const int row = step_row(a.run, step, nullptr), count = step_count(a.run, step);
            loader.panels(to.queries, in.pack, head, row, count);
            loader.panels(to.d_out, in.packs, scratch.packed_heads + head, row, count);
            in.template load_channels<SIZE>(loader, to, head, a.run_at(step), row, count);
            share_out<std::decay_t<decltype(loader)>::THREADS, ISO_RUN>([&](int token) {
                copy_or_clear(to.notes + token, scratch.notes + scratch.row_of(head, row + token),
                              token < count);
            });
        };
        ring.open((a.all.end - a.all.begin) * members, load, [&](auto &loader) {
            loader.panels(keys, in.pack, key_head, a.run.row, a.run.count);
            loader.panels(values, in.pack, value_head, a.run.row, a.run.count);
        });
        const float key_scale[2] = {scale_in_pack(pack, key_head, a.run, 0),
                                    scale_in_pack(pack, key_head, a.run, 1)};
        const float value_scale[2] = {scale_in_pack(pack, value_head, a.run, 0),
                                      scale_in_pack(pack, value_head, a.run, 1)};
        const steps quick = __ldg(scratch.wild) ? steps{0, 0} : queries_seeing_whole(h, a.run);
        ring.wait_for_own();

        for (int member = 0; member < members; member++) {
            fragment dk[Shape::PANELS] = {}, dv[Shape::PANELS] = {};
            for (int step = a.all.begin; step < a.all.end; step++, ring.release(load)) {
                const auto &stage = ring.acquire();
                if (!a.own.holds(step))
                    continue;
                fragment p, ds;
                Cores::dots(p, keys, stage.queries, ds, values, stage.d_out);
                Cores::finish(p, ds);
                /* Rounding inside each branch lets the compiler overlap it with the rest. */
                rounded_weights for_values, for_keys;
                if (quick.holds(step)) {
                    differentiate(p, ds, stage.notes, key_scale, value_scale, no_mask{}, tame_term{});
                    for_values.round_positive<Cores>(p);
                    for_keys.round(ds);
                } else {
                    differentiate(p, ds, stage.notes, key_scale, value_scale, mask::of_keys(h, a.run, step),
                                  any_term{true});
                    for_values.round(p);
                    for_keys.round(ds);
                }

#pragma unroll
                for (int n = 0; n < Shape::PANELS; n++) {
                    fragment value_part, key_part;
                    Cores::mix(value_part, for_values.pairs, stage.d_out[n]);
                    Cores::finish(value_part);
                    /* Wide heads have no registers for both parts at once. */
                    if constexpr (Shape::PANELS > 1)
                        for_values.join(dv[n], value_part), Cores::finish(dv[n]);
                    Cores::mix(key_part, for_keys.pairs, stage.channels[n]);
                    if constexpr (Shape::PANELS == 1)
                        for_values.join(dv[n], value_part);
                    const held_floats channel_scales = stage.channel_scales[n];
                    Cores::finish(key_part);
                    for_keys.join(dk[n], key_part, channel_scales);
                }
            }
            add_dk_dv(call, a.run, a.kv_head, member, dk, dv);
        }
    });
}

} // namespace iso::attention
