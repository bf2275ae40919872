#include "infer/chooser.h"

#include "arith/random.h"
#include "base/error.h"
#include "ops/ops.h"

iso_status iso_check_sampling(const iso_request *request, int vocabulary)
{
    const iso_distribution *d = &request->distribution;
    const iso_penalties *p = &request->penalties;
    (void)vocabulary;
    if (!(d->temperature >= 0) || isinf(d->temperature))
        return iso_fail(ISO_INVALID, "the temperature must be a finite number of at least 0");
    if (d->top_k || d->top_p || d->min_p || p->repetition || p->presence || p->frequency || p->bias_count ||
        request->entropy || request->alternatives)
        return iso_fail(ISO_UNSUPPORTED,
                        "truncation, penalties, entropy and alternatives are not implemented");
    return ISO_OK;
}

iso_chooser_level iso_chooser_level_of(const iso_request *request)
{
    (void)request;
    return ISO_CHOOSE_PLAIN;
}

void iso_chooser_build(iso_chooser *chooser, iso_plan *plan, iso_tensor *logits, iso_chooser_level level,
                       int context)
{
    iso_graph *g = &plan->graph;
    (void)level, (void)context;
    chooser->plan = plan;
    chooser->samplings =
        iso_input(g, ISO_I32, logits->axis, logits->rows, sizeof(iso_sampling) / sizeof(int32_t));
    chooser->ids = iso_sample(g, logits, chooser->samplings);
    chooser->log_probs = iso_log_prob(g, logits, chooser->ids, NULL);
    chooser->ids->storage = chooser->log_probs->storage = ISO_OUTPUT;
}

void iso_chooser_ask(iso_chooser *chooser, int row, const iso_request *request, const int32_t *ids,
                     int position)
{
    const float temperature = request->distribution.temperature;
    const iso_draw draw = iso_random(request->seed, ISO_FOR_SAMPLE, request->choice, position);
    ((iso_sampling *)iso_plan_host(chooser->plan, chooser->samplings))[row] =
        (iso_sampling){temperature > 0x1p-64f ? ISO_LOG2_E / temperature : 0, draw.word[0], draw.word[1],
                       .given = position < request->prompt_length ? ids[position] : -1};
}

void iso_chooser_answer(const iso_chooser *chooser, int row, const iso_request *request, iso_event *event)
{
    (void)request;
    event->id = ((const int32_t *)iso_plan_host(chooser->plan, chooser->ids))[row];
    event->logprob = ((const float *)iso_plan_host(chooser->plan, chooser->log_probs))[row];
    event->shaped_logprob = event->logprob;
}
