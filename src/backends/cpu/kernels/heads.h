/* What the kernels that work head by head share. */
#ifndef ISO_CPU_HEADS_H
#define ISO_CPU_HEADS_H

#include "ops/attention_runs.h"
#include "shared.h"

/* A head as rows of words: `words` of them count, in a row of `width`. As floats, a row has `channels`. */
typedef struct {
    bool exact;
    int size, words, width, channels;
} head_shape;

V_INLINE head_shape head_shape_of(const iso_call *call)
{
    const bool exact = call->in[0].type != ISO_F32;
    const int size = call->attrs.heads.head_size, words = exact ? size / 2 : size;
    return (head_shape){exact, size, words, ISO_ROUND_UP(words, ISO_LANES),
                        ISO_ROUND_UP(size, 2 * ISO_LANES)};
}

/* Packs up to 16 rows of `channels` floats, zero-padded, by their norms or as values. Writes 16 scales. */
void iso_pack_head_rows(const float *x, int count, int channels, bool values, iso_word *words, int step,
                        float *scales);

/* Copies `count` rows of one head of a head pack, a cache or an f32 matrix; `step` is in words. */
void iso_read_head(const iso_view *view, head_shape shape, int head, int row, int count, iso_word *words,
                   int step, float *scales);

/* Reads up to 64 rows, and fills the run with zeros under a scale of 1. */
void iso_read_head_run(const iso_view *view, head_shape shape, int head, int row, int count, iso_word *words,
                       float *scales);

/* A run's rows of words, as [word of tokens][channel]: what a mix multiplies by. */
void iso_mix_operand(head_shape shape, const iso_word *rows, iso_word *operand);

V_INLINE word_kind kind_of(head_shape shape)
{
    return shape.exact ? EXACT_WORDS : FLOAT_WORDS;
}

/* The words in a run's `tokens` values. */
V_INLINE int token_words(head_shape shape, int tokens)
{
    return shape.exact ? ISO_CEIL_DIV(tokens, 2) : tokens;
}

/* Takes `count` floats off the front of a scratch area. */
typedef struct {
    float *base;
    size_t used;
    bool measuring; /* there is no area yet */
} carver;

V_INLINE void *carve(carver *c, size_t count)
{
    float *taken = c->measuring ? NULL : c->base + c->used;
    c->used += ISO_ROUND_UP(count, ISO_LANES);
    return taken;
}

/* `then` in the lanes whose query sees `key`, where a lane sees keys from `first` to `last`. */
V_INLINE vec v_if_seen(int key, vec first, vec last, vec then, vec otherwise)
{
    return v_if_less(last, v_set_int(key), otherwise, v_if_less(v_set_int(key), first, otherwise, then));
}

/* Rounds a run of weights that lie down the lanes' column, and pairs them in place. Returns their scales. */
V_INLINE vec v_pack_down(float *weights, int step, int count, vec peak)
{
    const vec scale = v_peak_scale(peak), inverse = v_inverse(scale);
    for (int j = 0; j < count; j += 2)
        v_store(weights + j / 2 * step, v_pair(v_round(v_load(weights + j * step), inverse),
                                               v_round(v_load(weights + (j + 1) * step), inverse)));
    return scale;
}

#endif
