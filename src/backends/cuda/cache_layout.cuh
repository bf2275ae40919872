/* How the KV cache lies in GPU memory. An f32 cache is a plain matrix. A packed one is fp16 integers as
 * [head][row][channel], so that a page of one head is contiguous, and then scales as [head][row].
 * The key heads come first. Rows that hold no token may hold anything. */
#pragma once

#include "backends/cuda/layout.cuh"

namespace iso
{

ISO_INLINE size_t cache_bytes(const iso_view &v)
{
    return iso_reference_bytes(&v);
}

ISO_INLINE __half *cache_row(const iso_view &v, int head, int row)
{
    return (__half *)v.data + ((size_t)head * v.rows + row) * v.head_size;
}

ISO_INLINE float *cache_scales(const iso_view &v, int head)
{
    return (float *)((__half *)v.data + (size_t)v.rows * v.cols) + (size_t)head * v.rows;
}

/* The stored number, before any scale. */
ISO_INLINE float cache_stored(const iso_view &v, int row, int col)
{
    return v.type == ISO_F32_CACHE ? iso_row(&v, row)[col]
                                   : __half2float(cache_row(v, col / v.head_size, row)[col % v.head_size]);
}

/* Of a packed cache. */
ISO_INLINE float *cache_scale(const iso_view &v, int row, int col)
{
    return cache_scales(v, col / v.head_size) + row;
}

} // namespace iso
