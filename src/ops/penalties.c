/* Biases, and penalties for the tokens that came before. */
#include <stdlib.h>

#include "base/error.h"
#include "ops/shaping.h"

static iso_status penalize(const iso_call *call)
{
    const int count = call->in[0].cols;
    const int32_t *list = call->in[2].data;
    int *generated = malloc(count * sizeof *generated); /* -1 for a token that is not in the history */
    if (!generated)
        return iso_no_memory();
    for (int row = 0; row < iso_live(&call->in[0]); row++) {
        const iso_penalty p = ((const iso_penalty *)call->in[1].data)[row];
        if (!iso_penalizes(p))
            continue;
        float *y = iso_copy_with_biases(call, row, p);
        memset(generated, -1, count * sizeof *generated);
        for (int i = 0; i < p.length; i++)
            generated[list[p.history + i]] = ISO_MAX(generated[list[p.history + i]], 0) + (i >= p.prompt);
        for (int id = 0; id < count; id++)
            if (generated[id] >= 0)
                y[id] = iso_penalized(p, y[id], generated[id]);
    }
    free(generated);
    return ISO_OK;
}

static const iso_op penalize_op = {ISO_OP_PENALIZE, false, penalize};

iso_tensor *iso_penalize(iso_graph *g, iso_tensor *logits, iso_tensor *penalties, iso_tensor *list)
{
    return iso_append(
        g, (iso_node){&penalize_op, .in = {logits, penalties, list}, .out = {iso_tensor_like(g, logits)}});
}
