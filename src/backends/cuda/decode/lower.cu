/* Turns neighbouring calls on one row into stages. A stage may run ahead of its place in the plan, or read a
 * value after the arena has reused it, so values that only these calls need get memory of their own. */
#include <algorithm>
#include <map>

#include "backends/cuda/decode/stage.cuh"

namespace iso::decode
{
namespace
{

constexpr int BATCH_SUMS = 2048;

int sides_of(const iso_call &call)
{
    return call.kind == ISO_OP_PRODUCT_SWIGLU ? 2 : 1;
}

int batch_of(const iso_call &call)
{
    return std::clamp(BATCH_SUMS / (sides_of(call) * TILE_ROWS * blocks_of(call.in[0])), 1, CREW / TILE_ROWS);
}

bool is_attention(const iso_call &call)
{
    const int size = call.attrs.heads.head_size;
    return call.kind == ISO_OP_ATTENTION && call.in[3].type == ISO_PACKED_CACHE && call.in[1].rows == 1 &&
           (size == 64 || size == 128);
}

/* How many calls, from the first on, make heads for an attention alone and then attend; or 0. */
int attention_calls(const iso_call *call, int count)
{
    if (count > 1 && call->kind == ISO_OP_HEAD_NORM) {
        const bool feeds = call[1].kind == ISO_OP_ROPE_PACK_HEADS &&
                           call[1].in[0].data == call->out[0].data && !has_tail(*call) &&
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
    const auto fits = [&](const iso_view &row, int tiles = 0) {
        return workspace_bytes(row, tiles) <= most_workspace_bytes(gpu);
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
        return call->in[1].type == ISO_WEIGHT_ROWS && !call->out[1].type &&
               fits(call->in[0], batch_of(*call) * sides_of(*call));
    default:
        return attention_calls(call, count);
    }
}

class lowering
{
  public:
    lowering(launcher &target, const iso_call *last) : on(target), end(last)
    {
    }

    std::vector<stage> stages;

    void add(const iso_call *call, int count)
    {
        switch (call->kind) {
        case ISO_OP_EMIT:
        case ISO_OP_GATHER:
        case ISO_OP_SWIGLU:
        case ISO_OP_MAP:
            return add_map(*call);
        case ISO_OP_SAMPLE:
        case ISO_OP_LOG_PROB:
            return add_logits(*call);
        case ISO_OP_RMS_NORM:
            return add_norm(*call);
        case ISO_OP_PRODUCT:
        case ISO_OP_PRODUCT_SWIGLU:
            return add_product(*call);
        default:
            return add_attention(call, count);
        }
    }

  private:
    /* What is known of the tensor that last had an address. */
    struct value {
        float *own;        /* its memory outside the arena */
        packed_row recipe; /* of a pack that is never stored */
        logit_row survey;
    };

    launcher &on;
    const iso_call *const end;
    std::map<const void *, value> values;
    char *pool = nullptr;
    size_t pool_bytes = 0;
    std::map<size_t, void *> run_buffers; /* by size, for all attentions to share */

    template <typename T> T *take(size_t count)
    {
        const size_t bytes = ISO_ROUND_UP(count * sizeof(T), 256);
        if (bytes > pool_bytes)
            pool = (char *)on.keep(pool_bytes = std::max<size_t>(bytes, 1 << 18));
        return (T *)(pool + (pool_bytes -= bytes));
    }

    stage &append(step kind)
    {
        stages.push_back({kind});
        return stages.back();
    }

    bool is_needed_later(const iso_call &call, int slot) const
    {
        return call.out[slot].type && (!call.needed_for[slot] || call.needed_for[slot] >= end - &call);
    }

    float *read(const iso_view &v)
    {
        float *own = values[v.data].own;
        return own ? own : (float *)v.data;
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
        float *own = take<float>(iso_result(&call)->cols);
        if (call.out[0].type)
            values[call.out[0].data] = {own};
        return own;
    }

    /* Leaves the pack to its readers if its values stay as they are, and otherwise stores it. */
    void add_pack(const iso_call &call, const float *row, bool stays)
    {
        const iso_view &pack = call.out[ISO_ROWS];
        if (pack.type && stays && !is_needed_later(call, ISO_ROWS)) {
            values[pack.data] = {nullptr, {pack, row}};
        } else if (pack.type) {
            write_in_place(pack);
            append(step::pack).pack = {{pack, row}, nullptr, nullptr, pack};
        }
    }

    void add_map(const iso_call &call)
    {
        if (call.kind == ISO_OP_EMIT && !call.in[ISO_ADDEND].type && !call.out[0].type)
            return add_pack(call, read(call.in[0]), values[call.in[0].data].own);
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
        const packed_row row = {call.in[0], read(call.in[0]), read(call.in[1]), call.attrs.scalar};
        const bool stays = values[call.in[0].data].own && !call.in[1].axis;
        if (stays && !call.out[0].type && !call.needed_for[1] && !is_needed_later(call, ISO_ROWS)) {
            values[pack.data] = {nullptr, row};
            return;
        }
        write_in_place(pack);
        append(step::pack).pack = {row, write_result(call), write_in_place(call.out[1]), pack};
    }

    void add_product(const iso_call &call)
    {
        const packed_row recipe = values[call.in[0].data].recipe;
        const product_stage s = {recipe.values ? recipe : packed_row{call.in[0]},
                                 call.in[1],
                                 iso_result(&call)->cols,
                                 sides_of(call),
                                 batch_of(call),
                                 read(call.in[2]),
                                 read(call.in[ISO_ADDEND]),
                                 write_result(call)};
        append(step::product).product = s;
        add_pack(call, s.out, !is_needed_later(call, 0));
    }

    void add_attention(const iso_call *first, int count)
    {
        const iso_call &call = first[count - 1];
        const iso_heads &h = call.attrs.heads;
        attention_stage s = {h, call.attrs.scalar * ISO_LOG2_E, call.in[0], call.in[3], call.in[1]};
        if (count > 1) {
            const iso_call &rope = first[count - 3];
            s.qkv = read(first->in[0]);
            s.position = (const int32_t *)rope.in[1].data, s.turns = read(rope.in[2]);
        }
        if (first->kind == ISO_OP_HEAD_NORM)
            s.norm_weight = read(first->in[1]), s.epsilon = first->attrs.scalar;
        s.pages = (const int32_t *)call.in[2].data;
        s.most_runs = h.window ? std::min(call.in[2].rows, h.window / ISO_RUN + 2) : call.in[2].rows;
        const size_t runs = (size_t)h.heads * s.most_runs;
        const size_t bytes = runs * (sizeof(run_summary) + h.head_size * sizeof(float));
        void *&buffer = run_buffers[bytes];
        buffer = buffer ? buffer : take<char>(bytes);
        s.summaries = (run_summary *)buffer, s.mixes = (float *)(s.summaries + runs);
        s.out = write_result(call), s.log_sums = write_in_place(call.out[1]);
        append(step::attend).attention = s;
        append(step::join_runs).attention = s;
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
            s.id = write_in_place<int32_t>(call.out[0]);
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
    if (on.gpu.products == path::fma || getenv("GD_OFF"))
        return 0;
    std::vector<int> lengths;
    int total = 0;
    for (int length; total < count && (length = calls_taken(on.gpu, calls + total, count - total));
         total += length)
        lengths.push_back(length);
    lowering lowered(on, calls + total);
    for (const int length : lengths) {
        lowered.add(calls, length);
        calls += length;
    }
    if (total)
        launch_stages(on, lowered.stages);
    return total;
}

const registration entry{merge};

} // namespace
} // namespace iso::decode
