/* Opening an engine, its queue of requests, and turning a pass's answers into events. */
#include "infer/engine.h"

#include <stdlib.h>

#include "arith/control.h"
#include "arith/random.h"

enum { MAX_CONTEXT = 1 << 24 };

static iso_status check_options(const iso_model *model, const iso_engine_options *o)
{
    if (o->context < 1 || o->context > MAX_CONTEXT)
        return iso_fail(ISO_INVALID, "the context is %d tokens, but must be from 1 to %d", o->context,
                        MAX_CONTEXT);
    if (o->sequences < 0 || o->sequences > ISO_MAX_SEQUENCES)
        return iso_fail(ISO_INVALID, "%d sequences cannot run at once; the most is %d", o->sequences,
                        ISO_MAX_SEQUENCES);
    if (o->cache_tokens && (o->cache_tokens < o->context || o->cache_tokens > MAX_CONTEXT))
        return iso_fail(ISO_INVALID, "the cache must hold from the context's %d to %d tokens, not %lld",
                        o->context, MAX_CONTEXT, (long long)o->cache_tokens);
    if (o->draft_tokens < 0 || o->draft_tokens > ISO_MAX_DRAFT || (o->draft && !o->draft_tokens))
        return iso_fail(ISO_INVALID, "the number of draft tokens is %d, but must be from %d to %d",
                        o->draft_tokens, o->draft != NULL, ISO_MAX_DRAFT);
    if (o->draft && o->draft->runtime != model->runtime)
        return iso_fail(ISO_INVALID, "the draft model must be opened on the same runtime as the model");
    if (o->draft && o->draft->config.vocab != model->config.vocab)
        return iso_fail(ISO_UNSUPPORTED, "the draft model's vocabulary has %d entries, and the model's %d",
                        o->draft->config.vocab, model->config.vocab);
    return ISO_OK;
}

static size_t missing_bytes(const iso_model *model, int pages)
{
    return model ? iso_runner_missing_bytes(model, pages) : 0;
}

/* By default, the cache leaves half of the memory that is free beside the weights. */
static iso_status size_cache(const iso_model *model, const iso_engine_options *o, int *pages)
{
    iso_backend *backend = model->runtime->backend;
    const int least = ISO_CEIL_DIV(o->context, ISO_RUN);
    const size_t weights = missing_bytes(model, 1) + missing_bytes(o->draft, 1);
    const size_t share = weights / 2 + backend->free_bytes(backend) / 2;
    *pages = (int)ISO_CEIL_DIV(o->cache_tokens, ISO_RUN);
    if (!*pages)
        *pages = ISO_MIN((least + (o->sequences > 1)) * o->sequences, MAX_CONTEXT / ISO_RUN);
    while (!o->cache_tokens && *pages > least &&
           missing_bytes(model, *pages) + missing_bytes(o->draft, *pages) > share)
        *pages = ISO_MAX(least, *pages * 7 / 8);
    return iso_require_memory(model->runtime, missing_bytes(model, *pages) + missing_bytes(o->draft, *pages),
                              "try a shorter context or a smaller model");
}

static iso_status prepare(iso_engine *e, iso_model *model)
{
    iso_engine_options *o = &e->options;
    ISO_TRY(check_options(model, o));
    const iso_backend *backend = model->runtime->backend;
    const int rows = ISO_MIN(backend->tuning.prompt_rows, ISO_MOST_HEAD_PARTS * backend->tuning.head_rows);
    /* Streams wait for the whole pass, so beside them prompts go in shorter chunks. */
    e->rows_beside_streams = ISO_MIN(rows, backend->tuning.head_rows) / 2;
    o->sequences = ISO_MAX(1, ISO_MIN(o->sequences, e->rows_beside_streams));
    iso_capacity capacity = {o->context, o->sequences};
    capacity.rows = (int)ISO_MIN(rows, ISO_ROUND_UP((int64_t)o->context * o->sequences, ISO_BLOCK));
    ISO_TRY(size_cache(model, o, &capacity.pages));
    /* Sequences that share a prefix each list its pages. */
    capacity.table_size = 4 * capacity.pages;
    e->members = calloc(o->sequences, sizeof(iso_sequence *));
    e->pieces = calloc(o->sequences, 2 * sizeof *e->pieces);
    if (!e->members || !e->pieces)
        return iso_no_memory();
    e->draft_pieces = e->pieces + o->sequences;
    ISO_TRY(iso_reserve(&e->events, (size_t)capacity.rows + o->sequences));
    ISO_TRY(iso_pages_open(&e->pages, capacity.pages));
    ISO_TRY(iso_runner_open(&e->runner, model, capacity));
    return o->draft ? iso_runner_open(&e->draft, o->draft, capacity) : ISO_OK;
}

iso_status iso_engine_open(iso_model *model, const iso_engine_options *options, iso_engine **engine)
{
    ISO_DEFAULT_FLOATS;
    iso_engine *e = calloc(1, sizeof *e);
    if (!e)
        return iso_no_memory();
    e->options = *options;
    TAILQ_INIT(&e->running);
    TAILQ_INIT(&e->waiting);
    const iso_status status = prepare(e, model);
    if (status)
        iso_engine_close(e);
    *engine = status ? NULL : e;
    return status;
}

void iso_engine_close(iso_engine *engine)
{
    if (!engine)
        return;
    iso_drop_all(engine);
    iso_runner_close(&engine->draft);
    iso_runner_close(&engine->runner);
    iso_pages_close(&engine->pages);
    free(engine->members);
    free(engine->pieces);
    free(engine->events.items);
    free(engine);
}

iso_engine_stats iso_engine_describe(const iso_engine *engine)
{
    iso_engine_stats stats = engine->stats;
    stats.cache_tokens = (int64_t)engine->pages.count * ISO_RUN;
    stats.cache_tokens_in_use = stats.cache_tokens - (int64_t)engine->pages.idle_count * ISO_RUN;
    return stats;
}

iso_status iso_engine_check(const iso_engine *engine, const iso_request *request)
{
    const iso_model *model = engine->runner.model;
    const int length = request->prompt_length;
    if (length < 1)
        return iso_fail(ISO_INVALID, "the text has no tokens");
    if (length > engine->options.context)
        return iso_fail(ISO_INVALID, "the text has %d tokens, but the context holds %d", length,
                        engine->options.context);
    if (request->max_tokens < 0)
        return iso_fail(ISO_INVALID, "max_tokens is %d, but cannot be negative", request->max_tokens);
    if (request->score_from < 0 || request->score_from > length)
        return iso_fail(ISO_INVALID, "scoring cannot start at token %d of %d", request->score_from, length);
    if (request->without_adapter)
        ISO_TRY(iso_check_adapter_switch(model));
    ISO_TRY(iso_check_sampling(request, model->config.vocab));
    return iso_check_ids(model, request->prompt, length);
}

static struct iso_tagged *bucket_of(iso_engine *e, uint64_t tag)
{
    return &e->by_tag[iso_hash((uint32_t)(tag ^ tag >> 32)) % ISO_TAG_BUCKETS];
}

iso_status iso_engine_submit(iso_engine *engine, const iso_request *request)
{
    ISO_TRY(iso_engine_check(engine, request));
    const int length = request->prompt_length, biases = request->penalties.bias_count;
    iso_sequence *s = malloc(sizeof *s + biases * sizeof *s->biases);
    if (!s)
        return iso_no_memory();
    *s = (iso_sequence){*request, .pages.variant = request->without_adapter,
                        .next = request->score_from ? request->score_from : length,
                        .end = length + ISO_MIN(request->max_tokens, engine->options.context - length)};
    for (int i = 0; i < biases; i++)
        s->biases[i] = request->penalties.biases[i];
    s->request.penalties.biases = s->biases;
    TAILQ_INSERT_TAIL(&engine->waiting, s, in_queue);
    struct iso_tagged *bucket = bucket_of(engine, request->tag);
    LIST_INSERT_HEAD(bucket, s, by_tag);
    engine->stats.waiting++;
    const iso_status status = iso_extend(&s->ids, request->prompt, length);
    if (status)
        iso_drop_sequence(engine, s);
    return status;
}

void iso_engine_cancel(iso_engine *engine, uint64_t tag)
{
    for (iso_sequence *s = LIST_FIRST(bucket_of(engine, tag)), *next; s; s = next) {
        next = LIST_NEXT(s, by_tag);
        if (s->request.tag == tag)
            iso_drop_sequence(engine, s);
    }
}

static iso_finish finish_of(const iso_model *model, const iso_sequence *s, const iso_event *event)
{
    if (!isfinite(event->logprob))
        return ISO_FINISH_DIVERGED;
    const bool may_end = event->position >= s->request.prompt_length && !s->request.ignore_end;
    for (int i = 0; may_end && i < model->config.eos_count; i++)
        if (model->config.eos[i] == event->id)
            return ISO_FINISH_STOP;
    return event->position + 1 == s->end ? ISO_FINISH_LENGTH : ISO_FINISH_NONE;
}

static iso_event *add_event(iso_engine *e, const iso_sequence *s)
{
    iso_event *event = &e->events.items[e->events.count++];
    *event = (iso_event){s->request.tag, -1, s->next, .reused = s->reused};
    return event;
}

/* Takes a sequence's answers, from number `first` on, until one differs from its guess. */
static void take_answers(iso_engine *e, iso_sequence *s, const iso_piece *piece, int first)
{
    const int guessed_end = (int)s->ids.count + s->guesses;
    iso_finish finish = ISO_FINISH_NONE;
    if (s->next >= s->end)
        finish = add_event(e, s)->finish = ISO_FINISH_LENGTH;
    int hits = 0;
    for (int i = 0; i < piece->asked && !finish; i++) {
        iso_event *event = add_event(e, s);
        iso_runner_answer(&e->runner, first + i, &s->request, event);
        finish = event->finish = finish_of(e->runner.model, s, event);
        if (s->next++ < s->request.prompt_length)
            continue;
        const bool hit = event->position < guessed_end && s->ids.items[event->position] == event->id;
        s->ids.items[s->ids.count++] = event->id;
        e->stats.new_tokens++;
        if (!hit)
            break;
        hits++;
    }
    iso_grade_guesses(e, s, hits);
    s->cached = ISO_MIN(piece->position + piece->count, (int)s->ids.count - 1);
    iso_offer_prefix(e, s, s->cached);
    if (finish)
        iso_drop_sequence(e, s);
}

static iso_status run_pass(iso_engine *e)
{
    iso_heed_updates(e);
    ISO_TRY(iso_schedule(e));
    if (e->options.draft)
        ISO_TRY(iso_run_draft(e));
    ISO_TRY(iso_runner_run(&e->runner, e->pieces, e->member_count, e->without_adapter));
    for (int i = 0, first = 0; i < e->member_count; first += e->pieces[i++].asked)
        take_answers(e, e->members[i], &e->pieces[i], first);
    e->stats.passes += e->member_count > 0;
    return ISO_OK;
}

iso_status iso_engine_step(iso_engine *engine, const iso_event **events, int *count)
{
    ISO_DEFAULT_FLOATS;
    engine->events.count = 0;
    const iso_status status = run_pass(engine);
    if (status) {
        iso_drop_all(engine);
        iso_pages_forget(&engine->pages); /* some were offered, and never filled */
    }
    *events = engine->events.items;
    *count = (int)engine->events.count;
    return status;
}
