/* Turns neighbouring calls on a few rows into one sequence of kernels, which has fewer where it can. */
#include <algorithm>
#include <cstdlib>

#include "backends/cuda/batch/sequence.cuh"

namespace iso::batch
{
namespace
{

bool is_few(int rows)
{
    return rows >= 2 && rows <= FEW_ROWS;
}

bool is_product(const iso_call &call)
{
    return call.kind == ISO_OP_PRODUCT || call.kind == ISO_OP_PRODUCT_SWIGLU ||
           call.kind == ISO_OP_PRODUCT_HEADS;
}

bool fits_heads(const iso_call &call)
{
    return call.attrs.heads.head_size <= decode::LARGEST_HEAD && !call.attrs.inverse && !iso_has_tail(&call);
}

/* None of these writes a weight or an integer. */
bool belongs(const iso_call &call)
{
    const int rows = (call.kind == ISO_OP_CACHE_STORE ? &call.in[0] : iso_result(&call))->rows;
    if (!is_few(rows) || call.out[ISO_COLUMNS].type || call.attrs.dither)
        return false;
    if (is_product(call))
        return call.in[1].type == ISO_WEIGHT_ROWS && !call.out[1].type && !iso_has_twin(&call);
    if (call.kind == ISO_OP_ATTENTION)
        return call.in[3].type == ISO_PACKED_CACHE && fits_heads(call);
    if (call.kind == ISO_OP_HEAD_NORM || call.kind == ISO_OP_ROPE_PACK_HEADS ||
        call.kind == ISO_OP_CACHE_STORE)
        return fits_heads(call);
    return fits_rows(call);
}

class lowering
{
  public:
    lowering(launcher &on, const iso_call *calls, int count) : s{on}, next(calls), end(calls + count)
    {
    }

    void launch()
    {
        while (next < end && !s.on.error)
            add(*next++);
    }

  private:
    struct buffer {
        void *data;
        size_t bytes;
    };

    sequence s;
    const iso_call *next, *const end;
    buffer floats = {}, heads = {}, parts = {};

    void *reuse(buffer &b, size_t bytes)
    {
        if (bytes > b.bytes)
            b = {s.on.keep(bytes), bytes};
        return b.data;
    }

    /* Room for a product's result on its way to a pack. */
    iso_view floats_like(const iso_view &v)
    {
        return {reuse(floats, sizeof(float) * v.rows * v.cols), v.axis, ISO_F32, v.rows, v.cols};
    }

    /* Whether the call `ahead` places on is of that kind and reads `x`. */
    bool comes(int ahead, iso_op_kind kind, const iso_view &x) const
    {
        return end - next > ahead && next[ahead].kind == kind && next[ahead].in[0].data == x.data;
    }

    void add(const iso_call &call)
    {
        if (is_product(call) && prefers_product(s.on.gpu, call))
            add_product(call);
        else if (call.kind == ISO_OP_HEAD_NORM && call.needed_for[0] == 1 && !call.needed_for[1] &&
                 comes(0, ISO_OP_ROPE_PACK_HEADS, call.out[0]) && feeds_attention(1))
            add_heads(&call, *next++);
        else if (call.kind == ISO_OP_ROPE_PACK_HEADS)
            add_heads(nullptr, call);
        else if (call.kind == ISO_OP_ATTENTION)
            launch_attention(s, call);
        else if (call.kind == ISO_OP_SAMPLE)
            launch_choice(s, call, *next++);
        else if (fits_rows(call))
            launch_rows(s, call);
        else if (const kernel *entry = find_kernel(s.on.gpu, call))
            entry->launch(s.on, call);
        else
            s.on.check(cudaErrorNotSupported);
    }

    void add_product(const iso_call &call)
    {
        if (product_packs(s.on.gpu, call))
            return launch_product(s, call);
        if (comes(0, ISO_OP_SAMPLE, call.out[0]) && product_surveys(s.on.gpu, call)) {
            launch_choice(s, next[0], next[1], &call);
            next += 2;
            return;
        }
        iso_call bare = call;
        if (call.kind == ISO_OP_PRODUCT_HEADS || !call.out[0].type)
            bare.out[0] = floats_like(*iso_result(&call));
        launch_product(s, bare);
        iso_call rest = {ISO_OP_EMIT, call.attrs, {bare.out[0]}};
        if (call.kind == ISO_OP_PRODUCT_HEADS) {
            rest.in[1] = call.in[3], rest.in[2] = call.in[4], rest.out[0] = call.out[0];
            add_heads(nullptr, rest);
        } else if ((rest.out[ISO_ROWS] = call.out[ISO_ROWS]).type) {
            launch_rows(s, rest);
        }
    }

    /* Whether a cache store and an attention come `ahead` places on, and are alone to read the heads. */
    bool feeds_attention(int ahead) const
    {
        const iso_call &maker = next[ahead - 1];
        return maker.needed_for[0] == 2 && comes(ahead, ISO_OP_CACHE_STORE, maker.out[0]) &&
               comes(ahead + 1, ISO_OP_ATTENTION, maker.out[0]);
    }

    /* A kernel that does several calls' work could write where the arena still has the first one's input, so
     * the heads between two such kernels get memory of their own. */
    void add_heads(const iso_call *norm, iso_call rope)
    {
        if (!feeds_attention(0))
            return launch_heads(s, norm, rope, nullptr);
        const iso_call &store = *next++;
        iso_call attention = *next++;
        attention.in[0].data = rope.out[0].data = reuse(heads, pack_bytes(rope.out[0]));
        launch_heads(s, norm, rope, &store);
        const int context = rope.in[2].rows;
        if (const size_t bytes = long_attention_bytes(s.on.gpu, attention, context))
            return launch_long_attention(s, attention, context, reuse(parts, bytes));
        if (!attention.needed_for[1] && attention.needed_for[0] == 1 &&
            attention_packs(attention.attrs.heads) && comes(0, ISO_OP_EMIT, attention.out[0]) &&
            !next->out[0].type && !next->in[ISO_ADDEND].type) {
            attention.out[0] = attention.out[1] = {};
            attention.out[ISO_ROWS] = next++->out[ISO_ROWS];
        }
        launch_attention(s, attention);
    }
};

/* Tests ask with ISOBIT_CUDA_PAIRS for small cases on the kernels of large ones. */
int merge(launcher &on, const iso_call *calls, int count)
{
    if (on.gpu.products == path::fma || getenv("ISOBIT_CUDA_PAIRS"))
        return 0;
    int taken = std::find_if_not(calls, calls + count, belongs) - calls;
    /* Nothing runs beside a sequence, which a stray sum amid a backward pass is not worth. */
    if (taken < count && std::none_of(calls, calls + taken, is_product))
        return 0;
    /* A sample is an integer, so it ends the sequence. */
    if (count - taken >= 2 && fits_choice(calls[taken], calls[taken + 1]) && is_few(calls[taken].in[0].rows))
        taken += 2;
    lowering(on, calls, taken).launch();
    return taken;
}

const registration entry{merge};

} // namespace
} // namespace iso::batch
