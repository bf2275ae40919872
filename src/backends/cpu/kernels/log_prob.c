/* Log-probabilities and their gradient. */
#include "logits.h"
#include "ops/shaping.h"

size_t iso_log_prob_scratch(const iso_call *call, int threads)
{
    return 2 * padded_blocks(call) * threads * sizeof(float);
}

/* The softmaxes of sixteen blocks of `width` logits, of which `count` in all exist. */
V_INLINE void block_softmaxes(const float *logits, int width, int count, float *tops, float *sums)
{
    vec lanes[ISO_LANES];
    for (int b = 0; b < ISO_LANES; b++)
        lanes[b] = lane_maxima(logits + b * width, ISO_MIN(width, count - b * width));
    v_store(tops, v_ceil(v_mul(v_largest(lanes, false), v_set(ISO_LOG2_E))));
    for (int b = 0; b < ISO_LANES; b++) {
        const int end = ISO_MIN(count, (b + 1) * width);
        lanes[b] = v_zero();
        for (int j = b * width; j < end; j += ISO_LANES) {
            __builtin_prefetch(logits + j + ISO_LANES * ISO_BLOCK);
            lanes[b] =
                v_add(lanes[b],
                      v_exp2(v_fma(load_logits(logits + j, end - j), v_set(ISO_LOG2_E), v_set(-tops[b]))));
        }
    }
    v_store(sums, v_sums(lanes));
}

static void write_log_prob(const iso_call *call, int row, iso_softmax softmax)
{
    const int32_t id = ((const int32_t *)call->in[1].data)[row];
    ((iso_softmax *)call->out[1].data)[row] = softmax;
    *iso_row(&call->out[0], row) = id < 0 ? 0 : iso_log_prob_value(iso_row(&call->in[0], row)[id], softmax);
}

/* Rows of one block go sixteen at a time. */
static void short_band(const iso_call *call, int first, int end, const iso_worker *worker)
{
    (void)worker;
    const int width = call->in[0].cols;
    for (int row = first; row < end; row += ISO_LANES) {
        const int count = ISO_MIN(ISO_LANES, end - row);
        float tops[ISO_LANES], sums[ISO_LANES];
        block_softmaxes(iso_row(&call->in[0], row), width, count * width, tops, sums);
        v_store(sums, v_mul(v_load(sums), v_pow2(v_sub(v_load(tops), v_load(tops)))));
        for (int i = 0; i < count; i++)
            write_log_prob(call, row + i, (iso_softmax){tops[i] + 0, sums[i]});
    }
}

static void log_prob_band(const iso_call *call, int first, int end, const iso_worker *worker)
{
    const int count = call->in[0].cols, blocks = ISO_CEIL_DIV(count, ISO_BLOCK);
    float *tops = (float *)call->scratch + 2 * padded_blocks(call) * worker->index,
          *sums = tops + padded_blocks(call);
    for (int row = first; row < end; row++) {
        const float *logits = iso_row(&call->in[0], row);
        int at = 0;
        for (; at + SPAN <= count; at += SPAN)
            block_softmaxes(logits + at, ISO_BLOCK, SPAN, tops + at / ISO_BLOCK, sums + at / ISO_BLOCK);
        if (at < count)
            block_softmaxes(logits + at, ISO_BLOCK, count - at, tops + at / ISO_BLOCK, sums + at / ISO_BLOCK);
        const float top = largest(tops, blocks) + 0;
        for (int b = 0; b < blocks; b += ISO_LANES)
            v_store(tops + b, v_pow2(v_sub(v_load(tops + b), v_set(top))));
        write_log_prob(call, row, (iso_softmax){top, iso_dot(sums, tops, blocks, 0)});
    }
}

void iso_log_prob(const iso_call *call, const iso_cpu *cpu)
{
    iso_for_rows(call, cpu, &call->in[0], call->in[0].cols <= ISO_BLOCK ? short_band : log_prob_band);
}

static void gradient_area(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values *tiles)
{
    (void)cpu;
    const bool has_slopes = iso_has_slopes(call);
    for (int i = 0, row = at.row; i < at.rows; i++, row++) {
        const iso_slope slope = iso_slope_of(call, row);
        const float *logits = iso_row(&call->in[0], row) + at.col;
        const float weight = iso_slope_weight(slope, *iso_row(&call->in[3], row));
        const vec factor = v_set(weight / slope.softmax.sum);
        for (int j = 0; j < at.cols; j += ISO_LANES) {
            vec x = v_load_some(logits + j, at.cols - j);
            if (has_slopes)
                x = v_select(v_less(x, v_set(slope.least)), v_set(-INFINITY), v_sub(x, v_set(slope.shift)));
            v_store(&tiles[0][i][j],
                    v_mul(v_exp2(v_fma(x, v_set(slope.sharpness), v_set(-slope.softmax.top))), factor));
        }
        const int target = ((const int32_t *)call->in[1].data)[row] - at.col;
        if (target >= 0 && target < at.cols)
            tiles[0][i][target] -= weight;
    }
    iso_finish(call, at, tiles[0]);
}

void iso_log_prob_grad(const iso_call *call, const iso_cpu *cpu)
{
    iso_for_areas(call, cpu, iso_live(&call->in[0]), call->in[0].cols, (area_kernel){gradient_area});
}
