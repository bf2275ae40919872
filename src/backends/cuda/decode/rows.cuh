/* The stages that go along a row: element-wise ops, norms and packs. */
#pragma once

#include "backends/cuda/decode/stage.cuh"
#include "backends/cuda/span.cuh"

namespace iso::decode
{

__device__ inline float map_column(const map_stage &s, int col)
{
    const float *a = (const float *)s.a.data;
    switch (s.op) {
    case ISO_OP_GATHER: {
        const int row = *(const int32_t *)s.b;
        return row < 0 || !iso_live(&s.out) ? 0 : iso_stored(&s.a, row, col);
    }
    case ISO_OP_SWIGLU:
        return iso_swiglu_value(a[col], a[s.a.cols / 2 + col]);
    case ISO_OP_MAP:
        return iso_map_value(s.function, a[col], s.b ? ((const float *)s.b)[col] : 0, s.scalar);
    default:
        return a[col];
    }
}

__device__ inline void run_map(const map_stage &s)
{
    await_inputs();
    for (int col = blockIdx.x * CREW + thread(); col < s.out.cols; col += gridDim.x * CREW) {
        const float value = map_column(s, col);
        iso_row(&s.out, 0)[col] = s.addend ? value + s.addend[col] : value;
    }
}

/* A row pack in shared memory, in whole blocks, which padding spreads over the banks. */
struct shared_row {
    static constexpr int STRIDE = ISO_BLOCK + 16;
    __half *integers;
    float *scales;
    char *end;

    __host__ __device__ shared_row(char *memory, int blocks)
        : integers((__half *)memory), scales((float *)(integers + blocks * STRIDE)),
          end((char *)(scales + ISO_ROUND_UP(blocks, 4)))
    {
    }

    __device__ __half *at(unsigned col) const
    {
        return integers + col / ISO_BLOCK * STRIDE + col % ISO_BLOCK;
    }
};

/* `x` is this quad's block of the row, of which `count` values exist. Returns the inverse rms. */
__device__ inline float normalize(span<> &x, int block, int count, const packed_row &row)
{
    __shared__ float squares[QUADS];
    span<> weight;
    weight.load(row.norm_weight + block * ISO_BLOCK, count);
    squares[block] = x.squares();
    sync_crew();
    const float inverse =
        iso_inverse_rms(sum_block(squares, blocks_of(row.stored)), row.stored.cols, row.epsilon);
#pragma unroll
    for (int i = 0; i < LANE_VALUES; i++)
        x.v[i] = x.v[i] * inverse * weight.v[i];
    return inverse;
}

__device__ inline void pack_block(const span<> &x, int block, const shared_row &to)
{
    const float scale = iso_norm_scale(x.squares()), inverse = 1 / scale;
    to.scales[block] = scale;
#pragma unroll
    for (int i = 0; i < LANE_VALUES; i += 4)
        *(vector<__half2, 2> *)(to.integers + block * to.STRIDE + x.col(i)) = {
            __floats2half2_rn(iso_round(x.v[i], inverse), iso_round(x.v[i + 1], inverse)),
            __floats2half2_rn(iso_round(x.v[i + 2], inverse), iso_round(x.v[i + 3], inverse))};
}

/* Awaits the stage's inputs, and leaves the pack in shared memory for the whole crew. */
__device__ inline void bring_row(const packed_row &row, const shared_row &to, float *normed = nullptr,
                                 float *inverse_rms = nullptr)
{
    const iso_view &stored = row.stored;
    const int cols = stored.cols;
    if (row.norm_weight && thread() * WARP < cols)
        prefetch(row.norm_weight + thread() * WARP);
    await_inputs();
    if (row.values) {
        for (int first = warp() * WARP / QUAD;; first += QUADS) {
            if (first * ISO_BLOCK >= cols) {
                if (row.norm_weight && first < QUADS)
                    sync_crew(); /* which the other warps pass as they normalize */
                break;
            }
            /* A spare quad repeats the last block, so that the warp does not diverge. */
            const int block = min(first + lane() / QUAD, blocks_of(stored) - 1),
                      count = cols - block * ISO_BLOCK;
            span<> x;
            x.load(row.values + block * ISO_BLOCK, count);
            if (row.norm_weight) {
                const float inverse = normalize(x, block, count, row);
                if (normed) {
                    x.store(normed + block * ISO_BLOCK, count);
                    *inverse_rms = inverse;
                }
            }
            pack_block(x, block, to);
        }
    } else {
        for (int i = thread(); i < padded_cols(stored) / 8; i += CREW)
            *(uint4 *)to.at(8 * i) = 8 * i < pack_stride(stored) ? ((const uint4 *)stored.data)[i] : uint4{};
        for (int block = thread(); block < blocks_of(stored); block += CREW)
            to.scales[block] = *row_scales(stored, block);
    }
    sync_crew();
}

__device__ inline void run_pack(const pack_stage &s, char *workspace)
{
    if (blockIdx.x)
        return await_inputs();
    const shared_row row(workspace, blocks_of(s.row.stored));
    bring_row(s.row, row, s.normed, s.inverse_rms);
    if (!s.pack.type)
        return;
    for (int i = thread(); i < pack_stride(s.pack) / 8; i += CREW)
        ((uint4 *)s.pack.data)[i] = *(const uint4 *)row.at(8 * i);
    for (int block = thread(); block < blocks_of(s.pack); block += CREW)
        *row_scales(s.pack, block) = row.scales[block];
}

} // namespace iso::decode
