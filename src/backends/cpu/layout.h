/* How the CPU lays out packs, the same for every instruction set. The unit is the word: two int16 that are
 * neighbours along the summed index, or in f32 arithmetic one float. Summed indices are padded with zeros. */
#ifndef ISO_BACKENDS_CPU_LAYOUT_H
#define ISO_BACKENDS_CPU_LAYOUT_H

#include "graph/view.h"

typedef uint32_t __attribute__((may_alias)) iso_word;

enum {
    ISO_LANES = 16,
    ISO_PANEL = 2 * ISO_LANES,
    ISO_BLOCK_WORDS = ISO_BLOCK / 2,
    ISO_STRIP_WORDS = 32, /* products sum over whole strips */
};

/* Rows, as [slab][row][word] and then scales as [slab][row]. A slab is one block of a row pack, or one head
 * of a head pack or a cache. */
typedef struct {
    iso_word *words;
    float *scales;
    size_t rows;
    int width, slabs;
} iso_slabs;

static inline iso_slabs iso_slabs_of(const iso_view *v)
{
    const int cols = iso_cell_cols(v);
    /* The spare rows keep slabs off the same cache sets. */
    iso_slabs s = {v->data, NULL, ISO_ROUND_UP((size_t)v->rows, ISO_LANES) + ISO_LANES,
                   ISO_ROUND_UP(cols / 2, ISO_LANES), ISO_CEIL_DIV(v->cols, cols)};
    s.scales = v->data ? (float *)(s.words + s.slabs * s.rows * s.width) : NULL;
    return s;
}

static inline iso_word *iso_slab_row(const iso_slabs *s, int slab, int row)
{
    return s->words + (slab * s->rows + row) * s->width;
}

static inline float *iso_slab_scale(const iso_slabs *s, int slab, int row)
{
    return s->scales + slab * s->rows + row;
}

/* Column packs and weights, as [panel][word][32 of the free index] and then scales as [block][free index].
 * A weight has one block of scales. */
typedef struct {
    iso_word *words;
    float *scales;
    size_t depth, breadth, scale_blocks;
} iso_panels;

static inline iso_panels iso_panels_of(const iso_view *v)
{
    const bool sums_cols = v->type == ISO_WEIGHT_ROWS, tiled = v->type == ISO_COLUMN_PACK;
    const size_t words = ISO_CEIL_DIV(sums_cols ? v->cols : v->rows, 2);
    iso_panels p = {v->data, NULL, ISO_ROUND_UP(words, tiled ? ISO_BLOCK_WORDS : ISO_STRIP_WORDS),
                    ISO_ROUND_UP(sums_cols ? v->rows : v->cols, ISO_PANEL),
                    tiled ? ISO_CEIL_DIV(words, ISO_BLOCK_WORDS) : 1};
    p.scales = v->data ? (float *)(p.words + p.depth * p.breadth) : NULL;
    return p;
}

static inline iso_word *iso_panel_word(const iso_panels *p, int free_index, int word)
{
    return p->words + (free_index / ISO_PANEL * p->depth + word) * ISO_PANEL + free_index % ISO_PANEL;
}

size_t iso_cpu_view_bytes(const iso_view *view);
void iso_cpu_export(const iso_view *from, const iso_view *to);

#endif
