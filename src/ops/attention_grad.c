/* Attention's gradient. For one head, each pair of a query run and a key run gives three mixes. dQ joins
 * them in key order, dK and dV in query order, and a group's heads then add up in index order. */
#include <stdlib.h>

#include "base/error.h"
#include "ops/attention.h"
#include "ops/attention_operands.h"

/* A run's values repacked to +-512, with a scale for each channel. */
typedef struct {
    float values[ISO_RUN][ISO_MAX_HEAD], scales[ISO_MAX_HEAD];
} channel_pack;

typedef struct {
    const iso_call *call;
    int size;
    bool exact;
    iso_head_run queries, keys, values, d_out;
    channel_pack query_channels, key_channels;
    float deltas[ISO_RUN];                                         /* dO . O of each query */
    float ds[ISO_RUN][ISO_RUN];                                    /* [query][key] */
    float ds_by_key[ISO_RUN][ISO_RUN], p_by_key[ISO_RUN][ISO_RUN]; /* [key][query]; p is times dO's scale */
    float dk[ISO_RUN][ISO_MAX_HEAD], dv[ISO_RUN][ISO_MAX_HEAD];
} workspace;

static void pack_channels(const workspace *w, const iso_head_run *run, channel_pack *pack)
{
    for (int d = 0; d < w->size; d++) {
        float channel[ISO_RUN];
        for (int j = 0; j < ISO_RUN; j++)
            channel[j] = run->by_token[j][d] * run->scales[j];
        pack->scales[d] = w->exact ? iso_peak_scale(iso_peak(channel, ISO_RUN)) : 1;
        for (int j = 0; j < ISO_RUN; j++)
            pack->values[j][d] = w->exact ? (float)iso_packed(channel[j], pack->scales[d]) : channel[j];
    }
}

/* Packs dO as values are packed. Its product with O uses that pack, so that it cancels against dP. */
static void read_queries(workspace *w, const iso_run *run, int head)
{
    const int size = w->size, col = head * size;
    iso_read_run(&w->queries, &w->call->in[0], run->row, run->count, col, size);
    pack_channels(w, &w->queries, &w->query_channels);
    iso_read_run(&w->d_out, &w->call->in[4], run->row, run->count, col, size);
    for (int i = 0; i < run->count; i++) {
        float *d_out = w->d_out.by_token[i], *scale = &w->d_out.scales[i], o[ISO_MAX_HEAD];
        if (w->exact)
            *scale = iso_value_scale(iso_row_dot(d_out, d_out, size, ISO_ROW_FLOOR), iso_peak(d_out, size));
        for (int d = 0; d < size; d++) {
            d_out[d] = w->exact ? (float)iso_packed(d_out[d], *scale) : d_out[d];
            o[d] = iso_value(&w->call->in[2], run->row + i, col + d);
        }
        w->deltas[i] = iso_row_dot(d_out, o, size, 0) * *scale;
    }
}

static void compute_weights(workspace *w, const iso_run *queries, const iso_run *keys, int head)
{
    const iso_attrs *attrs = &w->call->attrs;
    for (int i = 0; i < ISO_RUN; i++) {
        float scores[ISO_RUN], dp[ISO_RUN];
        iso_run_dots(&w->keys, w->queries.by_token[i], w->size, scores);
        iso_run_dots(&w->values, w->d_out.by_token[i], w->size, dp);
        const float query_scale = w->queries.scales[i] * (attrs->scalar * ISO_LOG2_E);
        for (int j = 0; j < ISO_RUN; j++) {
            const int query = queries->position + i, key = keys->position + j;
            w->ds[i][j] = w->ds_by_key[j][i] = w->p_by_key[j][i] = 0;
            if (i >= queries->count || key >= iso_key_end(&attrs->heads, queries->length, query) ||
                key < iso_first_key(&attrs->heads, query))
                continue;
            const float log_sum = iso_row(&w->call->in[3], queries->row + i)[head];
            const float p =
                iso_softmax_term(fmaf(scores[j] * w->keys.scales[j], query_scale, -log_sum), w->exact);
            w->p_by_key[j][i] = p * w->d_out.scales[i];
            w->ds[i][j] = w->ds_by_key[j][i] =
                p * fmaf(dp[j] * w->values.scales[j], w->d_out.scales[i], -w->deltas[i]);
        }
    }
}

static void join_mix(const workspace *w, const float *weights, const float values[][ISO_MAX_HEAD],
                     const float *channel_scales, float *sum)
{
    float part[ISO_MAX_HEAD];
    const float scale = iso_mix(weights, values, w->size, w->exact, part);
    for (int d = 0; d < w->size; d++)
        sum[d] = fmaf(part[d], channel_scales ? scale * channel_scales[d] : scale, sum[d]);
}

/* All that one run of keys gives to one head. */
static void add_key_run(workspace *w, const iso_run *keys, int head)
{
    const iso_heads *h = &w->call->attrs.heads;
    const iso_view *out = &w->call->out[0];
    const int size = w->size, key_col = (h->heads + head / (h->heads / h->kv_heads)) * size;
    const int value_col = key_col + h->kv_heads * size;
    iso_read_run(&w->keys, &w->call->in[0], keys->row, keys->count, key_col, size);
    iso_read_run(&w->values, &w->call->in[0], keys->row, keys->count, value_col, size);
    pack_channels(w, &w->keys, &w->key_channels);
    memset(w->dk, 0, sizeof w->dk);
    memset(w->dv, 0, sizeof w->dv);
    const iso_run *first = keys - keys->position / ISO_RUN;
    for (const iso_run *queries = first; queries < first + ISO_CEIL_DIV(keys->length, ISO_RUN); queries++) {
        if (keys->position >= iso_keys_seen(h, queries))
            continue;
        read_queries(w, queries, head);
        compute_weights(w, queries, keys, head);
        for (int i = 0; i < queries->count; i++)
            join_mix(w, w->ds[i], w->key_channels.values, w->key_channels.scales,
                     iso_row(out, queries->row + i) + head * size);
        for (int j = 0; j < keys->count; j++) {
            join_mix(w, w->ds_by_key[j], w->query_channels.values, w->query_channels.scales, w->dk[j]);
            join_mix(w, w->p_by_key[j], w->d_out.by_token, NULL, w->dv[j]);
        }
    }
    for (int j = 0; j < keys->count; j++) {
        iso_add_scaled(iso_dqkv_at(w->call, keys->row + j, key_col), 1, w->dk[j], size);
        iso_add_scaled(iso_dqkv_at(w->call, keys->row + j, value_col), 1, w->dv[j], size);
    }
}

static iso_status attention_grad(const iso_call *call)
{
    workspace *w = calloc(1, sizeof *w);
    if (!w)
        return iso_no_memory();
    const iso_heads *h = &call->attrs.heads;
    const iso_view *out = &call->out[0];
    const iso_run *runs = call->in[1].data;
    w->call = call, w->size = h->head_size, w->exact = iso_is_packed(call->in[0].type);
    for (int n = 0; n < 3 && out[n].type; n++)
        memset(out[n].data, 0, (size_t)iso_live(out) * out[n].cols * sizeof(float));
    for (const iso_run *keys = runs; keys < runs + iso_live(&call->in[1]); keys++)
        for (int head = 0; keys->length && head < h->heads; head++)
            add_key_run(w, keys, head);
    /* The score scale comes last, with a zero added as in the forward pass. */
    for (int row = 0; row < iso_live(out); row++)
        for (int col = 0; col < (h->heads + h->kv_heads) * h->head_size; col++)
            *iso_dqkv_at(call, row, col) = fmaf(*iso_dqkv_at(call, row, col), call->attrs.scalar, 0);
    free(w);
    return ISO_OK;
}

static const iso_op attention_grad_op = {ISO_OP_ATTENTION_GRAD, false, attention_grad};

void iso_attention_gradient(iso_graph *g, const iso_node *node, iso_tensor *dy)
{
    if (node->in[3]) {
        iso_graph_fail(g, "attention: no gradient flows through a cache");
        return;
    }
    iso_node back = {&attention_grad_op, node->attrs, .in = {[1] = node->in[1], [4] = dy}};
    back.in[0] = iso_recall(g, node->in[0]);
    back.in[2] = iso_recall(g, iso_value_pack(g, node->out[0]));
    back.in[3] = iso_recall(g, node->out[1]);
    back.out[0] = iso_tensor_along(g, ISO_F32, dy, node->in[0]->cols);
    const iso_node *packing = node->in[0]->type == ISO_HEAD_PACK ? node->in[0]->producer : NULL;
    if (packing && packing->in[3])
        for (int n = 0; n < 3; n++)
            back.out[n] = iso_tensor_along(g, ISO_F32, dy, packing->in[n ? 3 : 0]->cols);
    iso_flow(g, node->in[0], iso_append(g, back));
}
