/* RoPE's formula, for the kernels that apply it. */
#pragma once

namespace iso
{

/* One result of a turn. `sine` is negated for the channels of a head's first half. */
__device__ __forceinline__ float turned(float x, float partner, float cosine, float sine)
{
    return fmaf(x, cosine, partner * sine);
}

__device__ __forceinline__ void turn_pair(float &first, float &second, float cosine, float sine)
{
    const float a = first, b = second;
    first = turned(a, b, cosine, -sine);
    second = turned(b, a, cosine, sine);
}

} // namespace iso
