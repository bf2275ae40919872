/* Log-probabilities, their gradient, and sampling. */
#include "shared.h"

V_INLINE vec load_logits(const float *logits, int count)
{
    return count >= ISO_LANES ? v_load(logits)
                              : v_if_first(count, v_load_some(logits, count), v_set(-INFINITY));
}

V_INLINE vec lane_maxima(const float *logits, int count)
{
    vec most = v_set(-INFINITY);
    for (int j = 0; j < count; j += ISO_LANES)
        most = v_max(load_logits(logits + j, count - j), most);
    return most;
}

static float largest(const float *logits, int count)
{
    float lanes[ISO_LANES], most = -INFINITY;
    v_store(lanes, lane_maxima(logits, count));
    for (int i = 0; i < ISO_LANES; i++)
        most = iso_max(lanes[i], most);
    return most;
}

static size_t padded_blocks(const iso_call *call)
{
    return ISO_ROUND_UP(ISO_CEIL_DIV(call->in[0].cols, ISO_BLOCK), ISO_LANES);
}

size_t iso_log_prob_scratch(const iso_call *call, int threads)
{
    return 2 * padded_blocks(call) * threads * sizeof(float);
}

/* The softmaxes of sixteen blocks, of which `count` logits exist. */
V_INLINE void block_softmaxes(const float *logits, int count, float *tops, float *sums)
{
    vec lanes[ISO_LANES];
    for (int b = 0; b < ISO_LANES; b++)
        lanes[b] = lane_maxima(logits + b * ISO_BLOCK, ISO_MIN(ISO_BLOCK, count - b * ISO_BLOCK));
    v_store(tops, v_ceil(v_mul(v_largest(lanes, false), v_set(ISO_LOG2_E))));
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
    enum { SPAN = ISO_LANES * ISO_BLOCK };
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
    for (int i = 0, row = at.row; i < at.rows; i++, row++) {
        const iso_softmax softmax = ((const iso_softmax *)call->in[2].data)[row];
        const float *logits = iso_row(&call->in[0], row) + at.col, weight = *iso_row(&call->in[3], row);
        const vec factor = v_set(weight / softmax.sum);
        for (int j = 0; j < at.cols; j += ISO_LANES) {
            v_store(&tiles[0][i][j], v_mul(v_exp2(v_fma(v_load_some(logits + j, at.cols - j),
                                                        v_set(ISO_LOG2_E), v_set(-softmax.top))),
                                           factor));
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

/* The total of up to a block of sampling weights. */
static uint64_t block_weight(const float *logits, int count, float most, float sharpness)
{
    uint32_t weights[ISO_BLOCK] = {0};
    for (int j = 0; j < ISO_MIN(count, ISO_BLOCK); j += ISO_LANES) {
        const vec x = v_mul(v_sub(load_logits(logits + j, count - j), v_set(most)), v_set(sharpness));
        v_store(weights + j, v_floor_int(v_mul(v_exp2(v_max(x, v_set(-127))), v_set(0x1p30f))));
    }
    uint64_t total = 0;
    for (int j = 0; j < ISO_BLOCK; j++)
        total += weights[j];
    return total;
}

static int32_t first_likeliest(const float *logits, int count, float most)
{
    for (int id = 0; id < count; id++)
        if (logits[id] == most)
            return id;
    return 0;
}

static int32_t draw_token(const float *logits, int count, float most, iso_sampling sampling)
{
    uint64_t total = 0;
    for (int at = 0; at < count; at += ISO_BLOCK)
        total += block_weight(logits + at, count - at, most, sampling.sharpness);
    uint64_t left = iso_below(sampling.low, sampling.high, total);
    for (int at = 0; at < count; at += ISO_BLOCK) {
        uint64_t weight = block_weight(logits + at, count - at, most, sampling.sharpness);
        for (int id = at; weight > left; id++) {
            const uint32_t own = iso_sample_weight(logits[id], most, sampling.sharpness);
            if (own > left)
                return id;
            left -= own, weight -= own;
        }
        left -= weight;
    }
    return 0;
}

static void sample_band(const iso_call *call, int first, int end, const iso_worker *worker)
{
    (void)worker;
    const int count = call->in[0].cols;
    for (int row = first; row < end; row++) {
        const iso_sampling sampling = ((const iso_sampling *)call->in[1].data)[row];
        int32_t *id = (int32_t *)call->out[0].data + row;
        if ((*id = sampling.given) >= 0)
            continue;
        const float *logits = iso_row(&call->in[0], row), most = largest(logits, count);
        *id = sampling.sharpness == 0 ? first_likeliest(logits, count, most)
                                      : draw_token(logits, count, most, sampling);
    }
}

void iso_sample(const iso_call *call, const iso_cpu *cpu)
{
    iso_for_rows(call, cpu, &call->in[0], sample_band);
}
