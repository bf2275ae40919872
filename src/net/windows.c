/* Convolution and pooling. Both work with the channels last, so that a pixel is one unit of a remap. */
#include "arith/control.h"
#include "net/net.h"

enum { MAX_SETTING = 1 << 14, MAX_DIRECT_OUTPUTS = 64, MAX_DIRECT_VALUES = 1 << 24 };

static const int TO_CHANNELS_LAST[ISO_MAX_RANK] = {0, 2, 3, 1},
                 TO_CHANNELS_FIRST[ISO_MAX_RANK] = {0, 3, 1, 2};

iso_var *iso_net_channels_first(iso_net *net, iso_var *channels_last)
{
    iso_var *x = iso_net_permute(net, channels_last, TO_CHANNELS_FIRST);
    if (x && x != channels_last)
        x->channels_last = channels_last;
    return x;
}

/* Fills in the defaults, and gives the number of places down and across. */
static bool fit_window(iso_net *net, const char *op, const iso_var *x, iso_window *w, bool pools,
                       int places[2])
{
    if (iso_net_takes(net, op, x) && (!iso_is_batched(x) || x->dims.rank != 4))
        iso_net_refuse(net, "%s: input is %s, but must be [batch, channels, height, width]", op,
                       ISO_SPELL(x->dims));
    for (int i = 0; !net->status && i < 2; i++) {
        w->stride[i] = w->stride[i] ? w->stride[i] : pools ? w->kernel[i] : 1;
        w->dilation[i] = w->dilation[i] ? w->dilation[i] : 1;
        if (ISO_MIN(ISO_MIN(w->kernel[i], w->stride[i]), w->dilation[i]) < 1 || w->padding[i] < 0 ||
            ISO_MAX(ISO_MAX(w->kernel[i], w->padding[i]), w->dilation[i]) > MAX_SETTING ||
            (pools && w->padding[i] > w->kernel[i] / 2)) {
            iso_net_refuse(
                net,
                "%s: kernel %d, stride %d, padding %d and dilation %d are out of range; each is at "
                "most %d, and a pool's padding at most half its kernel",
                op, w->kernel[i], w->stride[i], w->padding[i], w->dilation[i], MAX_SETTING);
            break;
        }
        const int span = (w->kernel[i] - 1) * w->dilation[i] + 1;
        const int spare = x->dims.sizes[2 + i] + 2 * w->padding[i] - span;
        if (spare < 0)
            iso_net_refuse(net, "%s: input is %s, too small for a window that spans %d with a padding of %d",
                           op, ISO_SPELL(x->dims), span, w->padding[i]);
        places[i] = spare / w->stride[i] + 1;
    }
    return !net->status;
}

static iso_var *with_channels_last(iso_net *net, iso_var *x)
{
    return x->channels_last ? x->channels_last : iso_net_permute(net, x, TO_CHANNELS_LAST);
}

typedef enum { PATCHES, SUMS, LARGEST } window_use;

/* One table serves all three: a row of it is a window's pixels, or for patches a single one. */
static iso_var *slide(iso_net *net, const char *op, iso_var *x, iso_window w, const int places[2],
                      window_use use)
{
    const int channels = x->dims.sizes[1], height = x->dims.sizes[2], width = x->dims.sizes[3];
    const int pixels = w.kernel[0] * w.kernel[1], length = use == PATCHES ? 1 : pixels;
    const iso_dims dims = use == PATCHES ? ISO_DIMS(ISO_BATCH, places[0], places[1], pixels, channels)
                                         : ISO_DIMS(ISO_BATCH, places[0], places[1], channels);
    iso_var *image = with_channels_last(net, x);
    int32_t *table = iso_net_table(net, op, dims, channels, length);
    for (int i = 0; table && i < places[0] * places[1] * pixels; i++) {
        const int place = i / pixels, pixel = i % pixels;
        const int row = place / places[1] * w.stride[0] + pixel / w.kernel[1] * w.dilation[0] - w.padding[0];
        const int col = place % places[1] * w.stride[1] + pixel % w.kernel[1] * w.dilation[1] - w.padding[1];
        if (row >= 0 && row < height && col >= 0 && col < width)
            table[i] = row * width + col;
    }
    return iso_net_remap(net, image, dims, table, channels, length, use == LARGEST);
}

/* With few outputs, copying and packing patches would cost more than their product saves. A direct
 * convolution multiplies zeros too: those of the padding, and going backward those between the strides. */
static bool suits_direct(const iso_var *x, const iso_var *weight, iso_window w)
{
    const int channels = x->dims.sizes[1], outputs = weight->dims.sizes[0];
    bool suits = outputs <= MAX_DIRECT_OUTPUTS && weight->size <= MAX_DIRECT_VALUES &&
                 x->size / channels <= MAX_DIRECT_VALUES / ISO_MAX(channels, outputs);
    for (int i = 0; i < 2; i++)
        suits &= w.stride[i] <= 2 && w.padding[i] <= x->dims.sizes[2 + i];
    return suits;
}

static iso_var *convolve_directly(iso_net *net, iso_var *x, iso_var *weight, iso_var *bias, iso_window w,
                                  iso_dims dims)
{
    iso_var y = {ISO_VAR_CONVOLUTION, dims, {with_channels_last(net, x), [3] = bias}};
    y.in[1] = iso_net_permute(net, weight, (int[ISO_MAX_RANK]){2, 3, 1, 0});
    y.in[2] = iso_net_permute(net, weight, (int[ISO_MAX_RANK]){2, 3, 0, 1});
    iso_slide slides[2];
    for (int i = 0; i < 2; i++)
        slides[i] = (iso_slide){x->dims.sizes[2 + i],
                                dims.sizes[1 + i],
                                w.kernel[i],
                                w.stride[i],
                                w.dilation[i],
                                w.padding[i],
                                1};
    y.convolution = (iso_convolution){slides[0], slides[1], x->dims.sizes[1], dims.sizes[3]};
    return iso_net_append(net, "conv2d", y);
}

static iso_var *multiply_patches(iso_net *net, iso_var *x, iso_var *weight, iso_var *bias, iso_window w,
                                 iso_dims dims)
{
    const int *places = dims.sizes + 1, outputs = dims.sizes[3], depth = weight->size / outputs;
    iso_var *patches = slide(net, "conv2d", x, w, places, PATCHES);
    iso_var *filters = iso_net_permute(net, weight, TO_CHANNELS_LAST);
    patches = iso_nn_reshape(net, patches, ISO_DIMS(ISO_BATCH, places[0], places[1], depth));
    return iso_nn_linear(net, patches, iso_nn_reshape(net, filters, ISO_DIMS(outputs, depth)), bias);
}

iso_var *iso_nn_conv2d(iso_net *net, iso_var *x, iso_var *weight, iso_var *bias, iso_window window)
{
    if (!iso_net_takes_batch(net, "conv2d", x, 4) || !iso_net_takes(net, "conv2d", weight))
        return NULL;
    const int *sizes = weight->dims.sizes, outputs = sizes[0];
    if (iso_is_batched(weight) || weight->dims.rank != 4 || sizes[1] != x->dims.sizes[1])
        return iso_net_refuse(net, "conv2d: input is %s, so weight \"%s\" must be [*, %d, *, *], not %s",
                              ISO_SPELL(x->dims), iso_var_name(weight), x->dims.sizes[1],
                              ISO_SPELL(weight->dims));
    window.kernel[0] = sizes[2], window.kernel[1] = sizes[3];
    int places[2] = {0};
    if ((bias && !iso_net_takes_dims(net, "conv2d", "bias", bias, ISO_DIMS(outputs))) ||
        !fit_window(net, "conv2d", x, &window, false, places))
        return NULL;
    const iso_dims dims = ISO_DIMS(ISO_BATCH, places[0], places[1], outputs);
    return iso_net_channels_first(net, suits_direct(x, weight, window)
                                           ? convolve_directly(net, x, weight, bias, window, dims)
                                           : multiply_patches(net, x, weight, bias, window, dims));
}

static iso_var *pool(iso_net *net, const char *op, iso_var *x, iso_window window, window_use use)
{
    int places[2] = {0};
    return fit_window(net, op, x, &window, true, places) ? slide(net, op, x, window, places, use) : NULL;
}

/* The largest of some ReLUs is the ReLU of the largest, in value and in gradient, and is less work. */
iso_var *iso_nn_max_pool2d(iso_net *net, iso_var *x, iso_window window)
{
    if (iso_net_takes(net, "max_pool2d", x) && x->relu_of)
        return iso_nn_relu(net, iso_nn_max_pool2d(net, x->relu_of, window));
    return iso_net_channels_first(net, pool(net, "max_pool2d", x, window, LARGEST));
}

iso_var *iso_nn_avg_pool2d(iso_net *net, iso_var *x, iso_window window)
{
    ISO_DEFAULT_FLOATS;
    const float pixels = (float)window.kernel[0] * (float)window.kernel[1];
    iso_var *sums = pool(net, "avg_pool2d", x, window, SUMS);
    return iso_net_channels_first(net, iso_net_formula(net, "avg_pool2d", "a / p", &pixels, sums));
}
