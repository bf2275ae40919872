/* simd.h's operations on AVX2, where a vector is two registers. */
#include <immintrin.h>

typedef struct {
    __m256 low, high;
} vec;

enum { MICRO_ROWS = 4, MICRO_VECS = 1, STREAMED_PAGES = 4 };

#define INTS(x) _mm256_castps_si256(x)
#define BITS(x) _mm256_castsi256_ps(x)
/* Evaluates `result` for each half, with x standing for that half of a. */
#define HALVES(a, x, result)   \
    __m256 x = (a).low;        \
    const __m256 low = result; \
    (x) = (a).high;            \
    return (vec)               \
    {                          \
        low, result            \
    }
#define FLOAT_OP(name, op)                                                    \
    V_INLINE vec name(vec a, vec b)                                           \
    {                                                                         \
        return (vec){_mm256_##op(a.low, b.low), _mm256_##op(a.high, b.high)}; \
    }
#define COMPARE_OP(name, test)                                                                \
    V_INLINE vec name(vec a, vec b)                                                           \
    {                                                                                         \
        return (vec){_mm256_cmp_ps(a.low, b.low, test), _mm256_cmp_ps(a.high, b.high, test)}; \
    }
#define INT_OP(name, op)                                             \
    V_INLINE vec name(vec a, vec b)                                  \
    {                                                                \
        return (vec){BITS(_mm256_##op(INTS(a.low), INTS(b.low))),    \
                     BITS(_mm256_##op(INTS(a.high), INTS(b.high)))}; \
    }
#define SHIFT_OP(name, op)                           \
    V_INLINE vec name(vec a, int n)                  \
    {                                                \
        HALVES(a, x, BITS(_mm256_##op(INTS(x), n))); \
    }
#define UNARY_OP(name, x, result) \
    V_INLINE vec name(vec a)      \
    {                             \
        HALVES(a, x, result);     \
    }

V_INLINE __m256i half_integers(__m256i q)
{
    const __m256i one = _mm256_set1_epi16(1),
                  large = _mm256_cmpgt_epi16(_mm256_abs_epi16(q), _mm256_set1_epi16(2048));
    const __m256i moves = _mm256_and_si256(_mm256_and_si256(q, one), large);
    return _mm256_andnot_si256(_mm256_add_epi16(moves, moves), _mm256_add_epi16(q, moves));
}

/* A cast to integers here would have gcc 12 keep two copies of every accumulator that ends in it. */
V_INLINE __m256 from_int(__m256 a)
{
    __asm__("vcvtdq2ps %1, %0" : "=x"(a) : "x"(a));
    return a;
}

UNARY_OP(v_sqrt, x, _mm256_sqrt_ps(x))
UNARY_OP(v_ceil, x, _mm256_ceil_ps(x))
UNARY_OP(v_from_int, x, from_int(x))
UNARY_OP(v_floor_int, x, BITS(_mm256_cvttps_epi32(_mm256_floor_ps(x))))
UNARY_OP(v_half_integers, x, BITS(half_integers(INTS(x))))
INT_OP(is_greater, cmpgt_epi32)

V_INLINE __m256i first_lanes(int count)
{
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

V_INLINE vec v_load(const void *p)
{
    return (vec){_mm256_loadu_ps(p), _mm256_loadu_ps((const float *)p + 8)};
}

V_INLINE vec v_load_some(const void *p, int count)
{
    if (count >= ISO_LANES)
        return v_load(p);
    return (vec){_mm256_maskload_ps(p, first_lanes(count)),
                 _mm256_maskload_ps((const float *)p + 8, first_lanes(count - 8))};
}

V_INLINE vec v_load_int16(const void *p)
{
    return (vec){BITS(_mm256_cvtepi16_epi32(_mm_loadu_si128(p))),
                 BITS(_mm256_cvtepi16_epi32(_mm_loadu_si128((const __m128i_u *)p + 1)))};
}

V_INLINE vec v_load_f16(const void *p)
{
    return (vec){_mm256_cvtph_ps(_mm_loadu_si128(p)),
                 _mm256_cvtph_ps(_mm_loadu_si128((const __m128i_u *)p + 1))};
}

V_INLINE void v_store(void *p, vec a)
{
    _mm256_storeu_ps(p, a.low);
    _mm256_storeu_ps((float *)p + 8, a.high);
}

/* Masked stores are slow on AMD's cores. */
V_INLINE void v_store_some(void *p, vec a, int count)
{
    if (count >= ISO_LANES) {
        v_store(p, a);
        return;
    }
    if (count >= 8)
        _mm256_storeu_ps(p, a.low);
    if (count > 0 && count != 8)
        _mm256_maskstore_ps((float *)p + (count & 8), first_lanes(count & 7), count > 8 ? a.high : a.low);
}

V_INLINE int store_chosen_four(float *p, __m128 a, int chosen)
{
    /* For each set of lanes, their numbers in ascending order, two bits apiece. */
    static const uint8_t orders[16] = {0, 0, 1, 4, 2, 8, 9, 36, 3, 12, 13, 52, 14, 56, 57, 228};
    const __m128i order = _mm_srlv_epi32(_mm_set1_epi32(orders[chosen]), _mm_setr_epi32(0, 2, 4, 6));
    _mm_storeu_ps(p, _mm_permutevar_ps(a, order));
    return __builtin_popcount(chosen);
}

V_INLINE int v_store_chosen(float *p, vec a, vec mask)
{
    const int low = _mm256_movemask_ps(mask.low), high = _mm256_movemask_ps(mask.high);
    int count = store_chosen_four(p, _mm256_castps256_ps128(a.low), low & 15);
    count += store_chosen_four(p + count, _mm256_extractf128_ps(a.low, 1), low >> 4);
    count += store_chosen_four(p + count, _mm256_castps256_ps128(a.high), high & 15);
    return count + store_chosen_four(p + count, _mm256_extractf128_ps(a.high, 1), high >> 4);
}

V_INLINE void v_stream(void *p, vec a)
{
    _mm256_stream_ps(p, a.low);
    _mm256_stream_ps((float *)p + 8, a.high);
}
V_INLINE vec v_set(float x)
{
    return (vec){_mm256_set1_ps(x), _mm256_set1_ps(x)};
}
V_INLINE vec v_set_int(uint32_t x)
{
    return (vec){BITS(_mm256_set1_epi32((int)x)), BITS(_mm256_set1_epi32((int)x))};
}
V_INLINE vec v_fma(vec a, vec b, vec c)
{
    return (vec){_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

V_INLINE vec v_if_less(vec a, vec b, vec then, vec otherwise)
{
    const vec less = is_greater(b, a);
    return (vec){_mm256_blendv_ps(otherwise.low, then.low, less.low),
                 _mm256_blendv_ps(otherwise.high, then.high, less.high)};
}

#ifdef __AVXVNNI__
enum { HAS_WINOGRAD = 0 };

V_INLINE __m256 dot_half(__m256 sum, __m256 a, __m256 b)
{
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

V_INLINE __m256 dot_bytes_half(__m256 sum, __m256 a, __m256 b)
{
    const __m256i unsigned_b = _mm256_xor_si256(INTS(b), _mm256_set1_epi8(-128));
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(unsigned_b), "x"(a));
    return sum;
}
#else
enum { HAS_WINOGRAD = 1 };

/* With intrinsics, gcc 12 regroups the sums, and copies or spills the accumulators in every round. */
V_INLINE __m256 dot_half(__m256 sum, __m256 a, __m256 b)
{
    __m256 product;
    __asm__("vpmaddwd %2, %1, %0" : "=x"(product) : "x"(a), "x"(b));
    __asm__("vpaddd %2, %1, %0" : "=x"(sum) : "x"(sum), "x"(product));
    return sum;
}

/* Pairs of products saturate unless the unsigned operand is at most 128. */
V_INLINE __m256 dot_bytes_half(__m256 sum, __m256 a, __m256 b)
{
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(INTS(b)), _mm256_sign_epi8(INTS(a), INTS(b)));
    return dot_half(sum, BITS(pairs), BITS(_mm256_set1_epi16(1)));
}
#endif

V_INLINE vec v_dot(vec sum, vec a, vec b)
{
    return (vec){dot_half(sum.low, a.low, b.low), dot_half(sum.high, a.high, b.high)};
}

V_INLINE vec v_dot_bytes(vec sum, vec a, vec b)
{
    return (vec){dot_bytes_half(sum.low, a.low, b.low), dot_bytes_half(sum.high, a.high, b.high)};
}

V_INLINE vec v_swap(vec a, int distance)
{
    if (distance == 8)
        return (vec){a.high, a.low};
    HALVES(a, x,
           distance == 1   ? _mm256_permute_ps(x, 0xb1)
           : distance == 2 ? _mm256_permute_ps(x, 0x4e)
                           : _mm256_permute2f128_ps(x, x, 1));
}

V_INLINE __m256 pair_half(__m256 a, __m256 b)
{
    return BITS(_mm256_blend_epi16(INTS(a), _mm256_slli_epi32(INTS(b), 16), 0xaa));
}

V_INLINE vec v_pair(vec a, vec b)
{
    return (vec){pair_half(a.low, b.low), pair_half(a.high, b.high)};
}

V_INLINE __m256 narrow_one(vec a)
{
    const __m256i low = _mm256_set1_epi32(0xffff);
    return BITS(_mm256_permute4x64_epi64(
        _mm256_packus_epi32(_mm256_and_si256(INTS(a.low), low), _mm256_and_si256(INTS(a.high), low)), 0xd8));
}

V_INLINE vec v_narrow(vec a, vec b)
{
    return (vec){narrow_one(a), narrow_one(b)};
}

V_INLINE uint32_t v_signs(vec a)
{
    return _mm256_movemask_ps(a.low) | _mm256_movemask_ps(a.high) << 8;
}

V_INLINE uint32_t v_halves_set(vec a)
{
    const __m256i bytes = _mm256_permute4x64_epi64(_mm256_packs_epi16(INTS(a.low), INTS(a.high)), 0xd8);
    return ~(uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_setzero_si256()));
}

V_INLINE uint32_t v_sum_int(vec a)
{
    __m256i x = _mm256_add_epi32(INTS(a.low), INTS(a.high));
    x = _mm256_hadd_epi32(x, x);
    x = _mm256_hadd_epi32(x, x);
    return (uint32_t)_mm256_extract_epi32(x, 0) + (uint32_t)_mm256_extract_epi32(x, 4);
}

V_INLINE float v_sum(vec a)
{
    __m256 x = _mm256_add_ps(a.low, a.high);
    x = _mm256_hadd_ps(x, x);
    x = _mm256_hadd_ps(x, x);
    return _mm256_cvtss_f32(x) + _mm_cvtss_f32(_mm256_extractf128_ps(x, 1));
}

V_INLINE void transpose_eight(__m256 r[8])
{
    __m256 t[8], u[8];
    UNROLLED (int i = 0; i < 8; i += 2)
        t[i] = _mm256_unpacklo_ps(r[i], r[i + 1]), t[i + 1] = _mm256_unpackhi_ps(r[i], r[i + 1]);
    UNROLLED (int i = 0; i < 8; i += 2) {
        const int from = i / 4 * 4 + i % 4 / 2;
        u[i] = _mm256_shuffle_ps(t[from], t[from + 2], 0x44),
        u[i + 1] = _mm256_shuffle_ps(t[from], t[from + 2], 0xee);
    }
    UNROLLED (int i = 0; i < 4; i++)
        r[i] = _mm256_permute2f128_ps(u[i], u[i + 4], 0x20),
        r[i + 4] = _mm256_permute2f128_ps(u[i], u[i + 4], 0x31);
}

static inline void v_transpose(vec r[ISO_LANES])
{
    __m256 quarters[4][8];
    UNROLLED (int i = 0; i < ISO_LANES; i++)
        quarters[i / 8][i % 8] = r[i].low, quarters[2 + i / 8][i % 8] = r[i].high;
    UNROLLED (int q = 0; q < 4; q++)
        transpose_eight(quarters[q]);
    UNROLLED (int i = 0; i < ISO_LANES; i++)
        r[i] = (vec){quarters[i / 8 * 2][i % 8], quarters[i / 8 * 2 + 1][i % 8]};
}
