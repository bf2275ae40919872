/* The reference kernels of attention, layer by layer; C and CUDA both compile this. Each makes one
 * item of its result, which depends on no other. attention.c and attention_grad.c define the same bits.
 *
 * All operands are f32, and `heads.queries` and `heads.keys` are an example's tokens.
 *   cells     a row for each token. A cell is a head's integers and then their scale.
 *   dots      a row for each example, head and query, in that order; -inf is masked. A query's scale is left
 *             out, because the softmax takes dot * factor - top in one rounding.
 *   factors   a row for each token: what takes each head's dots to scores in base two
 *   partials  for each row of dots: the terms, an iso_softmax for each run of them, and the factor
 *   notes     for each row of dots: the log-sum and the factor */
#ifndef ISO_OPS_ATTENTION_STAGES_H
#define ISO_OPS_ATTENTION_STAGES_H

#include "arith/sums.h"
#include "graph/view.h"

ISO_INLINE float iso_softmax_term(float x, bool exact)
{
    return exact ? iso_exp2_coarse(x) : iso_exp2(x);
}

ISO_INLINE float iso_masked_term(const iso_call *call, float dot, float factor, float shift)
{
    return dot == -INFINITY ? 0 : iso_softmax_term(fmaf(dot, factor, -shift), call->attrs.stage.exact);
}

ISO_INLINE int iso_partials_cols(int keys)
{
    return keys + 2 * ISO_CEIL_DIV(keys, ISO_RUN) + 1;
}

/* iso_row_dot of up to two blocks. */
ISO_INLINE float iso_head_dot(const float *a, const float *b, int size, float start)
{
    const float first = iso_block_dot(a, b, ISO_MIN(size, ISO_BLOCK), start);
    return size > ISO_BLOCK ? first + iso_block_dot(a + ISO_BLOCK, b + ISO_BLOCK, size - ISO_BLOCK, start)
                            : first;
}

/* Where a row of dots finds its operands. */
typedef struct {
    int query, head;         /* the row of its token, and its head */
    int first_key, key_head; /* the same of the first key */
} iso_dots_row;

ISO_INLINE iso_dots_row iso_dots_row_at(const iso_heads *h, int row)
{
    const int example = row / h->queries / h->heads, head = row / h->queries % h->heads;
    const iso_dots_row at = {example * h->queries + row % h->queries, head, example * h->keys,
                             head / (h->heads / h->kv_heads)};
    return at;
}

/* A back end's unit of work: up to 64 tokens of one head. They are keys if the stage goes by keys. */
typedef struct {
    int example, head, first, count;
    int token; /* the row of the first */
} iso_stage_run;

ISO_INLINE int iso_stage_tokens(const iso_call *call)
{
    return call->attrs.stage.by_keys ? call->attrs.heads.keys : call->attrs.heads.queries;
}

ISO_INLINE int iso_stage_heads(const iso_call *call)
{
    return call->attrs.stage.by_keys ? call->attrs.heads.kv_heads : call->attrs.heads.heads;
}

/* The runs behind `rows` rows of the result. */
ISO_INLINE int iso_stage_runs(const iso_call *call, int rows)
{
    const bool by_tokens = call->kind == ISO_OP_MIX || call->kind == ISO_OP_MIX_GRAD;
    const int tokens = iso_stage_tokens(call);
    return rows / tokens * (by_tokens ? iso_stage_heads(call) : 1) * ISO_CEIL_DIV(tokens, ISO_RUN);
}

ISO_INLINE iso_stage_run iso_stage_run_at(const iso_call *call, int index)
{
    const int tokens = iso_stage_tokens(call), runs = ISO_CEIL_DIV(tokens, ISO_RUN);
    const int example = index / runs / iso_stage_heads(call), first = index % runs * ISO_RUN;
    const iso_stage_run run = {example, index / runs % iso_stage_heads(call), first,
                               ISO_MIN(ISO_RUN, tokens - first), example * tokens + first};
    return run;
}

ISO_INLINE int iso_first_dots_row(const iso_heads *h, iso_stage_run queries)
{
    return (queries.example * h->heads + queries.head) * h->queries + queries.first;
}

ISO_INLINE float *iso_cell(const iso_view *cells, int row, int index, int size)
{
    return iso_row(cells, row) + index * (size + 1);
}

/* The product of two cells, times the second's scale. */
ISO_INLINE float iso_cell_dot(const float *a, const float *b, int size)
{
    float sum = 0;
    for (int d = 0; d < size; d++)
        sum = fmaf(a[d], b[d], sum);
    return sum * b[size];
}

/* iso_mix of the `count` cells that lie `step` apart. With `by_channel`, they are repacked first and `scales`
 * gets the whole factor of each channel's part; otherwise it gets the weights' scale. */
ISO_INLINE void iso_mix_cells(const iso_attrs *attrs, const float *weights, const float *cells, size_t step,
                              int count, bool by_channel, float *part, float *scales)
{
    const int size = attrs->heads.head_size;
    const bool exact = attrs->stage.exact, repacks = exact && by_channel;
    const float scale = exact ? iso_peak_scale(iso_peak(weights, count)) : 1;
    for (int d = 0; d < size; d++)
        part[d] = scales[d] = 0;
    for (int j = 0; repacks && j < count; j++)
        for (int d = 0; d < size; d++)
            scales[d] = iso_max_abs(cells[j * step + d] * cells[j * step + size], scales[d]);
    for (int d = 0; d < size; d++)
        scales[d] = repacks ? iso_peak_scale(scales[d]) : 1;
    for (int j = 0; j < count; j++, cells += step) {
        const float weight = exact ? iso_round(weights[j], 1 / scale) : weights[j];
        for (int d = 0; d < size; d++)
            part[d] =
                fmaf(weight, repacks ? iso_round(cells[d] * cells[size], 1 / scales[d]) : cells[d], part[d]);
    }
    for (int d = 0; d < size; d++)
        scales[d] *= scale;
}

ISO_INLINE float iso_cell_scale(const iso_call *call, float squares, float peak)
{
    if (!call->attrs.stage.exact)
        return 1;
    return call->attrs.stage.of_values ? iso_value_scale(squares, peak) : iso_norm_scale(squares);
}

ISO_INLINE float iso_cell_value(const iso_call *call, float x, float scale)
{
    return call->attrs.stage.exact ? (float)iso_packed(x, scale) : x;
}

/* The last cell of a row may be short. */
ISO_INLINE void iso_make_cell(const iso_call *call, int row, int index)
{
    const int size = call->attrs.heads.head_size, count = ISO_MIN(size, call->in[0].cols - index * size);
    const float *x = iso_row(&call->in[0], row) + index * size;
    const float squares = iso_head_dot(x, x, count, ISO_ROW_FLOOR);
    float *cell = iso_cell(&call->out[0], row, index, size);
    cell[size] = iso_cell_scale(call, squares, iso_peak(x, count));
    for (int d = 0; d < size; d++)
        cell[d] = d < count ? iso_cell_value(call, x[d], cell[size]) : 0;
}

/* With a scalar, it makes the scores themselves, for layers other than the partial softmax. */
ISO_INLINE float iso_score(const iso_call *call, float dot, float query_scale)
{
    return call->attrs.scalar ? dot * (query_scale * call->attrs.scalar) : dot;
}

ISO_INLINE void iso_make_dot(const iso_call *call, int row, int key)
{
    const int size = call->attrs.heads.head_size;
    const iso_dots_row at = iso_dots_row_at(&call->attrs.heads, row);
    const float *query = iso_cell(&call->in[0], at.query, at.head, size);
    const float dot =
        iso_cell_dot(query, iso_cell(&call->in[1], at.first_key + key, at.key_head, size), size);
    iso_row(&call->out[0], row)[key] = iso_score(call, dot, query[size]);
}

/* Without factors, the dots are the scores. */
ISO_INLINE float iso_dots_factor(const iso_call *call, int row)
{
    const iso_dots_row at = iso_dots_row_at(&call->attrs.heads, row);
    return call->in[1].type ? iso_row(&call->in[1], at.query)[at.head] : ISO_LOG2_E;
}

/* Adding 0 hides which of two zeros was taken as the largest. */
ISO_INLINE float iso_run_top(float most, float factor)
{
    return ceilf(most * factor) + 0;
}

ISO_INLINE void iso_make_partial(const iso_call *call, int row, int run)
{
    const iso_heads *h = &call->attrs.heads;
    const float factor = iso_dots_factor(call, row);
    const int count = ISO_MIN(ISO_RUN, h->keys - run * ISO_RUN);
    const float *dots = iso_row(&call->in[0], row) + run * ISO_RUN;
    float *partials = iso_row(&call->out[0], row), *terms = partials + run * ISO_RUN, most = -INFINITY;
    for (int j = 0; j < count; j++)
        most = iso_max(dots[j], most);
    const float top = iso_run_top(most, factor);
    for (int j = 0; j < count; j++)
        terms[j] = iso_masked_term(call, dots[j], factor, top);
    partials[h->keys + 2 * run] = top;
    partials[h->keys + 2 * run + 1] = iso_block_dot(terms, NULL, count, 0);
    if (!run)
        partials[call->out[0].cols - 1] = factor;
}

ISO_INLINE void iso_write_notes(const iso_call *call, int row, float top, float sum)
{
    iso_row(&call->out[1], row)[0] = top + iso_log2(sum);
    iso_row(&call->out[1], row)[1] = iso_row(&call->in[0], row)[call->in[0].cols - 1];
}

ISO_INLINE void iso_make_mix(const iso_call *call, int token, int head)
{
    const iso_heads *h = &call->attrs.heads;
    const int size = h->head_size,
              row = (token / h->queries * h->heads + head) * h->queries + token % h->queries;
    const iso_dots_row at = iso_dots_row_at(h, row);
    const float *partials = iso_row(&call->in[0], row), *run = partials + h->keys;
    const size_t step = call->in[1].cols;
    float weights[ISO_RUN], part[ISO_MAX_HEAD], scales[ISO_MAX_HEAD], o[ISO_MAX_HEAD] = {0};
    float top = -INFINITY, sum = 0;
    for (int first = 0; first < h->keys; first += ISO_RUN, run += 2) {
        const int count = ISO_MIN(ISO_RUN, h->keys - first);
        const float *values = iso_cell(&call->in[1], at.first_key + first, at.key_head, size);
        if (run[1] == 0)
            continue;
        for (int j = 0; j < count; j++)
            weights[j] = partials[first + j] == 0 ? 0 : partials[first + j] * values[j * step + size];
        iso_mix_cells(&call->attrs, weights, values, step, count, false, part, scales);
        const float joined = iso_max(run[0], top), before = iso_pow2(top - joined),
                    now = iso_pow2(run[0] - joined);
        top = joined, sum = fmaf(run[1], now, sum * before);
        for (int d = 0; d < size; d++)
            o[d] = fmaf(part[d], scales[d] * now, o[d] * before);
    }
    for (int d = 0; d < size; d++)
        iso_row(&call->out[0], token)[head * size + d] = fmaf(o[d], 1 / sum, 0);
    iso_write_notes(call, row, top, sum);
}

/* The cells of O are the blocks of its row pack. */
ISO_INLINE float iso_softmax_delta(const iso_call *call, int token, int head)
{
    const int size = call->attrs.heads.head_size;
    const float *d_out = iso_cell(&call->in[4], token, head, size);
    float o[ISO_MAX_HEAD];
    for (int d = 0, col = head * size; d < size; d++, col++) {
        const float *block = iso_cell(&call->in[3], token, col / ISO_BLOCK, ISO_BLOCK);
        o[d] = block[col % ISO_BLOCK] * block[ISO_BLOCK];
    }
    return iso_head_dot(d_out, o, size, 0) * d_out[size];
}

ISO_INLINE void iso_write_softmax_grad(const iso_call *call, int row, int key, float dot, float dp,
                                       float d_out_scale, float delta)
{
    const float *notes = iso_row(&call->in[1], row), p = iso_masked_term(call, dot, notes[1], notes[0]);
    iso_row(&call->out[0], row)[key] = dot == -INFINITY ? 0 : p * fmaf(dp, d_out_scale, -delta);
    iso_row(&call->out[1], row)[key] = dot == -INFINITY ? 0 : p * d_out_scale;
}

ISO_INLINE void iso_make_softmax_grad(const iso_call *call, int row, int run)
{
    const iso_heads *h = &call->attrs.heads;
    const int size = h->head_size;
    const iso_dots_row at = iso_dots_row_at(h, row);
    const float *d_out = iso_cell(&call->in[4], at.query, at.head, size);
    const float delta = iso_softmax_delta(call, at.query, at.head);
    for (int key = run * ISO_RUN; key < ISO_MIN(h->keys, (run + 1) * ISO_RUN); key++) {
        const float dp =
            iso_cell_dot(d_out, iso_cell(&call->in[2], at.first_key + key, at.key_head, size), size);
        iso_write_softmax_grad(call, row, key, iso_row(&call->in[0], row)[key], dp, d_out[size], delta);
    }
}

/* The weights between a run and the other tokens from `first` on, in one query head. A query has a row. */
ISO_INLINE const float *iso_weights_of(const iso_call *call, iso_stage_run run, int head, int first)
{
    const iso_heads *h = &call->attrs.heads;
    const bool by_keys = call->attrs.stage.by_keys;
    return iso_row(&call->in[0],
                   (run.example * h->heads + head) * h->queries + (by_keys ? first : run.first)) +
           (by_keys ? run.first : first);
}

/* dQ mixes keys along a row of weights. dK and dV mix down a column, for each query head of their group. */
ISO_INLINE void iso_make_mix_grad(const iso_call *call, int token, int head)
{
    const iso_heads *h = &call->attrs.heads;
    const bool by_keys = call->attrs.stage.by_keys;
    const int size = h->head_size, group = h->heads / h->kv_heads, members = by_keys ? group : 1;
    const int own = by_keys ? h->keys : h->queries, others = by_keys ? h->queries : h->keys;
    const size_t along = by_keys ? h->keys : 1, across = by_keys ? 1 : h->keys;
    float weights[ISO_RUN], part[ISO_MAX_HEAD], scales[ISO_MAX_HEAD], total[ISO_MAX_HEAD] = {0};
    for (int member = head * members; member < (head + 1) * members; member++) {
        const float *line =
            iso_row(&call->in[0], (token / own * h->heads + member) * h->queries) + token % own * across;
        float sum[ISO_MAX_HEAD] = {0};
        for (int first = 0; first < others; first += ISO_RUN) {
            const int count = ISO_MIN(ISO_RUN, others - first);
            for (int j = 0; j < count; j++)
                weights[j] = line[(first + j) * along];
            if (iso_peak(weights, count) == 0)
                continue;
            const float *cells =
                iso_cell(&call->in[1], token / own * others + first, by_keys ? member : head / group, size);
            iso_mix_cells(&call->attrs, weights, cells, call->in[1].cols, count, !call->attrs.stage.of_values,
                          part, scales);
            for (int d = 0; d < size; d++)
                sum[d] = fmaf(part[d], scales[d], sum[d]);
        }
        for (int d = 0; d < size; d++)
            total[d] += sum[d];
    }
    for (int d = 0; d < size; d++)
        iso_row(&call->out[0], token)[head * size + d] = fmaf(total[d], call->attrs.scalar, 0);
}

/* The items in each row of a stage's result. */
ISO_INLINE int iso_stage_items(const iso_call *call)
{
    const iso_heads *h = &call->attrs.heads;
    switch (call->kind) {
    case ISO_OP_CELLS:
        return call->out[0].cols / (h->head_size + 1);
    case ISO_OP_SCORES:
        return h->keys;
    case ISO_OP_MIX:
    case ISO_OP_MIX_GRAD:
        return call->out[0].cols / h->head_size;
    default:
        return ISO_CEIL_DIV(h->keys, ISO_RUN);
    }
}

ISO_INLINE void iso_make_stage_item(const iso_call *call, int row, int item)
{
    switch (call->kind) {
    case ISO_OP_CELLS:
        iso_make_cell(call, row, item);
        break;
    case ISO_OP_SCORES:
        iso_make_dot(call, row, item);
        break;
    case ISO_OP_PARTIAL_SOFTMAX:
        iso_make_partial(call, row, item);
        break;
    case ISO_OP_MIX:
        iso_make_mix(call, row, item);
        break;
    case ISO_OP_SOFTMAX_GRAD:
        iso_make_softmax_grad(call, row, item);
        break;
    default:
        iso_make_mix_grad(call, row, item);
    }
}

ISO_INLINE void iso_make_stage_rows(const iso_call *call, int first, int end)
{
    for (int row = first; row < end; row++)
        for (int item = 0; item < iso_stage_items(call); item++)
            iso_make_stage_item(call, row, item);
}

#endif
