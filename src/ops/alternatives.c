/* The likeliest tokens of each row. */
#include "ops/rules.h"
#include "ops/shaping.h"

static iso_status alternatives(const iso_call *call)
{
    const iso_view *logits = &call->in[0];
    for (int row = 0; row < iso_live(logits); row++) {
        const int wanted = ((const int32_t *)call->in[1].data)[row];
        iso_token_value list[ISO_MAX_ALTERNATIVES];
        int filled = 0;
        for (int id = 0; wanted && id < logits->cols; id++)
            iso_offer_alternative(list, &filled, wanted, id, iso_row(logits, row)[id]);
        for (int place = 0; place < filled; place++)
            iso_finish_alternative(call, row, place, list[place].id);
    }
    return ISO_OK;
}

static const iso_op alternatives_op = {ISO_OP_ALTERNATIVES, false, alternatives};

iso_tensor *iso_alternatives(iso_graph *g, iso_tensor *logits, iso_tensor *counts, iso_tensor *log_probs)
{
    /* As floats, so that all NaNs compare equal. An id is never one. */
    iso_tensor *lists =
        iso_tensor_along(g, ISO_F32, logits, ISO_MAX_ALTERNATIVES * sizeof(iso_token_value) / sizeof(float));
    return iso_append(
        g, (iso_node){&alternatives_op, .in = {logits, counts, iso_softmaxes(log_probs)}, .out = {lists}});
}
