/* What the kernel files share. */
#ifndef ISO_CPU_SHARED_H
#define ISO_CPU_SHARED_H

#include "backends/cpu/kernels.h"
#include "fetch.h"
#include "names.h"
#include "vmath.h"

typedef void kernel(const iso_call *call, const iso_cpu *cpu);
typedef size_t scratch_rule(const iso_call *call, int threads);

kernel iso_emit, iso_gather, iso_map, iso_swiglu, iso_swiglu_grad, iso_column_sums;
kernel iso_pack_weight, iso_repack, iso_product, iso_product_dw;
kernel iso_rms_norm, iso_rms_norm_grad, iso_rope, iso_pack_heads, iso_cache_store;
kernel iso_attention, iso_attention_grad, iso_log_prob, iso_log_prob_grad;
kernel iso_shape_rows, iso_penalize_rows, iso_list_alternatives;
kernel iso_evaluate_areas, iso_remap_examples, iso_reduce, iso_multiply_stacks;
kernel iso_attention_stage;
kernel iso_gather_grad, iso_sum_shards, iso_squares, iso_update;
scratch_rule iso_pack_weight_scratch;
kernel iso_convolve_bands, iso_convolve_dw;
scratch_rule iso_rms_norm_grad_scratch, iso_attention_scratch, iso_attention_grad_scratch,
    iso_log_prob_scratch, iso_sampling_scratch, iso_convolve_scratch;

/* ---- Tiles: a kernel computes up to 128 x 128 values in its worker's scratch, and hands them to the tail.
 * ---- */

typedef struct {
    int row, col, rows, cols;
} area;

/* Fills `tiles[0]`, or more, and passes the results on. */
typedef void tile_kernel(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values *tiles);

typedef struct {
    tile_kernel *run;
    size_t depth;                   /* a product's terms in each sum; otherwise 0 */
    bool reads_two;                 /* whole matrices, which counts as twice the work */
    bool looks_up;                  /* its first inputs do not lie over the areas, as a product's do not */
    bool needs_rows, needs_columns; /* of a whole tile, even if no pack does */
} area_kernel;

/* Covers rows x cols with areas. They are whole tiles where the kernel or the call's packs need that, and
 * otherwise may be smaller so that every thread has some. */
void iso_for_areas(const iso_call *call, const iso_cpu *cpu, int rows, int cols, area_kernel how);

/* What this thread's next area reads and writes. As with errno, a function lets the compiler find it once
 * for a whole loop, which in a shared library it does not do for a thread's variable. */
__attribute__((const, noinline)) fetch_list *iso_wanted_list(void);
#define iso_wanted (*iso_wanted_list())

/* The tail. Spoils the tile. */
void iso_finish(const iso_call *call, area at, iso_tile_values tile);

typedef struct noise noise; /* an area's dither */

/* These two need zeros around the area, up to 128 rows and a whole strip. `n` may be NULL. */
void iso_pack_rows(const iso_view *pack, area at, iso_tile_values tile, const noise *n);
void iso_pack_columns(const iso_view *pack, area at, iso_tile_values tile, const noise *n);
void iso_clear_around(area at, int rows, iso_tile_values tile);

/* Reads an f32 view, or a row pack's values, with zeros up to the next whole vector. */
void iso_read_area(const iso_view *view, area at, iso_tile_values tile);
void iso_write_area(const iso_view *view, area at, iso_tile_values tile);

/* Runs `run` on the live rows of `view`, a few at a time. */
typedef void row_kernel(const iso_call *call, int first, int end, const iso_worker *worker);
void iso_for_rows(const iso_call *call, const iso_cpu *cpu, const iso_view *view, row_kernel *run);

/* iso_row_dot */
float iso_dot(const float *a, const float *b, int count, float start);

/* SwiGLU's tiles, for the products that it fuses with. The first leaves h in `gate`. The second takes dh in
 * tiles[0], and hands both gradients to the tail. */
void iso_swiglu_tile(area at, iso_tile_values gate, iso_tile_values up);
void iso_finish_swiglu_grad(const iso_call *call, const iso_view *gate_up, area at, iso_tile_values *tiles);

/* ---- Panels. ---- */

/* One block of one panel, as [word][lane]. */
typedef iso_word wide_block[ISO_BLOCK_WORDS * ISO_PANEL] __attribute__((aligned(64)));

/* Gives a block in which the words from `first` to `end`, both multiples of 16, are valid: in place, or in
 * `wide` if it is stored narrow. `panel` is a free index. */
const iso_word *iso_read_block(const iso_panels *p, int panel, int block, int first, int end,
                               wide_block wide);
void iso_write_block(const iso_panels *p, int panel, int block, const wide_block wide);

/* The exact products of one row's block with the 32 rows of a narrow block, as integers. */
void iso_multiply_narrow(const iso_panels *p, int panel, int block, const iso_word *row, vec parts[2]);

/* An area of a product, as iso_join_blocks would make it, from a helper's answer. */
void iso_read_joined(const iso_share *share, const iso_view *weight, area at, iso_tile_values tile);
bool iso_spot_check(const iso_call *call, const iso_cpu *cpu, uint32_t turn);

void iso_export(const iso_view *from, const iso_view *to);

/* ---- Small products of words, for attention and for f32 arithmetic. ---- */

typedef struct {
    const void *words;
    int row_step, word_step;
} broadcast;

/* c[i][j] = the sum over w < depth of a[i][w] * b[w][j], as floats, in order of w. `rows` is rounded up to 8
 * and `cols` to 16. Floats may instead continue the chains in `c`. */
typedef enum { EXACT_WORDS, FLOAT_WORDS, MORE_FLOAT_WORDS } word_kind;
void iso_multiply_words(word_kind kind, broadcast a, int rows, const void *b, int b_step, int cols, int depth,
                        float *c, int c_step);

/* to[col][row] = from[row][col], in whole squares of 16. */
void iso_transpose(const void *from, int from_step, int rows, int cols, void *to, int to_step);

/* The innermost tile of every product. */
V_INLINE void v_multiply_step(bool exact, int rows, int vecs, const iso_word *a, int a_step,
                              const iso_word *b, vec sums[MICRO_ROWS][MICRO_VECS])
{
    vec across[MICRO_VECS];
    UNROLLED (int j = 0; j < vecs; j++)
        across[j] = v_load(b + j * ISO_LANES);
    UNROLLED (int i = 0; i < rows; i++) {
        const vec down = v_set_int(a[i * a_step]);
        UNROLLED (int j = 0; j < vecs; j++)
            sums[i][j] = exact ? v_dot(sums[i][j], down, across[j]) : v_fma(down, across[j], sums[i][j]);
    }
}

#endif
