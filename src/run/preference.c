#include "run/preference.h"

#include <math.h>
#include <string.h>

#include "arith/wide.h"
#include "base/array.h"
#include "base/error.h"

iso_status iso_find_pair_loss(const char *name, iso_pair_loss_type *type)
{
    static const char *const NAMES[] = {"sigmoid", "hinge", "ipo"};
    for (*type = 0; *type < ISO_COUNT(NAMES); ++*type)
        if (!strcmp(name, NAMES[*type]))
            return ISO_OK;
    return iso_fail(ISO_UNSUPPORTED, "--loss-type is \"%s\"; sigmoid, hinge and ipo are implemented", name);
}

double iso_pair_loss(iso_pair_loss_type type, double beta, const iso_pair *pair, double weights[2])
{
    if (type == ISO_PAIR_IPO) {
        const double miss =
            pair->log_ratios[0] / pair->targets[0] - pair->log_ratios[1] / pair->targets[1] - 1 / (2 * beta);
        weights[0] = -2 * miss / pair->targets[0];
        weights[1] = 2 * miss / pair->targets[1];
        return miss * miss;
    }
    const double margin = beta * (pair->log_ratios[0] - pair->log_ratios[1]);
    if (!isfinite(margin))
        return weights[0] = weights[1] = NAN;
    double loss = ISO_MAX(1 - margin, 0), slope = margin < 1;
    if (type == ISO_PAIR_SIGMOID) {
        const double small = iso_wide_exp(-fabs(margin));
        loss = ISO_MAX(-margin, 0) + iso_wide_log(1 + small);
        slope = (margin > 0 ? small : 1) / (1 + small);
    }
    weights[0] = beta * slope;
    weights[1] = -weights[0];
    return loss;
}
