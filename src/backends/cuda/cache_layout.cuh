/* How the KV cache lies in GPU memory. A packed cache is laid out like a head pack. */
#pragma once

#include "backends/cuda/layout.cuh"

namespace iso
{

ISO_INLINE size_t cache_bytes(const iso_view &v)
{
    return v.type == ISO_F32_CACHE ? iso_reference_bytes(&v) : pack_bytes(v);
}

/* The stored number, before any scale. */
ISO_INLINE float cache_stored(const iso_view &v, int row, int col)
{
    return v.type == ISO_F32_CACHE ? iso_row(&v, row)[col] : __half2float(pack_row(v, row)[col]);
}

/* Of a packed cache. */
ISO_INLINE float *cache_scale(const iso_view &v, int row, int col)
{
    return pack_scale(v, row, col);
}

} // namespace iso
