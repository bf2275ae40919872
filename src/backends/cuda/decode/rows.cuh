/* The stages that go along a row: element-wise ops, norms and packs. */
#pragma once

#include "backends/cuda/decode/stage.cuh"

namespace iso::decode
{

__device__ inline float map_before_sum(const map_stage &s, int row, int col)
{
    const float *a = iso_row(&s.a, row);
    switch (s.op) {
    case ISO_OP_GATHER: {
        const int index = ((const int32_t *)s.b)[row];
        return index < 0 || !iso_live(&s.out) ? 0 : iso_stored(&s.a, index, col);
    }
    case ISO_OP_SWIGLU:
        return iso_swiglu_value(a[col], a[s.a.cols / 2 + col]);
    case ISO_OP_MAP:
        return iso_map_value(s.function, a[col],
                             s.b ? ((const float *)s.b)[(size_t)row * s.out.cols + col] : 0, s.scalar);
    default:
        return a[col];
    }
}

__device__ inline float map_value(const map_stage &s, int row, int col)
{
    const float value = map_before_sum(s, row, col);
    return s.addend ? value + s.addend[(size_t)row * s.out.cols + col] : value;
}

__device__ inline void run_map(const map_stage &s)
{
    await_inputs();
    for (int col = blockIdx.x * CREW + thread(); col < s.out.cols; col += gridDim.x * CREW)
        iso_row(&s.out, 0)[col] = map_value(s, 0, col);
}

/* A row pack in shared memory, padded with zeros to whole chunks. With `bytes`, two take the place of each
 * fp16 integer, in the order of a weight's. */
struct shared_row {
    bool bytes;
    int chunks, blocks;
    __half *integers;
    float *scales;

    __host__ __device__ shared_row(char *memory, int cols, bool as_bytes = false)
        : bytes(as_bytes), chunks(ISO_CEIL_DIV((cols + (unsigned)bytes) >> bytes, CHUNK_COLS)),
          blocks(chunks * CHUNK_BLOCKS << bytes), integers((__half *)memory),
          scales((float *)(integers + chunks * CHUNK_COLS))
    {
    }

    __device__ shared_row(__half *integers, float *scales, int blocks)
        : bytes(false), chunks(1), blocks(blocks), integers(integers), scales(scales)
    {
    }

    __host__ __device__ float *end() const
    {
        return scales + blocks;
    }

    /* Permutes the bits of a column, so that 16 bytes are a lane's operands for two steps of a product. */
    static __device__ int place(int col)
    {
        return (col & ~0x3e) | (col & 2) << 2 | (col & 4) >> 1 | (col & 0x18) << 1 | (col & 0x20) >> 3;
    }

    /* The same of bytes. */
    static __device__ int place_of_byte(int col)
    {
        return 2 * place(byte_place(col) >> 1) + (col & 1);
    }
};

/* Returns the inverse rms. */
template <int HELD>
__device__ float normalize(chain<CHAIN> (&x)[HELD], const chain<CHAIN> (&weight)[HELD], int cols,
                           float epsilon)
{
    __shared__ float squares[MOST_HELD * HALVES];
#pragma unroll
    for (int n = 0; n < HELD; n++) {
        const float sum = x[n].squares();
        squares[n * HALVES + half_warp()] = (n * HALVES + half_warp()) * ISO_BLOCK < cols ? sum : 0;
    }
    sync_crew();
    const float inverse = iso_inverse_rms(sum_block(squares, HELD * HALVES), cols, epsilon);
#pragma unroll
    for (int n = 0; n < HELD; n++)
#pragma unroll
        for (int i = 0; i < CHAIN; i++)
            x[n].v[i] = x[n].v[i] * inverse * weight[n].v[i];
    return inverse;
}

/* Packs HELD blocks in each half of a warp, from block `skipped` on. */
template <int HELD>
__device__ void pack_blocks(const packed_row &row, int skipped, const shared_row &to,
                            const pack_stage *outputs)
{
    const int cols = row.stored.cols, first = skipped + half_warp();
    chain<CHAIN> x[HELD], weight[HELD] = {};
#pragma unroll
    for (int n = 0; n < HELD && row.norm_weight; n++)
        weight[n].load(row.norm_weight + (first + n * HALVES) * ISO_BLOCK,
                       cols - (first + n * HALVES) * ISO_BLOCK);
    row.source.read(x, first * ISO_BLOCK, HALVES * ISO_BLOCK, cols);
    if (row.norm_weight) {
        const float inverse = normalize(x, weight, cols, row.epsilon);
        if (outputs) {
            *outputs->inverse_rms = inverse;
#pragma unroll
            for (int i = 0; i < HELD * CHAIN; i++)
                if (const int col = (first + i / CHAIN * HALVES) * ISO_BLOCK + x->col(i % CHAIN); col < cols)
                    outputs->normed[col] = x[i / CHAIN].v[i % CHAIN];
        }
    } else if (row.factor != 0) {
#pragma unroll
        for (int i = 0; i < HELD * CHAIN; i++)
            x[i / CHAIN].v[i % CHAIN] *= row.factor;
    }
    float sizes[HELD];
    block_sizes(x, row.stored, first, sizes);
#pragma unroll
    for (int n = 0; n < HELD; n++)
        if (const int block = first + n * HALVES; block < to.blocks) {
            const float scale = to.scales[block] = cell_scale(row.stored.x8, sizes[n]);
            if (to.bytes) {
                int8_t *bytes = (int8_t *)to.integers + block * ISO_BLOCK + to.place_of_byte(half_lane());
                const float inverse = 1 / scale;
#pragma unroll
                for (int i = 0; i < CHAIN; i++)
                    bytes[to.place_of_byte(i * CHAINS)] = round_to_byte(x[n].v[i], inverse);
            } else {
                __half *integers = to.integers + block * ISO_BLOCK + to.place(half_lane());
                x[n].pack(scale, [&](int i, __half integer) { integers[to.place(i * CHAINS)] = integer; });
            }
        }
}

/* Leaves the pack in shared memory for the whole crew. */
__device__ inline void bring_row(const packed_row &row, const shared_row &to,
                                 const pack_stage *outputs = nullptr)
{
    const iso_view &stored = row.stored;
    if (row.source.values && to.blocks <= HALVES) {
        pack_blocks<1>(row, 0, to, outputs);
    } else if (row.source.values) {
        for (int skipped = 0; skipped < to.blocks; skipped += MOST_HELD * HALVES)
            pack_blocks<MOST_HELD>(row, skipped, to, outputs);
    } else {
#pragma unroll 2
        for (int col = 2 * thread(); col < to.blocks * ISO_BLOCK; col += 2 * CREW) {
            const bool present = col < stored.cols;
            const __half2 pair = present ? *(const __half2 *)(pack_row(stored, 0) + col) : __half2{0, 0};
            if (to.bytes)
                *(char2 *)((int8_t *)to.integers + to.place_of_byte(col)) = {round_to_byte(pair.x, 1),
                                                                             round_to_byte(pair.y, 1)};
            else
                *(__half2 *)(to.integers + to.place(col)) = pair;
            if (col % ISO_BLOCK == 0)
                to.scales[col / ISO_BLOCK] = present ? *row_scales(stored, col / ISO_BLOCK) : 0;
        }
    }
    sync_crew();
}

__device__ inline void run_pack(const pack_stage &s, char *workspace)
{
    await_inputs();
    if (blockIdx.x)
        return;
    const shared_row row(workspace, s.row.stored.cols);
    bring_row(s.row, row, &s);
#pragma unroll 1
    for (int col = 2 * thread(); col < pack_stride(s.pack); col += 2 * CREW) {
        *(uint32_t *)(pack_row(s.pack, 0) + col) = *(const uint32_t *)(row.integers + row.place(col));
        if (col % ISO_BLOCK == 0)
            *row_scales(s.pack, col / ISO_BLOCK) = row.scales[col / ISO_BLOCK];
    }
}

} // namespace iso::decode
