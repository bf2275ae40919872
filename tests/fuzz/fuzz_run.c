/* A run's record, log and checkpoint, and a recipe file. */
#include "fuzz.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "isobit/train.h"

static bool stop_at_once(void *context)
{
    (void)context;
    return true;
}

/* Reads the checkpoint, and takes no step. */
static void restore(const char *run)
{
    static iso_runtime *runtime;
    fuzz_expect(runtime || !iso_runtime_open(&(iso_runtime_options){.isa = ISO_ISA_REFERENCE}, &runtime),
                "a runtime");
    iso_verify(runtime, run, &(iso_verify_options){.from = 4}, &(iso_run_callbacks){.stop = stop_at_once},
               &(iso_verify_result){0});
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const char *const names[] = {"run/run.json", "run/log.jsonl",
                                        "run/checkpoints/step-000003/checkpoint.json"};
    fuzz_input input = {(const char *)data, size};
    const size_t choice = fuzz_choose(&input, ISO_COUNT(names));
    fuzz_replace(names[choice], input);
    char run[PATH_MAX];
    snprintf(run, sizeof run, "%s", fuzz_path("run"));
    iso_diff_result difference;
    iso_settings *settings;
    if (choice == 2) {
        restore(run);
    } else {
        iso_report(run, fuzz_path("report.html"));
        if (!iso_diff(run, "tests/fixtures/run-format-1/run", &difference))
            free(difference.text);
    }
    if (choice == 0 && !iso_settings_open(&settings)) {
        iso_settings_load(settings, fuzz_path(names[choice]));
        iso_settings_close(settings);
    }
    fuzz_restore();
    return 0;
}
