/* The kernels that sweep a whole parameter: an embedding's gradient, the sum of ranks' shards, the gradient
 * norm and AdamW. */
#include "shared.h"

static void gather_grad_area(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values *tiles)
{
    (void)cpu;
    const iso_view *dy = &call->in[0];
    const iso_axis *axis = dy->axis;
    const int32_t *offsets = call->in[1].data, *rows = offsets + call->out[0].rows + 1;
    const int first_group = axis->tiles[0].group, last_group = axis->tiles[iso_live_tiles(axis) - 1].group;
    const bool suspends = axis->flags & ISO_SUSPENDS;
    for (int i = 0, id = at.row; i < at.rows; i++, id++)
        for (int j = 0, col = at.col; j < at.cols; j += ISO_LANES, col += ISO_LANES) {
            const int count = at.cols - j;
            vec total =
                axis->flags & ISO_ADDS ? v_load_some(iso_row(&call->out[0], id) + col, count) : v_zero();
            vec chain =
                axis->flags & ISO_RESUMES ? v_load_some(iso_row(&call->out[1], id) + col, count) : v_zero();
            int group = first_group;
            for (const int32_t *row = rows + offsets[id]; row < rows + offsets[id + 1]; row++) {
                if (axis->tiles[*row / ISO_BLOCK].group != group)
                    total = v_add(total, chain), chain = v_zero(),
                    group = axis->tiles[*row / ISO_BLOCK].group;
                chain = v_add(chain, v_load_some(iso_row(dy, *row) + col, count));
            }
            if (!suspends || group != last_group)
                total = v_add(total, chain), chain = v_zero();
            v_store(&tiles[0][i][j], total);
            v_store(&tiles[1][i][j], chain);
        }
    if (!suspends || first_group != last_group)
        iso_write_area(&call->out[0], at, tiles[0]);
    if (suspends)
        iso_write_area(&call->out[1], at, tiles[1]);
}

void iso_gather_grad(const iso_call *call, const iso_cpu *cpu)
{
    if (iso_live(&call->in[0]))
        iso_for_areas(call, cpu, call->out[0].rows, call->out[0].cols, (area_kernel){gather_grad_area});
}

static size_t value_count(const iso_call *call)
{
    const iso_view *swept = &call->in[call->kind == ISO_OP_ADD_SHARDS];
    return (size_t)swept->rows * swept->cols;
}

static int chunk_length(const iso_call *call, int chunk)
{
    return (int)ISO_MIN(ISO_SQUARES_CHUNK, value_count(call) - (size_t)chunk * ISO_SQUARES_CHUNK);
}

static void for_chunks(const iso_call *call, const iso_cpu *cpu, iso_task *task)
{
    iso_pool_run(cpu->pool, (int)ISO_CEIL_DIV(value_count(call), ISO_SQUARES_CHUNK), value_count(call), task,
                 call);
}

/* Two shards at a time, so that a pair of ranks writes the total once. */
static void add_shard_chunk(const void *context, int task, const iso_worker *worker)
{
    (void)worker;
    const iso_call *call = context;
    const iso_shard_sum sum = *(const iso_shard_sum *)call->in[2].data;
    const size_t start = (size_t)task * ISO_SQUARES_CHUNK;
    const int length = chunk_length(call, task);
    float *total = (float *)call->out[0].data + start;
    for (int rank = 0; rank < sum.count; rank += 2) {
        const float *first = iso_shard_of(call, rank) + start;
        const float *second = rank + 1 < sum.count ? iso_shard_of(call, rank + 1) + start : NULL;
        for (int at = 0; at < length; at += ISO_LANES) {
            const int left = length - at;
            const vec so_far = rank || sum.adds ? v_load_some(total + at, left) : v_zero();
            const vec next = v_add(so_far, v_load_some(first + at, left));
            v_store_some(total + at, second ? v_add(next, v_load_some(second + at, left)) : next, left);
        }
    }
}

void iso_sum_shards(const iso_call *call, const iso_cpu *cpu)
{
    for_chunks(call, cpu, add_shard_chunk);
}

static void square_chunk(const void *context, int task, const iso_worker *worker)
{
    (void)worker;
    const iso_call *call = context;
    const float *x = (const float *)call->in[0].data + (size_t)task * ISO_SQUARES_CHUNK;
    iso_row(&call->out[0], 0)[call->attrs.offset + task] =
        iso_dot(x, x, chunk_length(call, task), ISO_ROW_FLOOR);
}

void iso_squares(const iso_call *call, const iso_cpu *cpu)
{
    for_chunks(call, cpu, square_chunk);
}

V_INLINE vec load_moment(iso_view moments, size_t at, int count)
{
    return moments.type == ISO_F32 ? v_load_some((float *)moments.data + at, count)
                                   : v_load_as(ISO_BF16, (uint16_t *)moments.data + at, count);
}

V_INLINE void store_moment(iso_view moments, size_t at, int count, vec value, uint32_t key, bool second)
{
    if (moments.type == ISO_F32) {
        v_store_some((float *)moments.data + at, value, count);
        return;
    }
    const vec hash = v_hash(v_count_from(key + (uint32_t)at));
    const vec rounded = v_shift_right(
        v_add_int(value, second ? v_shift_right(hash, 16) : v_and(hash, v_set_int(0xffff))), 16);
    uint16_t halves[2 * ISO_LANES];
    v_store(halves, v_narrow(rounded, rounded));
    if (count >= ISO_LANES)
        memcpy((uint16_t *)moments.data + at, halves, ISO_LANES * sizeof *halves);
    else
        memcpy((uint16_t *)moments.data + at, halves, count * sizeof *halves);
}

static void update_chunk(const void *context, int task, const iso_worker *worker)
{
    (void)worker;
    const iso_call *call = context;
    const iso_adamw h = *(const iso_adamw *)call->in[2].data;
    const iso_view first = call->out[1], second = call->out[2];
    const uint32_t key = iso_site_key(h.key, call->attrs.site) + call->attrs.offset;
    const vec factor = v_set(iso_row(&call->in[1], 0)[1]), decay = v_set(call->attrs.decays ? h.decay : 1);
    const float *gradients = call->in[0].data;
    float *weights = call->out[0].data;
    size_t at = (size_t)task * ISO_SQUARES_CHUNK;
    for (int left = chunk_length(call, task); left > 0; left -= ISO_LANES, at += ISO_LANES) {
        fetch_lines(gradients + at + AHEAD / 2, ISO_LANES, false);
        fetch_lines(weights + at + AHEAD / 2, ISO_LANES, true);
        fetch_lines((char *)first.data + (at + AHEAD / 2) * iso_value_bytes(first.type), ISO_LANES, true);
        const vec gradient = v_mul(v_load_some(gradients + at, left), factor);
        const vec m = v_fma(v_set(h.beta1), load_moment(first, at, left), v_mul(v_set(h.rest1), gradient));
        vec direction = m;
        if (second.type) {
            const vec v = v_fma(v_set(h.beta2), load_moment(second, at, left),
                                v_mul(v_mul(v_set(h.rest2), gradient), gradient));
            direction = v_div(m, v_fma(v_sqrt(v), v_set(h.unbias), v_set(h.epsilon)));
            fetch_lines((char *)second.data + (at + AHEAD / 2) * iso_value_bytes(second.type), ISO_LANES,
                        true);
            store_moment(second, at, left, v, key, true);
        }
        v_store_some(weights + at,
                     v_fma(v_set(-h.step_size), direction, v_mul(v_load_some(weights + at, left), decay)),
                     left);
        store_moment(first, at, left, m, key, false);
    }
}

void iso_update(const iso_call *call, const iso_cpu *cpu)
{
    if (!isnan(iso_row(&call->in[1], 0)[1]))
        for_chunks(call, cpu, update_chunk);
}
