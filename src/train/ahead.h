/* Documents that are weighed together may lie in different passes. Those of the later pass are scored ahead,
 * which gives the bits that their own pass will. */
#ifndef ISO_TRAIN_AHEAD_H
#define ISO_TRAIN_AHEAD_H

#include "train/pass.h"

/* Puts those documents' values into pass->early_log_probs. `bins` are the trainer's, filled for this step. */
iso_status iso_score_ahead(iso_trainer *trainer, iso_pass *pass, iso_bins *bins,
                           const iso_document *documents, int64_t step);

/* Scores and weighs all documents. Ranks do so, since a document's partner may be on another. */
iso_status iso_weigh_ahead(iso_trainer *trainer, const iso_trainer_options *options,
                           const iso_document *documents, int count);

#endif
