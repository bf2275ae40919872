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

/* Sixteen words of sixteen lanes, short of their exceptions. */
V_INLINE void widen_group(const iso_word *from, bool streams, vec words[ISO_LANES])
{
    vec stored[ISO_NARROW_BITS];
    UNROLLED (int i = 0; i < ISO_NARROW_BITS; i++) {
        if (streams)
            __builtin_prefetch(from + i * ISO_LANES + WEIGHTS_AHEAD);
        stored[i] = v_load(from + i * ISO_LANES);
        words[i] = v_shift_halves_right(stored[i], SPARE);
    }
    UNROLLED (int m = 0; m < SPARE; m++) {
        const vec top =
            merge(0xf800, v_shift_halves_left(stored[2 * m], 11), v_shift_halves_left(stored[2 * m + 1], 6));
        words[ISO_NARROW_BITS + m] =
            v_shift_halves_right(merge(32, v_shift_halves_left(stored[10], SPARE - m), top), SPARE);
    }
}

/* Bounded, because `compare` also exports packs that are yet to be written. */
V_INLINE int count_of(iso_exceptions list)
{
    return ISO_MIN(list.line[0], ISO_SPILL_EXCEPTIONS);
}

V_INLINE int place_of(int exception)
{
    return exception & 0xfff;
}

V_INLINE int lack_of(int exception)
{
    return (int16_t)(exception & 0xf000) / 2;
}

/* The next block's line is near by now, and tells whether its spill area is needed. */
V_INLINE void fetch_next_spill(const iso_panels *p, int panel, int block)
{
    if (++block == (int)p->blocks)
        block = 0, panel += ISO_PANEL;
    const iso_exceptions next = iso_exceptions_of(p, panel, block);
    for (int i = ISO_LINE_EXCEPTIONS; panel < (int)p->breadth && i < count_of(next);
         i += LINE_BYTES / sizeof(iso_half))
        __builtin_prefetch(iso_exception(next, i));
}

const iso_word *iso_read_block(const iso_panels *p, int panel, int block, int first, int end, wide_block wide)
{
    const iso_word *from = iso_panel_block(p, panel, block);
    if (!p->narrow)
        return from;
    for (int group = first / 8; group < end / 8; group++) {
        vec words[ISO_LANES];
        iso_word *to = wide + group / 2 * ISO_LANES * ISO_PANEL + group % 2 * ISO_LANES;
        widen_group(from + ISO_LANES + group * GROUP_WORDS, false, words);
        UNROLLED (int i = 0; i < ISO_LANES; i++, to += ISO_PANEL)
            v_store(to, words[i]);
    }
    if (end - first > ISO_LANES)
        fetch_next_spill(p, panel, block);
    /* Exceptions outside the words asked for land on values that nobody reads. */
    const iso_exceptions list = iso_exceptions_of(p, panel, block);
    for (int i = 0, count = count_of(list); i < count; i++)
        ((iso_half *)wide)[place_of(*iso_exception(list, i))] += (uint16_t)lack_of(*iso_exception(list, i));
    return wide;
}

void iso_multiply_narrow(const iso_panels *p, int panel, int block, const iso_word *row, vec parts[2])
{
    const iso_exceptions list = iso_exceptions_of(p, panel, block);
    const iso_word *from = iso_panel_block(p, panel, block) + ISO_LANES;
    __builtin_prefetch(from + WEIGHTS_AHEAD - ISO_LANES);
    fetch_next_spill(p, panel, block);
    vec sums[2][2] = {{v_zero(), v_zero()}, {v_zero(), v_zero()}};
    int32_t lacks[ISO_PANEL] = {0};
    for (int i = 0, count = count_of(list); i < count; i++) {
        const int exception = *iso_exception(list, i), place = place_of(exception);
        lacks[place / 2 % ISO_PANEL] +=
            lack_of(exception) * (int16_t)((const iso_half *)row)[place / (2 * ISO_PANEL) * 2 + place % 2];
    }
    for (int first = 0; first < iso_block_words(p, block); first += ISO_LANES)
        UNROLLED (int half = 0; half < 2; half++, from += GROUP_WORDS) {
            vec words[ISO_LANES];
            widen_group(from, true, words);
            UNROLLED (int i = 0; i < ISO_LANES; i++)
                sums[half][i % 2] = v_dot(sums[half][i % 2], v_set_int(row[first + i]), words[i]);
        }
    UNROLLED (int half = 0; half < 2; half++)
        parts[half] = v_add_int(v_add_int(sums[half][0], sums[half][1]), v_load(lacks + half * ISO_LANES));
}
