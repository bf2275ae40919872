/* Packing a strip of a weight. */
#pragma once

#include "backends/cuda/strip.cuh"

namespace iso
{

__device__ inline void store_bytes(int8_t *block, const span<> &s, float inverse)
{
#pragma unroll
    for (int first = 0; first < LANE_VALUES; first += 16) {
        vector<int8_t, 16> bytes;
#pragma unroll
        for (int i = 0; i < 16; i++)
            bytes.at[i] = round_to_byte(s.v[first + i], inverse);
        *(vector<int8_t, 16> *)(block + byte_place(s.col(first))) = bytes;
    }
}

template <bool X8>
__device__ void pack_weight_strip(const strip &rows, const iso_view &weight, const iso_view &pack)
{
    float most = 0;
    const auto finish = [&](const float *sizes) {
        for (int block = quad_lane(); block < rows.blocks; block += QUAD)
            most = iso_max_abs(sizes[block], most);
        most = quad_peak(most);
    };
    rows.visit<X8>(weight, padded_rows(pack), finish, [&](const span<> &s, int row, int block, int) {
        const float scale = cell_scale(X8, most), inverse = 1 / scale;
        if (block == 0 && quad_lane() == 0)
            row_scales(pack, 0)[row] = scale;
        store_integers(pack, row, block, [&](int i) { return iso_round(s.v[i], inverse); });
        if (X8 && block >= 0)
            store_bytes(byte_row(pack, row) + block * ISO_BLOCK, s, inverse);
    });
}

} // namespace iso
