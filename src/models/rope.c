#include "models/rope.h"

#include <stdlib.h>

#include "arith/wide.h"

static double clamp_unit(double x)
{
    return x < 0 ? 0 : x > 1 ? 1 : x;
}

/* The pair of channels, as a fraction, that turns `turns` times over the original context. */
static double pair_for_turns(const iso_rope_config *r, int head_size, double turns)
{
    return head_size * iso_wide_log(r->original_positions / (turns * 2 * ISO_PI)) /
           (2 * iso_wide_log(r->theta));
}

/* How much of a pair's frequency is divided by the factor: 0 leaves it as it is. */
static double stretched_share(const iso_rope_config *r, int head_size, int pair, double frequency)
{
    if (r->kind == ISO_ROPE_LLAMA3) {
        const double turns = r->original_positions * frequency / (2 * ISO_PI);
        return turns > r->high_freq_factor ? 0
               : turns <= r->low_freq_factor
                   ? 1
                   : (r->high_freq_factor - turns) / (r->high_freq_factor - r->low_freq_factor);
    }
    if (r->kind != ISO_ROPE_YARN)
        return r->kind == ISO_ROPE_LINEAR;
    double low = pair_for_turns(r, head_size, r->beta_fast),
           high = pair_for_turns(r, head_size, r->beta_slow);
    low = ISO_MAX(r->truncate ? floor(low) : low, 0);
    high = ISO_MIN(r->truncate ? ceil(high) : high, head_size - 1);
    return clamp_unit((pair - low) / (high == low ? 0.001 : high - low));
}

static double magnitude(const iso_rope_config *r)
{
    if (r->kind != ISO_ROPE_YARN)
        return 1;
    const double growth = r->factor > 1 ? 0.1 * iso_wide_log(r->factor) : 0;
    return r->attention_factor ? r->attention_factor
                               : (growth * r->mscale + 1) / (growth * r->mscale_all_dim + 1);
}

void iso_rope_describe(const iso_model_config *config, iso_architecture *architecture)
{
    _Static_assert(ISO_COUNT(architecture->rope_divisors) == ISO_MAX_HEAD_SIZE / 2, "one for each pair");
    const iso_rope_config *r = &config->rope;
    const int half = config->head_size / 2;
    architecture->rope_theta = r->theta;
    architecture->rope_magnitude = magnitude(r);
    for (int pair = 0; pair < half; pair++) {
        const double share =
            stretched_share(r, config->head_size, pair, iso_wide_pow(r->theta, -(double)pair / half));
        architecture->rope_divisors[pair] = (float)(1 / (1 - share + share / r->factor));
    }
}

iso_status iso_rope_table(const iso_model *model, int positions, iso_buffer *table)
{
    const iso_rope_config *r = &model->config.rope;
    const int size = model->config.head_size, half = size / 2;
    const size_t bytes = (size_t)positions * size * sizeof(float);
    float *rows = malloc(bytes);
    if (!rows)
        return iso_no_memory();
    const double length = magnitude(r);
    for (int pair = 0; pair < half; pair++) {
        const double plain = iso_wide_pow(r->theta, -(double)pair / half),
                     share = stretched_share(r, size, pair, plain);
        /* Frequencies and angles are rounded to f32, as they were when these models were trained. */
        const float frequency = (float)(plain * (1 - share) + plain / r->factor * share);
        for (int position = 0; position < positions; position++) {
            double sine, cosine;
            iso_wide_sincos((float)position * frequency, &sine, &cosine);
            rows[(size_t)position * size + pair] = (float)(cosine * length);
            rows[(size_t)position * size + half + pair] = (float)(sine * length);
        }
    }
    iso_status status = iso_buffer_allocate(model->runtime, bytes, table);
    if (!status)
        status = model->runtime->backend->upload(model->runtime->backend, table->data, rows, bytes);
    free(rows);
    return status;
}
