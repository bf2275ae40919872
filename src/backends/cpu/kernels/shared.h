/* What the kernel files share. They are compiled once for each instruction set, and ISA() keeps the
 * copies' names apart. */
#ifndef ISO_CPU_SHARED_H
#define ISO_CPU_SHARED_H

#include "backends/cpu/kernels.h"
#include "fetch.h"
#include "vmath.h"

#if defined(__AVX512VNNI__)
#define ISA(name) name##_vnni
#elif defined(__AVX512F__)
#define ISA(name) name##_avx512
#else
#define ISA(name) name##_avx2
#endif

typedef void kernel(const iso_call *call, const iso_cpu *cpu);
typedef size_t scratch_rule(const iso_call *call, int threads);

kernel ISA(iso_emit), ISA(iso_gather), ISA(iso_map), ISA(iso_swiglu), ISA(iso_swiglu_grad),
    ISA(iso_column_sums);
kernel ISA(iso_pack_weight), ISA(iso_repack), ISA(iso_product), ISA(iso_product_dw);
kernel ISA(iso_rms_norm), ISA(iso_rms_norm_grad), ISA(iso_rope), ISA(iso_pack_heads), ISA(iso_cache_store);
kernel ISA(iso_attention), ISA(iso_attention_grad), ISA(iso_log_prob), ISA(iso_log_prob_grad),
    ISA(iso_sample);
kernel ISA(iso_gather_grad), ISA(iso_squares), ISA(iso_adamw);
scratch_rule ISA(iso_rms_norm_grad_scratch), ISA(iso_attention_scratch), ISA(iso_attention_grad_scratch),
    ISA(iso_log_prob_scratch);

/* ---- Tiles: a kernel computes up to 128 x 128 values in its worker's scratch, and hands them to the tail.
 * ---- */

typedef struct {
    int row, col, rows, cols;
} area;

/* Fills `tiles[0]`, or more, and passes the results on. */
typedef void tile_kernel(const iso_call *call, const iso_cpu *cpu, area at, iso_tile_values *tiles);

/* Covers rows x cols with areas. They are whole tiles where the call's packs need that, and otherwise may be
 * smaller so that every thread has some. `cost` is the values touched for each one made. */
void ISA(iso_for_areas)(const iso_call *call, const iso_cpu *cpu, int rows, int cols, size_t cost,
                        tile_kernel *run);

/* What this thread's next area reads and writes. */
extern _Thread_local fetch_list ISA(iso_wanted);

/* The tail. Spoils the tile. */
void ISA(iso_finish)(const iso_call *call, area at, iso_tile_values tile);

/* These two need zeros around the area, up to 128 rows and a whole strip. `key` is NULL, or the dither's. */
void ISA(iso_pack_rows)(const iso_view *pack, area at, iso_tile_values tile, const uint32_t *key);
void ISA(iso_pack_columns)(const iso_view *pack, area at, iso_tile_values tile, const uint32_t *key);
void ISA(iso_clear_around)(area at, int rows, iso_tile_values tile);

/* Reads an f32 view, or a row pack's values, with zeros up to the next whole vector. */
void ISA(iso_read_area)(const iso_view *view, area at, iso_tile_values tile);
void ISA(iso_write_area)(const iso_view *view, area at, iso_tile_values tile);

/* Runs `run` on the live rows of `view`, a few at a time. */
typedef void row_kernel(const iso_call *call, int first, int end, const iso_worker *worker);
void ISA(iso_for_rows)(const iso_call *call, const iso_cpu *cpu, const iso_view *view, row_kernel *run);

/* iso_row_dot */
float ISA(iso_dot)(const float *a, const float *b, int count, float start);

/* SwiGLU's tiles, for the products that it fuses with. The first leaves h in `gate`. The second takes dh in
 * tiles[0], and hands both gradients to the tail. */
void ISA(iso_swiglu_tile)(area at, iso_tile_values gate, iso_tile_values up);
void ISA(iso_finish_swiglu_grad)(const iso_call *call, const iso_view *gate_up, area at,
                                 iso_tile_values *tiles);

/* ---- Panels. ---- */

/* One block of one panel, as [word][lane]. */
typedef iso_word wide_block[ISO_BLOCK_WORDS * ISO_PANEL] __attribute__((aligned(64)));

/* Gives a block in which the words from `first` to `end`, both multiples of 16, are valid: in place, or in
 * `wide` if it is stored narrow. `panel` is a free index. */
const iso_word *ISA(iso_read_block)(const iso_panels *p, int panel, int block, int first, int end,
                                    wide_block wide);
void ISA(iso_write_block)(const iso_panels *p, int panel, int block, const wide_block wide);

void ISA(iso_export)(const iso_view *from, const iso_view *to);

/* ---- Small products of words, for attention and for f32 arithmetic. ---- */

typedef struct {
    const void *words;
    int row_step, word_step;
} broadcast;

/* c[i][j] = the sum over w < depth of a[i][w] * b[w][j], as floats, in order of w. `rows` is rounded up to 8
 * and `cols` to 16. Floats may instead continue the chains in `c`. */
typedef enum { EXACT_WORDS, FLOAT_WORDS, MORE_FLOAT_WORDS } word_kind;
void ISA(iso_multiply_words)(word_kind kind, broadcast a, int rows, const void *b, int b_step, int cols,
                             int depth, float *c, int c_step);

/* to[col][row] = from[row][col], in whole squares of 16. */
void ISA(iso_transpose)(const void *from, int from_step, int rows, int cols, void *to, int to_step);

/* The innermost tile of every product. */
V_INLINE void v_multiply_step(bool exact, int rows, int vecs, const iso_word *a, int a_step,
                              const iso_word *b, vec sums[MICRO_ROWS][MICRO_VECS])
{
    vec across[MICRO_VECS];
    UNROLL for (int j = 0; j < vecs; j++) across[j] = v_load(b + j * ISO_LANES);
    UNROLL for (int i = 0; i < rows; i++)
    {
        const vec down = v_set_int(a[i * a_step]);
        UNROLL for (int j = 0; j < vecs; j++) sums[i][j] =
            exact ? v_dot(sums[i][j], down, across[j]) : v_fma(down, across[j], sums[i][j]);
    }
}

#endif
