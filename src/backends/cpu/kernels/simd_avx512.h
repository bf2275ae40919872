/* simd.h's operations on AVX-512. */
#include <immintrin.h>

typedef __m512 vec;

enum { MICRO_ROWS = 8, MICRO_VECS = 2, HAS_WINOGRAD = 1, STREAMED_PAGES = 1 };

#define INTS(x) _mm512_castps_si512(x)
#define BITS(x) _mm512_castsi512_ps(x)
#define FLOAT_OP(name, op)          \
    V_INLINE vec name(vec a, vec b) \
    {                               \
        return _mm512_##op(a, b);   \
    }
#define COMPARE_OP(name, test)                                          \
    V_INLINE vec name(vec a, vec b)                                     \
    {                                                                   \
        return BITS(_mm512_movm_epi32(_mm512_cmp_ps_mask(a, b, test))); \
    }
#define INT_OP(name, op)                            \
    V_INLINE vec name(vec a, vec b)                 \
    {                                               \
        return BITS(_mm512_##op(INTS(a), INTS(b))); \
    }
#define SHIFT_OP(name, op)                    \
    V_INLINE vec name(vec a, int n)           \
    {                                         \
        return BITS(_mm512_##op(INTS(a), n)); \
    }
#define UNARY_OP(name, x, result) \
    V_INLINE vec name(vec x)      \
    {                             \
        return result;            \
    }

UNARY_OP(v_sqrt, a, _mm512_sqrt_ps(a))
UNARY_OP(v_ceil, a, _mm512_ceil_ps(a))
UNARY_OP(v_floor_int, a, BITS(_mm512_cvt_roundps_epi32(a, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)))

V_INLINE __mmask16 first_lanes(int count)
{
    return (__mmask16)((1u << ISO_MIN(ISO_MAX(count, 0), ISO_LANES)) - 1);
}

V_INLINE vec v_load(const void *p)
{
    return _mm512_loadu_ps(p);
}
V_INLINE vec v_load_some(const void *p, int count)
{
    return _mm512_maskz_loadu_ps(first_lanes(count), p);
}
V_INLINE vec v_load_int16(const void *p)
{
    return BITS(_mm512_cvtepi16_epi32(_mm256_loadu_si256(p)));
}
V_INLINE vec v_load_f16(const void *p)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256(p));
}
V_INLINE void v_store(void *p, vec a)
{
    _mm512_storeu_ps(p, a);
}
V_INLINE void v_store_some(void *p, vec a, int count)
{
    _mm512_mask_storeu_ps(p, first_lanes(count), a);
}
V_INLINE int v_store_chosen(float *p, vec a, vec mask)
{
    const __mmask16 chosen = _mm512_movepi32_mask(INTS(mask));
    v_store(p, _mm512_mask_compress_ps(a, chosen, a));
    return __builtin_popcount(chosen);
}
V_INLINE void v_stream(void *p, vec a)
{
    _mm512_stream_ps(p, a);
}
V_INLINE vec v_set(float x)
{
    return _mm512_set1_ps(x);
}
V_INLINE vec v_set_int(uint32_t x)
{
    return BITS(_mm512_set1_epi32((int)x));
}
V_INLINE vec v_fma(vec a, vec b, vec c)
{
    return _mm512_fmadd_ps(a, b, c);
}

V_INLINE vec v_if_less(vec a, vec b, vec then, vec otherwise)
{
    return _mm512_mask_blend_ps(_mm512_cmplt_epi32_mask(INTS(a), INTS(b)), otherwise, then);
}

/* With intrinsics, gcc 12 copies every accumulator in every round. */
V_INLINE vec v_dot(vec sum, vec a, vec b)
{
#ifdef __AVX512VNNI__
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    vec product;
    __asm__("vpmaddwd %2, %1, %0" : "=v"(product) : "v"(a), "v"(b));
    __asm__("vpaddd %2, %1, %0" : "=v"(sum) : "v"(sum), "v"(product));
#endif
    return sum;
}

V_INLINE vec v_dot_bytes(vec sum, vec a, vec b)
{
#ifdef __AVX512VNNI__
    __asm__("vpdpbusd %2, %1, %0"
            : "+v"(sum)
            : "v"(_mm512_xor_si512(INTS(b), _mm512_set1_epi8(-128))), "v"(a));
    return sum;
#else
    /* Pairs of products saturate unless the unsigned operand is at most 128. */
    const __m512i turned =
        _mm512_mask_sub_epi8(INTS(a), _mm512_movepi8_mask(INTS(b)), _mm512_setzero_si512(), INTS(a));
    return v_dot(sum, BITS(_mm512_maddubs_epi16(_mm512_abs_epi8(INTS(b)), turned)), v_set_int(0x10001));
#endif
}

V_INLINE vec v_swap(vec a, int distance)
{
    return distance == 1   ? _mm512_permute_ps(a, 0xb1)
           : distance == 2 ? _mm512_permute_ps(a, 0x4e)
           : distance == 4 ? _mm512_shuffle_f32x4(a, a, 0xb1)
                           : _mm512_shuffle_f32x4(a, a, 0x4e);
}

/* A cast to integers here would have the same effect. */
V_INLINE vec v_from_int(vec a)
{
    __asm__("vcvtdq2ps %1, %0" : "=v"(a) : "v"(a));
    return a;
}

V_INLINE vec v_pair(vec a, vec b)
{
    return BITS(_mm512_mask_blend_epi16(0xaaaaaaaa, INTS(a), _mm512_slli_epi32(INTS(b), 16)));
}

V_INLINE vec v_narrow(vec a, vec b)
{
    const __m512i evens = _mm512_set_epi16(62, 60, 58, 56, 54, 52, 50, 48, 46, 44, 42, 40, 38, 36, 34, 32, 30,
                                           28, 26, 24, 22, 20, 18, 16, 14, 12, 10, 8, 6, 4, 2, 0);
    return BITS(_mm512_permutex2var_epi16(INTS(a), evens, INTS(b)));
}

V_INLINE vec v_half_integers(vec a)
{
    const __m512i q = INTS(a), one = _mm512_set1_epi16(1);
    const __mmask32 odd = _mm512_test_epi16_mask(q, one);
    const __mmask32 moves = _mm512_mask_cmpgt_epi16_mask(odd, _mm512_abs_epi16(q), _mm512_set1_epi16(2048));
    return BITS(
        _mm512_mask_blend_epi16(moves, q, _mm512_and_si512(_mm512_add_epi16(q, one), _mm512_set1_epi16(~3))));
}

V_INLINE uint32_t v_signs(vec a)
{
    return _mm512_movepi32_mask(INTS(a));
}

V_INLINE uint32_t v_halves_set(vec a)
{
    return _mm512_test_epi16_mask(INTS(a), INTS(a));
}

V_INLINE uint32_t v_sum_int(vec a)
{
    __m256i x = _mm256_add_epi32(_mm512_castsi512_si256(INTS(a)), _mm512_extracti64x4_epi64(INTS(a), 1));
    x = _mm256_add_epi32(x, _mm256_shuffle_epi32(x, 0xb1));
    x = _mm256_add_epi32(x, _mm256_shuffle_epi32(x, 0x4e));
    return (uint32_t)_mm256_extract_epi32(x, 0) + (uint32_t)_mm256_extract_epi32(x, 4);
}

V_INLINE float v_sum(vec a)
{
    __m256 x = _mm256_add_ps(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps(a, 1));
    x = _mm256_add_ps(x, _mm256_permute_ps(x, 0xb1));
    x = _mm256_add_ps(x, _mm256_permute_ps(x, 0x4e));
    return _mm256_cvtss_f32(x) + _mm_cvtss_f32(_mm256_extractf128_ps(x, 1));
}

V_INLINE void v_transpose(vec r[ISO_LANES])
{
    vec t[ISO_LANES];
    UNROLLED (int i = 0; i < 16; i += 2)
        t[i] = _mm512_unpacklo_ps(r[i], r[i + 1]), t[i + 1] = _mm512_unpackhi_ps(r[i], r[i + 1]);
    UNROLLED (int i = 0; i < 16; i += 2) {
        const int from = i / 4 * 4 + i % 4 / 2;
        r[i] = _mm512_shuffle_ps(t[from], t[from + 2], 0x44),
        r[i + 1] = _mm512_shuffle_ps(t[from], t[from + 2], 0xee);
    }
    UNROLLED (int i = 0; i < 8; i++) {
        const int at = i / 4 * 8 + i % 4;
        t[at] = _mm512_shuffle_f32x4(r[at], r[at + 4], 0x88),
        t[at + 4] = _mm512_shuffle_f32x4(r[at], r[at + 4], 0xdd);
    }
    UNROLLED (int i = 0; i < 8; i++)
        r[i] = _mm512_shuffle_f32x4(t[i], t[i + 8], 0x88),
        r[i + 8] = _mm512_shuffle_f32x4(t[i], t[i + 8], 0xdd);
}
