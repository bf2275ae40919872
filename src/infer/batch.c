/* Whole jobs on an idle engine: generating, scoring, and raw logits. */
#include <stdlib.h>

#include "arith/control.h"
#include "infer/engine.h"

static bool is_busy(const iso_engine *e)
{
    return e->stats.running || e->stats.waiting;
}

static iso_status check_job(const iso_engine *e, const iso_request *requests, int count)
{
    if (is_busy(e))
        return iso_fail(ISO_INVALID, "the engine still has requests; step or cancel them first");
    for (int i = 0; i < count; i++)
        ISO_TRY(iso_engine_check(e, &requests[i]));
    return ISO_OK;
}

static iso_status run_job(iso_engine *e, const iso_request *requests, int count, iso_event_callback on_event,
                          void *context)
{
    for (int submitted = 0; submitted < count || is_busy(e);) {
        /* Only those that may start next are copied. */
        for (; submitted < count && e->stats.waiting < e->options.sequences; submitted++) {
            iso_request request = requests[submitted];
            request.tag = submitted;
            ISO_TRY(iso_engine_submit(e, &request));
        }
        const iso_event *events;
        int event_count;
        ISO_TRY(iso_engine_step(e, &events, &event_count));
        for (const iso_event *event = events; event < events + event_count; event++) {
            if (event->finish == ISO_FINISH_DIVERGED)
                return iso_fail(ISO_DIVERGED,
                                "the model's output at position %d is not finite; its weights may be damaged",
                                event->position);
            if (!on_event(context, event))
                return ISO_OK;
        }
    }
    return ISO_OK;
}

iso_status iso_generate(iso_engine *engine, const iso_request *requests, int count,
                        iso_event_callback on_event, void *context)
{
    ISO_TRY(check_job(engine, requests, count));
    const iso_status status = run_job(engine, requests, count, on_event, context);
    iso_drop_all(engine);
    return status;
}

static bool keep_score(void *context, const iso_event *event)
{
    const iso_scored *sequences = context;
    if (event->id >= 0)
        sequences[event->tag].logprobs[event->position - 1] = event->logprob;
    return true;
}

iso_status iso_score(iso_engine *engine, const iso_scored *sequences, int count)
{
    iso_request *requests = calloc(ISO_MAX(count, 1), sizeof *requests);
    if (!requests)
        return iso_no_memory();
    for (int i = 0; i < count; i++)
        requests[i] = (iso_request){sequences[i].ids, sequences[i].length, .score_from = 1};
    const iso_status status = iso_generate(engine, requests, count, keep_score, (void *)sequences);
    free(requests);
    return status;
}

iso_status iso_logits(iso_engine *engine, const int32_t *ids, int length, float *logits)
{
    ISO_DEFAULT_FLOATS;
    iso_runner *runner = &engine->runner;
    const iso_request request = {ids, length};
    ISO_TRY(check_job(engine, &request, 1));
    iso_heed_updates(engine);
    iso_page_list pages = {0};
    iso_status status = iso_pages_take(&engine->pages, &pages, length);
    for (int at = 0, n; !status && at < length; at += n) {
        n = ISO_MIN(length - at, ISO_MIN(runner->capacity.rows, runner->head_rows));
        status = iso_runner_logits(runner, &(iso_piece){&request, ids, pages.table.items, at, n, n},
                                   logits + (size_t)at * runner->model->config.vocab);
    }
    iso_pages_release(&engine->pages, &pages);
    free(pages.table.items);
    return status;
}
