#include "support/backends.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "support/scratch.h"

static const struct {
    const char *name;
    iso_runtime_options options;
    const char *mask; /* such a back end differs only in its exact products */
    unsigned maths;   /* ... and only in these arithmetics, a bit for each */
} backends[] = {
#ifdef __aarch64__
    {"neon", {.isa = ISO_ISA_NEON, .threads = 2}},
    {"no_i8mm", {.isa = ISO_ISA_NEON, .threads = 1}, "i8mm", 1 << ISO_MATH_X8},
    {"no_dotprod", {.isa = ISO_ISA_NEON, .threads = 1}, "dotprod", 1 << ISO_MATH_X8},
#else
    {"avx2", {.isa = ISO_ISA_AVX2, .threads = 1}},
    {"plain_avx2",
     {.isa = ISO_ISA_AVX2, .threads = 2},
     "vnni winograd",
     1 << ISO_MATH_X16 | 1 << ISO_MATH_X8},
    {"avx512", {.isa = ISO_ISA_AVX512, .threads = 3}},
    {"no_winograd", {.isa = ISO_ISA_AVX512, .threads = 2}, "winograd", 1 << ISO_MATH_X16},
    {"no_vnni", {.isa = ISO_ISA_AVX512, .threads = 2}, "vnni", 1 << ISO_MATH_X16 | 1 << ISO_MATH_X8},
#endif
    {"cuda", {.device = ISO_DEVICE_CUDA}},
};

iso_runtime *open_or_skip(const test_variant *v)
{
    iso_runtime *runtime = NULL;
    setenv("ISOBIT_CPU_MASK", v->mask ? v->mask : "", 1);
    if (iso_runtime_open(&v->options, &runtime)) {
        if (getenv("ISOBIT_TEST_BACKEND"))
            fail_msg("%s", iso_error_message());
        skip();
    }
    return runtime;
}

int run_variants(int cases, case_namer *name_of, void (*run)(void **state), const char *filter)
{
    const char *const maths[] = {[ISO_MATH_X16] = "x16", [ISO_MATH_F32] = "f32", [ISO_MATH_X8] = "x8"};
    const size_t most = ISO_COUNT(backends) * cases * ISO_COUNT(maths);
    test_variant *variants = calloc(most, sizeof *variants);
    struct CMUnitTest *tests = calloc(most, sizeof *tests);
    const char *only = getenv("ISOBIT_TEST_BACKEND");
    /* Under a sanitizer, each case takes only some back ends and arithmetics, in turn. */
    const size_t every = getenv("ISOBIT_TEST_THIN") ? 3 : 1;
    size_t count = 0;
    for (size_t i = 0; variants && tests && i < most; i++) {
        const size_t b = i / ISO_COUNT(maths) / cases;
        test_variant *v = &variants[count];
        *v = (test_variant){"", (int)(i / ISO_COUNT(maths) % cases), backends[b].options,
                            (iso_math)(i % ISO_COUNT(maths)), backends[b].mask};
        v->options.dispatch = ISO_DISPATCH_COMPARE;
        bool multiplies;
        snprintf(v->name, sizeof v->name, "%s/%s/%s", backends[b].name, maths[v->math],
                 name_of(v->number, &multiplies));
        if (v->mask && (!multiplies || !(backends[b].maths >> v->math & 1)))
            continue;
        if ((b + v->number + v->math) % every)
            continue;
        if ((!only || !strcmp(only, backends[b].name)) && (!filter || strstr(v->name, filter)))
            tests[count++] = (struct CMUnitTest){v->name, run, scratch_setup, scratch_teardown, v};
    }
    const int failed = !count || _cmocka_run_group_tests("variants", tests, count, NULL, NULL);
    free(variants);
    free(tests);
    return failed;
}
