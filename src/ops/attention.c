/* Attention. Each run of 64 keys gives a softmax and a mix that depend on no other run; the runs
 * then join in order. So any device may compute runs side by side, and a query gets the same bits in
 * training, prefill and decoding. */
#include "ops/attention.h"

#include <stdlib.h>

#include "base/error.h"

void iso_read_run(iso_head_run *run, const iso_view *from, int row, int count, int col, int size)
{
    for (int j = 0; j < ISO_RUN; j++) {
        run->scales[j] = j < count ? iso_scale(from, row + j, col) : 1;
        for (int d = 0; d < size; d++)
            run->by_token[j][d] = run->by_channel[d][j] = j < count ? iso_stored(from, row + j, col + d) : 0;
    }
}

void iso_run_dots(const iso_head_run *run, const float *x, int size, float dots[ISO_RUN])
{
    memset(dots, 0, ISO_RUN * sizeof *dots);
    for (int d = 0; d < size; d++)
        iso_add_scaled(dots, x[d], run->by_channel[d], ISO_RUN);
}

float iso_mix(const float weights[ISO_RUN], const float values[][ISO_MAX_HEAD], int size, bool exact,
              float *part)
{
    const float scale = exact ? iso_peak_scale(iso_peak(weights, ISO_RUN)) : 1, inverse = 1 / scale;
    memset(part, 0, size * sizeof *part);
    for (int j = 0; j < ISO_RUN; j++)
        iso_add_scaled(part, exact ? iso_round(weights[j], inverse) : weights[j], values[j], size);
    return scale;
}

typedef struct {
    iso_head_run queries, keys, values;
    iso_softmax softmax[ISO_RUN];
    float o[ISO_RUN][ISO_MAX_HEAD];
} workspace;

/* Joins the keys in [first, end) of the loaded run into query i's result. */
static void join_run(const iso_call *call, workspace *w, int i, int first, int end)
{
    const int size = call->attrs.heads.head_size;
    const bool exact = iso_is_packed(call->in[0].type);
    const float query_scale = w->queries.scales[i] * (call->attrs.scalar * ISO_LOG2_E);
    float u[ISO_RUN], terms[ISO_RUN] = {0}, weights[ISO_RUN] = {0}, part[ISO_MAX_HEAD], most = -INFINITY;
    iso_run_dots(&w->keys, w->queries.by_token[i], size, u);
    for (int j = first; j < end; j++) {
        u[j] *= w->keys.scales[j];
        most = iso_max(u[j], most);
    }
    const float top = ceilf(most * query_scale);
    for (int j = first; j < end; j++) {
        terms[j] = iso_softmax_term(fmaf(u[j], query_scale, -top), exact);
        weights[j] = terms[j] * w->values.scales[j];
    }
    const float sum = iso_block_dot(terms, NULL, ISO_RUN, 0);
    const float scale = iso_mix(weights, w->values.by_token, size, exact, part);

    iso_softmax *s = &w->softmax[i];
    const float joined = iso_max(top, s->top), before = iso_pow2(s->top - joined),
                now = iso_pow2(top - joined);
    *s = (iso_softmax){joined, fmaf(sum, now, s->sum * before)};
    for (int d = 0; d < size; d++)
        w->o[i][d] = fmaf(part[d], scale * now, w->o[i][d] * before);
}

static void read_keys(const iso_call *call, const iso_run *run, int kv_head, int position, workspace *w)
{
    const iso_heads *h = &call->attrs.heads;
    const iso_view *from = &call->in[0];
    int row = run->row - run->position + position, col = (h->heads + kv_head) * h->head_size;
    if (call->in[3].type) {
        from = &call->in[3];
        row = ((const int32_t *)call->in[2].data)[run->pages + position / ISO_RUN] * ISO_RUN;
        col = kv_head * h->head_size;
    }
    const int count = ISO_MIN(ISO_RUN, run->length - position);
    iso_read_run(&w->keys, from, row, count, col, h->head_size);
    iso_read_run(&w->values, from, row, count, col + h->kv_heads * h->head_size, h->head_size);
}

static void attend(const iso_call *call, const iso_run *run, int head, workspace *w)
{
    const iso_heads *h = &call->attrs.heads;
    const int size = h->head_size;
    iso_read_run(&w->queries, &call->in[0], run->row, run->count, head * size, size);
    for (int i = 0; i < run->count; i++) {
        w->softmax[i] = (iso_softmax){-INFINITY, 0};
        memset(w->o[i], 0, size * sizeof(float));
    }
    for (int at = 0; at < iso_keys_seen(h, run); at += ISO_RUN) {
        read_keys(call, run, head / (h->heads / h->kv_heads), at, w);
        for (int i = 0; i < run->count; i++) {
            const int first = ISO_MAX(0, iso_first_key(h, run->position + i) - at);
            const int end = ISO_MIN(ISO_RUN, iso_key_end(h, run->length, run->position + i) - at);
            if (first < end)
                join_run(call, w, i, first, end);
        }
    }
    for (int i = 0; i < run->count; i++) {
        const iso_softmax s = iso_attends(h, run, i) ? w->softmax[i] : (iso_softmax){0, 1};
        iso_row(&call->out[1], run->row + i)[head] = s.top + iso_log2(s.sum);
        /* Adding zero gives every zero one sign, so a kernel may also join runs that are wholly masked. */
        for (int d = 0; d < size; d++)
            iso_row(&call->out[0], run->row + i)[head * size + d] = fmaf(w->o[i][d], 1 / s.sum, 0);
    }
}

static iso_status attention(const iso_call *call)
{
    workspace *w = calloc(1, sizeof *w);
    if (!w)
        return iso_no_memory();
    const iso_run *runs = call->in[1].data;
    for (int r = 0; r < iso_live(&call->in[1]); r++)
        for (int head = 0; head < call->attrs.heads.heads; head++)
            attend(call, &runs[r], head, w);
    free(w);
    return ISO_OK;
}

static iso_status cache_store(const iso_call *call)
{
    const iso_view *qkv = &call->in[0], *cache = &call->out[0];
    const iso_run *runs = call->in[1].data;
    const int32_t *pages = call->in[2].data;
    const int keys = qkv->cols - cache->cols;
    for (const iso_run *run = runs; run < runs + iso_live(&call->in[1]); run++)
        for (int i = 0; run->length && i < run->count; i++) {
            const int row =
                pages[run->pages + run->position / ISO_RUN] * ISO_RUN + run->position % ISO_RUN + i;
            if (!iso_is_packed(qkv->type)) {
                memcpy(iso_row(cache, row), iso_row(qkv, run->row + i) + keys, cache->cols * sizeof(float));
                continue;
            }
            memcpy(iso_int_row(cache, row), iso_int_row(qkv, run->row + i) + keys,
                   cache->cols * sizeof(int16_t));
            for (int col = 0; col < cache->cols; col += cache->head_size)
                *iso_scale_slot(cache, row, col) = iso_scale(qkv, run->row + i, keys + col);
        }
    return ISO_OK;
}

static const iso_op cache_store_op = {ISO_OP_CACHE_STORE, false, cache_store};
static const iso_op attention_op = {ISO_OP_ATTENTION, false, attention, iso_attention_gradient};

iso_tensor *iso_attention(iso_graph *g, iso_tensor *qkv, iso_heads heads, iso_tensor *runs, iso_tensor *pages,
                          iso_tensor *cache)
{
    if (!iso_check_heads(g, "attention", qkv, heads))
        return &g->dummy;
    const iso_attrs attrs = {.heads = heads, .scalar = 1 / sqrtf((float)heads.head_size)};
    iso_tensor *pack = iso_head_pack(g, qkv, heads);
    if (cache)
        iso_append(g, (iso_node){&cache_store_op, attrs, .in = {pack, runs, pages}, .out = {cache}});
    iso_tensor *o = iso_tensor_along(g, ISO_F32, qkv, heads.heads * heads.head_size);
    iso_tensor *log_sums = iso_tensor_along(g, ISO_F32, qkv, heads.heads);
    iso_append(g, (iso_node){&attention_op, attrs, .in = {pack, runs, pages, cache}, .out = {o, log_sums}});
    iso_value_pack(g, o);
    return o;
}
