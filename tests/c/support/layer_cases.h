/* Small nets on seeded odd shapes, one for each layer, loss and optimizer. */
#ifndef TESTS_LAYER_CASES_H
#define TESTS_LAYER_CASES_H

#include "isobit/layers.h"
#include "isobit/optimizer.h"

enum { MOST_LEAVES = 10 };

typedef struct {
    iso_net *net;
    uint32_t draws;
    int largest; /* of the sizes that are drawn */
    int count;
    struct {
        iso_var *var;
        int classes; /* 0 for floats */
        bool ignores;
    } leaves[MOST_LEAVES]; /* the inputs and parameters, in the order of their making */
} layer_trial;

typedef struct {
    const char *name;
    iso_var *(*build)(layer_trial *t);
    /* Without a builder: a layer of one input, or a formula of two. */
    iso_var *(*layer)(iso_net *net, iso_var *x);
    const char *formula;
    iso_optimizer_options optimizer;
} layer_case;

extern const layer_case layer_cases[];
extern const int layer_case_count;

uint32_t trial_draw(layer_trial *t, uint32_t bound);
iso_var *trial_floats(layer_trial *t, iso_dims dims);
iso_var *build_case(layer_trial *t, const layer_case *c);

#endif
