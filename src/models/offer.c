/* Which weights a helper may share. */
#include <stdlib.h>

#include "backends/cpu/helper/helper.h"
#include "models/model.h"

static int list_offer(const iso_model *model, const iso_parameter *p, int parts, iso_offer *offer)
{
    if (!iso_holds_pack(model, p))
        return 0;
    *offer = (iso_offer){iso_pack_view(model, p), parts};
    return 1;
}

/* The feed-forward layers come first, and attention's projections get the memory that they leave. */
iso_status iso_offer_weights(iso_model *model)
{
    if (!model->runtime->helper || model->offered)
        return ISO_OK;
    iso_offer *offers = calloc(model->config.layers, 2 * sizeof *offers);
    if (!offers)
        return iso_no_memory();
    for (int attention = 0; attention <= 1; attention++) {
        int count = 0;
        for (const iso_layer *l = model->layers; l < model->layers + model->config.layers; l++) {
            count += list_offer(model, (attention ? l->qkv : l->gate_up).weight, attention ? 1 : 2,
                                offers + count);
            count += list_offer(model, (attention ? l->out : l->down).weight, 1, offers + count);
        }
        iso_helper_offer(model->runtime->helper, offers, count);
    }
    free(offers);
    model->offered = true;
    return ISO_OK;
}

void iso_withdraw_weights(iso_model *model)
{
    for (int i = 0; model->offered && i < model->parameter_count; i++)
        iso_helper_withdraw(model->runtime->helper, model->parameters[i].pack.data);
    model->offered = false;
}
