/* The values that parameters start from: a file's, or seeded ones. */
#include "models/model.h"

enum { VALUES_PER_DRAW = 1024 };

/* Nearly normal: the sum of four uniform 16-bit numbers, whose deviation is 65536 / sqrt(3). */
static int32_t bell(uint32_t a, uint32_t b)
{
    return (int32_t)((a & 0xffff) + (a >> 16) + (b & 0xffff) + (b >> 16)) - 131070;
}

/* `spread` is the deviation, or if `uniform` the bound. */
static void draw_values(uint64_t seed, iso_purpose purpose, const iso_slice *slice, bool uniform,
                        double spread, size_t first, size_t count, float *values)
{
    const float unit = (float)(uniform ? spread * 0x1p-23 : spread * sqrt(3.0) / 65536);
    for (size_t at = first, end = first + count; at < end;) {
        const iso_draw keys = iso_random(seed, purpose, slice->stream, at / VALUES_PER_DRAW);
        for (const size_t stop = ISO_MIN(end, ISO_ROUND_UP(at + 1, VALUES_PER_DRAW)); at < stop; at++) {
            const uint32_t a = iso_hash(keys.word[0] + (uint32_t)at),
                           b = iso_hash(keys.word[1] + (uint32_t)at);
            values[at - first] = (float)(uniform ? (int32_t)(a >> 8) - (1 << 23) : bell(a, b)) * unit;
        }
    }
}

/* As in PEFT, one factor of each pair starts at zero: B for a projection, and A for the embedding. */
void iso_initial_values(const iso_model *model, const iso_parameter *p, int slice, size_t first, size_t count,
                        float *values)
{
    const iso_slice *s = &p->slices[slice];
    const uint64_t seed = model->options.init_seed;
    if (s->stored) {
        iso_stored_read(s->stored, first, count, values);
    } else if (p->roles == (ISO_FACTOR_A | ISO_MULTIPLIED)) {
        draw_values(seed, ISO_FOR_ADAPTER, s, true, 1 / sqrt(p->cols), first, count, values);
    } else if (p == model->embedding->b) {
        draw_values(seed, ISO_FOR_ADAPTER, s, false, 1, first, count, values);
    } else if (p->roles & (ISO_NORM | ISO_BIAS | ISO_FACTOR_A | ISO_FACTOR_B)) {
        for (size_t i = 0; i < count; i++)
            values[i] = p->roles == ISO_NORM;
    } else {
        draw_values(seed, ISO_FOR_INIT, s, false, model->config.initializer_range, first, count, values);
    }
}
