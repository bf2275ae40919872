/* Each kernel first finds one number for every row, and then makes the tiles. */
#include "shared.h"

static void find_inverses(const iso_call *call, int first, int end, const iso_worker *worker)
{
    (void)worker;
    const int width = call->in[0].cols;
    for (int row = first; row < end; row++) {
        const float *x = iso_row(&call->in[0], row);
        *iso_row(&call->out[1], row) =
            iso_inverse_rms(ISA(iso_dot)(x, x, width, ISO_ROW_FLOOR), width, call->attrs.scalar);
    }
}

static void normalize_area(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values *tiles)
{
    (void)cpu;
    const float *weight = iso_row(&call->in[1], 0) + at.col;
    for (int i = 0; i < at.rows; i++) {
        const float *x = iso_row(&call->in[0], at.row + i) + at.col;
        const vec inverse = v_set(*iso_row(&call->out[1], at.row + i));
        for (int j = 0; j < at.cols; j += ISO_LANES)
            v_store(&tiles[0][i][j], v_mul(v_mul(v_load_some(x + j, at.cols - j), inverse),
                                           v_load_some(weight + j, at.cols - j)));
    }
    ISA(iso_finish)(call, at, tiles[0]);
}

void ISA(iso_rms_norm)(const iso_call *call, const iso_cpu *cpu)
{
    ISA(iso_for_rows)(call, cpu, &call->in[0], find_inverses);
    ISA(iso_for_areas)(call, cpu, iso_live(&call->in[0]), call->in[0].cols, 1, normalize_area);
}

/* The scratch is each row's mean, and then two rows for each thread. */
static size_t padded(int count)
{
    return ISO_ROUND_UP(count, ISO_LANES);
}

size_t ISA(iso_rms_norm_grad_scratch)(const iso_call *call, int threads)
{
    return (padded(call->in[0].rows) + 2 * padded(call->in[0].cols) * threads) * sizeof(float);
}

static void find_means(const iso_call *call, int first, int end, const iso_worker *worker)
{
    const int width = call->in[0].cols;
    const float *weight = call->in[1].data;
    float *means = call->scratch,
          *normed = means + padded(call->in[0].rows) + 2 * padded(width) * worker->index;
    float *weighted = normed + padded(width);
    for (int row = first; row < end; row++) {
        const float *x = iso_row(&call->in[0], row), *dy = iso_row(&call->in[3], row);
        const vec inverse = v_set(*iso_row(&call->in[2], row));
        for (int j = 0; j < width; j += ISO_LANES) {
            v_store(normed + j, v_mul(v_load_some(x + j, width - j), inverse));
            v_store(weighted + j, v_mul(v_load_some(dy + j, width - j), v_load_some(weight + j, width - j)));
        }
        means[row] = ISA(iso_dot)(weighted, normed, width, 0) * (1 / (float)width);
    }
}

static void gradient_area(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values *tiles)
{
    (void)cpu;
    const float *weight = iso_row(&call->in[1], 0) + at.col, *means = call->scratch;
    for (int i = 0, row = at.row; i < at.rows; i++, row++) {
        const float *x = iso_row(&call->in[0], row) + at.col, *dy = iso_row(&call->in[3], row) + at.col;
        const vec inverse = v_set(*iso_row(&call->in[2], row)), mean = v_set(-means[row]);
        for (int j = 0; j < at.cols; j += ISO_LANES) {
            const vec normed = v_mul(v_load_some(x + j, at.cols - j), inverse),
                      slope = v_load_some(dy + j, at.cols - j);
            const vec weighted = v_mul(slope, v_load_some(weight + j, at.cols - j));
            v_store(&tiles[0][i][j], v_mul(v_fma(normed, mean, weighted), inverse));
            v_store(&tiles[1][i][j], slope);
            v_store(&tiles[2][i][j], normed);
        }
    }
    ISA(iso_clear_around)(at, ISO_BLOCK, tiles[1]);
    ISA(iso_clear_around)(at, ISO_BLOCK, tiles[2]);
    float *sums = iso_row(&call->out[1], at.row / ISO_BLOCK) + at.col;
    for (int j = 0; j < at.cols; j += ISO_LANES)
        v_store_some(sums + j, v_column_dot(&tiles[1][0][j], &tiles[2][0][j], ISO_TILE_STRIDE, 0),
                     at.cols - j);
    ISA(iso_finish)(call, at, tiles[0]);
}

void ISA(iso_rms_norm_grad)(const iso_call *call, const iso_cpu *cpu)
{
    ISA(iso_for_rows)(call, cpu, &call->in[0], find_means);
    ISA(iso_for_areas)(call, cpu, iso_live(&call->in[0]), call->in[0].cols, 2, gradient_area);
}
