/* How the CPU lays out packs, the same for every instruction set. The unit is the word: two int16 that are
 * neighbours along the summed index, or in f32 arithmetic one float. In an x8 pack it is four int8: word i of
 * each 64 values holds values i, i + 16, i + 32 and i + 48. Summed indices are padded with zeros. */
#ifndef ISO_BACKENDS_CPU_LAYOUT_H
#define ISO_BACKENDS_CPU_LAYOUT_H

#include "graph/view.h"

typedef uint32_t __attribute__((may_alias)) iso_word;

enum {
    ISO_LANES = 16,
    ISO_PANEL = 2 * ISO_LANES,
    ISO_BLOCK_WORDS = ISO_BLOCK / 2,
    ISO_STRIP_WORDS = 32, /* products sum over whole strips */
    ISO_X8_BLOCK_WORDS = ISO_BLOCK / 4,
};

/* Rows, as [slab][row][word] and then scales as [slab][row]. A slab is one block of a row pack, or one head
 * of a head pack or a cache. In a row pack an int32 for each scale follows: the excess that its cell
 * adds to every sum, through Winograd's identity or through v_dot_bytes. */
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
                   ISO_ROUND_UP(cols / (v->x8 ? 4 : 2), ISO_LANES), ISO_CEIL_DIV(v->cols, cols)};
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

static inline iso_word *iso_slab_excess(const iso_slabs *s, int slab, int row)
{
    return (iso_word *)iso_slab_scale(s, s->slabs + slab, row);
}

/* Column packs and weights, as [panel][word][32 of the free index] and then scales as [block][free index].
 * A weight has one block of scales. Those of a column pack are followed by excesses, as a slab's are.
 *
 * Decoding is as fast as weight rows can be read, so in x16 those are narrowed. A block of a panel is a line
 * of exceptions, and then for each 16 words of each 16 lanes, 11 vectors in place of 16. An int16 of vector i
 * has the low 11 bits of word i's value in its top bits. Its other five, in vectors 2m and 2m + 1, are bits
 * 10..6 and 5..1 of word 11 + m's value, whose bit 0 is bit m in vector 10. */
typedef struct {
    iso_word *words;
    float *scales;
    uint16_t *spills;
    size_t depth, breadth, blocks, scale_blocks, panel_words, bytes;
    size_t block_depth; /* the words of one lane in a whole block */
    bool narrow;
} iso_panels;

/* An exception is a value's place among the block's int16 (12 bits), under the multiple of 2048 that it
 * lacks. The line starts with their count, and those that it cannot hold go to the block's spill area.
 * As norms are below 4096, a row has at most 15 values of 1024 or more in a block. */
enum {
    ISO_NARROW_BITS = 11,
    ISO_LINE_EXCEPTIONS = 31,
    ISO_SPILL_EXCEPTIONS = 15 * ISO_PANEL,
    ISO_NARROW_BLOCK_WORDS = ISO_LANES + ISO_BLOCK_WORDS * 2 * ISO_NARROW_BITS,
};

/* Without the pointers, so the view needs no memory yet. */
static inline iso_panels iso_panel_sizes(const iso_view *v)
{
    const bool along = v->type == ISO_WEIGHT_ROWS, narrow = along && !v->x8,
               tiled = v->type == ISO_COLUMN_PACK;
    const size_t values = along ? v->cols : v->rows;
    iso_panels p = {.narrow = narrow, .blocks = ISO_CEIL_DIV(values, ISO_BLOCK)};
    p.block_depth = v->x8 ? ISO_X8_BLOCK_WORDS : ISO_BLOCK_WORDS;
    p.depth = tiled ? p.blocks * p.block_depth : ISO_CEIL_DIV(values, ISO_BLOCK / 2) * p.block_depth / 2;
    p.breadth = ISO_ROUND_UP(along ? v->rows : v->cols, ISO_PANEL);
    p.scale_blocks = tiled ? p.blocks : 1;
    p.panel_words = narrow ? p.blocks * ISO_LANES + p.depth * 2 * ISO_NARROW_BITS : p.depth * ISO_PANEL;
    const size_t panels = p.breadth / ISO_PANEL;
    p.bytes = (panels * p.panel_words + p.scale_blocks * p.breadth * (1 + tiled)) * sizeof(iso_word) +
              narrow * panels * p.blocks * ISO_SPILL_EXCEPTIONS * sizeof(uint16_t);
    return p;
}

static inline iso_panels iso_panels_of(const iso_view *v)
{
    iso_panels p = iso_panel_sizes(v);
    p.words = v->data;
    p.scales = (float *)(p.words + p.breadth / ISO_PANEL * p.panel_words);
    p.spills = (uint16_t *)(p.scales + p.scale_blocks * p.breadth);
    return p;
}

static inline iso_word *iso_panel_block(const iso_panels *p, int free_index, int block)
{
    return p->words + free_index / ISO_PANEL * p->panel_words +
           (size_t)block * (p->narrow ? ISO_NARROW_BLOCK_WORDS : p->block_depth * ISO_PANEL);
}

static inline iso_word *iso_panel_excess(const iso_panels *p, int free_index, int block)
{
    return (iso_word *)p->scales + (p->blocks + block) * p->breadth + free_index;
}

static inline int iso_block_words(const iso_panels *p, int block)
{
    return (int)ISO_MIN(p->block_depth, p->depth - (size_t)block * p->block_depth);
}

typedef uint16_t __attribute__((may_alias)) iso_half;

typedef struct {
    iso_half *line, *spill;
} iso_exceptions;

static inline iso_exceptions iso_exceptions_of(const iso_panels *p, int free_index, int block)
{
    return (iso_exceptions){(iso_half *)iso_panel_block(p, free_index, block),
                            p->spills + (free_index / ISO_PANEL * p->blocks + block) * ISO_SPILL_EXCEPTIONS};
}

static inline iso_half *iso_exception(iso_exceptions list, int i)
{
    return i < ISO_LINE_EXCEPTIONS ? list.line + 1 + i : list.spill + i - ISO_LINE_EXCEPTIONS;
}

static inline bool iso_has_panels(iso_type type)
{
    return type == ISO_COLUMN_PACK || type == ISO_WEIGHT_ROWS || type == ISO_WEIGHT_COLUMNS;
}

static inline size_t iso_cpu_view_bytes(const iso_view *view)
{
    if (!iso_is_packed(view->type))
        return iso_reference_bytes(view);
    if (iso_has_panels(view->type))
        return iso_panel_sizes(view).bytes;
    const iso_slabs s = iso_slabs_of(view);
    return s.slabs * s.rows * (s.width + 1 + (view->type == ISO_ROW_PACK)) * sizeof(iso_word);
}

#endif
