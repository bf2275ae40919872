#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "commands.h"
#include "output.h"
#include "settings.h"
#include "shared.h"
#include "watch.h"

static int load_recipe(const cli_settings *flags, const char *recipe, iso_settings *settings)
{
    const char *out = cli_setting(flags, "out");
    char record[PATH_MAX];
    /* A bare --resume takes everything from the run's record. */
    if (!recipe && out && cli_setting(flags, "resume") && !cli_setting(flags, "model") &&
        !cli_setting(flags, "data") && snprintf(record, sizeof record, "%s/run.json", out) < PATH_MAX)
        recipe = record;
    if (recipe)
        return cli_check(iso_settings_load(settings, recipe));
    if (!out || !cli_setting(flags, "model") || !cli_setting(flags, "data"))
        return cli_usage_error("train needs --model, --data and --out; see isobit train --help");
    return 0;
}

static int train(iso_runtime *runtime, const iso_settings *settings, bool json)
{
    cli_watch watch = {runtime, json};
    const iso_run_callbacks callbacks = cli_watch_callbacks(&watch);
    iso_train_result result;
    CLI_TRY(cli_watch_finish(&watch, iso_train(runtime, settings, &callbacks, &result)));
    if (iso_runtime_rank(runtime) == 0)
        fprintf(json ? stderr : stdout, "SHA-256 of %s: %s\n", result.weights_file, result.sha256);
    return 0;
}

int cli_train(int argc, const char **argv)
{
    static cli_settings flags;
    cli_shared shared = {0};
    const char *recipe = NULL, *report_to = "none";
    bool json = false, alone = false;
    const cli_option options[] = {
        {"recipe", CLI_STRING, &recipe, "FILE",
         "a JSON object of settings, or a run's run.json; flags win over it"},
        {"json", CLI_FLAG, &json, NULL, "print one object for each step, with its seconds"},
        {"alone", CLI_FLAG, &alone, NULL,
         "under mpirun or srun, do not share the run with the other processes"},
        {"report-to", CLI_STRING, &report_to, "NAMES",
         "tensorboard or wandb, in the isobit that pip installs"},
        {"Inputs:", CLI_GROUP, cli_settings_table(&flags, CLI_ROLE(INPUT))},
        {"The run's folder:", CLI_GROUP, cli_settings_table(&flags, CLI_ROLE(FOLDER))},
        {"The recipe:", CLI_GROUP, cli_settings_table(&flags, CLI_ROLE(RECIPE) | CLI_ROLE(SHORTHAND))},
        {"Memory, which changes no bit:", CLI_GROUP, cli_settings_table(&flags, CLI_ROLE(MEMORY))},
        CLI_MACHINE_OPTIONS(&shared),
        {0},
    };
    CLI_TRY(cli_parse(argc, argv, "--model MODEL --data PATH --out FOLDER [OPTION...]", options));
    if (strcmp(report_to, "none") != 0)
        return cli_usage_error(
            "--report-to needs the isobit that pip installs, and --out on the command line");
    shared.runtime.join_ranks = !alone;
    iso_settings *settings;
    iso_runtime *runtime = NULL;
    int code = cli_open_settings(&flags, &settings);
    if (!code)
        code = load_recipe(&flags, recipe, settings);
    if (!code)
        code = cli_open_runtime(&shared, &runtime);
    if (!code)
        code = train(runtime, settings, json);
    cli_close_runtime(runtime);
    iso_settings_close(settings);
    return code;
}
