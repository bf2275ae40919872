/* The kernels that make each tile from the same tile of their inputs. */
#include "shared.h"

static void cover_result(const iso_call *call, const iso_cpu *cpu, area_kernel how)
{
    iso_for_areas(call, cpu, iso_live(iso_result(call)), iso_result(call)->cols, how);
}

static void emit_area(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values *tiles)
{
    (void)cpu;
    iso_read_area(&call->in[0], at, tiles[0]);
    iso_finish(call, at, tiles[0]);
}

void iso_emit(const iso_call *call, const iso_cpu *cpu)
{
    cover_result(call, cpu, (area_kernel){emit_area});
}

static void gather_area(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values *tiles)
{
    (void)cpu;
    const iso_view *table = &call->in[0];
    const size_t unit = iso_value_bytes(table->type);
    for (int i = 0; i < at.rows; i++) {
        const int32_t id = ((const int32_t *)call->in[1].data)[at.row + i];
        const char *from = (const char *)table->data + ((size_t)ISO_MAX(id, 0) * table->cols + at.col) * unit;
        for (int j = 0; j < at.cols; j += ISO_LANES)
            v_store(&tiles[0][i][j],
                    id < 0 ? v_zero() : v_load_as(table->type, from + j * unit, at.cols - j));
    }
    iso_finish(call, at, tiles[0]);
}

void iso_gather(const iso_call *call, const iso_cpu *cpu)
{
    cover_result(call, cpu, (area_kernel){gather_area, .looks_up = true});
}

static void map_area(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values *tiles)
{
    (void)cpu;
    const iso_map_function function = call->attrs.function;
    iso_read_area(&call->in[0], at, tiles[0]);
    if (call->in[1].type)
        iso_read_area(&call->in[1], at, tiles[1]);
    for (int i = 0; i < at.rows; i++)
        for (int j = 0; j < at.cols; j += ISO_LANES) {
            const vec a = v_load(&tiles[0][i][j]),
                      b = call->in[1].type ? v_load(&tiles[1][i][j]) : v_set(call->attrs.scalar);
            v_store(&tiles[0][i][j], function == ISO_MAP_SILU        ? v_mul(a, v_sigmoid(a))
                                     : function == ISO_MAP_SILU_GRAD ? v_mul(b, v_silu_slope(a, v_sigmoid(a)))
                                                                     : v_mul(a, b));
        }
    iso_finish(call, at, tiles[0]);
}

void iso_map(const iso_call *call, const iso_cpu *cpu)
{
    cover_result(call, cpu, (area_kernel){map_area});
}

static void sum_area(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values *tiles)
{
    (void)cpu;
    iso_read_area(&call->in[0], at, tiles[0]);
    iso_clear_around(at, ISO_BLOCK, tiles[0]);
    float *sums = iso_row(&call->out[0], at.row / ISO_BLOCK) + at.col;
    for (int j = 0; j < at.cols; j += ISO_LANES)
        v_store_some(sums + j, v_column_dot(&tiles[0][0][j], NULL, ISO_TILE_STRIDE, 0), at.cols - j);
}

void iso_column_sums(const iso_call *call, const iso_cpu *cpu)
{
    iso_for_areas(call, cpu, iso_live(&call->in[0]), call->in[0].cols,
                  (area_kernel){sum_area, .needs_columns = true});
}

static area moved(area at, int cols)
{
    at.col += cols;
    return at;
}

void iso_swiglu_tile(area at, iso_tile_values gate, iso_tile_values up)
{
    for (int i = 0; i < at.rows; i++)
        for (int j = 0; j < at.cols; j += ISO_LANES) {
            const vec g = v_load(&gate[i][j]);
            v_store(&gate[i][j], v_mul(v_mul(g, v_sigmoid(g)), v_load(&up[i][j])));
        }
}

static void swiglu_area(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values *tiles)
{
    (void)cpu;
    iso_read_area(&call->in[0], at, tiles[0]);
    iso_read_area(&call->in[0], moved(at, call->in[0].cols / 2), tiles[1]);
    iso_swiglu_tile(at, tiles[0], tiles[1]);
    iso_finish(call, at, tiles[0]);
}

void iso_swiglu(const iso_call *call, const iso_cpu *cpu)
{
    cover_result(call, cpu, (area_kernel){swiglu_area});
}

void iso_finish_swiglu_grad(const iso_call *call, const iso_view *gate_up, area at, iso_tile_values *tiles)
{
    const int half = gate_up->cols / 2, width = call->in[1].cols;
    iso_read_area(gate_up, at, tiles[1]);
    iso_read_area(gate_up, moved(at, half), tiles[2]);
    for (int i = 0; i < at.rows; i++)
        for (int j = 0; j < at.cols; j += ISO_LANES) {
            const vec dy = v_load(&tiles[0][i][j]), gate = v_load(&tiles[1][i][j]), s = v_sigmoid(gate);
            v_store(&tiles[1][i][j], v_mul(v_mul(dy, v_load(&tiles[2][i][j])), v_silu_slope(gate, s)));
            v_store(&tiles[2][i][j], v_mul(dy, v_mul(gate, s)));
        }
    /* The last area also owns the padding. */
    const int filled = at.cols;
    at.cols = at.col + at.cols == width ? half - at.col : at.cols;
    for (int part = 0; part < 2; part++) {
        for (int i = 0; filled < at.cols && i < at.rows; i++)
            memset(&tiles[1 + part][i][filled], 0, (at.cols - filled) * sizeof(float));
        iso_finish(call, moved(at, part * half), tiles[1 + part]);
    }
}

static void swiglu_grad_area(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values *tiles)
{
    (void)cpu;
    iso_read_area(&call->in[1], at, tiles[0]);
    iso_finish_swiglu_grad(call, &call->in[0], at, tiles);
}

void iso_swiglu_grad(const iso_call *call, const iso_cpu *cpu)
{
    iso_for_areas(call, cpu, iso_live(&call->in[1]), call->in[1].cols,
                  (area_kernel){swiglu_grad_area, .reads_two = true});
}
