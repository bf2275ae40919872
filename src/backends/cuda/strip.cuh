/* A strip is as many whole rows as a block of threads can hold, with a span in each quad. A wider row takes
 * several turns, and is then read twice. */
#pragma once

#include "backends/cuda/kernel.cuh"
#include "backends/cuda/span.cuh"

namespace iso
{

enum { STRIP_THREADS = 256, STRIP_QUADS = STRIP_THREADS / QUAD };
enum { STRIP_BLOCKS = 3 }; /* on one processor */

struct strip {
    int blocks, quads, rows; /* blocks of a row; quads of a row; rows of a strip */
    int ahead;               /* how many rows on it prefetches */

    strip(const device &gpu, const iso_view &x)
        : blocks(padded_cols(x) / ISO_BLOCK), quads(ISO_MIN(blocks, STRIP_QUADS)), rows(STRIP_QUADS / quads),
          ahead(gpu.processors * STRIP_BLOCKS / 2 * rows)
    {
    }

    int grid(int all_rows) const
    {
        return ISO_CEIL_DIV(all_rows, rows);
    }

    size_t shared_bytes() const
    {
        return sizeof(float) * rows * blocks;
    }

    /* Calls finish(squares), with the sums of squares of all blocks of this quad's row of `x`, and then
     * emit(span, row, block, count) for each of the quad's spans. Whole warps make each call: a quad with
     * nothing to do has a negative block. Rows past x's live ones are zeros. With X8, spans are rotated, and
     * `finish` gets their peaks. */
    template <bool X8 = false, typename Finish, typename Emit>
    __device__ void visit(const iso_view &x, int all_rows, Finish finish, Emit emit) const
    {
        extern __shared__ float strip_squares[];
        const int quad = threadIdx.x / QUAD, place = quad / quads, row = blockIdx.x * rows + place;
        const int live = iso_live(&x);
        float *squares = strip_squares + min(place, rows - 1) * blocks;
        const auto block_of = [&](int first) {
            const int block = first + quad % quads;
            return place < rows && row < all_rows && block < blocks ? block : -1;
        };
        const auto count_of = [&](int block) {
            return block < 0 || row >= live ? 0 : x.cols - block * ISO_BLOCK;
        };
        span<> s;
        const auto load = [&](int block) {
            load_dense(s, x, row, max(block, 0) * ISO_BLOCK, count_of(block));
            if (X8)
                s.rotate(count_of(block));
        };
        for (int first = 0; first < blocks; first += quads) {
            const int block = block_of(first);
            load(block);
            const float sum = X8 ? s.peak() : s.squares();
            if (block >= 0 && quad_lane() == 0)
                squares[block] = sum;
        }
        const int col = quad % quads * ISO_BLOCK + quad_lane() * LANE_VALUES;
        if (row + ahead < live && col < x.cols)
            prefetch_line((char *)x.data + ((size_t)(row + ahead) * x.cols + col) * iso_value_bytes(x.type));
        __syncthreads();
        finish(squares);
        for (int first = 0; first < blocks; first += quads) {
            const int block = block_of(first);
            if (blocks > quads)
                load(block);
            emit(s, row, block, count_of(block));
        }
    }
};

} // namespace iso
