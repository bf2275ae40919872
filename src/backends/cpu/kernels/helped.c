/* Taking a helper's answer in place of a join, and checking it first. */
#include <stdatomic.h>

#include "exact.h"

void iso_read_joined(const iso_share *share, const iso_view *weight, area at, iso_tile_values tile)
{
    const float *from = share->joined + (size_t)at.row * share->cols + iso_shared_col(share, at.col);
    const float *scales = iso_panels_of(weight).scales + at.col;
    for (int i = 0; i < at.rows; i++, from += share->cols)
        for (int j = 0; j < at.cols; j += ISO_LANES)
            v_store(&tile[i][j], v_mul(v_load(from + j), v_load(scales + j)));
}

typedef struct {
    const iso_call *call;
    const iso_cpu *cpu;
    int panels, bands, height;
    uint32_t turn;
    atomic_bool *wrong;
} spots;

static void check_spot(const void *context, int task, const iso_worker *worker)
{
    const spots *s = context;
    const iso_share *share = s->cpu->share;
    const iso_view *x = &s->call->in[0], *weight = &s->call->in[1];
    iso_tile_values *tile = worker->scratch;
    area at = {(int)((task + s->turn) % s->bands) * s->height,
               iso_shared_row(share, task % s->panels * ISO_PANEL)};
    at.rows = ISO_MIN(s->height, iso_live(x) - at.row), at.cols = ISO_MIN(ISO_PANEL, weight->rows - at.col);
    iso_wanted.count = 0;
    if (share->joined)
        iso_read_joined(share, weight, at, *tile);
    else
        iso_join_blocks(s->cpu, x, weight, at, 0, ISO_CEIL_DIV(x->cols, ISO_BLOCK), true, *tile);
    float *expected = share->spots + (size_t)task * s->height * ISO_PANEL;
    for (int i = 0; i < at.rows; i++, expected += ISO_PANEL)
        for (int j = 0; j < at.cols; j++) {
            const float value = (*tile)[i][j];
            if (!share->joined)
                expected[j] = value;
            else if (iso_bits(value) != iso_bits(expected[j]) && !(isnan(value) && isnan(expected[j])))
                *s->wrong = true;
        }
}

bool iso_spot_check(const iso_call *call, const iso_cpu *cpu, uint32_t turn)
{
    const iso_view *weight = &call->in[1];
    const int rows = iso_live(&call->in[0]), padding = ISO_ROUND_UP(weight->rows, ISO_BLOCK) - weight->rows;
    atomic_bool wrong = false;
    spots s = {call, cpu, ISO_CEIL_DIV(cpu->share->cols - padding, ISO_PANEL), rows, 1, turn, &wrong};
    while (s.bands > s.panels && s.height < ISO_PANEL) {
        s.height *= 2;
        s.bands = ISO_CEIL_DIV(rows, s.height);
    }
    iso_pool_run(cpu->pool, ISO_MAX(s.panels, s.bands), (size_t)cpu->share->cols * weight->cols, check_spot,
                 &s);
    return !wrong;
}
