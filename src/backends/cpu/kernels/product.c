/* The three products of a linear layer, a tile at a time, with what follows them. */
#include "exact.h"
#include "ops/matmul.h"

/* Reads a block of an f32 operand whose summed index runs along its rows, or else down its columns. */
static void read_block(const iso_view *view, bool along, int first, int count, int k, int depth,
                       iso_tile_values tile)
{
    iso_read_area(view, along ? (area){first, k, count, depth} : (area){k, first, depth, count}, tile);
}

/* As iso_join_blocks, in either arithmetic. Uses the last two tiles. */
static void join(const iso_call *call, const iso_cpu *cpu, area at, int first, int end, bool fresh,
                 iso_tile_values c, iso_tile_values *tiles)
{
    const iso_view *a = &call->in[0], *b = &call->in[1];
    if (a->type != ISO_F32) {
        iso_join_blocks(cpu, a, b, at, first, end, fresh, c);
        return;
    }
    const bool a_along = call->kind != ISO_OP_PRODUCT_DW;
    const bool b_along = call->kind == ISO_OP_PRODUCT || call->kind == ISO_OP_PRODUCT_SWIGLU;
    for (int n = first; n < end; n++) {
        const int k = n * ISO_BLOCK, depth = ISO_MIN(ISO_BLOCK, (a_along ? a->cols : iso_live(a)) - k);
        read_block(b, b_along, at.col, at.cols, k, depth, tiles[b_along ? 2 : 3]);
        if (b_along)
            iso_transpose(tiles[2], ISO_TILE_STRIDE, at.cols, depth, tiles[3], ISO_TILE_STRIDE);
        read_block(a, a_along, at.row, at.rows, k, depth, tiles[2]);
        const broadcast down = {tiles[2], a_along ? ISO_TILE_STRIDE : 1, a_along ? 1 : ISO_TILE_STRIDE};
        iso_multiply_words(fresh && n == first ? FLOAT_WORDS : MORE_FLOAT_WORDS, down, at.rows, tiles[3],
                           ISO_TILE_STRIDE, at.cols, depth, c[0], ISO_TILE_STRIDE);
    }
}

static void multiply_weight(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values c,
                            iso_tile_values *tiles)
{
    if (cpu->share && cpu->share->joined && cpu->share->weight == call->in[1].data)
        iso_read_joined(cpu->share, &call->in[1], at, c);
    else
        join(call, cpu, at, 0, ISO_CEIL_DIV(call->in[0].cols, ISO_BLOCK), true, c, tiles);
    if (call->kind != ISO_OP_PRODUCT || !call->in[2].type)
        return;
    const float *bias = iso_row(&call->in[2], 0) + at.col;
    for (int i = 0; i < at.rows; i++)
        for (int j = 0; j < at.cols; j += ISO_LANES)
            v_store(&c[i][j], v_add(v_load(&c[i][j]), v_load_some(bias + j, at.cols - j)));
}

/* A twin has packs, so the last two tiles are free. */
static void multiply_with_twin(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values c,
                               iso_tile_values *tiles)
{
    multiply_weight(call, cpu, at, c, tiles);
    if (!iso_has_twin(call))
        return;
    const iso_call twin = {call->kind, .in = {call->in[ISO_TWIN_ROWS], call->in[ISO_TWIN_WEIGHT]}};
    multiply_weight(&twin, cpu, at, tiles[2], tiles);
    for (int i = 0; i < at.rows; i++)
        for (int j = 0; j < at.cols; j += ISO_LANES)
            v_store(&c[i][j], v_add(v_load(&c[i][j]), v_load(&tiles[2][i][j])));
}

static void swiglu_area(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values *tiles)
{
    const iso_view *kept = &call->out[1];
    for (int part = 0; part < 2; part++) {
        const area half = {at.row, at.col + part * call->in[1].rows / 2, at.rows,
                           kept->type ? ISO_BLOCK : at.cols};
        multiply_with_twin(call, cpu, half, tiles[part], tiles);
        if (kept->type)
            iso_pack_rows(kept, half, tiles[part], NULL);
    }
    iso_swiglu_tile(at, tiles[0], tiles[1]);
    iso_finish(call, at, tiles[0]);
}

static void product_area(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values *tiles)
{
    multiply_with_twin(call, cpu, at, tiles[0], tiles);
    if (call->kind == ISO_OP_DX_SWIGLU_GRAD)
        iso_finish_swiglu_grad(call, &call->in[2], at, tiles);
    else
        iso_finish(call, at, tiles[0]);
}

void iso_product(const iso_call *call, const iso_cpu *cpu)
{
    const int cols = call->kind == ISO_OP_DX_SWIGLU_GRAD ? call->in[1].cols : iso_result(call)->cols;
    iso_for_areas(
        call, cpu, iso_live(&call->in[0]), cols,
        (area_kernel){call->kind == ISO_OP_PRODUCT_SWIGLU ? swiglu_area : product_area, call->in[0].cols});
}

/* tiles[0] holds the chains of the present group, and tiles[1] the total. */
static void gradient_area(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values *tiles)
{
    const iso_axis *axis = call->in[0].axis;
    const int count = iso_live_tiles(axis);
    bool resumes = axis->flags & ISO_RESUMES, has_total = false;
    if (resumes)
        iso_read_area(&call->out[1], at, tiles[0]);
    for (int first = 0, end = 0; first < count; first = end, resumes = false) {
        while (++end < count && !iso_ends_group(axis, end - 1))
            continue;
        join(call, cpu, at, first, end, !resumes, tiles[0], tiles);
        if (!iso_ends_group(axis, end - 1)) {
            iso_write_area(&call->out[1], at, tiles[0]);
            break;
        }
        if (!has_total && axis->flags & ISO_ADDS) {
            iso_read_area(&call->out[0], at, tiles[1]);
            has_total = true;
        }
        for (int i = 0; i < at.rows; i++)
            for (int j = 0; j < at.cols; j += ISO_LANES)
                v_store(&tiles[1][i][j],
                        v_add(has_total ? v_load(&tiles[1][i][j]) : v_zero(), v_load(&tiles[0][i][j])));
        has_total = true;
    }
    if (has_total)
        iso_write_area(&call->out[0], at, tiles[1]);
}

void iso_product_dw(const iso_call *call, const iso_cpu *cpu)
{
    if (iso_live(&call->in[0]))
        iso_for_areas(call, cpu, call->out[0].rows, call->out[0].cols,
                      (area_kernel){gradient_area, iso_live(&call->in[0])});
}

static int tiles_in(const iso_matmul_shape *s)
{
    return ISO_CEIL_DIV(s->rows, ISO_BLOCK) * ISO_CEIL_DIV(s->cols, ISO_BLOCK);
}

static iso_view matrix_of(const iso_call *call, int operand, int index, bool summed_along_rows)
{
    const iso_matmul_shape *s = &call->attrs.matmul;
    const int breadth = operand ? s->cols : s->rows;
    return (iso_view){iso_matmul_operand(call, operand, index), NULL, ISO_F32,
                      summed_along_rows ? breadth : s->depth, summed_along_rows ? s->depth : breadth};
}

static void multiply_stack_tile(const void *context, int task, const iso_worker *worker)
{
    const iso_call *call = context;
    const iso_matmul_shape *s = &call->attrs.matmul;
    const int index = task / tiles_in(s), across = ISO_CEIL_DIV(s->cols, ISO_BLOCK);
    area at = {task % tiles_in(s) / across * ISO_BLOCK, task % across * ISO_BLOCK};
    at.rows = ISO_MIN(ISO_BLOCK, s->rows - at.row), at.cols = ISO_MIN(ISO_BLOCK, s->cols - at.col);
    const iso_call product = {s->form, .in = {matrix_of(call, 0, index, s->form != ISO_OP_PRODUCT_DW),
                                              matrix_of(call, 1, index, s->form == ISO_OP_PRODUCT)}};
    iso_tile_values *tiles = worker->scratch;
    join(&product, NULL, at, 0, ISO_CEIL_DIV(s->depth, ISO_BLOCK), true, tiles[0], tiles);
    at.row += index * s->rows;
    iso_write_area(&call->out[0], at, tiles[0]);
}

void iso_multiply_stacks(const iso_call *call, const iso_cpu *cpu)
{
    const iso_matmul_shape *s = &call->attrs.matmul;
    iso_pool_run(cpu->pool, iso_matmul_count(call) * tiles_in(s),
                 (size_t)iso_live(&call->out[0]) * s->cols * s->depth, multiply_stack_tile, call);
}
