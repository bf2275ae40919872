/* The ops that only users' networks need: expressions, remaps and reductions. */
#include "backends/cuda/kernel.cuh"
#include "ops/expression.h"
#include "ops/remap.h"

namespace iso
{
namespace
{

enum {
    THREADS = 256,
    CHAINS = 16,
    EACH = 4 /* values of a thread, whose loads are then in flight together */
};

__device__ int thread_index()
{
    return blockIdx.x * THREADS + threadIdx.x;
}

unsigned blocks_for(size_t threads)
{
    return ISO_CEIL_DIV(threads, THREADS);
}

template <int N> __device__ int place_of(int i)
{
    return (blockIdx.x * N + i) * THREADS + threadIdx.x;
}

template <int N>
__global__ void evaluate(const __grid_constant__ iso_call call, const __grid_constant__ iso_expression e)
{
    const iso_view &y = call.out[0];
    const int count = iso_live(&y) * y.cols;
    if (place_of<N>(0) >= count)
        return;
    int rows[N], cols[N];
    for (int i = 0; i < N; i++)
        rows[i] = min(place_of<N>(i), count - 1) / y.cols, cols[i] = min(place_of<N>(i), count - 1) % y.cols;
    struct alignas(sizeof(float) * N) some {
        float of[N];
    };
    some values[ISO_MAX_TERMS / N], last = {};
    for (int n = 0; n < e.count; values[n++] = last) {
        const iso_term t = e.terms[n];
        if (!iso_term_arity(t.kind)) {
            for (int i = 0; i < N; i++)
                last.of[i] = t.kind == ISO_TERM_NUMBER ? t.number
                                                       : *iso_operand_at(&call.in[t.of[0]], rows[i], cols[i]);
            continue;
        }
        const some a = values[t.of[0]], b = values[t.of[1]], c = values[t.of[2]];
        /* Unrolling chooses the kind once for all four. */
#pragma unroll
        for (int kind = ISO_TERM_SQRT; kind <= ISO_TERM_WHERE; kind++)
            if (kind == t.kind)
#pragma unroll
                for (int i = 0; i < N; i++)
                    last.of[i] = iso_term_value(kind, a.of[i], b.of[i], c.of[i], place_of<N>(i));
    }
    for (int i = 0; i < N; i++)
        if (place_of<N>(i) < count)
            ((float *)y.data)[place_of<N>(i)] = last.of[i];
}

/* A remap whose results each have one source at most. */
__global__ void move(const __grid_constant__ iso_call call)
{
    const int run = call.attrs.run, units = call.in[1].rows, count = iso_remapped_units(&call) * run;
    float values[EACH];
    for (int i = 0; i < EACH; i++) {
        const int unit = place_of<EACH>(i) / run,
                  from = __ldg((const int32_t *)call.in[1].data + unit % units);
        const bool has_source = place_of<EACH>(i) < count && from >= 0;
        values[i] = has_source
                        ? __ldg((const float *)call.in[0].data +
                                (unit / units * call.attrs.units + from) * run + place_of<EACH>(i) % run)
                        : 0;
    }
    for (int i = 0; i < EACH; i++)
        if (place_of<EACH>(i) < count)
            ((float *)call.out[0].data)[place_of<EACH>(i)] = values[i] + 0;
}

__global__ void remap(const __grid_constant__ iso_call call)
{
    const int unit = thread_index() / call.attrs.run, units = call.in[1].rows;
    if (unit < iso_remapped_units(&call))
        iso_remap_value(&call, unit / units, unit % units, thread_index() % call.attrs.run);
}

/* Half a warp takes a row, one chain to a lane. */
__global__ void reduce(const __grid_constant__ iso_call call)
{
    const iso_view &x = call.in[0];
    const int row = thread_index() / CHAINS, chain = threadIdx.x % CHAINS;
    const bool live = row < iso_live(&x), largest = call.attrs.largest;
    const auto join = [=](float a, float b) { return largest ? iso_max(a, b) : a + b; };
    float value = largest ? -INFINITY : 0;
#pragma unroll 8
    for (int col = chain; live && col < x.cols; col += CHAINS)
        value = join(iso_row(&x, row)[col], value);
    const int distances[] = {8, 1, 2, 4};
#pragma unroll
    for (int distance : distances)
        value = join(__shfl_xor_sync(~0u, value, distance), value);
    if (live && !chain)
        *iso_row(&call.out[0], row) = value + 0;
}

template <iso_op_kind KIND> bool is_bare(const device &, const iso_call &call)
{
    return call.kind == KIND && !iso_has_tail(&call);
}

void launch_expression(launcher &on, const iso_call &call)
{
    const int each = call.attrs.expression->count <= ISO_MAX_TERMS / EACH ? EACH : 1;
    on.launch(each > 1 ? evaluate<EACH> : evaluate<1>,
              blocks_for(ISO_CEIL_DIV(call.out[0].rows * call.out[0].cols, each)), THREADS, 0, call,
              *call.attrs.expression);
}

void launch_remap(launcher &on, const iso_call &call)
{
    const size_t count = (size_t)call.out[0].rows * call.out[0].cols;
    const bool moves = call.in[1].cols == 1 && !call.attrs.largest && !call.in[2].type;
    on.launch(moves ? move : remap, blocks_for(moves ? ISO_CEIL_DIV(count, EACH) : count), THREADS, 0, call);
}

void launch_reduce(launcher &on, const iso_call &call)
{
    on.launch(reduce, blocks_for((size_t)call.in[0].rows * CHAINS), THREADS, 0, call);
}

const registration kernels[] = {
    kernel{GENERAL, is_bare<ISO_OP_EXPRESSION>, launch_expression},
    kernel{GENERAL, is_bare<ISO_OP_REMAP>, launch_remap},
    kernel{GENERAL, is_kind<ISO_OP_REDUCE>, launch_reduce},
};

} // namespace
} // namespace iso
