/* Packing weights, and making column packs from row packs. */
#include "x8.h"

enum { SMALL_WEIGHT_BYTES = 1 << 19 };

/* The scales of sixteen rows of a weight. */
V_INLINE vec row_scales(iso_type type, const char *const *rows, int cols)
{
    vec squares = v_zero(), lanes[ISO_LANES];
    for (int block = 0; block < cols; block += ISO_BLOCK) {
        UNROLLED (int i = 0; i < ISO_LANES; i++)
            lanes[i] = v_set(ISO_ROW_FLOOR);
        for (int j = block; j < ISO_MIN(cols, block + ISO_BLOCK); j += ISO_LANES)
            UNROLLED (int i = 0; i < ISO_LANES; i++) {
                const vec x = v_load_as(type, rows[i] + j * iso_value_bytes(type), cols - j);
                lanes[i] = v_fma(x, x, lanes[i]);
            }
        squares = v_max_abs(v_sums(lanes), squares);
    }
    return v_norm_scale(squares);
}

/* Rows past the weight's end repeat the last, and pack as zeros. */
V_INLINE void pack_weight_rows(iso_type type, const iso_view *w, const iso_panels *pack, int first)
{
    const size_t unit = iso_value_bytes(type), step = w->cols * unit;
    const char *rows[ISO_PANEL];
    for (int i = 0; i < ISO_PANEL; i++)
        rows[i] = (const char *)w->data + ISO_MIN(first + i, w->rows - 1) * step;
    /* A small weight stays in the caches of the threads that update it, and the next rows may be another's.
     */
    const char *ahead = w->rows * step <= SMALL_WEIGHT_BYTES ? rows[0] : rows[ISO_PANEL - 1] + step;
    float inverses[ISO_PANEL];
    vec usable[2];
    for (int half = 0, i = 0; half < 2; half++, i += ISO_LANES) {
        const vec scales = row_scales(type, rows + i, w->cols);
        usable[half] = v_if_first(w->rows - first - i, v_usable(scales), v_zero());
        v_store(pack->scales + first + i, scales);
        v_store(inverses + i, v_inverse(scales));
    }
    for (int block = 0; block < (int)pack->blocks; block++) {
        wide_block wide;
        for (int square = 0; square < iso_block_words(pack, block) / 8; square++) {
            const int word = square / 2 * ISO_LANES, lane = square % 2 * ISO_LANES,
                      j = block * ISO_BLOCK + 2 * word;
            const int left = w->cols - j;
            vec lanes[ISO_LANES];
            UNROLLED (int i = 0; i < ISO_LANES; i++, ahead += 2 * ISO_LANES * unit) {
                const vec a = v_load_as(type, rows[lane + i] + j * unit, left),
                          inverse = v_set(inverses[lane + i]);
                const vec b = v_load_as(type, rows[lane + i] + (j + ISO_LANES) * unit, left - ISO_LANES);
                lanes[i] = v_narrow(v_round(a, inverse), v_round(b, inverse));
                __builtin_prefetch(ahead, 0, 2);
                __builtin_prefetch(ahead + ISO_LANES * unit, 0, 2);
            }
            v_transpose(lanes);
            UNROLLED (int i = 0; i < ISO_LANES; i++)
                v_store(wide + (word + i) * ISO_PANEL + lane,
                        v_and(v_half_integers(lanes[i]), usable[square % 2]));
        }
        iso_write_block(pack, first, block, wide);
    }
}

static void pack_weight_panel(const void *context, int task, const iso_worker *worker)
{
    (void)worker;
    const iso_call *call = context;
    const iso_panels pack = iso_panels_of(&call->out[0]);
    if (call->in[0].type == ISO_F32)
        pack_weight_rows(ISO_F32, &call->in[0], &pack, task * ISO_PANEL);
    else
        pack_weight_rows(call->in[0].type == ISO_F16 ? ISO_F16 : ISO_BF16, &call->in[0], &pack,
                         task * ISO_PANEL);
}

void iso_pack_weight(const iso_call *call, const iso_cpu *cpu)
{
    const iso_view *w = &call->in[0];
    iso_pool_run(cpu->pool, ISO_CEIL_DIV(w->rows, ISO_PANEL), (size_t)w->rows * w->cols,
                 call->out[0].x8 ? iso_pack_x8_panel : pack_weight_panel, call);
}

V_INLINE vec weight_values(const iso_word *row, int half, float scale)
{
    return v_mul(v_from_int(v_load_int16(row + half * ISO_LANES / 2)), v_set(scale));
}

/* 32 columns of a weight. Their own panel first holds them row by row, and is then rewritten in place. */
static void repack_weight_panel(const void *context, int task, const iso_worker *worker)
{
    const iso_call *call = context;
    const iso_panels from = iso_panels_of(&call->in[0]), to = iso_panels_of(&call->out[0]);
    const int rows = (int)from.breadth;
    iso_word *panel = iso_panel_block(&to, task * ISO_PANEL, 0);
    const int block = task * ISO_PANEL / ISO_BLOCK, word = task * ISO_LANES % ISO_BLOCK_WORDS;
    wide_block wide = {0};
    float(*tile)[ISO_PANEL] = worker->scratch;
    vec squares[2] = {v_zero(), v_zero()}, inverse[2], usable[2];
    for (int first = 0; first < rows; first += ISO_BLOCK) {
        const int count = ISO_MIN(ISO_BLOCK, rows - first);
        for (int row = first; row < first + count; row += ISO_PANEL) {
            const iso_word *ahead = iso_panel_block(&from, row + ISO_BLOCK, block);
            __builtin_prefetch(ahead, 0, 2);
            for (int line = 1; line <= 2 * ISO_NARROW_BITS; line++)
                __builtin_prefetch(ahead + word * 2 * ISO_NARROW_BITS + line * ISO_LANES, 0, 2);
            const iso_word *words =
                iso_read_block(&from, row, block, word, word + ISO_LANES, wide) + word * ISO_PANEL;
            iso_transpose(words, ISO_PANEL, ISO_LANES, ISO_PANEL, panel + row * ISO_LANES, ISO_LANES);
        }
        UNROLLED (int half = 0; half < 2; half++) {
            for (int i = 0; i < ISO_BLOCK; i++)
                v_store(&tile[i][half * ISO_LANES], i < count ? weight_values(panel + (first + i) * ISO_LANES,
                                                                              half, from.scales[first + i])
                                                              : v_zero());
            const float *column = &tile[0][half * ISO_LANES];
            squares[half] =
                v_max_abs(v_column_dot(column, column, ISO_PANEL, ISO_COLUMN_FLOOR), squares[half]);
        }
    }
    UNROLLED (int half = 0; half < 2; half++) {
        const vec scales = v_norm_scale(squares[half]);
        v_store(to.scales + task * ISO_PANEL + half * ISO_LANES, scales);
        inverse[half] = v_inverse(scales), usable[half] = v_usable(scales);
    }
    for (int row = 0; row < rows; row += 2, panel += ISO_PANEL) {
        vec pairs[2];
        UNROLLED (int half = 0; half < 2; half++)
            pairs[half] =
                v_pair(v_round(weight_values(panel, half, from.scales[row]), inverse[half]),
                       v_round(weight_values(panel + ISO_LANES, half, from.scales[row + 1]), inverse[half]));
        UNROLLED (int half = 0; half < 2; half++)
            v_store(panel + half * ISO_LANES, v_and(v_half_integers(pairs[half]), usable[half]));
    }
    memset(panel, 0, (to.depth - rows / 2) * ISO_PANEL * sizeof *panel);
}

static void repack_area(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values *tiles)
{
    (void)cpu;
    const bool x8 = call->in[0].x8;
    (x8 ? iso_read_x8_area : iso_read_area)(&call->in[0], at, tiles[0]);
    iso_clear_around(at, ISO_BLOCK, tiles[0]);
    (x8 ? iso_pack_x8_columns : iso_pack_columns)(&call->out[0], at, tiles[0], NULL);
}

void iso_repack(const iso_call *call, const iso_cpu *cpu)
{
    const iso_view *x = &call->in[0];
    if (x->type == ISO_ROW_PACK)
        iso_for_areas(call, cpu, iso_live(x), x->cols,
                      (area_kernel){repack_area, .needs_rows = true, .needs_columns = true});
    else if (x->x8)
        iso_pool_run(cpu->pool, ISO_CEIL_DIV(x->cols, ISO_TURN), (size_t)x->rows * x->cols,
                     iso_repack_x8_turn, call);
    else
        iso_pool_run(cpu->pool, ISO_CEIL_DIV(x->cols, ISO_PANEL), (size_t)x->rows * x->cols,
                     repack_weight_panel, call);
}
