/* One head of one token in half a warp. Kernels are compiled for heads of 64, of 128, and of OTHER_SIZE: any
 * even size below 128, padded with zeros in registers and in shared memory. */
#pragma once

#include "backends/cuda/decode/crew.cuh"

namespace iso::decode
{

constexpr int OTHER_SIZE = 0, LARGEST_HEAD = 128;

/* The channels that a kernel has room for. */
constexpr __host__ __device__ int room_for(int size)
{
    return size == 64 ? 64 : LARGEST_HEAD;
}

template <int SIZE> __device__ int size_of(const iso_heads &h)
{
    return SIZE ? SIZE : h.head_size;
}

/* Loads as many channels of a head as a vector holds, from `first` on, with zeros past the head's end. */
template <int SIZE, typename Vector>
__device__ Vector load_channels(const iso_heads &h, const __half *head, int first)
{
    constexpr int COUNT = sizeof(Vector) / sizeof(__half);
    const int size = size_of<SIZE>(h);
    if (size % COUNT == 0)
        return SIZE || first < size ? __ldcg((const Vector *)(head + first)) : Vector{};
    uint32_t pairs[COUNT / 2];
#pragma unroll
    for (int i = 0; i < COUNT / 2; i++)
        pairs[i] = first + 2 * i < size ? __ldcg((const uint32_t *)(head + first) + i) : 0;
    Vector channels;
    memcpy(&channels, pairs, sizeof pairs);
    return channels;
}

/* RoPE at one position: a channel becomes itself times its cosine, plus its partner times its sine. */
template <int SIZE> struct head_turn {
    static constexpr int VALUES = room_for(SIZE) / CHAINS;
    using head = chain<VALUES>;

    int size;
    head cosines, sines;

    __device__ bool is_low(int i) const
    {
        return SIZE ? i < VALUES / 2 : head::col(i) < size / 2;
    }

    __device__ void load(const float *table, int position)
    {
        const float *row = table + (size_t)position * size;
#pragma unroll
        for (int i = 0; i < VALUES; i++) {
            const int pair = SIZE ? head::col(i % (VALUES / 2)) : head::col(i) - (is_low(i) ? 0 : size / 2);
            const bool exists = SIZE || head::col(i) < size;
            cosines.v[i] = exists ? row[pair] : 0, sines.v[i] = exists ? row[size / 2 + pair] : 0;
        }
    }

    /* Takes a head through its norm, if there is a weight, and RoPE, and returns the scale of its pack. A
     * value head stays as it is. A whole warp calls it, each half with LARGEST_HEAD floats of shared memory.
     */
    __device__ float apply(head &x, const float *norm_weight, float epsilon, bool query, bool value,
                           float *shared) const
    {
        if (norm_weight) {
            head weight;
            weight.load(norm_weight + (query ? 0 : size), SIZE ? SIZE : size);
            const float inverse = iso_inverse_rms(x.squares(), SIZE ? SIZE : size, epsilon);
#pragma unroll
            for (int i = 0; i < VALUES; i++)
                x.v[i] = value ? x.v[i] : x.v[i] * inverse * weight.v[i];
        }
        const head other = partners(x, shared);
        const float peak = x.peak();
#pragma unroll
        for (int i = 0; i < VALUES; i++) {
            const float term = other.v[i] * sines.v[i];
            x.v[i] = value ? x.v[i] : fmaf(x.v[i], cosines.v[i], is_low(i) ? -term : term);
        }
        const float squares = x.squares(), value_scale = iso_value_scale(squares, peak);
        return value ? value_scale : iso_norm_scale(squares);
    }

  private:
    /* At the two usual sizes, a lane holds both channels of each pair. */
    __device__ head partners(const head &x, float *shared) const
    {
        head other;
        if (!SIZE) {
#pragma unroll
            for (int i = 0; i < VALUES; i++)
                shared[x.col(i)] = x.v[i];
            __syncwarp();
        }
#pragma unroll
        for (int i = 0; i < VALUES; i++)
            other.v[i] = SIZE              ? x.v[(i + VALUES / 2) % VALUES]
                         : x.col(i) < size ? shared[x.col(i) + (is_low(i) ? size : -size) / 2]
                                           : 0;
        return other;
    }
};

} // namespace iso::decode
