#include "run/order.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "arith/random.h"
#include "base/array.h"
#include "base/error.h"

static void shuffle(int64_t *items, int64_t count, uint64_t seed, iso_purpose purpose, uint32_t stream)
{
    for (int64_t i = count - 1; i > 0; i--) {
        const iso_draw draw = iso_random(seed, purpose, stream, i);
        const int64_t j = (int64_t)iso_below(draw.word[0], draw.word[1], i + 1), item = items[i];
        items[i] = items[j];
        items[j] = item;
    }
}

static int ascending(const void *left, const void *right)
{
    const int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

iso_status iso_order_open(const iso_recipe *recipe, int64_t examples, iso_order *order)
{
    const double split = ISO_MAX(recipe->eval_split, 0);
    const int64_t held = (int64_t)ceil(split < 1 ? split * (double)examples : split);
    *order = (iso_order){.count = examples - held,
                         .held_count = held,
                         .epoch = -1,
                         .batch_size = recipe->trainer.batch_size,
                         .seed = recipe->trainer.seed,
                         .shuffle = !recipe->no_shuffle};
    if (order->count < 1)
        return iso_fail(ISO_INVALID, "--eval-split holds out all %" PRId64 " examples; lower it", examples);
    order->examples = malloc(examples * sizeof(int64_t));
    order->epoch_order = malloc(order->count * sizeof(int64_t));
    if (!order->examples || !order->epoch_order)
        return iso_no_memory();
    for (int64_t i = 0; i < examples; i++)
        order->examples[i] = i;
    if (held > 0) {
        shuffle(order->examples, examples, order->seed, ISO_FOR_SPLIT, 0);
        qsort(order->examples, order->count, sizeof(int64_t), ascending);
        qsort(order->examples + order->count, held, sizeof(int64_t), ascending);
    }
    return ISO_OK;
}

void iso_order_close(iso_order *order)
{
    free(order->examples);
    free(order->epoch_order);
}

int iso_order_batch(iso_order *order, int64_t step, const int64_t **examples)
{
    const int64_t steps_per_epoch = ISO_CEIL_DIV(order->count, order->batch_size);
    const int64_t epoch = (step - 1) / steps_per_epoch,
                  first = (step - 1) % steps_per_epoch * order->batch_size;
    if (epoch != order->epoch) {
        memcpy(order->epoch_order, order->examples, order->count * sizeof(int64_t));
        if (order->shuffle)
            shuffle(order->epoch_order, order->count, order->seed, ISO_FOR_SHUFFLE, (uint32_t)epoch);
        order->epoch = epoch;
    }
    *examples = order->epoch_order + first;
    return (int)ISO_MIN(order->batch_size, order->count - first);
}
