/* Running a table of cases on every back end, in every arithmetic. */
#ifndef TESTS_BACKENDS_H
#define TESTS_BACKENDS_H

#include "isobit/model.h"

typedef struct {
    char name[96];
    int number;                  /* of the case */
    iso_runtime_options options; /* with the `compare` dispatch */
    iso_math math;
    const char *mask;
} test_variant;

/* Skips the test if the machine lacks the back end, unless $ISOBIT_TEST_BACKEND has asked for it. */
iso_runtime *open_or_skip(const test_variant *v);

/* Gives a case's name, and whether it is worth running where only the exact products differ. */
typedef const char *case_namer(int number, bool *multiplies);

/* Runs the variants whose names hold `filter`, which may be NULL. `run` gets a test_variant as its state.
 * Returns main's result. */
int run_variants(int cases, case_namer *name_of, void (*run)(void **state), const char *filter);

#endif
