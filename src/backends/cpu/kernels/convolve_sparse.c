/* The gradients of a convolution where most of dy is zeros: each other value meets a whole window at once. */
#include "bands.h"

enum { GROUP = MICRO_VECS > 1 ? 9 : 6, MASK_BITS = 64, SAMPLED = 1 << 10 };

V_INLINE uint32_t nonzero_lanes(vec x)
{
    return ~v_signs(v_equal(x, v_zero())) & 0xffff;
}

bool iso_is_mostly_zeros(const float *values, int count)
{
    const int step = ISO_LANES * (count / SAMPLED | 1);
    int others = 0, seen = 0;
    for (int i = 0; i < count; i += step, seen += ISO_LANES)
        others += __builtin_popcount(nonzero_lanes(v_load_some(values + i, count - i)));
    return 5 * others <= 2 * seen;
}

bool iso_is_all_finite(const float *values, int count)
{
    vec most = v_zero();
    for (int i = 0; i < count; i += ISO_LANES)
        most = v_max_abs(v_load_some(values + i, count - i), most);
    return v_signs(v_usable(most)) == 0xffff;
}

V_INLINE void add_scaled(int count, vec *sums, const float *x, const int *offsets, float factor)
{
    UNROLLED (int i = 0; i < count; i++)
        sums[i] = v_fma(v_load(x + offsets[i]), v_set(factor), sums[i]);
}

/* `count` vectors of every window, from vector `first` on. A result meets its taps in order if the pixels
 * of dy go backward. */
V_INLINE void scatter_vectors(int count, int first, const banding *b, const float *copy, int pixels,
                              float *sums)
{
    const int channels = b->c->channels, outputs = b->c->outputs, across = outputs / ISO_LANES;
    const float *filters = b->call->in[1].data;
    int from[GROUP], to[GROUP];
    for (int i = 0; i < count; i++) {
        const int tap = (first + i) / across, col = (first + i) % across * ISO_LANES;
        from[i] = tap * channels * outputs + col;
        to[i] = (b->within[0] - b->within[tap * channels]) / channels * outputs + col;
    }
    for (int pixel = pixels; pixel-- > 0;) {
        const float *dy = copy + pixel * channels;
        float *at = sums + pixel * outputs;
        uint64_t mask = 0;
        for (int j = 0; j < channels; j += ISO_LANES)
            mask |= (uint64_t)nonzero_lanes(v_load_some(dy + j, channels - j)) << j;
        if (!mask)
            continue;
        vec chains[GROUP];
        UNROLLED (int i = 0; i < count; i++)
            chains[i] = v_load(at + to[i]);
        for (; mask; mask &= mask - 1)
            add_scaled(count, chains, filters + __builtin_ctzll(mask) * outputs, from,
                       dy[__builtin_ctzll(mask)]);
        UNROLLED (int i = 0; i < count; i++)
            v_store(at + to[i], chains[i]);
    }
}

/* The sums lie like the copy's pixels, after a margin that takes what falls before the first result. */
void iso_scatter_band(const banding *b, const float *copy, int rows, int lines, float *sums, float *dx)
{
    const iso_convolution *c = b->c;
    const int pitch = b->width / c->channels, pixels = rows * pitch, margin = b->within[0] / c->channels;
    const int vectors = c->down.taps * c->across.taps * c->outputs / ISO_LANES;
    memset(sums, 0, (size_t)(pixels + margin) * c->outputs * sizeof *sums);
    int first = 0;
    for (; first + GROUP <= vectors; first += GROUP)
        scatter_vectors(GROUP, first, b, copy, pixels, sums);
    for (; first + 3 <= vectors; first += 3)
        scatter_vectors(3, first, b, copy, pixels, sums);
    for (; first < vectors; first++)
        scatter_vectors(1, first, b, copy, pixels, sums);
    for (int line = 0; line < lines; line++)
        for (int j = 0; j < c->across.places * c->outputs; j += ISO_LANES, dx += ISO_LANES)
            v_store(dx, v_add(v_load(sums + (margin + line * pitch) * c->outputs + j), v_zero()));
}

/* Bit i of an output's mask says that dy is not zero at pixel i. */
static void find_pixels(const float *dy, int pixels, int outputs, uint64_t masks[ISO_LANES])
{
    uint32_t halves[2][ISO_LANES];
    for (int half = 0; half < 2; half++) {
        vec bits = v_zero();
        for (int i = half * 32; i < ISO_MIN(pixels, half * 32 + 32); i++)
            bits = v_or(bits, v_and(v_equal(v_load(dy + i * outputs), v_zero()), v_set_int(1u << i % 32)));
        v_store(halves[half], bits);
    }
    for (int i = 0; i < ISO_LANES; i++)
        masks[i] = ~((uint64_t)halves[1][i] << 32 | halves[0][i]) & ~0ull >> (MASK_BITS - pixels);
}

/* Up to 64 pixels of sixteen outputs. */
typedef struct {
    const float *copy, *dy;
    const int *windows;
    float *chains;
    uint64_t masks[ISO_LANES];
} patch;

V_INLINE void gather_vectors(int count, int first, const banding *b, const patch *p)
{
    const int outputs = b->c->outputs;
    int from[GROUP];
    for (int i = 0; i < count; i++)
        from[i] = b->within[(first + i) * ISO_LANES];
    for (int output = 0; output < ISO_LANES; output++) {
        float *at = p->chains + output * b->depth + first * ISO_LANES;
        vec chains[GROUP];
        UNROLLED (int i = 0; i < count; i++)
            chains[i] = v_load(at + i * ISO_LANES);
        for (uint64_t mask = p->masks[output]; mask; mask &= mask - 1) {
            const int pixel = __builtin_ctzll(mask);
            add_scaled(count, chains, p->copy + p->windows[pixel], from, p->dy[pixel * outputs + output]);
        }
        UNROLLED (int i = 0; i < count; i++)
            v_store(at + i * ISO_LANES, chains[i]);
    }
}

void iso_gather_band(const banding *b, const float *copy, const float *dy, int pixels, float *chains)
{
    const int outputs = b->c->outputs, vectors = b->depth / ISO_LANES;
    for (int output = 0; output < outputs; output += ISO_LANES)
        for (int pixel = 0; pixel < pixels; pixel += MASK_BITS) {
            patch p = {copy, dy + pixel * outputs + output, b->windows + pixel, chains + output * b->depth};
            find_pixels(p.dy, ISO_MIN(MASK_BITS, pixels - pixel), outputs, p.masks);
            int first = 0;
            for (; first + GROUP <= vectors; first += GROUP)
                gather_vectors(GROUP, first, b, &p);
            for (; first + 3 <= vectors; first += 3)
                gather_vectors(3, first, b, &p);
            for (; first < vectors; first++)
                gather_vectors(1, first, b, &p);
        }
}
