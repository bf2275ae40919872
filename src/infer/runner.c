#include "infer/runner.h"

#include <stdlib.h>

#include "models/rope.h"
#include "ops/ops.h"

typedef struct {
    int rows, picks, context;
    iso_chooser_level level; /* ISO_CHOOSE_LEVELS: the logits themselves go to the host */
    bool without_adapter;
} stage_kind;

/* A plan, made when it is first needed. */
struct iso_stage {
    stage_kind kind;
    iso_llama llama;
    struct {
        iso_tensor *picks, *logits;
        iso_chooser chooser;
    } parts[ISO_MOST_HEAD_PARTS];
    iso_stage *next;
};

static size_t layer_cache_bytes(const iso_model *model, int pages)
{
    const iso_view shape = iso_cache_shape(model, pages);
    return model->runtime->backend->view_bytes(&shape);
}

size_t iso_runner_missing_bytes(const iso_model *model, int pages)
{
    size_t bytes = iso_model_missing_bytes(model) + layer_cache_bytes(model, pages) * model->config.layers;
    for (const iso_parameter *p = model->parameters; p < model->parameters + model->parameter_count; p++)
        if (p->trained && iso_has_pack(model, p) && !p->pack.data)
            bytes += iso_pack_bytes(model, p);
    return bytes;
}

iso_status iso_runner_open(iso_runner *runner, iso_model *model, iso_capacity capacity)
{
    const int layers = model->config.layers;
    *runner = (iso_runner){model, capacity, .caches = calloc(layers, sizeof(iso_buffer)),
                           .head_rows = model->runtime->backend->tuning.head_rows};
    if (!runner->caches)
        return iso_no_memory();
    ISO_TRY(iso_model_prepare_inference(model));
    for (int i = 0; i < layers; i++)
        ISO_TRY(iso_buffer_allocate(model->runtime, layer_cache_bytes(model, capacity.pages),
                                    &runner->caches[i]));
    return iso_rope_table(model, capacity.context, &runner->rope);
}

static void drop_stage(iso_stage **link)
{
    iso_stage *stage = *link;
    *link = stage->next;
    iso_llama_free(&stage->llama);
    free(stage);
}

static void drop_stages(iso_stage **link)
{
    while (*link)
        drop_stage(link);
}

void iso_runner_close(iso_runner *runner)
{
    if (!runner->caches)
        return;
    drop_stages(&runner->stages);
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
    return ISO_MIN(ISO_ROUND_UP(rows, runner->head_rows), runner->capacity.rows);
}

/* The kernels for a few rows also go by how long a sequence can be. */
static int context_for(const iso_runner *runner, int rows, int longest)
{
    enum { FEW_ROWS = 64, SHORT_CONTEXT = 2048 };
    int context = SHORT_CONTEXT;
    while (context < longest)
        context *= 4;
    return rows > 1 && rows <= FEW_ROWS ? ISO_MIN(context, runner->capacity.context)
                                        : runner->capacity.context;
}

/* Passes run one at a time, so all plans share the arena of the oldest. One that outgrows it replaces them.
 */
static iso_status load_stage(iso_stage *s)
{
    const iso_stage *oldest = s;
    while (oldest->next)
        oldest = oldest->next;
    if (oldest->llama.plan.own_arena.bytes >= s->llama.plan.layout.bytes)
        return iso_plan_load(&s->llama.plan, &oldest->llama.plan);
    drop_stages(&s->next);
    s->llama.plan.layout.bytes += s->llama.plan.layout.bytes / 8; /* so that it is seldom outgrown */
    return iso_plan_load(&s->llama.plan, NULL);
}

static void add_head(const iso_runner *runner, iso_stage *s, iso_tensor *hidden)
{
    iso_plan *plan = &s->llama.plan;
    const iso_llama_shape *shape = &s->llama.shape;
    const int count = ISO_CEIL_DIV(s->kind.picks, runner->head_rows);
    iso_tensor *list = NULL;
    if (s->kind.level == ISO_CHOOSE_FULL)
        list = iso_chooser_list(plan, ISO_MIN(shape->documents, s->kind.picks) + count - 1,
                                shape->page_table_size * ISO_RUN + (count - 1) * s->kind.context);
    for (int i = 0; i < count; i++) {
        const int rows = ISO_MIN(s->kind.picks - i * runner->head_rows, runner->head_rows);
        s->parts[i].picks = iso_input(&plan->graph, ISO_I32, iso_axis_input(&plan->graph, rows), rows, 1);
        s->parts[i].logits = iso_llama_head(&s->llama, hidden, s->parts[i].picks);
        if (s->kind.level == ISO_CHOOSE_LEVELS)
            s->parts[i].logits->storage = ISO_OUTPUT;
        else
            iso_chooser_build(&s->parts[i].chooser, plan, s->parts[i].logits, s->kind.level, list);
    }
}

static iso_status plan_stage(iso_runner *runner, iso_stage *s)
{
    const iso_capacity *c = &runner->capacity;
    const int documents = ISO_MIN(s->kind.rows, c->sequences);
    const int64_t longest_tables = (int64_t)documents * ISO_CEIL_DIV(s->kind.context, ISO_RUN);
    const iso_llama_shape shape = {s->kind.rows,
                                   documents,
                                   s->kind.context,
                                   &runner->rope,
                                   .caches = runner->caches,
                                   .cache_pages = c->pages,
                                   .page_table_size = (int)ISO_MIN(c->table_size, longest_tables),
                                   .without_adapter = s->kind.without_adapter};
    add_head(runner, s, iso_llama_body(&s->llama, runner->model, shape));
    ISO_TRY(iso_plan_make(&s->llama.plan, runner->model->runtime));
    return load_stage(s);
}

/* Leaves it in runner->last. */
static iso_status find_stage(iso_runner *runner, stage_kind kind)
{
    iso_model *model = runner->model;
    ISO_TRY(iso_model_prepare_inference(model));
    if (runner->loads != model->loads)
        drop_stages(&runner->stages);
    runner->loads = model->loads, runner->updates = model->updates;
    for (iso_stage *s = runner->stages; s; s = s->next)
        if (s->kind.rows == kind.rows && s->kind.picks == kind.picks && s->kind.context == kind.context &&
            s->kind.level == kind.level && s->kind.without_adapter == kind.without_adapter) {
            runner->last = s;
            return ISO_OK;
        }
    if (!(runner->last = calloc(1, sizeof *runner->last)))
        return iso_no_memory();
    *runner->last = (iso_stage){kind, .next = runner->stages};
    runner->stages = runner->last;
    const iso_status status = plan_stage(runner, runner->last);
    if (status)
        drop_stage(&runner->stages);
    return status;
}

/* Asks for the token at `position`, after that row of the pass, as its answer number `number`. */
static void ask(const iso_runner *runner, int number, int row, const iso_piece *piece, int position)
{
    iso_stage *s = runner->last;
    const int part = number / runner->head_rows, place = number % runner->head_rows;
    const iso_tensor *picks = s->parts[part].picks;
    ((int32_t *)iso_plan_host(&s->llama.plan, picks))[place] = row;
    ((iso_axis *)iso_plan_host(&s->llama.plan, picks->axis))->live = place + 1;
    if (s->kind.level != ISO_CHOOSE_LEVELS)
        iso_chooser_ask(&s->parts[part].chooser, place, piece->request, piece->ids, position);
}

static void fill_stage(const iso_runner *runner, const iso_piece *pieces, int count)
{
    iso_stage *s = runner->last;
    iso_plan *plan = &s->llama.plan;
    int32_t *table = iso_plan_host(plan, s->llama.pages);
    int listed = 0, asked = 0;
    plan->listed_bytes = 0;
    ((iso_axis *)iso_plan_host(plan, s->parts->picks->axis))->live = 0;
    iso_llama_start(&s->llama);
    for (const iso_piece *p = pieces; p < pieces + count; p++) {
        if (!p->count)
            continue;
        const int end = p->position + p->count, pages = ISO_CEIL_DIV(end, ISO_RUN);
        memcpy(table + listed, p->pages, pages * sizeof *table);
        iso_llama_append(&s->llama, p->ids + p->position, p->count, p->position, listed);
        listed += pages;
        for (int back = p->asked; back > 0; back--)
            ask(runner, asked++, iso_llama_rows(&s->llama) - back, p, end - back + 1);
    }
}

static iso_status run_at_level(iso_runner *runner, const iso_piece *pieces, int count,
                               iso_chooser_level level, bool without_adapter)
{
    int rows = 0, picks = 0, longest = 0;
    for (const iso_piece *p = pieces; p < pieces + count; p++) {
        rows += p->count, picks += p->asked;
        longest = ISO_MAX(longest, p->position + p->count);
    }
    if (!rows)
        return ISO_OK;
    const stage_kind kind = {size_for(runner, rows), size_for(runner, picks),
                             context_for(runner, rows, longest), level, without_adapter};
    ISO_TRY(find_stage(runner, kind));
    fill_stage(runner, pieces, count);
    return iso_plan_run(&runner->last->llama.plan, ISO_LAST_PART);
}

iso_status iso_runner_run(iso_runner *runner, const iso_piece *pieces, int count, bool without_adapter)
{
    iso_chooser_level level = ISO_CHOOSE_GIVEN;
    bool asks = false;
    for (const iso_piece *p = pieces; p < pieces + count; p++)
        if (p->asked) {
            level = ISO_MAX(level, iso_chooser_level_of(p->request, p->position + p->count));
            asks = true;
        }
    /* The chunks of a prompt share the plan that its last one is likely to need. */
    return run_at_level(runner, pieces, count, asks ? level : ISO_CHOOSE_PLAIN, without_adapter);
}

void iso_runner_answer(const iso_runner *runner, int number, const iso_request *request, iso_event *event)
{
    iso_chooser_answer(&runner->last->parts[number / runner->head_rows].chooser, number % runner->head_rows,
                       request, event);
}

iso_status iso_runner_logits(iso_runner *runner, const iso_piece *piece, float *logits)
{
    ISO_TRY(run_at_level(runner, piece, 1, ISO_CHOOSE_LEVELS, false));
    const iso_stage *s = runner->last;
    const iso_tensor *all = s->parts->logits;
    memcpy(logits, iso_plan_host(&s->llama.plan, all), sizeof *logits * piece->asked * all->cols);
    return ISO_OK;
}
