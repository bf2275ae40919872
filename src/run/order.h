/* Which examples are held out, and which ones each step trains on. */
#ifndef ISO_RUN_ORDER_H
#define ISO_RUN_ORDER_H

#include "run/recipe.h"

/* Examples are named by their place in the data set. */
typedef struct {
    int64_t count, held_count;
    int64_t *examples; /* `count` to train on, then `held_count` held out; each part in the file's order */
    int64_t *epoch_order;
    int64_t epoch; /* that `epoch_order` holds, or -1 */
    int batch_size;
    uint64_t seed;
    bool shuffle;
} iso_order;

/* Close `order` on failure too. */
iso_status iso_order_open(const iso_recipe *recipe, int64_t examples, iso_order *order);
void iso_order_close(iso_order *order);

/* The examples of update `step`, counted from 1, until the next call. They depend on no earlier call.
 * Returns their number, which is less than the batch size only at the end of an epoch. */
int iso_order_batch(iso_order *order, int64_t step, const int64_t **examples);

#endif
