/* isobit merge: a model with an adapter added into its weights. */
#include <stdio.h>

#include "commands.h"
#include "inference.h"
#include "output.h"

static int merge(const cli_shared *shared, const char *out, iso_save_dtype dtype, cli_inference *opened)
{
    char sha256[65];
    CLI_TRY(cli_open_inference(shared, false, opened));
    CLI_TRY(cli_check(iso_model_merge(opened->model, out, dtype, sha256)));
    printf("SHA-256 of model.safetensors: %s\n", sha256);
    return 0;
}

int cli_merge(int argc, const char **argv)
{
    cli_shared shared = {.device = "cpu"};
    const char *out = NULL;
    iso_save_dtype dtype = ISO_SAVE_F32;
    const cli_option options[] = {
        CLI_MODEL_OPTION(&shared),
        CLI_ADAPTER_OPTION(&shared),
        {"out", CLI_STRING, &out, "FOLDER", "a new or empty folder for the merged model", .required = true},
        {"save-dtype", CLI_CHOICE, &dtype, "f32|bf16", "the type of the merged weights (default f32)"},
        CLI_SEED_OPTIONS(&shared),
        CLI_MATH_OPTION(&shared),
        CLI_MACHINE_OPTIONS(&shared),
        {0},
    };
    CLI_TRY(cli_parse(argc, argv, "--model MODEL --adapter ADAPTER --out FOLDER [OPTION...]", options));
    cli_inference opened = {0};
    const int code = merge(&shared, out, dtype, &opened);
    cli_close_inference(&opened);
    return code;
}
