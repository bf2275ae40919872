/* Attention's gradient, in three phases: repack the keys by channel; take each head through each document,
 * with queries in the lanes; add up each group's heads. */
#include "heads.h"
#include "ops/attention_operands.h"

typedef struct {
    head_shape shape;
    /* Shared by all threads. */
    iso_word *key_mixes; /* [run][key head]: a mix operand, then its channels' scales */
    float *head_sums;    /* [head][row]: dK, then dV */
    size_t mix_words;
    /* The present run of queries. */
    iso_word *queries, *d_out;                        /* [word][query] */
    iso_word *query_mix, *d_out_mix;                  /* mix operands; the first has its scales after it */
    float *dq;                                        /* [channel][query] */
    float *scales, *d_out_scales, *log_sums, *deltas; /* [query]; the last two negated */
    /* The present run of keys. */
    iso_word *keys, *values, *packed;
    float *key_scales, *value_scales, *p, *ds, *part; /* p and ds are [key][query] */
} workspace;

static workspace carve_workspace(const iso_call *call, int thread, carver *c)
{
    workspace w = {head_shape_of(call)};
    const size_t channels = w.shape.channels, run = ISO_RUN * w.shape.width, square = ISO_RUN * ISO_RUN;
    w.mix_words = (token_words(w.shape, ISO_RUN) + 1) * channels;
    w.key_mixes = carve(c, w.mix_words * call->in[1].rows * call->attrs.heads.kv_heads);
    w.head_sums = carve(c, 2 * channels * call->in[0].rows * call->attrs.heads.heads);
    for (int i = 0; i <= thread; i++) {
        w.queries = carve(c, run), w.d_out = carve(c, run), w.keys = carve(c, run), w.values = carve(c, run);
        w.query_mix = carve(c, w.mix_words), w.d_out_mix = carve(c, w.mix_words);
        w.dq = carve(c, ISO_RUN * channels), w.part = carve(c, ISO_RUN * channels);
        w.scales = carve(c, ISO_RUN), w.d_out_scales = carve(c, ISO_RUN), w.log_sums = carve(c, ISO_RUN);
        w.deltas = carve(c, ISO_RUN), w.key_scales = carve(c, ISO_RUN), w.value_scales = carve(c, ISO_RUN);
        w.p = carve(c, square), w.ds = carve(c, square), w.packed = carve(c, square / 2);
    }
    return w;
}

size_t iso_attention_grad_scratch(const iso_call *call, int threads)
{
    carver c = {.measuring = true};
    carve_workspace(call, threads - 1, &c);
    return c.used * sizeof(float);
}

static workspace workspace_of(const iso_call *call, const iso_worker *worker)
{
    return carve_workspace(call, worker->index, &(carver){call->scratch});
}

static float *channel_scales(const workspace *w, const iso_word *mix)
{
    return (float *)mix + w->mix_words - w->shape.channels;
}

/* A run's values as a mix operand within +-512, with a scale for each channel. */
static void pack_channels(const workspace *w, const iso_word *rows, const float *scales, iso_word *mix)
{
    const head_shape shape = w->shape;
    if (!shape.exact)
        iso_mix_operand(shape, rows, mix);
    for (int d = 0; d < shape.size; d += ISO_LANES) {
        vec scale = v_set(1), peak = v_zero();
        if (shape.exact) {
            float column[ISO_RUN][ISO_LANES];
            for (int j = 0; j < ISO_RUN; j++) {
                const vec x =
                    v_mul(v_from_int(v_load_int16(rows + j * shape.width + d / 2)), v_set(scales[j]));
                peak = v_max_abs(x, peak);
                v_store(column[j], x);
            }
            scale = v_pack_down(column[0], ISO_LANES, ISO_RUN, peak);
            for (int j = 0; j < ISO_RUN / 2; j++)
                v_store(mix + j * shape.channels + d, v_load(column[j]));
        }
        v_store(channel_scales(w, mix) + d, scale);
    }
}

static void prepare_keys(const void *context, int task, const iso_worker *worker)
{
    const iso_call *call = context;
    const iso_heads *h = &call->attrs.heads;
    const iso_run *run = (const iso_run *)call->in[1].data + task / h->kv_heads;
    const workspace w = workspace_of(call, worker);
    iso_read_head_run(&call->in[0], w.shape, h->heads + task % h->kv_heads, run->row, run->count, w.keys,
                      w.key_scales);
    pack_channels(&w, w.keys, w.key_scales, w.key_mixes + task * w.mix_words);
}

/* Rows of dO, in w->values, and their products with O. */
static void read_d_out(const iso_call *call, const iso_run *run, int head, const workspace *w,
                       iso_tile_values tile)
{
    const head_shape shape = w->shape,
                     floats = {false, shape.size, shape.size, shape.channels, shape.channels};
    iso_read_head_run(&call->in[4], shape.exact ? floats : shape, head, run->row, run->count,
                      shape.exact ? (iso_word *)w->part : w->values, w->d_out_scales);
    for (int i = 0; shape.exact && i < ISO_RUN; i += ISO_LANES)
        iso_pack_head_rows(w->part + i * shape.channels, ISO_LANES, shape.channels, true,
                           w->values + i * shape.width, shape.width, w->d_out_scales + i);
    /* O's blocks need not line up with the head. */
    for (int d = 0; d < shape.size;) {
        const int col = head * shape.size + d, start = col / ISO_LANES * ISO_LANES;
        const int count = ISO_MIN(shape.size - d, ISO_BLOCK - col % ISO_BLOCK);
        iso_read_area(&call->in[2], (area){run->row, start, run->count, col - start + count}, tile);
        for (int i = 0; i < run->count; i++)
            for (int j = 0; j < count; j += ISO_LANES)
                v_store_some(w->part + i * shape.channels + d + j, v_load(&tile[i][col - start + j]),
                             count - j);
        d += count;
    }
    for (int i = 0; i < ISO_RUN; i++) {
        float d_out[ISO_MAX_HEAD];
        const iso_word *words = w->values + i * shape.width;
        for (int d = 0; d < shape.size; d += ISO_LANES)
            v_store(d_out + d, shape.exact ? v_from_int(v_load_int16(words + d / 2)) : v_load(words + d));
        w->deltas[i] =
            i < run->count
                ? -(iso_dot(d_out, w->part + i * shape.channels, shape.size, 0) * w->d_out_scales[i])
                : 0;
    }
}

static void read_queries(const iso_call *call, const iso_run *run, int head, const workspace *w,
                         iso_tile_values tile)
{
    const head_shape shape = w->shape;
    iso_read_head_run(&call->in[0], shape, head, run->row, run->count, w->keys, w->scales);
    iso_transpose(w->keys, shape.width, ISO_RUN, shape.width, w->queries, ISO_RUN);
    pack_channels(w, w->keys, w->scales, w->query_mix);
    read_d_out(call, run, head, w, tile);
    iso_transpose(w->values, shape.width, ISO_RUN, shape.width, w->d_out, ISO_RUN);
    iso_mix_operand(shape, w->values, w->d_out_mix);
    for (int i = 0; i < ISO_RUN; i++) {
        w->scales[i] *= call->attrs.scalar * ISO_LOG2_E;
        w->log_sums[i] = i < run->count ? -iso_row(&call->in[3], run->row + i)[head] : 0;
    }
    memset(w->dq, 0, sizeof(float) * ISO_RUN * shape.channels);
}

/* Turns the scores in p and dP in ds into the weights of the mixes, and finds each query's largest ds. */
V_INLINE void weigh(bool exact, bool masks, const workspace *w, const iso_heads *h, const iso_run *queries,
                    int position, vec *peaks)
{
    const float *key_scales = w->key_scales, *value_scales = w->value_scales;
    for (int lane = 0; lane < ISO_RUN; lane += ISO_LANES) {
        const vec scale = v_load(w->scales + lane), log_sum = v_load(w->log_sums + lane);
        const vec d_out_scale = v_load(w->d_out_scales + lane), delta = v_load(w->deltas + lane);
        const int count = h->keys ? ISO_MIN(queries->count, h->queries - queries->position) : queries->count;
        const vec last = v_if_first(count - lane,
                                    h->keys ? v_set_int(iso_keys_seen(h, queries) - 1)
                                            : v_count_from(queries->position + lane),
                                    v_set_int(~0u));
        const vec first = h->window ? v_sub_int(last, v_set_int(h->window - 1)) : v_zero();
        vec peak = v_zero();
        float *p = w->p + lane, *ds = w->ds + lane;
        for (int j = 0; j < ISO_RUN; j++, p += ISO_RUN, ds += ISO_RUN) {
            const vec term = v_exp2_as(v_fma(v_mul(v_load(p), v_set(key_scales[j])), scale, log_sum), exact);
            vec weight = v_mul(term, d_out_scale);
            vec slope = v_mul(term, v_fma(v_mul(v_load(ds), v_set(value_scales[j])), d_out_scale, delta));
            if (masks) {
                const vec seen = v_if_seen(position + j, first, last, v_set_int(~0u), v_zero());
                weight = v_and(weight, seen), slope = v_and(slope, seen);
            }
            peak = v_max_abs(slope, peak);
            v_store(p, weight);
            v_store(ds, slope);
        }
        peaks[lane / ISO_LANES] = peak;
    }
}

/* Rounds each key's 64 weights, which lie along a row. */
static void pack_along(const float *weights, int keys, iso_word *words, float *scales)
{
    for (int first = 0; first < keys; first += ISO_LANES) {
        vec peaks[ISO_LANES];
        UNROLLED (int j = 0; j < ISO_LANES; j++) {
            peaks[j] = v_zero();
            UNROLLED (int i = 0; i < ISO_RUN; i += ISO_LANES)
                peaks[j] = v_max_abs(v_load(weights + (first + j) * ISO_RUN + i), peaks[j]);
        }
        v_store(scales + first, v_peak_scale(v_largest(peaks, true)));
    }
    float inverses[ISO_RUN];
    for (int first = 0; first < keys; first += ISO_LANES)
        v_store(inverses + first, v_inverse(v_load(scales + first)));
    for (int j = 0; j < keys; j++)
        UNROLLED (int i = 0; i < ISO_RUN; i += 2 * ISO_LANES) {
            const float *x = weights + j * ISO_RUN + i;
            v_store(words + (j * ISO_RUN + i) / 2,
                    v_narrow(v_round(v_load(x), v_set(inverses[j])),
                             v_round(v_load(x + ISO_LANES), v_set(inverses[j]))));
        }
}

/* Joins one mix for each key into its row of `sums`. */
static void mix_by_key(const workspace *w, const float *weights, int keys, int queries, const iso_word *mix,
                       const float *mix_scales, float *sums)
{
    const head_shape shape = w->shape;
    const bool exact = shape.exact;
    float scales[ISO_RUN];
    if (exact)
        pack_along(weights, keys, w->packed, scales);
    const broadcast rows = {exact ? (const void *)w->packed : weights, token_words(shape, ISO_RUN), 1};
    iso_multiply_words(kind_of(shape), rows, keys, mix, shape.channels, shape.size,
                       token_words(shape, queries), w->part, shape.channels);
    const float *part = w->part;
    for (int j = 0; j < keys; j++, sums += 2 * shape.channels, part += shape.channels) {
        const vec scale = v_set(exact ? scales[j] : 1);
        for (int d = 0; d < shape.size; d += ISO_LANES)
            v_store(sums + d,
                    v_fma(v_load(part + d), mix_scales ? v_mul(scale, v_load(mix_scales + d)) : scale,
                          v_load(sums + d)));
    }
}

static float *head_sums_at(const iso_call *call, const workspace *w, int head, int row)
{
    return w->head_sums + ((size_t)head * call->in[0].rows + row) * 2 * w->shape.channels;
}

static void join_runs(const iso_call *call, const iso_run *queries, const iso_run *keys, int head,
                      const workspace *w)
{
    const iso_heads *h = &call->attrs.heads;
    const head_shape shape = w->shape;
    const int kv_head = head / (h->heads / h->kv_heads);
    iso_read_head_run(&call->in[0], shape, h->heads + kv_head, keys->row, keys->count, w->keys,
                      w->key_scales);
    iso_read_head_run(&call->in[0], shape, h->heads + h->kv_heads + kv_head, keys->row, keys->count,
                      w->values, w->value_scales);
    /* On the diagonal, the first half of the queries sees none of the second half of the keys. */
    for (int lane = 0; lane < queries->count; lane += ISO_RUN / 2) {
        const int count =
            keys == queries && !h->keys ? ISO_MIN(keys->count, lane + ISO_RUN / 2) : keys->count;
        iso_multiply_words(kind_of(shape), (broadcast){w->keys, shape.width, 1}, count, w->queries + lane,
                           ISO_RUN, ISO_RUN / 2, shape.words, w->p + lane, ISO_RUN);
        iso_multiply_words(kind_of(shape), (broadcast){w->values, shape.width, 1}, count, w->d_out + lane,
                           ISO_RUN, ISO_RUN / 2, shape.words, w->ds + lane, ISO_RUN);
    }
    vec scales[ISO_RUN / ISO_LANES];
    if (!shape.exact)
        weigh(false, true, w, h, queries, keys->position, scales);
    else if (iso_keys_shared(h, queries->length, queries->position, ISO_RUN) < keys->position + ISO_RUN ||
             queries->count < ISO_RUN || iso_first_key(h, queries->position + ISO_RUN - 1) > keys->position)
        weigh(true, true, w, h, queries, keys->position, scales);
    else
        weigh(true, false, w, h, queries, keys->position, scales);

    float *sums = head_sums_at(call, w, head, keys->row);
    mix_by_key(w, w->ds, keys->count, queries->count, w->query_mix, channel_scales(w, w->query_mix), sums);
    mix_by_key(w, w->p, keys->count, queries->count, w->d_out_mix, NULL, sums + shape.channels);

    const iso_word *mix =
        w->key_mixes + ((keys - (const iso_run *)call->in[1].data) * h->kv_heads + kv_head) * w->mix_words;
    for (int v = 0; v < ISO_RUN / ISO_LANES; v++)
        scales[v] =
            shape.exact ? v_pack_down(w->ds + v * ISO_LANES, ISO_RUN, keys->count, scales[v]) : v_set(1);
    iso_multiply_words(kind_of(shape), (broadcast){mix, 1, shape.channels}, shape.size, w->ds, ISO_RUN,
                       queries->count, token_words(shape, keys->count), w->part, ISO_RUN);
    const float *mix_scales = channel_scales(w, mix), *part = w->part;
    float *dq = w->dq;
    for (int d = 0; d < shape.size; d++)
        UNROLLED (int v = 0; v < ISO_RUN / ISO_LANES; v++, dq += ISO_LANES, part += ISO_LANES)
            v_store(dq, v_fma(v_load(part), v_mul(scales[v], v_set(mix_scales[d])), v_load(dq)));
}

static void write_scaled(float *to, const float *from, int size, float factor)
{
    for (int d = 0; d < size; d += ISO_LANES)
        v_store_some(to + d, v_fma(v_load(from + d), v_set(factor), v_zero()), size - d);
}

/* A task for each run and head, of which those that start a document take all of it. */
static void take_document(const void *context, int task, const iso_worker *worker)
{
    const iso_call *call = context;
    const iso_heads *h = &call->attrs.heads;
    const int head = task % h->heads;
    const iso_run *first = (const iso_run *)call->in[1].data + task / h->heads;
    if (!first->length || first->position)
        return;
    const workspace w = workspace_of(call, worker);
    memset(head_sums_at(call, &w, head, first->row), 0, sizeof(float) * 2 * w.shape.channels * first->length);
    for (const iso_run *queries = first; queries < first + ISO_CEIL_DIV(first->length, ISO_RUN); queries++) {
        read_queries(call, queries, head, &w, worker->scratch);
        for (int row = queries->row; row < queries->row + queries->count; row++) {
            fetch_lines(iso_row(&call->out[0], row) + head * w.shape.size, w.shape.size, true);
            fetch_lines(iso_row(&call->in[4], row + ISO_RUN) + head * w.shape.size, w.shape.size, false);
        }
        for (const iso_run *keys = first + iso_first_key(h, queries->position) / ISO_RUN;
             keys < first + ISO_CEIL_DIV(iso_keys_seen(h, queries), ISO_RUN); keys++)
            join_runs(call, queries, keys, head, &w);
        iso_transpose(w.dq, ISO_RUN, w.shape.size, queries->count, w.part, w.shape.channels);
        for (int i = 0; i < queries->count; i++)
            write_scaled(iso_row(&call->out[0], queries->row + i) + head * w.shape.size,
                         w.part + i * w.shape.channels, w.shape.size, call->attrs.scalar);
    }
}

static void add_heads(const void *context, int task, const iso_worker *worker)
{
    const iso_call *call = context;
    const iso_heads *h = &call->attrs.heads;
    const iso_run *run = (const iso_run *)call->in[1].data + task;
    const workspace w = workspace_of(call, worker);
    const int group = h->heads / h->kv_heads, size = w.shape.size;
    for (int n = 0; !run->length && n < 3 && call->out[n].type; n++)
        memset(iso_row(&call->out[n], run->row), 0, sizeof(float) * run->count * call->out[n].cols);
    for (int kv_head = 0; run->length && kv_head < h->kv_heads; kv_head++)
        for (int row = run->row; row < run->row + run->count; row++) {
            float *sums = head_sums_at(call, &w, kv_head * group, row);
            const int cols[] = {(h->heads + kv_head) * size, (h->heads + h->kv_heads + kv_head) * size};
            for (int part = 0; part < 2; part++)
                fetch_lines(iso_dqkv_at(call, row + 8, cols[part]), size, true);
            for (int head = 1; head < group; head++)
                for (int d = 0; d < 2 * w.shape.channels; d += ISO_LANES)
                    v_store(sums + d, v_add(v_load(sums + d),
                                            v_load(head_sums_at(call, &w, kv_head * group + head, row) + d)));
            write_scaled(iso_dqkv_at(call, row, cols[0]), sums, size, call->attrs.scalar);
            write_scaled(iso_dqkv_at(call, row, cols[1]), sums + w.shape.channels, size, 1);
        }
}

void iso_attention_grad(const iso_call *call, const iso_cpu *cpu)
{
    const int runs = iso_live(&call->in[1]);
    iso_pool_run(cpu->pool, runs * call->attrs.heads.kv_heads, SIZE_MAX, prepare_keys, call);
    iso_pool_run(cpu->pool, runs * call->attrs.heads.heads, SIZE_MAX, take_document, call);
    iso_pool_run(cpu->pool, runs, SIZE_MAX, add_heads, call);
}
