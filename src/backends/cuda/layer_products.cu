/* Convolutions, their filters' gradient, and stacks of small products. Each is a product in f32 whose values
 * are one fma chain, and they differ only in where the terms lie. A kind of `Operands` has these members:
 *   rows, cols, depth   of the live part of one product
 *   row, term           a spot for each row and each term, from which `left` finds the first operand's value
 *   right, store        the second operand's value, and what becomes of a sum
 *   TERMS_ADJOIN        whether the first operand's neighbours in memory are terms, rather than rows */
#include "backends/cuda/kernel.cuh"
#include "ops/convolve.h"
#include "ops/matmul.h"

namespace iso
{
namespace
{

constexpr int SIDE = 16, THREADS = SIDE * SIDE;

/* Two spots add up to a place in a stack of images. `padding` lies outside them. */
struct alignas(16) spot {
    int offset, down, across;
    float padding;
};

constexpr int OUTSIDE = -(1 << 29);
constexpr spot NOWHERE = {0, OUTSIDE, OUTSIDE, 0};

struct windows {
    const iso_convolution &c;
    const float *images;

    __device__ spot pixel(int number) const
    {
        const int line = number / c.across.places, example = line / c.down.places;
        return {example * c.down.size * c.across.size * c.channels,
                iso_tap_position(&c.down, line - example * c.down.places, 0),
                iso_tap_position(&c.across, number - line * c.across.places, 0)};
    }

    __device__ spot tap(int number) const
    {
        const int tap = number / c.channels, down = tap / c.across.taps;
        return {number - tap * c.channels, down * c.down.dilation,
                (tap - down * c.across.taps) * c.across.dilation};
    }

    /* A spread is 1 or 2. */
    __device__ float value(spot a, spot b) const
    {
        const int down = a.down + b.down, across = a.across + b.across;
        const unsigned row = down >> (c.down.spread - 1), col = across >> (c.across.spread - 1);
        const bool between = (down & (c.down.spread - 1)) | (across & (c.across.spread - 1));
        return !between && row < c.down.size && col < c.across.size
                   ? images[a.offset + b.offset + (row * c.across.size + col) * c.channels]
                   : a.padding;
    }
};

struct convolution {
    static constexpr bool TERMS_ADJOIN = true;

    const iso_call &call;
    int number;
    const iso_convolution &c = call.attrs.convolution;
    const windows x = {c, (const float *)call.in[0].data};
    const int rows = iso_convolved_lines(&c, &call.out[0]) * c.across.places, cols = c.outputs,
              depth = iso_window_depth(&c);

    __device__ spot row(int i) const
    {
        return x.pixel(i);
    }

    __device__ spot term(int k) const
    {
        return x.tap(k);
    }

    __device__ float left(spot row, spot term) const
    {
        return x.value(row, term);
    }

    __device__ float right(int k, int col) const
    {
        return ((const float *)call.in[1].data)[k * cols + col];
    }

    __device__ void store(int row, int col, float sum) const
    {
        ((float *)call.out[0].data)[row * cols + col] =
            sum + (call.in[2].type ? iso_row(&call.in[2], 0)[col] : 0);
    }
};

/* Of one part of the batch. The last row is the bias's gradient, as that of a tap that sees ones. */
struct filter_gradient {
    static constexpr bool TERMS_ADJOIN = false;

    const iso_call &call;
    int part;
    const iso_convolution &c = call.attrs.convolution;
    const windows x = {c, (const float *)call.in[0].data};
    const int lines = iso_convolved_lines(&c, &call.in[1]),
              first = iso_part_start(lines, part) * c.across.places;
    const int rows = iso_window_depth(&c) + 1, cols = c.outputs,
              depth = iso_part_start(lines, part + 1) * c.across.places - first;

    __device__ spot row(int i) const
    {
        return i + 1 < rows ? x.tap(i) : spot{0, OUTSIDE, OUTSIDE, 1};
    }

    __device__ spot term(int k) const
    {
        return x.pixel(first + k);
    }

    __device__ float left(spot row, spot term) const
    {
        return x.value(row, term);
    }

    __device__ float right(int k, int col) const
    {
        return ((const float *)call.in[1].data)[(first + k) * cols + col];
    }

    __device__ void store(int row, int col, float sum) const
    {
        (row + 1 < rows ? iso_row(&call.out[0], part) + row * cols : iso_row(&call.out[1], part))[col] =
            sum + 0;
    }
};

struct stacked_product {
    static constexpr bool TERMS_ADJOIN = true;

    const iso_call &call;
    int number;
    const iso_matmul_shape &s = call.attrs.matmul;
    const float *a = iso_matmul_operand(&call, 0, number), *b = iso_matmul_operand(&call, 1, number);
    const int rows = number < iso_matmul_count(&call) ? s.rows : 0, cols = s.cols, depth = s.depth;

    __device__ spot row(int i) const
    {
        return {s.form == ISO_OP_PRODUCT_DW ? i : i * depth};
    }

    __device__ spot term(int k) const
    {
        return {s.form == ISO_OP_PRODUCT_DW ? k * s.rows : k};
    }

    __device__ float left(spot row, spot term) const
    {
        return row.down + term.down < 0 ? 0 : a[row.offset + term.offset];
    }

    __device__ float right(int k, int col) const
    {
        return b[s.form == ISO_OP_PRODUCT ? col * depth + k : k * cols + col];
    }

    __device__ void store(int row, int col, float sum) const
    {
        iso_row(&call.out[0], number * s.rows + row)[col] = sum;
    }
};

/* A block makes a tile, of which each thread has TALL x WIDE values, STEP terms at a time. It loads a step's
 * operands while it multiplies those of the step before. */
template <typename Operands, int TALL, int WIDE, int STEP> struct tile_product {
    static constexpr int ROWS = SIDE * TALL, COLS = SIDE * WIDE;
    static constexpr int LEFT_LOADS = ROWS * STEP / THREADS, RIGHT_LOADS = COLS * STEP / THREADS;

    struct alignas(16) memory {
        float left[ROWS][STEP + 4], right[COLS][STEP + 4]; /* padded, to spread them over the banks */
        spot rows[ROWS], terms[STEP];
    };

    const Operands &of;
    memory &shared;
    int top, first_col;
    float left[LEFT_LOADS], right[RIGHT_LOADS], sums[TALL][WIDE];

    /* The row and the term of a thread's load number n. */
    static __device__ int2 left_place(int n)
    {
        const int at = threadIdx.x;
        return Operands::TERMS_ADJOIN ? int2{at / STEP + n * (THREADS / STEP), at % STEP}
                                      : int2{at % ROWS, at / ROWS + n * (THREADS / ROWS)};
    }

    static __device__ int2 right_place(int n)
    {
        return {(int)threadIdx.x % COLS, (int)threadIdx.x / COLS + n * (THREADS / COLS)};
    }

    __device__ void find_terms(int first)
    {
        if (const int k = first + threadIdx.x; threadIdx.x < STEP)
            shared.terms[threadIdx.x] = k < of.depth ? of.term(k) : NOWHERE;
    }

    /* Terms past the end multiply to -0, which changes no sum. */
    __device__ void load(int first)
    {
#pragma unroll
        for (int n = 0; n < LEFT_LOADS; n++)
            left[n] = of.left(shared.rows[left_place(n).x], shared.terms[left_place(n).y]);
#pragma unroll
        for (int n = 0; n < RIGHT_LOADS; n++) {
            const int col = first_col + right_place(n).x, k = first + right_place(n).y;
            right[n] = col < of.cols && k < of.depth ? of.right(k, col) : -0.0f;
        }
    }

    __device__ void share()
    {
#pragma unroll
        for (int n = 0; n < LEFT_LOADS; n++)
            shared.left[left_place(n).x][left_place(n).y] = left[n];
#pragma unroll
        for (int n = 0; n < RIGHT_LOADS; n++)
            shared.right[right_place(n).x][right_place(n).y] = right[n];
    }

    __device__ void multiply(int terms)
    {
#pragma unroll 4
        for (int k = 0; k < terms; k += 4)
#pragma unroll
            for (int n = 0; n < TALL * WIDE; n++) {
                const float4 a = *(const float4 *)&shared.left[threadIdx.x / SIDE + n / WIDE * SIDE][k];
                const float4 b = *(const float4 *)&shared.right[threadIdx.x % SIDE + n % WIDE * SIDE][k];
                float &sum = sums[n / WIDE][n % WIDE];
                sum = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
            }
    }

    __device__ void make()
    {
        if (const int i = THREADS - 1 - threadIdx.x; i < ROWS)
            shared.rows[i] = top + i < of.rows ? of.row(top + i) : NOWHERE;
        find_terms(0);
        __syncthreads();
        load(0);
        for (int first = 0; first < of.depth; first += STEP) {
            __syncthreads();
            find_terms(first + STEP);
            share();
            __syncthreads();
            if (first + STEP < of.depth)
                load(first + STEP);
            multiply(min(STEP, of.depth - first));
        }
#pragma unroll
        for (int n = 0; n < TALL * WIDE; n++) {
            const int row = top + threadIdx.x / SIDE + n / WIDE * SIDE,
                      col = first_col + threadIdx.x % SIDE + n % WIDE * SIDE;
            if (row < of.rows && col < of.cols)
                of.store(row, col, sums[n / WIDE][n % WIDE]);
        }
    }
};

template <typename Operands, int TALL, int WIDE, int STEP>
__global__ void __launch_bounds__(THREADS)
    make_tiles(const __grid_constant__ iso_call call, int down, int across)
{
    using product = tile_product<Operands, TALL, WIDE, STEP>;
    __shared__ typename product::memory shared;
    const int line = blockIdx.x / across, top = line % down * product::ROWS;
    const Operands operands = {call, line / down};
    if (top < operands.rows)
        product{operands, shared, top, (int)(blockIdx.x % across) * product::COLS}.make();
}

/* Takes the largest tiles that are mostly full, and that leave few processors idle. */
template <typename Operands> void launch(launcher &on, const iso_call &call, int count, int rows, int cols)
{
    const struct {
        int rows, cols;
        void (*function)(iso_call, int, int);
    } shapes[] = {{4 * SIDE, 4 * SIDE, make_tiles<Operands, 4, 4, 32>},
                  {4 * SIDE, 2 * SIDE, make_tiles<Operands, 4, 2, 32>},
                  {8 * SIDE, SIDE, make_tiles<Operands, 8, 1, 16>},
                  {SIDE, SIDE, make_tiles<Operands, 1, 1, 128>}};
    for (const auto &shape : shapes) {
        const int down = ISO_CEIL_DIV(rows, shape.rows), across = ISO_CEIL_DIV(cols, shape.cols);
        const bool suits = 2 * rows > shape.rows && (shape.cols == SIDE || 2 * cols > shape.cols) &&
                           3 * (int64_t)count * down * across >= 2 * on.gpu.processors;
        if (suits || shape.rows == SIDE)
            return on.launch(shape.function, count * down * across, THREADS, 0, call, down, across);
    }
}

template <iso_op_kind KIND> bool is_convolution(const device &, const iso_call &call)
{
    return call.kind == KIND && call.attrs.convolution.down.spread <= 2 &&
           call.attrs.convolution.across.spread <= 2;
}

const registration kernels[] = {
    kernel{GENERAL, is_convolution<ISO_OP_CONVOLVE>,
           [](launcher &on, const iso_call &call) {
               const int outputs = call.attrs.convolution.outputs;
               launch<convolution>(on, call, 1, (size_t)call.out[0].rows * call.out[0].cols / outputs,
                                   outputs);
           }},
    kernel{GENERAL, is_convolution<ISO_OP_CONVOLVE_DW>,
           [](launcher &on, const iso_call &call) {
               const iso_convolution &c = call.attrs.convolution;
               launch<filter_gradient>(on, call, ISO_CONVOLUTION_PARTS, iso_window_depth(&c) + 1, c.outputs);
           }},
    kernel{GENERAL, is_kind<ISO_OP_MATMUL>,
           [](launcher &on, const iso_call &call) {
               const iso_matmul_shape &s = call.attrs.matmul;
               launch<stacked_product>(on, call, call.out[0].rows / s.rows, s.rows, s.cols);
           }},
};

} // namespace
} // namespace iso
