/* A step that ranks share. They take its groups in rounds, one each. A rank owns a shard of every parameter,
 * receives that shard of each group's gradient, adds those in the groups' order, and updates it.
 * Apart from planning, loading and freeing, all ranks call each function together. */
#ifndef ISO_TRAIN_SHARING_H
#define ISO_TRAIN_SHARING_H

#include "train/pass.h"
#include "train/trained.h"

/* One use of a parameter. The pointers are the homes of external tensors. */
typedef struct {
    iso_trained *entry;
    iso_tensor *total,
        *received;  /* in the pass: one group's gradient, and the other ranks' shards of theirs */
    bool leads;     /* it is the parameter's first in the model's order */
    iso_buffer sum; /* of the own shard, over the step's groups */
    void *own_total, *own_received, *own_weights, *own_mask;
} iso_shared_use;

/* Gradients travel in buckets, each as soon as a stage of the backward pass has finished it. */
typedef struct {
    iso_ranks *ranks;
    iso_pass *pass;
    iso_trained_list *trained;
    ISO_ARRAY(iso_shared_use) uses; /* in the order of the backward pass */
    ISO_ARRAY(size_t) bucket_ends;  /* in `uses` */
    iso_plan sums;                  /* a stage for each bucket */
    iso_tensor *round;
    iso_plan update; /* the sums of squares, the clipping factor, and a stage of AdamW for each bucket */
    iso_tensor *add_one, *own_squares, *squares, *clip, *constants;
} iso_sharing;

/* Cuts the pass's graph into stages, and makes its plan. Freeing accepts a zeroed struct, and leaves one. */
iso_status iso_sharing_plan(iso_sharing *s, iso_pass *pass, iso_trained_list *trained);
size_t iso_sharing_bytes(const iso_sharing *s);
/* After the model, the trained parameters and the pass's plan have been loaded. */
iso_status iso_sharing_load(iso_sharing *s);
void iso_sharing_free(iso_sharing *s);

/* As iso_pass_run, for the training pass or one that only scores. All ranks get all log-probabilities. */
iso_status iso_sharing_run(iso_sharing *s, iso_pass *pass, const iso_bins *bins,
                           const iso_document *documents, float *log_probs);

/* Gives all chunks' sums of squares and the norm. If that is finite, all ranks end with the new weights. */
iso_status iso_sharing_update(iso_sharing *s, iso_adamw constants, float *squares, float *norm);

/* Only the first rank touches the file. There is a shadow for each trained parameter, which holds either its
 * whole values, for reading alone, or the own shard of something else. */
iso_status iso_sharing_write(iso_sharing *s, const iso_shadow *shadows, const char *path, char sha256[65]);
iso_status iso_sharing_read(iso_sharing *s, const iso_shadow *shadows, const char *path);

/* ---- What the files that implement this share. ---- */

/* A bucket has the time of this many stages to arrive. */
enum { ISO_BUCKETS_AHEAD = ISO_EXCHANGES - 1 };

static inline iso_shared_use *iso_bucket_start(const iso_sharing *s, int bucket)
{
    return s->uses.items + (bucket ? s->bucket_ends.items[bucket - 1] : 0);
}

/* The own shard of something, on the device. */
iso_tensor *iso_shard_tensor(iso_graph *g, const iso_shared_use *use, void *const *home);
iso_status iso_plan_shared_update(iso_sharing *s);
/* Sends the own shards of the weights to all other ranks, after their update if `updates`. */
iso_status iso_share_weights(iso_sharing *s, bool updates);

#endif
