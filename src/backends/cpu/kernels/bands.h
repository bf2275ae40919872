/* How the convolution kernels see an image. A thread copies a band of it, with its zeros, to where any value
 * of any window is at the window's offset plus the value's. */
#ifndef ISO_CPU_BANDS_H
#define ISO_CPU_BANDS_H

#include "ops/convolve.h"
#include "shared.h"

typedef struct {
    const iso_call *call;
    const iso_convolution *c;
    int lines, bands;       /* the most lines of the result in a band, and the bands of an example */
    int pixels, depth;      /* the most windows in a band, and the values in each */
    int width;              /* values in a line of the copy */
    bool may_skip;          /* the shapes, and for dx the filters, let a kernel pass over the zeros of dy */
    bool skips_gaps;        /* likewise, the zeros that a stride spreads it with */
    size_t copied, stretch; /* room for a thread's copy, and for that with its sums after it */
    int *windows, *within;  /* the two kinds of offset */
    float *copies;
} banding;

/* After pooling or a stride, most of a gradient is zeros. Skipping them keeps the bits if the other operand
 * is finite. */
bool iso_is_mostly_zeros(const float *values, int count);
bool iso_is_all_finite(const float *values, int count);

/* dx for `lines` lines, from the first `rows` lines of a copy of dy. */
void iso_scatter_band(const banding *b, const float *copy, int rows, int lines, float *sums, float *dx);
/* Continues the filters' chains, which lie as [output][value of a window]. */
void iso_gather_band(const banding *b, const float *copy, const float *dy, int pixels, float *chains);

#endif
