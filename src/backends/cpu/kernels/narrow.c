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

/* Word i of a group, short of its exceptions, in the top bits of each int16. The spare bits hold anything. */
V_INLINE vec raised_word(const iso_word *group, int i)
{
    if (i < ISO_NARROW_BITS)
        return v_load(group + i * ISO_LANES);
    const int m = i - ISO_NARROW_BITS;
    const vec high = v_shift_halves_left(v_load(group + 2 * m * ISO_LANES), 11);
    const vec middle = v_shift_halves_left(v_load(group + (2 * m + 1) * ISO_LANES), 6);
    const vec low = v_shift_halves_left(v_load(group + 10 * ISO_LANES), SPARE - m);
    return v_or(v_or(high, v_and(middle, halves(0x07c0))), v_and(low, halves(32)));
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
        iso_word *to = wide + group / 2 * ISO_LANES * ISO_PANEL + group % 2 * ISO_LANES;
        UNROLLED (int i = 0; i < ISO_LANES; i++, to += ISO_PANEL)
            v_store(to, v_shift_halves_right(raised_word(from + ISO_LANES + group * GROUP_WORDS, i), SPARE));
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
    fetch_streamed(from + WEIGHTS_AHEAD - ISO_LANES);
    fetch_next_spill(p, panel, block);
    int32_t lacks[ISO_PANEL] = {0};
    for (int i = 0, count = count_of(list); i < count; i++) {
        const int exception = *iso_exception(list, i), place = place_of(exception);
        lacks[place / 2 % ISO_PANEL] +=
            lack_of(exception) * (int16_t)((const iso_half *)row)[place / (2 * ISO_PANEL) * 2 + place % 2];
    }
    /* The words stay raised, as 32 times a sum still fits an int32. */
    vec sums[2][MICRO_VECS] = {0};
    for (int first = 0; first < iso_block_words(p, block); first += ISO_LANES, from += 2 * GROUP_WORDS)
        UNROLLED (int i = 0; i < ISO_LANES; i++)
            UNROLLED (int half = 0; half < 2; half++) {
                if (i < ISO_NARROW_BITS && (2 * i + half) % STREAMED_PAGES == 0)
                    fetch_streamed(from + (2 * i + half) * ISO_LANES + WEIGHTS_AHEAD);
                const vec word = raised_word(from + half * GROUP_WORDS, i);
                sums[half][i % MICRO_VECS] = v_dot(sums[half][i % MICRO_VECS], v_set_int(row[first + i]),
                                                   i < ISO_NARROW_BITS ? v_and(word, halves(0xffe0)) : word);
            }
    UNROLLED (int half = 0; half < 2; half++) {
        UNROLLED (int j = 1; j < MICRO_VECS; j++)
            sums[half][0] = v_add_int(sums[half][0], sums[half][j]);
        parts[half] = v_add_int(v_shift_right_signed(sums[half][0], SPARE), v_load(lacks + half * ISO_LANES));
    }
}
