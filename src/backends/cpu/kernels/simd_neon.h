/* simd.h's operations on NEON, where a vector is four registers. */
#include <arm_neon.h>

typedef struct {
    float32x4_t q0, q1, q2, q3;
} vec;

enum { MICRO_ROWS = 4, MICRO_VECS = 1, HAS_WINOGRAD = 0, STREAMED_PAGES = 1 };

/* Casts between vectors keep the bits. */
#define FLOATS(x) ((float32x4_t)(x))
#define INTS(x) ((int32x4_t)(x))
#define WORDS(x) ((uint32x4_t)(x))
#define HALVES(x) ((int16x8_t)(x))
#define BYTES(x) ((int8x16_t)(x))

/* Each defines an operation by its result for the quarters x, y and z of its operands. */
#define QUARTER(name, result)                                                               \
    V_INLINE float32x4_t name##_quarter(float32x4_t x, float32x4_t y, float32x4_t z, int n) \
    {                                                                                       \
        (void)y, (void)z, (void)n;                                                          \
        return FLOATS(result);                                                              \
    }
#define QUARTERS(name, a, b, c, n)                                                               \
    return (vec)                                                                                 \
    {                                                                                            \
        name##_quarter((a).q0, (b).q0, (c).q0, n), name##_quarter((a).q1, (b).q1, (c).q1, n),    \
            name##_quarter((a).q2, (b).q2, (c).q2, n), name##_quarter((a).q3, (b).q3, (c).q3, n) \
    }
#define UNARY_OP(name, result)                     \
    QUARTER(name, result) V_INLINE vec name(vec a) \
    {                                              \
        QUARTERS(name, a, a, a, 0);                \
    }
#define BINARY_OP(name, result)                           \
    QUARTER(name, result) V_INLINE vec name(vec a, vec b) \
    {                                                     \
        QUARTERS(name, a, b, b, 0);                       \
    }
#define TERNARY_OP(name, result)                                 \
    QUARTER(name, result) V_INLINE vec name(vec a, vec b, vec c) \
    {                                                            \
        QUARTERS(name, a, b, c, 0);                              \
    }
#define COUNTED_OP(name, result)                          \
    QUARTER(name, result) V_INLINE vec name(vec a, int n) \
    {                                                     \
        QUARTERS(name, a, a, a, n);                       \
    }

V_INLINE int16x8_t half_integers(int16x8_t q)
{
    const int16x8_t moves = q & 1 & HALVES(vcgtq_s16(vabsq_s16(q), vdupq_n_s16(2048)));
    return vbicq_s16(vaddq_s16(q, moves), vaddq_s16(moves, moves));
}

V_INLINE int32x4_t dot_bytes(int32x4_t sum, int8x16_t a, int8x16_t b)
{
#ifdef __ARM_FEATURE_DOTPROD
    return vdotq_s32(sum, a, b);
#else
    return vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
}

UNARY_OP(v_sqrt, vsqrtq_f32(x))
UNARY_OP(v_ceil, vrndpq_f32(x))
UNARY_OP(v_from_int, vcvtq_f32_s32(INTS(x)))
UNARY_OP(v_floor_int,
         vbslq_s32(vcltq_f32(x, vdupq_n_f32(0x1p31f)), vcvtmq_s32_f32(x), vdupq_n_s32(INT32_MIN)))
UNARY_OP(v_half_integers, half_integers(HALVES(x)))
BINARY_OP(v_add, vaddq_f32(x, y))
BINARY_OP(v_sub, vsubq_f32(x, y))
BINARY_OP(v_mul, vmulq_f32(x, y))
BINARY_OP(v_div, vdivq_f32(x, y))
BINARY_OP(v_max, vbslq_f32(vcgtq_f32(x, y), x, y))
BINARY_OP(v_and, WORDS(x) & WORDS(y))
BINARY_OP(v_or, WORDS(x) | WORDS(y))
BINARY_OP(v_xor, WORDS(x) ^ WORDS(y))
BINARY_OP(v_less, vcltq_f32(x, y))
BINARY_OP(v_at_most, vcleq_f32(x, y))
BINARY_OP(v_equal, vceqq_f32(x, y))
BINARY_OP(v_add_int, vaddq_u32(WORDS(x), WORDS(y)))
BINARY_OP(v_sub_int, vsubq_u32(WORDS(x), WORDS(y)))
BINARY_OP(v_mul_int, vmulq_u32(WORDS(x), WORDS(y)))
BINARY_OP(v_max_unsigned, vmaxq_u32(WORDS(x), WORDS(y)))
BINARY_OP(v_add_halves, vaddq_u16((uint16x8_t)x, (uint16x8_t)y))
BINARY_OP(v_pair, vtrn1q_s16(HALVES(x), HALVES(y)))
BINARY_OP(is_less, vcltq_s32(INTS(x), INTS(y)))
TERNARY_OP(v_fma, vfmaq_f32(z, x, y))
TERNARY_OP(v_dot_bytes, dot_bytes(INTS(x), BYTES(y), BYTES(z)))
TERNARY_OP(select_bits, vbslq_f32(WORDS(x), y, z))
COUNTED_OP(v_shift_left, WORDS(x) << n)
COUNTED_OP(v_shift_right, WORDS(x) >> n)
COUNTED_OP(v_shift_right_signed, INTS(x) >> n)
COUNTED_OP(v_shift_halves_left, (uint16x8_t)x << n)
COUNTED_OP(v_shift_halves_right, HALVES(x) >> n)
COUNTED_OP(swap_inside, n == 1 ? vrev64q_f32(x) : vextq_f32(x, x, 2))

/* Through bytes, which may alias anything and need no alignment. */
V_INLINE float32x4_t load_quarter(const void *p, int quarter)
{
    return FLOATS(vld1q_u8((const uint8_t *)p + 16 * quarter));
}

V_INLINE void store_quarter(void *p, int quarter, float32x4_t x)
{
    vst1q_u8((uint8_t *)p + 16 * quarter, (uint8x16_t)x);
}

V_INLINE vec v_load(const void *p)
{
    return (vec){load_quarter(p, 0), load_quarter(p, 1), load_quarter(p, 2), load_quarter(p, 3)};
}

V_INLINE void v_store(void *p, vec a)
{
    store_quarter(p, 0, a.q0), store_quarter(p, 1, a.q1), store_quarter(p, 2, a.q2),
        store_quarter(p, 3, a.q3);
}

V_INLINE vec v_load_some(const void *p, int count)
{
    if (count >= ISO_LANES)
        return v_load(p);
    float lanes[ISO_LANES] = {0};
    if (count > 0)
        memcpy(lanes, p, count * sizeof *lanes);
    return v_load(lanes);
}

V_INLINE void v_store_some(void *p, vec a, int count)
{
    float lanes[ISO_LANES];
    v_store(count >= ISO_LANES ? p : lanes, a);
    if (count > 0 && count < ISO_LANES)
        memcpy(p, lanes, count * sizeof *lanes);
}

V_INLINE vec v_load_int16(const void *p)
{
    const int16x8_t low = HALVES(load_quarter(p, 0)), high = HALVES(load_quarter(p, 1));
    return (vec){FLOATS(vmovl_s16(vget_low_s16(low))), FLOATS(vmovl_high_s16(low)),
                 FLOATS(vmovl_s16(vget_low_s16(high))), FLOATS(vmovl_high_s16(high))};
}

V_INLINE vec v_load_f16(const void *p)
{
    const float16x8_t low = (float16x8_t)load_quarter(p, 0), high = (float16x8_t)load_quarter(p, 1);
    return (vec){vcvt_f32_f16(vget_low_f16(low)), vcvt_high_f32_f16(low), vcvt_f32_f16(vget_low_f16(high)),
                 vcvt_high_f32_f16(high)};
}

V_INLINE int v_store_chosen(float *p, vec a, vec mask)
{
    uint32_t lanes[ISO_LANES], chosen[ISO_LANES];
    v_store(lanes, a), v_store(chosen, mask);
    int count = 0;
    for (int i = 0; i < ISO_LANES; count += (int)(chosen[i++] >> 31))
        memcpy(p + count, &lanes[i], sizeof *p);
    return count;
}

V_INLINE void v_stream(void *p, vec a)
{
    v_store(p, a);
}

V_INLINE void v_end_streams(void)
{
}

V_INLINE vec everywhere(float32x4_t x)
{
    return (vec){x, x, x, x};
}

V_INLINE vec v_set(float x)
{
    return everywhere(vdupq_n_f32(x));
}

V_INLINE vec v_set_int(uint32_t x)
{
    return everywhere(FLOATS(vdupq_n_u32(x)));
}

V_INLINE vec v_if_less(vec a, vec b, vec then, vec otherwise)
{
    return select_bits(is_less(a, b), then, otherwise);
}

V_INLINE int16x8_t low_halves(float32x4_t x, float32x4_t y)
{
    return vuzp1q_s16(HALVES(x), HALVES(y));
}

V_INLINE int16x8_t high_halves(float32x4_t x, float32x4_t y)
{
    return vuzp2q_s16(HALVES(x), HALVES(y));
}

V_INLINE vec add_products(vec sum, int16x8_t a0, int16x8_t a1, int16x8_t b0, int16x8_t b1)
{
    return (vec){FLOATS(vmlal_s16(INTS(sum.q0), vget_low_s16(a0), vget_low_s16(b0))),
                 FLOATS(vmlal_high_s16(INTS(sum.q1), a0, b0)),
                 FLOATS(vmlal_s16(INTS(sum.q2), vget_low_s16(a1), vget_low_s16(b1))),
                 FLOATS(vmlal_high_s16(INTS(sum.q3), a1, b1))};
}

/* A tile's products share their operands, so the compiler parts each operand's halves only once. */
V_INLINE vec v_dot(vec sum, vec a, vec b)
{
    sum = add_products(sum, low_halves(a.q0, a.q1), low_halves(a.q2, a.q3), low_halves(b.q0, b.q1),
                       low_halves(b.q2, b.q3));
    return add_products(sum, high_halves(a.q0, a.q1), high_halves(a.q2, a.q3), high_halves(b.q0, b.q1),
                        high_halves(b.q2, b.q3));
}

#ifdef __ARM_FEATURE_MATMUL_INT8
#define V_HAS_SQUARES

TERNARY_OP(add_squares, vmmlaq_s32(INTS(x), BYTES(y), BYTES(z)))
BINARY_OP(left_pairs, vzip1q_f32(x, y))
BINARY_OP(right_pairs, vzip2q_f32(x, y))
BINARY_OP(upper_rows, vzip1q_f64((float64x2_t)x, (float64x2_t)y))
BINARY_OP(lower_rows, vzip2q_f64((float64x2_t)x, (float64x2_t)y))

/* v_dot_bytes for two rows and two words at once; `a` is [row][word]. The rows' sums lie in squares of 2 x 2,
 * from zeros, until v_part_squares. */
V_INLINE void v_dot_squares(vec *left, vec *right, const uint32_t a[4], vec b0, vec b1)
{
    const vec rows = everywhere(FLOATS(((uint32x4_t){a[0], a[1], a[2], a[3]})));
    *left = add_squares(*left, rows, left_pairs(b0, b1));
    *right = add_squares(*right, rows, right_pairs(b0, b1));
}

V_INLINE void v_part_squares(vec *first, vec *second)
{
    const vec left = *first, right = *second;
    *first = upper_rows(left, right), *second = lower_rows(left, right);
}
#endif

V_INLINE vec v_swap(vec a, int distance)
{
    if (distance < 4)
        return swap_inside(a, distance);
    return distance == 4 ? (vec){a.q1, a.q0, a.q3, a.q2} : (vec){a.q2, a.q3, a.q0, a.q1};
}

V_INLINE vec v_narrow(vec a, vec b)
{
    return (vec){FLOATS(low_halves(a.q0, a.q1)), FLOATS(low_halves(a.q2, a.q3)),
                 FLOATS(low_halves(b.q0, b.q1)), FLOATS(low_halves(b.q2, b.q3))};
}

V_INLINE uint32_t v_signs(vec a)
{
    const int8x16_t bits = {1, 2, 4, 8, 16, 32, 64, -128, 1, 2, 4, 8, 16, 32, 64, -128};
    const int8x16_t tops = vuzp2q_s8(BYTES(high_halves(a.q0, a.q1)), BYTES(high_halves(a.q2, a.q3)));
    const uint8x16_t set = (uint8x16_t)(tops >> 7 & bits);
    return vaddv_u8(vget_low_u8(set)) | (uint32_t)vaddv_u8(vget_high_u8(set)) << 8;
}

V_INLINE uint32_t halves_set(float32x4_t x)
{
    const uint16x8_t bits = {1, 2, 4, 8, 16, 32, 64, 128};
    return vaddvq_u16(vtstq_s16(HALVES(x), HALVES(x)) & bits);
}

V_INLINE uint32_t v_halves_set(vec a)
{
    return halves_set(a.q0) | halves_set(a.q1) << 8 | halves_set(a.q2) << 16 | halves_set(a.q3) << 24;
}

V_INLINE uint32_t v_sum_int(vec a)
{
    return vaddvq_u32(WORDS(a.q0) + WORDS(a.q1) + (WORDS(a.q2) + WORDS(a.q3)));
}

V_INLINE float v_sum(vec a)
{
    const float32x4_t pairs = vpaddq_f32(vaddq_f32(a.q0, a.q2), vaddq_f32(a.q1, a.q3));
    return vpadds_f32(vget_low_f32(vpaddq_f32(pairs, pairs)));
}

static inline void v_transpose(vec r[ISO_LANES])
{
    float from[ISO_LANES][ISO_LANES];
    memcpy(from, r, sizeof from);
    for (int row = 0; row < ISO_LANES; row += 4)
        for (int quarter = 0; quarter < 4; quarter++) {
            float64x2_t pairs[4];
            UNROLLED (int i = 0; i < 4; i += 2) {
                const float32x4_t x = load_quarter(from[row + i], quarter),
                                  y = load_quarter(from[row + i + 1], quarter);
                pairs[i] = (float64x2_t)vtrn1q_f32(x, y), pairs[i + 1] = (float64x2_t)vtrn2q_f32(x, y);
            }
            UNROLLED (int i = 0; i < 2; i++) {
                store_quarter(&r[4 * quarter + i], row / 4, FLOATS(vtrn1q_f64(pairs[i], pairs[i + 2])));
                store_quarter(&r[4 * quarter + i + 2], row / 4, FLOATS(vtrn2q_f64(pairs[i], pairs[i + 2])));
            }
        }
}
