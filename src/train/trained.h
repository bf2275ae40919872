/* The parameters that a trainer changes, with what it keeps beside each. */
#ifndef ISO_TRAIN_TRAINED_H
#define ISO_TRAIN_TRAINED_H

#include "models/model.h"
#include "ops/ops.h"

/* The values of a parameter that one rank updates. No shard cuts a chunk of the gradient norm. */
typedef struct {
    size_t first, count;
} iso_shard;

typedef struct {
    const iso_parameter *parameter;
    int first_chunk; /* among those of all parameters */
    iso_shard own;   /* all of it, in a process that is alone */
    iso_tensor *gradient;
    iso_buffer moments[2]; /* of the own shard */
    /* Ones on the blocks of a B factor and zeros beside them, where its gradient must not count. */
    iso_buffer own_mask;
    const iso_buffer *mask; /* that, an equal one, or NULL if none is needed */
} iso_trained;

typedef struct {
    iso_trained *items;
    size_t count, capacity;
    int chunks;
    iso_type moment_types[2];
    iso_runtime *runtime;
} iso_trained_list;

/* Takes no memory on the device yet. Free the list on failure too. */
iso_status iso_list_trained(const iso_model *model, iso_moments moments, iso_trained_list *list);
size_t iso_trained_bytes(const iso_trained_list *list);
iso_status iso_load_trained(iso_trained_list *list);
void iso_free_trained(iso_trained_list *list);

iso_shard iso_shard_of_rank(const iso_trained *entry, int rank, int ranks);

/* Adds AdamW for the own shard, whose shape `weight` and `gradient` have. */
void iso_update_trained(iso_graph *g, const iso_trained_list *list, const iso_trained *entry,
                        iso_tensor *weight, iso_tensor *gradient, iso_tensor *clip, iso_tensor *constants);

#endif
