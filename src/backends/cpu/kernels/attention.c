/* Attention, forward. A task is one run of queries and one key head. The lanes are the queries of all the
 * heads that share those keys, so every maximum and sum of the softmax runs down a column. */
#include "attention_few.h"
#include "heads.h"

enum { BAND = MICRO_VECS * ISO_LANES }; /* lanes that go through a run of keys together */

typedef struct {
    head_shape shape;
    int lanes;
    iso_word *queries;         /* [band][word][lane] */
    float *o;                  /* [band][channel][lane] */
    float *scales, *top, *sum; /* [lane] */
    int32_t *first, *last;     /* [lane]: the positions that it sees */
    iso_word *keys, *values, *mix;
    float *key_scales, *value_scales, *weights, *part;
} workspace;

static workspace carve_workspace(const iso_call *call, carver *c)
{
    const iso_heads *h = &call->attrs.heads;
    const size_t lanes = ISO_ROUND_UP(ISO_MIN(ISO_RUN, call->in[0].rows) * (h->heads / h->kv_heads), BAND);
    workspace w = {head_shape_of(call)};
    const size_t channels = w.shape.channels;
    w.queries = carve(c, lanes * w.shape.width), w.o = carve(c, lanes * channels);
    w.scales = carve(c, lanes), w.top = carve(c, lanes), w.sum = carve(c, lanes);
    w.first = carve(c, lanes), w.last = carve(c, lanes);
    w.keys = carve(c, ISO_RUN * w.shape.width), w.values = carve(c, ISO_RUN * w.shape.width);
    w.mix = carve(c, ISO_RUN * channels), w.part = carve(c, BAND * channels),
    w.weights = carve(c, ISO_RUN * BAND);
    w.key_scales = carve(c, ISO_RUN), w.value_scales = carve(c, ISO_RUN);
    return w;
}

static size_t workspace_floats(const iso_call *call)
{
    carver c = {.measuring = true};
    carve_workspace(call, &c);
    return c.used;
}

size_t iso_attention_scratch(const iso_call *call, int threads)
{
    return ISO_MAX(workspace_floats(call) * sizeof(float) * threads, iso_attend_few_scratch(call));
}

/* Lane n is query n % count of the group's head n / count. Spare lanes repeat the last query's positions. */
static void read_queries(const iso_call *call, const iso_run *run, int first_head, workspace *w)
{
    const head_shape shape = w->shape;
    for (int band = 0; band < w->lanes; band += BAND) {
        memset(w->keys, 0, sizeof(iso_word) * BAND * shape.width);
        for (int n = band, count; n < ISO_MIN(w->lanes, band + BAND); n += count) {
            count = ISO_MIN(run->count - n % run->count, band + BAND - n);
            iso_read_head(&call->in[0], shape, first_head + n / run->count, run->row + n % run->count, count,
                          w->keys + (n - band) * shape.width, shape.width, w->scales + n);
        }
        iso_transpose(w->keys, shape.width, BAND, shape.width, w->queries + band * shape.width, BAND);
    }
    const int padded = ISO_ROUND_UP(w->lanes, BAND);
    for (int n = 0, i = 0; n < padded; n++, i = n >= w->lanes        ? run->count - 1
                                                : i + 1 < run->count ? i + 1
                                                                     : 0) {
        w->scales[n] = n < w->lanes ? w->scales[n] * (call->attrs.scalar * ISO_LOG2_E) : 1;
        w->last[n] = iso_key_end(&call->attrs.heads, run->length, run->position + i) - 1;
        w->first[n] = iso_first_key(&call->attrs.heads, run->position + i);
        w->top[n] = -INFINITY, w->sum[n] = 0;
    }
    memset(w->o, 0, sizeof(float) * padded * shape.channels);
}

/* Turns one vector's scores into a mix's weights, joins the softmax, and gives what the join of o needs. */
V_INLINE void weigh(bool exact, bool masks, const workspace *w, int lane, int position, int count,
                    vec *before, vec *factor)
{
    float *weights = w->weights + lane % BAND;
    const float *key_scales = w->key_scales, *value_scales = w->value_scales;
    const vec first = v_load(w->first + lane), last = v_load(w->last + lane),
              scale = v_load(w->scales + lane);
    vec most[2] = {v_set(-INFINITY), v_set(-INFINITY)};
    for (int j = 0; j < count; j += 2)
        UNROLLED (int k = j; k < j + 2; k++) {
            const vec u = v_mul(v_load(weights + k * BAND), v_set(key_scales[k]));
            v_store(weights + k * BAND, u);
            most[k - j] =
                v_max(masks ? v_if_seen(position + k, first, last, u, most[k - j]) : u, most[k - j]);
        }
    const vec top = v_ceil(v_mul(v_max(most[0], most[1]), scale)), shift = v_negate(top);
    vec chains[ISO_LANES], peak = v_zero();
    UNROLLED (int k = 0; k < ISO_LANES; k++)
        chains[k] = v_zero();
    for (int j = 0; j < count; j += ISO_LANES)
        UNROLLED (int k = 0; k < ISO_LANES; k++) {
            vec term = v_exp2_as(v_fma(v_load(weights + (j + k) * BAND), scale, shift), exact);
            vec weight = v_mul(term, v_set(value_scales[j + k]));
            if (masks) {
                const vec seen = v_if_seen(position + j + k, first, last, v_set_int(~0u), v_zero());
                term = v_and(term, seen), weight = v_and(weight, seen);
            }
            chains[k] = v_add(chains[k], term);
            peak = v_max_abs(weight, peak); /* past 2^31, a score can give a negative term */
            v_store(weights + (j + k) * BAND, weight);
        }
    const vec old_top = v_load(w->top + lane), joined = v_max(top, old_top), now = v_pow2(v_sub(top, joined));
    *before = v_pow2(v_sub(old_top, joined));
    *factor = exact ? v_mul(v_pack_down(weights, BAND, count, peak), now) : now;
    v_store(w->top + lane, joined);
    v_store(w->sum + lane, v_fma(v_join_chains(chains), now, v_mul(v_load(w->sum + lane), *before)));
}

static void join_band(const workspace *w, int band, int position)
{
    const head_shape shape = w->shape;
    const int lanes = ISO_MIN(BAND, w->lanes - band);
    int lowest = INT32_MAX, highest = 0, latest_first = 0;
    for (int n = band; n < band + BAND; n++) {
        lowest = ISO_MIN(lowest, w->last[n]), highest = ISO_MAX(highest, w->last[n]);
        latest_first = ISO_MAX(latest_first, w->first[n]);
    }
    const int count = ISO_MIN(ISO_RUN, ISO_ROUND_UP(highest + 1 - position, ISO_LANES));
    if (count <= 0)
        return;
    const bool masks = lowest < position + count - 1 || latest_first > position;
    iso_multiply_words(kind_of(shape), (broadcast){w->keys, shape.width, 1}, count,
                       w->queries + band * shape.width, BAND, lanes, shape.words, w->weights, BAND);
    vec before[MICRO_VECS], factor[MICRO_VECS];
    for (int v = 0; v * ISO_LANES < lanes; v++)
        if (!shape.exact)
            weigh(false, true, w, band + v * ISO_LANES, position, count, &before[v], &factor[v]);
        else if (masks)
            weigh(true, true, w, band + v * ISO_LANES, position, count, &before[v], &factor[v]);
        else
            weigh(true, false, w, band + v * ISO_LANES, position, count, &before[v], &factor[v]);
    iso_multiply_words(kind_of(shape), (broadcast){w->mix, 1, shape.channels}, shape.size, w->weights, BAND,
                       lanes, token_words(shape, count), w->part, BAND);
    float *o = w->o + band * shape.channels;
    const float *part = w->part;
    for (int v = 0; v * ISO_LANES < lanes; v++)
        for (int at = v * ISO_LANES; at < shape.size * BAND; at += BAND)
            v_store(o + at, v_fma(v_load(part + at), factor[v], v_mul(v_load(o + at), before[v])));
}

static int key_row(const iso_call *call, const iso_run *run, int position)
{
    return call->in[3].type ? ((const int32_t *)call->in[2].data)[run->pages + position / ISO_RUN] * ISO_RUN
                            : run->row - run->position + position;
}

static void read_keys(const iso_call *call, const iso_run *run, int kv_head, int position, workspace *w)
{
    const iso_heads *h = &call->attrs.heads;
    const iso_view *from = &call->in[call->in[3].type ? 3 : 0];
    const int row = key_row(call, run, position), head = (call->in[3].type ? 0 : h->heads) + kv_head;
    const int count = ISO_MIN(ISO_RUN, run->length - position);
    iso_read_head_run(from, w->shape, head, row, count, w->keys, w->key_scales);
    iso_read_head_run(from, w->shape, head + h->kv_heads, row, count, w->values, w->value_scales);
    for (int part = 0; w->shape.exact && position + ISO_RUN < iso_keys_seen(h, run) && part < 2; part++) {
        const iso_slabs slabs = iso_slabs_of(from);
        const int slab = head + part * h->kv_heads, next = key_row(call, run, position + ISO_RUN);
        fetch_lines(iso_slab_row(&slabs, slab, next), ISO_RUN * slabs.width, false);
        fetch_lines(iso_slab_scale(&slabs, slab, next), ISO_RUN, false);
    }
    iso_mix_operand(w->shape, w->values, w->mix);
}

static void write_results(const iso_call *call, const iso_run *run, int first_head, const workspace *w)
{
    const head_shape shape = w->shape;
    for (int n = 0, i = 0, head = first_head; n < w->lanes; n++) {
        if (n % BAND == 0)
            iso_transpose(w->o + n * shape.channels, BAND, shape.size, BAND, w->part, shape.channels);
        const iso_softmax s = iso_attends(&call->attrs.heads, run, i) ? (iso_softmax){w->top[n], w->sum[n]}
                                                                      : (iso_softmax){0, 1};
        iso_row(&call->out[1], run->row + i)[head] = s.top + iso_log2(s.sum);
        float *o = iso_row(&call->out[0], run->row + i) + head * shape.size;
        for (int d = 0; d < shape.size; d += ISO_LANES)
            v_store_some(o + d,
                         v_fma(v_load(w->part + n % BAND * shape.channels + d), v_set(1 / s.sum), v_zero()),
                         shape.size - d);
        if (++i == run->count)
            i = 0, head++;
    }
}

static void attend(const void *context, int task, const iso_worker *worker)
{
    const iso_call *call = context;
    const iso_heads *h = &call->attrs.heads;
    const int kv_head = task % h->kv_heads, group = h->heads / h->kv_heads;
    const iso_run *run = (const iso_run *)call->in[1].data + task / h->kv_heads;
    if (iso_has_few_queries(call, run))
        return;
    carver c = {call->scratch, workspace_floats(call) * worker->index};
    workspace w = carve_workspace(call, &c);
    w.lanes = run->count * group;
    read_queries(call, run, kv_head * group, &w);
    for (int i = 0; i < run->count; i++)
        fetch_lines(iso_row(&call->out[0], run->row + i) + kv_head * group * h->head_size,
                    group * h->head_size, true);
    for (int at = w.first[0] / ISO_RUN * ISO_RUN; at < iso_keys_seen(h, run); at += ISO_RUN) {
        read_keys(call, run, kv_head, at, &w);
        for (int band = 0; band < w.lanes; band += BAND)
            join_band(&w, band, at);
    }
    write_results(call, run, kv_head * group, &w);
}

void iso_attention(const iso_call *call, const iso_cpu *cpu)
{
    if (!iso_attend_few(call, cpu))
        iso_pool_run(cpu->pool, iso_live(&call->in[1]) * call->attrs.heads.kv_heads, SIZE_MAX, attend, call);
}
