/* Scalar f32 math from correctly rounded operations alone. C and CUDA compile the same text. */
#ifndef ISO_ARITH_SCALAR_H
#define ISO_ARITH_SCALAR_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define ISO_INLINE static __host__ __device__ __forceinline__
#else
#define ISO_INLINE static inline
#endif

/* Any change to a bit of any op raises this. */
enum { ISO_ARITHMETIC_VERSION = 1 };

#define ISO_LOG2_E 0x1.715476p+0f
#define ISO_LN_2 0x1.62e430p-1f

/* Adding this rounds a float below 2^22 to an integer, ties to even, and leaves it in the low bits. */
#define ISO_ROUNDER 0x1.8p23f
/* The same, with the exponent's bias added, so that a shift turns n into 2^n. */
#define ISO_EXPONENT_ROUNDER (ISO_ROUNDER + 127)

/* 2^f on [-1/2, 1/2] is 1 + f * (c1 + f * (c2 + ...)), within 1e-7 and 1.1e-4. */
#define ISO_EXP2_C1 0x1.62e42ap-1f
#define ISO_EXP2_C2 0x1.ebf9bcp-3f
#define ISO_EXP2_C3 0x1.c6b752p-5f
#define ISO_EXP2_C4 0x1.3cea88p-7f
#define ISO_EXP2_C5 0x1.5bba14p-10f
#define ISO_COARSE_C1 0x1.62f5fap-1f
#define ISO_COARSE_C2 0x1.f00c4ep-3f
#define ISO_COARSE_C3 0x1.c2a216p-5f
/* Keeps a softmax weight times a scale normal. */
#define ISO_COARSE_FLOOR (-60.0f)

ISO_INLINE uint32_t iso_bits(float x)
{
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

ISO_INLINE float iso_float(uint32_t bits)
{
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* A running maximum that passes over NaNs. */
ISO_INLINE float iso_max(float x, float most)
{
#ifdef __CUDA_ARCH__
    return fmaxf(x, most);
#else
    return x > most ? x : most;
#endif
}

/* A lower bound that lets NaN through. */
ISO_INLINE float iso_at_least(float x, float least)
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(least));
    return x;
#else
    return least > x ? least : x;
#endif
}

/* A running maximum of magnitudes, in which NaN wins. */
ISO_INLINE float iso_max_abs(float x, float most)
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    return iso_at_least(fabsf(x), most);
#else
    const uint32_t a = iso_bits(x) & 0x7fffffff, b = iso_bits(most);
    return iso_float(a > b ? a : b);
#endif
}

ISO_INLINE float iso_finite_or_nan(float x)
{
    return fmaf(x, 0, x);
}

/* 2^n for a whole n <= 0; zero from -127 down, and for NaN. */
ISO_INLINE float iso_pow2(float n)
{
    return iso_float(iso_bits(iso_max(n, -127) + ISO_EXPONENT_ROUNDER) << 23);
}

/* 2^x for x <= 128; zero below -126.5. */
ISO_INLINE float iso_exp2(float x)
{
    x = iso_at_least(x, -127);
    const float rounded = x + ISO_EXPONENT_ROUNDER, f = x - (rounded - ISO_EXPONENT_ROUNDER);
    float p = fmaf(ISO_EXP2_C5, f, ISO_EXP2_C4);
    p = fmaf(p, f, ISO_EXP2_C3);
    p = fmaf(p, f, ISO_EXP2_C2);
    p = fmaf(p, f, ISO_EXP2_C1);
    return fmaf(p, f, 1) * iso_float(iso_bits(rounded) << 23);
}

/* For attention weights, which are rounded to ten bits next. */
ISO_INLINE float iso_exp2_coarse(float x)
{
    x = iso_at_least(x, ISO_COARSE_FLOOR);
    const float rounded = x + ISO_EXPONENT_ROUNDER, f = x - (rounded - ISO_EXPONENT_ROUNDER);
    const float p = fmaf(fmaf(ISO_COARSE_C3, f, ISO_COARSE_C2), f, ISO_COARSE_C1);
    return fmaf(p, f, 1) * iso_float(iso_bits(rounded) << 23);
}

/* For a positive normal x; infinity and NaN give NaN. */
ISO_INLINE float iso_log2(float x)
{
    const uint32_t root_half = 0x3f3504f3, shifted = iso_bits(x) + (0x3f800000 - root_half);
    const float m = iso_float((shifted & 0x7fffff) + root_half);
    const float s = (m - 1) / (m + 1), z = s * s;
    const float p = fmaf(fmaf(fmaf(0x1.ba1cbep-2f, z, 0x1.274706p-1f), z, 0x1.ec70e6p-1f), z, 0x1.715476p+1f);
    return fmaf(x, 0, fmaf(s, p, (float)((int)(shifted >> 23) - 127)));
}

ISO_INLINE float iso_sigmoid(float x)
{
    return 1 / (1 + iso_exp2(iso_at_least(x, -80) * -ISO_LOG2_E));
}

/* The derivative of x * sigmoid(x), given s = sigmoid(x). */
ISO_INLINE float iso_silu_slope(float x, float s)
{
    return fmaf(x * s, 1 - s, s);
}

ISO_INLINE float iso_from_bf16(uint16_t x)
{
    return iso_float((uint32_t)x << 16);
}

ISO_INLINE float iso_from_f16(uint16_t x)
{
    const uint32_t sign = (uint32_t)(x & 0x8000) << 16, rest = (uint32_t)(x & 0x7fff) << 13;
    return iso_float(sign | (rest >= 0x0f800000 ? rest | 0x7f800000 : iso_bits(iso_float(rest) * 0x1p112f)));
}

/* To nearest, ties to even. */
ISO_INLINE uint16_t iso_to_bf16(float x)
{
    const uint32_t bits = iso_bits(x);
    return (uint16_t)(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

#endif
