#include "infer/runner.h"

#include <stdlib.h>

#include "models/rope.h"
#include "ops/ops.h"

typedef struct {
    int rows, picks;
    iso_chooser_level level; /* ISO_CHOOSE_LEVELS: the logits themselves go to the host */
    bool without_adapter;
} stage_kind;

/* A plan, made when it is first needed. */
struct iso_stage {
    stage_kind kind;
    iso_llama llama;
    iso_tensor *picks, *logits;
    iso_chooser chooser;
    iso_stage *next;
};

size_t iso_cache_bytes(const iso_model *model, int pages)
{
    const iso_view shape = iso_cache_shape(model, pages);
    return model->runtime->backend->view_bytes(&shape) * model->config.layers;
}

iso_status iso_runner_open(iso_runner *runner, iso_model *model, iso_capacity capacity)
{
    const int layers = model->config.layers;
    *runner = (iso_runner){model, capacity, .caches = calloc(layers, sizeof(iso_buffer))};
    if (!runner->caches)
        return iso_no_memory();
    ISO_TRY(iso_model_prepare_inference(model));
    for (int i = 0; i < layers; i++)
        ISO_TRY(iso_buffer_allocate(model->runtime, iso_cache_bytes(model, capacity.pages) / layers,
                                    &runner->caches[i]));
    return iso_rope_table(model, capacity.context, &runner->rope);
}

static void drop_newest_stage(iso_runner *runner)
{
    iso_stage *stage = runner->stages;
    runner->stages = stage->next;
    iso_llama_free(&stage->llama);
    free(stage);
}

void iso_runner_close(iso_runner *runner)
{
    if (!runner->caches)
        return;
    while (runner->stages)
        drop_newest_stage(runner);
    for (int i = 0; i < runner->model->config.layers; i++)
        iso_buffer_free(runner->model->runtime, &runner->caches[i]);
    iso_buffer_free(runner->model->runtime, &runner->rope);
    free(runner->caches);
}

bool iso_runner_is_stale(const iso_runner *runner)
{
    return runner->updates != runner->model->updates;
}

/* Back ends choose kernels by a plan's capacity, so a few sizes are worth plans of their own. */
static int size_for(const iso_runner *runner, int rows)
{
    static const int sizes[] = {1, 16, 32, 64, 128, 256};
    for (size_t i = 0; i < ISO_COUNT(sizes); i++)
        if (rows <= sizes[i])
            return ISO_MIN(sizes[i], runner->capacity.rows);
    return runner->capacity.rows;
}

/* Passes run one at a time, so a plan borrows any arena that is large enough. */
static const iso_plan *roomiest_plan(const iso_runner *runner)
{
    const iso_plan *best = &runner->stages->llama.plan;
    for (const iso_stage *s = runner->stages; s; s = s->next)
        if (s->llama.plan.own_arena.bytes > best->own_arena.bytes)
            best = &s->llama.plan;
    return best;
}

static iso_status plan_stage(iso_runner *runner, iso_stage *s)
{
    const iso_capacity *c = &runner->capacity;
    const int documents = ISO_MIN(s->kind.rows, c->sequences);
    const int64_t longest_tables = (int64_t)documents * ISO_CEIL_DIV(c->context, ISO_RUN);
    const iso_llama_shape shape = {s->kind.rows,
                                   documents,
                                   c->context,
                                   &runner->rope,
                                   .caches = runner->caches,
                                   .cache_pages = c->pages,
                                   .page_table_size = (int)ISO_MIN(c->table_size, longest_tables),
                                   .without_adapter = s->kind.without_adapter};
    iso_plan *plan = &s->llama.plan;
    iso_tensor *hidden = iso_llama_body(&s->llama, runner->model, shape);
    s->picks =
        iso_input(&plan->graph, ISO_I32, iso_axis_input(&plan->graph, s->kind.picks), s->kind.picks, 1);
    s->logits = iso_llama_head(&s->llama, hidden, s->picks);
    if (s->kind.level == ISO_CHOOSE_LEVELS)
        s->logits->storage = ISO_OUTPUT;
    else
        iso_chooser_build(&s->chooser, plan, s->logits, s->kind.level, documents,
                          shape.page_table_size * ISO_RUN);
    ISO_TRY(iso_plan_make(plan, runner->model->runtime));
    return iso_plan_load(plan, roomiest_plan(runner));
}

/* Leaves it in runner->last. */
static iso_status find_stage(iso_runner *runner, stage_kind kind)
{
    iso_model *model = runner->model;
    ISO_TRY(iso_model_prepare_inference(model));
    while (runner->loads != model->loads && runner->stages)
        drop_newest_stage(runner);
    runner->loads = model->loads, runner->updates = model->updates;
    for (iso_stage *s = runner->stages; s; s = s->next)
        if (s->kind.rows == kind.rows && s->kind.picks == kind.picks && s->kind.level == kind.level &&
            s->kind.without_adapter == kind.without_adapter) {
            runner->last = s;
            return ISO_OK;
        }
    if (!(runner->last = calloc(1, sizeof *runner->last)))
        return iso_no_memory();
    *runner->last = (iso_stage){kind, .next = runner->stages};
    runner->stages = runner->last;
    const iso_status status = plan_stage(runner, runner->last);
    if (status)
        drop_newest_stage(runner);
    return status;
}

static void fill_stage(iso_stage *s, const iso_piece *pieces, int count)
{
    const iso_plan *plan = &s->llama.plan;
    int32_t *table = iso_plan_host(plan, s->llama.pages), *picks = iso_plan_host(plan, s->picks);
    int listed = 0, asked = 0;
    iso_llama_start(&s->llama);
    for (const iso_piece *p = pieces; p < pieces + count; p++) {
        if (!p->count)
            continue;
        const int end = p->position + p->count, pages = ISO_CEIL_DIV(end, ISO_RUN);
        memcpy(table + listed, p->pages, pages * sizeof *table);
        iso_llama_append(&s->llama, p->ids + p->position, p->count, p->position, listed);
        listed += pages;
        for (int back = p->asked; back > 0; back--, asked++) {
            picks[asked] = iso_llama_rows(&s->llama) - back;
            if (s->kind.level != ISO_CHOOSE_LEVELS)
                iso_chooser_ask(&s->chooser, asked, p->request, p->ids, end - back + 1);
        }
    }
    ((iso_axis *)iso_plan_host(plan, s->picks->axis))->live = asked;
}

static iso_status run_at_level(iso_runner *runner, const iso_piece *pieces, int count,
                               iso_chooser_level level, bool without_adapter)
{
    int rows = 0, picks = 0;
    for (int i = 0; i < count; i++)
        rows += pieces[i].count, picks += pieces[i].asked;
    if (!rows)
        return ISO_OK;
    ISO_TRY(find_stage(
        runner, (stage_kind){size_for(runner, rows), size_for(runner, picks), level, without_adapter}));
    fill_stage(runner->last, pieces, count);
    return iso_plan_run(&runner->last->llama.plan, ISO_LAST_PART);
}

iso_status iso_runner_run(iso_runner *runner, const iso_piece *pieces, int count, bool without_adapter)
{
    iso_chooser_level level = ISO_CHOOSE_PLAIN;
    for (int i = 0; i < count; i++)
        if (pieces[i].asked && iso_chooser_level_of(pieces[i].request) > level)
            level = iso_chooser_level_of(pieces[i].request);
    return run_at_level(runner, pieces, count, level, without_adapter);
}

void iso_runner_answer(const iso_runner *runner, int number, const iso_request *request, iso_event *event)
{
    iso_chooser_answer(&runner->last->chooser, number, request, event);
}

iso_status iso_runner_logits(iso_runner *runner, const iso_piece *piece, float *logits)
{
    ISO_TRY(run_at_level(runner, piece, 1, ISO_CHOOSE_LEVELS, false));
    const iso_stage *s = runner->last;
    memcpy(logits, iso_plan_host(&s->llama.plan, s->logits), sizeof *logits * piece->asked * s->logits->cols);
    return ISO_OK;
}
