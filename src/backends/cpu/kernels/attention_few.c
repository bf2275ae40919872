/* Attention over a packed cache for a run of few queries, as in decoding. The lanes are keys, which are read
 * in place, once for all the heads that share them. A unit is one run of queries and one key head. When units
 * are too few for the threads, their runs of keys are shared out first, and wait in scratch to be joined. */
#include "attention_few.h"

enum { VECS = ISO_RUN / ISO_LANES, SPAN = 4 /* runs of keys in a shared-out task */, MOST_WAITING = 1 << 14 };

/* What one run of keys gives one query. For each 32 channels, `part` has the even ones and then the odd. */
typedef struct {
    _Alignas(LINE_BYTES) float top;
    float sum, scale;
    bool seen;
    _Alignas(LINE_BYTES) int32_t part[];
} share;

typedef struct {
    const iso_call *call;
    iso_slabs cache;
    int group;
    int waiting, queries; /* the runs of keys that each unit has in scratch, and the shares of each */
} job;

/* Query n is row n / group of the run, in the group's head n % group. */
typedef struct {
    const iso_run *run;
    int kv_head, count, first_position;
    const iso_word *words[FEW_QUERIES];
    float scales[FEW_QUERIES];
    int first[FEW_QUERIES], last[FEW_QUERIES];
} unit;

static size_t share_bytes(int width)
{
    return sizeof(share) + 2 * sizeof(int32_t) * width;
}

static share *share_at(const job *j, void *shares, size_t index)
{
    return (share *)((char *)shares + index * share_bytes(j->cache.width));
}

static size_t most_waiting(const iso_call *call)
{
    const size_t queries = (size_t)call->attrs.heads.heads * ISO_MIN(call->in[0].rows, FEW_QUERIES);
    return ISO_MIN(MOST_WAITING, call->in[3].rows / ISO_RUN * queries);
}

size_t iso_attend_few_scratch(const iso_call *call)
{
    return call->in[3].type == ISO_PACKED_CACHE
               ? most_waiting(call) * share_bytes(iso_slabs_of(&call->in[3]).width)
               : 0;
}

static int first_position(const iso_call *call, const iso_run *run)
{
    return iso_first_key(&call->attrs.heads, run->position) / ISO_RUN * ISO_RUN;
}

static bool open_unit(const job *j, int index, unit *u)
{
    const iso_call *call = j->call;
    const iso_heads *h = &call->attrs.heads;
    const iso_slabs pack = iso_slabs_of(&call->in[0]);
    u->run = (const iso_run *)call->in[1].data + index / h->kv_heads;
    if (!iso_has_few_queries(call, u->run))
        return false;
    u->kv_head = index % h->kv_heads, u->count = u->run->count * j->group;
    u->first_position = first_position(call, u->run);
    for (int n = 0; n < u->count; n++) {
        const int i = n / j->group, head = u->kv_head * j->group + n % j->group;
        u->words[n] = iso_slab_row(&pack, head, u->run->row + i);
        u->scales[n] = *iso_slab_scale(&pack, head, u->run->row + i) * (call->attrs.scalar * ISO_LOG2_E);
        u->last[n] = u->run->position + i, u->first[n] = iso_first_key(h, u->last[n]);
    }
    return true;
}

/* 16 words of 16 rows. The same of the next run of keys, `ahead` words on, is fetched meanwhile. */
V_INLINE void load_square(const iso_word *from, int width, ptrdiff_t ahead, vec square[ISO_LANES])
{
    UNROLLED (int i = 0; i < ISO_LANES; i++, from += width) {
        square[i] = v_load(from);
        __builtin_prefetch(from + ahead);
    }
}

V_INLINE void find_scores(const unit *u, const iso_word *keys, int width, int count, ptrdiff_t ahead,
                          vec scores[][VECS])
{
    for (int v = 0; v * ISO_LANES < count; v++)
        for (int w = 0; w < width; w += ISO_LANES) {
            vec square[ISO_LANES];
            load_square(keys + v * ISO_LANES * width + w, width, ahead, square);
            v_transpose(square);
            for (int n = 0; n < u->count; n++) {
                vec sums[2] = {w ? scores[n][v] : v_zero(), v_zero()};
                UNROLLED (int i = 0; i < ISO_LANES; i++)
                    sums[i % 2] = v_dot(sums[i % 2], v_set_int(u->words[n][w + i]), square[i]);
                scores[n][v] = v_add_int(sums[0], sums[1]);
            }
        }
}

/* Turns one query's scores into a mix's weights, which take their place as words. */
V_INLINE void weigh(const unit *u, int n, int position, const float *key_scales, const float *value_scales,
                    vec x[VECS], share *s)
{
    const vec first = v_set_int(u->first[n] - position), end = v_set_int(u->last[n] + 1 - position),
              scale = v_set(u->scales[n]);
    vec seen[VECS], most = v_set(-INFINITY), chains = v_zero(), peak = v_zero();
    UNROLLED (int v = 0; v < VECS; v++) {
        const vec keys = v_count_from(v * ISO_LANES);
        seen[v] = v_if_less(keys, first, v_zero(), v_if_less(keys, end, v_set_int(~0u), v_zero()));
        x[v] = v_mul(v_from_int(x[v]), v_load(key_scales + v * ISO_LANES));
        most = v_max(v_select(seen[v], x[v], most), most);
    }
    const vec top = v_ceil(v_mul(v_spread_largest(most, false), scale));
    UNROLLED (int v = 0; v < VECS; v++) {
        const vec term = v_exp2_as(v_fma(x[v], scale, v_negate(top)), true);
        chains = v_add(chains, v_and(term, seen[v]));
        x[v] = v_and(v_mul(term, v_load(value_scales + v * ISO_LANES)), seen[v]);
        peak = v_max_abs(x[v], peak);
    }
    const vec step = v_peak_scale(v_spread_largest(peak, true)), inverse = v_inverse(step);
    UNROLLED (int v = 0; v < VECS; v += 2)
        x[v / 2] = v_narrow(v_round(x[v], inverse), v_round(x[v + 1], inverse));
    s->top = v_first_lane(top), s->sum = v_sum(chains), s->scale = v_first_lane(step);
    s->seen = u->first[n] < position + ISO_RUN;
}

V_INLINE void mix(const job *j, const unit *u, const iso_word *values, int count, ptrdiff_t ahead,
                  vec weights[][VECS], void *shares)
{
    const int width = j->cache.width;
    for (int first = 0; first < count; first += ISO_LANES)
        for (int w = 0; w < width; w += ISO_LANES) {
            vec square[ISO_LANES];
            load_square(values + first * width + w, width, ahead, square);
            UNROLLED (int i = 0; i < ISO_LANES; i += 2) {
                const vec a = square[i], b = square[i + 1];
                square[i] = v_pair(a, b);
                square[i + 1] = v_or(v_shift_right(a, 16), v_and(b, v_set_int(0xffff0000)));
            }
            for (int n = 0; n < u->count; n++) {
                int32_t *part = share_at(j, shares, n)->part + 2 * w;
                vec sums[2] = {first ? v_load(part) : v_zero(), first ? v_load(part + ISO_LANES) : v_zero()};
                UNROLLED (int i = 0; i < ISO_LANES; i++)
                    sums[i % 2] = v_dot(
                        sums[i % 2], v_set_int(((const iso_word *)weights[n])[(first + i) / 2]), square[i]);
                v_store(part, sums[0]), v_store(part + ISO_LANES, sums[1]);
            }
        }
}

static int key_row(const iso_call *call, const iso_run *run, int position)
{
    return ((const int32_t *)call->in[2].data)[run->pages + position / ISO_RUN] * ISO_RUN;
}

/* How many rows on, counting through the slabs, lie the keys that are read next: this unit's, or the next's.
 */
static ptrdiff_t rows_to_next(const job *j, const unit *u, int position)
{
    const iso_call *call = j->call;
    const int row = key_row(call, u->run, position);
    if (position + ISO_RUN <= u->run->position)
        return key_row(call, u->run, position + ISO_RUN) - row;
    const int head = (u->kv_head + 1) % call->attrs.heads.kv_heads;
    const iso_run *run = u->run + !head;
    if (run == (const iso_run *)call->in[1].data + iso_live(&call->in[1]) || !run->length)
        return 0;
    return (head - u->kv_head) * (ptrdiff_t)j->cache.rows + key_row(call, run, first_position(call, run)) -
           row;
}

static void find_shares(const job *j, const unit *u, int position, void *shares)
{
    const iso_slabs *cache = &j->cache;
    const int row = key_row(j->call, u->run, position);
    const int count = ISO_MIN(ISO_RUN, u->last[u->count - 1] + 1 - position);
    const int keys = u->kv_head, values = keys + j->call->attrs.heads.kv_heads;
    const ptrdiff_t next = rows_to_next(j, u, position), ahead = next * cache->width;
    fetch_lines(iso_slab_scale(cache, keys, row) + next, ISO_RUN, false);
    fetch_lines(iso_slab_scale(cache, values, row) + next, ISO_RUN, false);
    vec scores[FEW_QUERIES][VECS];
    /* The loops below fetch only as many rows as they read. */
    const int read = ISO_ROUND_UP(count, ISO_LANES);
    for (int slab = keys; position && slab <= values; slab += values - keys)
        fetch_lines(iso_slab_row(cache, slab, row + read) + ahead, (size_t)(ISO_RUN - read) * cache->width,
                    false);
    if (count < ISO_RUN)
        memset(scores, 0, u->count * sizeof *scores);
    find_scores(u, iso_slab_row(cache, keys, row), cache->width, count, ahead, scores);
    for (int n = 0; n < u->count; n++)
        weigh(u, n, position, iso_slab_scale(cache, keys, row), iso_slab_scale(cache, values, row), scores[n],
              share_at(j, shares, n));
    mix(j, u, iso_slab_row(cache, values, row), count, ahead, scores, shares);
}

static void *waiting_shares(const job *j, int index, int key_run)
{
    return share_at(j, j->call->scratch, ((size_t)index * j->waiting + key_run) * j->queries);
}

static void share_out(const void *context, int task, const iso_worker *worker)
{
    (void)worker;
    const job *j = context;
    const int spans = ISO_CEIL_DIV(j->waiting, SPAN), first = task % spans * SPAN;
    unit u;
    if (!open_unit(j, task / spans, &u))
        return;
    for (int n = first; n < ISO_MIN(first + SPAN, j->waiting); n++)
        if (u.first_position + n * ISO_RUN <= u.run->position)
            find_shares(j, &u, u.first_position + n * ISO_RUN, waiting_shares(j, task / spans, n));
}

V_INLINE void join_share(const share *s, int channels, iso_softmax *softmax, float *o)
{
    const float top = iso_max(s->top, softmax->top), before = iso_pow2(softmax->top - top),
                now = iso_pow2(s->top - top);
    *softmax = (iso_softmax){top, fmaf(s->sum, now, softmax->sum * before)};
    for (int d = 0; d < channels; d += ISO_LANES)
        v_store(o + d, v_fma(v_from_int(v_load(s->part + d)), v_set(s->scale * now),
                             v_mul(v_load(o + d), v_set(before))));
}

static void write_result(const iso_call *call, int row, int head, iso_softmax s, const float *o)
{
    const int size = call->attrs.heads.head_size;
    const float inverse = 1 / s.sum;
    float *to = iso_row(&call->out[0], row) + head * size;
    iso_row(&call->out[1], row)[head] = s.top + iso_log2(s.sum);
    for (int first = 0; first < size; first += 2 * ISO_LANES, o += 2 * ISO_LANES, to += 2 * ISO_LANES)
        for (int i = 0; i < ISO_MIN(ISO_LANES, (size - first) / 2); i++)
            to[2 * i] = fmaf(o[i], inverse, 0), to[2 * i + 1] = fmaf(o[ISO_LANES + i], inverse, 0);
}

static void attend(const void *context, int task, const iso_worker *worker)
{
    const job *j = context;
    const int channels = 2 * j->cache.width;
    unit u;
    if (!open_unit(j, task, &u))
        return;
    iso_softmax softmaxes[FEW_QUERIES];
    float *o = memset(worker->scratch, 0, sizeof *o * u.count * channels);
    for (int n = 0; n < FEW_QUERIES; n++)
        softmaxes[n] = (iso_softmax){-INFINITY, 0};
    for (int at = u.first_position, key_run = 0; at <= u.run->position; at += ISO_RUN, key_run++) {
        void *shares = key_run < j->waiting ? waiting_shares(j, task, key_run) : o + u.count * channels;
        if (key_run >= j->waiting)
            find_shares(j, &u, at, shares);
        for (int n = 0; n < u.count; n++)
            if (share_at(j, shares, n)->seen)
                join_share(share_at(j, shares, n), channels, &softmaxes[n], o + n * channels);
    }
    for (int n = 0; n < u.count; n++)
        write_result(j->call, u.run->row + n / j->group, u.kv_head * j->group + n % j->group, softmaxes[n],
                     o + n * channels);
}

bool iso_attend_few(const iso_call *call, const iso_cpu *cpu)
{
    const iso_heads *h = &call->attrs.heads;
    const iso_run *runs = call->in[1].data;
    const int count = iso_live(&call->in[1]), units = count * h->kv_heads,
              threads = iso_pool_threads(cpu->pool);
    int few = 0, longest = 0, rows = 1;
    size_t values = 0;
    for (const iso_run *run = runs; run < runs + count; run++)
        if (iso_has_few_queries(call, run)) {
            const int keys = run->position + run->count - first_position(call, run);
            few++, longest = ISO_MAX(longest, ISO_CEIL_DIV(keys, ISO_RUN)), rows = ISO_MAX(rows, run->count);
            values += (size_t)keys * call->in[3].cols;
        }
    if (!few)
        return false;
    const int group = h->heads / h->kv_heads;
    job j = {call, iso_slabs_of(&call->in[3]), group, 0, rows * group};
    if (longest > SPAN && units < 4 * threads && h->kv_heads % threads) {
        j.waiting = (int)ISO_MIN((size_t)longest, most_waiting(call) / count / h->heads / rows);
        iso_pool_run(cpu->pool, units * ISO_CEIL_DIV(j.waiting, SPAN), values, share_out, &j);
    }
    iso_pool_run(cpu->pool, units, values, attend, &j);
    return few == count;
}
