#include "isobit/engine.h"

#include <stdlib.h>

#include "arith/control.h"
#include "models/llama.h"
#include "models/rope.h"
#include "ops/ops.h"

enum { MAX_CONTEXT = 1 << 24, MAX_ROWS = 2048, SHARED_SEQUENCES = 16 };

/* The plans, each made when it is first needed. The first two sample one token. */
typedef enum { PREFILL, DECODE, SCORE, LOGITS, PURPOSES } purpose;

typedef struct {
    iso_llama llama;
    iso_tensor *picks, *ids, *samplings, *logits, *log_probs;
} stage;

/* A ring of pages for each layer. A sequence takes consecutive ones, so the page table never changes. */
typedef struct {
    iso_buffer *layers;
    int pages;
} cache;

struct iso_engine {
    iso_model *model;
    int context;
    iso_buffer rope;
    cache own, shared; /* for one sequence, and for the several that scoring takes at once */
    stage stages[PURPOSES];
};

static int rows_for(const iso_engine *e, purpose p)
{
    const iso_backend *backend = e->model->runtime->backend;
    if (p == DECODE)
        return 1;
    /* A CPU is as fast on a few hundred rows as on more, and those stay in its caches. */
    const int rows =
        ISO_MIN(MAX_ROWS, p == PREFILL && !backend->host_memory ? backend->pass_rows : backend->head_rows);
    return p == SCORE ? rows : ISO_MIN(rows, ISO_ROUND_UP(e->context, ISO_BLOCK));
}

static void *host(const stage *s, const iso_tensor *t)
{
    return iso_plan_host(&s->llama.plan, t);
}

static size_t layer_bytes(const iso_model *model, const cache *c)
{
    const iso_view shape = iso_cache_shape(model, c->pages);
    return model->runtime->backend->view_bytes(&shape);
}

static iso_status allocate_cache(iso_model *model, cache *c)
{
    if (!c->layers && !(c->layers = calloc(model->config.layers, sizeof *c->layers)))
        return iso_no_memory();
    for (int i = 0; i < model->config.layers; i++)
        if (!c->layers[i].data)
            ISO_TRY(iso_buffer_allocate(model->runtime, layer_bytes(model, c), &c->layers[i]));
    return ISO_OK;
}

static void free_cache(iso_model *model, cache *c)
{
    for (int i = 0; c->layers && i < model->config.layers; i++)
        iso_buffer_free(model->runtime, &c->layers[i]);
    free(c->layers);
}

static iso_status plan_stage(iso_engine *e, purpose p)
{
    stage *s = &e->stages[p];
    iso_graph *g = &s->llama.plan.graph;
    const int rows = rows_for(e, p), picks = p <= DECODE ? 1 : rows;
    cache *c = p == SCORE ? &e->shared : &e->own;
    ISO_TRY(allocate_cache(e->model, c));
    const iso_llama_shape shape = {rows,
                                   p == SCORE ? SHARED_SEQUENCES : 1,
                                   e->context,
                                   &e->rope,
                                   .caches = c->layers,
                                   .cache_pages = c->pages,
                                   .page_table_size = 2 * c->pages};
    iso_tensor *hidden = iso_llama_body(&s->llama, e->model, shape), *axis = iso_axis_input(g, picks);
    s->picks = iso_input(g, ISO_I32, axis, picks, 1);
    s->logits = iso_llama_head(&s->llama, hidden, s->picks);
    if (p <= DECODE) {
        s->samplings = iso_input(g, ISO_I32, axis, picks, sizeof(iso_sampling) / sizeof(int32_t));
        s->ids = iso_sample(g, s->logits, s->samplings);
        s->ids->storage = ISO_OUTPUT;
    } else {
        s->ids = iso_input(g, ISO_I32, axis, picks, 1);
    }
    s->log_probs = iso_log_prob(g, s->logits, s->ids, NULL);
    (p == LOGITS ? s->logits : s->log_probs)->storage = ISO_OUTPUT;
    ISO_TRY(iso_plan_make(&s->llama.plan, e->model->runtime));
    ISO_TRY(iso_plan_load(&s->llama.plan, NULL));
    int32_t *table = host(s, s->llama.pages);
    for (int i = 0; i < 2 * c->pages; i++)
        table[i] = i % c->pages;
    return ISO_OK;
}

static iso_status start_stage(iso_engine *e, purpose p, stage **started)
{
    stage *s = *started = &e->stages[p];
    const iso_status status = s->llama.model ? ISO_OK : plan_stage(e, p);
    if (status)
        iso_llama_free(&s->llama);
    else
        iso_llama_start(&s->llama);
    return status;
}

/* Runs the stage, with the head on `count` rows from `first`. */
static iso_status run_stage(stage *s, int first, int count)
{
    int32_t *picks = host(s, s->picks);
    for (int i = 0; i < count; i++)
        picks[i] = first + i;
    ((iso_axis *)host(s, s->picks->axis))->live = count;
    return iso_plan_run(&s->llama.plan, ISO_LAST_PART);
}

static iso_status prepare(iso_engine *e)
{
    iso_model *model = e->model;
    if (e->context < 1 || e->context > MAX_CONTEXT)
        return iso_fail(ISO_INVALID, "the context is %d tokens, but must be from 1 to %d", e->context,
                        MAX_CONTEXT);
    e->own.pages = ISO_CEIL_DIV(e->context, ISO_RUN);
    /* Room for a sequence that spans passes, and for those that share its last one. */
    e->shared.pages = e->own.pages + rows_for(e, SCORE) / ISO_RUN + SHARED_SEQUENCES;
    ISO_TRY(iso_require_memory(model->runtime,
                               iso_model_missing_bytes(model) +
                                   layer_bytes(model, &e->shared) * model->config.layers,
                               "try a shorter context or a smaller model"));
    ISO_TRY(iso_model_load(model));
    return iso_rope_table(model, e->context, &e->rope);
}

iso_status iso_engine_open(iso_model *model, int context, iso_engine **engine)
{
    ISO_DEFAULT_FLOATS;
    iso_engine *e = calloc(1, sizeof *e);
    if (!e)
        return iso_no_memory();
    e->model = model;
    e->context = context;
    const iso_status status = prepare(e);
    if (status)
        iso_engine_close(e);
    *engine = status ? NULL : e;
    return status;
}

void iso_engine_close(iso_engine *engine)
{
    if (!engine)
        return;
    for (int p = 0; p < PURPOSES; p++)
        iso_llama_free(&engine->stages[p].llama);
    free_cache(engine->model, &engine->own);
    free_cache(engine->model, &engine->shared);
    iso_buffer_free(engine->model->runtime, &engine->rope);
    free(engine);
}

static iso_status check_sequence(const iso_engine *e, const int32_t *ids, int length)
{
    if (length < 1)
        return iso_fail(ISO_INVALID, "the text has no tokens");
    if (length > e->context)
        return iso_fail(ISO_INVALID, "the text has %d tokens, but the context holds %d", length, e->context);
    return iso_check_ids(e->model, ids, length);
}

/* How far scoring has come. */
typedef struct {
    const iso_scored *sequence, *end;
    int position, page;
} cursor;

static iso_status score_pass(iso_engine *e, cursor *at)
{
    stage *s;
    ISO_TRY(start_stage(e, SCORE, &s));
    struct {
        float *to;
        int row, count;
    } pieces[SHARED_SEQUENCES];
    int count = 0, rows = 0;
    while (at->sequence < at->end && count < SHARED_SEQUENCES && rows < s->llama.shape.rows) {
        const iso_scored *sequence = at->sequence;
        const int n = ISO_MIN(sequence->length - 1 - at->position, s->llama.shape.rows - rows);
        iso_llama_append(&s->llama, sequence->ids + at->position, n, at->position, at->page);
        memcpy((int32_t *)host(s, s->ids) + rows, sequence->ids + at->position + 1, n * sizeof(int32_t));
        if (n) {
            pieces[count].to = sequence->logprobs + at->position;
            pieces[count].row = rows;
            pieces[count++].count = n;
        }
        rows += n;
        at->position += n;
        if (at->position == sequence->length - 1)
            *at = (cursor){sequence + 1, at->end, 0,
                           (at->page + ISO_CEIL_DIV(at->position, ISO_RUN)) % e->shared.pages};
    }
    ISO_TRY(run_stage(s, 0, rows));
    for (int i = 0; i < count; i++)
        memcpy(pieces[i].to, (const float *)host(s, s->log_probs) + pieces[i].row,
               pieces[i].count * sizeof(float));
    return ISO_OK;
}

iso_status iso_score(iso_engine *engine, const iso_scored *sequences, int count)
{
    ISO_DEFAULT_FLOATS;
    for (int i = 0; i < count; i++)
        ISO_TRY(check_sequence(engine, sequences[i].ids, sequences[i].length));
    for (cursor at = {sequences, sequences + count}; at.sequence < at.end;)
        ISO_TRY(score_pass(engine, &at));
    return ISO_OK;
}

iso_status iso_logits(iso_engine *engine, const int32_t *ids, int length, float *logits)
{
    ISO_DEFAULT_FLOATS;
    const size_t vocabulary = engine->model->config.vocab;
    ISO_TRY(check_sequence(engine, ids, length));
    for (int position = 0, n; position < length; position += n) {
        stage *s;
        ISO_TRY(start_stage(engine, LOGITS, &s));
        n = ISO_MIN(length - position, s->llama.shape.rows);
        iso_llama_append(&s->llama, ids + position, n, position, 0);
        ISO_TRY(run_stage(s, 0, n));
        memcpy(logits + position * vocabulary, host(s, s->logits), n * vocabulary * sizeof *logits);
    }
    return ISO_OK;
}

/* Takes in `count` tokens that follow `position` cached ones, and draws the next. */
static iso_status next_token(iso_engine *e, const iso_request *request, const int32_t *ids, int count,
                             int position, int32_t *token, float *log_prob)
{
    ISO_DEFAULT_FLOATS;
    const int end = position + count;
    const iso_draw draw = iso_random(request->seed, ISO_FOR_SAMPLE, 0, end);
    const float sharpness = request->temperature > 0x1p-64f ? ISO_LOG2_E / request->temperature : 0;
    stage *s;
    do {
        ISO_TRY(start_stage(e, end - position > 1 ? PREFILL : DECODE, &s));
        const int n = ISO_MIN(end - position, s->llama.shape.rows);
        iso_llama_append(&s->llama, ids, n, position, 0);
        ids += n, position += n;
        *(iso_sampling *)host(s, s->samplings) = (iso_sampling){sharpness, draw.word[0], draw.word[1], -1};
        ISO_TRY(run_stage(s, n - 1, position == end));
    } while (position < end);
    *token = *(const int32_t *)host(s, s->ids);
    *log_prob = *(const float *)host(s, s->log_probs);
    if (!isfinite(*log_prob))
        return iso_fail(ISO_DIVERGED,
                        "the model's output at position %d is not finite; its weights may be damaged", end);
    return ISO_OK;
}

static bool is_end(const iso_model *model, int32_t token)
{
    for (int i = 0; i < model->config.eos_count; i++)
        if (model->config.eos[i] == token)
            return true;
    return false;
}

iso_status iso_generate(iso_engine *engine, const iso_request *request, iso_finish *finish)
{
    ISO_TRY(check_sequence(engine, request->prompt, request->prompt_length));
    if (!(request->temperature >= 0) || isinf(request->temperature))
        return iso_fail(ISO_INVALID, "the temperature must be a finite number of at least 0");
    const int limit = ISO_MIN(request->max_tokens, engine->context - request->prompt_length);
    int32_t token = 0;
    *finish = ISO_FINISH_LENGTH;
    for (int made = 0; made < limit && *finish == ISO_FINISH_LENGTH; made++) {
        const int32_t last = token;
        float log_prob;
        ISO_TRY(
            made
                ? next_token(engine, request, &last, 1, request->prompt_length + made - 1, &token, &log_prob)
                : next_token(engine, request, request->prompt, request->prompt_length, 0, &token, &log_prob));
        if (!request->on_token(request->context, token, log_prob) ||
            (!request->ignore_end && is_end(engine->model, token)))
            *finish = ISO_FINISH_STOP;
    }
    return ISO_OK;
}
