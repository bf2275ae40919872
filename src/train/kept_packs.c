#include "train/kept_packs.h"

#include <stdlib.h>

#include "ops/ops.h"
#include "runtime/plan.h"

static size_t column_bytes(const iso_model *model, const iso_parameter *p)
{
    iso_view shape = iso_pack_view(model, p);
    shape.data = NULL, shape.type = ISO_WEIGHT_COLUMNS;
    return model->runtime->backend->view_bytes(&shape);
}

iso_status iso_keep_weight_packs(iso_model *model, iso_kept_packs *kept)
{
    *kept = (iso_kept_packs){model, calloc(model->parameter_count, sizeof *kept->columns)};
    return kept->columns ? ISO_OK : iso_no_memory();
}

size_t iso_kept_pack_bytes(const iso_kept_packs *kept)
{
    size_t bytes = 0;
    for (int i = 0; kept->columns && i < kept->model->parameter_count; i++) {
        const iso_parameter *p = &kept->model->parameters[i];
        if (iso_holds_pack(kept->model, p))
            bytes += column_bytes(kept->model, p);
        else if (iso_has_pack(kept->model, p) && !p->pack.data)
            bytes += iso_pack_bytes(kept->model, p);
    }
    return bytes;
}

static void add_columns(iso_graph *g, const iso_model *model, const iso_parameter *p, const iso_buffer *home)
{
    iso_tensor *rows = iso_external(g, "", ISO_WEIGHT_ROWS, p->rows, p->cols, &p->pack.data);
    rows->x8 = iso_pack_view(model, p).x8;
    iso_tensor *columns = iso_column_pack(g, rows);
    columns->storage = ISO_EXTERNAL;
    columns->home = &home->data;
}

iso_status iso_load_kept_packs(iso_kept_packs *kept)
{
    iso_model *model = kept->model;
    for (int i = 0; kept->columns && i < model->parameter_count; i++) {
        const iso_parameter *p = &model->parameters[i];
        if (!iso_holds_pack(model, p))
            continue;
        ISO_TRY(iso_buffer_allocate(model->runtime, column_bytes(model, p), &kept->columns[i]));
        iso_plan plan = {.graph.math = model->options.math};
        add_columns(&plan.graph, model, p, &kept->columns[i]);
        ISO_TRY(iso_plan_run_once(&plan, model->runtime));
    }
    return iso_refresh_kept_packs(kept);
}

iso_status iso_refresh_kept_packs(iso_kept_packs *kept)
{
    return kept->columns ? iso_model_refresh_packs(kept->model) : ISO_OK;
}

void iso_free_kept_packs(iso_kept_packs *kept)
{
    for (int i = 0; kept->columns && i < kept->model->parameter_count; i++)
        iso_buffer_free(kept->model->runtime, &kept->columns[i]);
    free(kept->columns);
    kept->columns = NULL;
}
