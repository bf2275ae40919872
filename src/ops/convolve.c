/* Convolution in f32, in either arithmetic. The input's gradient is another convolution. */
#include "ops/convolve.h"

#include "ops/rules.h"

/* Each value is one fma chain from +0 over its window, and then plus the bias, or plus 0. */
static iso_status convolve(const iso_call *call)
{
    const iso_convolution *c = &call->attrs.convolution;
    float *y = call->out[0].data;
    for (int line = 0; line < iso_convolved_lines(c, &call->out[0]); line++)
        for (int place = 0; place < c->across.places; place++, y += c->outputs) {
            const float *filters = call->in[1].data;
            memset(y, 0, c->outputs * sizeof *y);
            for (int tap = 0; tap < c->down.taps * c->across.taps; tap++) {
                const float *x = iso_tapped(call, line, place, tap);
                for (int i = 0; i < c->channels; i++, filters += c->outputs)
                    iso_add_scaled(y, x ? x[i] : 0, filters, c->outputs);
            }
            for (int i = 0; i < c->outputs; i++)
                y[i] += call->in[2].type ? iso_row(&call->in[2], 0)[i] : 0;
        }
    return ISO_OK;
}

static void add_line(const iso_call *call, int line, int part)
{
    const iso_convolution *c = &call->attrs.convolution;
    const float *dy = (const float *)call->in[1].data + line * c->across.places * c->outputs;
    for (int place = 0; place < c->across.places; place++, dy += c->outputs) {
        float *chains = iso_row(&call->out[0], part);
        for (int tap = 0; tap < c->down.taps * c->across.taps; tap++) {
            const float *x = iso_tapped(call, line, place, tap);
            for (int i = 0; i < c->channels; i++, chains += c->outputs)
                iso_add_scaled(chains, x ? x[i] : 0, dy, c->outputs);
        }
        iso_add_scaled(iso_row(&call->out[1], part), 1, dy, c->outputs);
    }
}

/* Each value is one fma chain from +0 over its part's pixels, plus 0. That hides the sign of a zero, so that
 * a kernel may skip terms that are zero. */
static iso_status sum_parts(const iso_call *call)
{
    const int lines = iso_convolved_lines(&call->attrs.convolution, &call->in[1]);
    for (int i = 0; i < 2; i++)
        memset(call->out[i].data, 0, iso_reference_bytes(&call->out[i]));
    for (int part = 0; part < ISO_CONVOLUTION_PARTS; part++) {
        for (int line = iso_part_start(lines, part); line < iso_part_start(lines, part + 1); line++)
            add_line(call, line, part);
        for (int i = 0; i < call->out[0].cols; i++)
            iso_row(&call->out[0], part)[i] += 0;
    }
    return ISO_OK;
}

static const iso_op dw_op = {ISO_OP_CONVOLVE_DW, false, sum_parts};

static iso_slide reversed(iso_slide s)
{
    return (iso_slide){s.places, s.size, s.taps, 1, -s.dilation, -s.padding, s.stride};
}

static void convolve_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy)
{
    const iso_convolution c = node->attrs.convolution;
    iso_tensor *x = node->in[0];
    iso_node parts = {&dw_op, node->attrs, {x, dy}};
    parts.out[0] = iso_tensor_new(g, ISO_F32, ISO_CONVOLUTION_PARTS, node->in[1]->cols);
    parts.out[1] = iso_tensor_new(g, ISO_F32, ISO_CONVOLUTION_PARTS, c.outputs);
    iso_append(g, parts);
    for (int i = 0; i < 2; i++)
        if (iso_wants_gradient(node->in[1 + i]))
            iso_flow(g, node->in[1 + i], iso_sum_tiles(g, parts.out[i]));
    const iso_attrs back = {.convolution = {reversed(c.down), reversed(c.across), c.outputs, c.channels}};
    iso_flow(g, x, iso_append(g, (iso_node){node->op, back, {dy, node->extra}, {iso_tensor_like(g, x)}}));
}

static const iso_op convolve_op = {ISO_OP_CONVOLVE, false, convolve, convolve_gradient};

iso_tensor *iso_convolve(iso_graph *g, const iso_convolution *c, iso_tensor *x, iso_tensor *filters,
                         iso_tensor *turned, iso_tensor *bias, iso_tensor *y)
{
    return iso_append(g, (iso_node){&convolve_op, {.convolution = *c}, {x, filters, bias}, {y}, turned});
}
