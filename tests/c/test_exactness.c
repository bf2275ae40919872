/* A GPU whose tensor cores fail the exactness test does not use them. ISOBIT_CUDA_INEXACT makes the trials of
 * one instruction lose their last bit. Usage: [ISOBIT_TEST_BACKEND=cuda] test_exactness */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "isobit/runtime.h"
#include "support/scratch.h"

/* The last word of the description. */
static const char *path_when_inexact(const char *instruction)
{
    static char path[16];
    iso_runtime *runtime;
    unsetenv("ISOBIT_CUDA_PATH");
    setenv("ISOBIT_CUDA_INEXACT", instruction, 1);
    if (iso_runtime_open(&(iso_runtime_options){.device = ISO_DEVICE_CUDA}, &runtime)) {
        if (getenv("ISOBIT_TEST_BACKEND"))
            fail_msg("%s", iso_error_message());
        skip();
    }
    snprintf(path, sizeof path, "%s", strrchr(iso_runtime_describe(runtime), ' ') + 1);
    iso_runtime_close(runtime);
    return path;
}

static void exact_tensor_cores_are_used(void **state)
{
    (void)state;
    assert_string_not_equal(path_when_inexact(""), "fma");
}

static void inexact_wgmma_leaves_mma(void **state)
{
    (void)state;
    assert_string_equal(path_when_inexact("wgmma"), "mma");
}

static void inexact_mma_leaves_fma(void **state)
{
    (void)state;
    assert_string_equal(path_when_inexact("mma"), "fma");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(exact_tensor_cores_are_used),
        cmocka_unit_test(inexact_wgmma_leaves_mma),
        cmocka_unit_test(inexact_mma_leaves_fma),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
