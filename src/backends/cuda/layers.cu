/* The ops that only users' networks need: expressions, remaps, reductions, stacked products, convolutions. */
#include "backends/cuda/kernel.cuh"
#include "ops/convolve.h"
#include "ops/expression.h"
#include "ops/matmul.h"
#include "ops/remap.h"

namespace iso
{
namespace
{

enum { THREADS = 256, CHAINS = 16 };

__device__ int thread_index()
{
    return blockIdx.x * THREADS + threadIdx.x;
}

unsigned blocks_for(size_t threads)
{
    return ISO_CEIL_DIV(threads, THREADS);
}

__global__ void evaluate(const __grid_constant__ iso_call call, const __grid_constant__ iso_expression e)
{
    const iso_view &y = call.out[0];
    const int row = thread_index() / y.cols, col = thread_index() % y.cols;
    if (row < iso_live(&y))
        iso_row(&y, row)[col] = iso_expression_value(&e, &call, row, col);
}

__global__ void remap(const __grid_constant__ iso_call call)
{
    const int unit = thread_index() / call.attrs.run, units = call.in[1].rows;
    if (unit < iso_remapped_units(&call))
        iso_remap_value(&call, unit / units, unit % units, thread_index() % call.attrs.run);
}

__global__ void matmul(const __grid_constant__ iso_call call)
{
    const iso_view &y = call.out[0];
    const int row = thread_index() / y.cols, col = thread_index() % y.cols;
    if (row < iso_live(&y))
        iso_row(&y, row)[col] = iso_matmul_value(&call, row, col);
}

__global__ void convolve(const __grid_constant__ iso_call call)
{
    const iso_convolution &c = call.attrs.convolution;
    const int output = thread_index() % c.outputs, pixel = thread_index() / c.outputs,
              line = pixel / c.across.places;
    if (line >= iso_convolved_lines(&c, &call.out[0]))
        return;
    const float *filter = (const float *)call.in[1].data + output;
    float sum = 0;
    for (int tap = 0; tap < c.down.taps * c.across.taps; tap++) {
        const float *x = iso_tapped(&call, line, pixel % c.across.places, tap);
#pragma unroll 4
        for (int i = 0; i < c.channels; i++, filter += c.outputs)
            sum = fmaf(x ? x[i] : 0, *filter, sum);
    }
    ((float *)call.out[0].data)[thread_index()] =
        sum + (call.in[2].type ? iso_row(&call.in[2], 0)[output] : 0);
}

/* A thread has one chain of one part. The first threads of a part also sum the bias's gradient. */
__global__ void convolve_dw(const __grid_constant__ iso_call call)
{
    const iso_convolution &c = call.attrs.convolution;
    const int part = thread_index() / call.out[0].cols, at = thread_index() % call.out[0].cols;
    if (part >= ISO_CONVOLUTION_PARTS)
        return;
    const int lines = iso_convolved_lines(&c, &call.in[1]), first = iso_part_start(lines, part),
              end = iso_part_start(lines, part + 1);
    const int channel = at / c.outputs % c.channels, tap = at / c.outputs / c.channels;
    const float *dy = (const float *)call.in[1].data + first * c.across.places * c.outputs + at % c.outputs;
    float sum = 0, bias = 0;
    for (int line = first; line < end; line++)
#pragma unroll 4
        for (int place = 0; place < c.across.places; place++, dy += c.outputs) {
            const float *x = iso_tapped(&call, line, place, tap);
            sum = fmaf(x ? x[channel] : 0, *dy, sum);
            bias += *dy;
        }
    iso_row(&call.out[0], part)[at] = sum + 0;
    if (at < c.outputs)
        iso_row(&call.out[1], part)[at] = bias;
}

/* Half a warp takes a row, one chain to a lane. */
__global__ void reduce(const __grid_constant__ iso_call call)
{
    const iso_view &x = call.in[0];
    const int row = thread_index() / CHAINS, chain = threadIdx.x % CHAINS;
    const bool live = row < iso_live(&x), largest = call.attrs.largest;
    const auto join = [=](float a, float b) { return largest ? iso_max(a, b) : a + b; };
    float value = largest ? -INFINITY : 0;
    for (int col = chain; live && col < x.cols; col += CHAINS)
        value = join(iso_row(&x, row)[col], value);
    const int distances[] = {8, 1, 2, 4};
#pragma unroll
    for (int distance : distances)
        value = join(__shfl_xor_sync(~0u, value, distance), value);
    if (live && !chain)
        *iso_row(&call.out[0], row) = value + 0;
}

bool is_bare_expression(const device &, const iso_call &call)
{
    return call.kind == ISO_OP_EXPRESSION && !has_tail(call);
}

void launch_expression(launcher &on, const iso_call &call)
{
    on.launch(evaluate, blocks_for((size_t)call.out[0].rows * call.out[0].cols), THREADS, 0, call,
              *call.attrs.expression);
}

template <void (*KERNEL)(iso_call)> void launch_values(launcher &on, const iso_call &call)
{
    on.launch(KERNEL, blocks_for((size_t)call.out[0].rows * call.out[0].cols), THREADS, 0, call);
}

void launch_reduce(launcher &on, const iso_call &call)
{
    on.launch(reduce, blocks_for((size_t)call.in[0].rows * CHAINS), THREADS, 0, call);
}

const registration kernels[] = {
    kernel{GENERAL, is_bare_expression, launch_expression},
    kernel{GENERAL, is_kind<ISO_OP_REMAP>, launch_values<remap>},
    kernel{GENERAL, is_kind<ISO_OP_MATMUL>, launch_values<matmul>},
    kernel{GENERAL, is_kind<ISO_OP_CONVOLVE>, launch_values<convolve>},
    kernel{GENERAL, is_kind<ISO_OP_CONVOLVE_DW>, launch_values<convolve_dw>},
    kernel{GENERAL, is_kind<ISO_OP_REDUCE>, launch_reduce},
};

} // namespace
} // namespace iso
