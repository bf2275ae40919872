#include "train/ahead.h"

#include <stdlib.h>

#include "base/error.h"

typedef struct {
    ISO_ARRAY(iso_document) documents;
    ISO_ARRAY(int) first_targets; /* of each, in the step */
} stragglers;

static iso_status find_stragglers(const iso_pass *pass, const iso_bins *bins, const iso_document *documents,
                                  stragglers *found)
{
    for (const iso_bin *first = bins->bins.items, *end; first < bins->bins.items + bins->bin_count;
         first = end) {
        end = iso_pass_end(pass, bins, first);
        int target = first->first_target;
        for (int i = first->first_document; i < end->first_document && i % pass->options->weighed_together;
             i++) {
            const int targets = iso_count_targets(&documents[i]);
            if (targets) {
                ISO_TRY(iso_push(&found->documents, documents[i]));
                ISO_TRY(iso_push(&found->first_targets, target));
            }
            target += targets;
        }
    }
    return ISO_OK;
}

static iso_status score(iso_trainer *trainer, const stragglers *found, float *log_probs)
{
    iso_step_result result;
    ISO_TRY(iso_trainer_evaluate(trainer, found->documents.items, (int)found->documents.count, &result));
    for (size_t i = 0; i < found->documents.count; i++) {
        const int targets = iso_count_targets(&found->documents.items[i]);
        memcpy(log_probs + found->first_targets.items[i], result.logprobs, targets * sizeof(float));
        result.logprobs += targets;
    }
    return ISO_OK;
}

static iso_status check_count(const iso_trainer_options *options, int count)
{
    if (count % options->weighed_together)
        return iso_fail(ISO_INVALID, "a batch has %d documents, but they are weighed %d at a time", count,
                        options->weighed_together);
    return ISO_OK;
}

iso_status iso_weigh_ahead(iso_trainer *trainer, const iso_trainer_options *options,
                           const iso_document *documents, int count)
{
    iso_step_result result;
    ISO_TRY(check_count(options, count));
    ISO_TRY(iso_trainer_evaluate(trainer, documents, count, &result));
    return iso_call_weigh(options, 0, count, result.logprobs);
}

iso_status iso_score_ahead(iso_trainer *trainer, iso_pass *pass, iso_bins *bins,
                           const iso_document *documents, int64_t step)
{
    const int count = bins->bins.items[bins->bin_count].first_document;
    ISO_TRY(check_count(pass->options, count));
    ISO_TRY(iso_reserve(&pass->early_log_probs, (size_t)bins->targets));
    stragglers found = {0};
    iso_status status = find_stragglers(pass, bins, documents, &found);
    if (!status && found.documents.count) {
        status = score(trainer, &found, pass->early_log_probs.items);
        if (!status) /* scoring has used the bins */
            status = iso_fill_bins(bins, documents, count, pass->options, step);
    }
    free(found.documents.items);
    free(found.first_targets.items);
    return status;
}
