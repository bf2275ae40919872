/* One weight's share: sending it, and running a product on the host and the device at once. */
#include "backends/cpu/helper/state.h"

static iso_share share_of(const iso_offer *offer, double fraction)
{
    const int blocks = ISO_CEIL_DIV(offer->weight.rows / offer->parts, ISO_BLOCK);
    const int taken = (int)(fraction * blocks + 0.5);
    return (iso_share){offer->weight.data, blocks * ISO_BLOCK, (blocks - taken) * ISO_BLOCK,
                       offer->parts * taken * ISO_BLOCK};
}

static iso_helper_shape shape_of(const iso_view *weight, const iso_share *share, int rows)
{
    return (iso_helper_shape){ISO_ROUND_UP(rows, ISO_BLOCK), share->cols,
                              ISO_CEIL_DIV(weight->cols, ISO_BLOCK),
                              weight->x8 ? ISO_X8_BLOCK_WORDS : ISO_BLOCK_WORDS};
}

size_t iso_share_bytes(const iso_offer *offer, double fraction)
{
    const iso_share share = share_of(offer, fraction);
    return sizeof(iso_word) * iso_helper_word_count(shape_of(&offer->weight, &share, 0), share.cols);
}

typedef struct {
    const iso_helper *helper;
    const iso_view *from;
    const iso_share *share;
    iso_helper_shape shape;
} tiling;

/* Writes a block of 32 rows, of which `count` are real, and those for `words` words. */
static void write_tile(const tiling *t, int rows, int block, int row, const iso_word *from, size_t row_step,
                       size_t word_step, int count, int words)
{
    const iso_helper *h = t->helper;
    iso_word *to = (iso_word *)h->device.in + iso_operand_place(h, t->shape, rows, block, row, 0);
    const size_t down = iso_operand_place(h, t->shape, rows, 0, 1, 0);
    const size_t along = iso_operand_place(h, t->shape, rows, 0, 0, 1);
    if (count < ISO_HELPER_TILE || words < t->shape.words)
        memset(to, 0, sizeof *to * ISO_HELPER_TILE * t->shape.words);
    for (int i = 0; i < count; i++)
        for (int w = 0; w < words; w++)
            to[i * down + w * along] = from[i * row_step + w * word_step];
}

static void tile_weight(const void *context, int task, const iso_worker *worker)
{
    const tiling *t = context;
    const iso_panels panels = iso_panels_of(t->from);
    const int col = task * ISO_HELPER_TILE, row = iso_shared_row(t->share, col);
    const int count = ISO_MAX(0, ISO_MIN(ISO_HELPER_TILE, t->from->rows - row));
    for (int block = 0; block < t->shape.blocks; block++) {
        const int words = iso_block_words(&panels, block);
        const iso_word *from =
            count ? t->helper->kernels->read_block(&panels, row, block, 0, words, worker->scratch) : NULL;
        write_tile(t, t->shape.cols, block, col, from, 1, ISO_PANEL, count, words);
    }
}

bool iso_hold_share(iso_helper *h, const iso_offer *offer, double fraction, iso_held *held)
{
    *held = (iso_held){share_of(offer, fraction), NULL, iso_share_bytes(offer, fraction)};
    if (!held->bytes || !iso_helper_reserve(h, held->bytes, 0))
        return false;
    const tiling t = {h, &offer->weight, &held->share, shape_of(&offer->weight, &held->share, 0)};
    iso_pool_run(h->cpu->pool, t.shape.cols / ISO_HELPER_TILE, held->bytes, tile_weight, &t);
    iso_order order = {ISO_COURIER_STORE, .in_bytes = held->bytes};
    const bool stored = iso_helper_order(h, &order);
    held->copy = order.weight;
    return stored;
}

void iso_drop_share(iso_helper *h, const iso_held *held)
{
    iso_helper_order(h, &(iso_order){ISO_COURIER_DROP, held->copy});
}

static void tile_rows(const void *context, int task, const iso_worker *worker)
{
    (void)worker;
    const tiling *t = context;
    const iso_helper_shape s = t->shape;
    const iso_slabs slabs = iso_slabs_of(t->from);
    const int block = task / (s.rows / ISO_HELPER_TILE),
              row = task % (s.rows / ISO_HELPER_TILE) * ISO_HELPER_TILE;
    const int count = ISO_MAX(0, ISO_MIN(ISO_HELPER_TILE, iso_live(t->from) - row));
    /* What lies past a short last block meets the weight's zeros. */
    write_tile(t, s.rows, block, row, count ? iso_slab_row(&slabs, block, row) : NULL, slabs.width, 1, count,
               s.words);
    float *scales = (float *)t->helper->device.in + iso_helper_word_count(s, s.rows) + (size_t)block * s.rows;
    for (int i = 0; i < ISO_HELPER_TILE; i++)
        scales[row + i] = i < count ? *iso_slab_scale(&slabs, block, row + i) : 0;
}

void iso_run_shared(iso_helper *h, const iso_call *call, const iso_held *held)
{
    iso_share share = held->share;
    iso_cpu cpu = *h->cpu;
    const tiling t = {h, &call->in[0], &share, shape_of(&call->in[1], &share, iso_live(&call->in[0]))};
    iso_order order = {ISO_COURIER_MULTIPLY, held->copy, t.shape};
    const uint32_t turn = (uint32_t)h->report.products;
    cpu.share = &share;
    const bool sent = !iso_reserve(&h->spots, iso_spot_values(&share, t.shape.rows)) &&
                      iso_helper_reserve(h, iso_helper_in_bytes(t.shape), iso_helper_out_bytes(t.shape));
    if (sent) {
        iso_pool_run(cpu.pool, t.shape.blocks * (t.shape.rows / ISO_HELPER_TILE),
                     iso_helper_in_bytes(t.shape), tile_rows, &t);
        iso_courier_send(h->courier, order);
        share.spots = h->spots.items;
        h->kernels->spot_check(call, &cpu, turn);
    }
    if (share.split)
        h->kernels->ops[call->kind].run(call, &cpu);

    share.helpers_turn = true;
    share.joined = sent && iso_helper_await(h, &order) ? h->device.out : NULL;
    if (share.joined && !h->kernels->spot_check(call, &cpu, turn)) {
        h->report.trouble = "it gave a wrong answer";
        share.joined = NULL;
    }
    h->kernels->ops[call->kind].run(call, &cpu);
    ++*(share.joined ? &h->report.products : &h->report.redone);
    if (share.joined) {
        h->report.seconds += order.seconds;
        h->report.multiply_adds += (double)iso_live(&call->in[0]) * share.cols * call->in[1].cols;
    }
}
