/* Log-probabilities and their gradient. */
#include "logits.h"
#include "ops/shaping.h"

size_t iso_log_prob_scratch(const iso_call *call, int threads)
{
    return 2 * padded_blocks(call) * threads * sizeof(float);
}

/* The softmaxes of sixteen blocks, of which `count` logits exist. */
V_INLINE void block_softmaxes(const float *logits, int count, float *tops, float *sums)
{
    vec lanes[ISO_LANES];
    v_store(tops, v_ceil(v_mul(block_maxima(logits, count), v_set(ISO_LOG2_E))));
    for (int b = 0; b < ISO_LANES; b++) {
        lanes[b] = v_zero();
        for (int j = b * ISO_BLOCK; j < ISO_MIN(count, (b + 1) * ISO_BLOCK); j += ISO_LANES) {
            __builtin_prefetch(logits + j + ISO_LANES * ISO_BLOCK);
            lanes[b] =
                v_add(lanes[b],
                      v_exp2(v_fma(load_logits(logits + j, count - j), v_set(ISO_LOG2_E), v_set(-tops[b]))));
        }
    }
    v_store(sums, v_sums(lanes));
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
            block_softmaxes(logits + at, SPAN, tops + at / ISO_BLOCK, sums + at / ISO_BLOCK);
        if (at < count)
            block_softmaxes(logits + at, count - at, tops + at / ISO_BLOCK, sums + at / ISO_BLOCK);
        const float top = largest(tops, blocks) + 0;
        for (int b = 0; b < blocks; b += ISO_LANES)
            v_store(tops + b, v_pow2(v_sub(v_load(tops + b), v_set(top))));
        const iso_softmax softmax = ((iso_softmax *)call->out[1].data)[row] =
            (iso_softmax){top, iso_dot(sums, tops, blocks, 0)};
        const int32_t id = ((const int32_t *)call->in[1].data)[row];
        *iso_row(&call->out[0], row) = id < 0 ? 0 : iso_log_prob_value(logits[id], softmax);
    }
}

void iso_log_prob(const iso_call *call, const iso_cpu *cpu)
{
    iso_for_rows(call, cpu, &call->in[0], log_prob_band);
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
    iso_for_areas(call, cpu, iso_live(&call->in[0]), call->in[0].cols, 1, gradient_area);
}
