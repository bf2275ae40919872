/* iso_remap_value, a vector of each unit at a time. */
#include "ops/remap.h"
#include "shared.h"

enum { TASK_VALUES = 1 << 13 };

/* Some units of one example. The pointers are to the example's first values. */
typedef struct {
    const int32_t *table, *chosen;
    const float *x;
    float *y;
    int32_t *choices;
    int width, run, first, end;
} stretch;

V_INLINE void add_singles(stretch s, int width)
{
    for (int unit = s.first; unit < s.end; unit++) {
        float sum = 0;
        for (const int32_t *from = s.table + unit * width; from < s.table + (unit + 1) * width; from++)
            sum += *from < 0 ? 0 : s.x[*from];
        s.y[unit] = sum;
    }
}

V_INLINE void add_vectors(stretch s, int width, bool chooses)
{
    for (int i = 0; i < s.run; i += ISO_LANES)
        for (int unit = s.first; unit < s.end; unit++) {
            vec sum = v_zero();
            for (int n = 0; n < width; n++) {
                const int from = s.table[unit * width + n];
                if (from < 0)
                    continue;
                vec x = v_load_some(s.x + from * s.run + i, s.run - i);
                if (chooses)
                    x = v_if_less(v_zero(),
                                  v_xor(v_load_some(s.chosen + from * s.run + i, s.run - i), v_set_int(unit)),
                                  v_zero(), x);
                sum = v_add(sum, x);
            }
            v_store_some(s.y + unit * s.run + i, sum, s.run - i);
        }
}

/* One vector of a unit. Unless it `minds_nans`, it fails if it may have met one. */
V_INLINE bool choose_vector(const stretch *s, int unit, int i, bool minds_nans)
{
    const int32_t *from = s->table + unit * s->width, *end = from + s->width;
    while (from < end && *from < 0)
        from++;
    vec most = from < end ? v_load_some(s->x + *from * s->run + i, s->run - i) : v_zero(), sum = most;
    vec choice = v_set_int(from < end ? *from++ : -1);
    for (; from < end; from++) {
        if (*from < 0)
            continue;
        const vec x = v_load_some(s->x + *from * s->run + i, s->run - i);
        const vec wins =
            minds_nans ? v_or(v_less(most, x), v_xor(v_equal(x, x), v_set_int(~0u))) : v_less(most, x);
        most = minds_nans ? v_select(wins, x, most) : v_max(x, most);
        choice = v_select(wins, v_set_int(*from), choice), sum = v_add(sum, x);
    }
    v_store_some(s->y + unit * s->run + i, most, s->run - i);
    v_store_some(s->choices + unit * s->run + i, choice, s->run - i);
    return minds_nans || v_signs(v_equal(sum, sum)) == 0xffff;
}

static void choose_largest(stretch s)
{
    for (int i = 0; i < s.run; i += ISO_LANES)
        for (int unit = s.first; unit < s.end; unit++)
            if (!choose_vector(&s, unit, i, false))
                choose_vector(&s, unit, i, true);
}

static int task_units(const iso_call *call)
{
    return ISO_CEIL_DIV(TASK_VALUES, call->attrs.run);
}

static void remap_units(const void *context, int task, const iso_worker *worker)
{
    (void)worker;
    const iso_call *call = context;
    const int units = call->in[1].rows, run = call->attrs.run;
    const int end = (int)ISO_MIN((int64_t)(task + 1) * task_units(call), iso_remapped_units(call));
    for (int at = task * task_units(call); at < end; at = (at / units + 1) * units) {
        const int example = at / units, from = example * call->attrs.units * run, to = example * units * run;
        const stretch s = {call->in[1].data,
                           call->in[2].type ? (const int32_t *)call->in[2].data + from : NULL,
                           (const float *)call->in[0].data + from,
                           (float *)call->out[0].data + to,
                           call->attrs.largest ? (int32_t *)call->out[1].data + to : NULL,
                           call->in[1].cols,
                           run,
                           at % units,
                           ISO_MIN(units, end - example * units)};
        if (s.choices)
            choose_largest(s);
        else if (s.chosen && s.width == 1)
            add_vectors(s, 1, true);
        else if (s.chosen)
            add_vectors(s, s.width, true);
        else if (run == 1 && s.width == 1)
            add_singles(s, 1);
        else if (run == 1)
            add_singles(s, s.width);
        else if (s.width == 1)
            add_vectors(s, 1, false);
        else
            add_vectors(s, s.width, false);
    }
}

/* Up to 128 x 128 values of one matrix. Adding 0 is what a sum of one value does. */
static void turn_tile(const void *context, int task, const iso_worker *worker)
{
    const iso_call *call = context;
    const int rows = call->attrs.turned[0], cols = call->attrs.turned[1];
    const int down = ISO_CEIL_DIV(rows, ISO_BLOCK), across = ISO_CEIL_DIV(cols, ISO_BLOCK);
    const int top = task / across % down * ISO_BLOCK, left = task % across * ISO_BLOCK;
    const int height = ISO_MIN(ISO_BLOCK, rows - top), width = ISO_MIN(ISO_BLOCK, cols - left);
    const int matrix = task / across / down * rows * cols;
    const float *x = (const float *)call->in[0].data + matrix + top * cols + left;
    float *y = (float *)call->out[0].data + matrix + left * rows + top;
    iso_tile_values *tiles = worker->scratch;
    for (int i = 0; i < height; i++)
        for (int j = 0; j < width; j += ISO_LANES)
            v_store(&tiles[0][i][j], v_add(v_load_some(x + i * cols + j, width - j), v_zero()));
    iso_transpose(tiles[0], ISO_TILE_STRIDE, height, width, tiles[1], ISO_TILE_STRIDE);
    for (int j = 0; j < width; j++)
        for (int i = 0; i < height; i += ISO_LANES)
            v_store_some(y + j * rows + i, v_load(&tiles[1][j][i]), height - i);
}

/* A unit's last vector may spill into the next, which comes later. */
static void move_area(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values *tiles)
{
    (void)cpu;
    const int run = call->attrs.run, units = call->in[1].rows;
    for (int i = 0; i < at.rows; i++) {
        const int first = (at.row + i) * iso_result(call)->cols + at.col;
        int example = first / run / units, unit = first / run % units;
        for (int col = 0, into = first % run, count; col < at.cols; col += count, into = 0) {
            const int source = ((const int32_t *)call->in[1].data)[unit];
            const float *from = (const float *)call->in[0].data +
                                (example * call->attrs.units + ISO_MAX(source, 0)) * run + into;
            count = ISO_MIN(run - into, at.cols - col);
            for (int j = 0; j < count; j += ISO_LANES)
                v_store(&tiles[0][i][col + j],
                        source < 0 ? v_zero() : v_add(v_load_some(from + j, count - j), v_zero()));
            if (++unit == units)
                unit = 0, example++;
        }
    }
    iso_finish(call, at, tiles[0]);
}

void iso_remap_examples(const iso_call *call, const iso_cpu *cpu)
{
    if (iso_has_tail(call)) {
        iso_for_areas(call, cpu, iso_live(iso_result(call)), iso_result(call)->cols,
                      (area_kernel){move_area, .looks_up = true});
        return;
    }
    const int units = iso_remapped_units(call), rows = call->attrs.turned[0], cols = call->attrs.turned[1];
    if (ISO_MIN(rows, cols) >= ISO_LANES / 2) {
        const int tiles = ISO_CEIL_DIV(rows, ISO_BLOCK) * ISO_CEIL_DIV(cols, ISO_BLOCK);
        iso_pool_run(cpu->pool, units / (rows * cols) * tiles, units, turn_tile, call);
        return;
    }
    iso_pool_run(cpu->pool, ISO_CEIL_DIV(units, task_units(call)),
                 (size_t)units * call->attrs.run * call->in[1].cols, remap_units, call);
}
