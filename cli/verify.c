#include <inttypes.h>
#include <stdio.h>

#include "commands.h"
#include "output.h"
#include "settings.h"
#include "shared.h"
#include "watch.h"

static void print_steps(const char *before, int64_t first, int64_t last, const char *after)
{
    if (first == last)
        printf("%s step %" PRId64 "%s\n", before, first, after);
    else if (first < last)
        printf("%s steps %" PRId64 " to %" PRId64 "%s\n", before, first, last, after);
}

static void print_coverage(const iso_verify_result *result, bool passed)
{
    print_steps("Verified:", result->first_step, result->last_step, "");
    if (result->checkpoints)
        printf("Verified: %" PRId64 " checkpoint%s\n", result->checkpoints,
               result->checkpoints > 1 ? "s" : "");
    if (result->weights)
        puts("Verified: the final weights");
    print_steps("Not checked:", 1, result->first_step - 1,
                ", before the checkpoint that the replay starts from");
    print_steps(passed ? "Not checked:" : "Not verified:", result->last_step + 1, result->logged_steps, "");
    print_steps("Not checked:", result->logged_steps + 1, result->steps, ", which the log does not reach");
    if (passed && !result->weights)
        puts("Not checked: the final weights");
}

static int verify(iso_runtime *runtime, const char *folder, const iso_verify_options *options)
{
    cli_watch watch = {runtime};
    const iso_run_callbacks callbacks = cli_watch_callbacks(&watch);
    iso_verify_result result;
    const iso_status status = iso_verify(runtime, folder, options, &callbacks, &result);
    const int code = cli_watch_finish(&watch, status);
    if (!status || status == ISO_MISMATCH || status == ISO_STOPPED)
        print_coverage(&result, !status);
    return code;
}

int cli_verify(int argc, const char **argv)
{
    static cli_settings flags;
    cli_shared shared = {0};
    const char *folder = NULL;
    int from = 0, to = 0;
    const cli_option options[] = {
        {"RUN", CLI_ARGUMENT, &folder, .required = true},
        {"from", CLI_INT, &from, "STEP",
         "the first step to check; the replay starts at a checkpoint before it", 1},
        {"to", CLI_INT, &to, "STEP", "the last step to check", 1},
        {"Inputs, if they have moved:", CLI_GROUP, cli_settings_table(&flags, CLI_ROLE(INPUT))},
        {"Memory, which changes no bit:", CLI_GROUP, cli_settings_table(&flags, CLI_ROLE(MEMORY))},
        CLI_MACHINE_OPTIONS(&shared),
        {0},
    };
    CLI_TRY(cli_parse(argc, argv, "RUN [OPTION...]", options));
    iso_settings *settings;
    iso_runtime *runtime = NULL;
    int code = cli_open_settings(&flags, &settings);
    if (!code)
        code = cli_open_runtime(&shared, &runtime);
    if (!code)
        code = verify(runtime, folder, &(iso_verify_options){from, to, settings});
    cli_close_runtime(runtime);
    iso_settings_close(settings);
    return code;
}
