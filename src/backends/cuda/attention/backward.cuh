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
    typename task_queue<false, Shape>::memory tasks;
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

    task_queue<false, Shape> tasks(h, scratch.by_queries, shared.tasks);
    for (assignment a; tasks.next(a, group);) {
        const auto load = [&](auto &loader, typename memory::stage &to, int index) {
            const int step = a.all.begin + index, row = step_row(a.run, step, nullptr),
                      count = step_count(a.run, step);
            in.layout.load(loader, to, in.pack, a.kv_head, h.kv_heads + a.kv_head, row, count);
            in.template load_channels<SIZE>(loader, to, h.heads + a.kv_head, a.run_at(step), row, count);
        };
        ring.open(a.all.count(), load,
                  [&](auto &loader) { loader.panels(queries, in.pack, a.head, a.run.row, a.run.count); });
        query_rows rows;
        pack_d_out<Cores::ROW_RUN>(d_out, rows.notes, call, scratch, a.run, a.head);
        Cores::publish();
        ring.wait_for_own();
        sync_group(group);
        if (a.run.count)
            pack_channels<SIZE>(call.in[0], scratch, a.run, a.run_index, a.head, [&](int token, int channel) {
                return queries[channel / ISO_RUN].template at<four_integers>(token, channel % ISO_RUN);
            });
        /* Keys under this scale clear the floor for all of the warp's queries. */
        const float clear_scale = __fdividef(
            CLEAR_RANGE * SHRINK - warp_peak(rows.notes[0].score.log_sum, rows.notes[1].score.log_sum),
            MOST_DOT * warp_peak(rows.notes[0].score.scale, rows.notes[1].score.scale));

        fragment dq[Shape::PANELS] = {};
        for (int step = a.all.begin; step < a.all.end; step++, ring.release(load)) {
            const auto &stage = ring.acquire();
            if (!a.own.holds(step))
                continue;
            fragment p, ds;
            const held_floats key_scales = stage.scales.keys;
            const bool small_keys = stage.scales.keys.lane_is_below(clear_scale);
            Cores::dots(p, queries, stage.keys);
            Cores::dots(ds, d_out, stage.values);
            const bool clear = whole_warp(small_keys);
            Cores::template finish<1>(p);
            rows.make_exponents(p, key_scales);
            make_exact_terms(p, clear,
                             [&] { return rows.notes[0].score.is_tame() & rows.notes[1].score.is_tame(); });

            const held_floats value_scales = stage.scales.values;
            Cores::finish(ds);
            rows.differentiate(p, ds, value_scales);
            if (!a.whole.holds(step))
                mask::of_queries(h, a.run, step).hide(0, ds);
            rounded_weights weights;
            weights.round(ds);
#pragma unroll
            for (int n = 0; n < Shape::PANELS; n++) {
                fragment part;
                Cores::mix(part, weights.pairs, stage.channels[n]);
                const held_floats channel_scales = stage.channel_scales[n];
                Cores::finish(part);
                weights.join(dq[n], part, channel_scales);
            }
        }
        tasks.claim();
        store_head(call, a.run, a.head, dq, call.attrs.scalar, call.attrs.scalar);
    }
}

template <typename Cores, typename Shape> struct key_gradient_memory {
    struct stage {
        panel queries[Shape::PANELS], d_out[Shape::PANELS], channels[Shape::PANELS];
        run_notes notes;
        column_floats channel_scales[Shape::PANELS];
    };
    panel keys[Shape::GROUPS][Shape::PANELS], values[Shape::GROUPS][Shape::PANELS];
    typename Cores::ring<stage, Shape>::memory ring;
    typename task_queue<true, Shape>::memory tasks;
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

    task_queue<true, Shape> tasks(h, scratch.by_keys, shared.tasks);
    for (assignment a; tasks.next(a, group); tasks.claim()) {
        const int key_head = h.heads + a.kv_head, value_head = key_head + h.kv_heads;
        const auto load = [&](auto &loader, typename memory::stage &to, unsigned index) {
            const unsigned each = a.all.count();
            const int head = a.kv_head * members + index / each, step = a.all.begin + index % each;
            const int row = step_row(a.run, step, nullptr), count = step_count(a.run, step);
            loader.panels(to.queries, in.pack, head, row, count);
            loader.panels(to.d_out, in.packs, scratch.packed_heads + head, row, count);
            in.template load_channels<SIZE>(loader, to, head, a.run_at(step), row, count);
            share_out<std::decay_t<decltype(loader)>::THREADS, ISO_RUN>([&](int token) {
                const query_notes *from = scratch.notes + scratch.row_of(head, row + token);
                copy_or_clear((score_notes *)to.notes.scores + token, &from->score, token < count);
                copy_or_clear((slope_notes *)to.notes.slopes + token, &from->slope, token < count);
            });
        };
        ring.open(a.all.count() * members, load, [&](auto &loader) {
            loader.panels(keys, in.pack, key_head, a.run.row, a.run.count);
            loader.panels(values, in.pack, value_head, a.run.row, a.run.count);
        });
        const key_rows rows{
            {scale_in_pack(pack, key_head, a.run, 0), scale_in_pack(pack, key_head, a.run, 1)},
            {scale_in_pack(pack, value_head, a.run, 0), scale_in_pack(pack, value_head, a.run, 1)}};
        const float largest_key = warp_peak(rows.key_scale[0], rows.key_scale[1]);
        ring.wait_for_own();

        for (int member = 0; member < members; member++) {
            fragment dk[Shape::PANELS] = {}, dv[Shape::PANELS] = {};
            for (int step = a.all.begin; step < a.all.end; step++, ring.release(load)) {
                const auto &stage = ring.acquire();
                if (!a.own.holds(step))
                    continue;
                fragment p, ds;
                const note_pair<score_notes> lane_queries = stage.notes.scores[threadIdx.x % 32];
                const bool small_queries = lane_queries.at[0].clears_floor(largest_key) &
                                           lane_queries.at[1].clears_floor(largest_key);
                Cores::dots(p, keys, stage.queries, ds, values, stage.d_out);
                const bool clear = whole_warp(small_queries), whole = a.whole.holds(step);
                Cores::finish(p, ds);
                /* The common case has no branch inside, which lets the compiler overlap all its parts. */
                rounded_weights for_values, for_keys;
                if (clear && whole) {
                    rows.make_exponents(p, stage.notes.scores);
                    make_terms(p, tame_term{});
                    rows.differentiate(p, ds, stage.notes.slopes);
                    for_values.round_positive<Cores>(p);
                    for_keys.round(ds);
                } else {
                    rows.make_exponents(p, stage.notes.scores);
                    make_exact_terms(p, clear, [&] {
                        const auto &queries = stage.notes.scores[threadIdx.x % 32].at;
                        return queries[0].is_tame() & queries[1].is_tame();
                    });
                    rows.differentiate(p, ds, stage.notes.slopes);
                    if (!whole)
                        mask::of_keys(h, a.run, step).hide(0, p, ds);
                    for_values.round(p);
                    for_keys.round(ds);
                }

#pragma unroll
                for (int n = 0; n < Shape::PANELS; n++) {
                    fragment value_part, key_part;
                    Cores::mix(value_part, for_values.pairs, stage.d_out[n]);
                    Cores::finish(value_part);
                    /* Wide heads have no registers for both parts at once. */
                    if constexpr (Shape::PANELS > 1) {
                        const held_floats channel_scales = stage.channel_scales[n];
                        for_values.join(dv[n], value_part), Cores::finish(dv[n]);
                        Cores::mix(key_part, for_keys.pairs, stage.channels[n]);
                        Cores::finish(key_part);
                        for_keys.join(dk[n], key_part, channel_scales);
                    } else {
                        Cores::mix(key_part, for_keys.pairs, stage.channels[n]);
                        for_values.join(dv[n], value_part);
                        const held_floats channel_scales = stage.channel_scales[n];
                        Cores::finish(key_part);
                        for_keys.join(dk[n], key_part, channel_scales);
                    }
                }
            }
            add_dk_dv(call, a.run, a.kv_head, member, dk, dv);
        }
    }
}

} // namespace iso::attention
