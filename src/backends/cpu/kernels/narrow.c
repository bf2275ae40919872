/* The narrow form of weight rows, which layout.h describes. */
#include "shared.h"

enum { SPARE = 16 - ISO_NARROW_BITS, GROUP_WORDS = ISO_NARROW_BITS * ISO_LANES };

V_INLINE vec halves(uint32_t x)
{
    return v_set_int(x * 0x10001);
}

/* The bits of `mask` from `a`, and the others from `b`. */
V_INLINE vec merge(uint32_t mask, vec a, vec b)
{
    return v_xor(b, v_and(v_xor(a, b), halves(mask)));
}

void iso_write_block(const iso_panels *p, int panel, int block, const wide_block wide)
{
    const iso_exceptions list = iso_exceptions_of(p, panel, block);
    const int words = iso_block_words(p, block);
    int count = 0;
    for (int at = 0; at < words * ISO_PANEL; at += 2 * ISO_LANES) {
        uint64_t large = 0;
        UNROLLED (int j = 0; j < 2; j++)
            large |= (uint64_t)v_halves_set(
                         v_and(v_add_halves(v_load(wide + at + j * ISO_LANES), halves(1024)), halves(0xf800)))
                     << 32 * j;
        for (; large; large &= large - 1) {
            const int place = 2 * at + __builtin_ctzll(large);
            const int16_t value = (int16_t)((const iso_half *)wide)[place];
            *iso_exception(list, count++) =
                (uint16_t)((uint32_t)(value + 1024) >> ISO_NARROW_BITS << 12 | place);
        }
    }
    list.line[0] = (uint16_t)count;

    iso_word *to = iso_panel_block(p, panel, block) + ISO_LANES;
    for (int group = 0; group < words / 8; group++, to += GROUP_WORDS) {
        const iso_word *from = wide + group / 2 * ISO_LANES * ISO_PANEL + group % 2 * ISO_LANES;
        vec spare[ISO_NARROW_BITS];
        spare[10] = v_zero();
        UNROLLED (int m = 0; m < SPARE; m++) {
            const vec q = v_load(from + (ISO_NARROW_BITS + m) * ISO_PANEL);
            spare[2 * m] = v_shift_halves_right(q, 6), spare[2 * m + 1] = v_shift_halves_right(q, 1);
            spare[10] = merge(1 << m, v_shift_halves_left(q, m), spare[10]);
        }
        UNROLLED (int i = 0; i < ISO_NARROW_BITS; i++)
            v_store(to + i * ISO_LANES,
                    merge(31, spare[i], v_shift_halves_left(v_load(from + i * ISO_PANEL), SPARE)));
    }
}

const iso_word *iso_read_block(const iso_panels *p, int panel, int block, int first, int end, wide_block wide)
{
    const iso_word *from = iso_panel_block(p, panel, block);
    if (!p->narrow)
        return from;
    __builtin_prefetch(from + AHEAD);
    from += ISO_LANES + first / 8 * GROUP_WORDS;
    for (int group = first / 8; group < end / 8; group++, from += GROUP_WORDS) {
        iso_word *to = wide + group / 2 * ISO_LANES * ISO_PANEL + group % 2 * ISO_LANES;
        vec stored[ISO_NARROW_BITS];
        UNROLLED (int i = 0; i < ISO_NARROW_BITS; i++) {
            if (first == 0 && end > ISO_LANES)
                __builtin_prefetch(from + i * ISO_LANES + AHEAD);
            stored[i] = v_load(from + i * ISO_LANES);
            v_store(to + i * ISO_PANEL, v_shift_halves_right(stored[i], SPARE));
        }
        UNROLLED (int m = 0; m < SPARE; m++) {
            vec q = merge(0xf800, v_shift_halves_left(stored[2 * m], 11),
                          v_shift_halves_left(stored[2 * m + 1], 6));
            q = merge(32, v_shift_halves_left(stored[10], SPARE - m), q);
            v_store(to + (ISO_NARROW_BITS + m) * ISO_PANEL, v_shift_halves_right(q, SPARE));
        }
    }
    /* Exceptions outside the words asked for land on values that nobody reads. The count
     * is bounded because `compare` also exports packs that are yet to be written. */
    const iso_exceptions list = iso_exceptions_of(p, panel, block);
    for (int i = 0, count = ISO_MIN(list.line[0], ISO_SPILL_EXCEPTIONS); i < count; i++) {
        const int entry = *iso_exception(list, i);
        ((iso_half *)wide)[entry & 0xfff] += (uint16_t)((int16_t)(entry & 0xf000) / 2);
    }
    return wide;
}
