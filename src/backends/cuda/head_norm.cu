/* RMS norm over each query and key head, and its gradient. A block of threads has 128 rows of one head. */
#include "backends/cuda/kernel.cuh"
#include "backends/cuda/tile.cuh"

namespace iso
{
namespace
{

enum { SUM_THREADS = 128 };

struct head {
    const iso_call &call;
    int size = call.attrs.heads.head_size, blocks = ISO_CEIL_DIV(size, ISO_BLOCK);
    bool is_value = (int)blockIdx.x >= call.attrs.heads.heads + call.attrs.heads.kv_heads;

    /* An empty tile over one block of the head. */
    __device__ tile part(int block) const
    {
        tile t(call.in[0]);
        t.first_col = blockIdx.x * size + block * ISO_BLOCK;
        t.cols = (blockIdx.x + 1) * size;
        return t;
    }

    __device__ span<> weight(int block) const
    {
        const int first = ((int)blockIdx.x < call.attrs.heads.heads ? 0 : size) + block * ISO_BLOCK;
        span<> s;
        s.load((const float *)call.in[1].data + first, size - block * ISO_BLOCK);
        return s;
    }

    /* iso_row_dot, from the sums of the head's one or two blocks. */
    template <typename BlockSum> __device__ float sum(BlockSum of_block) const
    {
        float total = 0;
        for (int block = 0; block < blocks; block++) {
            const float more = of_block(block);
            total = blocks == 1 ? more : total + more;
        }
        return total;
    }

    __device__ void store(const tile &t, int h, const span<> &s) const
    {
        s.store(iso_row(&call.out[0], t.row(h)) + t.first_col, t.count(h));
    }

    __device__ void copy(const iso_view &from) const
    {
        for (int n = 0; n < 2 * blocks; n++)
            store(part(n / 2), n % 2, part(n / 2).read(from, n % 2));
    }
};

__global__ void __launch_bounds__(TILE_THREADS, 2) head_norm(const __grid_constant__ iso_call call)
{
    const head of = {call};
    if (!of.part(0).is_live())
        return;
    if (of.is_value)
        return of.copy(call.in[0]);
    for (int h = 0; h < 2; h++) {
        const float squares = of.sum([&](int block) { return of.part(block).read(call.in[0], h).squares(); });
        const float inverse = iso_inverse_rms(squares, of.size, call.attrs.scalar);
        if (of.part(0).count(h) && quad_lane() == 0)
            iso_row(&call.out[1], of.part(0).row(h))[blockIdx.x] = inverse;
        for (int block = 0; block < of.blocks; block++) {
            const span<> weight = of.weight(block);
            span<> y = of.part(block).read(call.in[0], h);
#pragma unroll
            for (int i = 0; i < LANE_VALUES; i++)
                y.v[i] = y.v[i] * inverse * weight.v[i];
            of.store(of.part(block), h, y);
        }
    }
}

__global__ void __launch_bounds__(TILE_THREADS, 1) head_norm_grad(const __grid_constant__ iso_call call)
{
    const head of = {call};
    const tile first = of.part(0);
    if (!first.is_live())
        return;
    if (of.is_value)
        return of.copy(call.in[3]);
    float inverse[2], mean[2];
#pragma unroll
    for (int h = 0; h < 2; h++) {
        inverse[h] = first.count(h) ? iso_row(&call.in[2], first.row(h))[blockIdx.x] : 0;
        const float sum = of.sum([&](int block) {
            const tile t = of.part(block);
            const span<> x = t.read(call.in[0], h), dy = t.read(call.in[3], h), weight = of.weight(block);
            return span<>::sum(0, [&](int i, float chain) {
                return span<>::col(i) < t.count(h) ? fmaf(dy.v[i] * weight.v[i], x.v[i] * inverse[h], chain)
                                                   : chain;
            });
        });
        mean[h] = sum * (1 / (float)of.size);
    }
    for (int block = 0; block < of.blocks; block++) {
        tile dy = of.part(block), x = dy;
        dy.load(call.in[3]);
        x.load(call.in[0]);
        const float of_column = sum_columns<4>(0, [&](int h, int i, float chain) {
            return fmaf(dy.half[h].v[i], x.half[h].v[i] * inverse[h], chain);
        });
        x.store_columns(call.out[1], of_column);
        const span<> weight = of.weight(block);
#pragma unroll
        for (int h = 0; h < 2; h++) {
            span<> &dx = dy.half[h];
#pragma unroll
            for (int i = 0; i < LANE_VALUES; i++)
                dx.v[i] = fmaf(x.half[h].v[i] * inverse[h], -mean[h], dx.v[i] * weight.v[i]) * inverse[h];
            of.store(dy, h, dx);
        }
        __syncthreads();
    }
}

__global__ void head_sums(const __grid_constant__ iso_call call)
{
    const iso_heads &h = call.attrs.heads;
    const int tile = blockIdx.y, col = blockIdx.x * SUM_THREADS + threadIdx.x;
    if (tile >= iso_live_tiles((const iso_axis *)call.in[1].data) || col >= call.out[0].cols)
        return;
    const bool of_keys = col >= h.head_size;
    float sum = 0;
    for (int n = of_keys ? h.heads : 0; n < (of_keys ? h.heads + h.kv_heads : h.heads); n++)
        sum += iso_row(&call.in[0], tile)[n * h.head_size + col % h.head_size];
    iso_row(&call.out[0], tile)[col] = sum;
}

template <iso_op_kind KIND> bool has_no_tail(const device &, const iso_call &call)
{
    return call.kind == KIND && !iso_has_tail(&call);
}

template <void (*KERNEL)(iso_call)> void launch_heads(launcher &on, const iso_call &call)
{
    const dim3 grid(call.in[0].cols / call.attrs.heads.head_size, tile_grid(call.in[0]).y);
    on.launch(KERNEL, grid, TILE_THREADS, 0, call);
}

const registration kernels[] = {
    kernel{GENERAL, has_no_tail<ISO_OP_HEAD_NORM>, launch_heads<head_norm>},
    kernel{GENERAL, has_no_tail<ISO_OP_HEAD_NORM_GRAD>, launch_heads<head_norm_grad>},
    kernel{GENERAL, is_kind<ISO_OP_HEAD_SUMS>,
           [](launcher &on, const iso_call &call) {
               const dim3 grid(ISO_CEIL_DIV(call.out[0].cols, SUM_THREADS), call.out[0].rows);
               on.launch(head_sums, grid, SUM_THREADS, 0, call);
           }},
};

} // namespace
} // namespace iso
