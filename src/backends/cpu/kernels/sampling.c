/* Drawing and scoring tokens, penalties and alternatives. Most logits are far below the largest, so each pass
 * after the first goes by the largest of each block and skips the blocks that cannot matter. */
#include <float.h>

#include "logits.h"
#include "ops/shaping.h"

/* One row, and its worker's scratch. */
typedef struct {
    const float *logits;
    int count, blocks;
    float most, sharpness;
    uint64_t *weights; /* of each block */
    float *maxima, *candidates;
} surveyed;

static size_t worker_bytes(const iso_call *call)
{
    const size_t candidates =
        call->kind == ISO_OP_SAMPLE || call->kind == ISO_OP_ALTERNATIVES ? 0 : ISO_BLOCK;
    return padded_blocks(call) * (sizeof(uint64_t) + (1 + candidates) * sizeof(float));
}

size_t iso_sampling_scratch(const iso_call *call, int threads)
{
    return worker_bytes(call) * threads;
}

static void *own_scratch(const iso_call *call, const iso_worker *worker)
{
    return (char *)call->scratch + worker_bytes(call) * worker->index;
}

static surveyed survey(const iso_call *call, const float *logits, const iso_worker *worker)
{
    const int count = call->in[0].cols;
    surveyed s = {logits, count, ISO_CEIL_DIV(count, ISO_BLOCK), .weights = own_scratch(call, worker)};
    s.maxima = (float *)(s.weights + padded_blocks(call));
    s.candidates = s.maxima + padded_blocks(call);
    int at = 0;
    for (; at + SPAN <= count; at += SPAN)
        v_store(s.maxima + at / ISO_BLOCK, block_maxima(logits + at, SPAN));
    if (at < count)
        v_store(s.maxima + at / ISO_BLOCK, block_maxima(logits + at, count - at));
    s.most = largest(s.maxima, s.blocks) + 0;
    return s;
}

/* Sums of whole numbers up to 2^30: modulo 2^32, and without their low 16 bits. */
typedef struct {
    vec wrapped, high;
} tally;

V_INLINE void add_to(tally *t, vec terms)
{
    t->wrapped = v_add_int(t->wrapped, terms);
    t->high = v_add_int(t->high, v_shift_right(terms, 16));
}

/* Of at most 2^16 terms in all. */
V_INLINE uint64_t total_of(tally t)
{
    const uint64_t high = (uint64_t)v_sum_int(t.high) << 16;
    return high + (uint32_t)(v_sum_int(t.wrapped) - high);
}

/* Adds up iso_sample_weight, and perhaps iso_surprise_weight, over the logits from `least` up. */
V_INLINE uint64_t weigh_some(const surveyed *s, const float *logits, int count, float least,
                             uint64_t *surprise)
{
    const vec most = v_set(s->most), sharpness = v_set(s->sharpness);
    tally weights = {v_zero(), v_zero()}, surprises = weights;
    for (int j = 0; j < count; j += ISO_LANES) {
        const vec x = load_logits(logits + j, count - j);
        const vec exponent = v_max(v_mul(v_sub(x, most), sharpness), v_set(-127));
        const vec weight = v_and(v_mul(v_exp2(exponent), v_set(0x1p30f)), v_at_most(v_set(least), x));
        add_to(&weights, v_floor_int(weight));
        if (surprise)
            add_to(&surprises, v_floor_int(v_mul(weight, v_negate(exponent))));
    }
    if (surprise)
        *surprise += total_of(surprises);
    return total_of(weights);
}

static uint64_t weigh_list(const surveyed *s, const float *logits, int count, float least)
{
    enum { PIECE = 1 << 16 };
    uint64_t total = 0;
    for (int at = 0; at < count; at += PIECE)
        total += weigh_some(s, logits + at, ISO_MIN(PIECE, count - at), least, NULL);
    return total;
}

static iso_kept weigh_blocks(const surveyed *s, float least, bool entropy)
{
    iso_kept kept = {s->most, least};
    for (int b = 0; b < s->blocks; b++) {
        const float *logits = s->logits + b * ISO_BLOCK;
        const int count = ISO_MIN(ISO_BLOCK, s->count - b * ISO_BLOCK);
        if (s->maxima[b] < least || iso_is_negligible(s->maxima[b], s->most, s->sharpness))
            s->weights[b] = 0;
        else if (count < ISO_BLOCK)
            s->weights[b] = weigh_some(s, logits, count, least, &kept.surprise);
        else if (entropy)
            s->weights[b] = weigh_some(s, logits, ISO_BLOCK, least, &kept.surprise);
        else
            s->weights[b] = weigh_some(s, logits, ISO_BLOCK, least, NULL);
        kept.weight += s->weights[b];
    }
    return kept;
}

static uint64_t count_list(const float *logits, int count, float least)
{
    vec minus_counts = v_zero();
    for (int j = 0; j < count; j += ISO_LANES)
        minus_counts = v_add_int(minus_counts, v_at_most(v_set(least), load_logits(logits + j, count - j)));
    return 0u - v_sum_int(minus_counts);
}

/* Appends the finite logits from `low` to `high` to a list, which may be where they are. */
V_INLINE int append_between(float *list, int length, const float *logits, int count, float low, float high)
{
    for (int j = 0; j < count; j += ISO_LANES) {
        const vec x = load_logits(logits + j, count - j);
        length +=
            v_store_chosen(list + length, x, v_and(v_at_most(v_set(low), x), v_at_most(x, v_set(high))));
    }
    return length;
}

static float smallest(const float *list, int count)
{
    float lanes[ISO_LANES];
    vec most = v_set(-INFINITY);
    for (int j = 0; j < count; j += ISO_LANES)
        most = v_max(v_if_first(count - j, v_negate(v_load_some(list + j, count - j)), most), most);
    v_store(lanes, most);
    return -largest(lanes, ISO_LANES);
}

/* The highest candidate from which on they have the `needed` weight, or number; -inf if all have less.
 * Each round halves the range of values that it can lie in, and drops the candidates outside. */
static float crossing(const surveyed *s, int count, uint64_t needed, bool by_weight)
{
    float *list = s->candidates;
    while (count) {
        const float low = smallest(list, count), high = largest(list, count), middle = low / 2 + high / 2;
        const float pivot = middle > low && middle < high ? middle : high;
        const uint64_t above = by_weight ? weigh_list(s, list, count, pivot) : count_list(list, count, pivot);
        if (above < needed) {
            needed -= above;
            count = append_between(list, 0, list, count, low, nextafterf(pivot, -INFINITY));
        } else if (pivot < high) {
            count = append_between(list, 0, list, count, pivot, high);
        } else {
            return pivot + 0;
        }
    }
    return -INFINITY;
}

/* The same among the row's logits from `least` up. The blocks' maxima are some of those, so their own
 * crossing is no higher, and it leaves few candidates. */
static float threshold(const surveyed *s, float least, uint64_t needed, bool by_weight)
{
    least = iso_max(least, -FLT_MAX);
    const int maxima = append_between(s->candidates, 0, s->maxima, s->blocks, least, s->most);
    least = iso_max(crossing(s, maxima, needed, by_weight), least);
    int count = 0;
    for (int b = 0; b < s->blocks; b++)
        if (s->maxima[b] >= least)
            count = append_between(s->candidates, count, s->logits + b * ISO_BLOCK,
                                   ISO_MIN(ISO_BLOCK, s->count - b * ISO_BLOCK), least, s->most);
    return crossing(s, count, needed, by_weight);
}

static float least_kept(const surveyed *s, iso_shaping shaping)
{
    float least = -INFINITY;
    if (!isfinite(s->most))
        return least;
    if (shaping.top_k)
        least = threshold(s, least, shaping.top_k, false);
    if (shaping.top_p != 0) {
        const uint64_t total = weigh_blocks(s, least, false).weight;
        const uint64_t needed = iso_top_p_weight(shaping.top_p, total);
        least = threshold(s, iso_max(iso_top_p_bound(total - needed, s->count, s->most, s->sharpness), least),
                          needed, true);
    }
    return iso_max(iso_min_p_floor(shaping, s->most), least);
}

static int32_t first_likeliest(const surveyed *s)
{
    for (int b = 0; b < s->blocks; b++)
        for (int id = b * ISO_BLOCK; s->maxima[b] == s->most && id < ISO_MIN(s->count, (b + 1) * ISO_BLOCK);
             id++)
            if (s->logits[id] == s->most)
                return id;
    return 0;
}

static int32_t draw_token(const surveyed *s, iso_kept kept, iso_sampling sampling)
{
    if (!kept.weight)
        return 0;
    uint64_t left = iso_below(sampling.low, sampling.high, kept.weight);
    int block = 0;
    while (s->weights[block] <= left)
        left -= s->weights[block++];
    for (int id = block * ISO_BLOCK;; id++) {
        const float logit = s->logits[id];
        const uint32_t weight = logit >= kept.least ? iso_sample_weight(logit, s->most, s->sharpness) : 0;
        if (weight > left)
            return id;
        left -= weight;
    }
}

static void shape_band(const iso_call *call, int first, int end, const iso_worker *worker)
{
    for (int index = first; index < end; index++) {
        const iso_shaped_row row = iso_shaped_row_of(call, index);
        const iso_sampling sampling = row.shaping.sampling;
        iso_kept kept = {0};
        int32_t id = sampling.given;
        if (!iso_is_idle(row.shaping)) {
            surveyed s = survey(call, row.logits, worker);
            s.sharpness = iso_sharpness(row.shaping);
            if (iso_is_weighed(row.shaping))
                kept = weigh_blocks(&s, least_kept(&s, row.shaping), row.shaping.flags & ISO_WANTS_ENTROPY);
            if (id < 0)
                id = sampling.sharpness == 0 ? first_likeliest(&s) : draw_token(&s, kept, sampling);
        }
        iso_finish_shaped_row(call, index, id, kept);
    }
}

void iso_shape_rows(const iso_call *call, const iso_cpu *cpu)
{
    iso_for_rows(call, cpu, &call->in[0], shape_band);
}

/* The likeliest tokens lie in the blocks that have the largest maxima. */
static void alternatives_band(const iso_call *call, int first, int end, const iso_worker *worker)
{
    for (int row = first; row < end; row++) {
        const int wanted = ((const int32_t *)call->in[1].data)[row];
        if (!wanted)
            continue;
        const surveyed s = survey(call, iso_row(&call->in[0], row), worker);
        iso_token_value list[ISO_MAX_ALTERNATIVES];
        int filled = 0;
        for (int b = 0; b < s.blocks; b++)
            iso_offer_alternative(list, &filled, wanted, b, s.maxima[b]);
        const float least = filled == wanted ? list[wanted - 1].value : -INFINITY;
        filled = 0;
        for (int b = 0; b < s.blocks; b++)
            for (int id = b * ISO_BLOCK; s.maxima[b] >= least && id < ISO_MIN(s.count, (b + 1) * ISO_BLOCK);
                 id++)
                if (!(s.logits[id] < least))
                    iso_offer_alternative(list, &filled, wanted, id, s.logits[id]);
        for (int place = 0; place < filled; place++)
            iso_finish_alternative(call, row, place, list[place].id);
    }
}

void iso_list_alternatives(const iso_call *call, const iso_cpu *cpu)
{
    iso_for_rows(call, cpu, &call->in[0], alternatives_band);
}

/* Only the counters of the history's tokens are ever set or read. */
static void penalize_band(const iso_call *call, int first, int end, const iso_worker *worker)
{
    int *generated = own_scratch(call, worker);
    for (int row = first; row < end; row++) {
        const iso_penalty p = ((const iso_penalty *)call->in[1].data)[row];
        if (!iso_penalizes(p))
            continue;
        const int32_t *history = (const int32_t *)call->in[2].data + p.history;
        float *y = iso_copy_with_biases(call, row, p);
        for (int i = 0; i < p.length; i++)
            generated[history[i]] = 0;
        for (int i = p.prompt; i < p.length; i++)
            generated[history[i]]++;
        for (int i = 0; i < p.length; i++) {
            const int32_t id = history[i];
            if (generated[id] >= 0)
                y[id] = iso_penalized(p, y[id], generated[id]);
            generated[id] = -1;
        }
    }
}

void iso_penalize_rows(const iso_call *call, const iso_cpu *cpu)
{
    iso_for_rows(call, cpu, &call->in[0], penalize_band);
}
