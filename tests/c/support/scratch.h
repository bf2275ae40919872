/* cmocka, with a folder for each test's files. */
#ifndef TESTS_SCRATCH_H
#define TESTS_SCRATCH_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "isobit/status.h"

/* A test that starts with an empty folder, which is removed after it. */
#define scratch_test(function) cmocka_unit_test_setup_teardown(function, scratch_setup, scratch_teardown)
int scratch_setup(void **state);
int scratch_teardown(void **state);

const char *scratch_folder(void);

/* A path in the folder. The last few results stay valid. */
const char *scratch_path(const char *name);

/* Writes a file with each ' turned into ", which keeps JSON readable in C. Returns the path. */
__attribute__((format(printf, 2, 3))) const char *scratch_json(const char *name, const char *format, ...);

void expect_ok(iso_status status);

/* The call fails, with `fragment` in its message. */
void expect_refusal(iso_status status, const char *fragment);

#endif
