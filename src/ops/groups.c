/* Sums over tokens: the order in which a parameter's gradient adds up, whatever the micro-batch. */
#include <stdlib.h>

#include "base/error.h"
#include "ops/rules.h"

iso_status iso_join_groups(const iso_call *call, const iso_axis *axis, iso_tile_adder *add, void *context)
{
    const size_t count = (size_t)call->out[0].rows * call->out[0].cols;
    float *total = call->out[0].data, *chains = calloc(count, sizeof *chains);
    if (!chains)
        return iso_no_memory();
    if (axis->flags & ISO_RESUMES)
        memcpy(chains, call->out[1].data, count * sizeof *chains);
    bool adds = axis->flags & ISO_ADDS;
    for (int tile = 0; tile < iso_live_tiles(axis); tile++) {
        add(call, tile, chains, context);
        if (!iso_ends_group(axis, tile))
            continue;
        for (size_t i = 0; i < count; i++) {
            total[i] = (adds ? total[i] : 0) + chains[i];
            chains[i] = 0;
        }
        adds = true;
    }
    if (axis->flags & ISO_SUSPENDS)
        memcpy(call->out[1].data, chains, count * sizeof *chains);
    free(chains);
    return ISO_OK;
}

static void add_tile_sums(const iso_call *call, int tile, float *chains, void *context)
{
    (void)context;
    for (int col = 0; col < call->in[0].cols; col++)
        chains[col] += iso_row(&call->in[0], tile)[col];
}

static iso_status join_tiles(const iso_call *call)
{
    return iso_join_groups(call, call->in[1].data, add_tile_sums, NULL);
}

static const iso_op join_tiles_op = {ISO_OP_JOIN_TILES, false, join_tiles};

iso_tensor *iso_tile_sums_for(iso_graph *g, const iso_tensor *dy, int cols)
{
    return iso_tensor_new(g, ISO_F32, ISO_CEIL_DIV(dy->rows, ISO_BLOCK), cols);
}

void iso_flow_tiles(iso_graph *g, iso_tensor *sums, iso_tensor *axis, iso_tensor *parameter, uint32_t site)
{
    iso_append_use(g, (iso_node){&join_tiles_op, .in = {sums, axis}}, parameter, site);
}

static iso_status add_shards(const iso_call *call)
{
    const iso_shard_sum *sum = call->in[2].data;
    float *total = call->out[0].data;
    for (int rank = 0; rank < sum->count; rank++)
        for (size_t i = 0; i < (size_t)call->out[0].rows * call->out[0].cols; i++)
            total[i] = (rank || sum->adds ? total[i] : 0) + iso_shard_of(call, rank)[i];
    return ISO_OK;
}

static const iso_op add_shards_op = {ISO_OP_ADD_SHARDS, false, add_shards};

void iso_add_shards(iso_graph *g, iso_tensor *others, iso_tensor *own, int rank, iso_tensor *sum,
                    iso_tensor *total)
{
    iso_append(g, (iso_node){&add_shards_op, {.offset = rank}, .in = {others, own, sum}, .out = {total}});
}
