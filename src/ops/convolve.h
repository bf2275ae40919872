/* Direct convolution of images whose channels are last. C and CUDA both compile this. */
#ifndef ISO_OPS_CONVOLVE_H
#define ISO_OPS_CONVOLVE_H

#include "graph/view.h"

/* The filters' gradient has one chain for each of this many parts of a batch's lines. */
enum { ISO_CONVOLUTION_PARTS = 32 };

/* The values in one window. */
ISO_INLINE int iso_window_depth(const iso_convolution *c)
{
    return c->down.taps * c->across.taps * c->channels;
}

/* The lines of the result in all live examples. `y` is that result, or its gradient. */
ISO_INLINE int iso_convolved_lines(const iso_convolution *c, const iso_view *y)
{
    return iso_live(y) * y->cols / (c->across.places * c->outputs);
}

ISO_INLINE int iso_part_start(int lines, int part)
{
    return (int)((int64_t)lines * part / ISO_CONVOLUTION_PARTS);
}

/* The pixel at a position of the spread image; -1 where that holds a zero. */
ISO_INLINE int iso_pixel_at(const iso_slide *s, int position)
{
    const int pixel = s->spread == 1 ? position : position / s->spread;
    return position >= 0 && pixel < s->size && pixel * s->spread == position ? pixel : -1;
}

ISO_INLINE int iso_tap_position(const iso_slide *s, int place, int tap)
{
    return place * s->stride + tap * s->dilation - s->padding;
}

/* The channels under one tap of one window, or NULL for zeros. `line` counts through the whole batch. */
ISO_INLINE const float *iso_tapped(const iso_call *call, int line, int place, int tap)
{
    const iso_convolution *c = &call->attrs.convolution;
    const int row =
        iso_pixel_at(&c->down, iso_tap_position(&c->down, line % c->down.places, tap / c->across.taps));
    const int col = iso_pixel_at(&c->across, iso_tap_position(&c->across, place, tap % c->across.taps));
    if (row < 0 || col < 0)
        return NULL;
    return (const float *)call->in[0].data +
           ((line / c->down.places * c->down.size + row) * c->across.size + col) * c->channels;
}

#endif
