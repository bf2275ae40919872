#include "infer/chooser.h"

#include "base/error.h"
#include "ops/ops.h"
#include "ops/shaping.h"

/* Within these, no penalty makes a model's logit overflow. */
#define MOST_FACTOR 1e3f
#define MOST_ADDED 1e9f

static iso_status check_added(const char *name, float value)
{
    if (!(fabsf(value) <= MOST_ADDED))
        return iso_fail(ISO_INVALID, "%s is %g, but must be from %g to %g", name, value, -MOST_ADDED,
                        MOST_ADDED);
    return ISO_OK;
}

static iso_status check_biases(const iso_token_value *biases, int count, int vocabulary)
{
    if (count < 0 || count > ISO_MAX_BIASES)
        return iso_fail(ISO_INVALID, "there are %d logit biases, but the most is %d", count, ISO_MAX_BIASES);
    if (count && !biases)
        return iso_fail(ISO_INVALID, "the logit biases are NULL, but their count is %d", count);
    for (int i = 0; i < count; i++) {
        if (biases[i].id < 0 || biases[i].id >= vocabulary)
            return iso_fail(ISO_INVALID, "a logit bias is for token %d, but ids run from 0 to %d",
                            biases[i].id, vocabulary - 1);
        ISO_TRY(check_added("a logit bias", biases[i].value));
        for (int j = 0; j < i; j++)
            if (biases[j].id == biases[i].id)
                return iso_fail(ISO_INVALID, "token %d has two logit biases; give it one", biases[i].id);
    }
    return ISO_OK;
}

iso_status iso_check_sampling(const iso_request *request, int vocabulary)
{
    const iso_penalties *p = &request->penalties;
    ISO_TRY(iso_check_distribution(&request->distribution));
    if (p->repetition != 0 && !(p->repetition >= 1 / MOST_FACTOR && p->repetition <= MOST_FACTOR))
        return iso_fail(ISO_INVALID,
                        "the repetition penalty is %g, but must be from %g to %g, where 1 is none",
                        p->repetition, 1 / MOST_FACTOR, MOST_FACTOR);
    ISO_TRY(check_added("the presence penalty", p->presence));
    ISO_TRY(check_added("the frequency penalty", p->frequency));
    if (request->alternatives < 0 || request->alternatives > ISO_MAX_ALTERNATIVES)
        return iso_fail(ISO_INVALID, "the number of alternatives is %d, but must be from 0 to %d",
                        request->alternatives, ISO_MAX_ALTERNATIVES);
    return check_biases(p->biases, p->bias_count, vocabulary);
}

static bool penalizes_prompt(const iso_penalties *p)
{
    return p->repetition != 0 && p->repetition != 1;
}

static bool reads_history(const iso_penalties *p)
{
    return penalizes_prompt(p) || p->presence != 0 || p->frequency != 0;
}

iso_chooser_level iso_chooser_level_of(const iso_request *request, int position)
{
    const iso_shaping s = iso_shaping_of(request->distribution, INT32_MAX, request->entropy);
    const bool full = iso_truncates(s) || request->entropy || request->alternatives ||
                      reads_history(&request->penalties) || request->penalties.bias_count;
    const bool draws = position >= request->prompt_length;
    return full                                   ? ISO_CHOOSE_FULL
           : draws || iso_is_tempered(s.sampling) ? ISO_CHOOSE_PLAIN
                                                  : ISO_CHOOSE_GIVEN;
}

static iso_tensor *row_input(iso_graph *g, const iso_tensor *logits, size_t bytes)
{
    return iso_input(g, ISO_I32, logits->axis, logits->rows, (int)(bytes / sizeof(int32_t)));
}

iso_tensor *iso_chooser_list(iso_plan *plan, int sequences, int tokens)
{
    iso_tensor *list = iso_input(&plan->graph, ISO_I32, NULL, 1, tokens + sequences * 2 * ISO_MAX_BIASES);
    plan->list = list;
    return list;
}

void iso_chooser_build(iso_chooser *c, iso_plan *plan, iso_tensor *logits, iso_chooser_level level,
                       iso_tensor *list)
{
    iso_graph *g = &plan->graph;
    *c = (iso_chooser){plan, level, logits->cols};
    if (level == ISO_CHOOSE_GIVEN) {
        c->drawn.ids = row_input(g, logits, sizeof(int32_t));
    } else if (level == ISO_CHOOSE_PLAIN) {
        c->settings = row_input(g, logits, sizeof(iso_sampling));
        c->drawn = iso_sample(g, logits, c->settings);
    } else {
        c->settings = iso_shaping_input(g, logits);
        c->penalties = row_input(g, logits, sizeof(iso_penalty));
        c->alternative_counts = row_input(g, logits, sizeof(int32_t));
        c->drawn = iso_shaped_sample(g, logits, c->settings, iso_penalize(g, logits, c->penalties, list));
    }
    c->log_probs = iso_log_prob(g, logits, c->drawn.ids, NULL);
    c->log_probs->storage = ISO_OUTPUT;
    if (level != ISO_CHOOSE_GIVEN)
        c->drawn.ids->storage = c->drawn.log_probs->storage = ISO_OUTPUT;
    if (level == ISO_CHOOSE_FULL) {
        c->alternatives = iso_alternatives(g, logits, c->alternative_counts, c->log_probs);
        c->alternatives->storage = c->drawn.entropies->storage = ISO_OUTPUT;
    }
}

static void *row_of(const iso_chooser *c, const iso_tensor *t, int row)
{
    return (int32_t *)iso_plan_host(c->plan, t) + (size_t)row * t->cols;
}

/* Returns where they start. */
static int32_t list_words(iso_plan *plan, const void *words, int count)
{
    const int32_t start = (int32_t)(plan->listed_bytes / sizeof(int32_t));
    if (count)
        memcpy((int32_t *)iso_plan_host(plan, plan->list) + start, words, count * sizeof(int32_t));
    plan->listed_bytes += count * sizeof(int32_t);
    return start;
}

/* The rows of one request share its biases and its history, which ends the list and grows from row to row. */
static bool ask_penalties(iso_chooser *c, int row, const iso_request *request, const int32_t *ids,
                          int position)
{
    const iso_penalties *given = &request->penalties;
    iso_penalty *p = row_of(c, c->penalties, row);
    if (row && request == c->last_request) {
        *p = p[-1];
    } else {
        *p = (iso_penalty){penalizes_prompt(given) ? given->repetition : 1, given->presence, given->frequency,
                           .biases = list_words(c->plan, given->biases, 2 * given->bias_count),
                           .bias_count = given->bias_count};
        p->history = p->biases + 2 * p->bias_count;
    }
    c->last_request = request;
    const int first = penalizes_prompt(given) ? 0 : request->prompt_length;
    if (reads_history(given) && position > first) {
        list_words(c->plan, ids + first + p->length, position - first - p->length);
        p->length = position - first;
        p->prompt = ISO_MIN(position, request->prompt_length) - first;
    }
    return iso_penalizes(*p);
}

static int alternative_count(const iso_chooser *c, const iso_request *request)
{
    return ISO_MIN(request->alternatives, c->vocabulary);
}

void iso_chooser_ask(iso_chooser *c, int row, const iso_request *request, const int32_t *ids, int position)
{
    if (c->level == ISO_CHOOSE_GIVEN) {
        *(int32_t *)row_of(c, c->drawn.ids, row) = ids[position];
        return;
    }
    const iso_draw draw = iso_random(request->seed, ISO_FOR_SAMPLE, request->choice, position);
    iso_shaping s = iso_shaping_of(request->distribution, c->vocabulary, request->entropy);
    s.sampling.low = draw.word[0], s.sampling.high = draw.word[1];
    s.sampling.given = position < request->prompt_length ? ids[position] : -1;
    if (c->level == ISO_CHOOSE_PLAIN) {
        *(iso_sampling *)row_of(c, c->settings, row) = s.sampling;
        return;
    }
    s.flags |= ask_penalties(c, row, request, ids, position) ? ISO_PENALIZED : 0;
    *(iso_shaping *)row_of(c, c->settings, row) = s;
    *(int32_t *)row_of(c, c->alternative_counts, row) = alternative_count(c, request);
}

void iso_chooser_answer(const iso_chooser *c, int row, const iso_request *request, iso_event *event)
{
    event->id = *(const int32_t *)row_of(c, c->drawn.ids, row);
    event->shaped_logprob = event->logprob = *(const float *)row_of(c, c->log_probs, row);
    if (c->level == ISO_CHOOSE_GIVEN)
        return;
    const void *asked = row_of(c, c->settings, row);
    if (c->level == ISO_CHOOSE_PLAIN ? iso_is_tempered(*(const iso_sampling *)asked)
                                     : iso_is_shaped(*(const iso_shaping *)asked))
        event->shaped_logprob = *(const float *)row_of(c, c->drawn.log_probs, row);
    if (c->level == ISO_CHOOSE_PLAIN)
        return;
    event->entropy = *(const float *)row_of(c, c->drawn.entropies, row);
    event->alternative_count = alternative_count(c, request);
    memcpy(event->alternatives, row_of(c, c->alternatives, row),
           event->alternative_count * sizeof *event->alternatives);
}
