/* Turns neighbouring calls on one row into stages. A stage may run ahead of its place in the plan, or read a
 * value after the arena has reused it, so values that only these calls need get memory of their own. */
#include <algorithm>
#include <map>

#include "backends/cuda/decode/head.cuh"
#include "backends/cuda/decode/stage.cuh"

namespace iso::decode
{
namespace
{

/* Whatever a product does not use of shared memory is left to the ring. */
constexpr size_t USUAL_WORKSPACE_BYTES = 22 << 10;

constexpr int MOST_POLLED_COLS = 1 << 15, MOST_COLS_WITHOUT_ARRIVAL = 2048;

int batch_for(const iso_view &x)
{
    int strips = CREW / STRIP_ROWS;
    while (strips > 2 && workspace_bytes(x, strips) > USUAL_WORKSPACE_BYTES)
        strips -= 2;
    return strips;
}

bool is_attention(const iso_call &call)
{
    return call.kind == ISO_OP_ATTENTION && call.in[3].type == ISO_PACKED_CACHE && call.in[1].rows == 1 &&
           call.attrs.heads.head_size <= LARGEST_HEAD;
}

/* How many calls, from the first on, make heads for an attention alone and then attend; or 0. */
int attention_calls(const iso_call *call, int count)
{
    if (count > 1 && call->kind == ISO_OP_HEAD_NORM) {
        const bool feeds = call[1].kind == ISO_OP_ROPE_PACK_HEADS &&
                           call[1].in[0].data == call->out[0].data && !iso_has_tail(call) &&
                           call->needed_for[0] == 1 && call->needed_for[1] == 0;
        return feeds && attention_calls(call + 1, count - 1) ? 4 : 0;
    }
    if (count > 2 && call->kind == ISO_OP_ROPE_PACK_HEADS) {
        const iso_call &store = call[1], &attention = call[2];
        const bool feeds = !call->attrs.inverse && call->needed_for[0] == 2 &&
                           store.kind == ISO_OP_CACHE_STORE && store.in[0].data == call->out[0].data &&
                           attention.in[0].data == call->out[0].data &&
                           store.out[0].data == attention.in[3].data;
        return feeds && is_attention(attention) ? 3 : 0;
    }
    return is_attention(*call);
}

/* How many calls, from the first on, become stages together; or 0. */
int calls_taken(const device &gpu, const iso_call *call, int count)
{
    const auto fits = [&](const iso_view &row, int strips = 0) {
        return workspace_bytes(row, strips) <= most_workspace_bytes(gpu);
    };
    if (iso_result(call)->rows != 1 || call->out[ISO_COLUMNS].type || call->attrs.dither ||
        !fits(call->out[ISO_ROWS]))
        return 0;
    switch (call->kind) {
    case ISO_OP_EMIT:
    case ISO_OP_GATHER:
    case ISO_OP_SWIGLU:
    case ISO_OP_MAP:
    case ISO_OP_SAMPLE:
        return 1;
    case ISO_OP_LOG_PROB:
        return blocks_of(call->in[0]) <= ISO_BLOCK * ISO_BLOCK;
    case ISO_OP_RMS_NORM:
        return call->in[0].cols <= MOST_NORM_COLS && !call->in[ISO_ADDEND].type;
    case ISO_OP_PRODUCT:
    case ISO_OP_PRODUCT_SWIGLU:
        return call->in[1].type == ISO_WEIGHT_ROWS && !call->out[1].type && !iso_has_twin(call) &&
               fits(call->in[0], batch_for(call->in[0]));
    default:
        return attention_calls(call, count);
    }
}

/* The values that a call's result takes among the polled rows, if it can be one. */
size_t polled_room(const iso_call &call)
{
    const int cols = iso_result(&call)->cols;
    const bool publishes = call.kind == ISO_OP_PRODUCT || call.kind == ISO_OP_PRODUCT_SWIGLU ||
                           call.kind == ISO_OP_SWIGLU || call.kind == ISO_OP_ATTENTION;
    return publishes && cols <= MOST_POLLED_COLS ? ISO_ROUND_UP(cols, ISO_BLOCK) : 0;
}

class lowering
{
  public:
    lowering(launcher &target, const iso_call *calls, int count) : on(target), end(calls + count)
    {
        size_t room = 0;
        for (const iso_call *call = calls; call < end; call++)
            room += polled_room(*call);
        polled_rows = take<float>(room);
    }

    /* Returns how many calls it takes. */
    int add(const iso_call *call)
    {
        switch (call->kind) {
        case ISO_OP_EMIT:
        case ISO_OP_GATHER:
        case ISO_OP_SWIGLU:
        case ISO_OP_MAP:
            return add_map(*call), 1;
        case ISO_OP_SAMPLE:
        case ISO_OP_LOG_PROB:
            return add_logits(*call), 1;
        case ISO_OP_RMS_NORM:
            return add_norm(*call), 1;
        case ISO_OP_PRODUCT:
        case ISO_OP_PRODUCT_SWIGLU:
            return add_product(call);
        default:
            return add_attention(call);
        }
    }

    void launch()
    {
        launch_stages(on, stages, polled_rows, polled_count);
    }

  private:
    /* What is known of the tensor that last had an address. */
    struct value {
        input_row own;     /* its memory outside the arena */
        packed_row recipe; /* of a pack that is never stored */
        logit_row survey;
    };

    launcher &on;
    const iso_call *const end;
    std::vector<stage> stages;
    std::map<const void *, value> values;
    char *pool = nullptr;
    size_t pool_bytes = 0, polled_count = 0;
    float *polled_rows;
    /* Whether the last stage wrote, and the next one reads, something that cannot be polled. */
    bool wrote_plainly = true, reads_plainly = false;
    const float *last_arrived = nullptr; /* a polled row that all blocks have waited for */
    size_t last_join = 0, attentions = 0;
    std::map<std::pair<size_t, bool>, void *> run_buffers;

    template <typename T> T *take(size_t count)
    {
        const size_t bytes = ISO_ROUND_UP(count * sizeof(T), 256);
        if (bytes > pool_bytes)
            pool = (char *)on.keep(pool_bytes = std::max<size_t>(bytes, 1 << 18));
        return (T *)(pool + (pool_bytes -= bytes));
    }

    bool is_polled(const float *row) const
    {
        return row >= polled_rows && row < polled_rows + polled_count;
    }

    /* `out` is all that the stage writes, if that is one row. Whatever else it writes may still be in use,
     * except for an attention's buffers. */
    stage &append(step kind, const float *out = nullptr, int polled_cols = 0)
    {
        const auto has_one_block = [](step k) {
            return k == step::pack || k == step::sample || k == step::log_prob;
        };
        boundary before = polled_cols > MOST_COLS_WITHOUT_ARRIVAL ? boundary::arrival : boundary::none;
        if (wrote_plainly || reads_plainly || !(is_polled(out) || kind == step::attend))
            before = boundary::fence;
        if (stages.size() && has_one_block(kind) && has_one_block(stages.back().kind))
            before = boundary::none;
        wrote_plainly = !is_polled(out), reads_plainly = false;
        stages.push_back({kind, before});
        return stages.back();
    }

    bool is_needed_later(const iso_call &call, int slot) const
    {
        return call.out[slot].type && (!call.needed_for[slot] || call.needed_for[slot] >= end - &call);
    }

    input_row poll(const iso_view &v)
    {
        const input_row own = values[v.data].own;
        return own.values ? own : input_row{(const float *)v.data};
    }

    float *read(const iso_view &v)
    {
        reads_plainly |= poll(v).polled;
        return (float *)poll(v).values;
    }

    template <typename T = float> T *write_in_place(const iso_view &v)
    {
        values.erase(v.data);
        return (T *)v.data;
    }

    float *write_result(const iso_call &call)
    {
        if (is_needed_later(call, 0))
            return write_in_place(call.out[0]);
        const size_t room = stages.empty() ? 0 : polled_room(call);
        float *own = room ? polled_rows + polled_count : take<float>(iso_result(&call)->cols);
        polled_count += room;
        if (call.out[0].type)
            values[call.out[0].data] = {{own, room > 0}};
        return own;
    }

    /* Leaves the pack to its readers if its values stay as they are, and otherwise stores it. */
    void add_pack(const iso_call &call, const float *row, bool stays)
    {
        const iso_view &pack = call.out[ISO_ROWS];
        const packed_row recipe = {pack, {row, is_polled(row)}};
        if (pack.type && stays && !is_needed_later(call, ISO_ROWS)) {
            values[pack.data] = {{}, recipe};
        } else if (pack.type) {
            write_in_place(pack);
            append(step::pack).pack = {recipe, nullptr, nullptr, pack};
        }
    }

    /* Whether it makes just a pack of a row times a factor, which can be left to the pack's readers. */
    bool only_scales(const iso_call &call)
    {
        return call.kind == ISO_OP_MAP && call.attrs.function == ISO_MAP_SCALE && call.attrs.scalar != 0 &&
               !call.in[ISO_ADDEND].type && !call.out[0].type && !is_needed_later(call, ISO_ROWS) &&
               values[call.in[0].data].own.values;
    }

    void add_map(const iso_call &call)
    {
        if (call.kind == ISO_OP_EMIT && !call.in[ISO_ADDEND].type && !call.out[0].type)
            return add_pack(call, poll(call.in[0]).values, values[call.in[0].data].own.values);
        if (only_scales(call)) {
            values[call.out[ISO_ROWS].data] = {
                {}, {call.out[ISO_ROWS], poll(call.in[0]), nullptr, 0, call.attrs.scalar}};
            return;
        }
        map_stage s = {call.kind,          call.attrs.function, call.attrs.scalar,        call.in[0],
                       *iso_result(&call), read(call.in[1]),    read(call.in[ISO_ADDEND])};
        s.a.data = read(call.in[0]);
        s.out.data = write_result(call);
        append(step::map).map = s;
        add_pack(call, (float *)s.out.data, !is_needed_later(call, 0));
    }

    void add_norm(const iso_call &call)
    {
        const iso_view &pack = call.out[ISO_ROWS];
        const packed_row row = {pack.type ? pack : call.in[0], poll(call.in[0]), read(call.in[1]),
                                call.attrs.scalar};
        const bool stays = values[call.in[0].data].own.values && !call.in[1].axis;
        if (stays && !call.out[0].type && !call.needed_for[1] && !is_needed_later(call, ISO_ROWS)) {
            values[pack.data] = {{}, row};
            return;
        }
        write_in_place(pack);
        const pack_stage s = {row, write_result(call), write_in_place(call.out[1]), pack};
        append(step::pack).pack = s;
    }

    /* Whether the call after it is of that kind, and alone reads its result, as that input. */
    bool only_feeds(const iso_call &call, iso_op_kind kind, int slot) const
    {
        const iso_call *next = &call + 1;
        return next < end && next->kind == kind && next->in[slot].data == call.out[0].data &&
               call.kind == ISO_OP_PRODUCT && call.needed_for[0] == 1 && !call.out[ISO_ROWS].type &&
               !is_needed_later(*next, 0);
    }

    bool is_share(const iso_call &call)
    {
        const packed_row &x = values[call.in[0].data].recipe;
        return only_feeds(call, ISO_OP_PRODUCT, ISO_ADDEND) && !call.in[2].type && x.source.values &&
               !x.norm_weight && call.in[0].cols <= MOST_SHALLOW_COLS;
    }

    /* With a share before it, a product also takes in the SwiGLU after it. */
    int add_product(const iso_call *first)
    {
        const bool has_share = is_share(*first);
        const iso_call &call = first[has_share];
        const bool takes_swiglu =
            has_share && only_feeds(call, ISO_OP_SWIGLU, 0) && !first[2].in[ISO_ADDEND].type;
        const iso_call &last = first[has_share + takes_swiglu];
        shallow_product share = {};
        if (has_share)
            share = {values[first->in[0].data].recipe, pack_row(first->in[1], 0), row_scales(first->in[1], 0),
                     poll(first->in[ISO_ADDEND])};
        const packed_row recipe = values[call.in[0].data].recipe;
        const iso_view &w = call.in[1];
        const int outputs = iso_result(&last)->cols, strips = ISO_CEIL_DIV(outputs, STRIP_ROWS);
        const product_stage s = {recipe.source.values ? recipe : packed_row{call.in[0]},
                                 {w.x8 ? (__half *)byte_row(w, 0) : pack_row(w, 0),
                                  w.x8 ? padded_cols(w) / 2 : pack_stride(w), strips / on.gpu.processors,
                                  strips % on.gpu.processors, last.kind == ISO_OP_PRODUCT ? 0 : w.rows / 2},
                                 outputs,
                                 batch_for(call.in[0]),
                                 row_scales(w, 0),
                                 read(call.in[2]),
                                 has_share ? input_row{} : poll(call.in[ISO_ADDEND]),
                                 write_result(last),
                                 share};
        append(step::product, s.out, s.x.source.values == last_arrived ? 0 : w.cols).product = s;
        last_arrived = s.x.source.values;
        add_pack(last, s.out, !is_needed_later(last, 0));
        return 1 + has_share + takes_swiglu;
    }

    /* Attentions share two buffers. The fence inside the one between keeps each from the last user of its
     * own. */
    run_parts take_run_parts(const iso_heads &h, int pages)
    {
        const int most_runs = h.window ? std::min(pages, h.window / ISO_RUN + 2) : pages;
        const size_t bytes = run_parts::bytes(h.heads, room_for(h.head_size), most_runs);
        void *&buffer = run_buffers[{bytes, attentions++ % 2}];
        buffer = buffer ? buffer : take<char>(bytes);
        return run_parts::in(buffer, h.heads, most_runs);
    }

    bool repeats(const attention_stage &s, const attention_stage &last) const
    {
        const iso_heads &h = s.heads;
        const int parties = h.kv_heads * ISO_CEIL_DIV(h.heads / h.kv_heads, QUERIES);
        return !memcmp(&h, &last.heads, sizeof h) && s.runs.data == last.runs.data && s.pages == last.pages &&
               s.position == last.position && s.cache.rows == last.cache.rows &&
               2 * parties <= on.gpu.processors;
    }

    int add_attention(const iso_call *first)
    {
        const int count = attention_calls(first, end - first);
        const iso_call &call = first[count - 1];
        const iso_heads &h = call.attrs.heads;
        attention_stage s = {h, call.attrs.scalar * ISO_LOG2_E, 0, call.in[0], call.in[3], call.in[1]};
        if (count > 1) {
            const iso_call &rope = first[count - 3];
            s.qkv = poll(first->in[0]);
            s.position = (const int32_t *)rope.in[1].data, s.turns = (const float *)rope.in[2].data;
        }
        if (first->kind == ISO_OP_HEAD_NORM)
            s.norm_weight = read(first->in[1]), s.epsilon = first->attrs.scalar;
        s.pages = (const int32_t *)call.in[2].data;
        s.parts = take_run_parts(h, call.in[2].rows);
        s.repeats = last_join && repeats(s, stages[last_join].attention);
        if (s.repeats)
            stages[last_join].attention.next_cache = s.cache.data;
        append(step::attend).attention = s;
        /* A lone attention writes all that it defines. */
        s.log_sums = call.needed_for[1] || count == 1 ? write_in_place(call.out[1]) : nullptr;
        s.out = write_result(call);
        last_join = stages.size();
        append(step::join_runs, s.log_sums ? nullptr : s.out).attention = s;
        return count;
    }

    void add_logits(const iso_call &call)
    {
        const iso_view &logits = call.in[0];
        logit_row &row = values[logits.data].survey;
        if (!row.logits) {
            row = {read(logits), logits.cols, take<block_summary>(blocks_of(logits)),
                   take<uint64_t>(blocks_of(logits))};
            append(step::survey).logits = {row, logits.axis};
        }
        logit_stage s = {row, logits.axis};
        if (call.kind == ISO_OP_SAMPLE) {
            s.sampling = (const iso_sampling *)call.in[1].data;
            s.id = write_in_place<int32_t>(call.out[0]), s.log_prob = write_in_place(call.out[1]);
            append(step::weigh).logits = s;
            append(step::sample).logits = s;
        } else {
            s.id = (int32_t *)call.in[1].data;
            s.log_prob = write_in_place(call.out[0]), s.softmax = write_in_place<iso_softmax>(call.out[1]);
            append(step::log_prob).logits = s;
        }
    }
};

int merge(launcher &on, const iso_call *calls, int count)
{
    if (on.gpu.products == path::fma)
        return 0;
    int total = 0;
    for (int length; total < count && (length = calls_taken(on.gpu, calls + total, count - total));)
        total += length;
    if (!total)
        return 0;
    lowering lowered(on, calls, total);
    for (int at = 0; at < total;)
        at += lowered.add(calls + at);
    lowered.launch();
    return total;
}

const registration entry{merge};

} // namespace
} // namespace iso::decode
