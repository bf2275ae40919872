/* The start-up test: sums at the bound of exactness, small ones of mixed sign, and joins that must round
 * once. */
#include "arith/random.h"
#include "backends/cpu/helper/state.h"

enum { SIDE = ISO_BLOCK, BLOCKS = 3 };

/* The rows take turns: all at the largest norm, that with mixed signs, one large among small, and small. */
static int integer_at(bool x8, int operand, int row, int k)
{
    const uint32_t noise = iso_hash((operand * SIDE + row) * BLOCKS * ISO_BLOCK + k + 1);
    const int sign = noise & 1 ? 1 : -1, full = x8 ? 127 : 361 - (int)(noise >> 1 & 3);
    const int small = (int)(noise >> 8) % 7 - 3, large = x8 ? 127 : 4088;
    const int kinds[] = {full, sign * full, k % ISO_BLOCK == row / 32 ? sign * large : small, small};
    return kinds[row % 4];
}

static float scale_at(int row, int block)
{
    return iso_float((120u + block * 3 % 7) << 23 | iso_hash(row * BLOCKS + block + 1) >> 9);
}

static void write_operand(const iso_helper *h, iso_helper_shape s, int operand)
{
    const int each = ISO_BLOCK / s.words, bits = 32 / each;
    for (int row = 0; row < SIDE; row++)
        for (int n = 0; n < BLOCKS * s.words; n++) {
            uint32_t word = 0;
            for (int i = 0; i < each; i++)
                word |= ((uint32_t)integer_at(each == 4, operand, row, n * each + i) & ~0u >> (32 - bits))
                        << i * bits;
            ((iso_word *)h->device.in)[iso_operand_place(h, s, SIDE, n / s.words, row, n % s.words)] = word;
        }
}

static bool is_right(const float *out, bool x8)
{
    int16_t weight[SIDE][BLOCKS * ISO_BLOCK], x[BLOCKS * ISO_BLOCK];
    for (int col = 0; col < SIDE; col++)
        for (int k = 0; k < BLOCKS * ISO_BLOCK; k++)
            weight[col][k] = (int16_t)integer_at(x8, 1, col, k);
    for (int row = 0; row < SIDE; row++) {
        for (int k = 0; k < BLOCKS * ISO_BLOCK; k++)
            x[k] = (int16_t)integer_at(x8, 0, row, k);
        for (int col = 0; col < SIDE; col++) {
            float c = 0;
            for (int block = 0; block < BLOCKS; block++) {
                int32_t part = 0;
                for (int k = block * ISO_BLOCK; k < (block + 1) * ISO_BLOCK; k++)
                    part += x[k] * weight[col][k];
                c = fmaf((float)part, scale_at(row, block), c);
            }
            if (iso_bits(c) != iso_bits(out[row * SIDE + col]))
                return false;
        }
    }
    return true;
}

static bool passes_in(iso_helper *h, bool x8)
{
    const iso_helper_shape s = {SIDE, SIDE, BLOCKS, x8 ? ISO_X8_BLOCK_WORDS : ISO_BLOCK_WORDS};
    if (!iso_helper_reserve(h, iso_helper_in_bytes(s), iso_helper_out_bytes(s)))
        return false;
    write_operand(h, s, 1);
    iso_order store = {ISO_COURIER_STORE, .in_bytes = sizeof(iso_word) * iso_helper_word_count(s, SIDE)};
    if (!iso_helper_order(h, &store))
        return false;
    write_operand(h, s, 0);
    float *scales = (float *)h->device.in + iso_helper_word_count(s, SIDE);
    for (int i = 0; i < BLOCKS * SIDE; i++)
        scales[i] = scale_at(i % SIDE, i / SIDE);
    const bool passed = iso_helper_order(h, &(iso_order){ISO_COURIER_MULTIPLY, store.weight, s}) &&
                        is_right(h->device.out, x8);
    iso_helper_order(h, &(iso_order){ISO_COURIER_DROP, store.weight});
    return passed;
}

bool iso_helper_passes_trial(iso_helper *h)
{
    return passes_in(h, false) && passes_in(h, true);
}
