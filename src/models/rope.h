/* The table of rotations for a model's positions. */
#ifndef ISO_MODELS_ROPE_H
#define ISO_MODELS_ROPE_H

#include "models/model.h"

/* One row of cosines and sines for each position, on the device. */
iso_status iso_rope_table(const iso_model *model, int positions, iso_buffer *table);

/* Fills the members that start with rope_. */
void iso_rope_describe(const iso_model_config *config, iso_architecture *architecture);

#endif
