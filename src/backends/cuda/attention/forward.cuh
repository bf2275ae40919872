/* Attention on tensor cores. `Cores` multiplies, and `Shape` sizes a block: see kernels.cuh. */
#pragma once

#include "backends/cuda/attention/mix.cuh"
#include "backends/cuda/attention/operands.cuh"
#include "backends/cuda/attention/softmax.cuh"
#include "backends/cuda/cache_layout.cuh"

#define ISO_KERNEL_OF(Shape) __global__ __launch_bounds__(Shape::THREADS, Shape::BLOCKS) void

namespace iso::attention
{

ISO_DEVICE float scale_in_pack(const iso_view &pack, int head, const iso_run &run, int side)
{
    return held_row(side) < run.count ? row_scales(pack, head)[run.row + held_row(side)] : 1;
}

/* Where a head pack or a cache has its keys and values. */
struct key_layout {
    int first_head;
    const float *scales; /* of that head */
    int head_scales;
    const int32_t *pages;

    static key_layout of_pack(const iso_view &pack, const iso_heads &h)
    {
        return {h.heads, row_scales(pack, h.heads), padded_rows(pack), nullptr};
    }

    static key_layout of_cache(const iso_view &cache, const iso_view &pages)
    {
        return {0, cache_scales(cache, 0), cache.rows, (const int32_t *)pages.data};
    }

    /* Heads are counted from the first key head. */
    template <typename Loader, typename Stage, typename Matrix>
    ISO_DEVICE void load(Loader &loader, Stage &to, const Matrix &from, int key_head, int value_head, int row,
                         int count) const
    {
        loader.panels(to.keys, from, first_head + key_head, row, count);
        loader.panels(to.values, from, first_head + value_head, row, count);
        share_out<Loader::THREADS, ISO_RUN>([&](int token) {
            const int slot = column_floats::slot(token);
            copy_or_clear(to.scales.keys.slots + slot, scales + (key_head * head_scales + row + token),
                          token < count);
            copy_or_clear(to.scales.values.slots + slot, scales + (value_head * head_scales + row + token),
                          token < count);
        });
    }
};

template <typename Cores> struct forward_operands {
    typename Cores::matrix pack, keys;
    key_layout layout;
    task_list list;
    iso_view queries; /* in f32, if the head pack does not have them yet */
    bool keeps_queries;
};

template <typename Cores, typename Shape> struct forward_memory {
    struct stage {
        panel keys[Shape::PANELS], values[Shape::PANELS];
        key_scales scales;
    };
    panel queries[Shape::GROUPS][Shape::PANELS];
    typename Cores::ring<stage, Shape>::memory ring;
    typename task_queue<false, Shape>::memory tasks;
};

template <typename Cores, typename Shape>
ISO_KERNEL_OF(Shape)
attend(const __grid_constant__ iso_call call, const __grid_constant__ forward_operands<Cores> in)
{
    using memory = forward_memory<Cores, Shape>;
    extern __shared__ panel block_memory[];
    memory &shared = *(memory *)block_memory;
    typename Cores::ring<typename memory::stage, Shape> ring(shared.ring);
    const iso_heads &h = call.attrs.heads;
    const int group = warp_uniform(threadIdx.x / GROUP);
    auto &queries = shared.queries[group];

    task_queue<false, Shape> tasks(h, in.list, shared.tasks);
    for (assignment a; tasks.next(a, group);) {
        const auto load = [&](auto &loader, typename memory::stage &to, int index) {
            const int step = a.all.begin + index;
            in.layout.load(loader, to, in.keys, a.kv_head, h.kv_heads + a.kv_head,
                           step_row(a.run, step, in.layout.pages), step_count(a.run, step));
        };
        ring.open(a.all.count(), load, [&](auto &loader) {
            if (!in.queries.type)
                loader.panels(queries, in.pack, a.head, a.run.row, a.run.count);
        });
        float scales[2];
        if (in.queries.type) {
            pack_queries<Cores::ROW_RUN>(queries, scales, in.queries, h.head_size, a.run, a.head);
            Cores::publish();
            sync_group(group);
            if (in.keeps_queries)
                keep_queries(call.in[0], queries, scales, a.run, a.head);
        } else {
            scales[0] = scale_in_pack(call.in[0], a.head, a.run, 0);
            scales[1] = scale_in_pack(call.in[0], a.head, a.run, 1);
        }
        const float unit = call.attrs.scalar * ISO_LOG2_E;
        online_softmax softmax{{scales[0] * unit, scales[1] * unit}};
        /* Exponents clear the floor if tops take up to a quarter of the range, and scores the rest. */
        constexpr float CLEAR_TOP = CLEAR_RANGE / 4;
        const float clear_scale = __fdividef((CLEAR_RANGE - CLEAR_TOP) / MOST_DOT,
                                             warp_peak(softmax.query_scale[0], softmax.query_scale[1]));
        fragment o[Shape::PANELS] = {};
        ring.wait_for_own();

        for (int step = a.all.begin; step < a.all.end; step++, ring.release(load)) {
            const auto &stage = ring.acquire();
            if (!a.own.holds(step))
                continue;
            fragment u;
            Cores::dots(u, queries, stage.keys);
            const held_floats key_scales = stage.scales.keys;
            const bool masked = !a.whole.holds(step),
                       small_keys = stage.scales.keys.lane_is_below(clear_scale);
            Cores::finish(u);

            scale_columns(u, key_scales);
            mask seen;
            if (masked)
                seen = mask::of_queries(h, a.run, step), seen.hide(-INFINITY, u);
            softmax.find_tops_by_bits(u);
            softmax.make_exponents(u);
            const bool clear = whole_warp(!masked & small_keys & softmax.tops_within(CLEAR_TOP));
            rounded_weights weights;
            /* A masked term of zero gives a weight of zero unless its value's scale is NaN. */
            if (clear ||
                whole_warp(softmax.tops_within(TAME_TOP) & stage.scales.values.lane_is_below(INFINITY))) {
                if (!clear) {
                    raise_to_floor(u);
                    if (masked)
                        seen.hide(NO_TERM, u);
                }
                softmax.weigh(u, stage.scales.values, no_mask{}, tame_term{});
                weights.round_positive<Cores>(u);
            } else {
                softmax.weigh(u, stage.scales.values, seen, any_term{true});
                weights.round(u);
            }

            float now[2];
#pragma unroll
            for (int n = 0; n < Shape::PANELS; n++) {
                fragment part;
                Cores::mix(part, weights.pairs, stage.values[n]);
                if (n == 0) {
                    if (__any_sync(ALL_LANES, softmax.top_rises()))
                        softmax.raise_tops(o);
                    now[0] = softmax.join(0), now[1] = softmax.join(1);
                }
                Cores::finish(part);
                weights.join(o[n], part, now[0], now[1]);
            }
        }
        tasks.claim();
        softmax.finish(call, a.run, a.head, o);
    }
}

} // namespace iso::attention
