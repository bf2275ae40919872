#include "train/bins.h"

#include <stdlib.h>

#include "base/error.h"
#include "models/llama.h"

int iso_count_targets(const iso_document *document)
{
    int targets = 0;
    for (int i = 0; i < document->length; i++)
        targets += iso_is_target(document, i);
    return targets;
}

double iso_weighted_loss(const iso_bins *b, const iso_document *documents, const float *log_probs)
{
    double plain = 0, weighted = 0;
    for (const iso_document *d = documents; d < documents + b->bins.items[b->bin_count].first_document; d++)
        for (int i = 0, targets = iso_count_targets(d); i < targets; i++, log_probs++) {
            if (*log_probs == -INFINITY) /* it is truncated away, and has no gradient either */
                continue;
            if (!d->weights)
                plain -= *log_probs;
            else
                weighted -= (double)d->weights[i] * *log_probs;
        }
    return plain / (double)b->targets + weighted;
}

int iso_shared_start(const iso_trainer_options *options, const iso_document *first,
                     const iso_document *document)
{
    if (options->overlap < 2 || (document - first) % ISO_MOST_COPIES == 0)
        return 0;
    const int most = ISO_MIN(document[-1].length, document->length - 1);
    int shared = 0;
    /* A row that predicts a target is the document's own. */
    while (shared < most && document->ids[shared] == document[-1].ids[shared] &&
           !iso_is_target(document, shared + 1))
        shared++;
    return shared;
}

/* A document goes into the current bin if it fits there, and otherwise starts the next. */
static iso_status cut_into_bins(iso_bins *b, const iso_document *documents, int count,
                                const iso_trainer_options *options)
{
    const int capacity = ISO_ROUND_UP(options->seq_len, ISO_BLOCK);
    iso_bin bin = {0};
    while (bin.first_document < count) {
        ISO_TRY(iso_push(&b->bins, bin));
        const iso_document *first = &documents[bin.first_document];
        int rows = 0, tokens = 0, targets = 0;
        for (; bin.first_document < count; bin.first_document++) {
            const iso_document *document = &documents[bin.first_document];
            const int own = document->length - iso_shared_start(options, first, document);
            if (rows + own > capacity || tokens + document->length > capacity * ISO_MAX(options->overlap, 1))
                break;
            rows += own;
            tokens += document->length;
            targets += iso_count_targets(document);
        }
        bin.first_tile[ISO_TOKEN_AXIS] += ISO_CEIL_DIV(rows, ISO_BLOCK);
        bin.first_tile[ISO_TARGET_AXIS] += ISO_CEIL_DIV(targets, ISO_BLOCK);
        bin.first_target += targets;
        b->tokens += tokens;
        b->targets += targets;
    }
    b->bin_count = (int)b->bins.count;
    bin.group = -1;
    return iso_push(&b->bins, bin);
}

iso_status iso_fill_bins(iso_bins *b, const iso_document *documents, int count,
                         const iso_trainer_options *options, int64_t step)
{
    b->bins.count = b->tiles[0].count = b->tiles[1].count = 0;
    b->tokens = b->targets = 0;
    ISO_TRY(cut_into_bins(b, documents, count, options));
    for (int i = 0; i < b->bin_count; i++) {
        iso_bin *bin = &b->bins.items[i];
        bin->group = (int)((int64_t)i * ISO_MIN(options->groups, b->bin_count) / b->bin_count);
        for (int axis = 0; axis < 2; axis++)
            for (int tile = bin->first_tile[axis]; tile < bin[1].first_tile[axis]; tile++) {
                const iso_draw draw =
                    iso_random(options->seed, ISO_FOR_DITHER, axis, (uint64_t)step << 32 | tile);
                ISO_TRY(iso_push(&b->tiles[axis], (iso_tile){bin->group, draw.word[0]}));
            }
    }
    return ISO_OK;
}

void iso_bins_free(iso_bins *b)
{
    free(b->bins.items);
    free(b->tiles[0].items);
    free(b->tiles[1].items);
}

void iso_fill_axis(const iso_bins *b, iso_axis_kind kind, int first, int end, iso_axis *axis)
{
    const iso_tile *tiles = b->tiles[kind].items;
    axis->live = (end - first) * ISO_BLOCK;
    axis->flags = 0;
    if (first == end)
        return;
    memcpy(axis->tiles, tiles + first, (end - first) * sizeof *tiles);
    if (first > 0 && tiles[first - 1].group == tiles[first].group)
        axis->flags |= ISO_RESUMES;
    if (end < (int)b->tiles[kind].count && tiles[end].group == tiles[end - 1].group)
        axis->flags |= ISO_SUSPENDS;
    if (tiles[first].group != tiles[0].group && !b->groups_apart)
        axis->flags |= ISO_ADDS;
}
