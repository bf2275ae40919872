/* The global gradient norm, clipping and AdamW. */
#include "arith/wide.h"
#include "ops/rules.h"

static size_t values_in(int rows, int cols)
{
    return (size_t)rows * cols;
}

static iso_status squares(const iso_call *call)
{
    const float *x = call->in[0].data;
    const size_t count = values_in(call->in[0].rows, call->in[0].cols);
    float *sums = (float *)call->out[0].data + call->attrs.offset;
    for (size_t at = 0; at < count; at += ISO_SQUARES_CHUNK)
        *sums++ = iso_row_dot(x + at, x + at, ISO_MIN(ISO_SQUARES_CHUNK, count - at), ISO_ROW_FLOOR);
    return ISO_OK;
}

static iso_status clip(const iso_call *call)
{
    const float norm = sqrtf(iso_row_dot(call->in[0].data, NULL, call->in[0].cols, 0));
    float *out = call->out[0].data;
    out[0] = norm;
    out[1] = iso_clip_factor(norm, call->attrs.scalar);
    return ISO_OK;
}

static float moment(const iso_view *moments, size_t i)
{
    return moments->type == ISO_F32 ? ((float *)moments->data)[i]
                                    : iso_from_bf16(((uint16_t *)moments->data)[i]);
}

static void set_moment(const iso_view *moments, size_t i, float value, uint32_t noise)
{
    if (moments->type == ISO_F32)
        ((float *)moments->data)[i] = value;
    else
        ((uint16_t *)moments->data)[i] = iso_to_bf16_stochastic(value, noise);
}

static iso_status adamw(const iso_call *call)
{
    const float *gradient = call->in[0].data, factor = ((const float *)call->in[1].data)[1];
    const iso_adamw *constants = call->in[2].data;
    const float decay = call->attrs.decays ? constants->decay : 1;
    const uint32_t key = iso_site_key(constants->key, call->attrs.site) + call->attrs.offset;
    const bool has_v = call->out[2].type;
    float *weight = call->out[0].data;
    for (size_t i = 0; !isnan(factor) && i < values_in(call->in[0].rows, call->in[0].cols); i++) {
        float m = moment(&call->out[1], i), v = has_v ? moment(&call->out[2], i) : 0;
        weight[i] = iso_adamw_value(constants, decay, weight[i], gradient[i] * factor, &m, has_v ? &v : NULL);
        const uint32_t noise = iso_hash(key + (uint32_t)i);
        set_moment(&call->out[1], i, m, noise & 0xffff);
        if (has_v)
            set_moment(&call->out[2], i, v, noise >> 16);
    }
    return ISO_OK;
}

static const iso_op squares_op = {ISO_OP_SQUARES, false, squares};
static const iso_op clip_op = {ISO_OP_CLIP, false, clip};
static const iso_op adamw_op = {ISO_OP_ADAMW, false, adamw};

static int chunks_of(const iso_tensor *t)
{
    return (int)ISO_CEIL_DIV(values_in(t->rows, t->cols), ISO_SQUARES_CHUNK);
}

void iso_squares_into(iso_graph *g, iso_tensor *gradient, iso_tensor *sums, int first)
{
    iso_append(g, (iso_node){&squares_op, {.offset = first}, .in = {gradient}, .out = {sums}});
}

iso_tensor *iso_squares(iso_graph *g, iso_tensor *const *gradients, int count)
{
    int chunks = 0;
    for (int i = 0; i < count; i++)
        chunks += chunks_of(gradients[i]);
    iso_tensor *sums = iso_tensor_new(g, ISO_F32, 1, chunks);
    for (int i = 0, offset = 0; i < count; offset += chunks_of(gradients[i++]))
        iso_squares_into(g, gradients[i], sums, offset);
    return sums;
}

iso_tensor *iso_clip(iso_graph *g, iso_tensor *sums, float limit)
{
    return iso_append(
        g, (iso_node){&clip_op, {.scalar = limit}, .in = {sums}, .out = {iso_tensor_new(g, ISO_F32, 1, 2)}});
}

iso_adamw iso_adamw_constants(const iso_trainer_options *options, int64_t step, double rate)
{
    return (iso_adamw){
        .beta1 = (float)options->beta1,
        .rest1 = (float)(1 - options->beta1),
        .beta2 = (float)options->beta2,
        .rest2 = (float)(1 - options->beta2),
        .step_size = (float)(rate / (1 - iso_wide_pow(options->beta1, (double)step))),
        .unbias = (float)(1 / sqrt(1 - iso_wide_pow(options->beta2, (double)step))),
        .epsilon = (float)options->epsilon,
        .decay = (float)(1 - rate * options->weight_decay),
        .key = iso_random(options->seed, ISO_FOR_MOMENTS, 0, step).word[0],
    };
}

void iso_adamw_update(iso_graph *g, iso_updated t, iso_tensor *factor, iso_tensor *constants)
{
    iso_append(g, (iso_node){&adamw_op,
                             {.site = t.site, .offset = (int)t.first, .decays = t.decays},
                             .in = {t.gradient, factor, constants},
                             .out = {t.weight, t.m, t.v}});
}
